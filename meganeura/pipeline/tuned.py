"""The code of each kernel: its default, or with `tune=True` the variant that was fastest on this device."""

from __future__ import annotations

import hashlib
from collections import Counter
from typing import Any

from ..cost import work
from ..ir.kernel import Kernel
from ..runtime import Device, fastest_variant
from ..schedule import Launch, Plan
from .disk import Record

_LEAST_SHARE = 0.005  # of the predicted time, for a kernel to be worth tuning


def codes_of(
    plan: Plan[Launch], device: Device[Any], chosen: dict[str, int] | None, limited: bool
) -> dict[Kernel, Any]:
    """Tunes if there is `chosen`, the variants that are settled, and adds to them.

    If memory is `limited`, no variant may take more scratch than the plan was made for.
    """
    runs = Counter(launch.kernel for launch in plan.launches)
    codes = {kernel: device.emit(kernel) for kernel in runs}
    if chosen is None:
        return codes
    seconds = {kernel: count * work(kernel).seconds(device.target) for kernel, count in runs.items()}
    least, scratch = _LEAST_SHARE * sum(seconds.values()), device.scratch_bytes(codes.values())
    for kernel, launch in {launch.kernel: launch for launch in plan.launches}.items():
        # A small kernel runs beside others, where its time alone says little.
        if seconds[kernel] >= least and seconds[kernel] > 2 * runs[kernel] * device.target.launch_seconds:
            key = hashlib.sha256(ascii((device.identity, kernel)).encode()).hexdigest()[:16]
            record = Record("tuned", key)
            if (variant := chosen[key] if key in chosen else record.read()) is None:
                record.write(variant := fastest_variant(device, kernel, [slot.nbytes for slot in launch.slots]))
            chosen[key] = variant
            code = device.emit(kernel, variant) or codes[kernel]  # a checkpoint may name a variant that is gone
            if not limited or device.scratch_bytes([code]) <= scratch:
                codes[kernel] = code
    return codes
