"""The update rules. An optimizer holds only settings; each trainer has its own moments."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from ..errors import UsageError
from ..ops import Tensor
from ..ops.advice import OF_STEPS, missing
from ..ops.elementwise import expm1, rsqrt, sqrt, where

Rate = float | Callable[[int], float]
Checks = dict[str, Callable[[str, Any], Any]]  # of each setting; they give the value to keep
Numbers = Mapping[str, Any]  # each a float, or a tensor if it keeps changing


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


def flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise UsageError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _betas(name: str, betas: Any) -> tuple[float, float]:
    if np.shape(betas) != (2,):
        raise UsageError(f"{name} must be two numbers, not {betas!r}")
    return setting(f"{name}[0]", betas[0], 1), setting(f"{name}[1]", betas[1], 1)


class Optimizer(ABC):
    """`lr` is a number, or a function of the steps already taken. Every setting may be replaced between steps."""

    _checks: ClassVar[Checks] = {"lr": lambda name, x: x if callable(x) else setting(name, x), "weight_decay": setting}
    _counts_steps = False

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Before Python finds `lr` given twice.
        if "params" in kwargs or (args and np.iterable(args[0]) and not isinstance(args[0], str)):
            raise UsageError(f"parameters go to Trainer(params=), not to the optimizer; write {cls.__name__}(lr=...)")
        return super().__new__(cls)

    def __init__(self, lr: Rate, weight_decay: float) -> None:
        self.lr, self.weight_decay = lr, weight_decay

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> object:
            return missing(self, name, OF_STEPS)

        def __setattr__(self, name: str, value: Any) -> None:
            if name in self._checks:
                value = self._checks[name](name, value)
            elif type(self).__module__.startswith(__package__):
                raise UsageError(f"{type(self).__name__} has no setting {name!r}; it has {', '.join(self._checks)}")
            super().__setattr__(name, value)
            if name != "lr":
                vars(self).pop("_numbers", None)

    @cached_property
    def _numbers(self) -> dict[str, Any]:
        """What `_update` computes with. A term that is 0 is left out. After any change this is a new dict."""
        return {name: x for name, x in {"decay": self.weight_decay, **self._own_numbers()}.items() if x}

    @abstractmethod
    def _own_numbers(self) -> dict[str, Any]: ...

    @property
    @abstractmethod
    def _moments(self) -> tuple[str, ...]: ...

    @property
    def _excluded(self) -> tuple[object, ...]:
        return ()

    def _rate(self, step: int) -> float:
        return setting(f"the learning rate at step {step}", self.lr(step)) if callable(self.lr) else self.lr

    def _moments_for(self, matrix: bool) -> tuple[str, ...]:
        """Those that one parameter has. `matrix` says that it is the weight of products alone, and not excluded."""
        return self._moments

    @abstractmethod
    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, numbers: Numbers
    ) -> list[Tensor]:
        """The new parameter, then its new moments. `count` is the updates applied, this one included."""


class SGD(Optimizer):
    """Stochastic gradient descent, with optional `momentum`, which `nesterov` makes Nesterov's.

        v ← momentum · v + g
        x ← x − lr · v

    `weight_decay` times the weight is added to the gradient.
    """

    _checks: ClassVar[Checks] = {**Optimizer._checks, "momentum": setting, "nesterov": flag}

    def __init__(self, lr: Rate, momentum: float = 0, weight_decay: float = 0, nesterov: bool = False) -> None:
        super().__init__(lr, weight_decay)
        self.momentum, self.nesterov = momentum, nesterov

    @property
    def _moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _own_numbers(self) -> dict[str, Any]:
        return {"momentum": self.momentum, "nesterov": self.nesterov}

    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, numbers: Numbers
    ) -> list[Tensor]:
        g = g + x * numbers["decay"] if "decay" in numbers else g
        if not moments:
            return [x - rate * g]
        velocity = flushed(moments["velocity"] * numbers["momentum"] + g)
        return [x - rate * (g + velocity * numbers["momentum"] if "nesterov" in numbers else velocity), velocity]


class Adam(Optimizer):
    """The Adam optimizer, as in PyTorch.

        m ← β₁ · m + (1 − β₁) · g
        v ← β₂ · v + (1 − β₂) · g²
        x ← x − lr · m̂ / (√v̂ + eps)

    Args:
        betas: β₁ and β₂.
        eps: Keeps the divisor above 0.
        weight_decay: This times the weight is added to the gradient.
        bias_correction: Whether m̂ and v̂ are m and v divided by 1 − βᵗ, or else m and v themselves.
    """

    _checks: ClassVar[Checks] = {**Optimizer._checks, "betas": _betas, "eps": setting, "bias_correction": flag}
    _counts_steps = True  # also without the correction, which may be turned on later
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
        self.betas, self.eps, self.bias_correction = betas, eps, bias_correction

    @property
    def _moments(self) -> tuple[str, ...]:
        return "m", "v"

    def _own_numbers(self) -> dict[str, Any]:
        numbers = {"eps": self.eps}
        for name, beta in zip(("β₁", "β₂"), self.betas):
            logarithm = math.log(beta) if beta and self.bias_correction else 0
            numbers |= {name: beta, f"1 − {name}": 1 - beta, f"log {name}": logarithm}
        return numbers

    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, numbers: Numbers
    ) -> list[Tensor]:
        if "decay" in numbers:
            x, g = (x * (1 - rate * numbers["decay"]), g) if self._decoupled else (x, g + x * numbers["decay"])
        m = flushed(moments["m"] * numbers.get("β₁", 0) + g * numbers["1 − β₁"])
        v = flushed(moments["v"] * numbers.get("β₂", 0) + g * numbers["1 − β₂"] * g)
        # 1 − βᵗ, without the cancellation
        rate = rate / -expm1(count * numbers["log β₁"]) if "log β₁" in numbers else rate
        size = sqrt(v) * rsqrt(-expm1(count * numbers["log β₂"])) if "log β₂" in numbers else sqrt(v)
        return [x - rate * m / (size + numbers.get("eps", 0)), m, v]


class AdamW(Adam):
    """Adam with decoupled weight decay. It is the default optimizer.

    Each step first multiplies the weight by `1 − lr · weight_decay`. `betas`, `eps` and `bias_correction` are as for
    `mn.Adam`.
    """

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
