"""Without a heavy package, only the tests that use it are skipped; and CI fails on a skip."""

import re
import shutil

import pytest

import meganeura as mn
from meganeura import resources
from tests import optional
from tests.support import ROOT, finish, start_python

TESTS = """
import importlib
import pytest
import absent
from absent.nn import Module

TABLE = {"ours": abs, "theirs": absent.make(1).abs}

class Theirs(Module):
    pass

@pytest.mark.parametrize("name", TABLE)
def test_table(name):
    assert TABLE[name](-1) == 1

def test_subclass():
    assert Theirs()

def test_the_package_stays_absent_for_others():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("absent")

def test_needed_by_others():
    assert importlib.import_module("absent")

def test_another_error():
    assert importlib.import_module("misspelt")
"""


@pytest.mark.parametrize(("options", "lacking"), [([], "SKIPPED"), (["--no-skips"], "FAILED")])
def test_only_what_uses_an_absent_package_is_skipped(options, lacking, tmp_path):
    (folder := tmp_path / "tests").mkdir()
    (folder / "test_it.py").write_text(TESTS)
    (folder / "optional.py").write_text((ROOT / "tests/optional.py").read_text() + "ABSENT.add('absent')\n")
    for name in "conftest.py", "support.py", "cuda/interpreter.py", "apple/sitecustomize.py":
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / "tests" / name, folder / name)
    command = "-m", "pytest", "-v", "-rs", "--import-mode=importlib", "--rootdir=.", "tests", *options
    _, output = finish(start_python(*command, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD=1))
    assert dict(re.findall(r"::test_(\S+) ([A-Z]+)", output)) == {
        **dict.fromkeys(["table[ours]", "the_package_stays_absent_for_others"], "PASSED"),
        **dict.fromkeys(["table[theirs]", "subclass", "needed_by_others"], lacking),
        "another_error": "FAILED",
    }, output
    assert "needs the package absent" in output


def test_every_package_that_a_test_asks_for_can_be_found_absent():
    texts = (path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("*.py"))
    assert {name for text in texts for name in re.findall(r'needs\("(\w+)"', text)} <= optional.PACKAGES


@pytest.mark.parametrize("version", ["0.21.1", "1.0.0"])
def test_a_tokenizers_outside_the_bounds_is_refused(version, monkeypatch, tmp_path):
    """With an old one, loading would take all memory."""
    monkeypatch.setattr(resources, "installed_version", lambda name: version)
    with pytest.raises(mn.Error, match=r'another version of tokenizers: pip install .*"tokenizers[<>]'):
        mn.models.load_tokenizer(tmp_path)
