"""A run's settings and curves, as its log has them."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, field
from typing import Any

from ...errors import UsageError
from .events import PLACE, misstated, number, read_events


@dataclass
class Results:
    """The curves are by step."""

    settings: dict[str, Any] = field(default_factory=dict)  # of the last start
    reason: str = ""  # none while it is going, or if it was killed
    loss: dict[int, float] = field(default_factory=dict)
    seconds: dict[int, float] = field(default_factory=dict)
    validation: dict[int, dict[str, float]] = field(default_factory=dict)
    highest_rate: float = 0.0

    def _take(self, event: dict[str, Any]) -> None:
        if (kind := event["kind"]) == "run_start":
            self.settings = {**event["config"], **{name: event[name] for name in ("device", "ranks", "version")}}
            self.reason = ""
        elif kind == "run_end":
            self.reason = str(event["reason"])
        elif kind == "step":
            self.loss[step := int(event["step"])] = number(event["loss"])
            self.seconds[step], self.highest_rate = number(event["t"]), max(self.highest_rate, number(event["lr"]))
        elif kind == "eval":
            figures = {k: number(x) for k, x in event.items() if k not in PLACE and isinstance(x, int | float | None)}
            self.validation[int(event["step"])] = {"loss": number(event["loss"]), **figures}

    @property
    def validation_loss(self) -> dict[int, float]:
        return {step: figures["loss"] for step, figures in self.validation.items()}

    @property
    def best_step(self) -> int | None:
        """By the validation's loss."""
        return min(((x, step) for step, x in self.validation_loss.items() if math.isfinite(x)), default=(0, None))[1]


def read_results(folder: str | os.PathLike[str]) -> Results:
    results = Results()
    for event in read_events(folder):
        try:
            results._take(event)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise misstated(folder, event, error) from None
    if not results.loss:
        raise UsageError(f"the log of {folder} has no steps yet")
    return results
