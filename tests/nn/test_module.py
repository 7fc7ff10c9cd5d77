"""How modules find, name, load, share and copy their state."""

import copy
from collections import namedtuple

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn

X, Y = np.float32([[1, 2], [3, -4]]), np.float32([[1, 0], [0, 1]])


class Net(nn.Module):
    def __init__(self):
        self.gain = nn.Parameter([1.0, 2.0])
        self.blocks = [nn.Linear(2, 2), nn.Sequential(nn.ReLU(), nn.Linear(2, 2, bias=False))]
        self.heads = {"out": nn.Linear(2, 2, bias=False)}
        self.heads["out"].weight = self.blocks[0].weight
        self.heads["out"].parent = self
        self.calls = nn.Buffer(0)
        self.sizes = [2, 2]

    def forward(self, x):
        self.calls.assign(self.calls + 1)
        return self.heads["out"](self.blocks[0](x) + self.blocks[1](x)) * self.gain


PARAMETERS = ["gain", "blocks.0.weight", "blocks.0.bias", "blocks.1.1.weight"]


def trainer(model, device="reference", optimizer=None):
    return mn.Trainer(model, mn.mse_loss, optimizer or mn.SGD(0.01), device)


def changed(model, before):
    return [name for name, value in model.state_dict().items() if not np.array_equal(value, before[name])]


def test_state_is_named_by_path_and_a_tied_weight_counts_once():
    net = Net()
    assert list(net.state_dict()) == [*PARAMETERS, "heads.out.weight", "calls"]
    assert [name for name, _ in net.named_parameters()] == PARAMETERS
    assert repr(net) == "Net(12 parameters)"


def test_modules_are_named_by_path_and_a_shared_one_stands_once():
    net = Net()
    net.again = net.blocks[0]
    names = ["", "blocks.0", "blocks.1", "blocks.1.0", "blocks.1.1", "heads.out"]
    assert [name for name, _ in net.named_modules()] == names
    assert net.modules()[:2] == [net, net.again]


def test_printing_shows_the_tree():
    net = Net()
    net.blocks[0].bias.freeze()
    net.stack = nn.Sequential(*(nn.Linear(30, 40) for _ in range(3)), nn.Linear(30, 40).freeze(), mn.relu)
    assert str(net).splitlines() == [
        "                                                                      trained  frozen",
        "Net                        gain (2,), calls () buffer                   3,730   1,242",
        "  blocks.0: Linear         weight (2, 2), bias (2,) frozen                  4       2",
        "  blocks.1: Sequential                                                      4",
        "    0: ReLU",
        "    1: Linear              weight (2, 2)                                    4",
        "  heads.out: Linear        weight = blocks.0.weight",
        "  stack: Sequential                                                     3,720   1,240",
        "    0-2: 3 x Linear, each  weight (40, 30), bias (40,)                  1,240",
        "    3: Linear              weight (40, 30) frozen, bias (40,) frozen            1,240",
        "    4: relu",
    ]


def test_a_printed_range_has_no_gap_and_a_name_no_control_character():
    net = nn.Module()
    net.a, net.b = [nn.ReLU(), None, nn.ReLU(), nn.ReLU()], {"\x1b[2J\n": nn.ReLU()}
    assert str(net).splitlines()[2:] == ["  a.0: ReLU", "  a.2-3: 2 x ReLU, each", r"  b.'\x1b[2J\n': ReLU"]


def test_a_function_in_a_record_of_settings_is_not_printed_as_a_layer():
    model = nn.Sequential(mn.relu)
    model.form = namedtuple("Form", "activation head")(mn.silu, nn.Linear(2, 2))
    assert "0: relu" in str(model) and "form.1: Linear" in str(model) and "silu" not in str(model)


def test_arrays_are_copied_in_and_out():
    given = np.ones(2, np.float32)
    net = Net()
    net.gain = nn.Parameter(given)
    given[0] = net.state_dict()["gain"][1] = 5
    assert net.gain.numpy().tolist() == [1, 1]
    net.load_state_dict({"gain": given}, strict=False)
    given[1] = 7
    assert net.gain.numpy().tolist() == [5, 1]


