"""What each op and kernel works for, and what became of the ops of the differentiated graph."""

import json
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura import nn
from meganeura.egraph.rules import explanations, own_commands, read_rules
from meganeura.inspect.origins import summary_of
from meganeura.resources import resource
from tests.egraph.rule_files import ALL_RULES

X = np.ones((32, 8))


class Block(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        return self.down(mn.tanh(self.up(x)))


class Net(nn.Module):
    def __init__(self):
        self.blocks = [Block() for _ in range(3)]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def last(self, x):
        return self.blocks[2](x)


@cache
def stepped():
    trainer = mn.Trainer(Net(), mn.mse_loss, device="cpu", clip_norm=1.0)
    trainer.step(X, X)
    return trainer


def called(function, *arrays, device="cpu"):
    (program := mn.compile(function, device))(*arrays)
    return program


def loaded(program, stage="fused"):
    return json.loads(program.dump("json", stage))


def modules_of(op, function, *arrays):
    ops = loaded(called(function, *arrays, device="reference"), "traced")["graph"]["ops"]
    return [x["module"] for x in ops if x["op"] == op]


def test_each_layer_has_its_products_and_its_update():
    document = loaded(stepped())
    ops, layers = document["graph"]["ops"], [f"blocks.{i}.{name}" for i in range(3) for name in ("up", "down")]
    leads = [ops[kernel["lead"]] for kernel in document["kernels"]]
    expected = Counter((x, purpose) for x in layers for purpose in ("forward", "gradient", "gradient"))
    expected["blocks.0.up", "gradient"] = 1  # the batch needs none
    assert Counter((x["module"], x["purpose"]) for x in leads if x["op"] == "matmul") == expected
    for kernel, lead in zip(document["kernels"], leads):
        for result in (document["graph"]["results"][i] for i in kernel["results"]):
            assert result["kind"] != "parameter" or (lead["module"], lead["purpose"]) == (result["name"], "update")


@pytest.mark.parametrize("stage", ["differentiated", "simplified", "fused", "scheduled"])
def test_the_text_says_what_each_line_is_for(stage):
    text = stepped().dump(stage=stage)
    for work in "forward of 'blocks.1.up'", "gradient of 'blocks.1.up'", "update of 'blocks.1.up.weight'":
        assert f", {work}\n" in text


def test_the_profile_says_what_each_kernel_is_for():
    profile = stepped().profile(runs=1)
    products = [(x.module, x.purpose) for x in profile.kernels if x.what.startswith("matmul")]
    assert products[:2] == [("blocks.0.up", "forward"), ("blocks.0.down", "forward")]
    timed = [replace(x, seconds=float(x.module.endswith(("up", "up.weight")))) for x in profile.kernels]
    _, layers, kernels = str(replace(profile, kernels=timed)).split("\n\n")
    assert "forward of 'blocks.*.up'" in kernels and "update of 'blocks.*.up.weight'" in kernels
    name, *shares, whole = layers.splitlines()[1].split()
    assert (name, whole) == ("blocks.*.up", "100.0%") and "0.0%" not in shares
    events = json.loads(profile.trace())["traceEvents"]
    assert ("blocks.2.down", "gradient") in {(x["args"].get("module"), x["args"].get("purpose")) for x in events}


def test_a_summary_has_stars_only_where_numbers_differ():
    works = [("forward", "a.0.b2.1"), ("forward", "a.3.b2.1"), ("gradient", ""), ("update", "a"), ("update", "b")]
    assert summary_of(works) == "forward of 'a.*.b2.1', gradient and 2 more"


def test_paths_from_a_method_and_from_a_closure():
    net = Net()
    assert modules_of("matmul", net.last, X) == ["blocks.2.up", "blocks.2.down"]
    assert modules_of("tanh", lambda x: mn.tanh(net(x)), X) == [*(f"Net.blocks.{i}" for i in range(3)), ""]


def test_an_error_leaves_no_path_behind():
    with pytest.raises(mn.Error, match="Linear"):
        called(Net(), np.ones(3), device="reference")
    assert modules_of("exp", mn.exp, X) == [""]


def test_paths_in_a_pytorch_module():
    inner = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(8, 8)))
    assert modules_of("matmul", inner, X) == ["0", "1.1"]
    assert modules_of("matmul", nn.Sequential(nn.Linear(8, 8), mn.from_torch(inner)), X) == ["0", "1.0", "1.1.1"]


