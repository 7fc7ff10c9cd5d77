"""Rotary positions, with the ways of stretching them to a longer context."""

from __future__ import annotations

import math

import numpy as np

from ..formats.config import Config
from ..ir.types import INT_MAX
from ..ops import Tensor, layout
from ..ops.elementwise import cos, sin


def _yarn(config: Config, width: int, base: float, context: int) -> tuple[np.ndarray, float]:
    """Pairs that turn many times within the original context keep their speed, slow ones are stretched."""
    factor, original = config.number("factor"), config.size("original_max_position_embeddings", context)
    first, last = (
        width / 2 * math.log(original / (2 * math.pi * turns), base)
        for turns in (config.number("beta_fast", 32), config.number("beta_slow", 1))
    )
    if config.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    stretched = np.clip((np.arange(width // 2) - first) / (last - first or 0.001), 0, 1)
    return stretched, config.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))


def _llama3(config: Config, speeds: np.ndarray, context: int) -> np.ndarray:
    turns = config.size("original_max_position_embeddings", context) * speeds / (2 * math.pi)
    few, many = config.number("low_freq_factor"), config.number("high_freq_factor")
    if many < few:
        raise config.error("high_freq_factor", "it must not be below low_freq_factor")
    return np.interp(turns, [few, many], [1, 0])


class Rotary:
    """Reads both `rope_parameters` and the older `rope_theta` with `rope_scaling`."""

    def __init__(self, model: Config, width: int, context: int) -> None:
        config = model.section("rope_scaling" if model.get("rope_scaling") else "rope_parameters")
        if model.get("rope_parameters", config.values) != config.values:
            raise model.error("rope_scaling", "rope_parameters says otherwise; give only one of them")
        if (base := config.number("rope_theta", model.number("rope_theta", 10000.0))) <= 1:
            raise (config if config.get("rope_theta") else model).error("rope_theta", "it must be above 1")
        if model.get("rope_theta", base) != base:
            raise model.error("rope_theta", f"the rotary settings beside it say {base}; give only one of them")
        kinds = ["default", "linear", "llama3", "yarn"]
        kind = config.choice("rope_type", kinds, config.choice("type", kinds))
        for each in (model, config):
            each.choice("partial_rotary_factor", [1])
        speeds = base ** (-np.arange(0, width, 2) / width)
        stretched, self.gain = np.ones_like(speeds), 1.0  # each pair's share of the slower speed
        if kind == "yarn":
            stretched, self.gain = _yarn(config, width, base, context)
        elif kind == "llama3":
            stretched = _llama3(config, speeds, context)
        factor = 1 if kind == "default" else config.number("factor")
        self.speeds = speeds * (1 - stretched + stretched / factor)
        # Configs give either the context before stretching or that after it.
        original = config.used.get("original_max_position_embeddings", context)
        self.context = context if kind == "llama3" else max(context, int(min(original * factor, INT_MAX)))
        config.finish()

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """What `rotated` needs, which all layers share."""
        angles = positions[:, None, None] * self.speeds
        return cos(angles) * self.gain, sin(angles) * np.array([[-self.gain], [self.gain]])


def rotated(x: Tensor, turn: tuple[Tensor, Tensor]) -> Tensor:
    """Turns elements i and i + width/2 of (…, time, width) together."""
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * turn[0] + layout.flip(halves, -2) * turn[1]).reshape(x.shape)
