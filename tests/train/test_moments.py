"""New moments are zeros that are never uploaded."""

import copy

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura import runtime as backends
from meganeura.ir import Variable
from meganeura.ops.state import State
from tests.support import GPU, assert_close, assert_same_bits

X = np.random.default_rng(0).normal(size=(4, 4))


def adding_one(variable, device):
    buffer = nn.Buffer(np.zeros(variable.shape))
    State.__init__(buffer, variable)
    return mn.compile(lambda: buffer.assign(buffer + 1), device)


def test_zeros_are_not_uploaded(device, monkeypatch):
    variable = Variable.zeros((3, 2))
    program = adding_one(variable, device)
    monkeypatch.setattr(backends.device._Replica, "write", None)
    program()
    assert variable.read().tolist() == [[1, 1]] * 3


@pytest.mark.parametrize("order", [("cpu", GPU), (GPU, "cpu")])
@pytest.mark.parametrize("housed_first", [False, True])
def test_a_second_device_sees_what_the_first_wrote(order, housed_first):
    variable = Variable.zeros((3,))
    for device in order * housed_first:
        assert mn.compile(lambda: State(variable) + 0.5, device)().tolist() == [0.5] * 3
    for device in order * 2:
        adding_one(variable, device)()
    assert variable.read().tolist() == [4] * 3


@pytest.mark.parametrize("steps", [0, 1])
def test_a_copy_has_the_value_and_goes_its_own_way(steps, device):
    variable = Variable.zeros((3,))
    assert mn.compile(lambda: State(variable) + 0.5, device)().tolist() == [0.5] * 3
    for _ in range(steps):
        adding_one(variable, device)()
    twin = copy.deepcopy(variable)
    adding_one(twin, device)()
    assert (variable.read().tolist(), twin.read().tolist()) == ([steps] * 3, [steps + 1] * 3)


def test_a_value_that_is_written_before_there_is_a_place_is_uploaded(device):
    variable = Variable.zeros(())
    variable.read()[...] = 3  # a copy
    assert variable.read() == 0
    variable.write(np.array(5, np.float32))
    adding_one(variable, device)()
    assert variable.read() == 6


@pytest.mark.parametrize("order", [("cpu", "cpu"), ("cpu", GPU), (GPU, "reference"), ("reference", "cpu")])
def test_moments_go_through_a_checkpoint_to_another_device(order, tmp_path):
    first, second = (mn.Trainer(nn.Linear(4, 4), mn.mse_loss, mn.AdamW(0.1), device) for device in order)
    for _ in range(2):
        first.step(X, -X)
    first.save(tmp_path / "run")
    second.step(X, X)
    second.load(tmp_path / "run")
    ahead, resumed = ([float(trainer.step(X, -X)) for _ in range(3)] for trainer in (first, second))
    (assert_same_bits if order[0] == order[1] else assert_close)(resumed, ahead)
