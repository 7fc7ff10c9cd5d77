"""What the process offers: rule files, kernel templates, the cache, extras, cores, a pause in garbage collection."""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from .errors import UsageError


def resource(folder: str) -> Path:
    """`rewrites` or `kernels`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


@contextmanager
def collector_paused() -> Iterator[None]:
    """Compiling makes millions of objects and no cycles. Scanning them would take a third of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def extra(module: str, name: str) -> Any:
    """A module that only the extra of that name installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f'this needs the package {module}: pip install "meganeura[{name}]"') from None


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def cache_dir() -> Path:
    return Path(os.environ.get("MEGANEURA_CACHE") or platformdirs.user_cache_dir("meganeura"))
