"""Holds Ctrl-C and other requests to stop back until the run has been saved."""

from __future__ import annotations

import os
import signal
import threading
import time
from typing import Any, Self

from ...process import ECHO

# Windows sends no SIGTERM. There, programs ask each other to stop with Ctrl-Break.
_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]


class Interrupted(BaseException):
    """Leaves a place where the run may stop at once."""


class Interrupts:
    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted and threading.current_thread() is threading.main_thread()
        self._previous: dict[int, Any] = {}
        self.signal, self._since = 0, 0.0
        self.waiting = False  # for data, which may never come
        self.forced, self._process = False, os.getpid()

    def __enter__(self) -> Self:
        for number in _STOPS if self._wanted else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if os.getpid() != self._process:  # a forked worker, whose pool would wait for ever for it to end
            self.__exit__()
            signal.raise_signal(number)
            return
        if not self.signal:
            self.signal, self._since = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() > self._since + ECHO:
            self.forced = True
            raise KeyboardInterrupt
        if self.waiting:
            self.waiting = False
            raise Interrupted

    def check(self) -> None:
        if self.signal:
            raise Interrupted
