"""The shape of the package, as docs/architecture.md states it."""

import ast
import re

import pytest

from layerdiff.backends import registry
from tests.support import ROOT

LAYERS = [
    ("cli", "api", "__main__", "__init__"),
    ("commands",),
    ("views",),
    ("runs",),
    ("wording",),
    ("diagnosis",),
    ("session",),
    ("backends",),
    ("hosts",),
    ("judge",),
    ("graph",),
    ("data",),
    ("numerics",),
    ("core",),
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "layerdiff"
SOURCES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def package_of(path):
    return path.parts[0].removesuffix(".py")


def file_of(module):
    path = ROOT.joinpath(*module.split("."))
    found = next((each for each in (path.with_suffix(".py"), path / "__init__.py") if each.is_file()), None)
    return found and found.relative_to(PACKAGE)


def imports_of(tree):
    """The project's files that it imports, at the top or inside a function. The version number is for all."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (file_of(alias.name) for alias in node.names if alias.name.startswith("layerdiff"))
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [alias.name for alias in node.names if alias.name != "__version__"]
            if node.module.startswith("layerdiff"):
                yield from (file_of(f"{node.module}.{name}") or file_of(node.module) for name in names)


EDGES = {(path, imported) for path, tree in SOURCES.items() for imported in imports_of(tree)}


def test_imports_point_down():
    assert len(EDGES) > 500
    assert [edge for edge in EDGES if DEPTH[package_of(edge[1])] < DEPTH[package_of(edge[0])]] == []


def test_no_folders_import_each_other():
    between = {(source.parent, target.parent) for source, target in EDGES if source.parent != target.parent}
    between = {(source, target) for source, target in between if source.parts}  # __main__.py only starts cli/
    while leaves := {target for _, target in between} - {source for source, _ in between}:
        between = {(source, target) for source, target in between if target not in leaves}
    assert between == set()


def asks_which_backend(node):
    """A comparison, or a search in a string, that involves a backend's name or a side's title."""
    if isinstance(node, ast.Compare):
        operands = [node.left, *node.comparators]
    elif isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("startswith", "endswith", "find"):
        operands = [node.func.value, *node.args]
    else:
        return False
    names = {*registry.BUILT_IN, "file", "engine", "pytorch", "TensorRT", "ONNX Runtime", "OpenVINO", "CPU"}
    return any(
        getattr(part, "attr", "") in ("backend", "title", "device", "loader_title")
        or (isinstance(part, ast.Constant) and part.value in names)
        for operand in operands
        for part in ast.walk(operand)
    )


@pytest.mark.parametrize(
    ("code", "asks"),
    [
        ("name in ('ort', 'trt')", True),
        ("side.backend.startswith(prefix)", True),
        ("word in side.title", True),
        ("print(side.title)", False),
        ("isinstance(source, Optimizer)", False),
    ],
)
def test_what_counts_as_asking_which_backend(code, asks):
    assert any(map(asks_which_backend, ast.walk(ast.parse(code)))) == asks


def test_only_backends_know_which_backend_they_are():
    outside = {path: tree for path, tree in SOURCES.items() if package_of(path) != "backends"}
    asking = [
        (path, node.lineno) for path, tree in outside.items() for node in ast.walk(tree) if asks_which_backend(node)
    ]
    assert asking == []
    runtimes = {file_of(target.partition(":")[0]) for target in registry.BUILT_IN.values()}
    assert [edge for edge in EDGES if edge[0] in outside and edge[1] in runtimes] == []


def test_openvino_is_named_in_its_folder_and_in_the_registry():
    def names_it(path):
        constants = (node.value for node in ast.walk(SOURCES[path]) if isinstance(node, ast.Constant))
        return "openvino" not in path.parts and any("backends.openvino" in str(value) for value in constants)

    assert [path.as_posix() for path in SOURCES if names_it(path)] == ["backends/registry.py"]
    assert [edge for edge in EDGES if "openvino" in edge[1].parts and "openvino" not in edge[0].parts] == []


def test_one_module_takes_graphs_into_graphsurgeon_and_back():
    def converts(tree):
        return any(getattr(node, "attr", "") in ("import_onnx", "export_onnx") for node in ast.walk(tree))

    assert [path.as_posix() for path, tree in SOURCES.items() if converts(tree)] == ["graph/round_trip.py"]


def test_every_public_class_says_what_it_is():
    classes = [(path, node) for path, tree in SOURCES.items() for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [(path, node.name) for path, node in classes if node.name[0] != "_" and not ast.get_docstring(node)] == []


def test_the_files_that_the_architecture_names_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = [each for each in re.findall(r"`([\w/]+(?:\.py|/))`", page) if "NAME" not in each]
    assert (
        len(paths) > 30 and [each for each in paths if not any((top / each).exists() for top in (ROOT, PACKAGE))] == []
    )
    assert all(f"`{names[0]}/`" in page for names in LAYERS)
