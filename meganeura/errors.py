"""The errors that a user can cause."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that meganeura raises on purpose, so `except mn.Error` catches them all.

    Each is also the built-in exception that fits it, such as `ValueError` for a wrong shape.
    """


class UsageError(Error, ValueError):
    """An argument, an array or a file that cannot be used."""


class ShapeError(Error, ValueError):
    """Operands whose shapes do not fit an op."""


class DTypeError(Error, TypeError):
    """A value of the wrong type."""


class NoValueError(DTypeError):
    """A tensor where a number or an array is needed."""


class RangeError(Error, IndexError):
    """An index or a label outside its range."""


class TrainingError(Error, RuntimeError):
    """A run cannot go on: its numbers are not finite, or another of its processes has failed."""


class CompileError(Error, RuntimeError):
    """egglog, the C compiler or the shader compiler failed."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or too small for the program."""


def nearest(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not known. A guess is a slip away from it, or else contains it."""
    known = list(known)
    longer = [x for x in known if len(word) > 2 and word in x]
    matches = difflib.get_close_matches(word, known, 1, 0.7) or difflib.get_close_matches(word, longer, 1, 0)
    return "".join(f"; did you mean {match!r}?" for match in matches)


def amount(nbytes: float) -> str:
    """Of memory, for a message."""
    return f"{nbytes / 2**30:,.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.2f} MiB"
