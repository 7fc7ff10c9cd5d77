"""The source keeps its shape: no circles of imports, and ops and types known by their records."""

import ast
import graphlib
from pathlib import Path

from meganeura.ir.op import OPS
from meganeura.ir.types import DTYPES
from tests.support import ROOT

FILES = sorted((ROOT / "meganeura").rglob("*.py"))
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in FILES}
# These speak of other programs' ops and types.
READERS = "interop", "formats", "cli", "shards.py", "loading.py", "saving.py", "worker.py"


def imported(path):
    for node in (x for x in ast.walk(TREES[path]) if isinstance(x, ast.ImportFrom) and x.level):
        base = Path(path.parents[node.level - 1], *(node.module or "").split("."))
        for name in node.names:
            candidates = base / f"{name.name}.py", base / name.name / "__init__.py", base.with_suffix(".py")
            yield next((x for x in candidates if x in TREES), base / "__init__.py")


def test_no_files_import_each_other():
    assert len(list(graphlib.TopologicalSorter({path: set(imported(path)) for path in FILES}).static_order())) == len(
        FILES
    )


def test_only_the_records_and_the_file_readers_spell_an_op_or_a_type():
    def strings(node):
        return {x.value for x in ast.walk(node) if isinstance(x, ast.Constant)}

    found = []
    for path in (x for x in FILES if x.name != "types.py" and not set(READERS) & set(x.relative_to(ROOT).parts)):
        for node in ast.walk(TREES[path]):
            compares_op = isinstance(node, ast.Compare) and ast.unparse(node.left).rpartition(".")[2] == "op"
            if (compares_op and strings(node) & OPS.keys()) or (
                isinstance(node, ast.Constant) and node.value in DTYPES
            ):
                found.append(f"{path.name}:{node.lineno}")
    assert not found
