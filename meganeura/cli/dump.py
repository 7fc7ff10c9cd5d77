"""Show what the compiler makes of a model."""

from __future__ import annotations

import argparse
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, UsageError, nearest
from ..inspect.dump import FORMATS, STAGES
from ..inspect.inspectable import Inspectable
from ..ops import Tensor, losses
from ..pipeline.settings import PRECISIONS
from ..program import compile
from ..tracing.graph import Graph
from ..train import Trainer
from .settings import DEVICES, SETTINGS

_LOSSES = ("cross_entropy", "binary_cross_entropy", "mse_loss", "l1_loss")


def _blank(text: str) -> np.ndarray:
    if not (match := re.fullmatch(r"([0-9]+(?:[x,][0-9]+)*)?(?::(float32|int32|bool))?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 32x784, or 32:int32")
    return np.broadcast_to(np.zeros((), match[2] or "float32"), list(map(int, re.findall("[0-9]+", match[1] or ""))))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="FILE.py:NAME", help="a graph, module, function or Trainer, or what makes one")
    shapes = "a shape such as 32x784 or 32:int32, once for each array; a graph knows its own"
    parser.add_argument("--input", type=_blank, action="append", default=[], metavar="SHAPE", help=shapes)
    parser.add_argument("--loss", choices=_LOSSES, help="show a training step, whose target is the last input")
    parser.add_argument("--train", action="store_true", help="show a training step of a model that returns its loss")
    parser.add_argument("--stage", choices=STAGES, default="fused", help="how far the compiler has got")
    parser.add_argument("--format", choices=FORMATS, help="by default from the output's suffix, or else text")
    parser.add_argument("--no-optimize", action="store_true", help="skip every rewrite and fusion")
    parser.add_argument("--device", default="auto", help=DEVICES)
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help=SETTINGS["precision"].help)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a file to write, instead of printing")


@contextmanager
def _users_code(path: str) -> Iterator[None]:
    """Its errors become one line, and what it prints stays out of the dump."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
        if isinstance(error, Error) or not (lines or isinstance(error, SyntaxError)):
            raise
        raise UsageError(f"{path}{''.join(f':{n}' for n in lines[-1:])}: {type(error).__name__}: {error}") from None


def _find(path: str, name: str) -> Any:
    sys.path.insert(0, str(Path(path).parent))  # as for a script
    names = runpy.run_path(path, run_name=Path(path).stem)
    if name not in names:
        raise UsageError(f"{path} defines no {name!r}{nearest(name, names)}")
    found = names[name]
    if inspect.isclass(found) or inspect.isfunction(found):
        needed = [
            x
            for x in inspect.signature(found).parameters.values()
            if x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)
        ]
        if not needed and not isinstance(made := found(), Tensor | dict):
            return made
    return found


def _compiled(model: Any, arguments: argparse.Namespace) -> Inspectable:
    arrays, options = (
        arguments.input,
        {"device": arguments.device, "precision": arguments.precision, "optimize": not arguments.no_optimize},
    )
    if isinstance(graph := getattr(model, "model", None) if isinstance(model, Trainer) else model, Graph):
        arrays = [np.zeros(node.shape, node.dtype) for node in graph._inputs.values()] + arrays
    elif not arrays and callable(graph) and inspect.signature(getattr(graph, "forward", graph)).parameters:
        raise UsageError("give the shape of each array, as in --input 32x784 --input 32:int32")
    if arguments.loss or arguments.train or (isinstance(model, Graph) and "loss" in model._outputs):
        model = (
            model
            if isinstance(model, Trainer)
            else Trainer(model, arguments.loss and getattr(losses, arguments.loss), **options)
        )
    if isinstance(model, Trainer):
        model.step(*arrays)
        return model
    (program := compile(model, **options))(*arrays)
    return program


def run(arguments: argparse.Namespace) -> None:
    path, _, name = arguments.model.rpartition(":")
    if not name.isidentifier() or not path:
        raise UsageError(f"name the model as FILE.py:NAME, not {arguments.model!r}")
    if not Path(path).is_file():
        raise UsageError(f"there is no file {path}")
    with _users_code(path):
        program = _compiled(_find(path, name), arguments)
    suffix = arguments.output.suffix[1:] if arguments.output else ""
    text = program.dump(arguments.format or (suffix if suffix in FORMATS else "text"), arguments.stage)
    if arguments.output:
        arguments.output.write_text(text, encoding="utf-8")
    else:
        print(text)
