"""Values that outlive a call: parameters, buffers, moments and constant arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar, Literal, Protocol

import numpy as np

from ..process import lock
from .types import DType, Shape, as_dtype

Kind = Literal["parameter", "buffer", "constant"]
HOST_SPACE = "host"  # of every CPU device


class Replica(Protocol):
    """A variable's copy in one memory space."""

    def read(self) -> np.ndarray: ...

    def write(self, value: np.ndarray) -> None: ...


class Variable:
    """A value with a copy on each device that uses it. Copies move only when a stale one is needed."""

    # Goes up whenever any variable's set of current copies changes. A program that finds it as it left it
    # knows that its variables are in place without looking at each.
    version: ClassVar[int] = 0

    def __init__(self, value: np.ndarray, kind: Kind, decay: bool = False) -> None:
        self.shape: Shape = value.shape
        self.dtype: DType = as_dtype(value.dtype)
        self.nbytes = value.size * self.dtype.nbytes
        self.kind = kind
        self.decay = decay
        self.frozen = False
        self.writes = 0  # by the host
        self.objection: Exception | None = None  # an error or a warning for whoever trains it
        # For weights saved from a model in which it was not yet a variable of its own: what it was there.
        self.origin: Variable | np.ndarray | None = None
        self.replicas: dict[Hashable, Replica] = {}
        self._host: np.ndarray | None = value.copy()
        self._current: list[Hashable] = []
        self._blank = False  # all zeros, like new memory on any device

    @staticmethod
    def zeros(shape: Shape) -> Variable:
        """A float buffer that takes no memory on the host, and no upload."""
        variable = Variable(np.zeros((), np.float32), "buffer")
        variable._host = np.broadcast_to(np.float32(0), shape)
        variable.shape, variable.nbytes, variable._blank = shape, variable._host.nbytes, True
        return variable

    def settle(self, device: Hashable, replica: Replica) -> None:
        """Gives it a replica in new memory."""
        self.replicas[device] = replica
        if self._blank:
            self._current.append(device)

    def read(self) -> np.ndarray:
        """A copy of the current value."""
        with lock:
            if self._host is not None:
                return self._host.copy()
            return self.replicas[self._current[0]].read().astype(self.dtype, copy=False)

    def write(self, value: np.ndarray) -> None:
        with lock:
            self._host, self._current, self._blank = value.copy(), [], False
            self.writes += 1
            Variable.version += 1

    def bring_to(self, device: Hashable, writing: bool) -> None:
        """Makes the copy on `device` current; if the device is about to write it, the only current one."""
        if device not in self._current:
            self.replicas[device].write(self.read() if self._host is None else self._host)
            self._current.append(device)
            if device == HOST_SPACE:  # or frozen weights would be in memory twice
                self._host = None
            Variable.version += 1
        if writing and (self._host is not None or len(self._current) > 1):
            self._host, self._current, self._blank = None, [device], False
            Variable.version += 1

    def __getstate__(self) -> dict[str, object]:
        """A copy takes the value, and none of the replicas."""
        return {**vars(self), "replicas": {}, "_host": self.read(), "_current": []}
