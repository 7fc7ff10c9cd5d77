"""What a user of PyTorch writes first: it works, or the error or warning says what to write."""

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn

X, Y = np.arange(24).reshape(8, 3) / 24, np.arange(8) % 3


def layer():
    return nn.Linear(3, 3)


def fit(model, data=(X, Y), loss=mn.cross_entropy, **settings):
    return mn.fit(model, data, loss=loss, device="reference", **settings)


MISTAKES = {
    "requires_grad =": (lambda: setattr(layer().weight, "requires_grad", False), r"\.freeze\(\)"),
    "data =": (lambda: setattr(layer().weight, "data", X[:3]), "load_state_dict"),
    "decay =": (lambda: setattr(layer().weight, "decay", False), "decay=False"),
    "weight = array": (lambda: setattr(layer(), "weight", X[:3]), r"Linear.weight: .*nn.Parameter\(array\)"),
    "weight *=": (lambda: setattr(x := layer(), "weight", x.weight * 2), "Tensor cannot replace a Parameter"),
    "buffer =": (lambda: setattr(x := nn.BatchNorm1d(3), "running_var", x.running_var * 2), r"\.assign"),
    "a path as weights": (lambda: layer().load_state_dict("weights.npz", strict=False), "dict of arrays, not str"),
}


@pytest.mark.parametrize(("attempt", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


class Scaled(nn.Module):
    def __init__(self):
        self.positions = nn.Parameter(np.ones(3)) * 0.02

    def forward(self, x):
        return x + self.positions


class Fresh(nn.Module):
    def forward(self, x):
        return layer()(x)


@pytest.mark.parametrize("model", [Scaled, Fresh])
def test_a_parameter_that_its_module_would_not_save_is_named(model):
    with pytest.warns(RuntimeWarning, match=r"made at .*test_habits\.py.*leave it out"):
        fit(model())


@pytest.mark.filterwarnings("error")
def test_frozen_parameters_and_those_of_the_loss_may_be_held_elsewhere():
    teacher, head = layer().freeze(), layer()
    fit(nn.Sequential(layer(), lambda x: teacher(x)), loss=lambda z, y: mn.cross_entropy(head(z), y))
