"""Prints how far the gradients of the C and WGSL scan kernels are from the float64 reference."""

import argparse

import numpy as np

import meganeura as mn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--time", type=int, default=4, help="the sequence's length")
parser.add_argument("--devices", nargs="+", default=["cpu", "gpu"])
args = parser.parse_args()

t, i, s = np.arange(args.time)[None, :, None], np.arange(8), np.arange(16)
operands = {
    "x": 0.04 * (1 + 3 * t + i),
    "delta": 0.03 * (1 + t + i),
    "a": -0.1 + 0.0005 * (16 * i[:, None] + s),
    "b": 0.01 * (1 + t + s),
    "c": 0.02 * (1 + 2 * t + s),
    "d": 0.01 * (i + 1),
}
dy = 0.05 * (1 + t + i)


def gradients(*tensors):
    return mn.grad((mn.ssm_scan(*tensors) * dy).sum(), tensors)


expected = mn.compile(gradients, "reference")(*operands.values())
print(f"{'device':8}{'gradient':10}{'L1 distance':>12}{'relative':>12}")
for device in args.devices:
    for name, result, exact in zip(operands, mn.compile(gradients, device)(*operands.values()), expected):
        distance = np.abs(result - exact).sum()
        print(f"{device:8}{name:10}{distance:12.3e}{distance / np.abs(exact).sum():12.3e}")
