import re
import shutil
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

import meganeura as mn
from meganeura.cli import demo, drawing, main, report
from tests.train.fit.job import contents, events, train

SMALL = "--layers 1 --width 16 --heads 2 --context 16 --device reference --sample 0 --watch-every 0"


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs one in a folder that holds text.txt, and gives what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "text.txt").write_text(topics["assignment"], encoding="utf-8")

    def run(words, *more):
        main([*words.split(), *more])
        return capsys.readouterr().out

    return run


def test_train_resume_generate_and_report(command, tmp_path):
    options = "--device cpu --steps 150 --lr 0.01 --validate-every 100 --sample 20 --watch-every 50"
    output = command(f"train text.txt {SMALL} {options}")
    first, held_out = map(float, re.search(r"150 steps: loss (\S+) ->.*best held-out loss (\S+);", output).groups())
    assert first > 4 and held_out < 3.2 and "step 100: held-out loss" in output
    assert [len(x["text"]) for x in events("run", "sample")] == [28, 28]
    assert "from step 150" in command("train --resume --steps 160 --device cpu")
    assert [x["step"] for x in events("run", "step")] == list(range(1, 161))

    model, characters = (
        mn.models.GPT(len(set(topics["assignment"])), 16, 16, 1, 2),
        mn.data.Characters(topics["assignment"]),
    )
    mn.load_weights(model, "run")
    expected = characters.decode(model.generate(characters.encode("The "), 30, temperature=0.8, top_k=5, device="cpu"))
    assert command("generate run --tokens 30 --top-k 5 --device cpu --prompt", "The ") == f"The {expected}\n"
    assert command("report run").strip() == "run/report.png"
    assert (tmp_path / "run/report.png").read_bytes().startswith(b"\x89PNG")


def test_a_run_without_validation_shows_its_progress_in_a_file_and_in_tensorboard(command, tmp_path):
    first, *lines, _ = command(f"train text.txt {SMALL} --steps 20 --validation-batches 0 --tensorboard").splitlines()
    assert re.fullmatch(r"GPT\([\d,]+ parameters\) on [\d,]+ tokens, on reference", first)
    assert lines == [f"step {x['step']}: loss {x['loss']:.4f}" for x in events("run", "step")[1::2]]
    assert [path for path in (tmp_path / "run/tensorboard").iterdir() if b"train/loss" in path.read_bytes()]


@pytest.mark.parametrize("count", [100, 128, 199, 250, 1001])
def test_a_curve_is_smoothed_evenly(count):
    gaps = np.diff(drawing.means([(step, 1.0) for step in range(count)])[:, 0])
    assert 49 <= len(gaps) < 100 and len(set(gaps[:-1])) == 1


