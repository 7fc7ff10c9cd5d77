"""Threads, signals, forks and memory: what must be minded of the process that we run in."""

import gc
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import get_ident
from typing import Any

import psutil

from . import cgroups
from .errors import DeviceError, Error, amount

# Held while a program runs and its results are read. Programs share variables and queues, so one thread runs at a time.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

ECHO = 1.0  # seconds within which a second Ctrl-C is the first again, as a launcher passes it on
_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK"
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]
_UNCHECKED = 2**24  # bytes that may be taken between two looks at a container's memory
_raw = signal._signal  # type: ignore[attr-defined]  # without the enums, which take as long as a small model's step


class _Undivided:
    """A block that changes state which belongs together. No other thread and no signal's handler sees half of it.

    Handlers, and so Ctrl-C, wait for its end. A second Ctrl-C does not, in case it hangs.
    """

    def __init__(self) -> None:
        self._main = threading.main_thread().ident  # which alone runs handlers
        self._depth = self._kept = 0
        self._relays: dict[int, partial[None]] = {}
        self._held: dict[int, tuple[Callable[[], None], float]] = {}

    def __enter__(self) -> None:
        if get_ident() != self._main:
            lock.acquire()
            return
        if not self._kept and not self._depth:
            self._attach()
        self._depth += 1
        try:
            lock.acquire()
        except BaseException:
            self._leave()
            raise

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        lock.release()
        if get_ident() == self._main:
            self._leave()

    def forked(self) -> None:
        self._main, self._depth = get_ident(), self._depth if get_ident() == self._main else 0

    @contextmanager
    def often(self) -> Iterator[None]:
        """Around many such blocks, so that the handlers are exchanged only once."""
        if main := get_ident() == self._main:
            self._attach()
        self._kept += main
        try:
            yield
        finally:
            self._kept -= main
            if main:
                self._detach()

    def _attach(self) -> None:
        """It and `_detach` may be interrupted anywhere, since outside a block a relay only passes its signal on."""
        for number in _SIGNALS:
            if callable(handler := _raw.getsignal(number)) and handler is not self._relays.get(number):
                self._relays[number] = relay = partial(self._relay, handler)
                _raw.signal(number, relay)

    def _detach(self) -> None:
        for number, relay in () if self._depth or self._kept else list(self._relays.items()):
            if _raw.getsignal(number) is relay:
                _raw.signal(number, relay.args[0])

    def _leave(self) -> None:
        self._depth -= 1
        if not self._kept:
            self._detach()
        while self._held and not self._depth:
            self._held.pop(next(iter(self._held)))[0]()

    def _relay(self, handler: Callable[[int, Any], None], number: int, frame: Any) -> None:
        if self._depth:
            since = self._held.setdefault(number, (partial(handler, number, frame), time.monotonic()))[1]
            if number != signal.SIGINT or time.monotonic() < since + ECHO:
                return
            del self._held[number]
        handler(number, frame)


undivided = _Undivided()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=undivided.forked)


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
    """Those that the process may run on. macOS binds it to none."""
    own = psutil.Process()
    return set((hasattr(own, "cpu_affinity") and own.cpu_affinity()) or range(os.cpu_count() or 1))


def usable_threads(bytes_each: int = 1) -> int:
    """How many threads or worker processes can be busy at once, within a container's limits."""
    return max(1, math.ceil(min(len(usable_cores()), cgroups.cores(), _tightest()[0] // bytes_each)))


def usable_bytes() -> int:
    """The machine's memory, or a container's."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroups.memory())])


def _tightest() -> tuple[int, int]:
    """The bytes that are free below the nearest limit, and that limit."""
    return min(((max(0, limit - taken), limit) for limit, taken in cgroups.memory()), default=(2**63, 2**63))


_unchecked = 0


def require_memory(nbytes: int, purpose: str, advice: str = "use a smaller model") -> None:
    """Before so much more is taken. A container grants any allocation, and kills the process once it is used."""
    global _unchecked
    _unchecked += nbytes
    if _unchecked < _UNCHECKED:
        return
    _unchecked = 0
    if nbytes + _UNCHECKED > _tightest()[0]:
        gc.collect()
        free, limit = _tightest()
        if nbytes + _UNCHECKED > free:
            raise DeviceError(
                f"{purpose} needs {amount(nbytes + _UNCHECKED)} more, but only {amount(free)} of the container's "
                f"{amount(limit)} are free; raise its memory limit, or {advice}"
            )
