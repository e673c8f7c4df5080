"""The HTML page, in Chromium with its network switched off."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks import page as browsing
from benchmarks import quantizers
from benchmarks.graphs import chain, decoder
from layerdiff import compare
from layerdiff.core.text import figure, percent, printable
from layerdiff.wording.terms import TERMS
from tests.support import (
    FIXTURES,
    HOSTILE,
    changed,
    encoder,
    fault_in_a_stretch,
    faulty_run,
    live,
    minilm,
    recorded,
    words_in_a_shell,
)

webdriver = pytest.importorskip("selenium.webdriver")
Keys = webdriver.Keys
FP16 = {"candidate": "emulate", "precision": "fp16"}
SQUARE = "/encoder/layer.2/LayerNorm/Pow"


def of_int8():
    model, samples = quantizers.network(0)
    loud = [{name: 3 * x for name, x in samples[0].items()}]
    return model, loud, {"candidate": "ort", "candidate_model": quantizers.quantized(model, samples)}


def of_a_fault():
    model, feeds = encoder()
    return (
        model,
        feeds,
        {"candidate": "ort", "candidate_model": changed(model, "/encoder/layer.1/act/Tanh", "Softsign")},
    )


KINDS = {
    "healthy": lambda: (*encoder(), FP16),
    "exact": lambda: (*encoder(), {"candidate": "ort"}),
    "overflow": lambda: (*encoder(loud=[1, 2, 3]), FP16),
    "fault": of_a_fault,
    "int8": of_int8,
    "decoder": lambda: (decoder(), {"input_ids": np.int64([[3, 5, 7]])}, {**FP16, "steps": 4, "require": "kl<=0.1"}),
    "optimization": lambda: (*live("ort-hidden-matvec")[::2], {"candidate": "ort"}),
}


class Page:
    def __init__(self, browser, folder, reports):
        self.browser, self._folder, self._reports = browser, folder, reports
        self.js = browser.execute_script

    def open(self, kind, width=1100):
        """One of `KINDS`, whose report it returns, or else a file in the working folder."""
        path = (self._folder if kind in KINDS else Path.cwd()) / f"{kind}.html"
        if kind in KINDS and kind not in self._reports:
            model, feeds, options = KINDS[kind]()
            self._reports[kind] = compare(model, feeds, html=path, **options)
        browsing.view(self.browser, width)
        self.browser.get("about:blank")
        self.browser.get(path.as_uri())
        return self._reports.get(kind)

    def __call__(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        """Once the events that are under way have been handled."""
        self.browser.execute_async_script(browsing.PAINTED)
        return self.js("return [...document.querySelectorAll(arguments[0])].map(x => x.innerText.trim())", selector)

    def text(self, selector):
        return self.texts(selector)[0]

    def rows(self, section):
        return [row.split("\t") for row in self.texts(f"#{section} > table tbody tr")]

    def press(self, *keys):
        webdriver.ActionChains(self.browser, duration=0).send_keys(*keys).perform()

    def copied(self, button):
        button.click()
        return self.browser.execute_async_script("navigator.clipboard.readText().then(arguments[0])")

    def unfold(self):
        while self("details:not([open])"):
            self.js("document.querySelectorAll('details').forEach(x => { x.open = true; })")
            self.browser.execute_async_script(browsing.PAINTED)


@pytest.fixture(scope="module")
def shared_page(tmp_path_factory):
    if not shutil.which("chromedriver"):
        pytest.skip("needs Chromium and its driver")
    with browsing.chromium() as browser:
        browser.execute_cdp_cmd("Browser.grantPermissions", {"permissions": ["clipboardReadWrite"]})
        yield Page(browser, tmp_path_factory.mktemp("pages"), {})


@pytest.fixture
def page(shared_page):
    yield shared_page
    assert shared_page.browser.get_log("browser") == []


def test_the_quantizers_are_ranked_with_what_they_clip(page):
    ranking = page.open("int8").quantizers
    rows = page.rows("quantizers")
    assert [row[4] for row in rows] == [percent(each.clipped) for each in ranking[:10]] and ranking[0].clipped > 0.01
    assert rows[0][6] == figure(ranking[0].cost) and len(page("#quantizers tbody tr")) == len(ranking)


def test_an_overflow_has_its_true_peak_and_a_pattern_is_one_finding(page):
    report = page.open("overflow")
    peak = next(row.peak for row in report.layers if row.node == SQUARE)
    assert [SQUARE, f"{peak:.3g}", "65,504", f"{peak / 65504:.3g} times it"] in page.rows("ranges")[:3] and peak > 1e5
    assert len(page(".finding")) == 1 and "overflows in 3 layers" in page.text(".finding")
    assert len(page(".finding details li")) == 2 and len(page(".box.blamed")) == 1


def test_metrics_and_generation(page):
    report = page.open("decoder")
    assert page.rows("metrics")[0][::3] == ["kl", "<= 0.1: holds"]
    assert f"mean {figure(report.generation.mean_kl)}" in page.text("#generation")
    assert [row[0] for row in page.rows("outputs")] == ["logits"] and "state" in page.text("#outputs summary")


def test_the_account_of_the_outputs_error(page):
    report = page.open("fault")
    seen, fault, *_, limit = page.rows("account")
    assert (seen[1], fault[1], limit[1]) == (figure(report.worst.error), figure(report.findings[0].cost), "2.0e-02")
    assert "layer.1/act/Tanh" in fault[0] and "Nothing is left over" not in page.text("#account")
    page.open("healthy")
    assert "rounding" in page.rows("account")[1][0] and "Nothing is left over" in page.text("#account")


def test_blocks_are_coloured_by_cost_and_open_down_to_nodes(page):
    page.open("overflow")
    layers = page("#tree .inside summary")
    steps = [int(each.find_element("tag name", "i").get_attribute("class")[-1]) for each in layers]
    assert len(layers) == 4 and steps[0] <= 4 < min(steps[1:]) and not page(f"#tree a[href='#node={SQUARE}']")
    layers[2].click()
    next(each for each in page("#tree summary") if "LayerNorm" in each.text).click()
    page(f"#tree a[href='#node={SQUARE}']")[0].click()
    assert SQUARE in page.text("#selected h3")


def test_a_flat_model_opens_down_to_nodes_too(page):
    report = compare(chain(300)[0], candidate="ort", html="flat.html")
    page.open("flat")
    assert page.text("#tree summary b") == "nodes 1 to 50"
    page.unfold()
    assert len(page("#tree a")) == len(report.layers)


def test_each_node_has_an_address_that_back_and_reload_keep(page):
    page.open("fault")
    page(".box")[0].click()
    first, address = page.text("#selected h3"), page.browser.current_url
    page("#selected a")[0].click()
    assert page.text("#selected h3") != first and "#node=/encoder/layer.1/" in address
    page.browser.back()
    assert (page.text("#selected h3"), page.browser.current_url) == (first, address)
    page.browser.refresh()
    assert page.text("#selected h3") == first
    assert page.js("return Math.abs(document.getElementById('node').getBoundingClientRect().top) < 50")
    page.browser.back()
    assert "act/Tanh" in page.text("#selected h3")
    page.js("location.hash = '#node=<b>%E0'")
    assert "has no node" in page.text("#selected h3") and not page("#selected b")


def test_the_plot_snaps_to_the_nearest_point_and_names_it(page):
    report = page.open("healthy")
    plot = page("#plot")[0]
    page.js("arguments[0].scrollIntoView({block: 'center'})", plot)
    line = [
        tuple(map(float, each)) for each in re.findall(r"([\d.]+) ([\d.]+)", page("#plot .total")[0].get_attribute("d"))
    ]
    plotted = [row for row in report.layers if row.rel_l2 and not row.harmless]
    top = min(range(len(line)), key=lambda at: line[at][1])
    x, y = line[top][0] - plot.size["width"] / 2 + 2, line[top][1] - plot.size["height"] / 2 - 2
    webdriver.ActionChains(page.browser, duration=0).move_to_element_with_offset(plot, round(x), round(y)).perform()
    assert f'"{plotted[top].node}": total {figure(plotted[top].rel_l2)}' in page.text("#pointed")
    webdriver.ActionChains(page.browser, duration=0).click().perform()
    assert f'"{plotted[top].node}"' in page.text("#selected h3")
    heights = [y for _, y in line]
    assert max(heights) - min(heights) > plot.size["height"] / 3 and "1 or more" not in page.text("#depth")


def test_error_maps_share_one_scale_with_a_key_and_axes(page):
    def steps(kind):
        page.open(kind)
        return {int(each.get_attribute("class")[-1]) for each in page("#maps path")}

    assert steps("exact") == {0} and max(steps("healthy")) == 4 and max(steps("fault")) >= 6
    assert page.texts("#maps .key li")[1::5] == ["1.0e-06", "1.0e-01"]
    assert page.texts("#maps .axes span")[:2] == ["axis 1: 0 to 7 →", "axis 2: 0 to 31 →"]
    assert page.texts("#maps a") == ["/encoder/layer.1/act/Tanh"]


def test_the_page_of_an_optimization_points_at_no_innocent_node(page):
    if not page.open("optimization").findings:
        pytest.skip("this ONNX Runtime has the fault no more")
    assert not page("#maps a, .box, .badge.bad, #plot .blame, #plot .cursor, tr.selected")
    assert page("#maps .step7") and "marked run, which is right" in page.text("#depth")


def test_a_search_by_words_counts_and_says_when_nothing_matches(page):
    report = page.open("healthy")
    page("#search")[0].send_keys("POW  layer.2")
    assert page.texts("td.node") == [SQUARE] and page.text("#count").startswith(f"1 of {len(report.layers)} matches")
    page("#search")[0].send_keys(" zebra")
    assert page.text("#count").startswith("No node matches") and not page("td.node")


def test_sorting_leaves_the_harmless_last(page):
    report = page.open("healthy")
    page("button[data-key=total]")[0].click()
    page("#more")[0].click()
    totals = page.texts("td.total")
    assert float(totals[0]) < 0.02 and "1.0e+00" in totals[-8:] and len(totals) == len(report.layers)


def test_an_unobserved_node_can_be_found_and_says_so(cli, page):
    fault_in_a_stretch(cli, "unseen", "--html", "page.html")
    page.open("page")
    page("#search")[0].send_keys("unseen", Keys.TAB * 8, Keys.ENTER)
    assert "was not returned" in page.text("#selected")


@pytest.mark.parametrize("kind", ["healthy", "overflow", "int8", "decoder"])
def test_terms_are_explained_in_their_section_and_errors_have_one_form(page, kind):
    page.open(kind)
    page.unfold()
    unexplained = page.js(
        """return [...document.querySelectorAll('section')].flatMap(section => {
            const texts = (selector) => [...section.querySelectorAll(selector)].map(x => x.textContent);
            return texts('th, .figures dt').filter(x => arguments[0].includes(x) && !texts('.terms dt').includes(x));
        })""",
        list(TERMS),
    )
    assert unexplained == [] and len(page(".terms")) > 8
    assert not re.search(r"\de[-+]\d\b", page.text("body"))
    errors = page.texts("td[data-label*=error], td[data-label=cost]")
    assert errors and all(re.fullmatch(r"(≈?\d\.\de[-+]\d\d( to \S+)?|≈?0|-|inf|nan)", each) for each in errors)


def test_a_command_is_code_that_its_button_copies(page):
    page.open("overflow")
    assert page.copied(page(".finding .copy")[0]) == page.text(".finding code") == "layerdiff fix --precision fp16"
    assert page.text(".finding .copy") == "Copied"


@pytest.mark.parametrize("width", [1100, 390])
def test_the_keyboard_reaches_everything_and_the_focus_is_never_hidden(page, width):
    page.open("fault", width)
    page.js(
        """window.stops = [];
        addEventListener('keyup', () => {
            const element = document.activeElement, box = element.getClientRects()[0];
            const top = document.elementFromPoint(box.left + box.width / 2, box.top + box.height / 2);
            const shows = element.contains(top) && getComputedStyle(element).outlineStyle !== 'none';
            stops.push([element.id || element.tagName, shows]);
        })"""
    )
    number = page.js(
        "return [...document.querySelectorAll(arguments[0])].filter(x => x.checkVisibility()).length",
        "a, button, input, summary, #plot",
    )
    page.press(Keys.TAB * number)
    stops = page.js("return stops")
    assert all(shows for _, shows in stops) and stops[-1][0] == "more" and {"plot", "SUMMARY"} <= dict(stops).keys()


def test_the_plot_and_back_work_by_keyboard(page):
    last = page.open("healthy").layers[-2]
    page.js("document.getElementById('plot').focus()")
    page.press(Keys.END, Keys.LEFT, Keys.ENTER)
    assert f'"{last.node}"' in page.text("#selected h3")
    link = page("td.node a")[3]
    link.send_keys(Keys.ENTER)
    assert page.text(":focus") == page.text("#selected h3")
    page.browser.back()
    assert page.text(":focus") == link.text


@pytest.mark.parametrize("kind", ["healthy", "overflow", "int8", "decoder"])
def test_at_390_pixels_no_value_is_cut_off(page, kind):
    page.open(kind, 390)
    page.unfold()
    cut_off = page.js(
        """return [...document.querySelectorAll('body *:not(script, path, circle)')].filter(element => {
            const box = element.getBoundingClientRect();
            const spills = element instanceof HTMLElement && element.scrollWidth > element.clientWidth + 1;
            return box.width && (box.left < 0 || box.right > 390 || (element.clientWidth && spills));
        }).map(element => element.outerHTML.slice(0, 80))"""
    )
    assert cut_off == [] and page.js("return document.documentElement.scrollWidth") <= 390


def test_light_and_dark(cli, page):
    cli("run", *recorded("head-tf32"), "--html", "page.html")
    page.open("page")
    before = page("body")[0].value_of_css_property("background-color")
    page("#theme")[0].click()
    assert page("body")[0].value_of_css_property("background-color") != before and page("#plot .own")


def test_a_run_of_the_first_release_makes_a_page(cli, page):
    cli("show", "--run", FIXTURES / "saved-run-1", "--html", "page.html")
    page.open("page")
    assert page.text("h1").startswith("DIVERGED") and page.text("td.node") == "c1" and len(page(".box")) == 5
    assert "triangle" in page.text("#selected h3") and len(page("#maps figure")) == 2


@pytest.mark.parametrize("name", HOSTILE)
def test_a_name_stays_text_in_addresses_and_commands_too(cli, page, name):
    faulty_run(cli, "--html", "page.html", name=name)
    page.open("page")
    page(".finding .facts a")[0].click()
    page.browser.refresh()
    assert page.js("return document.querySelector('#selected h3').firstChild.data") == f'Tanh "{printable(name)}" '
    assert not page("img, .finding code") and len(page("script")) == 2
    words = words_in_a_shell(page.copied(page("#selected .copy")[-1]))
    assert words[-1] == name and cli(*words, report=False).code == 0 and not Path("pwned").exists()
    fault_in_a_stretch(cli, name, "--html", "page.html")
    page.open("page")
    [button] = page(".finding .copy")
    assert words_in_a_shell(page.copied(button))[3] == name


def test_minilm_fits_in_a_small_page_without_its_weights(cli, page):
    model, inputs = minilm()
    result = cli(
        "run", model, "--inputs", inputs, "--candidate", "emulate", "--precision", "fp16", "--html", "page.html"
    )
    assert result.report["verdict"] == "rounding" and Path("page.html").stat().st_size < 500_000
    assert len(result.out.splitlines()) <= 40 and not re.search(r"e\+\d\d", result.out)
    page.open("page")
    assert not page(".badge.bad, #tree .step5") and page.js("return performance.getEntriesByType('resource')") == []


def test_the_page_of_a_search_has_its_steps_and_its_reproducer(cli, page):
    result = cli("bisect", *live("ort-hidden-norm"), "--candidate", "ort", "--repro", "repro", "--html", "page.html")
    if not result.findings:
        pytest.skip("this ONNX Runtime has the fault no more")
    page.open("page", 840)
    assert page.texts("#bisection li") == result.report["steps"]
    assert page.copied(page("#bisection .copy")[0]) == f"cd repro && {result.report['reproducer']['command']}"
    assert len(page(".box.blamed")) == len(result.findings[0][1]) and not page("#maps a")
    assert page.js("return document.documentElement.scrollWidth") <= 840
