"""Finding a C compiler, building libraries with it, and keeping them on disk."""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ... import eviction
from ...errors import CompileError
from ...resources import cache_dir

# No -ffast-math: NaN and infinity must behave. Integers wrap, as they do on GPUs. The compiler may neither fuse a
# product with a sum nor work out a library function itself: where it did would depend on the cut into tasks.
_FLAGS = [
    "-O2",
    "-std=gnu11",
    "-fPIC",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",
    *(f"-fno-builtin-{name}" for name in ("sinf", "cosf", "powf")),
    "-ftree-vectorize",
    "-w",
]


def _run(command: list[str], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise CompileError(f"cannot run the C compiler `{command[0]}`: {error.strerror}") from None
    if done.returncode:
        raise CompileError(f"the C compiler failed (`{shlex.join(command)}`):\n{done.stderr[-4000:]}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # its predefined macros, which name its version and the instruction set

    @property
    def vector_width(self) -> int:
        return 16 if "__AVX512F__" in self.macros else 8 if "__AVX2__" in self.macros else 4

    @property
    def vector_registers(self) -> int:
        return 32 if "__AVX512F__" in self.macros or "__aarch64__" in self.macros else 16

    def library(self, source: str) -> ctypes.CDLL:
        """Loads the source's library, building it unless the cache has it."""
        home = cache_dir() / "c" / _digest("\0".join([*self.command, self.macros, source]).encode())
        with contextlib.suppress(OSError):  # a cache that is read-only, full or not executable only costs time
            # A library is named by its content, because loading a damaged one would end the process.
            if path := next((path for path in home.glob("*.so") if path.stem == _digest(path.read_bytes())), None):
                eviction.used(home)
                return ctypes.CDLL(str(path))
            library = self._build(source, home)
            eviction.added(home)
            return library
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                return self._build(source, Path(folder))
        except OSError as error:
            raise CompileError(
                f"cannot keep a kernel in the cache or in a temporary folder ({error}); set MEGANEURA_CACHE or TMPDIR"
            ) from None

    def _build(self, source: str, home: Path) -> ctypes.CDLL:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as building, tempfile.TemporaryDirectory(dir=home) as folder:
            built = Path(building, "kernels.so")  # not in the cache, where a full disk would fail the compiler
            _run([*self.command, "-shared", "-pthread", "-x", "c", "-", "-o", str(built), "-lm"], source)
            path = Path(shutil.copy(built, folder)).replace(home / f"{_digest(built.read_bytes())}.so")
        return ctypes.CDLL(str(path))


@cache
def find_compiler() -> Compiler | None:
    """`$CC`, a compiler on the path, or the one in the ziglang package."""
    command = (
        shlex.split(os.environ.get("CC", "")) or [name for name in ("cc", "gcc", "clang") if shutil.which(name)][:1]
    )
    if not command and importlib.util.find_spec("ziglang"):
        command = [sys.executable, "-m", "ziglang", "cc"]
    if not command or not shutil.which(command[0]):
        return None
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not any(word.startswith(("-march=", "-mcpu=")) for word in command):
        command.append("-march=native" if x86 else "-mcpu=native")
    # These processors reorder instructions themselves, and for Sapphire Rapids GCC 13 can take half a minute over it.
    command += _FLAGS + ["-fno-schedule-insns2"] * x86
    return Compiler(tuple(command), _run([*command, "-dM", "-E", "-x", "c", "-"], ""))
