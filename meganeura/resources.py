"""What is found outside the code: rule files, kernel templates, the cache and the extras."""

import importlib
import os
from functools import cache
from pathlib import Path
from typing import Any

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


@cache
def egglog_version() -> str:
    """Found without importing egglog, which takes half a second."""
    from importlib.metadata import version  # with the email package, a tenth of this package's import

    return version("egglog")


def cache_dir() -> Path:
    import platformdirs

    return Path(os.environ.get("MEGANEURA_CACHE") or platformdirs.user_cache_dir("meganeura"))
