"""Choosing a card, and what is said when there is none, it is full, or it fails."""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import meganeura as mn
from meganeura import resources, runtime
from meganeura.cli import main
from meganeura.runtime import open_device
from meganeura.runtime.cuda import backend, driver, has_card
from meganeura.runtime.cuda.branches import branches
from tests.cuda.interpreter import CARD, InterpretedContext
from tests.support import assert_close, assert_same_bits, run_python
from tests.train.fit import job

CARDS = [CARD._replace(name="old", capability=75), *(CARD._replace(number=i, name=f"card {i}") for i in (1, 2))]


@pytest.fixture
def cards(monkeypatch):
    found = list(CARDS)
    for module in backend, runtime.cuda:
        monkeypatch.setattr(module, "cards", lambda: found)
    monkeypatch.setattr(backend, "Context", InterpretedContext)
    monkeypatch.setattr(runtime.cuda, "has_card", lambda: True)
    monkeypatch.setattr(runtime._wgpu(), "has_hardware", lambda: False)
    runtime._warn_of_idle.cache_clear()
    return found


def test_cards_by_number_and_by_rank(cards, capsys):
    assert [open_device(x).name for x in ("auto", "cuda", "cuda:2")] == [f"cuda (card {i})" for i in (1, 1, 2)]
    assert [open_device("cuda", adapter=rank).context.card.number for rank in range(3)] == [1, 2, 1]
    assert open_device("cuda:1", adapter=1) is open_device("cuda")
    with pytest.raises(mn.Error, match=r'old has compute capability 7\.5, .* needs 8\.0; use device="gpu"'):
        open_device("cuda:0")
    with pytest.raises(mn.Error, match=r"no card cuda:3; `meganeura devices` lists the 3"):
        open_device("cuda:3")
    main(["devices"])
    listed = capsys.readouterr().out
    assert "7.5, too old)\ncuda:1 card 1 (8 GiB" in listed and "auto   cuda (card 1)" in listed and "gpu:0 " in listed


def test_adapters_by_number():
    assert open_device("gpu:0") is open_device("gpu")
    with pytest.raises(mn.Error, match="no adapter gpu:9"):
        open_device("gpu:9")


@pytest.mark.parametrize("name", ["cuda:", "cuda:-1", "cpu:0", "cuda:٣", "CUDA", "cuda:0\n"])
def test_other_names_are_refused(name):
    with pytest.raises(mn.Error, match="unknown device"):
        open_device(name)


