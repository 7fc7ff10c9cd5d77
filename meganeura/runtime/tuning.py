"""Finds which of a kernel's variants is fastest on the device in hand."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir.kernel import Kernel
from ..ir.types import DType
from ..schedule import Plan
from ..schedule.memory import Arena
from .device import CodeLaunch, Device
from .workspace import chunks_of

_MOST_VARIANTS = 6
_RUNS = 7
_MARGIN = 0.97  # a variant must beat the default by more than the noise
_TOLERANCE = 1e-3  # of the results' scale; variants sum in other orders


def fastest_variant(device: Device[Any], kernel: Kernel, sizes: Sequence[int]) -> int:
    """`sizes` are the slots' bytes. The variants run on random numbers, and must agree with the default."""
    codes = list(itertools.takewhile(bool, (device.emit(kernel, i) for i in range(_MOST_VARIANTS))))
    if len(codes) < 2:
        return 0
    arena = Arena(device.target)
    slots = tuple(arena.take(nbytes) for nbytes in sizes)
    packs = [range(i, i + 1) for i in range(len(codes))]
    trial = device.load(Plan([CodeLaunch(code, slots) for code in codes], packs, arena.sizes, 0, {}, {}, {}))
    trial.bind([device.allocate(size) for size in chunks_of(trial.plan, device).values()])
    rng = np.random.default_rng(0)
    noise = {
        x: (rng.uniform(0.25, 1, 100_003) if x.is_float else rng.integers(0, 2, 100_003)).astype(x.storage)
        for x in DType
    }

    def results(variant: int) -> np.ndarray:
        for (chunk, offset, nbytes), dtype in zip(slots, kernel.slots):
            trial.chunks[chunk].write(offset, np.resize(noise[dtype], nbytes // 4).view(np.uint8))
        trial.launch(packs[variant])
        stored = [
            (trial.chunks[slots[slot].chunk].read(*slots[slot][1:]), kernel.slots[slot]) for _, slot in kernel.stores
        ]
        return np.concatenate([data.view(dtype.storage) for data, dtype in stored])

    expected, timer = results(0), trial.timer(packs)
    times = [statistics.median(seconds for _, seconds in runs) for runs in zip(*(timer() for _ in range(_RUNS)))]
    bound = _TOLERANCE * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    faster = sorted((i for i, seconds in enumerate(times) if seconds < _MARGIN * times[0]), key=times.__getitem__)
    return next((i for i in faster if np.allclose(results(i), expected, 0, bound, equal_nan=True)), 0)
