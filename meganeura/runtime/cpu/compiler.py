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
from ...resources import cache_dir, resource
from ...staging import move, staging

# No -ffast-math: NaN and infinity must behave. Integers wrap, as they do on GPUs. The compiler may neither fuse a
# product with a sum nor work out a library function itself: where it did would depend on the cut into tasks.
_FLAGS = [
    "-O2",
    "-std=gnu11",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",
    *(f"-fno-builtin-{name}" for name in ("sinf", "cosf", "powf")),
    "-ftree-vectorize",
    "-w",
]
_WINDOWS = sys.platform == "win32"
_SUFFIX = ".dll" if _WINDOWS else ".so"
# Parts of Windows itself. The last has memcpy.
_WINDOWS_LIBRARIES = "-lkernel32", *(f"-lapi-ms-win-crt-{x}-l1-1-0" for x in ("math", "string", "private"))
_faults: list[str] = []  # of the compilers that were passed over


def _run(command: list[str], folder: str | None = None) -> str:
    """zig keeps every object file for ever, unless it is given a folder for them."""
    environment = os.environ | ({"ZIG_LOCAL_CACHE_DIR": folder} if folder else {})
    try:
        done = subprocess.run(
            command, input="", capture_output=True, encoding="utf-8", errors="replace", env=environment
        )
    except OSError as error:
        raise CompileError(f"cannot run the C compiler `{command[0]}`: {error.strerror}") from None
    if done.returncode:
        raise CompileError(f"the C compiler failed (`{shlex.join(command)}`):\n{done.stderr[:4000]}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _is_sound(path: Path) -> bool:
    """A library is named by its content, because loading a damaged one would end the process."""
    return path.is_file() and path.stem == _digest(path.read_bytes())


def _text(name: str) -> str:
    return (resource("kernels") / "c" / name).read_text(encoding="utf-8")


def runtime_source() -> str:
    return _text("threads.c") + _text("runtime.c")


def unload(library: ctypes.CDLL) -> None:
    close = ctypes.CDLL("kernel32").FreeLibrary if _WINDOWS else ctypes.CDLL(None).dlclose
    close(ctypes.c_void_p(library._handle))


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    macros: str  # its predefined macros, which name its version, the system and the instruction set
    libraries: tuple[str, ...] = ()
    startup: str = ""  # C that takes the place of the C library's start-up code

    @staticmethod
    def of(words: list[str]) -> Compiler:
        """The macros tell which system it builds for, and so which flags it needs."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            (empty := Path(folder, "empty.c")).touch()  # not every compiler reads a pipe on every system
            macros = _run([*words, *_FLAGS, "-dM", "-E", str(empty)], folder)
        command = [*words, *_FLAGS]
        if "__x86_64__" in macros:
            # These processors reorder instructions themselves, and for Sapphire Rapids GCC 13 can take half a minute.
            command.append("-fno-schedule-insns2")
        if "#define _WIN32 " not in macros:
            return Compiler((*command, "-fPIC", "-pthread", "-DEXPORT="), macros, ("-lm",))
        command.append("-DEXPORT=__attribute__((dllexport))")
        if "__clang__" not in macros:  # there GCC takes the stack to be aligned for AVX, and does not align it
            return Compiler((*command, "-Wa,-muse-unaligned-vector-move"), macros)
        if "__MINGW32__" in macros and "__x86_64__" in macros:
            return Compiler(tuple(command), macros, ("-nostdlib", *_WINDOWS_LIBRARIES), _text("startup.c"))
        return Compiler(tuple(command), macros)

    @property
    def vector_width(self) -> int:
        return 16 if "__AVX512F__" in self.macros else 8 if "__AVX2__" in self.macros else 4

    @property
    def vector_registers(self) -> int:
        return 32 if "__AVX512F__" in self.macros or "__aarch64__" in self.macros else 16

    def link(self, source: str) -> bytes:
        """The source as a shared library. It is built outside the cache, where a full disk would fail the compiler."""
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path, built = Path(folder, "kernels.c"), Path(folder, f"kernels{_SUFFIX}")
            path.write_bytes((self.startup + source).encode())
            if self.startup:  # in a step of its own, because -nostdlib also hides the system's headers from zig
                _run([*self.command, "-c", str(path), "-o", str(path := path.with_suffix(".o"))], folder)
            _run([*self.command, "-shared", str(path), "-o", str(built), *self.libraries], folder)
            return built.read_bytes()

    def library(self, source: str) -> ctypes.CDLL:
        """Loads the source's library, building it unless the cache has it."""
        home = cache_dir().absolute() / "c" / _digest((repr(self) + source).encode())
        with contextlib.suppress(OSError):  # a cache that is read-only, full or not executable only costs time
            if path := next(filter(_is_sound, home.glob(f"*{_SUFFIX}")), None):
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
        with staging(home, "draft-") as folder:
            (draft := folder / "library").write_bytes(content := self.link(source))
            # Another process may have built and loaded the same, and then Windows does not let it be replaced.
            if not _is_sound(path := home / f"{_digest(content)}{_SUFFIX}"):
                move(draft, path)
        return ctypes.CDLL(str(path))


def _words_of(command: str) -> list[str]:
    """As the system's shell splits it. A program's path needs no quotes if it stands alone."""
    if shutil.which(command):
        return [command]
    words = shlex.shlex(command, posix=True)
    words.whitespace_split, words.commenters = True, ""
    if _WINDOWS:
        words.escape, words.quotes = "", '"'
    try:
        return list(words)
    except ValueError as error:
        raise CompileError(f"cannot read $CC, `{command}`: {error}") from None


def _installed() -> list[list[str]]:
    """On Windows zig is first: a gcc on the path has often come with another program, and builds for that."""
    on_path = [[name] for name in ("cc", "gcc", "clang") if shutil.which(name)]
    zig = [[sys.executable, "-P", "-m", "ziglang", "cc"]] if importlib.util.find_spec("ziglang") else []
    return zig + on_path if _WINDOWS else on_path + zig


def _working(words: list[str]) -> Compiler:
    """It has built a library that loads. One that cannot tell this processor's instructions uses its default ones."""
    compiler = None
    try:
        if not any(word.startswith(("-march=", "-mcpu=")) for word in words):
            x86 = platform.machine().lower() in ("x86_64", "amd64")
            with contextlib.suppress(CompileError):
                compiler = Compiler.of([*words, "-march=native" if x86 else "-mcpu=native"])
        compiler = compiler or Compiler.of(words)
    except OSError as error:
        raise CompileError(f"the C compiler needs a temporary folder ({error}); set TMPDIR") from None
    compiler.library(runtime_source())
    return compiler


def _cause(error: CompileError) -> str:
    """The first line that introduces no other. The last would only say that the compiler has stopped."""
    lines = str(error).strip().splitlines()
    return next((line for line in lines if line and not line.endswith((":", ","))), lines[0])


@cache
def find_compiler() -> Compiler | None:
    """`$CC`, or else the first that works of those on the path and the one in the ziglang package."""
    _faults.clear()
    if named := _words_of(os.environ.get("CC", "")):
        if shutil.which(named[0]):
            return _working(named)
        _faults.append(f"$CC names `{named[0]}`, which is no program")
        return None
    for words in _installed():
        try:
            return _working(words)
        except CompileError as error:
            _faults.append(f"`{shlex.join(words)}`: {_cause(error)}")
    return None


def why_no_compiler() -> str:
    """After `find_compiler` has found none."""
    return "; ".join(_faults) or "none of cc, gcc, clang and ziglang is installed"
