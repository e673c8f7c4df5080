"""Is the last run still readable after another is killed at a random moment?

python -m benchmarks.kills [--kills 50] [--seed 1000]
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from benchmarks.graphs import chain
from layerdiff.data import history
from layerdiff.runs import detail, folder


def readable():
    """Every kept run opens, and its last node replays."""
    for path in history.runs():
        with contextlib.closing(folder.read(path)) as run:
            if not detail.examine(run, run.model.outputs[0]).fits:
                return False
    return bool(history.runs())


def trials(kills, seed, environment=None):
    """In the current folder. Half of the kills come just after saving has begun, and the budget forces pruning."""
    onnx.save(chain(200)[0], "model.onnx")
    command = [sys.executable, "-m", "layerdiff", "run", "model.onnx", "--candidate", "ort"]
    environment = {**(environment or os.environ), "LAYERDIFF_DISK": "500K"}
    began = time.monotonic()
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    whole, chance = time.monotonic() - began, random.Random(seed)
    for number in range(kills):
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while number % 2 and process.poll() is None and not any(history.FOLDER.glob(f"work-*-{process.pid}-*/run")):
                time.sleep(0.0005)
            time.sleep(chance.uniform(0, 0.02 if number % 2 else whole))
            process.kill()
        yield readable()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        home = Path.cwd()
        os.chdir(place)
        print(f"readable after {sum(trials(arguments.kills, arguments.seed))} of {arguments.kills} kills")
        os.chdir(home)