def test_one_warning_where_a_card_lies_idle(cards, monkeypatch):
    monkeypatch.setattr(backend, "cards", driver._started.__wrapped__)
    monkeypatch.setattr(resources, "installed_version", lambda name: "3.5.1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [open_device("auto").name for _ in range(2)] == ["cpu"] * 2
    assert len(caught) == 1 and "runs on the CPU" in str(caught[0].message) and "pip install" in str(caught[0].message)


def test_a_missing_driver(cuda, monkeypatch):
    def fail(_):
        raise RuntimeError("Failed to dlopen libcuda.so.1")

    monkeypatch.setattr(driver, "imported", lambda _: SimpleNamespace(cuInit=fail))
    with pytest.raises(mn.Error, match=r"libcuda.so.1\) was not found. Install it, or start the container with --gpus"):
        driver._started.__wrapped__()


FAULT = """
import sys, meganeura as mn
from meganeura.runtime import open_device
from meganeura.runtime.cuda import driver
from tests.cuda import interpreter
from tests.train.fit import job
if not driver.has_card():
    from meganeura.runtime.cuda import backend
    backend.cards, backend.Context = lambda: [interpreter.CARD], interpreter.InterpretedContext
class Fault(mn.Callback):
    def on_step(self, run):
        if run.step == 6 and driver.has_card():
            launcher = run.trainer._last.executable.launchers[0]
            launcher.chunks[-1].address = 2**46
            launcher.bind(launcher.chunks)
        elif run.step == 6:
            from cuda.bindings.driver import CUresult
            context = open_device("cuda").context
            context.run = context.read = lambda *_: driver.checked((CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,))
try:
    job.train(sys.argv[1], device="cuda", callbacks=[Fault()])
except mn.Error as error:
    print("error:", error)
"""


def test_a_fault_in_a_kernel_is_an_error_and_leaves_the_checkpoint(cuda, tmp_path):
    output = run_python("-c", FAULT, tmp_path / "broken")
    assert "error: a kernel failed on the card (illegal address)" in output and "resume the run" in output
    resumed, whole = (job.train(tmp_path / x, device=cuda, resume=x == "broken").trainer for x in ("broken", "whole"))
    assert_same_bits(resumed.model.state_dict().values(), whole.model.state_dict().values())


def test_a_full_card_is_an_error_and_stays_usable(cuda):
    if has_card():
        with pytest.raises(mn.Error, match=r"iB free, and [\d,.]+ GiB more are needed; use a smaller batch"):
            open_device(cuda).allocate(2**41)
    from cuda.bindings.driver import CUresult

    with pytest.raises(mn.Error, match="out of memory; use a smaller batch"):
        driver.checked((CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    assert mn.compile(lambda x: x + 1, cuda)(1.0) == 2


def test_a_run_moves_between_devices_and_precisions(cuda, tmp_path):
    places = [{"device": cuda, "precision": "bfloat16"}, {"device": "cpu"}, {"device": cuda}]
    for i, place in enumerate(places):
        history = job.train(tmp_path / "moved", steps=4 * (i + 1), resume=i > 0, **place)
    assert_close(history.loss, job.train(tmp_path / "still").loss, 0.02)


@pytest.mark.parametrize("optimizer", [mn.AdamW, mn.Muon])
@pytest.mark.slow_cases("Muon")
def test_an_update_on_the_cpu_beside_rounded_products(optimizer, cuda, rng):
    batch, losses = (rng.normal(size=(16, 24)), rng.integers(0, 16, 16)), []
    for on_cpu in (), ["optimizer"]:
        mn.seed(0)
        model = mn.nn.Sequential(mn.nn.Linear(24, 32), mn.nn.Tanh(), mn.nn.Linear(32, 32), mn.nn.Linear(32, 16))
        trainer = mn.Trainer(model, mn.cross_entropy, optimizer(0.02), cuda, on_cpu=on_cpu, precision="bfloat16")
        losses.append(np.array([float(trainer.step(*batch)) for _ in range(3)]))
    assert_close(*losses, 2e-3)


@pytest.mark.parametrize("seed", range(20))
def test_branches_order_all_launches_that_share_memory(seed):
    chance = random.Random(seed)
    launches = [[(chance.randrange(90), chance.randint(1, 6), i == 0) for i in range(3)] for _ in range(60)]
    before, ends = [], {}
    for i, (branch, waits) in enumerate(branches(launches, 1 + seed % 5)):
        direct = {*waits, *([ends[branch]] if branch in ends else [])}
        before.append(direct.union(*(before[j] for j in direct)))
        ends[branch] = i
        for j in range(i):
            if any(a < b + m and b < a + n and (v or w) for a, n, v in launches[i] for b, m, w in launches[j]):
                assert j in before[i]
    assert len(ends) == 1 + seed % 5


def test_a_script_called_cuda_py_still_runs(tmp_path):
    (tmp_path / "cuda.py").write_text("import meganeura as mn; print('got', mn.compile(lambda x: x + 1)(1.0))")
    assert run_python(tmp_path / "cuda.py").count("got 2.0") == 1


def test_triton_can_be_imported_after_wgpu_has_run(cuda):
    script = "import meganeura as mn; mn.compile(lambda x: x + 1, 'gpu')(1.0); import triton; print('imported')"
    assert "imported" in run_python("-c", script)
