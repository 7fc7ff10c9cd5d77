"""The seed of a program or a trainer that is given none."""

from __future__ import annotations

import hashlib
from typing import Any
from weakref import WeakKeyDictionary

from ..ir import Variable
from .calls import reachable_state
from .graph import Graph


class _Seeds:
    def __init__(self) -> None:
        self.reset(0)

    def reset(self, seed: int) -> None:
        self.seed = seed
        self._trainers = WeakKeyDictionary[Variable, int]()

    def of_trainer(self, model: Any) -> int:
        """Each further trainer of a model gets another, or a second `fit` would repeat the first one's draws."""
        variables = list(model._named().values()) if isinstance(model, Graph) else reachable_state(model)
        earlier = max((self._trainers.get(x, 0) for x in variables), default=0)
        self._trainers.update(dict.fromkeys(variables, earlier + 1))
        mixed = hashlib.sha256(b"%d %d" % (self.seed, earlier)).digest()
        return int.from_bytes(mixed[:7]) if earlier else self.seed


seeds = _Seeds()
