"""The report of `devices --check`. A driver may crash or hang, so only other processes touch the devices."""

from __future__ import annotations

import getpass
import json
import os
import platform
import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, NamedTuple

from ...errors import DeviceError
from ...resources import installed_version, requirements
from ...version import __version__
from .checks import CHECKS

ANSWER = "\x1e"  # the record separator, which no driver prints
LIST, OPEN = "list", "open"  # the steps that are no checks
_WORKER = "-m", f"{__package__}.worker"
_PATIENCE = 120  # seconds for one step. A C compiler may have to build its own libraries first
_MESSAGES = 25  # the last lines of what else a process has printed


class Answer(NamedTuple):
    passed: bool
    rows: list[Any]  # each starts with a name and a text


def anonymous(text: str) -> str:
    """Without the user's name and home, however its separators are written, or Windows has shortened it."""
    if parts := re.findall(r"\w+", os.path.expanduser("~")):
        home = r"[\\/]*\b" + r"\W+".join(parts) + r"\b"
        text = re.sub(home, "~", text, flags=re.IGNORECASE)
    with suppress(KeyError, ImportError, OSError):  # a container's user may have no name
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "USER", text)
    return re.sub(r"\w+~[0-9]", "~", text)


def _print(name: str, text: str, indent: int = 2) -> None:
    """In ASCII, which any console or file takes."""
    line = f"{' ' * indent}{name:<{14 - indent}} {anonymous(text)}".rstrip()
    print(line.encode("ascii", "backslashreplace").decode(), flush=True)


class _Worker:
    """A process that takes steps on a device."""

    hangs = False

    def __init__(self, device: str, steps: Sequence[str], messages: deque[str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-u", "-P", *_WORKER, device, *steps],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self._answers = SimpleQueue[str | int]()  # and last the exit status
        threading.Thread(target=self._read, args=(self._process.stdout, messages), daemon=True).start()

    def _read(self, output: IO[str], messages: deque[str]) -> None:
        with output:
            for line in output:
                message, _, answer = line.partition(ANSWER)
                if message.strip():
                    messages.append(message.rstrip())
                if answer:
                    self._answers.put(answer)
        self._answers.put(self._process.wait())

    def answer(self, step: str) -> Answer:
        try:
            answer = self._answers.get(timeout=_PATIENCE)
        except Empty:
            self.hangs = True
            return Answer(False, [(step, f"FAILED: no answer within {_PATIENCE} s")])
        if isinstance(answer, int):
            return Answer(False, [(step, f"FAILED: the process ended with status {answer}")])
        return Answer(*json.loads(answer))

    def close(self) -> None:
        self._process.kill()


def _answers(device: str, steps: Sequence[str]) -> Iterator[Answer]:
    """A failure may have lost the device, so a new process goes on. One that hangs, or does not open, is given up."""
    left, messages = deque(steps), deque[str](maxlen=_MESSAGES)
    while left:
        with closing(_Worker(device, list(left), messages)) as worker:
            while left:
                yield (answer := worker.answer(step := left.popleft()))
                if not answer.passed:
                    break
        if left and (worker.hangs or step == OPEN):
            yield Answer(False, [("not run", ", ".join(left))])
            break
    for message in list(messages):
        _print("|", message)


def _versions() -> Iterator[str]:
    for name in dict.fromkeys(x.name for extra in (None, "cuda", "zig") for x in requirements(extra)):
        with suppress(ImportError):
            yield f"{name} {installed_version(name)}"


def show(devices: Sequence[str]) -> None:
    """Checks those devices, or else all that are found."""
    _print("meganeura", __version__, 0)
    _print("system", f"{platform.platform()}, {platform.python_implementation()} {platform.python_version()}", 0)
    _print("packages", ", ".join(_versions()), 0)
    failed = []
    if not devices:
        devices = []
        for kind in "cuda", "gpu":
            for passed, rows in _answers(kind, [LIST]):
                for name, text, *usable in rows:
                    _print(name if passed else kind, text, 0)
                    devices += [name] * any(usable)
                failed += [f"the listing of {kind}"] * (not passed)
        devices.append("cpu")
    for device in devices:
        print(f"\n{device}", flush=True)
        for passed, rows in _answers(device, [OPEN, *CHECKS]):
            for row in rows:
                _print(*row)
            failed += [device] * (not passed)
    if failed:
        print(f"\nFAILED: {', '.join(dict.fromkeys(failed))}", flush=True)
        raise DeviceError("some checks failed; please attach this output to a bug report")
    print("\nAll checks passed.")
