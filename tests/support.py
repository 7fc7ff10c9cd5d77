"""Helpers for the tests of the compiler's stages."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import meganeura as mn
from meganeura.runtime import cpu

ROOT = Path(__file__).parent.parent
# "cuda" gives the tests of any GPU to an NVIDIA card, and "apple" gives "gpu" the limits and rates of Apple's.
GPU = os.environ.get("MEGANEURA_TEST_GPU", "gpu")
if AS_APPLE := GPU == "apple":
    GPU = "gpu"


def assert_close(actual, expected, tolerance=2e-5):
    """Within `tolerance` of the expected array's scale. NaN and infinity must be in the same places."""
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale if expected.dtype.kind == "f" else 0)


def against_reference(function, arrays, device, optimize=True, tolerance=2e-5):
    """Checks every result of `function` on the device, and returns the program."""
    program = mn.compile(function, device, optimize)
    results, expected = program(*arrays), mn.compile(function, "reference")(*arrays)
    if not isinstance(results, list | tuple):
        results, expected = [results], [expected]
    for result, value in zip(results, expected, strict=True):
        assert_close(result, value, tolerance)
    return program


def assert_same_bits(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def rounding_cpu(tiles, monkeypatch):
    """A CPU with products in bfloat16, in AMX's tiles or in vectors. If this one lacks them, they are emulated."""
    device = cpu.Cpu(compiler := cpu.find_compiler())
    if not (device.target.tile_registers if tiles else "__AVX512BF16__" in compiler.macros):
        header = ROOT / "tests" / "runtime" / "emulated.h"
        device.compiler = replace(compiler, command=(*compiler.command, "-include", str(header)))
        monkeypatch.setattr(cpu.backend, "_permit_tiles", lambda: None)
    device.target = replace(device.target, vector_width=16, rounded_flops=3e11, tile_registers=tiles)
    return device


def schedule_of(program):
    return program._last.stages.scheduled


def plan_of(program):
    return schedule_of(program).plans[0]


def archetypes(program):
    return [launch.kernel.archetype for launch in plan_of(program).launches]


def start_python(*arguments, launcher=(), cwd=ROOT, **environment):
    """A new interpreter, with the checkout on its path unless PYTHONPATH is given."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}}
    command = [*launcher, sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    """Its exit status and what it printed. One that hangs fails the test."""
    try:
        output = "".join(process.communicate(timeout=900))
    finally:
        process.kill()
    return process.returncode, output


def run_python(*arguments, **settings):
    status, output = finish(start_python(*arguments, **settings))
    assert status == 0, output
    return output
