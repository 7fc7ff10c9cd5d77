"""The check of an adapter's arithmetic, with shader compilers that take floats to be finite."""

import re

import numpy as np
import pytest

import meganeura as mn
from meganeura import disk, nn
from meganeura.codegen.wgsl.shader import FORMS
from meganeura.errors import DeviceError
from meganeura.runtime.wgpu import arithmetic, native
from meganeura.runtime.wgpu.backend import Gpu
from tests.support import against_reference

FINITE = "\nfn finite(x: i32) -> i32 { return select(x, x & ~0x40000000, (x & 0x7f800000) == 0x7f800000); }"


def folding_tests(code):
    """As a compiler that sees through a plain bitcast."""
    return re.sub(r"(fn bits_of.*return )(bitcast<i32>\(x\));", r"\1finite(\2);", code) + FINITE


def folding_all(code):
    return re.sub(r"(fn isnan_f32.*return ).*;", r"\1false;", code)


@pytest.fixture
def compiler(monkeypatch, tmp_path):
    """Makes every shader pass through a function. Gives the shaders that it has seen. The cache starts empty."""
    create, seen = native.trusted_shader, []
    monkeypatch.setattr(disk, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(arithmetic, "_order", lambda info: FORMS)

    def use(change):
        monkeypatch.setattr(native, "trusted_shader", lambda to, code: seen.append(code) or create(to, change(code)))
        return seen

    return use


def test_the_form_that_passes_is_used_and_kept(compiler):
    seen = compiler(folding_tests)
    for _ in range(2):
        assert mn.compile(mn.isnan, Gpu(), optimize=False)([np.nan, 1]).tolist() == [True, False]
    assert ["opaque_zero" in code for code in seen if "pairs" in code] == [False, True]


@pytest.mark.slow
def test_the_guard_holds_under_a_compiler_that_folds_the_plain_form(compiler):
    compiler(folding_tests)
    layer, x = nn.Linear(3, 3), np.eye(3)
    trainer, before = mn.Trainer(layer, mn.mse_loss, device=Gpu()), layer.weight.numpy()
    trainer.step(x * np.nan, x)
    assert trainer.skipped == 1 and (layer.weight.numpy() == before).all()
    trainer.step(x, x)
    assert trainer.skipped == 1 and (layer.weight.numpy() != before).any()


def test_an_adapter_that_fails_in_every_form_is_refused(compiler, tmp_path):
    compiler(folding_all)
    with pytest.raises(DeviceError, match="the guard's test of gradients gives 0 for nan and 1, not 1"):
        Gpu()
    assert not any(tmp_path.iterdir())  # so the next start tries again


@pytest.mark.slow
def test_masks_and_functions_in_the_opaque_form(compiler, rng):
    def function(q, k, v, mask):
        y = mn.attention(q, k, v, mask=mask) + mn.softmax(mn.where(mask, q @ k.swapaxes(2, 3), -1e9)) @ v
        y = mn.gelu(y) + mn.tanh(y) + mn.sin(y) + mn.log1p(abs(y))
        return y, *mn.grad((y * y).sum(), [q, k, v])

    compiler(folding_tests)
    against_reference(function, [*rng.normal(size=(3, 2, 2, 9, 4)), rng.random((2, 1, 9, 9)) < 0.3], Gpu())
