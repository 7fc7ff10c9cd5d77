"""What surrounds a step: python -m benchmarks.running [PART ...] --device cpu"""

import itertools
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import meganeura as mn

from .timing import Process, heading, medians, mib, ms, row, run_parts, seconds_a_step, step_times, workloads_of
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


def logging(workload, device, watched, count):
    """The seconds of a step of `fit`, over whole hundreds of steps, once all is compiled."""
    batches, marks, count = workload.batches(), [], max(1, round(count / 100)) * 100

    def mark(run):
        if run.step in (100, 100 + count):
            float(run.loss)
            marks.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = {"run_dir": folder, "watch_every": 100} if watched else {}
        settings |= {"loss": mn.cross_entropy, "device": device, "progress": False, "callbacks": [mark]}
        mn.fit(workload.model(), itertools.cycle(batches), steps=100 + count, **settings)
    return (marks[1] - marks[0]) / count


def watch(args):
    """`fit` with a log and `watch_every=100`, against `fit` without"""
    heading("ms a step", "no log", "log and statistics", "ratio")
    for name in workloads_of(args, ["mlp", "gpt-s"]):
        timers = [partial(logging, WORKLOADS[name], args.device, watched) for watched in (False, True)]
        count = args.seconds / min(timer(100) for timer in timers)
        times = np.array([[timer(count) for timer in timers] for _ in range(9)])
        row(name, *map(ms, np.median(times, 0)), f"{np.median(times[:, 1] / times[:, 0]):.3f}")


def epoch_over(folder, device):
    """Tokens a second, and the process's peak bytes. The model is tiny, so reading is most of the work."""
    shards, w = mn.data.TokenShards(folder, 1024), mn.nn.Parameter(0.0)
    start = time.perf_counter()
    mn.fit(lambda x, y: (w * (x - y)).mean(), shards, batch_size=64, device=device, progress=False)
    # Not getrusage, whose peak starts at the parent's.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return shards.tokens / (time.perf_counter() - start), peak


def shards(args):
    """host memory over an epoch of token shards, and over one of ten times as many"""
    heading("shards, MiB", "peak memory, MiB", "million tokens a second")
    rng, size = np.random.default_rng(0), 2 ** round(24 + min(0, np.log2(args.seconds)))
    for count in 4, 40:
        with tempfile.TemporaryDirectory() as folder:
            mn.data.write_shards(folder, (rng.integers(0, 2**16, size, np.uint16) for _ in range(count)), size)
            rate, peak = (process := Process()).call(epoch_over, folder, args.device)
            process.close()
        row(mib(2 * size * count), mib(peak), f"{rate / 1e6:.0f}")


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
    run_parts({part.__name__: part for part in (fit, watch, shards, tune, crowded)}, __doc__)
