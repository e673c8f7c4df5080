"""The public names, the package and the manual."""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import layerdiff
from layerdiff.cli import group, polygraphy
from layerdiff.wording.terms import TERMS
from tests.support import ROOT, changed, commands, environment, recorded, small

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_public_names():
    public = ["BackendError", "InputError", "LayerdiffError", "Report", "assert_close", "bisect", "compare"]
    assert layerdiff.__all__ == public and all(callable(getattr(layerdiff, name)) for name in public)


def test_the_api_prints_and_saves_nothing(capfd):
    model, feeds = small()
    assert layerdiff.assert_close(model, feeds, candidate="ort").verdict == "match"
    with pytest.raises(AssertionError, match='Tanh "act"'):
        layerdiff.assert_close(model, feeds, candidate="ort", candidate_model=changed(model, "act", "Softsign"))
    assert capfd.readouterr() == ("", "") and not any(Path().iterdir())


def test_help_loads_no_heavy_library():
    code = (
        "import sys; from layerdiff.cli import invoke; invoke(['--help']); print({'numpy', 'rich'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(), text=True).endswith("set()\n")


def test_the_wheel_works_outside_the_checkout():
    pytest.importorskip("hatchling")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")
    command = [sys.executable, "-m", "layerdiff", "demo", "--html", "../page.html"]
    assert "ROUNDING" in subprocess.check_output(command, cwd="site", text=True)
    assert Path("page.html").exists() and Path("site/layerdiff/py.typed").exists()


def test_the_readmes_commands_run(cli):
    shutil.copytree(ROOT / "fixtures", "fixtures")
    results = [(words[0], cli(*words, report=False)) for words in commands(PAGES[0].read_text(encoding="utf-8"))]
    codes = [("run", 1), ("show", 0), ("run", 1), ("bisect", 1), ("fix", 0), ("check", 0), ("inspect", 0)]
    assert [(name, result.code) for name, result in results] == codes
    assert all(result.out for _, result in results)


def test_the_readmes_picture_is_todays_screen(cli):
    picture = re.sub(r"<[^>]*>|&#160;|\s", "", (ROOT / "docs/screen.svg").read_text(encoding="utf-8"))
    verdict = cli("demo").text.partition("ROUNDING")[2]
    assert re.sub(r"\s", "", verdict) in picture.replace("&#x27;", "'")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_commands_parse_and_its_links_lead_somewhere(page):
    for name, *words in commands(page.read_text(encoding="utf-8")):
        group.commands[name].make_context(name, words)
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_every_flag_is_in_the_manual():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    flags = {flag for command in group.commands.values() for each in command.params for flag in each.opts}
    flags |= {flag for hinted in polygraphy._HINTS for flag in hinted}
    assert {flag for flag in flags if flag.startswith("--") and not re.search(rf"{flag}(?![\w-])", manual)} == set()


def test_polygraphys_flags_work_or_say_what_to_type(cli):
    model, _, inputs, _, outputs = recorded("detector-fp16", plain=False)
    report = cli("run", model, "--load-inputs", inputs, "--load-outputs", outputs, "--fp16").report
    assert (report["verdict"], report["candidate"]["precision"]) == ("rounding", "fp16")
    assert cli("run", model, "--onnxrt").report["candidate"]["backend"] == "ort"
    result = cli("run", model, "--onnx-outputs", "mark", "all")
    assert result.code == 2 and "marked without it" in result.err


def test_the_glossary_has_each_term_of_the_page():
    glossary = (ROOT / "docs/glossary.md").read_text(encoding="utf-8")
    entries = {term for line in re.findall(r"^\| (.*?) \|", glossary, re.MULTILINE) for term in line.split(", ")}
    assert TERMS.keys() - entries == set()


def test_the_changelog_starts_with_this_version():
    assert re.findall(r"^## (\S+)", PAGES[1].read_text(encoding="utf-8"), re.MULTILINE)[0] == layerdiff.__version__


def test_each_command_with_flags_that_a_sentence_prints_is_whole():
    sources = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("layerdiff/wording/*.py"))
    printed = re.findall(r'[`"]layerdiff (\w+ -[^`"]*)', sources.replace("{precision}", "fp16"))
    assert len(printed) >= 2
    for name, *words in map(str.split, printed):
        group.commands[name].make_context(name, words)
