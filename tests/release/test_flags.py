"""Every command keeps the release's arguments, and reads their values as it did."""

import pytest

from layerdiff.cli import group

# Each flag with a value that it took, and what that became.
REPORTING = {"--json": ("f", "f"), "--all": (None, True)}
SHAPES = dict.fromkeys(("--shapes", "--input-shapes"), ("x:1", ("x:1",)))
INPUTS = {
    **SHAPES,
    **dict.fromkeys(("--inputs", "--load-inputs"), ("f", "f")),
    **dict.fromkeys(("--samples", "--iterations", "--seed"), ("3", 3)),
}
LIMITS = dict.fromkeys(("--atol", "--rtol", "--max-error"), ("1e-3", 1e-3))
BUILDING = {
    **{f"--{trt}{bound}-shapes": ("x:1", ("x:1",)) for bound in ("min", "opt", "max") for trt in ("", "trt-")},
    "--workspace": ("2G", "2G"),
    "--plugins": ("f", ("f",)),
    "--timeout": ("2.5", 2.5),
}
COMPARING = {
    **REPORTING,
    **INPUTS,
    **LIMITS,
    **BUILDING,
    **dict.fromkeys(("--candidate", "--reference", "--candidate-model", "--candidate-plain"), ("f", "f")),
    **dict.fromkeys(("--calibration-cache", "--html", "--save", "--repro", "--load-outputs"), ("f", "f")),
    **dict.fromkeys(("--trt", "--onnxrt", "--fp16", "--bf16", "--tf32"), (None, True)),
    "--precision": ("FP16", "fp16"),
    "--allow": ("node", ("node",)),
    "--memory": ("4G", "4G"),
}
OUTPUT = dict.fromkeys(("-o", "--output"), ("f", "f"))

# For each command: what it needs, and its flags.
COMMANDS = {
    "run": (["m"], COMPARING),
    "bisect": ([], COMPARING | {"--run": ("f", "f"), "--workaround": ("f", "f"), "--max-builds": ("3", 3)}),
    "show": (
        [],
        REPORTING | dict.fromkeys(("--run", "-o", "--export", "--html"), ("f", "f")) | {"--sample": ("3", 3)},
    ),
    "triage": ([], {"--run": ("f", "f")}),
    "fix": (
        ["m", "-o", "other", "--precision", "bf16"],
        {
            **REPORTING,
            **INPUTS,
            **LIMITS,
            **BUILDING,
            **OUTPUT,
            **dict.fromkeys(("--candidate", "--candidate-model"), ("f", "f")),
            "--precision": ("FP16", "fp16"),
            "--memory": ("4G", "4G"),
            "--max-builds": ("3", 3),
        },
    ),
    "check": (["m"], REPORTING | SHAPES | OUTPUT),
    "inspect": (
        ["one", "other"],
        {
            **REPORTING,
            **INPUTS,
            **BUILDING,
            "--precision": ("FP8", ("fp8",)),
            "--profile": ("f", ("f",)),
            "--model": ("f", "f"),
            "--capability": ("8.6", "8.6"),
        },
    ),
    "mark": (
        ["m", "-o", "other"],
        {
            **REPORTING,
            **INPUTS,
            **OUTPUT,
            **dict.fromkeys(("--from", "--to"), ("node", "node")),
            "--node": ("node", ("node",)),
            "--every": ("3", 3),
            "--precision": ("FP16", "fp16"),
        },
    ),
    "demo": ([], REPORTING | {"--html": ("f", "f")}),
    "doctor": ([], REPORTING | {"--capability": ("8.6", "8.6")}),
}
EVERY_PRECISION = ("fp32", "tf32", "fp16", "bf16", "int8")
PRECISIONS = {
    **dict.fromkeys(("run", "bisect", "mark"), EVERY_PRECISION),
    "fix": ("fp16", "bf16", "int8"),
    "inspect": (*EVERY_PRECISION, "fp8"),
}


def parsed(name, *words):
    parent = group.make_context("layerdiff", [name])
    return group.commands[name].make_context(name, [*COMMANDS[name][0], *words], parent).params


@pytest.mark.parametrize("name", COMMANDS)
def test_each_flag_is_read_as_it_was(name):
    without = parsed(name)
    for flag, (word, value) in COMMANDS[name][1].items():
        given = parsed(name, flag) if word is None else parsed(name, flag, word)
        assert [given[key] for key in given if given[key] != without[key]] == [value], flag


@pytest.mark.parametrize("name", PRECISIONS)
def test_each_precision_is_still_a_choice(name):
    for precision in PRECISIONS[name]:
        assert {precision, (precision,)} & set(parsed(name, "--precision", precision).values())


def test_optional_arguments():
    assert "m" in parsed("bisect", "m").values() and "node" in parsed("show", "node").values()
    assert ("",) in parsed("inspect", "--profile").values()


def test_version_and_help(cli):
    assert cli("--version", report=False).out.startswith("layerdiff, version ")
    for name in COMMANDS:
        assert cli(name, "-h", report=False).out.startswith(f"Usage: layerdiff {name}")
