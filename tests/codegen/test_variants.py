"""Every variant of every kernel gives the right result, and tuning takes only such a one."""

import numpy as np
import pytest

import meganeura as mn
from meganeura import disk
from meganeura.pipeline import tuning
from meganeura.runtime import Cpu, open_device
from meganeura.runtime.cpu.backend import _CpuLauncher
from tests.support import against_reference, assert_close


def products(a, b, c):
    return mn.relu(a @ b + c), a.T @ c, c @ b.T


def attends(q, k, v):
    y = mn.attention(q, k, v, causal=True)
    return y, *mn.grad((y * y).sum(), [q, k, v])


def reductions(x):
    return mn.layer_norm(x), mn.softmax(x), x.sum(0), x * 2


CASES = {
    "products": (products, [(132, 76), (76, 140), (132, 140)], 10),
    "ragged products": (products, [(35, 67), (67, 130), (35, 130)], 10),
    "attention": (attends, [(1, 2, 70, 20), (1, 1, 70, 20), (1, 1, 70, 7)], 5),
    "reductions": (reductions, [(70, 200)], 4),
}


@pytest.mark.parametrize(
    ("name", "variant"),
    [
        pytest.param(name, variant, marks=[pytest.mark.slow] * (variant != 1))
        for name, (*_, count) in CASES.items()
        for variant in range(1, count)
    ],
)
@pytest.mark.slow_cases("gpu-attention", "gpu-ragged")
def test_variant(name, variant, device, rng, monkeypatch, tmp_path):
    kind = type(open_device(device))
    emit = kind.emit
    monkeypatch.setattr(kind, "emit", lambda self, kernel: emit(self, kernel, variant) or emit(self, kernel))
    monkeypatch.setattr(disk, "cache_dir", lambda: tmp_path)
    function, shapes, _ = CASES[name]
    against_reference(function, [rng.normal(size=shape) for shape in shapes], device)


@pytest.fixture
def rigged(monkeypatch, tmp_path):
    """A CPU on which each variant seems faster than the one before. Gives the variants that tuning picks."""
    picked, fastest = [], tuning.fastest_variant

    def recorded(*arguments):
        picked.append(fastest(*arguments))
        return picked[-1]

    monkeypatch.setattr(disk, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(tuning, "fastest_variant", recorded)
    monkeypatch.setattr(_CpuLauncher, "timer", lambda self, packs: lambda: [(x, 1 / (1 + x.start)) for x in packs])
    return picked


def test_the_fastest_variant_is_kept_for_other_programs(rigged, rng):
    a, b = rng.normal(size=(2, 600, 600))
    plain, first = mn.compile(mn.matmul, "cpu"), mn.compile(mn.matmul, "cpu", tune=True)
    second = mn.compile(lambda a, b: (a @ b, a[0]), "cpu", tune=True)
    for result in plain(a, b), first(a, b), second(a, b)[0]:
        assert_close(result, a @ b)
    assert rigged == [4]
    assert first.dump(stage="source") != plain.dump(stage="source")
    assert first._last.executable.launchers[0].codes[0] in second._last.executable.launchers[0].codes


def test_a_wrong_variant_is_never_taken(rigged, rng, monkeypatch):
    def emit(self, kernel, variant=0):
        code = right(self, kernel, variant)
        return code._replace(source=code.source.replace("product = c[", "product = -c[")) if variant == 4 else code

    right = Cpu.emit
    monkeypatch.setattr(Cpu, "emit", emit)
    a, b = rng.normal(size=(2, 200, 200))
    assert_close(mn.compile(mn.matmul, "cpu", tune=True)(a, b), a @ b)
    assert rigged == [3]


@pytest.mark.slow_cases("gpu")
def test_tuning_by_the_clock(device, rng):
    a, b = rng.normal(size=(2, 128, 128)) if device == "cpu" else (rng.normal(size=(2**14, 256)), np.ones(256))
    function = mn.matmul if device == "cpu" else lambda a, b: mn.softmax(a + b)
    assert_close(mn.compile(function, device, tune=True)(a, b), mn.compile(function, "reference")(a, b))
