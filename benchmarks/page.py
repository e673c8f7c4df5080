"""How long the page of a large model takes to open, and to answer a search, in Chromium.

python -m benchmarks.page [--nodes 20000]
"""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import layerdiff
from benchmarks.graphs import chain

# Two frames pass, so that the time includes the layout and the painting.
PAINTED = "requestAnimationFrame(() => requestAnimationFrame(arguments[0]))"
SEARCH = f"const box = document.getElementById('search'); box.value = '%s'; box.oninput(); {PAINTED}"


@contextlib.contextmanager
def chromium():
    """Without a network. The tests use it too."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    flags = ["--headless=new", "--disable-dev-shm-usage", "--host-resolver-rules=MAP * ~NOTFOUND", "--disable-quic"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
    for flag in flags + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.set_network_conditions(offline=True, latency=0, throughput=0)
        yield browser


def view(browser, width, height=900, theme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": theme}]}
    )


def open_and_search(browser, page):
    browser.get("about:blank")
    start = time.perf_counter()
    browser.get(page.as_uri())
    browser.execute_async_script(PAINTED)
    opened = time.perf_counter()
    browser.execute_async_script(SEARCH % "matmul 19")
    return opened - start, time.perf_counter() - opened


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20000)
    with tempfile.TemporaryDirectory() as folder:
        page = Path(folder, "page.html")
        report = layerdiff.compare(
            chain(parser.parse_args().nodes)[0], candidate="emulate", precision="fp16", html=page
        )
        with chromium() as browser:
            view(browser, 1100)
            opening, searching = zip(*(open_and_search(browser, page) for _ in range(5)), strict=True)
            found = browser.find_element("id", "count").text
        print(f"{len(report.layers):,} layers, {page.stat().st_size / 1e6:.1f} MB. {found}")
        for what, times in (("opens", opening), ("searches", searching)):
            print(f"{what} in {statistics.median(times):.2f} s, and at worst {max(times):.2f} s")


if __name__ == "__main__":
    main()
