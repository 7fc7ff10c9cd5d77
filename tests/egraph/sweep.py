"""Compares many random graphs with the float64 reference: python -m tests.egraph.sweep cpu 0 20000"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial

from meganeura.backends import Cpu, find_compiler
from meganeura.process import usable_cores
from tests.egraph.random_graphs import random_graph
from tests.support import against_reference


@cache
def _cpu(flags):
    compiler = find_compiler()
    return Cpu(replace(compiler, command=(*compiler.command, *flags.split())), threads=1)


def compare(device, flags, seed):
    """What went wrong, if anything did. Every fifth graph is not optimized."""
    try:
        against_reference(*random_graph(seed), _cpu(flags) if device == "cpu" else device, seed % 5 > 0, 1e-4)
    except Exception as error:
        return f"{seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("first", type=int, help="seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--flags", default="", help="for the C compiler, which takes half of the time; as --flags=-O1")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which to stop")
    args = parser.parse_args()
    seeds, deadline, failures = range(args.first, args.first + args.count), time.monotonic() + args.seconds, 0
    with tempfile.TemporaryDirectory() as os.environ["MEGANEURA_CACHE"]:
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(len(usable_cores()), multiprocessing.get_context("spawn")) as pool:
            for done, problem in enumerate(pool.map(partial(compare, args.device, args.flags), seeds), 1):  # noqa: B007
                if problem:
                    failures += 1
                    print(problem, flush=True)
                if time.monotonic() > deadline:
                    pool.shutdown(cancel_futures=True)
                    break
    print(f"{done} graphs from seed {args.first} on {args.device}: {failures} differ")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
