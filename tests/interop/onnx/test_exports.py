"""What PyTorch's two exporters write gives PyTorch's results and gradients, and its composites are recognised."""

from collections import Counter

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura.egraph import Effort, recognise
from meganeura.ir import toposort
from meganeura.passes.resolve import Resolved
from meganeura.runtime import open_device
from tests.interop.onnx.exports import MODELS, Function, build, export, images, sequences
from tests.support import assert_close

# What recognition must find in each model.
COMPOSITES = {
    "mlp": {"normalize": 1, "gelu": 1, "gelu_tanh": 1, "silu": 1},
    "cnn": {},
    "decoder": {},
    "encoder": {"attention": 2, "normalize": 4, "gelu": 2},
    "sdpa": {"attention": 1, "normalize": 1},
    "bert": {"attention": 2, "normalize": 5, "gelu": 2},
    "gpt2": {"attention": 2, "normalize": 5, "gelu_tanh": 2},
    "llama": {"attention": 2, "normalize": 5, "silu": 2},
    "vit": {"attention": 2, "normalize": 5, "gelu": 2},
}
ANY_LENGTH = ("sdpa", "bert", "gpt2", "llama")


def variants():
    """Each model from both exporters at several opsets. The newer one takes seconds, so most of its cases are slow."""
    for name in MODELS:
        oldest = 14 if "attention" in COMPOSITES[name] else 13
        for dynamo, opset in [(False, oldest), (False, 20), (True, 18), (True, 23)]:
            quick = opset == oldest or (name, opset) == ("cnn", 18)
            yield pytest.param(name, dynamo, opset, marks=[] if quick else pytest.mark.slow)


def origin_of(value, model):
    """The name of the PyTorch parameter that a weight is, and a function that gives its gradient that layout."""
    for name, parameter in model.named_parameters():
        for layout in (lambda x: x, np.transpose):
            if np.array_equal(layout(value).ravel(), parameter.detach().numpy().ravel()):
                return name, layout
    raise AssertionError(f"a tensor of shape {value.shape} is trained, but is no parameter in PyTorch")


def check_against_torch(module, model, inputs, device, tolerance=1e-4):
    expected = model(*inputs)
    weights = torch.randn(expected.shape)
    model.zero_grad()
    (expected * weights).sum().backward()

    def function(*xs):
        y = module(*xs)
        return y, mn.grad((y * weights.numpy()).sum(), module.parameters())

    program = mn.compile(function, device, training=True)
    result, gradients = program(*(x.numpy() for x in inputs))
    assert_close(result, expected.detach().numpy(), tolerance)
    origins = [origin_of(parameter.numpy(), model) for parameter in module.parameters()]
    assert sorted(name for name, _ in origins) == sorted(name for name, _ in model.named_parameters())
    largest = max(float(parameter.grad.abs().max()) for parameter in model.parameters())
    for (name, layout), gradient in zip(origins, gradients):
        wanted = model.get_parameter(name).grad.numpy()
        # Some are zero but for rounding, such as that of a bias before a norm.
        scale = max(np.abs(wanted).max(), largest / 100)
        np.testing.assert_allclose(layout(gradient).ravel(), wanted.ravel(), 0, tolerance * scale, err_msg=name)


def composites_of(module, inputs):
    traced = mn.trace(module, *(x.numpy() for x in inputs))._computation()
    resolved = Resolved(traced, training=False, optimize=True).computation
    found = recognise(resolved, resolved.roots, open_device("cpu").target, (), Effort())
    return Counter(node.op for node in toposort(found.roots))


@pytest.mark.parametrize(("name", "dynamo", "opset"), list(variants()))
def test_exported(name, dynamo, opset, tmp_path):
    model, inputs = build(name)
    axes = (0, 1) if name in ANY_LENGTH else (0,)
    module = mn.load_onnx(export(model, inputs(), tmp_path / "model.onnx", dynamo, opset, axes))
    other = inputs(3, 9) if name in ANY_LENGTH else inputs(3)
    check_against_torch(module, model, other, "reference")
    found = composites_of(module, other)
    assert {op: found[op] for op in COMPOSITES[name]} == COMPOSITES[name] and not found["softmax"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_on_devices(name, device, tmp_path):
    model, inputs = build(name)
    module = mn.load_onnx(export(model, inputs(), tmp_path / "model.onnx", False, 14))
    check_against_torch(module, model, inputs(3), device)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_tables_folded_for_fixed_shapes_are_not_trained(name, dynamo, tmp_path):
    model, inputs = build(name)
    module = mn.load_onnx(export(model, inputs(), tmp_path / "model.onnx", dynamo, 18, axes=()))
    assert_close(mn.compile(module, "reference")(*(xs := inputs())), model(*xs).detach().numpy())
    assert len(module.parameters()) == len(list(model.parameters()))


def test_rows_that_see_no_key(device, tmp_path):
    def forward(m, x, mask):
        q, k, v = m.qkv(x)[:, None].chunk(3, -1)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask[:, None])

    model = Function(forward, qkv=torch.nn.Linear(16, 24))
    inputs = (*sequences(), torch.rand(2, 6, 6) < 0.7)
    inputs[1][0, 2] = False
    module = mn.load_onnx(export(model, inputs, tmp_path / "model.onnx", False, 14))
    check_against_torch(module, model, inputs, device)
    check_against_torch(module, model, inputs, "reference")
    assert composites_of(module, inputs)["attention"] == 1


def test_a_new_model_keeps_its_equal_weights_apart(tmp_path):
    nn = torch.nn
    model = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.LayerNorm(13), nn.LayerNorm(13)).eval()
    module = mn.load_onnx(export(model, images(), tmp_path / "model.onnx", False, 17))
    assert dict(module.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert module.state_dict().keys() == {x for x in model.state_dict() if "num_batches" not in x}


def test_exported_in_training_mode(tmp_path):
    model = torch.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.Dropout(0.25))
    options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    module = mn.load_onnx(export(model, images(), tmp_path / "model.onnx", False, 15, **options))
    model.load_state_dict({name: torch.tensor(x) for name, x in module.state_dict().items()}, strict=False)
    x = images(8)[0] + 3
    assert_close(mn.compile(module, "reference")(x), model.eval()(x).detach().numpy())
    y, expected = mn.compile(module, "reference", training=True)(x), model[0].train()(x).detach().numpy()
    assert 0.2 < np.mean(y == 0) < 0.3
    assert_close(y, np.where(y == 0, 0, expected / 0.75))
    assert_close(module.state_dict()["0.running_mean"], model[0].running_mean.numpy())
