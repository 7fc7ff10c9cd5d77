"""The processes that train one model together, through MPI.

Every exchange begins with a roll call. A rank that has failed, or is exiting, answers that in place of the exchange, so
the others raise an error where they would have waited for ever.
"""

from __future__ import annotations

import atexit
import faulthandler
import math
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from safetensors.numpy import load, save

from .. import cgroups
from ..errors import TrainingError, UsageError
from ..process import usable_cores
from ..resources import install_command

_PRESENT, _FAILED, _EXITED = range(3)
_PATIENCE = 30  # seconds that a failed rank waits for the others to hear of it, before it kills them
_START_SECONDS = 1800  # that a rank waits for the others to reach their first trainer
_PIECE = 2**28  # elements in one message; older MPI libraries count in 32 bits


class Ranks:
    """A process that trains alone."""

    rank, size, local_rank = 0, 1, 0
    threads: int | None = None

    def greatest(self, *numbers: int) -> tuple[int, ...]:
        """Of each number, over the ranks."""
        return numbers

    def add(self, values: np.ndarray) -> None:
        """Replaces a flat array by the sum over the ranks."""

    def share(self, data: bytes, sender: int = 0) -> bytes:
        """What the sender gave."""
        return data

    def gather(self, arrays: Mapping[str, np.ndarray]) -> list[Mapping[str, np.ndarray]]:
        """What each rank gave."""
        return [arrays]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all."""
        yield


def _await(request: Any, seconds: float) -> bool:
    """MPI's own wait spins on a core that a slower rank may need, and holds back signals."""
    start = time.monotonic()
    while not request.Test():
        if (waited := time.monotonic() - start) > seconds:
            return False
        if waited > 1e-3:
            time.sleep(min(waited / 20, 0.01))
    return True


class _World(Ranks):
    def __init__(self, mpi: Any) -> None:
        self._comm = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self._comm.rank, self._comm.size
        host = self._comm.Split_type(mpi.COMM_TYPE_SHARED)
        # Ranks that the launcher has not bound to cores of their own divide them. All divide a container's quota.
        cores, firsts = usable_cores(), np.zeros(host.size, np.int64)
        host.Allgather(np.array([min(cores)], np.int64), firsts)
        share = min(len(cores) / int((firsts == min(cores)).sum()), cgroups.cores() / host.size)
        self.local_rank, self.threads = host.rank, max(1, int(share))
        self._in_place, self._gone = mpi.IN_PLACE, ""
        self._known: BaseException | None = None  # the last failure that all have heard of
        atexit.register(lambda: self._leave(_EXITED, getattr(sys, "last_value", None)))

    def _answer(self, *numbers: int) -> tuple[Any, np.ndarray]:
        table = np.zeros((self.size, 4), np.int64)
        table[self.rank, : len(numbers)] = numbers
        return self._comm.Iallgather(self._in_place, table), table

    def _note_exits(self, table: np.ndarray) -> None:
        for rank in np.flatnonzero(table[:, 0] == _EXITED)[:1]:
            self._gone = f"rank {rank} has exited"

    def _call_roll(self, size: int, *numbers: int) -> np.ndarray:
        """Every rank's numbers. `size` describes what follows, and must be the same on all."""
        if not (problem := self._gone):
            request, table = self._answer(_PRESENT, size, *numbers)
            _await(request, math.inf)
            if not table[:, 0].any() and (table[:, 1] == size).all():
                return table[:, 2 : 2 + len(numbers)]
            self._note_exits(table)
            failed = [f"rank {rank} has failed; its own error says why" for rank in np.flatnonzero(table[:, 0])]
            problem = self._gone or next(iter(failed), "the ranks differ in their model, or in their number of steps")
        self._known = TrainingError(f"rank {self.rank} cannot go on: {problem}")
        raise self._known

    def _leave(self, state: int, error: BaseException | None) -> None:
        if self._gone:
            return
        request, table = self._answer(state)
        if not _await(request, _PATIENCE if error else math.inf):
            if state == _FAILED:  # at exit, Python has printed it
                traceback.print_exception(error)
            self._comm.Abort(1)
        self._note_exits(table)

    def greatest(self, *numbers: int) -> tuple[int, ...]:
        return tuple(self._call_roll(-1, *numbers).max(0).tolist())

    def add(self, values: np.ndarray) -> None:
        self._call_roll(values.nbytes)
        for start in range(0, values.size, _PIECE):
            self._comm.Allreduce(self._in_place, values[start : start + _PIECE])

    def share(self, data: bytes, sender: int = 0) -> bytes:
        size = self._call_roll(-2, len(data))[sender, 0]
        room = np.frombuffer(data, np.uint8).copy() if self.rank == sender else np.empty(size, np.uint8)
        for start in range(0, size, _PIECE):
            self._comm.Bcast(room[start : start + _PIECE], sender)
        return data if self.rank == sender else room.tobytes()

    def gather(self, arrays: Mapping[str, np.ndarray]) -> list[Mapping[str, np.ndarray]]:
        data = save({name: np.asarray(array, order="C") for name, array in arrays.items()})
        sizes = self._call_roll(-4, len(data))[:, 0]
        if sizes.sum() > _PIECE:
            return [load(self.share(data, sender)) for sender in range(self.size)]
        self._comm.Allgatherv(data, [room := np.empty(sizes.sum(), np.uint8), sizes.tolist()])
        return [load(piece.tobytes()) for piece in np.split(room, sizes.cumsum()[:-1])]

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
            self._call_roll(-3)
        except BaseException as error:
            if error is not self._known:
                self._known = error
                self._leave(_FAILED, error)
            raise


@cache
def world() -> Ranks:
    # A rank that has ended before it came here cannot say so, and MPI waits for it without letting Python run.
    faulthandler.dump_traceback_later(_START_SECONDS, exit=True, file=2)
    try:
        return _wait_for_all_ranks_to_start()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _wait_for_all_ranks_to_start() -> Ranks:
    """Its name is the message, in the traceback after a timeout."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        library = "impi-rt" if sys.platform == "win32" else "mpich"
        raise UsageError(
            f"distributed=True needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            f"`{install_command('mpi')} {library}` brings both"
        ) from None
    return _World(MPI) if MPI.COMM_WORLD.size > 1 else Ranks()
