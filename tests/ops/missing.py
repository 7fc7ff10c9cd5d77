"""Finds the tables that lack an op or an archetype, and says which files hold them."""

import re

from meganeura.codegen import archetypes, render
from meganeura.codegen.c import tiling as cpu_tiling
from meganeura.codegen.c.emit import prelude
from meganeura.codegen.triton import tiling as cuda_tiling
from meganeura.codegen.wgsl import tiling as gpu_tiling
from meganeura.ir.op import OPS
from meganeura.ir.types import FLOAT32
from meganeura.ops.core import full
from meganeura.resources import resource

PRELUDES = "c/prelude.c", "wgsl/prelude.wgsl", "triton/prelude.py.jinja"
_FLOAT = full((), 0)


def missing_for_ops():
    missing = []
    for op in (op for op in OPS.values() if op.elementwise or op.lowering):
        gives_floats = not op.elementwise or (
            FLOAT32 in op.takes[-1] and op.type(*[_FLOAT] * len(op.takes))[1].is_float
        )
        differentiable = op.derivative or op.decomposition or op.stops_gradient or op == "band"
        missing += [f"{op} has no reference"] * (not op.reference)
        missing += [f"{op} has no derivative"] * (gives_floats and not differentiable)
    for file in PRELUDES:
        text = prelude(4) if file.endswith(".c") else render(file, {})
        defined = re.findall(r"^(?:fn|def|(?:IN|OUT)LINE \w+) (\w+)\(", text, re.MULTILINE)
        for op in (op for op in OPS.values() if op.elementwise and not op.lowering and not op.symbol):
            names = [f"{op}_{dtype.suffix}" for dtype in op.takes[-1]]
            missing += [f"{op} has no {x} in kernels/{file}" for x in names if x not in defined]
    return missing


def missing_for_archetypes():
    def templates(language):
        return {path.name.partition(".")[0] for path in (resource("kernels") / language).iterdir()}

    tables = {
        "geometry in meganeura/codegen/archetypes.py": archetypes._DESCRIPTIONS,
        "tiling in meganeura/codegen/c/tiling.py": cpu_tiling.TILINGS,
        "tiling in meganeura/codegen/wgsl/tiling.py": gpu_tiling.TILINGS,
        "tiling in meganeura/codegen/triton/tiling.py": cuda_tiling.TILINGS,
    }
    known = sorted({name for table in tables.values() for name in table})
    tables |= {f"template in kernels/{language}": templates(language) for language in ("c", "wgsl", "triton")}
    return [f"{name} has no {what}" for what, table in tables.items() for name in known if name not in table]
