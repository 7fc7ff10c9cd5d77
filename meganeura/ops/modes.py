"""Training and evaluation: what differs between them is chosen when a program is built."""

from __future__ import annotations

from contextvars import ContextVar
from typing import NamedTuple

from ..ir import Variable
from .core import apply
from .state import State
from .tensor import Tensor

# Inside a method of a module that `eval` keeps in evaluation mode.
evaluating = ContextVar("evaluating", default=False)


class Statistics(NamedTuple):
    """Of a batch norm. It acts as in evaluation while they are frozen, and on a batch that has no variance."""

    variable: Variable | None
    lone: bool  # the batch has one value for each channel

    @property
    def frozen(self) -> bool:
        return self.variable is not None and self.variable.frozen


def if_training(training: Tensor, otherwise: Tensor) -> Tensor:
    """A mark, so that one hand-built graph serves training and evaluation."""
    return otherwise if evaluating.get() else apply("if_training", [training, otherwise])


def if_gathering(running_mean: Tensor, count: int, training: Tensor, otherwise: Tensor) -> Tensor:
    """`if_training` for a batch norm that sees `count` values of each channel."""
    statistics = Statistics(running_mean._variable if isinstance(running_mean, State) else None, count == 1)
    return otherwise if evaluating.get() else apply("if_training", [training, otherwise], statistics)
