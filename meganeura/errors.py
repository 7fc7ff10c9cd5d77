"""The errors that a user can cause."""


class Error(Exception):
    """The base of every error that meganeura raises on purpose."""


class UsageError(Error, ValueError):
    """An argument, an array or a file that cannot be used."""


class ShapeError(Error, ValueError):
    """Operands whose shapes do not fit an op."""


class DTypeError(Error, TypeError):
    """A value of the wrong type."""


class RangeError(Error, IndexError):
    """An index or a label outside its range."""


class CompileError(Error, RuntimeError):
    """egglog, the C compiler or the shader compiler failed."""


class DeviceError(Error, RuntimeError):
    """A device is missing, or too small for the program."""