def test_ops_that_transposes_move_past_keep_their_modules():
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3))
    document = loaded(called(model, np.ones((2, 4, 8, 8))))
    [tanh] = (x for x in document["graph"]["ops"] if x["op"] == "tanh")
    old = document["before"]["ops"][tanh["ancestor"]]
    assert (tanh["module"], old["op"], old["fate"]) == ("1", "tanh", "rewritten")
    assert "transpose-past-unary" in old["by"]


@pytest.mark.parametrize("stage", ["simplified", "fused"])
def test_before_is_the_differentiated_graph_with_its_fates(stage):
    document = loaded(stepped(), stage)
    before, after = document["before"]["ops"], document["graph"]["ops"]
    assert [x["op"] for x in before] == [x["op"] for x in loaded(stepped(), "differentiated")["graph"]["ops"]]
    transposes = [x for x in before if x["op"] == "transpose"]
    assert len(transposes) > 12 and "transpose" not in {x["op"] for x in after}
    for x in transposes:
        assert x["fate"] == "removed" and all(rule.startswith("transpose-") for rule in x["by"])
        assert x["by"] or x["equal"] is not None
    first, *others = (x["by"] for x in transposes if x["purpose"] == "forward")
    assert first == ["transpose-into-right"]  # the other layers' are also transposed back for their inputs' gradients
    assert others == [["transpose-into-right", "transpose-nothing", "transpose-transpose"]] * 5
    assert {x.get("fate") for x in before if x["op"] == "matmul"} <= {None, "rewritten"}
    for i, old in enumerate(before):
        heirs = [(x["op"], x["shape"]) for x in after if x.get("ancestor") == i]
        if "fate" not in old and old["inputs"]:
            assert (old["op"], old["shape"]) in heirs
        assert not (heirs and old.get("fate") == "removed")
    words = {rule["name"]: rule["words"] for rule in document["rules"]}
    assert words["transpose-into-right"] == "a @ b.T reads b transposed"


def test_a_formula_that_was_recognised_is_marked_as_it_was_written():
    def model(x):
        h = mn.dropout(mn.tanh(x), 0.5)
        return h / (1 + mn.exp(-h))

    document = loaded(called(model, X), "differentiated")
    [silu] = (x for x in document["graph"]["ops"] if x["op"] == "silu")
    marked = {x["op"]: x for x in document["before"]["ops"] if "fate" in x}
    expected = {"neg": "removed", "exp": "removed", "add": "removed", "div": "rewritten"}
    assert {name: x["fate"] for name, x in marked.items()} == expected
    assert all(set(x["by"]) & set(silu["rules"]) for x in marked.values())


def test_each_of_several_ops_with_one_value_gets_its_own_rule():
    def gradient(x):
        return mn.grad(mn.sin(x).sum(), [x])[0] + mn.cos(x)

    before = loaded(called(gradient, X))["before"]["ops"]
    [product] = (x for x in before if x["op"] == "mul")
    assert product["fate"] == "removed" and "mul-one" in product["by"] and before[product["equal"]]["op"] == "cos"
    assert not any("reshape" in rule for rule in product["by"])
    first, second = (x for x in before if x["op"] == "cos")
    assert "fate" not in first and (second["fate"], second["by"], before[second["equal"]]) == ("removed", [], first)


def test_every_rule_that_a_dump_can_name_has_words():
    recorded = {
        command.rule.name
        for path in resource("rewrites").glob("*.egg")
        for command in own_commands(path.name, True)
        if hasattr(command, "rule") and path.name != "fusion.egg" and "(made " in str(command)
    }
    fusing = {x.name for x in ALL_RULES if x.name.startswith(("fuse-", "store-", "recompute"))}
    named = recorded | fusing - {"fuse-operand"}
    assert len(named) > 150 and [name for name in named if explanations()[name].words.startswith("(rule")] == []


def test_a_users_rule_is_explained_by_its_comment_or_by_itself(tmp_path):
    rule = '(rewrite (Unary "exp" (Unary "log" x)) x)'
    (tmp_path / "own.egg").write_bytes(f"\ufeff; Of mine\r\n\r\n;; x is\r\n; positive\r\n{rule}\r\n{rule}".encode())
    found = explanations(read_rules(tmp_path / "own.egg"))
    assert (found["own.egg:5"].words, found["own.egg:6"].words) == ("x is positive", rule)
