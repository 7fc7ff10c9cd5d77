"""A function's result is a new value, even where it equals an operand: a gradient may be asked of one of them alone."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from .core import alias
from .tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def _is_among(x: Tensor, given: Any) -> bool:
    several = isinstance(given, Iterable) and not isinstance(given, Tensor | np.ndarray | np.generic)
    return any(isinstance(item, Tensor) and item._node is x._node for item in (given if several else [given]))


def _own(result: Any, operands: list[Any]) -> Any:
    if isinstance(result, list):
        return [_own(x, operands) for x in result]
    if result.dtype.is_float and any(_is_among(result, given) for given in operands):
        return Tensor(alias(result._node))
    return result


def may_be_identity(function: F) -> F:
    """Marks a function that may have nothing to do. Models then get a new node; the compiler's own calls need none."""

    def distinct(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("meganeura.") and not caller.startswith("meganeura.nn."):
            return function(*args, **kwargs)
        operands = [list(x) if isinstance(x, Iterator) else x for x in (*args, *kwargs.values())]
        return _own(function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :]))), operands)

    distinct.__code__ = distinct.__code__.replace(co_name=function.__qualname__)  # for tracebacks and profilers
    return cast(F, wraps(function)(distinct))
