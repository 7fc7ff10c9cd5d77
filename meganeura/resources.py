"""What is found outside the code: rule files, kernel templates, the cache and the extras."""

import importlib
import os
from pathlib import Path
from typing import Any

import platformdirs

from .errors import UsageError


def resource(folder: str) -> Path:
    """`rewrites` or `kernels`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def extra(module: str, name: str) -> Any:
    """A module that only the extra of that name installs."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UsageError(f'this needs the package {module}: pip install "meganeura[{name}]"') from None


def cache_dir() -> Path:
    return Path(os.environ.get("MEGANEURA_CACHE") or platformdirs.user_cache_dir("meganeura"))
