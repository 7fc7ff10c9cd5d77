"""Command buffers, which wgpu takes only once each. For a small step, recording them is half of the host's work."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from ...errors import CompileError
from ...resources import resource
from ..cpu import find_compiler
from . import native

_PATIENCE = 8  # calls after which a program counts as a loop
_BATCH = 256  # dispatches that are worth waking a thread for


class Dispatch(NamedTuple):
    calls: Sequence[int]
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]


@cache
def _helper() -> tuple[ctypes.CDLL, ThreadPoolExecutor] | None:
    """A GPU program needs no C compiler, and only gains from one."""
    with contextlib.suppress(CompileError):
        if compiler := find_compiler():
            source = (resource("kernels") / "c" / "recorder.c").read_text(encoding="utf-8")
            return compiler.library(source), ThreadPoolExecutor(1, "meganeura-recorder")
    return None


class Commands:
    """Each call gives the dispatches as a new command buffer. In a loop, a thread records them ahead."""

    def __init__(self, device: Any, dispatches: Sequence[Dispatch]) -> None:
        self._device, self._dispatches = device, dispatches
        self._handles = [native.dispatch(*dispatch[1:]) for dispatch in dispatches]
        self._calls = 0
        self._copies: Callable[[int], list[Any]] | None = None
        self._coming: Future[list[Any]] | None = None
        self._ready: list[Any] = []

    def __call__(self) -> Any:
        self._calls += 1
        if not self._ready and self._calls >= _PATIENCE and (helper := _helper()):
            self._ready = self._coming.result() if self._coming else []
            self._copies = self._copies or native.recorder(helper[0], self._device, self._handles)
            self._coming = helper[1].submit(_ahead, self._copies, self._dispatches)
        return self._ready.pop() if self._ready else native.record(self._device, self._handles)


def _ahead(copies: Callable[[int], list[Any]], dispatches: Sequence[Dispatch]) -> list[Any]:
    """Holding the dispatches keeps their handles valid, even if the program is dropped meanwhile."""
    return copies(max(1, min(16, _BATCH // max(1, len(dispatches)))))
