"""Settings from a JSON file. Each is checked as it is read, and one that nothing has read is an error."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..errors import UsageError
from ..ir.types import INT_MAX

_MOST_LAYERS = 4096


class Config:
    """A setting that is null counts as absent."""

    def __init__(self, values: Mapping[str, Any], source: str) -> None:
        self.values, self.source = dict(values), source
        self.used: dict[str, Any] = {}  # what each setting that was read came to, in its proper type
        self._ignored: set[str] = set()

    def error(self, key: str, problem: str) -> UsageError:
        found = f"{key} is {_shown(self.values[key])}" if key in self.values else f"{key} is missing"
        return UsageError(f"{self.source}: {found}, but {problem}")

    def get(self, key: str, default: Any = None) -> Any:
        return self._use(key, default if self.values.get(key) is None else self.values[key])

    def _use(self, key: str, value: Any) -> Any:
        self.used[key] = value
        return value

    def size(self, key: str, default: int | None = None, least: int = 1, most: int = INT_MAX) -> int:
        if type(value := self.get(key, default)) is not int or not least <= value <= most:
            raise self.error(key, f"it must be an integer from {least} to {most}")
        return value

    def depth(self, key: str) -> int:
        return self.size(key, None, 0, _MOST_LAYERS)

    def sizes(self, key: str, most: int = INT_MAX) -> list[int]:
        values = self.get(key)
        if not (isinstance(values, list) and values and all(type(x) is int and 1 <= x <= most for x in values)):
            raise self.error(key, f"it must be a list of integers from 1 to {most}")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self.error(key, "it must be a number above 0")
        return self._use(key, float(value))

    def probability(self, key: str, default: float) -> float:
        if type(value := self.get(key, default)) not in (int, float) or not 0 <= value <= 1:
            raise self.error(key, "it must be a number from 0 to 1")
        return self._use(key, float(value))

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.error(key, "it must be true or false")
        return value

    def choice(self, key: str, options: Iterable[Any], default: Any = None) -> Any:
        """One of the options, by default the first."""
        options = list(options)
        if (value := self.get(key, options[0] if default is None else default)) not in options:
            raise self.error(key, f"meganeura implements only {', '.join(map(_shown, options))}")
        return self._use(key, options[options.index(value)])  # 0 equals false

    def section(self, key: str) -> Config:
        if not isinstance(values := self.get(key, {}), dict):
            raise self.error(key, "it must be an object")
        return Config(values, f"{self.source}: {key}")

    def ignore(self, *keys: str) -> None:
        """For settings that are known to change no result."""
        self._ignored.update(keys)

    def finish(self, advice: str = "") -> None:
        read = self._ignored.union(self.used)
        unread = [f"{key}={_shown(x)}" for key, x in self.values.items() if key not in read and x is not None]
        if unread:
            raise UsageError(f"{self.source} sets {', '.join(unread)}, which meganeura does not implement{advice}")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."
