"""Where the rule files, the kernel templates and the cache are."""

import os
from pathlib import Path

import platformdirs


def resource(folder: str) -> Path:
    """`rewrites` or `kernels`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / folder if (package / folder).is_dir() else package.parent / folder


def cache_dir() -> Path:
    return Path(os.environ.get("MEGANEURA_CACHE") or platformdirs.user_cache_dir("meganeura"))
