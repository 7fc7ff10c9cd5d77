"""Command buffers, which wgpu takes only once each. For a small step, recording them is half of the host's work."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakKeyDictionary

from . import native
from .native import Dispatch

_PATIENCE = 8  # calls after which a program counts as a loop
_BATCH = 256  # dispatches that are worth waking a thread for
_MOST_READY = 512  # command buffers that all programs have in stock. Metal loses the device at 1,365
Job = Callable[[], None]


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        job()
        del job  # or its program would stay on the device


@cache
def _jobs() -> SimpleQueue[Job | None]:
    jobs: SimpleQueue[Job | None] = SimpleQueue()  # not an executor: Ctrl-C can leave its locks held
    thread = threading.Thread(target=_serve, args=[jobs], name="meganeura-recorder", daemon=True)
    thread.start()
    atexit.register(thread.join)  # after the next, so that the driver is not torn down under it
    atexit.register(jobs.put, None)
    return jobs


class Commands:
    """Each call gives the dispatches as a new command buffer. In a loop, a thread records them ahead."""

    def __init__(self, device: Any, dispatches: Sequence[Dispatch], most_at_once: int) -> None:
        self._device, self._dispatches = device, dispatches
        self._handles = native.handles(dispatches)
        self._batch = max(1, min(most_at_once, _BATCH // len(dispatches)))
        self._reset()

    def _reset(self) -> None:
        self._calls = 0
        self._job: Job | None = None
        self._ready: deque[Any] = deque()

    def __call__(self) -> Any:
        commands = self._ready.popleft() if self._ready else None
        self._calls += 1
        if self._calls >= _PATIENCE and (self._calls - _PATIENCE) % self._batch == 0 and (library := native.library()):
            if self._job is None:
                self._make_room()
                copies = native.recorder(library, self._device, self._handles)
                self._job = partial(_ahead, self._ready, copies, self._batch, self._dispatches)
            _jobs().put(self._job)
        return native.record(self._device, self._handles) if commands is None else commands

    def _make_room(self) -> None:
        """Those that began to keep a stock first give it up."""
        _stocks[self] = 2 * self._batch
        while sum(_stocks.values()) > _MOST_READY:
            del _stocks[oldest := next(iter(_stocks))]
            oldest._reset()


_stocks: WeakKeyDictionary[Commands, int] = WeakKeyDictionary()


def _ahead(ready: deque[Any], copies: Callable[[int], list[Any]], count: int, dispatches: Sequence[Dispatch]) -> None:
    """Holding the dispatches keeps their handles valid, even if the program is dropped meanwhile."""
    ready.extend(copies(min(count, 2 * count - len(ready))))
