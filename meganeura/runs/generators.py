"""The random generators that a source of data draws from, and their states as JSON."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np


def of(*holders: Any) -> dict[str, Any]:
    """The global ones, and those among the holders' attributes."""
    found: dict[str, Any] = {"python": random, "numpy": np.random}
    kinds: tuple[type, ...] = (random.Random, np.random.RandomState, np.random.Generator)
    if torch := sys.modules.get("torch"):
        found["torch"], kinds = torch.default_generator, (*kinds, torch.Generator)
    for i, holder in enumerate(holders):
        for name, value in getattr(holder, "__dict__", {}).items():
            if isinstance(value, kinds):
                found[f"{i}.{name}.{type(getattr(value, 'bit_generator', value)).__module__}"] = value
    return found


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
