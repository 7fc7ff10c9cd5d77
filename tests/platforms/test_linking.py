"""The C is linked for other systems, with zig as a cross-compiler."""

import sys
from dataclasses import replace

import numpy as np
import pytest

import meganeura as mn
from meganeura.codegen.c import emit
from meganeura.resources import resource
from meganeura.runtime.cpu import Cpu
from meganeura.runtime.cpu.compiler import Compiler, runtime_source
from tests import optional
from tests.runtime.test_cpu import every_archetype

SYSTEMS = {  # zig's arguments, and how a library starts there. Building zig's own support routines would take seconds
    "macos": ("-target aarch64-macos -mcpu=apple_m1 -rtlib=none", b"\xcf\xfa\xed\xfe\x0c\0\0\1"),
    "windows": ("-target x86_64-windows-gnu -mcpu=x86_64_v3", b"MZ"),
    "windows-amx": ("-target x86_64-windows-gnu -mcpu=sapphirerapids", b"MZ"),
}
FOLDER = resource("kernels") / "c"


class Written(Exception):
    """Holds a plan's kernels, which could not run here."""


class Foreign(Cpu):
    def load(self, plan):
        raise Written(*dict.fromkeys(launch.code for launch in plan.launches))


def calling_the_library(x):
    return mn.sin(x) ** mn.cos(x) % x // x + mn.sqrt(x)


def every_template(x, w, at, query, keys, large, row):
    others = mn.attention(query, keys, keys), large @ row, mn.argsort(row), calling_the_library(row)
    return *every_archetype(x, w, at), *others


def link(system, function, shapes):
    """Its kernels, and the C that runs them or serves wgpu."""
    optional.needs("ziglang")
    arguments, start = SYSTEMS[system]
    cpu = Foreign(compiler := Compiler.of([sys.executable, "-m", "ziglang", "cc", *arguments.split()]), 2)
    if tiles := "amx" in system:
        cpu.target = replace(cpu.target, rounded_flops=1e12, tile_registers=True)
    program = mn.compile(function, cpu, precision="bfloat16" if tiles else "float32")
    with pytest.raises(Written) as written:
        program(*(np.zeros(shape, np.int32 if shape == 9 else np.float32) for shape in shapes))
    assert any(x.in_tiles for x in written.value.args) == tiles
    kernels = [cpu.source(x, f"kernel{i}") for i, x in enumerate(written.value.args)]
    own = compiler.link(runtime_source() + "".join((FOLDER / x).read_text("utf-8") for x in ("recorder.c", "rescue.c")))
    assert all(x in own for x in (b"run_plan\0", b"record\0", b"attempt\0"))
    library = compiler.link("\n".join([emit.prelude(compiler.vector_width), *kernels]))
    assert library.startswith(start) and b"kernel0\0" in library
    with pytest.raises(mn.Error, match="undefined symbol"):  # so the system has all that the library needs
        compiler.link("void absent(void); EXPORT void f(void) { absent(); }")


@pytest.mark.parametrize("system", ["macos", "windows"])
def test_the_runtime_and_a_product_link(system):
    link(system, lambda x: calling_the_library(x @ x), [(40, 40)])


@pytest.mark.slow
@pytest.mark.parametrize("system", SYSTEMS)
def test_every_template_links(system, monkeypatch, tmp_path):
    used, render = set(), emit.render
    monkeypatch.setenv("MEGANEURA_CACHE", str(tmp_path))
    monkeypatch.setattr(emit, "render", lambda template, context: used.add(template) or render(template, context))
    emit.emit.cache_clear()
    link(system, every_template, [(134, 40), (40, 40), 9, (1, 1, 1, 32), (1, 1, 64, 32), (2048, 2048), 2048])
    assert used >= {f"c/{x.name}" for x in FOLDER.iterdir() if '{% extends "c/kernel.c"' in x.read_text("utf-8")}
