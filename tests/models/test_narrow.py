"""Weights that are held in 16 bits."""

import copy

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura import nn
from meganeura.ir.types import BFLOAT16, FLOAT16
from meganeura.models import from_pretrained
from meganeura.pipeline.planned import Planned
from tests.models import twins
from tests.support import assert_close, assert_same_bits

NARROW = ["bfloat16", "float16"]


@pytest.fixture(params=["cpu", "gpu", "cuda", "reference"])
def anywhere(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else request.param


def test_rounding_is_pytorchs_but_keeps_the_largest_numbers_finite(rng):
    x = rng.integers(0, 2**32, 100_000, np.uint32).view(np.float32)
    x = np.concatenate([x, (np.arange(2**16, dtype=np.uint32) << 16 | 0x8000).view(np.float32)])  # the ties
    found, expected = BFLOAT16.convert(x), torch.from_numpy(x).bfloat16().float().numpy()
    overflows = np.isinf(expected) & np.isfinite(x)
    assert np.array_equal(found[~overflows], expected[~overflows], equal_nan=True)
    assert (abs(found[overflows]) == torch.finfo(torch.bfloat16).max).all()


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16])
def test_every_value_is_read_exactly(dtype, anywhere):
    values = dtype.unpack(np.arange(2**16 - 1, dtype=np.uint16)).reshape(255, 257)
    w = nn.Parameter(np.zeros(values.shape))
    w._variable.write(values, dtype)
    found = mn.compile(lambda at: (w, w.T[::-1], w[at]), anywhere)([3, 254])
    for x, y in zip((*found, w.numpy()), (values, values.T[::-1], values[[3, 254]], values)):
        np.testing.assert_array_equal(x, y)
    assert w._variable.nbytes == 2**17


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba", "resnet"])
@pytest.mark.slow_cases("gpt2", "mamba", "resnet", "gpu-llama-float16", "cuda-llama-float16")
def test_logits_are_those_of_the_rounded_weights(kind, dtype, anywhere, tmp_path):
    theirs, (x, _) = twins.tiny(kind, tmp_path), twins.batch(kind)
    for parameter in theirs.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    model = from_pretrained(tmp_path, dtype=dtype)
    assert twins.relative(mn.compile(model, anywhere)(x), twins.their_logits(theirs, x)) < 1e-4
    assert all(x._variable.stored == dtype and x._variable._host is None for x in model.parameters())


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.slow_cases("True")
def test_what_is_trained_becomes_float32_and_earlier_programs_see_it(adapted, tmp_path):
    twins.tiny("llama", tmp_path)
    (x, labels), found = twins.batch("llama"), []
    for dtype in "bfloat16", "float32":
        mn.seed(0)
        model = from_pretrained(tmp_path, dtype=dtype)
        model.load_state_dict({name: BFLOAT16.convert(w) for name, w in model.state_dict().items()})
        program = mn.compile(nn.add_lora(model, 2) if adapted else model, "cpu")
        before, trainer = program(x), mn.Trainer(model, mn.cross_entropy, mn.SGD(1e-3), device="cpu")
        for _ in range(2):
            trainer.step(x, labels)
        assert all(w._variable.stored == (dtype if w.frozen else "float32") for w in model.parameters())
        found.append([before, program(x), *copy.deepcopy(model).state_dict().values()])
    assert not np.array_equal(*found[0][:2])
    for ours, plain in zip(*found):
        assert_close(ours, plain, 1e-6)


def test_values_that_do_not_fit_are_never_rounded_on_loading(tmp_path):
    twins.tiny("llama", tmp_path)
    exact, model = from_pretrained(tmp_path), from_pretrained(tmp_path, dtype="bfloat16")
    (program := mn.compile(model, "cpu"))(x := twins.batch("llama")[0])
    model.load_state_dict(exact.state_dict())
    assert_same_bits([program(x)], [mn.compile(exact, "cpu")(x)])


def test_a_weight_too_large_for_float16_is_refused(tmp_path):
    theirs = twins.tiny("llama")
    theirs.model.norm.weight.data[0] = 1e5
    theirs.save_pretrained(tmp_path)
    with pytest.raises(mn.Error, match=r"'model\.norm\.weight' has values too large for float16"):
        from_pretrained(tmp_path, dtype="float16")


@pytest.mark.parametrize("limited", [False, True])
def test_programs_of_several_shapes_follow_a_widening(limited, rng):
    weights, batches = rng.normal(size=(64, 64)) / 8, [rng.normal(size=(n, 64)) for n in (512, 8, 512)]

    def losses(dtype, limit=None):
        mn.seed(0)
        model = nn.Sequential(
            nn.Linear(64, 64).freeze(), *(x for _ in range(4) for x in (nn.Tanh(), nn.Linear(64, 64)))
        )
        model[0].weight._variable.write(BFLOAT16.convert(weights), dtype)
        trainer = mn.Trainer(model, mn.mse_loss, device="cpu", memory_limit=limit)
        first = trainer.step(batches[0], batches[0])
        model[0].load_state_dict({"weight": weights}, strict=False)
        found = [float(first), float(trainer.outputs["loss"]), trainer.report.peak_bytes]
        return [float(trainer.step(x, x)) for x in batches[1:]] + found

    *expected, peak = losses(None)
    assert_close(losses(BFLOAT16, peak - 4096 if limited else None)[:-1], expected)


def test_a_widening_during_compilation_is_followed(monkeypatch):
    w, plan = nn.Parameter(np.zeros(3)), Planned.of
    w._variable.write(np.ones(3, np.float32), BFLOAT16)
    monkeypatch.setattr(Planned, "of", lambda stages: (w._variable.write(np.full(3, np.pi, "f")), plan(stages))[1])
    assert mn.compile(lambda: w * 2, "cpu")().tolist() == [np.float32(2 * np.pi)] * 3
