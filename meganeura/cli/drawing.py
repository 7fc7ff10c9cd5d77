"""What the commands that draw have in common."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..train.fit.drawing import smoothed

_MEANS = 100  # points of a smoothed curve


def add_output(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help=f"a png, svg or pdf file; by default {default}"
    )


def checked_output(path: Path) -> Path:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"the output must end in .png, .svg or .pdf, not {path}")
    return path


def legend(axes: Any, marks: Sequence[Any], names: Sequence[str]) -> None:
    """A label that is given at once is hidden if it starts with _, and is read as a formula between two $."""
    for text, name in zip(axes.legend(marks, ["name"] * len(names)).get_texts(), names):
        text.set(text=name, parse_math=False)


def means(points: Any) -> np.ndarray:
    return smoothed(points, _MEANS)
