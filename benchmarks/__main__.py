"""Run the benchmarks, and write results.json: python -m benchmarks [NAME ...]"""

import argparse
import importlib
import json
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.timing import copy_bandwidth

NAMES = (
    "attention",
    "invariant",
    "invariant_ops",
    "window",
    "block_sparse_attention",
    "indexer",
    "fp4_scores",
    "block_selection",
    "topk",
    "router",
    "metadata",
    "v4_metadata",
    "compress",
    "gather",
    "softmax",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--out", type=Path, default=Path("build/benchmarks"), metavar="DIR")
    where.add_argument(
        "--publish",
        dest="out",
        action="store_const",
        const=Path("docs/results"),
        help="write to docs/results instead of build/benchmarks",
    )
    args = parser.parse_args()
    if unknown := set(args.names) - set(NAMES):
        parser.error(f"there is no benchmark {', '.join(unknown)}")
    if not torch.cuda.is_available():
        parser.error("the benchmarks need a GPU")

    machine = {name: version(name) for name in ("torch", "triton", "sglang", "flashinfer-python")}
    machine |= {"gpu": torch.cuda.get_device_name(), "copy_tb_s": round(copy_bandwidth() / 1e6, 2)}
    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in args.names or NAMES:
        torch.manual_seed(0)
        measured = importlib.import_module(f"benchmarks.{name}").run()
        torch.cuda.empty_cache()
        print(name, json.dumps(measured), flush=True)
        results[name] = {"machine": machine, "results": measured}
        path.write_text(json.dumps(results, indent=1) + "\n")


main()
