"""The seed of a program or a trainer that is given none."""

from __future__ import annotations

import hashlib
import itertools
from typing import Any
from weakref import WeakKeyDictionary

from ..ir import Variable
from ..ops.graph import Graph
from ..ops.state import State
from .reads import Reads
from .tracing import named_state


def _variables(model: Any) -> list[Variable]:
    """A function's are not known before it is traced, so these are all that its code names."""
    found = [x for x in Reads().follow([], [model]) if not isinstance(x, type)]
    held = [named_state(x).values() for x in found if hasattr(type(x), "_named_state")]
    return [*(x._variable for x in found if issubclass(type(x), State)), *itertools.chain(*held)]


class _Seeds:
    def __init__(self) -> None:
        self.reset(0)

    def reset(self, seed: int) -> None:
        self.seed = seed
        self._trainers = WeakKeyDictionary[Variable, int]()

    def of_trainer(self, model: Any) -> int:
        """Each further trainer of a model gets another, or a second `fit` would repeat the first one's draws."""
        variables = list(model._named().values()) if isinstance(model, Graph) else _variables(model)
        earlier = max((self._trainers.get(x, 0) for x in variables), default=0)
        self._trainers.update(dict.fromkeys(variables, earlier + 1))
        mixed = hashlib.sha256(b"%d %d" % (self.seed, earlier)).digest()
        return int.from_bytes(mixed[:7]) if earlier else self.seed


seeds = _Seeds()
