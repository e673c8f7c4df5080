"""Draws the README's pictures: screen.svg from `layerdiff demo`, and page.png from the last run in this folder.

python docs/pictures.py
"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).absolute().parent
LAYERDIFF = [sys.executable, "-m", "layerdiff"]
ONLY_TWO_SECTIONS = """
const others = document.querySelectorAll('section:not(#findings, #depth), .terms, footer, #findings > p');
others.forEach(each => { each.hidden = true; });
return document.body.offsetHeight
"""


def draw_screen(folder):
    terminal = {**os.environ, "FORCE_COLOR": "1", "TTY_INTERACTIVE": "0", "COLUMNS": "88", "TERM": "xterm"}
    output = subprocess.check_output([*LAYERDIFF, "demo"], cwd=folder, env=terminal, text=True)
    console = Console(file=io.StringIO(), width=88, record=True)
    console.print(Text.from_ansi(output.rstrip()))
    picture = console.export_svg(title="layerdiff demo", unique_id="s")
    (DOCS / "screen.svg").write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL), encoding="utf-8")


def draw_page(page):
    sys.path.insert(0, str(DOCS.parent))
    from benchmarks.page import chromium, view

    subprocess.check_output([*LAYERDIFF, "show", "--html", page])
    with chromium() as browser:
        view(browser, 900, 2000)
        browser.get(page.as_uri())
        view(browser, 900, browser.execute_script(ONLY_TWO_SECTIONS))
        picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
    picture.quantize(32, Image.Quantize.FASTOCTREE).save(DOCS / "page.png", optimize=True)


with tempfile.TemporaryDirectory() as scratch:
    draw_screen(scratch)
    draw_page(Path(scratch, "page.html"))
