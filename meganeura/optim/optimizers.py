"""The update rules. An optimizer holds only settings; each trainer has its own moments."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self

import numpy as np

from ..errors import UsageError
from ..ops import Tensor
from ..ops.elementwise import expm1, rsqrt, sqrt, where
from ..ops.habits import OF_STEPS, missing

Rate = float | Callable[[int], float]


def setting(name: str, value: float, below: float = math.inf) -> float:
    if not hasattr(value, "__float__") or getattr(value, "shape", ()) != ():
        raise UsageError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < below:
        raise UsageError(
            f"{name} must be at least 0 and {f'below {below}' if below < math.inf else 'finite'}, not {value}"
        )
    return float(value)


def flushed(moment: Tensor) -> Tensor:
    """A decaying moment would end among the subnormals, which are slow on CPUs and zero on some GPUs."""
    return where(abs(moment) <= 2.0**-126, 0.0, moment)


class Optimizer(ABC):
    """`lr` is a number, or a function of the steps already taken. It may be replaced between steps."""

    _moments: tuple[str, ...] = ()
    _excluded: tuple[object, ...] = ()
    _counts_steps = False

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Before Python finds `lr` given twice.
        if "params" in kwargs or (args and np.iterable(args[0]) and not isinstance(args[0], str)):
            raise UsageError(f"parameters go to Trainer(params=), not to the optimizer; write {cls.__name__}(lr=...)")
        return super().__new__(cls)

    def __init__(self, lr: Rate, weight_decay: float) -> None:
        self.lr = lr if callable(lr) else setting("lr", lr)
        self.weight_decay = setting("weight_decay", weight_decay)

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> object:
            return missing(self, name, OF_STEPS)

    def _rate(self, step: int) -> float:
        return setting(f"the learning rate at step {step}", self.lr(step) if callable(self.lr) else self.lr)

    def _moments_for(self, matrix: bool) -> tuple[str, ...]:
        """Those that one parameter has. `matrix` says that it is the weight of products alone, and not excluded."""
        return self._moments

    @abstractmethod
    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, decay: float
    ) -> list[Tensor]:
        """The new parameter, then its new moments. `count` is the updates applied, this one included."""


class SGD(Optimizer):
    """v ← momentum · v + g;  x ← x − lr · v. Weight decay is added to the gradient."""

    def __init__(self, lr: Rate, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False) -> None:
        super().__init__(lr, weight_decay)
        self.momentum, self.nesterov = setting("momentum", momentum), nesterov
        self._moments = ("velocity",) if momentum else ()

    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, decay: float
    ) -> list[Tensor]:
        g = g + x * decay if decay else g
        if not moments:
            return [x - rate * g]
        velocity = flushed(moments["velocity"] * self.momentum + g)
        return [x - rate * (g + velocity * self.momentum if self.nesterov else velocity), velocity]


class Adam(Optimizer):
    """m ← β₁m + (1 − β₁)g;  v ← β₂v + (1 − β₂)g²;  x ← x − lr · m̂ / (√v̂ + eps). Weight decay is added to the gradient.

    m̂ and v̂ are m and v divided by 1 − βᵗ, or with `bias_correction=False` m and v themselves.
    """

    _moments: tuple[str, ...] = ("m", "v")
    _decoupled = False

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        bias_correction: bool = True,
    ) -> None:
        super().__init__(lr, weight_decay)
        if np.shape(betas) != (2,):
            raise UsageError(f"betas must be two numbers, not {betas!r}")
        self.betas = setting("betas[0]", betas[0], 1), setting("betas[1]", betas[1], 1)
        self.eps, self.bias_correction = setting("eps", eps), bias_correction
        self._counts_steps = bias_correction

    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, decay: float
    ) -> list[Tensor]:
        if decay:
            x, g = (x * (1 - rate * decay), g) if self._decoupled else (x, g + x * decay)
        first, second = self.betas
        m = flushed(moments["m"] * first + g * (1 - first))
        v = flushed(moments["v"] * second + g * (1 - second) * g)
        size = sqrt(v)
        if self.bias_correction:  # 1 − βᵗ, without the cancellation
            rate = rate / -expm1(count * math.log(first)) if first else rate
            size = size * rsqrt(-expm1(count * math.log(second))) if second else size
        return [x - rate * m / (size + self.eps), m, v]


class AdamW(Adam):
    """Adam, with weight decay apart from the gradient: x ← x · (1 − lr · weight_decay) first."""

    _decoupled = True

    def __init__(
        self,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        bias_correction: bool = True,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, bias_correction)
