"""What an export would silently get wrong is an error that names it and its line."""

import random
import re

import numpy as np
import pytest
import torch
from torch import nn

import meganeura as mn
from tests.interop.torch.support import assert_close

X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.linear, self.function, self.calls, self.last = nn.Linear(4, 4), function, 0, None
        self.generator, self.queue = np.random.default_rng(0), []
        self.register_buffer("hidden", torch.zeros(4), persistent=False)

    def forward(self, x):
        return self.function(self, self.linear(x))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient


def counts(self, x):
    self.calls += 1
    return x * (self.calls > 100)


def remembers(self, x):
    y = x if self.last is None else x + self.last
    self.last = x.detach()
    return y


def queues(self, x):
    self.queue = [*self.queue[-1:], x.detach()]
    return sum(self.queue)


def casts(self, x):
    with torch.autocast("cpu"):
        return self.linear(x).float()


def hooks(self, x):
    x.register_hook(torch.neg)
    return x


def clips_weights(self, x):
    self.linear.weight.data.clamp_(-1, 1)
    return x


GENERATOR, HISTORY = np.random.default_rng(0), {}


def remembers_outside(self, x):
    y = x + HISTORY.get("last", 0)
    HISTORY["last"] = x.detach()
    return y


REFUSED = {
    "draw from a Generator": lambda self, x: x * GENERATOR.random(),
    "draw from a new generator": lambda self, x: x * np.random.default_rng().random(),
    "a seed or": lambda self, x: (torch.manual_seed(0), x + torch.rand(4))[1],
    "generator of its own": lambda self, x: x + torch.rand(4, generator=torch.Generator().manual_seed(0)),
    "a tensor that each call keeps": remembers_outside,
    "pack_padded_sequence": lambda self, x: nn.utils.rnn.pack_padded_sequence(x, [3, 2, 1, 1]).data,
    "gradient taken inside forward": lambda self, x: torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0],
    "autograd.Function": lambda self, x: Reversed.apply(x) * 2,
    "hook on a tensor": hooks,
    "Python's random": lambda self, x: x if random.random() < 0.999 else -x,
    "np.random": lambda self, x: x * np.random.rand(),
    "draw from generator": lambda self, x: x * self.generator.random(),
    "attribute calls": counts,
    "attribute last": remembers,
    "attribute queue": queues,
    "a branch": lambda self, x: x if torch.rand([]) < 0.1 else -x,
    r"int\(\) of a tensor": lambda self, x: x[: int(x.sum())],
    "in float64": lambda self, x: x.double().sum().float(),
    "in bfloat16": lambda self, x: x.bfloat16().float(),
    "linear in bfloat16": casts,
    "aten.index with a shape": lambda self, x: x[x > 0].sum(),
    "change of linear.weight": clips_weights,
    "change of hidden": lambda self, x: x + self.hidden.add_(1),
    "no registered parameter": lambda self, x, stray=torch.ones(4, requires_grad=True): x * stray,  # noqa: B008
    "export failed: RuntimeError": lambda self, x: x.view(5),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_an_error_names_the_cause_and_leaves_the_module_alone(cause):
    module = Model(REFUSED[cause])
    weight = module.linear.weight
    with pytest.raises(mn.Error, match=rf"(?s)Model cannot be taken.*{cause}.*test_refusals.py:\d+"):
        mn.compile(module, "reference", training=True)(X)
    assert module.linear.weight is weight and (module.calls, module.last) == (0, None) and not module.hidden.any()


def test_one_error_lists_every_op_with_its_line():
    def function(self, x):
        a = torch.fft.rfft(x).abs().sum()
        b = torch.linalg.inv(x.T @ x).lgamma().sum()
        return a + b + x.nonzero().sum()

    with pytest.raises(mn.Error) as error:
        mn.compile(Model(function), "reference")(X)
    lines = {op: int(line) for op, line in re.findall(r"aten\.(\w+).*test_refusals.py:(\d+)", str(error.value))}
    first = function.__code__.co_firstlineno
    assert lines == {"fft_rfft": first + 1, "linalg_inv": first + 2, "lgamma": first + 2, "nonzero": first + 3}


@pytest.mark.parametrize("place", ["module", "parameter"])
def test_backward_hooks_are_refused_in_training(place):
    module = nn.Sequential(nn.Linear(4, 4))
    module[0].register_full_backward_hook(print) if place == "module" else module[0].bias.register_hook(print)
    with pytest.raises(mn.Error, match=r"hook on .*0"):
        mn.Trainer(module, mn.mse_loss, device="reference").step(X, X)


def test_a_function_with_its_own_gradient_serves_only_for_inference():
    ours = mn.from_torch(module := Model(REFUSED["autograd.Function"]))
    assert_close(mn.compile(ours, "reference")(X), module(torch.tensor(X)))
    with pytest.raises(mn.Error, match="backward method of Reversed"):
        mn.compile(lambda x: mn.grad(ours(x).sum(), x), "reference")(X)


def test_caches_and_layer_drop_that_is_off_are_taken():
    def function(self, x):
        self.last = torch.arange(4.0) if self.last is None else self.last
        self.shown, self.calls = x, 4
        return x if torch.rand([]) < 0.0 else x * self.last

    module = Model(function)
    assert_close(mn.compile(module, "reference", training=True)(X), module(torch.tensor(X)))


def test_assertions_and_masks_of_rows_are_checked_at_each_call():
    class Checked(nn.Module):
        def forward(self, x):
            assert (x < 5).all()
            return x[x.sum(1) != 0] * 2

    program = mn.compile(Checked(), "cpu")
    assert_close(program(X + 1), X * 2 + 2)
    with pytest.raises(mn.Error, match=r"assertion.*test_refusals.py"):
        program(X + 9)
    with pytest.raises(mn.Error, match=r"a mask left rows out.*test_refusals.py"):
        program(X * np.float32([[1], [0], [1]]))


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_weights_must_be_float32_and_there():
    for module, cause in (
        (nn.Linear(2, 2).double(), "float32"),
        (nn.LazyLinear(2), "no values"),
        (nn.Linear, "instance"),
        (nn.ParameterList([torch.eye(2).to_sparse()]), "sparse"),
        (nn.Sequential(torch.jit.script(nn.Linear(2, 2))), "TorchScript"),
    ):
        with pytest.raises(mn.Error, match=cause):
            mn.from_torch(module)


def test_habits_of_a_pytorch_script_are_named():
    model = nn.Linear(4, 4)
    with pytest.raises(mn.Error, match=r"^Linear takes \(input\), but it got 2 by position.*pass loss=$"):
        mn.fit(model, (X, X), device="reference")
    with pytest.raises(mn.Error, match=r"not PyTorch's SGD$"):
        mn.Trainer(model, mn.mse_loss, torch.optim.SGD(model.parameters()))
    with pytest.raises(mn.Error, match=r"quantization need an mn.nn.Module.*from_torch"):
        mn.nn.quantize(model, "int8")
    with pytest.raises(mn.Error, match=r"not a dict of 'x'; if those are arguments, write \*\*batch"):
        mn.trace(mn.nn.Linear(4, 4), {"x": X})
