"""NVIDIA's driver: its cards, and its errors as ours."""

from __future__ import annotations

import glob
import importlib.util
from functools import cache
from typing import Any, NamedTuple

from ...errors import DeviceError
from ...process import Unforkable
from ...resources import imported, install_command, installed_version, is_met, requirements

LEAST_CAPABILITY = 80
# Up to 13.2, NVIDIA's assembler gets some uses of Hopper's product instruction wrong, and Triton may bring such a one.
ASSEMBLER = "nvidia-cuda-nvcc"
_DRIVER = Unforkable("the CUDA driver", DeviceError)
_TOO_OLD = "NVIDIA's driver is too old for this Triton or cuda-bindings; update the driver"
_FAULT = (
    "a kernel failed on the card ({}), which has lost the values that it held. Restart and resume the run from its "
    "last checkpoint; if it happens again, the card or meganeura has a fault"
)
_ADVICE = {
    "OUT_OF_MEMORY": "the card is out of memory; use a smaller batch with accumulate, or set memory_limit",
    "NO_DEVICE": "NVIDIA's driver finds no card; look at nvidia-smi and at CUDA_VISIBLE_DEVICES",
    "SYSTEM_DRIVER_MISMATCH": "NVIDIA's driver and its kernel module differ in version; restart the machine",
    **dict.fromkeys(
        ["INVALID_IMAGE", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION", "CALL_REQUIRES_NEWER_DRIVER"], _TOO_OLD
    ),
    **dict.fromkeys(["ILLEGAL_ADDRESS", "MISALIGNED_ADDRESS", "ILLEGAL_INSTRUCTION", "LAUNCH_FAILED"], _FAULT),
    **dict.fromkeys(["LAUNCH_TIMEOUT", "ECC_UNCORRECTABLE", "HARDWARE_STACK_ERROR", "INVALID_PC", "ASSERT"], _FAULT),
}


class Card(NamedTuple):
    number: int
    name: str
    capability: int  # 90 for 9.0
    multiprocessors: int
    shared_bytes: int  # that one program may have
    nbytes: int
    driver: int = 13  # the newest major version of CUDA that its driver runs

    @property
    def is_held_back(self) -> bool:
        """Whether it is a Hopper that must use the older product instruction, for its driver is too old."""
        return self.capability == 90 and self.driver < int(installed_version(ASSEMBLER).partition(".")[0])


def checked(answer: tuple[Any, ...]) -> Any:
    """What a call of the driver gave after its status."""
    if answer[0]:
        name = answer[0].name.removeprefix("CUDA_ERROR_")
        raise DeviceError(_ADVICE.get(name, "NVIDIA's driver failed with {}").format(name.lower().replace("_", " ")))
    return answer[1] if len(answer) == 2 else answer[1:]


def has_card() -> bool:
    """Whether the machine shows an NVIDIA card, also where nothing is installed to use it."""
    return bool(glob.glob("/dev/nvidia[0-9]*"))


@cache
def _started() -> Any:
    if not (needed := requirements("cuda")):
        raise DeviceError('device="cuda" needs Linux; here, device="gpu" runs on NVIDIA\'s cards too')
    if not all(map(is_met, needed)):  # PyTorch may have brought older ones
        raise DeviceError(f'device="cuda" needs packages that are absent or too old: {install_command("cuda")}')
    try:
        if not getattr(importlib.util.find_spec("cuda"), "submodule_search_locations", None):
            raise ImportError("a file called cuda.py hides it; rename that")
        cu = imported("cuda.bindings.driver")
        status = cu.cuInit(0)
    except ImportError as error:
        raise DeviceError(f"cuda-bindings cannot be imported: {error}") from None
    except (RuntimeError, OSError):
        raise DeviceError(
            "NVIDIA's driver (libcuda.so.1) was not found. Install it, or start the container with --gpus all; "
            'or use device="gpu" or "cpu"'
        ) from None
    checked(status)
    return cu


def api() -> Any:
    """The module of the driver's functions."""
    cu = _started()
    _DRIVER.use()
    return cu


def _card(number: int) -> Card:
    cu = api()
    device = checked(cu.cuDeviceGet(number))

    def fact(name: str) -> int:
        return checked(cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device))

    name = checked(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode()
    capability = 10 * fact("COMPUTE_CAPABILITY_MAJOR") + fact("COMPUTE_CAPABILITY_MINOR")
    sizes = (
        fact("MULTIPROCESSOR_COUNT"),
        fact("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        checked(cu.cuDeviceTotalMem(device)),
    )
    return Card(number, name, capability, *sizes, checked(cu.cuDriverGetVersion()) // 1000)


@cache
def cards() -> list[Card]:
    """An error says why there are none."""
    return [_card(number) for number in range(checked(api().cuDeviceGetCount()))]
