"""Draw a run's loss, rate and gradient norm, its gradients and drift by layer, and its drift by token."""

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
from ..train.fit.events import misstated, number, read_events
from .drawing import add_output, checked_output, legend, means

_MOST_LAYERS = 40  # rows of a map; beyond that, a block is one row
_MOST_POINTS = 2000  # of a curve
_MOST_EMBEDDINGS = 4
_BY_TOKEN = {"l2_to_init": "distance from the first weights", "cos_to_init": "cosine with the first weights"}
_CURVES = {"loss": "loss", "lr": "learning rate", "grad_norm": "gradient norm, before clipping"}
_MAPS = {
    "grad": ("param", "l2", "gradient norm by layer"),
    "drift": ("param", "l2_to_init", "distance from the first weights"),
    "tap": ("name", "abs_mean", "mean size of tapped activations"),
}
Series = dict[str, dict[int, float]]  # by name, then by step
Tokens = dict[str, tuple[int, list[list[float]]]]  # of each embedding: its last step, and its rows' count and drift


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, help="the folder of a run, which may still be going")
    add_output(parser, "RUN_DIR/report.png")


def _take_row(tokens: Tokens, event: dict[str, Any]) -> None:
    name, step = str(event["param"]), int(event["step"])
    if name not in tokens or tokens[name][0] != step:
        tokens[name] = step, []
    tokens[name][1].append([number(event[field]) for field in ("freq", *_BY_TOKEN)])


def _gathered(folder: Path) -> tuple[dict[str, Series], Tokens, str]:
    """Each kind's figures, the drift by token, and a title."""
    tokens: Tokens = {}
    series: dict[str, Series] = defaultdict(lambda: defaultdict(dict))
    device, reason = "", ""
    for event in read_events(folder):
        try:
            if (kind := event["kind"]) == "run_start":
                device, reason = f" on {event['device']}", ""
            elif kind == "run_end":
                reason = f", {event['reason']}".replace("_", " ")
            elif kind == "drift" and "token_id" in event:
                _take_row(tokens, event)
                continue
            pairs = {name: name for name in {"step": [*_CURVES, "skipped"], "eval": ["loss"]}.get(kind, ())}
            for name, field in ({event[_MAPS[kind][0]]: _MAPS[kind][1]} if kind in _MAPS else pairs).items():
                series[kind][name][int(event["step"])] = number(event[field])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise misstated(folder, event, error) from None
    if not series["step"]:
        raise UsageError(f"the log of {folder} has no steps yet")
    skipped = int(sum(series["step"]["skipped"].values()))
    return (
        series,
        tokens,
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
        axes.plot(*means(points).T, label="training")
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


def _by_token(figure: Any, tokens: Tokens) -> None:
    shown = sorted(tokens.items(), key=lambda item: -len(item[1][1]))[:_MOST_EMBEDDINGS]
    for column, (axes, heading) in enumerate(zip(figure.subplots(1, 2), _BY_TOKEN.values()), 1):
        dots = [axes.scatter(*np.array(rows)[:, [0, column]].T, s=10, alpha=0.6) for _, (_, rows) in shown]
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)  # a logarithm has no place for the rows never seen
        axes.set_xlim(-0.3, 1.5 * max(1, axes.dataLim.x1))
        axes.set(title=f"{heading}, by token", xlabel="times seen")
        legend(axes, dots, [f"{name[-40:]} at step {step:,}" for name, (step, _) in shown])


def draw(folder: Path) -> Any:
    from matplotlib.figure import Figure

    series, tokens, title = _gathered(folder)
    maps = {kind: series[kind] if kind == "tap" else by_layer(series[kind]) for kind in _MAPS if series[kind]}
    heights = [3.5, *([1.2 + 0.15 * min(_MOST_LAYERS, max(map(len, maps.values())))] if maps else [])]
    heights += [3.5] if tokens else []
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
    if tokens:
        _by_token(rows[-1], tokens)
    return figure


def run(arguments: argparse.Namespace) -> None:
    extra("matplotlib", "plot")
    folder = arguments.run_dir
    output = checked_output(arguments.output or (folder.parent if folder.is_file() else folder) / "report.png")
    draw(folder).savefig(output, dpi=100)
    print(output)
