"""Values that outlive a call: parameters, buffers, moments and constant arrays."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import ClassVar, Literal, Protocol

import numpy as np

from ..process import lock, require_memory
from .blocks import BlockFormat, Quantized
from .types import INT32, DType, Shape, as_dtype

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
    widenings: ClassVar[int] = 0  # likewise for the types that variables are stored in

    def __init__(self, value: np.ndarray, kind: Kind, decay: bool = False) -> None:
        require_memory(value.nbytes, "a weight")
        self.shape: Shape = value.shape
        self.dtype: DType = as_dtype(value.dtype)
        self.stored: DType | BlockFormat = self.dtype  # if that is narrow, its copies hold the bits
        self.kind = kind
        self.decay = decay
        self.frozen = False
        self.writes = 0  # by the host
        self.moves = 0  # to other memory, as its stored type changed
        self.objection: Exception | None = None  # an error or a warning for whoever trains it
        # For weights saved from a model in which it was not yet a variable of its own: what it was there.
        self.origin: Variable | np.ndarray | None = None
        self.replicas: dict[Hashable, Replica] = {}
        self._host: np.ndarray | None = value.copy()
        self._current: list[Hashable] = []
        self._blank = False  # all zeros, like new memory on any device

    @property
    def layout(self) -> tuple[Shape, DType]:
        """Of what its copies hold."""
        stored = self.stored
        return (stored.packed_shape(self.shape), INT32) if isinstance(stored, BlockFormat) else (self.shape, stored)

    @property
    def nbytes(self) -> int:
        """In whole words, which is how a GPU copies."""
        shape, dtype = self.layout
        return -(-math.prod(shape) * dtype.nbytes // 4) * 4

    @staticmethod
    def zeros(shape: Shape) -> Variable:
        """A float buffer that takes no memory on the host, and no upload."""
        variable = Variable(np.zeros((), np.float32), "buffer")
        variable._host = np.broadcast_to(np.float32(0), shape)
        variable.shape, variable._blank = shape, True
        return variable

    def settle(self, device: Hashable, replica: Replica) -> None:
        """Gives it a replica in new memory."""
        self.replicas[device] = replica
        if self._blank:
            self._current.append(device)

    def _held(self) -> np.ndarray:
        return self.replicas[self._current[0]].read() if self._host is None else self._host

    def unpacked(self, held: np.ndarray) -> np.ndarray:
        """The value that a copy stands for."""
        stored = self.stored
        return Quantized(stored, self.shape, held).numpy() if isinstance(stored, BlockFormat) else stored.unpack(held)

    def read(self) -> np.ndarray:
        """A copy of the current value."""
        with lock:
            value = self.unpacked(self._held())
            return value.copy() if value is self._host else value

    def snapshot(self) -> np.ndarray | Quantized:
        """The same, but blocks stay blocks."""
        with lock:
            stored = self.stored
            return Quantized(stored, self.shape, self._held()) if isinstance(stored, BlockFormat) else self.read()

    def _fitted(self, value: np.ndarray) -> tuple[DType | BlockFormat, np.ndarray]:
        """As it is stored now, if that loses nothing."""
        if isinstance(stored := self.stored, BlockFormat):
            if np.array_equal(self.read(), value):
                return stored, self._held()
            blocks = stored.quantized(value) if stored.encode and np.isfinite(value).all() else None
            if blocks and np.array_equal(blocks.numpy(), value):
                return stored, blocks.words
        elif stored.is_narrow and np.array_equal(stored.convert(value), value, equal_nan=True):
            return stored, stored.pack(value)
        return self.dtype, value.copy()

    def write(self, value: np.ndarray | Quantized, stored: DType | None = None) -> None:
        """Rounds it to `stored`. Otherwise nothing is lost: a narrow variable that cannot hold the value is widened.

        Blocks are held as they are, without a copy.
        """
        if isinstance(value, Quantized):
            assert value.shape == self.shape and self.kind == "parameter"
            self._hold(value.format, value.words)
            return
        if self._blank:  # any other value only takes the place of the last
            require_memory(value.size * (stored or self.dtype).nbytes, "a weight")
        if stored is None:
            self._hold(*self._fitted(value))
        else:
            self._hold(stored, stored.pack(value) if stored.is_narrow else value.copy())

    def _hold(self, stored: DType | BlockFormat, held: np.ndarray) -> None:
        with lock:
            if stored is not self.stored:
                self.stored, self.replicas = stored, {}
                self.moves += 1
                Variable.widenings += 1
            self._host, self._current, self._blank = held, [], False
            self.writes += 1
            Variable.version += 1

    def widen(self) -> None:
        if self.stored.is_narrow:
            self.write(self.read(), self.dtype)

    def bring_to(self, device: Hashable, writing: bool) -> None:
        """Makes the copy on `device` current; if the device is about to write it, the only current one."""
        if device not in self._current:
            self.replicas[device].write(
                self._held() if self._host is not None or self.stored.is_narrow else self.read()
            )
            self._current.append(device)
            if device == HOST_SPACE or self.stored.is_narrow:  # or frozen weights would be in memory twice
                self._host = None
            Variable.version += 1
        if writing and (self._host is not None or len(self._current) > 1):
            self._host, self._current, self._blank = None, [device], False
            Variable.version += 1

    def __getstate__(self) -> dict[str, object]:
        """A copy takes the value, and none of the replicas."""
        return {
            **vars(self),
            "replicas": {},
            "_host": self._held().copy() if self.stored.is_narrow else self.read(),
            "_current": [],
        }
