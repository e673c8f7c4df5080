"""What a link costs: MiniLM here, and through ssh on loopback with no shared files.

python -m benchmarks.link [--python PATH] [--repeats 5]
"""

import argparse
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks import loopback
from benchmarks.processes import layerdiff

_BATCH, _TOKENS = 2, 64


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default=sys.executable, help="the far interpreter")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    published = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as name, loopback.sshd() as link:
        os.environ["TMPDIR"], folder = name, Path(name)
        (folder / "minilm.onnx").write_bytes(published.read_bytes())
        ids = np.random.default_rng(0).integers(1000, 20000, (_BATCH, _TOKENS))
        np.savez(folder / "in.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=0 * ids)
        far = ["--candidate-python", link.command(arguments.python, folder)]
        print(f"the model is {published.stat().st_size / 1e6:.1f} MB")
        for command in ("run", "bisect"):
            words = [command, "minilm.onnx", "--inputs", "in.npz", "--candidate", "ort"]
            seconds = {"here": [], "far": []}
            for _ in range(arguments.repeats):
                for place, flags in (("here", []), ("far", far)):
                    cost, report = layerdiff(*words, *flags, cwd=folder)
                    seconds[place].append(cost.seconds)
            here, there = map(statistics.median, seconds.values())
            sent, received = link.traffic()
            print(
                f"{command}: {report['verdict']} in {report['builds']} builds; {here:.2f} s here, {there:.2f} s far "
                f"({there / here:.2f} times); {sent / 1e6:.1f} MB sent, {received / 1e6:.1f} MB received"
            )


if __name__ == "__main__":
    main()
