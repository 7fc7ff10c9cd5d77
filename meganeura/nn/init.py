"""Initial values."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

import numpy as np

from ..ir import Variable
from ..ops.advice import OF_INIT, refuse
from ..ops.arguments import integer, integers
from ..ops.state import Parameter, State
from ..process import require_memory
from ..tracing.seeds import seeds

_generator = np.random.default_rng(0)
_skipping = ContextVar("skipping", default=False)


def seed(n: int) -> None:
    """Sets the seed to `n`, to make a run reproducible. A process starts with seed 0.

    It applies to what is made from now on: the initial weights of layers, and the shuffles and random draws of trainers
    and programs that get no `seed` of their own. Each further trainer of one model gets other draws.
    """
    global _generator
    _generator = np.random.default_rng((n := integer("seed", "n", n)) % 2**64)
    seeds.reset(n % 2**63)


def generator() -> np.random.Generator:
    return _generator


@contextmanager
def skipped() -> Iterator[None]:
    """Random weights that are made in this block are zeros that take no memory, for they are about to be loaded."""
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def _blank(shape: tuple[int, ...], decay: bool = True) -> Parameter:
    parameter, variable = Parameter.__new__(Parameter), Variable.zeros(shape)
    variable.kind, variable.decay = "parameter", decay
    State.__init__(parameter, variable)
    return parameter


def normal(shape: tuple[int, ...], std: float = 1.0, blank_row: int | None = None) -> Parameter:
    shape = integers("layer", "a size", shape, 1)
    if _skipping.get():
        return _blank(shape)
    require_memory(4 * math.prod(shape), "a weight")
    values = _generator.standard_normal(shape, np.float32) * np.float32(std)
    if blank_row is not None:
        values[blank_row] = 0
    return Parameter(values)


def weight_and_bias(shape: tuple[int, ...], biases: int | None) -> tuple[Parameter, Parameter | None]:
    """Both uniform within ±1/√fan-in, as in PyTorch."""
    bound = math.prod(integers("layer", "a size", shape, 1)[1:]) ** -0.5
    if _skipping.get():
        return _blank(shape), None if biases is None else _blank((biases,), decay=False)
    require_memory(12 * math.prod(shape), "a weight")  # it is drawn as float64, and then converted
    weight = Parameter(_generator.uniform(-bound, bound, shape))
    return weight, None if biases is None else Parameter(_generator.uniform(-bound, bound, biases), decay=False)


if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> object:
        refuse("nn.init", name, OF_INIT)