def test_program_sees_loaded_values(device):
    layer = nn.Linear(2, 2, bias=False)
    program = mn.compile(layer, device)
    for factor in (1, 3):
        layer.load_state_dict({"weight": factor * np.eye(2)})
        np.testing.assert_array_equal(program(X), factor * X)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda d: d.pop("gain"), "'gain' is missing"),
        (lambda d: d.update(extra=1), "'extra' is unexpected"),
        (lambda d: d.update(gain=np.zeros(3)), r"'gain' has shape \(3,\), not \(2,\)"),
        (lambda d: d.update(calls=0.5), "'calls' must be int32"),
        (lambda d: d.update({"heads.out.weight": Y}), "'heads.out.weight' and 'blocks.0.weight' are one tied weight"),
    ],
)
def test_a_failed_load_says_why_and_changes_nothing(edit, words):
    net, values = Net(), Net().state_dict()
    before = net.state_dict()
    edit(values)
    with pytest.raises(mn.Error, match=words):
        net.load_state_dict(values)
    assert not changed(net, before)


def test_a_tied_weight_loads_from_either_name():
    net, values = Net(), Net().state_dict()
    net.load_state_dict({name: value for name, value in values.items() if name != "blocks.0.weight"})
    assert not changed(net, values)


def test_freeze_and_unfreeze():
    net = Net().freeze()
    net.blocks[1].unfreeze()
    before = net.state_dict()
    trainer(net).step(X, Y)
    assert changed(net, before) == ["blocks.1.1.weight", "calls"]
    trainer(net.unfreeze()).step(X, Y)
    assert changed(net, before) == list(before)


@pytest.mark.slow_cases("gpu")
def test_a_copy_in_mid_training_is_equal_and_separate(device):
    net = Net()
    net.gain.freeze()
    training = trainer(net, device)
    training.step(X, Y)
    twin, values = copy.deepcopy(net), net.state_dict()
    training.step(X, Y)
    assert not changed(twin, values) and changed(net, values)
    assert twin.heads["out"].weight is twin.blocks[0].weight and twin.heads["out"].parent is twin
    trainer(twin, device).step(X, Y)
    assert not changed(twin, net.state_dict())


def test_biases_and_gains_do_not_decay():
    layers = [
        nn.Conv2d(2, 2, 1),
        nn.BatchNorm2d(2),
        nn.GroupNorm(1, 2),
        nn.LayerNorm(2),
        nn.RMSNorm(2),
        nn.Linear(2, 2),
    ]
    model = nn.Sequential(*layers, lambda x: x * 0)
    before = model.state_dict()
    trainer(model, optimizer=mn.AdamW(0.1, weight_decay=0.5)).step(*np.zeros((2, 2, 2, 2, 2)))
    assert [name for name in changed(model, before) if name.endswith(("weight", "bias"))] == ["0.weight", "5.weight"]


def test_buffer_takes_its_value_when_the_call_ends(device):
    a, b = nn.Buffer([1.0, 2.0]), nn.Buffer([3.0, 4.0])

    def swap(x):
        a.assign(b)
        b.assign(a + x)
        return a

    program = mn.compile(swap, device)
    assert [program(10.0).tolist() for _ in range(3)] == [[1, 2], [3, 4], [11, 12]]
    assert (a.numpy().tolist(), b.numpy().tolist()) == ([13, 14], [21, 22])


def test_layers_in_a_hand_built_graph_are_part_of_its_state():
    graph, layer = mn.Graph(), nn.Linear(2, 2, bias=False)
    graph.output("y", layer(graph.input("x", (2, 2))) + graph.parameter("b", [0, 0]))
    graph.load_state_dict({"b": [1, 2], "parameter.0": np.eye(2)})
    np.testing.assert_array_equal(mn.compile(graph, "reference")(x=X)["y"], X + np.float32([1, 2]))


def test_seed_sets_the_initial_values():
    def weights(seed):
        mn.seed(seed)
        return [nn.Linear(2, 2).weight.numpy().tolist() for _ in range(2)]

    first, second = weights(1)
    assert weights(1) == [first, second] and first != second and weights(2)[0] != first


def test_sequential_is_a_sequence():
    layers = [nn.Linear(2, 2), mn.relu, nn.Linear(2, 2)]
    model = nn.Sequential(*layers)
    assert list(model) == layers and len(model) == 3 and list(model[1:]) == layers[1:]
    for wrong in (layers, nn.ReLU):
        with pytest.raises(mn.Error, match="Sequential takes layers"):
            nn.Sequential(wrong)


def test_module_without_forward():
    with pytest.raises(mn.Error, match="Module has no forward"):
        mn.compile(nn.Module(), "reference")(X)
