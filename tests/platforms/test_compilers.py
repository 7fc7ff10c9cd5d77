"""Which C compiler is taken."""

import os
import shlex
import shutil

import pytest

import meganeura as mn
from meganeura.runtime.cpu import Cpu, compiler, why_no_compiler

find = compiler.find_compiler.__wrapped__
STUB = "echo 'xcrun: error: invalid active developer path' >&2; exit 1"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes scripts the only compilers. In them, `real` is one that works."""
    real = shlex.quote(shutil.which("cc"))
    script = f'#!/bin/sh\nreal() {{ PATH={shlex.quote(os.environ["PATH"])} {real} "$@"; }}\n'

    def install(**scripts):
        for name, text in scripts.items():
            (folder / name).write_text(script + text)
            (folder / name).chmod(0o755)
        return folder

    (folder := tmp_path / "my tools").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(compiler.importlib.util, "find_spec", lambda name: None)
    return install


@pytest.mark.posix
def test_compilers_that_fail_give_way_to_one_that_works(install):
    install(cc=STUB, gcc='case "$*" in *-shared*) echo cannot find crti.o >&2; exit 1;; esac; real "$@"')
    assert find() is None
    assert why_no_compiler() == "`cc`: xcrun: error: invalid active developer path; `gcc`: cannot find crti.o"
    install(clang='case "$*" in *=native*) exit 1;; esac; real "$@"')
    assert (found := find()).command[0] == "clang"
    assert mn.compile(lambda x: x * 3, Cpu(found), optimize=False)(2.0) == 6


@pytest.mark.posix
def test_a_compiler_without_its_headers_says_which_one_it_lacks(install):
    install(cc='real -nostdinc "$@"')
    assert find() is None and "pthread.h" in why_no_compiler()


@pytest.mark.posix
def test_a_named_compiler_that_fails_is_an_error(install, monkeypatch):
    folder = install(cc='real "$@"', mine=STUB)
    for name, message in (str(folder / "mine"), "invalid active developer path"), ('"cc', r"cannot read \$CC"):
        monkeypatch.setenv("CC", name)
        with pytest.raises(mn.Error, match=message):
            find()


def test_a_command_on_windows_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(compiler, "_WINDOWS", True)
    words = compiler._words_of(r'"C:\Program Files\LLVM\clang.exe" -IC:\O' + r"'Neil\c#")
    assert words == [r"C:\Program Files\LLVM\clang.exe", r"-IC:\O'Neil\c#"]
