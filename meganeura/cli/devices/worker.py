"""The process that touches a device for the report. Its arguments are the device, and the steps to take on it.

It answers each step with one line: `ANSWER`, and the JSON of an `Answer`.
"""

from __future__ import annotations

import faulthandler
import json
import platform
import re
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from ...errors import Error
from ...runtime import cuda, open_device
from ...runtime.cpu import Cpu
from . import listing
from .checks import CHECKS
from .report import ANSWER, LIST, OPEN, Answer

_LIMITS = "max_buffers", "max_bytes", "shared_bytes", "max_loop"


def _facts(name: str) -> Iterator[tuple[str, str]]:
    device: Any = open_device(name)
    if isinstance(device, cuda.Cuda):
        yield "driver", f"for CUDA {device.context.card.driver}, {device.target.cores} multiprocessors"
    elif device.name.startswith("gpu"):
        info = device.device.adapter.info
        ids = f"{info['vendor_id']:04x}:{info['device_id']:04x}"
        yield (
            "driver",
            " ".join(filter(None, [info["vendor"], info["description"], f"({info['backend_type']}, {ids})"])),
        )
    else:
        yield "processor", f"{platform.processor() or platform.machine()}, {listing.cpu()}"
        if isinstance(device, Cpu):
            yield "compiler", "".join(re.findall(r'#define __VERSION__ "(.*)"', device.compiler.macros))
    yield "name", device.name
    yield "limits", ", ".join(f"{limit} {getattr(device.target, limit)}" for limit in _LIMITS)


def _check(device: str, name: str) -> Answer:
    start = time.perf_counter()
    deviations = list(CHECKS[name](device))
    seconds = time.perf_counter() - start
    if not deviations:
        return Answer(True, [(name, "not on this device")])
    if wrong := [x for x in deviations if not x.passes]:
        return Answer(
            False, [(name, f"FAILED: {x.where}; error {x.error:.1e}, limit {x.tolerance:.0e}") for x in wrong]
        )
    worst = max(deviations, key=lambda x: (x.error and x.error / x.tolerance, x.tolerance))
    return Answer(True, [(name, f"ok  {seconds:5.1f} s  error {worst.error:.1e}, limit {worst.tolerance:.0e}")])


def answer(device: str, step: str) -> Answer:
    try:
        if step == LIST:
            return Answer(True, list(listing.cards() if device == "cuda" else listing.adapters()))
        return Answer(True, list(_facts(device))) if step == OPEN else _check(device, step)
    except Exception as error:
        if not isinstance(error, Error):
            traceback.print_exc()
        return Answer(False, [(step, f"FAILED: {type(error).__name__}: {' '.join(str(error).split())}")])


def main(device: str, *steps: str) -> None:
    faulthandler.enable()
    warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}")
    for step in steps:
        print(f"{ANSWER}{json.dumps(answer(device, step))}")


if __name__ == "__main__":
    main(*sys.argv[1:])
