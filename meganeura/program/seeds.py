"""The seed of a program or a trainer that is given none."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from ..ir import Variable


class _Seeds:
    def __init__(self) -> None:
        self.reset(0)

    def reset(self, seed: int) -> None:
        self.seed = seed
        self._trainers = WeakKeyDictionary[Variable, int]()
        self._of_functions = 0

    def of_trainer(self, variables: Iterable[Variable]) -> int:
        """Each further trainer of a model gets another, or a second `fit` would repeat the first one's draws.

        A function's variables are not known before it is traced, so all functions count as one model.
        """
        variables = list(variables)
        earlier = max((self._trainers.get(x, 0) for x in variables), default=self._of_functions)
        self._trainers.update(dict.fromkeys(variables, earlier + 1))
        self._of_functions += not variables
        mixed = hashlib.sha256(b"%d %d" % (self.seed, earlier)).digest()
        return int.from_bytes(mixed[:7]) if earlier else self.seed


seeds = _Seeds()
