"""Initial values."""

import math

import numpy as np

from ..ops.core import integers
from ..ops.state import Parameter

_generator = np.random.default_rng(0)


def seed(n: int) -> None:
    """Seeds the initial values of the layers that are built from now on. A program starts with seed 0."""
    global _generator
    _generator = np.random.default_rng(n)


def generator() -> np.random.Generator:
    return _generator


def normal(shape: tuple[int, ...], std: float = 1.0) -> Parameter:
    return Parameter(_generator.standard_normal(integers("layer", "a size", shape, 1), np.float32) * np.float32(std))


def weight_and_bias(shape: tuple[int, ...], biases: int | None) -> tuple[Parameter, Parameter | None]:
    """Both uniform within ±1/√fan-in, as in PyTorch."""
    bound = math.prod(integers("layer", "a size", shape, 1)[1:]) ** -0.5
    weight = Parameter(_generator.uniform(-bound, bound, shape))
    return weight, None if biases is None else Parameter(_generator.uniform(-bound, bound, biases), decay=False)
