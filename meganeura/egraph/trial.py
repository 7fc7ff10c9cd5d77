"""Tries each step on a twin of the e-graph in another process, before it is taken in this one.

A step of egglog cannot be interrupted or undone, and with a user's rule one step can take any time and any memory.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import psutil

from ..errors import CompileError, UsageError
from ..process import usable_bytes
from .loading import Sources, count_rows, load, run_text
from .rules import RuleFile

NODE_LIMIT, TIME_LIMIT = "node limit", "time limit"
_STATUSES = {NODE_LIMIT: 71, TIME_LIMIT: 72}  # with which the other process ends
_WATCH_SECONDS = 0.005
_idle: list[subprocess.Popen[bytes]] = []  # kept, because starting one takes longer than most trials

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # they answer to the parent


def _process() -> subprocess.Popen[bytes]:
    while _idle:
        if (process := _idle.pop()).poll() is None:
            return process
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as trial; trial.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Threads that spin would count toward its time.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
    )


def _send(process: subprocess.Popen[bytes], request: Any) -> None:
    assert process.stdin
    with contextlib.suppress(OSError):  # its exit status tells why
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.communicate()


def _release(process: subprocess.Popen[bytes]) -> None:
    if process.returncode is None:
        _send(process, None)
        _idle.append(process)


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


class Trial:
    def __init__(self, seconds: float, most_bytes: int) -> None:
        self.seconds = seconds  # what is left of the processor's time, which a pause or a busy machine does not use up
        # A step that passes takes as much again in this process.
        self._process, self._most_bytes = _process(), min(most_bytes, usable_bytes() // 4)
        weakref.finalize(self, _release, self._process)

    def attempt(self, step: Sources | str) -> int | str:
        """Loads the sources or runs a program. Gives the rows after it, or the limit that it met."""
        assert self._process.stdout
        try:
            _send(self._process, [step, self.seconds, self._most_bytes])
            if reply := self._process.stdout.readline():
                rows, self.seconds = json.loads(reply)
                return int(rows)
            status = self._process.wait()
        except BaseException:
            _end(self._process)  # its answer would go to the next trial
            raise
        _end(self._process)
        if status == _STATUSES[TIME_LIMIT]:
            return TIME_LIMIT
        # A crash, which is a signal or on Windows a large status, means that the system has refused it memory.
        if status == _STATUSES[NODE_LIMIT] or status not in range(256):
            return NODE_LIMIT
        raise CompileError(f"the process that tries out your rules in egglog failed, with status {status}")


@contextlib.contextmanager
def _limited(deadline: float, most_bytes: int) -> Iterator[None]:
    """Ends the process if the block passes either. A thread can watch, since egglog runs without Python's lock.

    The system's own limits would not do: macOS refuses one on memory, and Windows has neither.
    """
    done, own = threading.Event(), psutil.Process()

    def check() -> None:
        if own.memory_info().rss > most_bytes:
            os._exit(_STATUSES[NODE_LIMIT])
        if time.process_time() > deadline:
            os._exit(_STATUSES[TIME_LIMIT])

    def watch() -> None:
        while not done.wait(_WATCH_SECONDS):
            check()

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
    check()


def serve() -> None:
    """The other process."""
    from egglog.bindings import EggSmolError

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program, which then ends this
    egraph, idle_bytes = None, psutil.Process().memory_info().rss
    for request in map(json.loads, sys.stdin):
        if request is None:
            egraph = None
            continue
        step, seconds, nbytes = request
        with _limited(deadline := time.process_time() + seconds, idle_bytes + nbytes):
            try:
                if isinstance(step, str):
                    run_text(egraph, step)
                else:
                    egraph, _ = load(Sources._make([*step[:-1], [RuleFile(*file) for file in step[-1]]]))
                rows = count_rows(egraph)
            except (EggSmolError, UsageError):  # the real e-graph meets the same error, and reports it
                rows = 0
        print(json.dumps([rows, deadline - time.process_time()]), flush=True)
