"""Draws screen.svg from the real output of `layerdiff demo`: python docs/screen.py"""

import io
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

with tempfile.TemporaryDirectory() as folder:
    terminal = {**os.environ, "FORCE_COLOR": "1", "TTY_INTERACTIVE": "0", "COLUMNS": "88", "TERM": "xterm"}
    output = subprocess.check_output([sys.executable, "-m", "layerdiff", "demo"], cwd=folder, env=terminal, text=True)
console = Console(file=io.StringIO(), width=88, record=True)
console.print(Text.from_ansi(output.rstrip()))
picture = re.sub(
    r"@font-face \{.*?\}\s*", "", console.export_svg(title="layerdiff demo", unique_id="s"), flags=re.DOTALL
)
Path(__file__).with_suffix(".svg").write_text(picture, encoding="utf-8")
