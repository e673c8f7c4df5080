import argparse
import time
from pathlib import Path

import onnx

from . import ARCHITECTURES, LARGE, export


def main():
    parser = argparse.ArgumentParser(description="Export real architectures with random weights to ONNX.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ARCHITECTURES | LARGE, default=ARCHITECTURES, metavar="NAME")
    arguments = parser.parse_args()
    for name in arguments.only:
        start = time.perf_counter()
        path = export(name, arguments.folder)
        seconds = time.perf_counter() - start
        nodes = len(onnx.load(path, load_external_data=False).graph.node)
        megabytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*")) / 1e6
        print(f"{name:16} {nodes:5} nodes {megabytes:7.1f} MB {seconds:6.1f} s", flush=True)


if __name__ == "__main__":
    main()
