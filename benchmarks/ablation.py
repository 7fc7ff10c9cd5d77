"""What the e-graphs earn: python -m benchmarks.ablation --device cuda --precision bfloat16

It times a step with everything, with no rules, with greedy fusion, and with everything but one family of rules.
Greedy fusion has the same kernels and the older rewrites, but fuses only values that have a single reader.
"""

import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from .timing import TOLERANCES, Process, heading, medians, mib, ms, parser_for, row, seconds_a_step, workloads_of
from .workloads import WORKLOADS

FAMILIES = {
    "results": ("store-alongside", "store-with-statistic", "store-with-column"),
    "parts": ("store-parts", "columns-in-parts", "variance-in-parts", "total-in-parts"),
    "stretches": ("note-stretch",),
    "siblings": ("merge-right-siblings", "merge-left-siblings", "merge-sum"),
    "again": ("store-again",),
    "slabs": ("note-large-product",),
}
_BEYOND_GREEDY = tuple(name for family in FAMILIES if family != "siblings" for name in FAMILIES[family])
_side = {}  # in a side's own process


def start(name, way, device, precision):
    workload = WORKLOADS[name]
    trainer, batches = workload.trainer(device, precision, optimize=way != "no rules"), workload.batches()
    trainer._settings.greedy = way == "greedy"
    trainer._settings.without = _BEYOND_GREEDY if way == "greedy" else FAMILIES.get(way, ())
    _side.update(step=trainer.step, batches=batches)
    return [float(trainer.step(*batch)) for batch in batches[:2]], trainer.report


def timed(count):
    return seconds_a_step(_side["step"], _side["batches"], count)


def measure(name, groups, args):
    """The seconds of everything, each way's time over that, and the peaks. One group at a time is on the device."""

    def started(way):
        return way, (process := Process(warm=True), *process.call(start, name, way, args.device, args.precision))

    sides, ratios, peaks = {}, [], {}
    for ways in groups:
        with ThreadPoolExecutor(args.jobs) as pool:
            sides.update(pool.map(started, [way for way in ("everything", *ways) if way not in sides]))
        for way, (_, losses, report) in sides.items():
            np.testing.assert_allclose(losses, sides["everything"][1], rtol=TOLERANCES[args.precision], err_msg=way)
            peaks[way] = report.peak_bytes
        times = medians({way: partial(side[0].call, timed) for way, side in sides.items()}, args.seconds)
        ratios += [times[way] / times["everything"] for way in ways]
        for way in ways:
            sides.pop(way)[0].close()
    sides["everything"][0].close()
    return times["everything"], ratios, peaks.values()


def main():
    parser = parser_for(__doc__, precision=True)
    parser.add_argument("--families", nargs="*", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--baselines", nargs="*", choices=["no rules", "greedy"], default=["no rules", "greedy"])
    parser.add_argument("--jobs", type=int, default=1, help="ways that compile at once")
    args = parser.parse_args()
    table = []
    heading("time over everything's (MiB)", "everything, ms", *args.baselines, *(f"no {x}" for x in args.families))
    for name in workloads_of(args):
        seconds, ratios, peaks = measure(name, [args.baselines, args.families], args)
        table.append(ratios)
        cells = [ms(seconds), *(f"{x:.2f}" for x in ratios)]
        row(name, *(f"{cell} ({mib(peak)})" for cell, peak in zip(cells, peaks)))
    row("geometric mean", "", *(f"{statistics.geometric_mean(x):.2f}" for x in zip(*table)))


if __name__ == "__main__":
    main()
