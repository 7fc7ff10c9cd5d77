"""Builds a two-layer network by hand, trains it on two spirals, and shows what the optimizer made of the step."""

import argparse
from pathlib import Path

import numpy as np

import meganeura as mn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="auto")
parser.add_argument("--dot", type=Path, help="also write the fused step here, for Graphviz")
args = parser.parse_args()

rng = np.random.default_rng(0)
labels, radii = rng.integers(0, 2, 2560), rng.uniform(0.5, 6, 2560)
angles = radii + np.pi * labels
points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1) / 3

g = mn.Graph()
x = g.input("x", (128, 2))
y = g.input("y", (128,), "int32")
hidden = mn.relu(x @ g.parameter("w1", rng.normal(size=(2, 64))) + g.parameter("b1", rng.normal(size=64)))
logits = g.output("logits", hidden @ g.parameter("w2", np.zeros((64, 2))))
g.output("loss", mn.cross_entropy(logits, y))

history = mn.fit(
    g,
    {"x": points[:2048], "y": labels[:2048]},
    validation={"x": points[2048:], "y": labels[2048:]},
    validate_every=400,
    metrics=["accuracy"],
    optimizer=mn.SGD(lr=0.1, momentum=0.9),
    epochs=100,
    device=args.device,
)
print(history.trainer.dump(), history.trainer.report, sep="\n\n")
print(f"\nloss {history.loss[0]:.3f} -> {history.loss[-1]:.3f}, accuracy {history.validation[-1]['accuracy']:.4f}")
if args.dot:
    args.dot.write_text(history.trainer.dump("dot"), encoding="utf-8")
