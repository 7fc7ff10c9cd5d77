"""The event log. docs/reference/files.md has the format."""

from __future__ import annotations

import itertools
import json
import math
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...errors import UsageError
from ...tracing.calls import unused
from ..step_loss import StepLoss

SCHEMA = 1
FILE = "events.jsonl"
PLACE = "kind", "t", "phase", "step"  # the fields that say what and when an event is
# Steps are most of a log, and `json` takes five times as long over one. Nine digits are all that a float32 has.
_STEP = (
    '{"kind": "step", "t": %.4f, "phase": "train", "step": %d, "loss": %.9g, "lr": %.9g, "grad_norm": %.9g, '
    '"throughput": %s, "skipped": %s}\n'
)
_encode = json.JSONEncoder(allow_nan=False).encode


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    return [_strict(item) for item in value] if isinstance(value, list | tuple) else value


def line(kind: str, t: float, **fields: Any) -> str:
    event = {"kind": kind, "t": round(t, 4), **fields}
    try:
        return _encode(event) + "\n"
    except ValueError:  # rare, and looking for it first takes as long as the encoding
        return _encode(_strict(event)) + "\n"


def beside(fields: Collection[str], figures: Mapping[str, float]) -> dict[str, float]:
    """A model's figures, with a prime after a name that one of the `fields` has."""
    return {unused(name, {*fields, *figures}) if name in fields else name: x for name, x in figures.items()}


def step_line(t: float, step: int, result: StepLoss, lr: float, throughput: str) -> str:
    """`throughput` is a number as text, since many steps share one."""
    loss, norm, skipped = result._value, result._norm, result._skipped
    if math.isfinite(loss + norm) and not result._outputs:
        return _STEP % (t, step, loss, lr, norm, throughput, "true" if skipped else "false")
    figures = {"loss": loss, "lr": lr, "grad_norm": norm, "throughput": float(throughput), "skipped": skipped}
    return line("step", t, phase="train", step=step, **figures, **beside([*PLACE, *figures], result._outputs))


class EventFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE
        self.lines = 0

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with self._path.open("a+b") as file:
                yield file
        except OSError as error:
            raise UsageError(f"cannot write {self._path}: {error.strerror}") from None

    def cut(self, lines: int) -> None:
        """Keeps that many lines, or as many as are whole."""
        if self._path.exists():
            with self._opened() as file:
                file.seek(0)
                self.lines = size = 0
                for text in itertools.islice(file, lines):
                    if text.endswith(b"\n"):
                        self.lines, size = self.lines + 1, size + len(text)
                file.truncate(size)

    def append(self, lines: Sequence[str], sync: bool = False) -> None:
        with self._opened() as file:
            file.write("".join(lines).encode())
            if sync:
                file.flush()
                os.fsync(file.fileno())
        self.lines += len(lines)


def _check_schema(event: Mapping[str, Any], path: Path) -> None:
    if (schema := event.get("schema")) != SCHEMA:
        raise UsageError(f"{path} has schema version {schema!r}, but this meganeura reads {SCHEMA}; upgrade it")


def refuse_newer(folder: Path) -> None:
    """Before a resume cuts the log and adds to it. A log that is missing or damaged does not stand in its way."""
    with suppress(OSError), (folder / FILE).open("rb") as file:
        for text in (text for text in file if b'"run_start"' in text):
            try:
                event = json.loads(text)
            except ValueError:
                continue
            if isinstance(event, dict) and event.get("kind") == "run_start":
                _check_schema(event, folder / FILE)


def number(value: Any) -> float:
    """An event's figure."""
    return math.nan if value is None else float(value)


def misstated(folder: object, event: Mapping[str, Any], error: Exception) -> UsageError:
    return UsageError(f"the log of {folder} has an event {event['kind']!r} that lacks or misstates {error}")


def read_events(folder: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Of a run that may be live or killed, so a last line that is torn is left out."""
    path = Path(folder) if Path(folder).is_file() else Path(folder, FILE)
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for place, text in enumerate(file, 1):
                try:
                    event = json.loads(text)
                    kind = event["kind"]
                except (ValueError, TypeError, KeyError):
                    if text.endswith("\n") and text.strip():
                        raise UsageError(f"{path}, line {place}, is not an event: {text.strip()[:60]!r}") from None
                    continue
                if kind == "run_start":
                    _check_schema(event, path)
                yield event
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
