"""How the Mamba workload's step grows with the sequence: python -m benchmarks.length --device cpu"""

import argparse
import statistics

import numpy as np

import meganeura as mn

from .timing import seconds_a_step
from .workloads import tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--lengths", type=int, nargs="+", default=[256, 2560])
    args = parser.parse_args()

    cases = []
    for length in args.lengths:
        trainer = mn.Trainer(mn.models.MambaLM(65), mn.cross_entropy, device=args.device)
        batches = [tokens(65, (args.batch, length), np.random.default_rng(0))]
        seconds_a_step(trainer.step, batches, 2)
        cases.append((trainer, batches, max(2, round(1 / seconds_a_step(trainer.step, batches, 2))), []))
    for _ in range(5):
        for trainer, batches, count, runs in cases:
            runs.append(seconds_a_step(trainer.step, batches, count))
    figures = [(statistics.median(runs) * 1e3, trainer.report.peak_bytes / 2**20) for trainer, *_, runs in cases]
    print("| batch × length | ms | MiB |\n|---|---|---|")
    for length, both in zip(args.lengths, figures):
        cells = (f"{x:.4g} ({x / first:.2f}×)" for x, first in zip(both, figures[0]))
        print(f"| {args.batch} × {length} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
