"""Drift by token: how often each row of an embedding has been looked up, and how far it has moved."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...ir import Computation, Node, Variable, originating, toposort
from ...ir.node import here
from ...ir.types import INT32, INT_MAX
from ...ops import Tensor
from ...ops.core import RESHAPE, apply, full
from ...ops.indexing import GATHER, SCATTER
from ...ops.layout import concat, stack
from ...ops.state import State
from ...passes.resolve import Resolved, of_all_steps, viewed
from ...pipeline.compiled import Compiled
from ...process import collector_paused, lock
from .. import Trainer
from ..steps import Call
from ..watch import drift_figures, drift_terms

USUAL_ROWS = 256


def _lookups(computation: Computation) -> dict[Variable, list[Node]]:
    """The ids of each matrix whose rows are looked up. Not of one that gets the same at each step, as positions do."""
    found: dict[Variable, list[Node]] = {}
    varying = set[Node]()
    for node in toposort([computation.outputs["loss"]]):
        if node.is_input or not varying.isdisjoint(node.inputs):
            varying.add(node)
        if node.op is GATHER:
            table, ids = node.inputs
            if (matrix := viewed(table, [RESHAPE])).reads("parameter") and table.shape == (1, *matrix.shape):
                found.setdefault(matrix.attrs[0], []).append(ids)
    return {x: of_all_steps(ids, computation) for x, ids in found.items() if not varying.isdisjoint(ids)}


def chosen_rows(counts: np.ndarray, most: int) -> np.ndarray:
    """The most frequent, and others at ranks that grow by a constant factor. So each size of count has some."""
    ranked, ranks = np.argsort(-counts, kind="stable"), [1]
    for left in range(min(most, len(counts)) - 1, 0, -1):
        ranks.append(max(ranks[-1] + 1, int(ranks[-1] * (len(counts) / ranks[-1]) ** (1 / left) + 1e-6)))
    return np.sort(ranked[np.array(ranks) - 1])


class _Counter(NamedTuple):
    program: Compiled | None
    tables: list[Variable]
    ids: int  # that one run counts


class Tokens:
    """All ranks call each method together."""

    def __init__(self, trainer: Trainer, most_rows: int) -> None:
        self._trainer, self._most_rows = trainer, most_rows
        self._counters = WeakKeyDictionary[Compiled, _Counter]()  # by the step's program
        self._measures: dict[Variable, Compiled] = {}
        self._totals: dict[Variable, np.ndarray] = {}
        # A device counts in 32 bits, so it only holds what has come since the totals were last brought up to date.
        self._recent: dict[Variable, Variable] = {}
        self._own: dict[Variable, np.ndarray] = {}  # what this rank has read of those, and not yet told the others
        self._unread = 0

    def _counter(self, call: Call) -> _Counter:
        if call.compiled not in self._counters:
            with collector_paused(), originating(here()):
                self._counters[call.compiled] = self._new_counter(call)
        return self._counters[call.compiled]

    def _new_counter(self, call: Call) -> _Counter:
        own, updates, size = call.variant.computation, [], 0
        lookups = {x: ids for x, ids in _lookups(own).items() if x in call.parameters}
        for table, nodes in lookups.items():
            ids, rows = concat([Tensor(x).reshape(1, -1) for x in nodes], 1), table.shape[0]
            recent = self._recent.setdefault(table, Variable(np.zeros(rows, np.int32), "buffer"))
            added = apply(SCATTER, [full((1, rows, 1), 0, INT32), ids, full((*ids.shape, 1), 1, INT32)], "add")
            updates.append({recent: (State(recent) + added.reshape(rows))._node})
            size += ids.size
        if not lookups:
            if not self._counters:
                message = "watch_tokens logs nothing, because no embedding is trained that the batches look up"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return _Counter(None, [], 0)
        whole = replace(own, outputs={}, updates=tuple(updates))
        return _Counter(Compiled(call.variant.resolved, whole, self._trainer._settings), list(lookups), size)

    def count(self, calls: Sequence[Call], counted: bool) -> Callable[[], None]:
        """For batches that are about to be taken. Their ids may depend on the weights, and on the step's draws.

        It gives what takes the counts back if the step does not come about, for a checkpoint may follow.
        """
        trainer, steps = self._trainer, self._trainer.steps
        batches = [(self._counter(call), trainer._inputs(call, later)) for later, call in enumerate(calls)]

        def run(sign: int) -> None:
            for counter, inputs in batches:
                if counter.program and counted:
                    if self._unread + counter.ids > INT_MAX:
                        self._read(sign)
                    counter.program.run(inputs)
                    self._unread += counter.ids

        def uncount() -> None:
            if trainer.steps == steps:
                self._read()
                run(-1)
                self._read(-1)

        run(1)
        return uncount

    def _read(self, sign: int = 1) -> None:
        for table, recent in self._recent.items():
            self._own[table] = self._own.get(table, 0) + sign * recent.read().astype(np.int64)
            recent.write(np.zeros(recent.shape, np.int32))
        self._unread = 0

    def counts(self) -> dict[str, np.ndarray]:
        """Of all ranks and steps, by the embeddings' names."""
        self._read()
        self._trainer._names.refresh()
        names, variables = self._trainer._names.first(), self._trainer._names.variables
        own, self._own = {names[x]: counts for x, counts in self._own.items() if x in names}, {}
        for given in self._trainer._ranks.gather(own):
            for name, counts in given.items():
                self._totals[variables[name]] = self._totals.get(variables[name], 0) + counts
        return {names[x]: counts for x, counts in self._totals.items() if x in names}

    def start_from(self, counts: Mapping[str, np.ndarray]) -> None:
        self._totals = {self._trainer._names.variables[name]: x for name, x in counts.items()}

    def _measure(self, table: Variable) -> Compiled:
        if table not in self._measures:
            with collector_paused(), originating(here()):
                terms = drift_terms(table, self._trainer._state.copies["initial"][table])
                whole = Computation((), {"sums": stack([x.sum(1) for x in terms])._node})
                self._measures[table] = Compiled(Resolved(whole, True), whole, self._trainer._settings)
        return self._measures[table]

    def drift(self, call: Call) -> Callable[[], list[dict[str, Any]]]:
        """What gives the events after the step, on rank 0. It waits for the device."""
        tables = self._counter(call).tables if self._trainer.rank == 0 else []
        programs = {x: self._measure(x) for x in tables}

        def measured() -> list[dict[str, Any]]:
            counts, names, events = self.counts(), self._trainer._names.first(), []
            for table, program in programs.items():
                with lock:
                    program.run([])
                    sums = program.executable.read("sums")
                for row in chosen_rows(seen := counts[names[table]], self._most_rows).tolist():
                    which = {"param": names[table], "token_id": row, "freq": int(seen[row])}
                    events.append({"kind": "drift", **which, **drift_figures(*sums[:, row].tolist())})
            return events

        return measured
