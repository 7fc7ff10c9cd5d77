"""What a run keeps, and the folders and files that it refuses."""

import json

import pytest
from numpy.testing import assert_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import meganeura as mn
from meganeura.train.fit import loop
from tests.support import finish, start_python
from tests.train.fit.job import Model, X, Y, contents, events, figures, train

WRONG = X[:8], (Y[:8] + 1) % 3  # validation that gets worse with training


def kept(folder):
    return sorted(int(path.stem[5:]) for path in folder.glob("step-*.safetensors"))


def test_the_last_few_and_the_best_are_kept(tmp_path):
    history = train(tmp_path, steps=30, validation=WRONG, keep_checkpoints=2)
    assert min(history.validation, key=lambda x: x["loss"])["step"] == 5
    assert kept(tmp_path) == [5, 28, 30] and history.best_checkpoint == tmp_path / "step-00000005.safetensors"
    assert [x["step"] for x in events(tmp_path, "checkpoint") if x["best"]] == [5]
    mn.load_weights(model := Model(), tmp_path)
    assert_equal(model.state_dict(), train(None, steps=5).trainer.model.state_dict())
    mn.load_weights(model, tmp_path / "step-00000030.safetensors")
    assert_equal(model.state_dict(), history.trainer.model.state_dict())


def test_without_a_count_checkpoints_go_by_the_clock(tmp_path, monkeypatch):
    train(tmp_path / "seldom", checkpoint_every=None, validation=None)
    monkeypatch.setattr(loop, "_SAVE_SECONDS", 0)
    train(tmp_path / "often", checkpoint_every=None, validation=None)
    assert (kept(tmp_path / "seldom"), kept(tmp_path / "often")) == ([12], [10, 11, 12])


def test_the_format(tmp_path):
    train(tmp_path, ema=0.5)
    with safe_open(path := tmp_path / "step-00000012.safetensors", "numpy") as file:
        header = json.loads(file.metadata()["meganeura"])
    trained = [f"{layer}.{name}" for layer in ("first", "last") for name in ("weight", "bias")]
    kinds = "model", "m", "v", "average", "initial"
    assert set(load_file(path)) == {*(f"{kind}/{name}" for kind in kinds for name in trained), "model/seen", "run/loss"}
    assert (header["version"], header["ties"]) == (2, {"tied": "first.weight"})
    assert header["progress"] == {"steps": 12, "skipped": 0, "in_a_row": 0, "seed": 5}
    position = {"epoch": 2, "offset": 16, "examples": 40, "step_size": 8, "shuffled": True, "mark": 0}
    assert header["run"]["position"] == position
    trainer = mn.Trainer(Model(), mn.cross_entropy, device="reference")
    trainer.load(path)
    assert trainer.steps == 12


def newer(folder):
    path = folder / "step-00000012.safetensors"
    save_file({name: x.copy() for name, x in load_file(path).items()}, path, {"meganeura": '{"version": 3}'})


def all_cut_short(folder):
    for path in folder.glob("step-*"):
        path.write_bytes(path.read_bytes()[:100])


def of_a_trainer(folder):
    mn.Trainer(Model(), device="reference").save(folder / "step-00000013.safetensors")


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (None, {"resume": False}, "holds a run already"),
        (lambda folder: (folder / "events.jsonl").unlink(), {"resume": False}, "holds a run already"),
        (lambda folder: [x.unlink() for x in folder.glob("step-*")], {"resume": False}, "holds a run already"),
        (None, {"width": 4}, r"another model.*'model/first.weight' has shape \(8, 6\), not \(4, 6\)"),
        (None, {"optimizer": mn.Muon()}, "another model or optimizer.*Muon"),
        (None, {"ema": 0.9}, "'average/first.weight' is missing"),
        (None, {"data": (X[:30], Y[:30])}, "had 40 examples as its data, but now there is 30"),
        (newer, {}, "format version 3, but this meganeura reads up to 2"),
        (all_cut_short, {}, "no whole checkpoint.*step-00000012"),
        (of_a_trainer, {}, "no place in the data"),
    ],
)
def test_a_bad_folder_is_explained_and_nothing_is_overwritten(change, settings, message, tmp_path):
    train(tmp_path)
    if change:
        change(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(mn.Error, match=message):
        train(tmp_path, **{"resume": True, "steps": 20} | settings)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda x: x[:-1],
        lambda x: b"",
        lambda x: x[:-40] + b"?" + x[-39:],
        lambda x: x.replace(b": 12,", b": 11,"),
        lambda x: b"\xff" * 8 + x[8:],
    ],
    ids=["cut short", "empty", "a byte of a tensor", "a digit of the header", "a header past the end"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path):
    whole, logged = train(tmp_path, validation=None), figures(tmp_path)
    path = tmp_path / "step-00000012.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="step-00000012.*Going back to step 8"):
        resumed = train(tmp_path, validation=None, resume=True)
    assert resumed.loss == whole.loss and figures(tmp_path) == logged and path.with_suffix(".damaged").exists()


