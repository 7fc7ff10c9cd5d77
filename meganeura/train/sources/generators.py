"""The random generators that a source of data draws from, and their states as JSON."""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import numpy as np

_DEPTH, _MOST_ITEMS = 5, 64  # of the search through attributes and lists


def of(source: Any) -> dict[str, Any]:
    """The global ones, and those that the source holds, as a data set's transforms or a sampler's sampler may."""
    found: dict[str, Any] = {"python": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if torch := sys.modules.get("torch"):
        found["torch"], kinds = torch.default_generator, (*kinds, torch.Generator)
    level, seen = {"": source}, set()
    for _ in range(_DEPTH):
        holders, level = level, {}
        for path, x in holders.items():
            if isinstance(x, kinds):
                found[f"{path} {type(getattr(x, 'bit_generator', x)).__module__}"] = x
            elif id(x) not in seen and not isinstance(x, type | ModuleType):
                seen.add(id(x))
                items = dict(enumerate(x[:_MOST_ITEMS])) if type(x) in (list, tuple) else getattr(x, "__dict__", {})
                level |= {f"{path}.{name}": item for name, item in items.items()}
    return {name: x for name, x in found.items() if not isinstance(x, random.SystemRandom)}


def pack(value: Any) -> np.ndarray:
    """JSON as an array, for a checkpoint or for other ranks."""
    return np.frombuffer(json.dumps(value, default=lambda x: x.tolist(), separators=(",", ":")).encode(), np.uint8)


def unpack(packed: np.ndarray) -> Any:
    return json.loads(packed.tobytes())


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state() if hasattr(generator, "manual_seed") else generator.get_state(legacy=False)


def states(generators: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays among them may be turned into lists."""
    return {name: _state(generator) for name, generator in generators.items()}


def restore(generators: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name in generators.keys() & given.keys():
        generator, state = generators[name], given[name]
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif hasattr(generator, "setstate"):
            generator.setstate((state[0], tuple(state[1]), state[2]))
        elif hasattr(generator, "manual_seed"):
            generator.set_state(sys.modules["torch"].as_tensor(state, dtype=sys.modules["torch"].uint8))
        else:
            generator.set_state(state)


@contextmanager
def kept(generators: Mapping[str, Any]) -> Iterator[None]:
    """What the block draws has no effect on later draws."""
    before = states(generators)
    try:
        yield
    finally:
        restore(generators, before)
