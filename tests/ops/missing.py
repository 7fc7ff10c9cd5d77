"""Finds the tables that lack an op or an archetype, and says which files hold them."""

import re

from meganeura.codegen import archetypes, expressions, render
from meganeura.codegen.c import tiling as cpu_tiling
from meganeura.codegen.c.emit import prelude
from meganeura.codegen.wgsl import tiling as gpu_tiling
from meganeura.ir import shapes
from meganeura.ops.reference import REFERENCE
from meganeura.ops.scan import SCANS
from meganeura.passes import lowering
from meganeura.passes.derivatives import DERIVATIVES, SPELLED_OUT
from meganeura.resources import resource

UNCOMPUTED = {"input", "state", "flash", "sweep", "handover"}  # given, or made only by lowering
NO_GRADIENT = {"const", "iota", "band", "stop_gradient", "to_float32"}


def _gives_floats(op):
    return op not in shapes.ELEMENTWISE or (op not in shapes._RESULT and "float32" in shapes.operand_types(op))


def missing_for_ops():
    typed = {*shapes.ELEMENTWISE, *shapes.PRIMITIVES, *shapes.COMPOSITES}
    lowered, derived = {*lowering._LOWERINGS, *lowering._ATTENTION, *SCANS}, {*DERIVATIVES, *SPELLED_OUT}
    absent = {
        "type in meganeura/ir/shapes.py": {*REFERENCE, *derived, *lowered} - typed,
        "value in meganeura/ops/reference.py": typed - UNCOMPUTED - REFERENCE.keys(),
        "derivative in meganeura/passes/derivatives.py": set(filter(_gives_floats, typed - UNCOMPUTED - NO_GRADIENT))
        - derived,
        "lowering in meganeura/passes/lowering.py": shapes.COMPOSITES.keys() - lowered,
    }
    missing = [f"{op} has no {what}" for what, ops in absent.items() for op in sorted(ops)]
    for file, text in (("c/prelude.c", prelude(4)), ("wgsl/prelude.wgsl", render("wgsl/prelude.wgsl", {}))):
        defined = re.findall(r"^(?:fn|(?:IN|OUT)LINE \w+) (\w+)\(", text, re.MULTILINE)
        for op in sorted(shapes.ELEMENTWISE.keys() - {*expressions._OPERATORS, "neg"}):
            names = [f"{op}_{expressions.SUFFIX[dtype]}" for dtype in shapes.operand_types(op)]
            missing += [f"{op} has no {x} in kernels/math.jinja or kernels/{file}" for x in names if x not in defined]
    return missing


def missing_for_archetypes():
    def templates(language):
        return {path.stem for path in (resource("kernels") / language).iterdir()}

    tables = {
        "geometry in meganeura/codegen/archetypes.py": archetypes._DESCRIPTIONS,
        "tiling in meganeura/codegen/c/tiling.py": cpu_tiling.TILINGS,
        "tiling in meganeura/codegen/wgsl/tiling.py": gpu_tiling.TILINGS,
    }
    known = sorted({name for table in tables.values() for name in table})
    tables |= {f"template in kernels/{language}": templates(language) for language in ("c", "wgsl")}
    return [f"{name} has no {what}" for what, table in tables.items() for name in known if name not in table]