def test_a_checkpoint_alone_is_enough(tmp_path):
    train(tmp_path / "old", steps=6, validation=None)
    (tmp_path / "new").mkdir()
    (tmp_path / "old/step-00000006.safetensors").rename(tmp_path / "new/step-00000006.safetensors")
    assert train(tmp_path / "new", resume=True).loss == train(None).loss


def test_a_live_run_keeps_others_out(tmp_path):
    with start_python("tests/train/fit/job.py", tmp_path, json.dumps({"pause": 600})) as live:
        try:
            live.stdout.readline()
            before = contents(tmp_path)
            for resume in True, False:
                with pytest.raises(mn.Error, match="in use by a run that is still going"):
                    train(tmp_path, resume=resume)
            assert contents(tmp_path) == before
        finally:
            live.kill()
    assert train(tmp_path, resume=True).loss == train(None).loss
    assert [x["step"] for x in events(tmp_path, "step")] == list(range(1, 13))


@pytest.mark.parametrize(("most_bytes", "file"), [(4000, "step-00000008"), (1300, "events.jsonl")])
@pytest.mark.posix
def test_a_full_disk_leaves_the_last_checkpoint_good(most_bytes, file, tmp_path):
    whole = train(None, validation=None, width=64)
    status, output = finish(
        start_python(
            "tests/train/fit/job.py", tmp_path, json.dumps({"most_bytes": most_bytes, "validation": None, "width": 64})
        )
    )
    assert status == 1 and "cannot write" in output.splitlines()[-1] and file in output.splitlines()[-1], output
    assert sorted(contents(tmp_path)) == ["events.jsonl", "step-00000004.safetensors"]
    assert train(tmp_path, resume=True, validation=None, width=64).loss == whole.loss
    assert [x["step"] for x in events(tmp_path, "step")] == list(range(1, 13))


def test_a_mistake_before_the_first_step_leaves_the_folder_free(tmp_path):
    with pytest.raises(mn.Error, match="outside the range"):
        train(tmp_path, data=(X, Y + 5))
    assert train(tmp_path).reason == "finished"


def test_other_mistakes(tmp_path):
    (tmp_path / "file").touch()
    train(tmp_path / "run")
    save_file({"w": X}, tmp_path / "exported", {"meganeura": "1"})  # as by save_pretrained
    for attempt, message in [
        (lambda: train(tmp_path / "file"), "cannot use .*file as a run's folder"),
        (lambda: train(7), "name of a run's folder, not int"),
        (lambda: train(None, resume=True), "pass run_dir="),
        (lambda: train(tmp_path / "a", callbacks=[lambda run: run.state.update(x={1})]), "run.state must be JSON"),
        (lambda: mn.load_weights(Model(), tmp_path), "holds no checkpoint"),
        (lambda: mn.load_weights(Model(), tmp_path / "exported"), "is not a checkpoint"),
        (lambda: mn.load_weights(Model(4), tmp_path / "run"), "of another model"),
        (lambda: mn.load_weights(Model(), tmp_path / "run", averaged=True), "no moving average"),
    ]:
        with pytest.raises(mn.Error, match=message):
            attempt()
