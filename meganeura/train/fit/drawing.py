"""A history's curves as SVG, which a notebook shows with no plotting library."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np

_WIDTH, _HEIGHT, _COLUMNS = 400, 240, 2  # of a panel, and the panels in a row
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 380, 32, 200  # of the area inside its axes
_MOST_POINTS = 200  # of a curve; more are averaged
_TRAINING, _VALIDATION = "#1f77b4", "#e06c00"


class _Curve(NamedTuple):
    label: str
    colour: str
    points: np.ndarray  # step and value, all finite


def smoothed(points: Any, most: int) -> np.ndarray:
    """A curve's finite points, as at most so many means. Their windows are equal, or a part would look noisier."""
    points = np.array(points, np.float64).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if len(points) <= most:
        return points
    window = math.ceil(len(points) / most)
    parts = np.split(points, range(window, len(points) - window + 1, window))
    return np.array([part.mean(0) for part in parts])


def _curve(label: str, colour: str, steps: Sequence[float], values: Sequence[float]) -> _Curve:
    return _Curve(label, colour, smoothed(np.column_stack([steps, values]), _MOST_POINTS))


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """A few round numbers in that range, at least so far apart."""
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = max(least, next(power * x for x in (1, 2, 5, 10) if power * x >= (high - low) / 5))
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _text(x: float, y: float, text: str, anchor: str, more: str = 'fill="#444"') -> str:
    legal = "".join(letter if letter.isprintable() else "?" for letter in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {more}>{escape(legal)}</text>'


def _panel(title: str, curves: Sequence[_Curve], steps: int) -> Iterator[str]:
    yield _text(_LEFT, _TOP - 12, title[:28], "start", 'font-weight="bold"')
    if not (curves := [x for x in curves if len(x.points)]):
        yield _text(_WIDTH / 2, _HEIGHT / 2, "no finite values", "middle")
        return
    values = np.concatenate([x.points[:, 1] for x in curves])
    logarithmic = 0 < 100 * values.min() < values.max()
    scaled = np.log10 if logarithmic else np.asarray
    low, high = float(scaled(values.min())), float(scaled(values.max()))
    margin = max(0.05 * (high - low), 1e-4 * abs(high)) or 1.0
    low, high = low - margin, high + margin

    def at(step: float, value: float) -> tuple[float, float]:
        return _LEFT + (_RIGHT - _LEFT) * step / steps, _BOTTOM - (_BOTTOM - _TOP) * (value - low) / (high - low)

    for tick in _ticks(low, high, float(logarithmic)):
        yield f'<path d="M{_LEFT} {(y := at(0, tick)[1]):.1f}H{_RIGHT}" stroke="#e4e4e4"/>'
        yield _text(_LEFT - 6, y + 4, f"{10**tick if logarithmic else tick:g}", "end")
    for tick in _ticks(0, steps, 1):
        yield _text(at(tick, low)[0], _BOTTOM + 16, f"{tick:,.0f}", "middle")
    yield f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" stroke="#888" fill="none"/>'
    yield _text((_LEFT + _RIGHT) / 2, _BOTTOM + 32, "step", "middle")
    for i, (label, colour, points) in enumerate(curves):
        places = [at(step, float(scaled(value))) for step, value in points]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        yield f'<polyline points="{line}" stroke="{colour}" stroke-width="1.5" fill="none"/>'
        if len(places) == 1 or (colour == _VALIDATION and len(places) <= 50):
            yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="{colour}"/>' for x, y in places)
        yield _text(_RIGHT - 68 * (len(curves) - 1 - i), _TOP - 12, label, "end", f'fill="{colour}"')


def drawing(losses: Sequence[float], validations: Sequence[Mapping[str, float]]) -> str:
    """A panel for the loss, and one for each other figure of the validations."""
    panels = {"loss": [_curve("training", _TRAINING, range(1, len(losses) + 1), losses)]}
    for name in dict.fromkeys(name for figures in validations for name in figures if name != "step"):
        pairs = [(x["step"], x[name]) for x in validations if name in x]
        panels.setdefault(name, []).append(_curve("validation", _VALIDATION, *zip(*pairs)))
    width, height = _WIDTH * min(len(panels), _COLUMNS), _HEIGHT * -(-len(panels) // _COLUMNS)
    groups = (
        f'<g transform="translate({_WIDTH * (i % _COLUMNS)} {_HEIGHT * (i // _COLUMNS)})">'
        f"{''.join(_panel(name, curves, max(len(losses), 1)))}</g>"
        for i, (name, curves) in enumerate(panels.items())
    )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="white"/>'
        f"{''.join(groups)}</svg>"
    )
