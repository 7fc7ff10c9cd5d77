"""No table lacks an op, and the examples of docs/extending.md work in a copy of the source."""

import re
import shutil

from meganeura.ir import shapes
from tests.ops.missing import missing_for_archetypes, missing_for_ops
from tests.support import ROOT, run_python

PAGE = ROOT / "docs" / "extending.md"


def test_every_op_is_in_every_table():
    assert not (missing := missing_for_ops()), "\n".join(missing)


def test_every_archetype_is_in_every_table():
    assert not (missing := missing_for_archetypes()), "\n".join(missing)


def test_a_half_added_op_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setitem(shapes.ELEMENTWISE, "primitive", 1)
    monkeypatch.setitem(shapes.COMPOSITES, "composite", None)
    assert [(line.split()[0], line.rpartition("/")[2]) for line in missing_for_ops()] == [
        *((op, file) for file in ("reference.py", "derivatives.py") for op in ("composite", "primitive")),
        ("composite", "lowering.py"),
        ("primitive", "prelude.c"),
        ("primitive", "prelude.wgsl"),
    ]


def apply_edit(path, lines):
    """Lines that begin with + are added and those with - removed, beside the others. With only + lines, at the end."""
    old, new = ("".join(line[1:] + "\n" for line in lines if not line.startswith(sign)) for sign in "+-")
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    assert not old or text.count(old) == 1, f"{path.name} no longer has, just once:\n{old}"
    path.write_text(text.replace(old, new) if old else text + new, encoding="utf-8")


def test_the_examples_work(tmp_path):
    for folder in ("meganeura", "kernels", "rewrites"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for block in re.findall(r"```diff\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        for edit in re.split(r"^@@ ", block, flags=re.MULTILINE)[1:]:
            name, *lines = edit.splitlines()
            apply_edit(tmp_path / name, lines)
    sessions = "\n".join(re.findall(r"```pycon\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL))
    (tmp_path / "sessions.txt").write_text(sessions, encoding="utf-8")
    script = """
import doctest
from tests.ops.missing import missing_for_ops
failed, attempted = doctest.testfile("sessions.txt", module_relative=False, encoding="utf-8")
assert attempted and not failed and not missing_for_ops(), missing_for_ops()
"""
    run_python("-c", script, cwd=tmp_path)  # the copy, in the current folder, comes first on the path
