"""Each step's loss, gradient norm and fate, kept in a ring on the device so that a step reads nothing back."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..errors import TrainingError
from ..ir import Computation
from ..ir.types import FLOAT32, INT32
from ..ops import Tensor
from ..ops.advice import OF_STEPS, missing
from ..ops.core import arange, full
from ..ops.elementwise import where
from ..ops.state import Buffer
from ..passes.resolve import Feed, Resolved
from ..pipeline.compiled import Compiled
from ..process import undivided
from ..program.program import only_if

_LENGTH = 1024  # steps between two reads, at most
_APPLIED, _NOT_FINITE = 0, -1  # any other status is the number of an index check that failed


class Source(Protocol):
    def read(self) -> None:
        """Gives the losses that wait for it their values."""


class StepLoss(NDArrayOperatorsMixin):
    """The loss of one step. Using it as a number waits for the device."""

    def __init__(self, log: Source) -> None:
        self._log: Source | None = log
        self._value = self._norm = 0.0
        self._skipped = False

    def __float__(self) -> float:
        if self._log is not None:
            self._log.read()
        return self._value

    item = __float__

    def __bool__(self) -> bool:
        return bool(float(self))

    def __int__(self) -> int:
        return int(float(self))

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        """A copy or a pickle is the number, without the device behind it."""
        return float, (float(self),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(float(self), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        kwargs.pop("out", None)  # `loss += 1` makes a new number, as it does of a float
        return getattr(ufunc, method)(*(float(x) if isinstance(x, StepLoss) else x for x in inputs), **kwargs)

    def __format__(self, spec: str) -> str:
        return format(float(self), spec)

    def __repr__(self) -> str:
        return repr(float(self))

    if not TYPE_CHECKING:  # or type checkers would accept any attribute

        def __getattr__(self, name: str) -> object:
            return missing(self, name, OF_STEPS)


class StepLog:
    def __init__(self, most_skipped: int | None) -> None:
        self._losses, self._norms = Buffer(np.zeros(_LENGTH, np.float32)), Buffer(np.zeros(_LENGTH, np.float32))
        self._statuses, self._offenders = Buffer(np.zeros(_LENGTH, np.float32)), Buffer(np.zeros(_LENGTH, np.int32))
        self._unread: list[tuple[StepLoss, Resolved, int | None]] = []
        self._writer: Compiled | None = None  # of the last unread entry
        self._most_skipped = most_skipped
        self.skipped = self.in_a_row = 0

    def attach(
        self, step: Computation, finite: Tensor, norm: Tensor, fault: tuple[Tensor, Tensor] | None
    ) -> Computation:
        """The step, guarded, and recording itself at the position that is its last input."""
        check, offender = fault or (full((), 0, INT32),) * 2
        step = only_if(finite & (check == 0) if fault else finite, step)
        status = where(check != 0, check, where(finite, _APPLIED, _NOT_FINITE)).astype(FLOAT32)
        slot = Feed.SLOT.tensor(INT32)
        here = arange(_LENGTH) == slot
        entries = [(self._losses, "losses", Tensor(step.outputs["loss"])), (self._norms, "gradient norms", norm)]
        entries += [(self._statuses, "statuses", status), (self._offenders, "bad indices", offender)][: 1 + bool(fault)]
        group = {ring._variable: where(here, value, ring)._node for ring, _, value in entries}
        names = {**step.names, **{ring._variable: name for ring, name, _ in entries}}
        return replace(step, inputs=(*step.inputs, slot._node), updates=(*step.updates, group), names=names)

    def position(self) -> int:
        """Where the next entry goes."""
        if len(self._unread) == _LENGTH:
            self.read()
        return len(self._unread)

    def expect(self, writer: Compiled, resolved: Resolved, step: int | None, loss: StepLoss) -> None:
        """`step` counts from 1. It is None for a batch that only adds to the gradients."""
        self._writer, loss._log = writer, self
        self._unread.append((loss, resolved, step))

    def read(self) -> None:
        """Waits for the device, and hands out the losses. Raises for a bad index or too many skipped steps."""
        with undivided:
            if self._writer:
                self._read(self._writer)

    def _read(self, writer: Compiled) -> None:
        flat = writer.executable.read_floats([ring._variable for ring in (self._losses, self._norms, self._statuses)])
        unread, self._unread, self._writer = self._unread, [], None
        rings = flat.reshape(3, -1)[:, : len(unread)].tolist()
        errors: list[Exception] = []
        for i, ((loss, resolved, step), value, norm, status) in enumerate(zip(unread, *rings)):
            loss._log, loss._value, loss._norm, loss._skipped = None, value, norm, status != _APPLIED
            if status > 0 and not errors:
                errors.append(resolved.error(int(status), self._offenders.numpy()[i]))
            if step is not None:
                self.in_a_row = self.in_a_row + 1 if status else 0
                self.skipped += status != _APPLIED
                if self._most_skipped is not None and self.in_a_row > self._most_skipped:
                    errors.append(stuck(step - self.in_a_row + 1, step))
        if errors:
            raise errors[0]


def stuck(first: int, last: int) -> TrainingError:
    steps = f"steps {first} to {last} were all" if first < last else f"step {last} was"
    return TrainingError(
        f"{steps} skipped, because the loss or a gradient was not finite. Look for NaN in the data, or lower the "
        "learning rate; debug_nans=True names the op that made the first NaN"
    )
