import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import meganeura as mn
from meganeura import nn
from tests.support import GPU

BATCHES = np.random.default_rng(0).standard_normal((6, 4, 3))


class Model(nn.Module):
    """Has a bit of every kind of state."""

    def __init__(self, width=3):
        self.layer = nn.Linear(3, width)
        self.tied = self.layer.weight
        self.calls, self.odd = nn.Buffer(0), nn.Buffer([False])

    def forward(self, x):
        self.calls.assign(self.calls + 1)
        self.odd.assign(~self.odd)
        return mn.mse_loss(mn.dropout(self.layer(x), 0.5) @ self.tied, x)


def trainer_of(model, device="reference", seed=3):
    optimizer = mn.AdamW(mn.warmup_cosine(0.1, 2, 6))
    return mn.Trainer(model, optimizer=optimizer, device=device, clip_norm=1.0, seed=seed)


def run(trainer, batches):
    return [float(trainer.step(batch)) for batch in batches]


def test_same_seed_same_bits(device):
    def result(seed):
        mn.seed(0)
        trainer = trainer_of(Model(), device, seed)
        return run(trainer, BATCHES), trainer.model.state_dict()

    first = result(1)
    assert_equal(result(1), first)
    assert result(2)[0] != first[0]


def test_continues_with_the_same_bits(device, tmp_path):
    first = trainer_of(Model(), device)
    run(first, [*BATCHES[:2], BATCHES[2] * np.nan])
    first.save(tmp_path / "saved")
    losses, state = run(first, BATCHES[3:]), first.model.state_dict()
    for trainer in trainer_of(Model(), device, seed=9), first:
        trainer.load(str(tmp_path / "saved"))
        assert (trainer.steps, trainer.skipped) == (3, 1)
        assert run(trainer, BATCHES[3:]) == losses
        assert_equal(trainer.model.state_dict(), state)
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]


def test_continues_on_the_other_device(device, tmp_path):
    first, second = trainer_of(Model(), device), trainer_of(Model(), {"cpu": GPU, GPU: "cpu"}[device])
    run(first, BATCHES[:3])
    first.save(tmp_path / "first")
    second.load(tmp_path / "first")
    second.save(tmp_path / "second")
    assert_equal(load_file(tmp_path / "second"), load_file(tmp_path / "first"))
    assert_allclose(run(second, BATCHES[3:]), run(first, BATCHES[3:]), rtol=1e-5)


def test_a_function_is_loaded_at_once(tmp_path):
    """Else the second trainer's load would undo the first one's next step."""

    def pair():
        a, b = nn.Linear(3, 3), nn.Linear(3, 3)
        trainers = [
            mn.Trainer(lambda x: mn.mse_loss(b(a(x)), x), device="reference", params=part.parameters())
            for part in (a, b)
        ]
        return nn.Sequential(a, b), trainers

    def train(trainers):
        return [float(trainer.step(x=batch)) for batch in BATCHES for trainer in trainers]

    model, trainers = pair()
    train(trainers)
    for generation in range(2):  # a trainer that was loaded can be saved again
        for i, trainer in enumerate(trainers):
            trainer.save(tmp_path / f"{generation}-{i}")
        twin, twins = pair()
        for i, trainer in enumerate(twins):
            trainer.load(tmp_path / f"{generation}-{i}")
        assert_equal(twin.state_dict(), model.state_dict())
        assert_allclose(train(twins), train(trainers), rtol=1e-6)
        model, trainers = twin, twins


@pytest.mark.parametrize("as_graph", [False, True])
def test_a_parameter_of_the_loss_is_loaded(as_graph, tmp_path):
    def make():
        scale, layer = nn.Parameter(1.0), nn.Linear(3, 3)
        model = mn.trace(layer, BATCHES[0]) if as_graph else layer
        return scale, mn.Trainer(model, lambda y, t: mn.mse_loss(y * scale, t), device="reference")

    (scale, trainer), (twin_scale, twin) = make(), make()
    trainer.step(BATCHES[0], BATCHES[1])
    trainer.save(tmp_path / "saved")
    twin.load(tmp_path / "saved")
    assert twin_scale.numpy() == scale.numpy() != 1


