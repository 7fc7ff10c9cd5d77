"""Command buffers, which wgpu takes only once each. For a small step, recording them is half of the host's work."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from ...errors import CompileError
from ...resources import resource
from ..cpu import find_compiler
from . import native
from .native import Dispatch

_PATIENCE = 8  # calls after which a program counts as a loop
_BATCH = 256  # dispatches that are worth waking a thread for
Job = Callable[[], None]


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job()
        del job  # or its program would stay on the device


@cache
def _helper() -> tuple[ctypes.CDLL, SimpleQueue[Job | None]] | None:
    """A GPU program needs no C compiler, and only gains from one."""
    with contextlib.suppress(CompileError):
        if compiler := find_compiler():
            library = compiler.library((resource("kernels") / "c" / "recorder.c").read_text(encoding="utf-8"))
            # Not an executor: Ctrl-C can leave its locks held.
            jobs: SimpleQueue[Job | None] = SimpleQueue()
            thread = threading.Thread(target=_serve, args=[jobs], name="meganeura-recorder", daemon=True)
            thread.start()
            atexit.register(thread.join)  # after the next, so that the driver is not torn down under it
            atexit.register(jobs.put, None)
            return library, jobs
    return None


class Commands:
    """Each call gives the dispatches as a new command buffer. In a loop, a thread records them ahead."""

    def __init__(self, device: Any, dispatches: Sequence[Dispatch]) -> None:
        self._device, self._dispatches = device, dispatches
        self._handles = native.handles(dispatches)
        self._calls, self._batch = 0, max(1, min(16, _BATCH // max(1, len(dispatches))))
        self._job: Job | None = None
        self._ready: deque[Any] = deque()

    def __call__(self) -> Any:
        commands = self._ready.popleft() if self._ready else None
        self._calls += 1
        if self._calls >= _PATIENCE and (self._calls - _PATIENCE) % self._batch == 0 and (helper := _helper()):
            if self._job is None:
                copies = native.recorder(helper[0], self._device, self._handles)
                self._job = partial(_ahead, self._ready, copies, self._batch, self._dispatches)
            helper[1].put(self._job)
        return native.record(self._device, self._handles) if commands is None else commands


def _ahead(ready: deque[Any], copies: Callable[[int], list[Any]], count: int, dispatches: Sequence[Dispatch]) -> None:
    """Holding the dispatches keeps their handles valid, even if the program is dropped meanwhile."""
    if len(ready) < 2 * count:
        ready.extend(copies(count))