def test_a_config_file_as_windows_saves_it_equals_the_flags(command, tmp_path):
    (tmp_path / "configs").mkdir()
    lines = ['data = "../text.txt"', "steps = 99", "batch-size = 4", "clip_norm = 2", 'run_dir = "filed"']
    (tmp_path / "configs/a.toml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    command(f"train --config configs/a.toml {SMALL} --steps 3 --validation-batches 0")
    command(f"train text.txt {SMALL} --steps 3 --validation-batches 0 --batch-size 4 --clip-norm 2")
    assert [x["loss"] for x in events("configs/filed", "step")] == [x["loss"] for x in events("run", "step")]


@pytest.mark.slow
def test_a_mamba_on_shards(command):
    mn.data.write_shards("shards", [np.arange(3000) % 7], 1000)
    command(
        "train shards --model mamba --layers 1 --width 16 --context 8 --steps 60 --lr 0.02 --device cpu --watch-every 0"
    )
    assert command("generate run --tokens 5 --temperature 0 --device cpu --prompt", "3 4") == "3 4 5 6 0 1 2\n"


MODELS = """
import meganeura as mn
print("noise")
net = mn.nn.Linear(3, 2)
def make():
    g = mn.Graph()
    g.output("loss", (g.input("x", (4,)) * g.parameter("w", 1.0)).sum())
    return g
def broken(x):
    return x.nothing
"""


def test_dump(command, tmp_path):
    (tmp_path / "models.py").write_text(MODELS)
    forward = command("dump models.py:net --input 4x3 --device cpu")
    (program := mn.compile(mn.nn.Linear(3, 2), "cpu"))(np.zeros((4, 3)))
    assert forward.count("kernel") == program.dump().count("kernel") and "noise" not in forward
    assert "m of weight" in command("dump models.py:net --input 4x3 --input 4:int32 --loss cross_entropy --device cpu")
    command("dump models.py:make --stage traced --device cpu -o step.dot")
    assert (tmp_path / "step.dot").read_text().startswith("digraph")


@pytest.mark.slow
def test_the_demo_stops_in_time_and_leaves_no_file(command, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS", 0)
    output = command("demo --device cpu")
    assert re.match(r"GPT\([\d,]+ parameters\) on [\d,]+ characters", output)
    assert re.search(r"^1 steps in .* on cpu: .*\n\nThe .{300}\n\nTo train", output, re.M | re.S)
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required"),
        ("trian", "invalid choice"),
        ("train", "name the text files"),
        ("train missing.txt", "cannot read .*missing.txt"),
        ("train text.txt --step 5", "unknown argument --step; did you mean '--steps'"),
        ("train text.txt --steps many", "invalid int value"),
        ("train text.txt --steps 0", "steps must be at least 1"),
        ("train text.txt --lr nan", "lr must be at least 0"),
        ("train text.txt --context 99999", "context of 99999 needs"),
        ("train text.txt --context 4000", "too few to hold out"),
        ("train text.txt --heads 3", "heads=3 must divide[^(]*$"),
        ("train text.txt --lr inf", "peak rate must be at least 0 and finite, not inf"),
        ("train text.txt --vocabulary 5", "vocabulary is for shards"),
        ("train --resume", "run holds no run of this command"),
        ("train text.txt --model mamba --heads 2", "heads does not apply to a Mamba"),
        ("train text.txt --lora 4", "name one with --from"),
        ("train text.txt a.bin", "all text files, or all shards"),
        ("train --config typo.toml", "typo.toml: unknown key 'batchsize'; did you mean 'batch_size'"),
        ("train --config type.toml", "type.toml: steps must be a whole number, not '5'"),
        ("train --config torn.toml", "torn.toml is not TOML.*line 1"),
        ("generate .", "holds no checkpoint"),
        ("generate text.txt", "cannot read the checkpoint"),
        ("report .", "cannot read events.jsonl"),
        ("report text.txt", "line 1, is not an event"),
        ("report newer.jsonl", "schema version 2"),
        ("report lacking.jsonl", "lacks or misstates"),
        ("compare lacking.jsonl", "required: RUN"),
        ("compare lacking.jsonl newer.jsonl", "lacks or misstates 'loss'"),
        ("compare a b -o c.txt", "must end in .png"),
        ("train text.txt --stop-behind 2", "name one with --compare-with"),
        ("dump models.py", "FILE.py:NAME"),
        ("dump none.py:net", "no file none.py"),
        ("dump models.py:nett", "did you mean 'net'"),
        ("dump models.py:net", "--input 32x784"),
        ("dump models.py:net --input 3y", "not a shape"),
        ("dump models.py:broken --input 3", "models.py:10: AttributeError"),
        ("dump typo.toml:x", "typo.toml defines no"),
        ("dump torn.toml:x", "SyntaxError"),
    ],
)
def test_a_mistake_gives_one_line_and_a_status(words, message, command, tmp_path, capsys):
    files = {"typo.toml": "batchsize = 4", "type.toml": "steps = '5'", "torn.toml": "steps = \n", "models.py": MODELS}
    files |= {"newer.jsonl": '{"kind": "run_start", "schema": 2}\n', "lacking.jsonl": '{"kind": "step"}\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SystemExit) as exit:
        command(words)
    [line] = [line for line in capsys.readouterr().err.splitlines() if line != "noise"]
    assert exit.value.code in (1, 2) and re.search(message, line), line
    assert not (tmp_path / "run").exists()


def test_a_run_that_stays_behind_is_ended_and_goes_on(command):
    options = f"text.txt {SMALL} --steps 6 --validate-every 2 --validation-batches 1"
    command(f"train {options} --lr 0.01 --run-dir other")
    watching = "--watch-every 2 --watch-tokens 3 --compare-with other --stop-behind 2"
    assert re.search("4 steps: .*stayed behind", command(f"train {options} --lr 1e-5 {watching}"), re.DOTALL)
    assert "6 steps" in command("train --resume --stop-behind 0 --device reference")
    assert [x["step"] for x in events("run", "compare") if x["phase"] == "validation"] == [2, 4, 6]
    assert [x["step"] for x in events("run", "drift") if "token_id" in x] == [2] * 3 + [4] * 3 + [6] * 3
    table = command("compare other run")
    assert re.search(r"^lr +0.01 +1e-05$", table, re.MULTILINE) and "run_dir" not in table
    shutil.rmtree("other")
    assert "7 steps" in command("train --resume --steps 7 --device reference --compare-with", "")


def test_a_resumed_run_keeps_its_shape(command, capsys):
    command(f"train text.txt {SMALL} --steps 3 --validation-batches 0 --batch-size 4 --clip-norm 2")
    before = contents("run")
    with pytest.raises(SystemExit):
        command("train --resume --heads 4")
    assert "has heads 2, not 4" in capsys.readouterr().err and contents("run") == before


def test_a_run_resumes_with_its_settings_from_whatever_is_left(command, tmp_path):
    command(f"train text.txt {SMALL} --steps 3 --batch-size 4 --validation-batches 1 --clip-norm 2")
    losses = [x["loss"] for x in events("run", "step")]
    for path in (tmp_path / "run").glob("step-*"):  # as after a kill before the first checkpoint
        path.unlink()
    command("train --resume --device reference")
    assert [x["loss"] for x in events("run", "step")] == losses
    (tmp_path / "run/events.jsonl").unlink()
    assert "3 steps" in command("train --resume --device reference --batch-size 8")  # it holds out the same


def test_the_report_shows_the_logs_figures_and_keeps_names_as_text(tmp_path):
    history = train(folder := tmp_path / r"$\no{$", watch_every=6, device="reference")
    norms = [x["grad_norm"] for x in events(folder, "step")]
    with (folder / "events.jsonl").open("a") as file:
        file.write('{"kind": "step", "t": 1')
    figure = report.draw(folder)
    figure.savefig(tmp_path / "report.svg")
    loss, grads = figure.subfigs[0].axes[0], figure.subfigs[1].axes[0]
    assert loss.lines[0].get_ydata() == pytest.approx(history.loss)
    assert list(loss.lines[-1].get_ydata()) == [x["loss"] for x in history.validation]
    assert [label.get_text() for label in grads.get_yticklabels()] == ["first", "last"]
    assert np.linalg.norm(grads.collections[0].get_array(), axis=0) == pytest.approx(norms[5::6], rel=1e-5)
