"""Muon: momentum whose singular values are all brought near 1."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from ..ops import Tensor
from ..ops.elementwise import maximum, sqrt
from .optimizers import AdamW, Checks, Numbers, Rate, flag, flushed, setting

# Of the odd polynomial that each Newton–Schulz iteration applies to the singular values.
_A, _B, _C = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAM_SIZE = 0.2  # the usual root mean square of Adam's update


def _orthogonalised(x: Tensor) -> Tensor:
    if x.shape[0] > x.shape[1]:  # the smaller Gram matrix
        return _orthogonalised(x.T).T
    x = x / maximum(sqrt((x * x).sum()), 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x * _A + (gram * _B + (gram @ gram) * _C) @ x
    return x


class Muon(AdamW):
    """The Muon optimizer for weight matrices, with AdamW for all other parameters.

        b ← momentum · b + g
        x ← x − lr · 0.2 √max(rows, columns) · orthogonalised(g + momentum · b)

    It orthogonalises by five Newton–Schulz iterations. The factor gives the update the size of AdamW's, so one `lr` and
    one `weight_decay` serve both. A matrix is a parameter that only products and dense convolutions read. So
    embeddings, biases and gains get AdamW.

    Args:
        momentum: The decay of b.
        nesterov: False orthogonalises b itself.
        exclude: Matrices that are to get AdamW too, such as an untied head. Give names, patterns such as "head.*",
            modules or parameters.
        betas, eps: For AdamW.
    """

    _checks: ClassVar[Checks] = {
        **AdamW._checks,
        "momentum": partial(setting, below=1),
        "nesterov": flag,
        "exclude": lambda _, x: tuple(x) if isinstance(x, list | tuple | set) else (x,),
    }

    def __init__(
        self,
        lr: Rate = 1e-3,
        momentum: float = 0.95,
        weight_decay: float = 0.01,
        nesterov: bool = True,
        exclude: Any = (),
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay)
        self.momentum, self.nesterov, self.exclude = momentum, nesterov, exclude

    @property
    def _moments(self) -> tuple[str, ...]:
        return "m", "v", "momentum"

    @property
    def _excluded(self) -> tuple[object, ...]:
        return self.exclude

    def _own_numbers(self) -> dict[str, Any]:
        return {**super()._own_numbers(), "momentum": self.momentum, "nesterov": self.nesterov}

    def _moments_for(self, matrix: bool) -> tuple[str, ...]:
        return ("momentum",) if matrix else ("m", "v")

    def _update(
        self, x: Tensor, g: Tensor, moments: Mapping[str, Tensor], rate: Tensor, count: Tensor, numbers: Numbers
    ) -> list[Tensor]:
        if "momentum" not in moments:
            return super()._update(x, g, moments, rate, count, numbers)
        kept = flushed(moments["momentum"] * (momentum := numbers.get("momentum", 0)) + g)
        direction = (g + kept * momentum if "nesterov" in numbers else kept).reshape(x.shape[0], -1)
        step = _orthogonalised(direction).reshape(x.shape) * (rate * (_ADAM_SIZE * max(direction.shape) ** 0.5))
        return [(x * (1 - rate * numbers["decay"]) if "decay" in numbers else x) - step, kept]
