"""A run's folder: its lock, and which checkpoints it holds."""

from __future__ import annotations

import os
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import Error, UsageError
from ...formats.files import as_path
from ...nn import Module
from ...resources import imported
from ...staging import is_in_use, move
from ...tracing.foreign import as_model
from .. import checkpoint
from ..checkpoint import DamagedError, Saved
from . import events


@contextmanager
def _unless_in_use() -> Iterator[None]:
    """A file that someone is reading must not end the run. It goes at a later checkpoint."""
    try:
        yield
    except OSError as error:
        if not is_in_use(error):
            raise


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = as_path(path, "run's folder").absolute()

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step:08}.safetensors"

    def steps(self) -> list[int]:
        """Those that have a checkpoint, the newest first."""
        names = (re.fullmatch(r"step-([0-9]{8,})\.safetensors", path.name) for path in self.path.glob("step-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    @contextmanager
    def held(self, resume: bool) -> Iterator[None]:
        """The lock is the system's, so it ends with the process however that ends."""
        filelock = imported("filelock")
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(
                f"{self.path} is in use by a run that is still going; stop it, or use another folder"
            ) from None
        except OSError as error:
            raise UsageError(f"cannot use {self.path} as a run's folder: {error.strerror}") from None
        try:
            if not resume and (self.steps() or (self.path / events.FILE).exists()):
                raise UsageError(f"{self.path} holds a run already; continue it with resume, or use another folder")
            events.refuse_newer(self.path)
            yield
        finally:
            lock.release()

    def newest(self) -> Saved | None:
        """The newest whole checkpoint, or None if there is none at all."""
        errors = []
        for step in self.steps():
            try:
                saved = checkpoint.read(self.checkpoint(step))
            except DamagedError as error:
                errors.append(error)
                continue
            if "run" not in saved.header:
                raise UsageError(f"{self.checkpoint(step)} was written by Trainer.save, so it has no place in the data")
            for problem in errors:
                warnings.warn(f"{problem}. Going back to step {step}", RuntimeWarning, stacklevel=2)
            return saved
        if errors:
            raise UsageError(f"{self.path} has no whole checkpoint: {errors[0]}")
        return None

    def best(self, ranking: Sequence[int]) -> Saved | None:
        """The first of those steps whose checkpoint is there and whole."""
        found, present = None, self.steps()
        for step in (x for x in ranking if x in present):
            with suppress(DamagedError):
                found = checkpoint.read(self.checkpoint(step))
                break
        if ranking and (not found or step != ranking[0]):
            instead = f"the best that is left is of step {step}" if found else "no other was validated"
            message = f"the best checkpoint, {self.checkpoint(ranking[0])}, is damaged or gone; {instead}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return found

    def tidy(self, step: int, best: int | None, keep: int) -> None:
        """`step` is the newest whole checkpoint. Any newer one is damaged, and is set aside."""
        try:
            for partial in self.path.glob(f"{checkpoint.PARTIAL}*"):
                with _unless_in_use():
                    shutil.rmtree(partial)
            for newer in (self.checkpoint(x) for x in self.steps() if x > step):
                move(newer, newer.with_suffix(".damaged"))
            for old in set(self.steps()[keep:]) - {best}:
                with _unless_in_use():
                    self.checkpoint(old).unlink()
            if stored := set(self.path.glob(checkpoint.FROZEN.format("?" * 16))):
                for unused in stored - {checkpoint.frozen_file(self.checkpoint(x)) for x in self.steps()}:
                    with _unless_in_use():
                        unused.unlink()
        except OSError as error:
            raise UsageError(f"cannot remove {error.filename}: {error.strerror}") from None


def find_checkpoint(path: str | os.PathLike[str]) -> Saved:
    """A file; or of a run's folder the best, and without validation the newest."""
    if not as_path(path, "checkpoint or a run's folder").is_dir():
        return checkpoint.read(path)
    if (saved := (folder := Folder(path)).newest()) is None:
        hint = "; models.from_pretrained reads a pretrained model" * (folder.path / "config.json").exists()
        raise UsageError(f"{path} holds no checkpoint{hint}")
    ranking = saved.header["run"]["ranking"]
    return saved if ranking[:1] == [saved.header["progress"]["steps"]] else folder.best(ranking) or saved


def load_weights(model: Any, path: str | os.PathLike[str], averaged: bool = False) -> None:
    """Loads the weights of a checkpoint into `model`, which is a module, a graph or a PyTorch module.

    Args:
        path: A checkpoint, or a run's folder. Of a folder it takes the best checkpoint, or the newest if the run had no
            validation.
        averaged: Takes the weights' moving average instead, from a run with `ema`.
    """
    if isinstance(model, type) or not hasattr(model, "load_state_dict"):
        raise UsageError(f"load_weights needs a module or a graph, not {type(model).__name__}")
    put_weights(ours := as_model(model), find_checkpoint(path), path, averaged)
    if ours is not model:
        ours.to_torch()


def put_weights(model: Any, saved: Saved, path: object, averaged: bool) -> None:
    if averaged and not saved.under("average"):
        raise UsageError(f"{path} has no moving average, because it was trained without ema")
    weights = saved.under("model") | (saved.under("average") if averaged else {})
    own = (model._named_state() if isinstance(model, Module) else model.state_dict()).keys()
    # Variables that only a trace had shown, such as the loss's, are no part of the model.
    foreign = [name for name in weights.keys() - own if re.fullmatch(r"(loss\.)?(parameter|buffer)\.\d+'*", name)]
    try:
        model.load_state_dict({name: value for name, value in weights.items() if name not in foreign})
    except Error as error:
        raise UsageError(f"{path} is of another model: {error}") from None
