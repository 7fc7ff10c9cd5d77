"""Drawing the next token from its logits."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from ..errors import UsageError
from ..ops.arguments import integer


class Sampler:
    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: int, min_p: float = 0) -> None:
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise UsageError(f"generate: temperature must be a finite number of at least 0, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise UsageError(f"generate: top_p must be above 0 and at most 1, not {top_p!r}")
        self._temperature, self._top_p = float(temperature), 1.0 if top_p is None else float(top_p)
        self._top_k = None if top_k is None else integer("generate", "top_k", top_k, 1)
        self._min_p = min_p
        self._generator = np.random.default_rng(integer("generate", "seed", seed) % 2**63)

    def __call__(self, logits: np.ndarray) -> int:
        if not np.isfinite(top := logits.max()):
            raise UsageError("generate: the logits are not finite, so the model's weights are damaged or have diverged")
        if not self._temperature:
            return int(logits.argmax())
        with np.errstate(over="ignore"):  # to −inf, at a tiny temperature
            weights = np.exp((logits.astype(np.float64) - top) / self._temperature)
        if self._top_k or self._top_p < 1:
            best = np.sort(weights)[::-1][: self._top_k]
            totals = best.cumsum()
            weights[weights < best[np.searchsorted(totals, self._top_p * totals[-1])]] = 0  # so equals stay together
        weights[weights < self._min_p] = 0  # the likeliest has 1
        totals = weights.cumsum()
        return int(np.searchsorted(totals, (1 - self._generator.random()) * totals[-1]))