def test_each_parameter_keeps_its_own_count_of_updates(tmp_path):
    first, second = trainer_of(Model()), trainer_of(Model())
    first.model.layer.bias.freeze()
    run(first, BATCHES[:2])
    first.model.layer.bias.unfreeze()
    run(first, BATCHES[2:3])
    first.save(tmp_path / "saved")
    second.load(tmp_path / "saved")
    assert_allclose(run(second, BATCHES[3:]), run(first, BATCHES[3:]), rtol=1e-6)


def test_graph_with_an_awkward_name_saved_before_any_step(tmp_path):
    def make(value):
        g = mn.Graph()
        g.output("loss", g.parameter('a"b</script>*/ (x)', value) ** 2)
        return mn.Trainer(g, device="reference")

    make(3).save(tmp_path / "saved")
    trainer = make(0)
    trainer.load(tmp_path / "saved")
    assert float(trainer.step()) == 9


def other(trainer):
    def write(path):
        run(made := trainer(), BATCHES[:1])
        made.save(path)

    return write


def with_header(**changes):
    def write(path):
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["meganeura"])
        arrays = {name: array.copy() for name, array in load_file(path).items()}
        save_file(arrays, path, {"meganeura": json.dumps(header | changes)})

    return write


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "cannot read"),
        (lambda path: (path.unlink(), path.mkdir()), "is a folder"),
        (lambda path: path.write_bytes(b""), "cannot read"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "cannot read"),
        (lambda path: path.write_text("not a checkpoint"), "cannot read"),
        (lambda path: save_file({"w": np.ones(2)}, path), "not a checkpoint"),
        (with_header(version=99), "version 99"),
        (with_header(updates={"layer.bias": "many"}), "does not match its checksum"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x07"), "does not match its checksum"),
        (other(lambda: trainer_of(Model(4))), r"another model.*has shape \(4, 3\), not \(3, 3\)"),
        (
            other(lambda: mn.Trainer(Model(), optimizer=mn.SGD(1), device="reference")),
            r"it has the moments \(\), but AdamW",
        ),
    ],
)
def test_a_bad_file_is_explained_and_changes_nothing(damage, message, tmp_path):
    trainer = trainer_of(Model())
    run(trainer, BATCHES[:1])
    trainer.save(tmp_path / "bad")
    damage(tmp_path / "bad")
    run(trainer, BATCHES[1:2])
    trainer.save(tmp_path / "before")
    with pytest.raises(mn.Error, match=message) as error:
        trainer.load(tmp_path / "bad")
    assert str(tmp_path / "bad") in str(error.value)
    trainer.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_a_function_refuses_another_model_at_once(tmp_path):
    small, large = Model(), Model(4)
    other(lambda: trainer_of(lambda x: small(x)))(tmp_path / "saved")
    trainer = trainer_of(lambda x: large(x))
    with pytest.raises(mn.Error, match="another model"):
        trainer.load(tmp_path / "saved")
    run(trainer, BATCHES[:1])
    assert trainer.steps == 1


def test_a_checkpoint_is_as_readable_as_any_other_file(tmp_path):
    (tmp_path / "other").touch()
    trainer_of(Model()).save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_mode == (tmp_path / "other").stat().st_mode


def test_a_failed_save_is_explained_and_leaves_nothing(tmp_path):
    (tmp_path / "folder").mkdir()
    for path in tmp_path / "missing" / "saved", tmp_path / "folder":
        with pytest.raises(mn.Error, match="cannot write the checkpoint"):
            trainer_of(Model()).save(path)
    assert [path.name for path in tmp_path.rglob("*")] == ["folder"]
