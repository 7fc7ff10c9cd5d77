"""Compares many random graphs with the float64 reference: python -m tests.egraph.sweep cpu 0 20000

A graph takes about two seconds of one core. With GCC, these options make that half a second:

    --together 8 --flags="-O0 -Dalways_inline=unused -pipe -fuse-ld=gold"
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from itertools import islice

import numpy as np

import meganeura as mn
from meganeura.ir.evaluate import evaluate
from meganeura.passes.autodiff import differentiate
from meganeura.passes.resolve import Resolved
from meganeura.process import usable_cores
from meganeura.runtime import Cpu, find_compiler
from tests.egraph.random_graphs import random_graph

_TOLERANCE = 1e-4


@cache
def _cpu(flags):
    compiler = find_compiler()
    return Cpu(replace(compiler, command=(*compiler.command, *flags.split())), threads=1)


def _errors(function, arrays, device, optimize):
    """For each result that is off: its error, NumPy's in float32, how far the inputs' last bits move it, its scale."""
    reference, arrays = mn.compile(function, "reference"), [np.float32(x) for x in arrays]
    exact, found = reference(*arrays), mn.compile(function, device, optimize)(*arrays)
    errors = [abs(x - y).max() / abs(y).max() for x, y in zip(found, exact, strict=True)]
    if not (off := [i for i, error in enumerate(errors) if not error <= _TOLERANCE]):
        return []
    graph = mn.trace(function, *arrays)._computation()
    given = dict(zip(graph.inputs, arrays))
    roots = differentiate(Resolved(graph, False).computation).roots
    plain = evaluate(roots, lambda node: given[node] if node in given else node.attrs[0].read(), "float32")
    rng = np.random.default_rng(0)
    moved = reference(*(np.nextafter(x, np.float32(rng.choice([-np.inf, np.inf], x.shape))) for x in arrays))
    scales = [abs(y).max() for y in exact]
    return [(errors[i], *(abs(x[i] - exact[i]).max() / scales[i] for x in (plain, moved)), scales[i]) for i in off]


def _joined(seeds):
    """One function with the arguments and results of all."""
    functions, arrays = zip(*map(random_graph, seeds))

    def function(*inputs):
        rest = iter(inputs)
        return [y for own, given in zip(functions, arrays) for y in own(*islice(rest, len(given)))]

    return function, [x for given in arrays for x in given]


def compare(device, flags, seeds):
    """Lines about what is remarkable. Every fifth program is not optimized."""
    name, optimize = f"{seeds[0]}" + f" to {seeds[-1]}" * (len(seeds) > 1), seeds[0] // len(seeds) % 5 > 0
    start = time.monotonic()
    try:
        errors = _errors(*_joined(seeds), _cpu(flags) if device == "cpu" else device, optimize)
    except Exception as error:
        return [f"{name} fails: {type(error).__name__}: {' '.join(str(error).split())[:300]}"]
    lines = [
        f"{name} differs: by {ours:.1e} of {scale:.1e}; NumPy in float32 by {theirs:.1e}; a last bit makes {moved:.1e}"
        for ours, theirs, moved, scale in errors
    ]
    seconds = time.monotonic() - start
    return lines + [f"{name} is slow: {seconds:.0f} s"] * (seconds > 20 * len(seeds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["cpu", "gpu"])
    parser.add_argument("first", type=int, help="seed")
    parser.add_argument("count", type=int)
    parser.add_argument("--flags", default="", help="for the C compiler, which takes half of the time; as --flags=-O1")
    parser.add_argument("--together", type=int, default=1, help="graphs in one program")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="after which to stop")
    args = parser.parse_args()
    seeds, deadline, failures = range(args.first, args.first + args.count), time.monotonic() + args.seconds, 0
    groups, done = [seeds[i : i + args.together] for i in range(0, args.count, args.together)], 0
    with tempfile.TemporaryDirectory() as os.environ["MEGANEURA_CACHE"]:
        os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with ProcessPoolExecutor(len(usable_cores()), multiprocessing.get_context("spawn")) as pool:
            for group, lines in zip(groups, pool.map(partial(compare, args.device, args.flags), groups)):
                done += len(group)
                if lines:
                    failures += 1
                    print(*lines, sep="\n", flush=True)
                if time.monotonic() > deadline:
                    pool.shutdown(cancel_futures=True)
                    break
    print(f"{done} graphs from seed {args.first} on {args.device}: {failures} to look at")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
