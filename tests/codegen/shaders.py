"""Shaders of every kind, as the run time hands them to wgpu. Nothing here compiles or runs one."""

import re
from itertools import count, takewhile

import numpy as np

import meganeura as mn
from meganeura import nn
from meganeura.codegen import render
from meganeura.codegen.wgsl.emit import emit
from meganeura.codegen.wgsl.shader import FORMS, ShaderLaunch, shader, slices, split, with_prelude
from meganeura.ir.blocks import FORMATS
from meganeura.ir.types import BFLOAT16, FLOAT16
from meganeura.runtime.wgpu.backend import DEFAULT_LIMITS, Gpu
from meganeura.schedule import Region
from tests.codegen.test_variants import CASES
from tests.ops.test_blocks import weight_in
from tests.ops.test_scan import gated, operands
from tests.schedule.invariants import planned

RNG = np.random.default_rng(0)


def _attention(q, k, v, mask):
    y = mn.attention(q, k, v, mask=mask, window=5)
    scores = mn.where(np.tri(24, dtype=bool), q @ k.swapaxes(2, 3), -1e9)
    y += mn.softmax(scores) @ v
    return mn.grad((y * y).sum(), [q, k, v])


def _indices(table, few, many):
    return mn.grad(mn.tanh(table[few]).sum(), [table]), mn.grad(mn.tanh(table[many]).sum(), [table]), mn.argsort(table)


def _weights():
    weights = [weight_in(name, (8, 256), RNG)[0] for name in FORMATS]
    for stored in BFLOAT16, FLOAT16:
        weights.append(nn.Parameter(np.ones((8, 256))).freeze())
        weights[-1]._variable.write(np.ones((8, 256), np.float32), stored)
    return lambda x, at: [(x @ w.T, w[at]) for w in weights]


def _programs():
    """Each one's name, function and arguments, and whether its kernels' other variants are wanted."""
    for name, (function, shapes, _) in CASES.items():
        yield name.replace(" ", "_"), function, [np.ones(shape) for shape in shapes], True
    yield "masked", _attention, [*np.ones((3, 2, 2, 24, 8)), np.ones((2, 1, 1, 24), bool)], False
    yield "wide_heads", mn.attention, np.ones((3, 1, 1, 8, 512)), False
    yield "scan", gated, [*operands(RNG, 2, 150, 70, 4), np.ones((2, 150, 70))], False
    yield "indices", _indices, [np.ones((50, 8)), np.ones(9, int), np.ones(20000, int)], False
    yield "weights", _weights(), [np.ones((1, 256)), np.ones(3, int)], False


def _whole_prelude(form):
    """A shader that calls each of the prelude's functions of scalars on loaded values."""
    signatures = re.findall(r"^fn (\w+)\((.*)\) -> (\w+) ", render("wgsl/prelude.wgsl", {"form": form}), re.MULTILINE)
    lines = []
    for i, (name, parameters, _) in enumerate(x for x in signatures if "vec" not in x[1]):
        types = re.findall(r": (\w+)", parameters)
        arguments = ", ".join(f"{type}(data[{4 * i + j}])" for j, type in enumerate(types))
        lines.append(f"data[{4 * i}] = f32({name}({arguments}));")
    head = "@group(0) @binding(0) var<storage, read_write> data: array<f32>;\n@compute @workgroup_size(1)\n"
    body = "\n".join(["set_zero(id.z);", *lines])
    return with_prelude(f"{head}fn main(@builtin(workgroup_id) id: vec3<u32>) {{\n{body}\n}}", form)


def every_shader():
    """By name."""
    device = Gpu(DEFAULT_LIMITS | {"max-compute-workgroup-storage-size": 2**15})
    target, found = device.target, {_whole_prelude(form): f"prelude-{form}" for form in FORMS}
    for name, function, arrays, varied in _programs():
        plan, launches = planned(function, arrays, device).scheduled.plans[0], []
        for i, (kernel, slots, _) in enumerate(plan.launches):
            slots = [x if isinstance(x, Region) else (x, 0, x.nbytes) for x in slots]
            variants = takewhile(bool, (emit(kernel, target, n) for n in (count() if varied else [0])))
            launches.append([ShaderLaunch(i, code, slots) for code in variants])
        own = {}
        for kernel, variants in zip((x.kernel for x in plan.launches), launches):
            own |= {f"{kernel.archetype}{x.number}.{n}": shader([x]) for n, x in enumerate(variants)}
        for pack in plan.packs:
            parts = (part for part in split([launches[i][0] for i in pack], target) if len(part) > 1)
            own |= {f"pack{part[0].number}": shader(part) for part in parts}
        own["slice"] = slices(launches[0][0], 2)[0]
        for key, x in own.items():
            found.setdefault(with_prelude(x.code), f"{name}-{key}")
    return {name: code for code, name in found.items()}
