"""What surrounds a step: python -m benchmarks.running [PART ...] --device cpu"""

import subprocess
import sys
import time
from functools import partial

import meganeura as mn

from .timing import heading, medians, ms, row, run_parts, seconds_a_step, step_times, workloads_of
from .workloads import WORKLOADS


def fitting(workload, device, count):
    """The seconds of a step of `fit`, from when it asks for its third batch until it returns."""
    batches, marks = workload.batches(), []

    def data():
        yield from batches[:2]
        marks.append(time.perf_counter())
        yield from (batches[i % len(batches)] for i in range(count))

    mn.fit(workload.model(), data(), loss=mn.cross_entropy, device=device, progress=False)
    return (time.perf_counter() - marks[0]) / count


def fit(args):
    """`fit` against a bare loop of `Trainer.step`"""
    heading("ms a step", "Trainer.step", "fit", "ratio")
    for name in workloads_of(args, ["mlp", "gpt-s"]):
        workload = WORKLOADS[name]
        loop = partial(seconds_a_step, workload.trainer(args.device).step, workload.batches())
        times = medians({"loop": loop, "fit": partial(fitting, workload, args.device)}, args.seconds)
        row(name, *map(ms, times.values()), f"{times['fit'] / times['loop']:.2f}")


def tune(args):
    """the default kernels against `tune=True`"""
    heading("ms a step", "default", "tuned", "ratio", "first step with tuning, s")
    for name in workloads_of(args):
        workload = WORKLOADS[name]
        trainers = {on: workload.trainer(args.device, tune=on) for on in (False, True)}
        first = [seconds_a_step(trainer.step, workload.batches(), 1) for trainer in trainers.values()]
        times = step_times(trainers, workload.batches(), args.seconds)
        row(name, *map(ms, times.values()), f"{times[False] / times[True]:.2f}", f"{first[1]:.0f}")


def crowded(args):
    """a step while another process keeps one core busy"""
    heading("ms a step", "alone", "crowded", "ratio")
    for name in workloads_of(args, ["mlp", "cnn", "gpt-s", "mamba"]):
        alone = partial(seconds_a_step, WORKLOADS[name].trainer(args.device).step, WORKLOADS[name].batches())

        def beside_another(count, alone=alone):
            with subprocess.Popen(
                [sys.executable, "-uc", "print()\nwhile True: pass"], stdout=subprocess.PIPE
            ) as other:
                try:
                    other.stdout.readline()
                    return alone(count)
                finally:
                    other.kill()

        times = medians({"alone": alone, "crowded": beside_another}, args.seconds)
        row(name, *map(ms, times.values()), f"{times['crowded'] / times['alone']:.2f}")


if __name__ == "__main__":
    run_parts({part.__name__: part for part in (fit, tune, crowded)}, __doc__)
