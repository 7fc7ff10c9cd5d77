"""Values that outlive a call: parameters, buffers, moments and constant arrays."""

from __future__ import annotations

from collections.abc import Hashable
from typing import ClassVar, Literal, Protocol

import numpy as np

from .types import STORAGE, DType, Shape, as_dtype

Kind = Literal["parameter", "buffer", "constant"]


class Place(Protocol):
    """A variable's room on one device."""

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
        self.nbytes = value.size * STORAGE[self.dtype].itemsize
        self.kind = kind
        self.decay = decay
        self.frozen = False
        self.places: dict[Hashable, Place] = {}
        self._host: np.ndarray | None = value.copy()
        self._current: list[Hashable] = []

    def read(self) -> np.ndarray:
        """A copy of the current value."""
        if self._host is not None:
            return self._host.copy()
        return self.places[self._current[0]].read().astype(self.dtype, copy=False)

    def write(self, value: np.ndarray) -> None:
        self._host, self._current = value.copy(), []
        Variable.version += 1

    def bring_to(self, device: Hashable, writing: bool) -> None:
        """Makes the copy on `device` current; if the device is about to write it, the only current one."""
        if device not in self._current:
            self.places[device].write(self.read())
            self._current.append(device)
            Variable.version += 1
        if writing and (self._host is not None or len(self._current) > 1):
            self._host, self._current = None, [device]
            Variable.version += 1

    def __getstate__(self) -> dict[str, object]:
        """A copy takes the value, and none of the places."""
        return {**vars(self), "places": {}, "_host": self.read(), "_current": []}
