"""Each step's loss and fate, kept in a ring on the device so that a step reads nothing back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ..ir import Computation
from ..ops import Tensor
from ..ops.core import arange, full
from ..ops.elementwise import where
from ..ops.state import Buffer
from ..program.marks import Feed, Resolved

_LENGTH = 1024  # steps between two reads, at most
_APPLIED, _NOT_FINITE = 0, -1  # any other status is the number of an index check that failed


class StepLoss(NDArrayOperatorsMixin):
    """The loss of one step. Using it as a number waits for the device."""

    def __init__(self, log: StepLog) -> None:
        self._log: StepLog | None = log
        self._value = 0.0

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


class StepLog:
    def __init__(self) -> None:
        self._losses = Buffer(np.zeros(_LENGTH, np.float32))
        self._statuses, self._offenders = Buffer(np.zeros(_LENGTH, np.int32)), Buffer(np.zeros(_LENGTH, np.int32))
        self._unread: list[tuple[StepLoss, Resolved]] = []
        self.skipped = 0

    def attach(self, step: Computation, finite: Tensor, fault: tuple[Tensor, Tensor] | None) -> Computation:
        """The step, recording itself at the position that is its last input."""
        check, offender = fault or (full((), 0, "int32"),) * 2
        status = where(check != 0, check, where(finite, _APPLIED, _NOT_FINITE))
        slot = Feed.SLOT.tensor("int32")
        here = arange(_LENGTH) == slot
        entries = [(self._losses, "losses", Tensor(step.outputs["loss"])), (self._statuses, "statuses", status)]
        entries += [(self._offenders, "bad indices", offender)] if fault else []
        group = {ring._variable: where(here, value, ring)._node for ring, _, value in entries}
        names = {**step.names, **{ring._variable: name for ring, name, _ in entries}}
        return replace(step, inputs=(*step.inputs, slot._node), updates=(*step.updates, group), names=names)

    def position(self) -> int:
        """Where the next step goes."""
        if len(self._unread) == _LENGTH:
            self.read()
        return len(self._unread)

    def expect(self, step: Resolved) -> StepLoss:
        self._unread.append((StepLoss(self), step))
        return self._unread[-1][0]

    def read(self) -> None:
        """Waits for the device, and hands out the losses. Raises if a step met an index out of range."""
        if not self._unread:
            return
        count = len(self._unread)
        losses, statuses = self._losses.numpy()[:count].tolist(), self._statuses.numpy()[:count]
        unread, self._unread = self._unread, []
        for (loss, _), value in zip(unread, losses):
            loss._log, loss._value = None, value
        self.skipped += int(np.count_nonzero(statuses))
        for i in np.flatnonzero(statuses > 0)[:1]:
            raise unread[i][1].error(statuses[i], self._offenders.numpy()[i])
