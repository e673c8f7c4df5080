"""The HTML page, in Chromium with its network switched off."""

import os
import shutil
from pathlib import Path

import pytest

from tests.support import FIXTURES, MARKUP, faulty_run, minilm, recorded

webdriver = pytest.importorskip("selenium.webdriver")


@pytest.fixture(scope="module")
def chromium():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("needs Chromium and its driver")
    options = webdriver.ChromeOptions()
    flags = ["--headless=new", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    for flag in flags + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        browser.set_window_size(1100, 900)
        yield browser


@pytest.fixture
def page(chromium):
    def find(selector):
        if not chromium.current_url.startswith(Path.cwd().as_uri()):
            chromium.get(Path("page.html").absolute().as_uri())
        return chromium.find_elements("css selector", selector)

    yield find
    assert chromium.get_log("browser") == []


def test_sorting_searching_and_selecting(cli, page):
    cli("show", "--run", FIXTURES / "saved-run-1", "--html", "page.html")
    assert page("h1")[0].text.startswith("DIVERGED") and page("td.node")[0].text == "c1"
    page("button[data-key=own_error]")[0].click()
    assert page("td.node")[0].text == "triangle"
    page("td.node")[-1].click()
    assert f'"{page("td.node")[-1].text}"' in page("#selected")[0].text
    page("#search")[0].send_keys("relu")
    assert {cell.text for cell in page("td.op")} == {"Relu"}
    page("g.blamed")[0].click()
    assert page("tr.selected td.node")[0].text == "triangle" and len(page("g.node")) == 5 and page("canvas")


def test_light_and_dark(cli, page):
    cli("run", *recorded("head-tf32"), "--html", "page.html")
    before = page("body")[0].value_of_css_property("background-color")
    page("#theme")[0].click()
    assert page("body")[0].value_of_css_property("background-color") != before and page("#plot .own")


@pytest.mark.parametrize("name", [MARKUP, "</script><script>alert(1)</script><!--$data"])
def test_a_name_stays_text(cli, page, name):
    faulty_run(cli, "--html", "page.html", name=name)
    assert page("td.node")[1].text == name and name in page(".finding")[0].text
    assert not page("img") and len(page("script")) == 2


def test_minilm_fits_in_a_small_page(cli, page):
    model, inputs = minilm()
    result = cli(
        "run", model, "--inputs", inputs, "--candidate", "emulate", "--precision", "fp16", "--html", "page.html"
    )
    assert result.report["verdict"] == "rounding" and Path("page.html").stat().st_size < 500_000
    page("#more")[0].click()
    assert len(page("td.node")) == len(result.report["layers"])
