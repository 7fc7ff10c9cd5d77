"""Draw a run's loss, rate and gradient norm, and its gradients and drift by layer."""

from __future__ import annotations

import argparse
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import UsageError
from ..resources import extra
from ..train.fit.events import read_events

_MOST_LAYERS = 40  # rows of a map; beyond that, a block is one row
_MOST_POINTS = 2000  # of a curve
_CURVES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm, before clipping"}
_MAPS = {
    "grad": ("param", "l2", "gradient norm by layer"),
    "drift": ("param", "l2_to_init", "distance from the first weights"),
    "tap": ("name", "abs_mean", "mean size of tapped activations"),
}
Series = dict[str, dict[int, float]]  # by name, then by step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, help="of a run, which may still be going")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="png, svg or pdf; by default RUN_DIR/report.png"
    )


def _gathered(folder: Path) -> tuple[dict[str, Series], str]:
    """Each kind's figures, and a title."""
    series: dict[str, Series] = defaultdict(lambda: defaultdict(dict))
    device, reason = "", ""
    for event in read_events(folder):
        try:
            if (kind := event["kind"]) == "run_start":
                device, reason = f" on {event['device']}", ""
            elif kind == "run_end":
                reason = f", {event['reason']}".replace("_", " ")
            pairs = {name: name for name in {"step": [*_CURVES, "skipped"], "eval": ["loss"]}.get(kind, ())}
            for name, field in ({event[_MAPS[kind][0]]: _MAPS[kind][1]} if kind in _MAPS else pairs).items():
                series[kind][name][int(event["step"])] = math.nan if event[field] is None else float(event[field])
        except (KeyError, TypeError, ValueError) as error:
            raise UsageError(
                f"the log of {folder} has an event {event['kind']!r} that lacks or misstates {error}"
            ) from None
    if not series["step"]:
        raise UsageError(f"the log of {folder} has no steps yet")
    skipped = int(sum(series["step"]["skipped"].values()))
    return (
        series,
        f"{folder}: {len(series['step']['loss']):,} steps{device}{f', {skipped} skipped' * bool(skipped)}{reason}",
    )


def by_layer(norms: Series) -> Series:
    """The norms of a layer's parameters, as the norm of them all."""
    layers = {name: name.rpartition(".")[0] if name.endswith((".weight", ".bias")) else name for name in norms}
    if len(set(layers.values())) > _MOST_LAYERS:
        layers = {name: block[0] if (block := re.match(r".*?\.[0-9]+(?=\.)", name)) else layers[name] for name in norms}
    joined: Series = defaultdict(dict)
    for name, values in norms.items():
        for step, value in values.items():
            joined[layers[name]][step] = math.hypot(joined[layers[name]].get(step, 0), value)
    return joined


def _curve(axes: Any, values: dict[int, float], smooth: bool) -> None:
    points = np.array(list(values.items()))
    if not (points := points[np.isfinite(points[:, 1])]).size:
        return
    axes.plot(*points[:: -(-len(points) // _MOST_POINTS)].T, color="C0", alpha=0.25 if smooth else 1, linewidth=1)
    if smooth:
        axes.plot(
            *np.array([part.mean(0) for part in np.array_split(points, min(len(points), 100))]).T, label="training"
        )
        if 0 < 20 * points[:, 1].min() < points[:, 1].max():
            axes.set_yscale("log")


def _map(figure: Any, axes: Any, series: Series) -> None:
    from matplotlib.colors import LogNorm

    steps = sorted({step for values in series.values() for step in values})
    table = np.ma.masked_invalid([[values.get(step, math.nan) for step in steps] for values in series.values()])
    positive = table[table > 0].compressed()
    scale = LogNorm(positive.min(), positive.max(), clip=True) if positive.size else None
    mesh = axes.pcolormesh([0, *steps], np.arange(len(series) + 1), table, norm=scale, rasterized=True)
    every = -(-len(series) // _MOST_LAYERS)
    axes.set_yticks(
        np.arange(len(series))[::every] + 0.5, [name[-40:] for name in series][::every], fontsize=8, parse_math=False
    )
    axes.invert_yaxis()
    figure.colorbar(mesh, ax=axes)


def draw(folder: Path) -> Any:
    from matplotlib.figure import Figure

    series, title = _gathered(folder)
    maps = {kind: series[kind] if kind == "tap" else by_layer(series[kind]) for kind in _MAPS if series[kind]}
    heights = [3.5, *([1.2 + 0.15 * min(_MOST_LAYERS, max(map(len, maps.values())))] if maps else [])]
    figure = Figure(figsize=(14, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rows: Any = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (name, heading) in zip(top := rows[0].subplots(1, 3), _CURVES.items()):
        _curve(axes, series["step"][name], smooth=name != "lr")
        axes.set(title=heading, xlabel="step")
    if held_out := series["eval"].get("loss"):
        top[0].plot(list(held_out), list(held_out.values()), "o-", color="C1", markersize=3, label="validation")
        top[0].legend()
    for axes, (kind, values) in zip(rows[1].subplots(1, len(maps), squeeze=False)[0] if maps else (), maps.items()):
        _map(rows[1], axes, values)
        axes.set(title=_MAPS[kind][2], xlabel="step")
    return figure


def run(arguments: argparse.Namespace) -> None:
    extra("matplotlib", "plot")
    folder = arguments.run_dir
    output = arguments.output or (folder.parent if folder.is_file() else folder) / "report.png"
    if output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError(f"the output must end in .png, .svg or .pdf, not {output}")
    draw(folder).savefig(output, dpi=100)
    print(output)
