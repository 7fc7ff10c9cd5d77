"""The graphics driver: its adapters, and its errors as ours."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from ...errors import DeviceError
from ...process import Unforkable

_KINDS = ["DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"]

_DRIVER = Unforkable("the GPU", DeviceError)
P = ParamSpec("P")
T = TypeVar("T")


def guarded(function: Callable[P, T]) -> Callable[P, T]:
    """For what calls the driver."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        _DRIVER.use()
        try:
            return function(*args, **kwargs)
        except wgpu.GPUError as error:
            raise explained(error, "the GPU failed") from None

    return call


class LostError(wgpu.GPUError):
    """A loss that wgpu has no error for."""


def cause(error: Any) -> str:
    return " ".join(error.message.rpartition("Caused by:")[2].split())


def is_lost(error: Any) -> bool:
    return isinstance(error, LostError) or "is lost" in cause(error)


def explained(error: Any, what: str) -> DeviceError:
    if is_lost(error):
        why = f" ({error.message})" if isinstance(error, LostError) else ""
        return DeviceError(
            f"the GPU has been lost{why}, and with it the values that it held; restart and resume the run"
        )
    return DeviceError(f"{what}: {cause(error)}")


@cache
@guarded
def adapters() -> list[Any]:
    """The best first."""
    # Mesa looks for a Wayland display, and without this variable prints errors that are none.
    unset = "XDG_RUNTIME_DIR" not in os.environ
    os.environ.setdefault("XDG_RUNTIME_DIR", os.devnull)
    try:
        # Mesa's OpenGL shows its LLVM to the whole process, and Triton, which PyTorch imports, then crashes.
        with suppress(RuntimeError):  # the program has started wgpu itself
            set_instance_extras(backends=["Primary"])
        found = wgpu.gpu.enumerate_adapters_sync()
    finally:
        if unset:
            del os.environ["XDG_RUNTIME_DIR"]
    # OpenGL is left out: its adapters repeat the others', with fewer abilities.
    usable = [a for a in found if not a.info["backend_type"].startswith("OpenGL")]
    return sorted(usable, key=lambda a: _KINDS.index(a.info["adapter_type"]))


def preferred(turn: int = 0) -> list[int]:
    """The adapters' numbers, the best first. Cards of one kind take turns at being the first."""
    kinds: dict[tuple[str, str], list[int]] = {}
    for number, adapter in enumerate(adapters()):
        kinds.setdefault((adapter.info["adapter_type"], adapter.info["backend_type"]), []).append(number)
    return [alike[(turn + i) % len(alike)] for alike in kinds.values() for i in range(len(alike))]


def is_software(info: Mapping[str, Any]) -> bool:
    return bool(info["adapter_type"] == "CPU")


def has_hardware() -> bool:
    return not all(is_software(adapter.info) for adapter in adapters())
