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
import weakref
from typing import Any

from ..errors import CompileError, UsageError
from .loading import Sources, count_rows, load, run_text
from .rules import RuleFile

NODE_LIMIT, TIME_LIMIT = "node limit", "time limit"
_idle: list[subprocess.Popen[bytes]] = []  # kept, because starting one takes longer than most trials

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # they answer to the parent


def _process() -> subprocess.Popen[bytes]:
    if os.name != "posix":
        raise UsageError("rules of your own are tried out under limits of time and memory, which need Linux or macOS")
    while _idle:
        if (process := _idle.pop()).poll() is None:
            return process
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as trial; trial.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        # Threads would count toward its memory.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"},
    )


def _send(process: subprocess.Popen[bytes], request: Any) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # its exit status tells why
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
        self._process, self._most_bytes = _process(), most_bytes
        weakref.finalize(self, _release, self._process)

    def attempt(self, step: Sources | str) -> int | str:
        """Loads the sources or runs a program. Gives the rows after it, or the limit that it met."""
        assert self._process.stdout
        try:
            _send(self._process, [step, max(self.seconds, 1e-6), self._most_bytes])
            if reply := self._process.stdout.readline():
                rows, self.seconds = json.loads(reply)
                return int(rows)
            status = self._process.wait()
        except BaseException:
            _end(self._process)  # its answer would go to the next trial
            raise
        _end(self._process)
        if status >= 0:
            raise CompileError(f"the process that tries out your rules in egglog failed, with status {status}")
        return TIME_LIMIT if status == -signal.SIGPROF else NODE_LIMIT


def _limit_memory(nbytes: int) -> None:
    import resource  # not on Windows

    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (nbytes if most == resource.RLIM_INFINITY else min(nbytes, most), most))


def serve() -> None:
    """The other process. The system ends it when a step runs out of time or memory."""
    import resource

    from egglog.bindings import EggSmolError

    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the program, which then ends this
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    egraph = None
    for request in map(json.loads, sys.stdin):
        if request is None:
            egraph = None
            continue
        step, seconds, nbytes = request
        _limit_memory(nbytes)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            if isinstance(step, str):
                run_text(egraph, step)
            else:
                egraph, _ = load(Sources._make([*step[:-1], [RuleFile(*file) for file in step[-1]]]))
            rows = count_rows(egraph)
        except (EggSmolError, UsageError):  # the real e-graph meets the same error, and reports it
            rows = 0
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps([rows, left]), flush=True)
