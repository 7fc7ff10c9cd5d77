"""The command line. Each command is a module with `add_arguments` and `run`."""

from __future__ import annotations

import argparse
import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from ..errors import Error, nearest
from . import compare, demo, devices, dump, generate, report, train

_COMMANDS = {
    "demo": demo,
    "train": train,
    "generate": generate,
    "dump": dump,
    "report": report,
    "compare": compare,
    "devices": devices,
}


def _one_line(text: object) -> str:
    return " ".join(str(text).split())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)}\n")


def _parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="meganeura", description="A training compiler.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="|".join(_COMMANDS))
    for name, module in _COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    arguments, unknown = parser.parse_known_args(words)
    for word in unknown:
        own = commands.choices[arguments.command]
        own.error(f"unknown argument {word}{nearest(word.partition('=')[0], own._option_string_actions)}")
    return arguments


def _set_encodings() -> None:
    """On Windows a pipe or a file would get an old code page, which lacks most characters."""
    for stream in sys.stdin, sys.stdout, sys.stderr:
        if os.name == "nt" and isinstance(stream, io.TextIOWrapper) and not os.environ.get("PYTHONIOENCODING"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def main(words: Sequence[str] | None = None) -> None:
    _set_encodings()
    arguments = _parse(words)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {_one_line(message)}", file=sys.stderr)
            _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Error, OSError, MemoryError) as error:
        text = _one_line(error) or "out of memory"
        if arguments.command != "dump":  # the others run no code of the user's, so the line would be the launcher's
            text = re.sub(r" \(at [^()]*:[0-9]+\)", "", text)
        print(f"meganeura {arguments.command}: {text}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
