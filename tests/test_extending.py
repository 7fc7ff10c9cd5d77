"""No table lacks an op, and the examples of docs/extending.md work in a copy of the source."""

import re
import shutil
from unittest import mock

from meganeura.ir.op import OPS
from meganeura.ops.core import elementwise
from tests.ops.missing import PRELUDES, missing_for_archetypes, missing_for_ops
from tests.support import ROOT, run_python

PAGE = ROOT / "docs" / "extending.md"


def test_every_op_is_in_every_table():
    assert not (missing := missing_for_ops()), "\n".join(missing)


def test_every_archetype_is_in_every_table():
    assert not (missing := missing_for_archetypes()), "\n".join(missing)


def test_a_half_added_op_is_told_what_it_lacks():
    with mock.patch.dict(OPS):
        elementwise("new", None)
        assert missing_for_ops() == [
            "new has no reference",
            "new has no derivative",
            *(f"new has no new_f32 in kernels/{x}" for x in PRELUDES),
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
