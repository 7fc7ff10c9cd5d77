"""Learning rates as functions of the steps already taken."""

import math
from collections.abc import Callable

from ..errors import UsageError
from .optimizers import setting


def warmup_cosine(peak: float, warmup: int, total: int, floor: float = 0.0) -> Callable[[int], float]:
    """A learning-rate schedule: a linear warm-up, and then a cosine decay. Pass it as an optimizer's `lr`.

    The rate rises to `peak` in `warmup` steps. It then falls to `floor` at step `total`, and stays there.
    """
    peak, floor = setting("the peak rate", peak), setting("the floor of the rate", floor)
    if not setting("warmup", warmup) <= setting("total", total) or 0 < warmup < 1:
        raise UsageError(f"warmup_cosine: warmup must be from 0 to total={total} steps, not {warmup}")

    def rate(step: int) -> float:
        if step < warmup:
            return peak * min(step + 1, warmup) / warmup
        if step >= total:
            return floor
        return floor + (peak - floor) * (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2

    rate.__name__ = f"warmup_cosine({peak}, {warmup}, {total}, {floor})"  # a run's log has it among the settings
    return rate
