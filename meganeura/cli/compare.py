"""Print the settings in which runs differ and their results, and draw their losses together."""

from __future__ import annotations

import argparse
import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..resources import extra
from ..train.fit.comparison import compared
from ..train.fit.results import Results, read_results
from .drawing import add_output, checked_output, legend, means
from .language import KEY

_WIDEST = 40  # characters of a setting
_ABSENT = "-"
_OF_THE_FOLDER = "run_dir", "resume"
Rows = dict[str, list[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "first", type=Path, metavar="RUN", help="the folder of the run that the others are held against"
    )
    parser.add_argument("others", type=Path, nargs="+", metavar="RUN", help="the other runs, which may still be going")
    add_output(parser, "compare.png")


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The settings of `meganeura train` take the place of those that it passed on to `fit`."""
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, "" if (prefix, name) == ("", KEY) else f"{prefix}{name}.")
        elif prefix + name not in _OF_THE_FOLDER:
            yield prefix + name, value


def _text(value: Any) -> str:
    if isinstance(value, str) and value.isprintable() and value:
        return value
    return _ABSENT if value is None else json.dumps(value)


def _shortened(texts: Sequence[str]) -> list[str]:
    """Long ones lose what they all begin with first, so that what differs stays in sight."""
    long = [x for x in texts if len(x) > _WIDEST]
    same = next((i for i, column in enumerate(zip(*long)) if len(set(column)) > 1), min(map(len, long), default=0))
    starts = [max(0, min(same - _WIDEST // 2, len(x) - _WIDEST)) for x in texts]
    return ["..." * (i > 0) + x[i : i + _WIDEST] + "..." * (i + _WIDEST < len(x)) for i, x in zip(starts, texts)]


def _settings(runs: Sequence[Results]) -> Rows:
    tables = [dict(_flat(run.settings)) for run in runs]
    rows = {name: [table.get(name) for table in tables] for table in tables for name in table}
    return {_text(name): _shortened([*map(_text, row)]) for name, row in rows.items() if row.count(row[0]) < len(row)}


def _last_tenth(run: Results, end: int) -> float:
    """The mean loss, without those that are not finite."""
    losses = [x for step, x in run.loss.items() if 0.9 * end < step <= end and math.isfinite(x)]
    return float(np.mean(losses)) if losses else math.nan


def _result(run: Results) -> dict[str, str]:
    end = max(run.loss)
    found = {"steps": f"{end:,}", "seconds": f"{run.seconds[end]:,.1f}", "end": _text(run.reason or "none yet")}
    found |= {"highest rate": f"{run.highest_rate:.4g}", "loss of the last tenth": f"{_last_tenth(run, end):.5g}"}
    if (best := run.best_step) is not None:
        found["best validation loss"] = f"{run.validation[best]['loss']:.5g} at {best:,}"
    last = run.validation[max(run.validation)] if run.validation else {}
    return found | {f"last validation {_text(name)}": f"{value:.5g}" for name, value in last.items()}


def _against(run: Results, first: Results) -> dict[str, str]:
    if shared := run.validation.keys() & first.validation.keys():
        step = max(shared)
        what, losses = "validation at", [x.validation[step]["loss"] for x in (run, first)]
    else:
        step = min(max(run.loss), max(first.loss))
        what, losses = "last tenth up to", [_last_tenth(x, step) for x in (run, first)]
    figures = compared(*losses)
    return {
        "compared by": f"{what} {step:,}",
        "loss_delta": f"{figures['loss_delta']:+.4g}",
        "ppl_ratio": f"{figures['ppl_ratio']:.4g}",
        "verdict": figures["verdict"],
    }


def _rows(columns: Sequence[Mapping[str, str]]) -> Rows:
    return {name: [column.get(name, _ABSENT) for column in columns] for column in columns for name in column}


def table(names: Sequence[str], runs: Sequence[Results]) -> str:
    parts = [
        {"": list(names), **(_settings(runs) or {"(the same settings)": []})},
        _rows([_result(run) for run in runs]),
        _rows([{}, *(_against(run, runs[0]) for run in runs[1:])]),
    ]
    lines = [[[name, *cells] for name, cells in part.items()] for part in parts]
    widths = [max(len(line[i]) for part in lines for line in part if line[i:]) for i in range(len(runs) + 1)]
    return "\n\n".join("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in part) for part in lines)


def draw(names: Sequence[str], runs: Sequence[Results]) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 4.5), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    lines = []
    for number, run in enumerate(runs):
        color, held_out = f"C{number}", run.validation_loss
        for axes, places in (by_step, {step: step for step in run.loss}), (by_time, run.seconds):
            [line] = axes.plot(*means([(places[step], x) for step, x in run.loss.items()]).T, color=color)
            points = [places.get(step, math.nan) for step in held_out], list(held_out.values())
            axes.plot(*points, "o--", color=color, markersize=4, linewidth=1)
        lines.append(line)
    if 0 < 20 * by_step.dataLim.y0 < by_step.dataLim.y1:
        by_step.set_yscale("log")
    figure.suptitle("training loss" + ", and validation loss as dots" * any(run.validation for run in runs))
    by_step.set(xlabel="step", ylabel="loss")
    by_time.set(xlabel="seconds, with compiling")
    legend(by_step, lines, [name[-_WIDEST:] for name in names])
    return figure


def run(arguments: argparse.Namespace) -> None:
    folders, output = [arguments.first, *arguments.others], checked_output(arguments.output or Path("compare.png"))
    names, runs = [_text(str(folder)) for folder in folders], [read_results(folder) for folder in folders]
    encoding = sys.stdout.encoding or "utf-8"  # that of a pipe on Windows lacks most characters
    print(table(names, runs).encode(encoding, "backslashreplace").decode(encoding), flush=True)
    extra("matplotlib", "plot")
    draw(names, runs).savefig(output, dpi=100)
    print(f"\n{output}")
