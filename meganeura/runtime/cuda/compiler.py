"""Triton kernels as cubins, from the cache or from compilers that run side by side."""

from __future__ import annotations

import atexit
import base64
import json
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ...codegen.triton.emit import TritonKernel, module
from ...disk import Record
from ...errors import CompileError
from ...process import usable_threads
from ...resources import installed_version
from .driver import ASSEMBLER, Card

_WORKER = Path(__file__).with_name("worker.py")
_WORKER_BYTES = 2**29  # for Triton and its assembler
_MOST_WORKERS = 32
_IDLE_SECONDS = 10  # A worker takes a second to start, and programs come in bursts. After that only one is kept.
_idle: list[_Worker] = []
_timers: list[threading.Timer] = []


class Cubin(NamedTuple):
    image: bytes
    shared_bytes: int
    threads: int
    parameters: int  # Triton adds some after the kernel's own
    boxes: Sequence[Sequence[int]]  # for each descriptor: its swizzle, and the rows and columns of one copy


class _Worker:
    def __init__(self) -> None:
        ours, theirs = os.pipe()  # not its output, to which anything may print
        path = os.pathsep.join(x or os.getcwd() for x in sys.path if isinstance(x, str))
        command, environment = [sys.executable, "-P", str(_WORKER), str(theirs)], os.environ | {"PYTHONPATH": path}
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, pass_fds=[theirs], text=True)
        self._answers = os.fdopen(ours)
        os.close(theirs)

    def __call__(self, job: dict[str, Any]) -> dict[str, Any]:
        with suppress(BrokenPipeError):
            print(json.dumps(job), file=self.process.stdin, flush=True)
            if line := self._answers.readline():
                return json.loads(line)
        self.close()
        raise CompileError(f"Triton's compiler ended with status {self.process.returncode}")

    def close(self) -> None:
        with suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)  # the end of input may never come, if this process has forked
        self.process.communicate()
        self._answers.close()


@atexit.register
def _keep_idle(count: int = 0) -> None:
    with suppress(IndexError):  # another thread has taken it
        while len(_idle) > count:
            _idle.pop().close()


def _close_idle_soon() -> None:
    timer = threading.Timer(_IDLE_SECONDS, _keep_idle, [1])
    timer.daemon = True
    earlier, _timers[:] = _timers[:], [timer]
    for other in earlier:
        other.cancel()
    timer.start()


def _compile(job: dict[str, Any], record: Record) -> dict[str, Any]:
    try:
        while (worker := _idle.pop()).process.poll() is not None:  # the system may end an idle one
            worker.close()
    except IndexError:
        worker = _Worker()
    answer = worker(job)
    _idle.append(worker)
    if "error" in answer:
        raise CompileError(f"Triton {installed_version('triton')} cannot compile a kernel: {answer['error']}")
    record.write(answer)
    return answer


def _job(code: TritonKernel, card: Card) -> dict[str, Any]:
    job = {
        "source": (source := module(code)),
        "types": code.types,
        "blocks": [d[-2:] for d in code.descriptors],
        "warps": code.warps,
        "stages": code.stages,
        "registers": code.registers or None,
        "capability": card.capability,
        "shared_bytes": card.shared_bytes,
    }
    if card.capability == 90 and "tl.dot(" in source:
        job["assembler"] = (
            None if card.is_held_back or not code.warpgroups else [ASSEMBLER, installed_version(ASSEMBLER)]
        )
    return job


def cubins(codes: Sequence[TritonKernel], card: Card) -> list[Cubin]:
    """A kernel that needs more shared memory than the card has gets fewer stages."""
    jobs = [_job(code, card) for code in codes]
    compiler = installed_version("triton"), _WORKER.read_text(encoding="utf-8")
    records = [Record("cubins", (compiler, job)) for job in jobs]
    answers = [record.read() for record in records]
    if missing := sorted((i for i, x in enumerate(answers) if x is None), key=lambda i: -codes[i].stages):
        pool = ThreadPoolExecutor(min(usable_threads(_WORKER_BYTES), _MOST_WORKERS, -(-len(missing) // 2)))
        try:
            for i, answer in zip(missing, pool.map(lambda i: _compile(jobs[i], records[i]), missing)):
                answers[i] = answer
        finally:
            pool.shutdown(cancel_futures=True)
            if len(_idle) > 1:
                _close_idle_soon()
    return [Cubin(base64.b64decode(x.pop("cubin")), **x) for x in answers]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)
