"""ONNX's ops in terms of ours. Importing a module enters its functions in the table."""

from . import attention, elementwise, indexing, layers, layout, reductions, resize, windows  # noqa: F401
from .table import OPERATORS, OPSETS, Operator, find

__all__ = ["OPERATORS", "OPSETS", "Operator", "find"]
