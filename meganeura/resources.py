"""What is found outside the code: rule files, kernel templates, the cache and the extras."""

from __future__ import annotations

import importlib
import os
import threading
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import UsageError
from .process import undivided

if TYPE_CHECKING:
    from packaging.requirements import Requirement


def resource(name: str) -> Path:
    """`rewrites`, `kernels` or `pyproject.toml`: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if (package / name).exists() else package.parent / name


def imported(module: str) -> Any:
    """For late imports. Ctrl-C waits for the end, because a package that was left half imported stays broken.

    Other threads get no signals. They must not wait for the lock, whose holder may be waiting for them.
    """
    with undivided if threading.current_thread() is threading.main_thread() else nullcontext():
        return importlib.import_module(module)


def extra(module: str, name: str) -> Any:
    """A module that only the extra of that name installs."""
    try:
        return imported(module)
    except ImportError:
        raise UsageError(f"this needs the package {module}: {install_command(name)}") from None


@cache
def _project() -> dict[str, Any]:
    """An installed package's metadata would not do: a checkout has none, and an editable install's grows stale."""
    return imported("tomllib").loads(resource("pyproject.toml").read_text(encoding="utf-8"))


def extras() -> dict[str, str]:
    """Those for users, and what each is for."""
    return _project()["tool"]["meganeura"]["extras"]


def requirements(extra: str | None = None) -> list[Requirement]:
    """What an extra, or else the package itself, needs on this system."""
    project = _project()["project"]
    lines = project["optional-dependencies"][extra] if extra else project["dependencies"]
    parsed = map(imported("packaging.requirements").Requirement, lines)
    return [x for x in parsed if not x.marker or x.marker.evaluate()]


def is_met(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(installed_version(requirement.name), prereleases=True)
    except ImportError:
        return False


def refuse_other_versions(package: str, extra: str) -> None:
    """For a package whose releases outside our bounds would do harm before they failed."""
    if not all(is_met(x) for x in requirements(extra) if x.name == package):
        raise UsageError(f"this needs another version of {package}: {install_command(extra)}")


def install_command(extra: str) -> str:
    """It names the extra's packages. Our own name is on no index, where it could fetch a stranger's package."""
    return "pip install " + " ".join(f'"{x.name}{x.specifier}"' for x in requirements(extra))


@cache
def installed_version(package: str) -> str:
    return imported("importlib.metadata").version(package)  # with the email package, a tenth of this package's import


def egglog_version() -> str:
    """Found without importing egglog, which takes half a second."""
    return installed_version("egglog")


def cache_dir() -> Path:
    return Path(os.environ.get("MEGANEURA_CACHE") or imported("platformdirs").user_cache_dir("meganeura"))
