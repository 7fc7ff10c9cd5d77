"""What the compiler is told of an adapter: its limits, and the rates of a typical GPU of its kind."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...ir import Target
from .driver import is_software


class Rates(NamedTuple):
    """The published figures of one GPU."""

    cores: int  # the units that each run whole workgroups
    flops: float  # in float32
    bytes_per_second: float


DATA_CENTRE = Rates(132, 67e12, 3.35e12)  # NVIDIA H100 SXM
DISCRETE = Rates(28, 12.7e12, 360e9)  # NVIDIA GeForce RTX 3060
APPLE = Rates(10, 3.6e12, 100e9)  # Apple M2
INTEGRATED = Rates(6, 1.7e12, 68e9)  # Intel Iris Xe with 96 execution units and LPDDR4X-4266

# WebGPU does not tell an adapter's size, so its name must. The first match counts.
_NAMES = {
    r"Laptop|Arc\b.* Pro": DISCRETE,  # Intel has an A40 too
    r"\b([AHV]100|[AH]800|G?H200?|G?B[123]00|A10G?|A[34]0|L[24]0S?|MI\d+[AX]?)\b": DATA_CENTRE,
    r"\b(RTX [345]0[89]0|RTX (A|PRO )?[56]000|RX 7900)\b": DATA_CENTRE,  # about half an H100's cores, or more
    r"Apple M\d+ (Max|Ultra)": DISCRETE,
    r"Apple": APPLE,
}
# The software adapter stands in for the H100 in tests, so it gets the same plans.
_KINDS = {"DiscreteGPU": DISCRETE, "CPU": DATA_CENTRE}


def rates_of(info: Mapping[str, Any]) -> Rates:
    named = (rates for pattern, rates in _NAMES.items() if re.search(pattern, info["device"]))
    return next(named, _KINDS.get(info["adapter_type"], INTEGRATED))


def submission_seconds(info: Mapping[str, Any]) -> float:
    """The predicted time of one submission, which leaves room for a GPU that is thirty times slower than that.

    Metal may end one after some hundreds of milliseconds, Windows after 2 s, and amdgpu after 10 s.
    """
    return 0.05 if rates_of(info) is DATA_CENTRE else 0.01


def target_of(info: Mapping[str, Any], limits: Mapping[str, int]) -> Target:
    """The constants are measured on an H100. Other GPUs are taken to reach the same share of their figures."""
    rates = rates_of(info)
    arithmetic = rates.flops / DATA_CENTRE.flops
    return Target(
        launch_seconds=2.8e-6,
        bytes_per_second=2.6e12 * (rates.bytes_per_second / DATA_CENTRE.bytes_per_second),
        ops_per_second=2e13 * arithmetic,
        matmul_flops=4.2e13 * arithmetic,
        small_seconds=3e-5,
        cores=rates.cores,
        shared_bytes=limits["max-compute-workgroup-storage-size"],
        max_loop=60000 if is_software(info) else math.inf,  # Mesa silently ends loops soon after this
        max_buffers=min(30, limits["max-storage-buffers-per-shader-stage"]),
        # A read takes one more word with it.
        max_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"] - 4) // 256 * 256,
        alignment=256,
        scatter_owners=2**17,
        parallel_results=2**22 * rates.cores // DATA_CENTRE.cores,
        parallel_scan=True,
        parallel_sort=True,
        offloads=True,
    )
