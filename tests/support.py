"""Helpers for the tests of the compiler's stages."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import meganeura as mn

ROOT = Path(__file__).parent.parent
GPU = os.environ.get("MEGANEURA_TEST_GPU", "gpu")  # "cuda" gives the tests of any GPU to an NVIDIA card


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
