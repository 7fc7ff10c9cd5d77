"""Which validation is the best, and when to stop waiting for a better one."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ...errors import UsageError
from ...ops.arguments import integer
from ...optim.optimizers import setting

Validations = Sequence[Mapping[str, float]]
_LOSSES = "loss", "cross_entropy", "binary_cross_entropy", "mse_loss", "l1_loss", "huber_loss", "kl_div", "ctc_loss"
_MAXIMIZED = {"accuracy": True, **dict.fromkeys(_LOSSES, False)}


def is_maximized(monitor: str, given: bool | None) -> bool | None:
    return _MAXIMIZED.get(str(monitor).removeprefix("ema_")) if given is None else given


def refuse_unfit_monitor(owner: str, monitor: str, maximize: bool | None, names: Sequence[str]) -> None:
    """`names` are those of a validation's figures."""
    if monitor not in names:
        raise UsageError(f"{owner} monitors {monitor!r}, but validation gives {', '.join(map(repr, names))}")
    if maximize is None:
        raise UsageError(f"is a higher {monitor!r} better, or a lower? Say so with {owner}'s maximize=True or False")


class EarlyStopping:
    """Stops training when validation stops improving. Pass it to `mn.fit` as `early_stopping`.

    If the model gets new layers during the run, earlier weights no longer fit it. The best validation and the patience
    then start anew.

    Args:
        patience: After how many validations in a row without an improvement to stop. `None` never stops, and only picks
            the best.
        monitor: The figure to watch: "loss" or the name of a metric. It also picks the best checkpoint.
        min_delta: An improvement must be greater than this to count.
        maximize: Whether higher is better. It must be given for any figure but "accuracy", "loss" and the built-in
            losses.
        restore_best: Leaves the model with the weights of its best validation, and with their moving average.
    """

    def __init__(
        self,
        patience: int | None = 3,
        monitor: str = "loss",
        min_delta: float = 0.0,
        maximize: bool | None = None,
        restore_best: bool = True,
    ) -> None:
        self.patience = None if patience is None else integer("EarlyStopping", "patience", patience, 1)
        self.monitor, self.min_delta, self.restore_best = monitor, setting("min_delta", min_delta), restore_best
        self.maximize = is_maximized(monitor, maximize)


class Standing:
    """The state of early stopping. It follows from the validations, so a checkpoint need only hold those."""

    def __init__(self, rule: EarlyStopping) -> None:
        self.rule = rule
        self.start((), 0, None)

    def start(self, validations: Validations, outgrown: int, best_step: int | None) -> None:
        """The first `outgrown` validations were of a smaller model, and do not count."""
        self._best = self._mark = math.inf
        self._waited, self.outgrown = 0, outgrown
        for figures in validations[outgrown:]:
            self.is_best(figures)
        self.best_step = best_step  # under another rule it would be a step whose checkpoint is gone

    def _value(self, figures: Mapping[str, float]) -> float:
        return figures.get(self.rule.monitor, math.nan) * (-1 if self.rule.maximize else 1)

    def ranking(self, validations: Validations) -> list[int]:
        """Their steps, from the best down."""
        ranked = sorted((x for x in validations[self.outgrown :] if self._value(x) < math.inf), key=self._value)
        return (
            [] if self.best_step is None else list(dict.fromkeys([self.best_step, *(int(x["step"]) for x in ranked)]))
        )

    def is_best(self, figures: Mapping[str, float]) -> bool:
        """Takes in the next validation."""
        value = self._value(figures)
        improved, best = value < self._mark - self.rule.min_delta, value < self._best
        self._mark, self._waited = (value, 0) if improved else (self._mark, self._waited + 1)
        if best:
            self._best, self.best_step = value, int(figures["step"])
        return best

    def stops_within(self, validations: int) -> bool:
        return self.rule.patience is not None and self._waited + validations >= self.rule.patience
