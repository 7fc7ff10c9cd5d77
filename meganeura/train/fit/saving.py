"""A run's whole state, into a checkpoint of its folder and out of it again. See docs/reference/files.md."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...disk import build
from ...errors import UsageError
from .. import checkpoint, state
from ..checkpoint import Saved
from ..sources.batches import Batches
from ..sources.fingerprints import differ
from ..sources.generators import pack, restore, states, unpack
from ..variant import fits
from .callbacks import History, Run
from .folder import Folder
from .journal import Journal
from .rates import AssignedRate
from .stopping import Standing
from .tokens import Tokens

_OF_THE_RESULT = "optimizer", "batch_size", "accumulate", "drop_last", "clip_norm", "lr_scale", "ema"


def _changes(then: Mapping[str, Any], now: Mapping[str, Any], names: Iterable[str]) -> Iterator[str]:
    for name in names:
        old, new = then.get(name), now.get(name)
        if name == "optimizer" and isinstance(old, dict) and isinstance(new, dict):
            yield from _changes(old, new, [x for x in old if x in new])
        elif old != new:
            yield f"{name}={old}, not {new}"


def _as_json(state: Any) -> Any:
    def plain(value: Any) -> Any:
        if not hasattr(value, "__array__"):  # such as NumPy's numbers
            raise TypeError(f"it holds a {type(value).__name__}")
        return np.asarray(value).tolist()

    try:
        return json.loads(json.dumps(state, default=plain))
    except (TypeError, ValueError) as error:
        raise UsageError(f"run.state must be JSON to be saved: {error}") from None


@dataclass
class Saver:
    """All ranks call each method together. Only the one whose journal has a file touches the folder."""

    folder: Folder
    run: Run
    history: History
    standing: Standing
    journal: Journal
    tokens: Tokens | None
    data: Batches
    keep: int
    config: dict[str, Any]
    shuffled: bool  # the epoch under way
    saved_at: float = 0.0

    def __post_init__(self) -> None:
        self._fingerprint, self.rate = self.data.fingerprint(), AssignedRate(self.run.trainer)
        self.models: list[dict[str, Any]] = []  # fingerprints, from the first step of each start
        self._unsought: tuple[dict[str, Any], dict[str, np.ndarray]] | None = None
        self._other_data = False
        self.changes: list[str] = []  # of the settings, since the start that wrote the resumed checkpoint

    def shuffling(self, wanted: bool) -> bool:
        """An epoch that is resumed keeps its order."""
        self.shuffled = self.shuffled if self.run._offset else wanted
        return self.shuffled

    def save(self, finished: str, last_step: int | None) -> None:
        """The journal must have been flushed."""
        run, standing, trainer = self.run, self.standing, self.run.trainer
        saved, self.saved_at = trainer._gather(), self.journal.now()
        drawn = trainer._ranks.gather({"states": pack(states(self.data.generators))}) if self.data.generators else []
        counts = self.tokens.counts() if self.tokens else {}
        if events := self.journal.file:
            events.append([], sync=True)
            more, arrays = self.data.state(run.epoch, run._offset)
            position = {"epoch": run.epoch, "offset": run._offset, "mark": run._mark, "shuffled": self.shuffled, **more}
            arrays |= {f"generators{rank}": x["states"] for rank, x in enumerate(drawn)}
            arrays |= {f"freq/{name}": x for name, x in counts.items()}
            arrays["loss"] = np.array(self.history.loss, np.float32)
            arrays |= self.rate.saved(last_step)
            saved.arrays.update({f"run/{name}": array for name, array in arrays.items()})
            models = [*self.models, *([trainer._ran.variant.described] if trainer._ran else [])]
            saved.header["run"] = {
                "position": {**position, "examples": self.data.examples},
                "data": self._fingerprint,
                "models": list({json.dumps(x): x for x in models}.values()),
                "validation": self.history.validation,
                "outgrown": standing.outgrown,
                "ranking": standing.ranking(self.history.validation),
                "stopping": run._stopping,
                "finished": finished,
                "state": _as_json(run.state),
                "events": events.lines,
                "t": self.saved_at,
                "config": self.config,
            }
            weights = {f"model/{name}": x for x, name in trainer._names.first().items() if x.kind == "parameter"}
            frozen = [key for key, x in weights.items() if x.frozen or x not in trainer._state.moments]
            checkpoint.write(self.folder.checkpoint(run.step), saved, frozen)
            self._announce()
            self.journal.flush()

    def _announce(self) -> None:
        """What follows the writing of a checkpoint, and so is done again on resuming from it."""
        step, best = self.run.step, self.standing.best_step
        self.journal.record("checkpoint", self.saved_at, file=self.folder.checkpoint(step).name, best=step == best)
        self.folder.tidy(step, best, self.keep)

    def _refusal(self, what: str) -> UsageError:
        return UsageError(
            f'the run in {self.folder.path} {what}. To go on with it all the same, pass resume="anyway"; or start a '
            "new run after mn.load_weights"
        )

    def _other_model(self, models: Sequence[Mapping[str, Any]]) -> bool:
        """A later version may trace the same model to other ops, so it cannot tell."""
        known = [x for x in models if x["build"] == build()]
        return bool(known) and not any(fits(self.run.trainer._objective, x) for x in known)

    def resume(self, prepare: Callable[[], None], anyway: bool) -> str:
        """Gives the reason, if the run had finished. `prepare` sees the callbacks' state before the weights load."""
        run, events, trainer = self.run, self.journal.file, self.run.trainer
        if (saved := checkpoint.shared(trainer._ranks, self.folder.newest)) is None:
            if events:
                events.cut(0)
            return ""
        kept, step = saved.header["run"], saved.header["progress"]["steps"]
        position, examples = kept["position"], self.data.examples
        if position["examples"] != examples and not anyway:
            then, now = (f"{n:,} examples" if n else "an iterable of batches" for n in (position["examples"], examples))
            raise self._refusal(f"had {then} as its data, but now there is {now}")
        self._other_data = position["examples"] != examples or differ(kept["data"], self._fingerprint)
        if self._other_data and not anyway:
            raise self._refusal("had other data")
        other_model = not anyway and self._other_model(kept["models"])
        run.epoch, run._offset, run._mark = position["epoch"], position["offset"], position["mark"]
        run.state, run._stopping, trainer.steps = kept["state"], kept["stopping"], step
        prepare()
        if other_model and self._other_model(kept["models"]) and state.has_shapes(saved, trainer._names):
            raise self._refusal("had a model or a loss of other ops, such as another activation")
        trainer._restore(saved, self.folder.checkpoint(step))
        self.history.loss, self.history.validation = saved.arrays["run/loss"].tolist(), kept["validation"]
        self.standing.start(kept["validation"], kept["outgrown"], next(iter(kept["ranking"]), None))
        if self.tokens:
            self.tokens.start_from(saved.under("run/freq"))
        self.journal.start_at(kept["t"])
        self.saved_at, self.shuffled, self.models = kept["t"], position["shuffled"], [] if anyway else kept["models"]
        if any(x["build"] == build() for x in kept["models"]):  # another version may describe them in other words
            self.changes = list(_changes(kept["config"], self.config, _OF_THE_RESULT))
        self._unsought = position, saved.under("run")
        self.rate.resume(saved.under("run"))
        if events:
            events.cut(kept["events"])
            self._announce()
        return kept["finished"]

    def seek(self, anyway: bool) -> None:
        """Finds the resumed run's place in the data. Other data starts from its beginning."""
        if self._unsought:
            offset = None if self._other_data else self.data.seek(*self._unsought)
            own = self._unsought[1].get(f"generators{self.run.trainer.rank}")
            if offset is not None and own is not None:
                restore(self.data.generators, unpack(own))
            if offset is None and not anyway:
                raise self._refusal(
                    "had other batches: this data is other data, or does not give them in the same order each time, "
                    "so the rest of the epoch cannot be found in it"
                )
            self.run._offset, self.run._mark, self._unsought = offset or 0, self.run._mark if offset else 0, None

    def read_best(self) -> Saved | None:
        ranking = self.standing.ranking(self.history.validation)
        return checkpoint.shared(self.run.trainer._ranks, lambda: self.folder.best(ranking))
