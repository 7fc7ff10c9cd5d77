"""Lets the tests run without the heavy packages that some of them compare with.

A test file imports PyTorch and the like as usual. If the package is not installed it gets a stand-in, which serves to
fill tables of cases and skips the first test that uses it. Only test files get one: meganeura finds the package absent.
"""

import builtins
import importlib.util
import re

import pytest

PACKAGES = {
    *("diffusers", "gguf", "PIL", "tensorboard", "tensorboardX", "ipykernel", "jupyter_client", "mkdocs"),
    *("torch", "transformers", "peft", "onnxruntime", "onnxscript", "sklearn", "pandas", "playwright", "IPython"),
    *("huggingface_hub", "ml_dtypes", "tokenizers", "mpi4py", "nnef", "onnx", "matplotlib", "triton", "ziglang"),
}
ABSENT = {name for name in PACKAGES if not importlib.util.find_spec(name)}


def needs(*packages):
    for name in packages:
        if name in ABSENT:
            pytest.skip(f"needs the package {name}", allow_module_level=True)


def skip_if_for_lack_of_a_package(error):
    """Meganeura's message and Python's count, also in the output of another process."""
    needs(*re.findall(r"(?:No module named '|this needs the package )(\w+)", f"{error} {error.__context__}"))


class StandIn:
    """For an absent package, and for whatever is taken or made from it while tests are collected."""

    collecting = False

    def __init__(self, package):
        self._package = package

    def _skip(self, *arguments, **settings):
        needs(self._package)

    def __call__(self, *arguments, **settings):
        return self if StandIn.collecting else self._skip()

    def __getattr__(self, name):
        if StandIn.collecting and name.startswith(("_", "pytest")):  # pytest looks for tests, marks and fixtures
            raise AttributeError(name)
        return self()

    def __bool__(self):
        return StandIn.collecting or self._skip()

    def __mro_entries__(self, bases):
        return (type("Base", (), {"__new__": lambda *_, **__: self()}),)

    __getitem__ = __call__
    __iter__ = __len__ = __enter__ = __exit__ = __eq__ = _skip
    __hash__ = object.__hash__


def import_or_stand_in(name, globals=None, locals=None, fromlist=(), level=0, real=builtins.__import__):
    if not level and (globals or {}).get("__name__", "").startswith("tests."):
        if (package := name.partition(".")[0]) in ABSENT:
            return StandIn(package)
        try:
            return real(name, globals, locals, fromlist)
        except ModuleNotFoundError as error:  # a part of meganeura that belongs to an extra
            skip_if_for_lack_of_a_package(error)
            raise
    return real(name, globals, locals, fromlist, level)
