"""Threads, forks and memory: what must be minded of the process that we run in."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .errors import Error

# Held while a program runs and its results are read. Programs share variables and queues, so threads take turns.
turn = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=turn.acquire, after_in_parent=turn.release, after_in_child=turn.release)


class Unforkable:
    """A library with threads of its own. A forked child has none of them, and would wait for them for ever."""

    def __init__(self, name: str, error: type[Error]) -> None:
        self._name, self._error = name, error
        self._owner: int | None = None

    def use(self) -> None:
        self._owner = self._owner or os.getpid()
        if self._owner != os.getpid():
            raise self._error(
                f"{self._name} cannot be used here, because this process was forked from one that had used it; "
                'start it with multiprocessing.get_context("spawn")'
            )


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and no cycles. Scanning them would take a third of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def physical_bytes() -> float:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else float("inf")
