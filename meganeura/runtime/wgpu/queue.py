"""A device's queue, which bounds how far the host runs ahead and how long it waits, and notices unfinished work.

Metal, and Direct3D 12 once its device is gone, report a submission as done even if the system has cut it short. So each
one ends by raising a tally on the device, and every read compares that with the host's count.
"""

from __future__ import annotations

import atexit
import math
import time
from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from ...errors import DeviceError
from ...process import lock
from . import native
from .driver import guarded
from .native import Dispatch, Range

T = TypeVar("T")

# Reads take turns among the tally's words, which all differ, so that what the last read left cannot pass for the next.
_WORDS = 64
_TALLY = f"""
@group(0) @binding(0) var<storage, read_write> tally: array<u32, {_WORDS}>;
@compute @workgroup_size({_WORDS})
fn main(@builtin(local_invocation_index) i: u32) {{ tally[i] = (tally[i] | i) + {_WORDS}u; }}
"""
_PATIENCE, _PATIENCE_EACH = 30.0, 2.0  # seconds of a wait, and more for each submission that is under way
# wgpu's own wait has no time limit and ignores Ctrl-C, so we poll. A pause is a share of the time waited so far.
_EAGER, _IDLE = 1 / 200, 1 / 8
_SHORTEST_PAUSE, _LONGEST_PAUSE = 2e-5, 1e-2
_NOTHING = np.empty(0, np.uint8)


def cut(items: Iterable[T], seconds: Callable[[T], float], most: float) -> list[list[T]]:
    """Runs of consecutive items that take at most so long. A longer item is alone."""
    runs, total = list[list[T]](), math.inf
    for item in items:
        if (total := total + seconds(item)) > most:
            runs.append([])
            total = seconds(item)
        runs[-1].append(item)
    return runs


class Queue:
    """`most_seconds` is the predicted time of one submission."""

    def __init__(self, device: Any, is_software: bool, most_seconds: float) -> None:
        self._device, self._is_software, self.most_seconds = device, is_software, most_seconds
        self._reader, self._reads = native.Reader(device), 0
        self._begun = self._sent = 0  # Ctrl-C may come between a submit and its count, so it is counted twice

        self._tally = device.create_buffer(size=4 * _WORDS, usage="STORAGE|COPY_SRC|COPY_DST")
        stage = {"module": native.trusted_shader(device, _TALLY), "entry_point": "main"}
        pipeline = device.create_compute_pipeline(layout="auto", compute=stage)
        entries = [{"binding": 0, "resource": {"buffer": self._tally}}]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
        self._raise_tally = Dispatch((), pipeline, group, (1, 1))

        self._fence, self._fenced, self._done = native.Fence(device), 0, 0
        atexit.register(self._finish)
        self.run([])
        self.read([])  # an adapter that cannot run a shader fails here

    def submissions(self, dispatches: Iterable[Dispatch]) -> list[list[Dispatch]]:
        """The dispatches in runs that no watchdog ends. Every command buffer must hold one of these."""
        return [[*run, self._raise_tally] for run in cut(dispatches, lambda x: x.seconds, self.most_seconds) or [[]]]

    def run(self, dispatches: Iterable[Dispatch]) -> None:
        for submission in self.submissions(dispatches):
            self.submit(native.record(self._device, native.handles(submission)))

    def submit(self, commands: Any, most_queued: int = 3) -> None:
        self._begun += 1
        native.submit(self._device, commands)
        self._sent += 1
        if 2 * (self._sent - self._fenced) >= most_queued:
            if not self._fence.passed:
                self._poll(_IDLE, self._fence.passed)  # the other half keeps the device busy
            self._fence.place()
            self._done, self._fenced = self._fenced, self._sent

    def check(self) -> None:
        """Raises if wgpu knows that the device is lost. A write says so, where a submit or a poll would panic."""
        native.write(self._device, self._tally, 0, _NOTHING)

    def wait(self) -> None:
        self.check()
        self._poll(_EAGER)

    def read(self, ranges: Sequence[Range]) -> np.ndarray:
        """The ranges end to end, once the device has done all that was submitted."""
        with lock:
            self._reads = word = (self._reads + 1) % _WORDS
            data = self._reader([*ranges, (self._tally, 4 * word, 4)], lambda: self._poll(_EAGER))
            tally = int(data[-4:].view(np.uint32)[0])
            for count in range(self._sent, self._begun + 1):
                if tally == (count * _WORDS + word) % 2**32:
                    self._begun = self._sent = self._done = count
                    return data[:-4]
            raise native.give_up(self._device, "it did not finish its work")

    def _poll(self, share: float, passed: Sized = ()) -> None:
        """Until the device is idle, or a fence has been passed."""
        patience = _PATIENCE + _PATIENCE_EACH * (self._sent - self._done)
        if self._is_software:  # it may be any slower than predicted, and needs our core
            patience, share = math.inf, _IDLE
        start, slept = time.perf_counter(), 0.0  # not the clock, which goes on while the process is suspended
        while not (native.is_idle(self._device) or passed):
            if (pause := min(_LONGEST_PAUSE, share * (time.perf_counter() - start))) > _SHORTEST_PAUSE:
                time.sleep(pause)
                if (slept := slept + pause) > patience:
                    raise native.give_up(self._device, f"it gave no answer for {patience:.0f} seconds")

    def _finish(self) -> None:
        """The driver must not be unloaded while it works."""
        with suppress(DeviceError):
            guarded(self.wait)()
