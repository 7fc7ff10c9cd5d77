"""Lowers the rate when validation stops improving."""

from __future__ import annotations

import math

from ...errors import UsageError
from ...ops.arguments import integer
from ...optim.optimizers import setting
from .callbacks import Callback, Run
from .rates import coming_rates
from .stopping import is_maximized, refuse_unfit_monitor


class ReduceOnPlateau(Callback):
    """A callback that lowers the learning rate when validation stops improving, like PyTorch's `ReduceLROnPlateau`.

    It changes `trainer.lr_factor`, so it also works on top of a schedule.

    Args:
        factor: What the rate is multiplied by.
        patience: After how many validations in a row without an improvement. A patience of 10 is PyTorch's 9.
        monitor, min_delta, maximize: As for `mn.EarlyStopping`.
        min_lr: It takes the rate no lower than this.
    """

    def __init__(
        self,
        factor: float = 0.1,
        patience: int = 10,
        monitor: str = "loss",
        min_delta: float = 0.0,
        maximize: bool | None = None,
        min_lr: float = 0.0,
    ) -> None:
        self.factor, self.patience = setting("factor", factor, 1), integer("ReduceOnPlateau", "patience", patience, 1)
        self.min_delta, self.min_lr = setting("min_delta", min_delta), setting("min_lr", min_lr)
        self.monitor, self.maximize = monitor, is_maximized(monitor, maximize)

    def on_start(self, run: Run) -> None:
        if not run._validated:
            raise UsageError("ReduceOnPlateau follows the validations; pass validation= too")
        refuse_unfit_monitor("ReduceOnPlateau", self.monitor, self.maximize, run._validated)

    def on_validation(self, run: Run, figures: dict[str, float]) -> None:
        state = run.state.setdefault(f"ReduceOnPlateau {self.monitor}", {"best": math.inf, "waited": 0})
        if (value := figures[self.monitor] * (-1 if self.maximize else 1)) < state["best"] - self.min_delta:
            state.update(best=value, waited=0)
            return
        state["waited"] += 1
        if state["waited"] >= self.patience:
            state["waited"] = 0
            rate = coming_rates(run.trainer.optimizer, run.step, run.step + 1).sum() * run.trainer.lr_factor
            run.trainer.lr_factor *= min(1.0, max(self.factor, self.min_lr / rate)) if rate else self.factor
