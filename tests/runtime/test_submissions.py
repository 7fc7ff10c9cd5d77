"""A call as several submissions, and a GPU that is lost, hangs or leaves work undone."""

import ctypes
import json
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.runtime.wgpu import backend, commands, context, launcher, native, queue
from tests.support import against_reference, assert_close, assert_same_bits, finish, run_python, start_python


@pytest.fixture
def recorded(monkeypatch):
    """The dispatches of each submission that is made ready, without the tally's."""
    found, submissions = [], queue.Queue.submissions

    def noting(self, dispatches):
        made = submissions(self, dispatches)
        found.extend(x[:-1] for x in made)
        return made

    monkeypatch.setattr(queue.Queue, "submissions", noting)
    return found


def hurried(seconds, monkeypatch):
    """The shared adapter, with submissions that are so short."""
    gpu = backend.shared_gpu()
    monkeypatch.setattr(gpu._context.queue, "most_seconds", seconds)
    return gpu


def counter(gpu):
    total = nn.Buffer(0.0)
    return total, mn.compile(lambda x: total.assign(total + x), gpu)


def test_runs_are_cut_by_their_time():
    assert queue.cut([4, 6, 1, 25, 3, 3], float, 10) == [[4, 6], [1], [25], [3, 3]]
    assert queue.cut([], float, 10) == []


def test_a_loop_is_cut_into_submissions_and_gives_the_same(recorded, monkeypatch, rng):
    def function(xs):
        return mn.scan(lambda h, x: (h := mn.tanh(h + x), h), np.zeros(4), xs)[1]

    gpu, xs = hurried(5e-5, monkeypatch), rng.normal(size=(60, 4))
    recorded.clear()
    program = mn.compile(function, gpu)
    assert_close(program(xs), mn.compile(function, "reference")(xs))
    assert sum(map(len, recorded)) == program.report.dispatches > 60
    times = [sum(x.seconds for x in submission) for submission in recorded]
    assert len(times) > 3 and min(times[:-1]) > 4e-5 and max(times) <= 5e-5


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: mn.exp(x) + 1, [(1001, 1003)]),
        pytest.param(lambda x, y: mn.relu(x @ y), [(601, 60, 9), (601, 9, 50)], marks=pytest.mark.slow),
        pytest.param(mn.attention, [(40, 8, 130, 8)] * 3, marks=pytest.mark.slow),
        pytest.param(mn.softmax, [(9001, 200)], marks=pytest.mark.slow),
    ],
)
def test_a_dispatch_that_is_too_long_is_sliced(function, shapes, recorded, monkeypatch, rng):
    arrays, whole = [rng.normal(size=shape) for shape in shapes], mn.compile(function, backend.shared_gpu())
    expected = whole(*arrays)
    sliced = mn.compile(function, hurried(1e-6, monkeypatch))
    recorded.clear()
    assert_same_bits([sliced(*arrays)], [expected])
    assert len(recorded) == sliced.report.dispatches > whole.report.dispatches
    assert len(sliced.profile(runs=1).dispatches) == whole.report.dispatches


def test_a_pack_that_is_too_long_is_cut(recorded, monkeypatch, rng):
    arrays = [rng.normal(size=n) for n in range(3, 9)]
    program = against_reference(lambda *xs: [-x for x in xs], arrays, hurried(6e-6, monkeypatch))
    assert program.report.dispatches == 3 and [len(x.launches) for [x] in recorded[-3:]] == [2, 2, 2]


@pytest.mark.slow
def test_training_in_many_submissions_gives_the_same_bits(monkeypatch, rng):
    batch, weights = (rng.normal(size=(8, 4)), rng.integers(0, 3, 8)), []
    for seconds in (1, 1e-5):
        mn.seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3))
        trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(0.05), device=hurried(seconds, monkeypatch))
        for _ in range(40):  # until its commands are recorded ahead
            trainer.step(*batch)
        weights.append(model.state_dict().values())
    assert_same_bits(*weights)


def test_ctrl_c_waits_for_the_last_submission_of_a_call(monkeypatch):
    a, b, submit = nn.Buffer(np.ones((2, 2))), nn.Buffer(np.ones((2, 2))), native.submit
    program = mn.compile(lambda: b.assign((a @ a) @ b) or a.assign(a + 1), hurried(1e-9, monkeypatch))
    program()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "submit", lambda *args: submit(*args) or signal.raise_signal(signal.SIGINT))
        program()
    assert program.report.dispatches > 1 and a.numpy()[0, 0] == 3 and b.numpy()[0, 0] == (2 * 2) ** 2 * 2**2


@pytest.mark.parametrize("submitted", [False, True])
def test_ctrl_c_beside_a_submit_is_not_taken_for_a_loss(submitted, monkeypatch):
    (total, program), submit = counter(backend.shared_gpu()), native.submit
    program(1.0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native, "submit", lambda *args: (submitted and submit(*args)) or signal.raise_signal(2))
        program(2.0)
    program(4.0)
    assert total.numpy() == 5 + 2 * submitted


def test_a_wait_ends_at_ctrl_c_or_when_the_gpu_has_hung(monkeypatch):
    total, program = counter(gpu := backend.Gpu())
    program(1.0)
    gpu._context.queue._is_software, pauses = False, []
    with monkeypatch.context() as patch:
        patch.setattr(native, "is_idle", lambda device: False)
        patch.setattr(
            queue, "time", SimpleNamespace(perf_counter=time.perf_counter, sleep=lambda _: signal.raise_signal(2))
        )
        with pytest.raises(KeyboardInterrupt):
            total.numpy()
    assert total.numpy() == 1
    program(1.0)
    monkeypatch.setattr(native, "is_idle", lambda device: pauses.append(1e-6))
    monkeypatch.setattr(queue, "time", SimpleNamespace(perf_counter=lambda: sum(pauses), sleep=pauses.append))
    monkeypatch.setattr(queue, "_PATIENCE", 1)
    with pytest.raises(mn.Error, match=r"has been lost \(it gave no answer for 3 seconds"):
        total.numpy()
    assert 3 < sum(pauses) < 3.1 and max(pauses[:3000]) == 1e-6  # it does not sleep while a small step would run
    with pytest.raises(mn.Error, match="has been lost"):
        program(1.0)


def test_the_host_runs_only_so_far_ahead(monkeypatch):
    _, program = counter(gpu := backend.Gpu())
    program(1.0)
    gpu._context.queue._is_software, submits = False, []
    monkeypatch.setattr(native, "submit", lambda *_: submits.append(1))
    monkeypatch.setattr(native, "is_idle", lambda device: False)
    monkeypatch.setattr(queue, "_PATIENCE", -1000)
    with pytest.raises(mn.Error, match="gave no answer"):
        for _ in range(100):
            program(1.0)
    assert 8 < len(submits) <= launcher._MOST_CALLS


def test_what_an_earlier_read_left_is_not_taken_for_a_value(monkeypatch):
    memory = backend.Gpu().allocate(16)
    memory.read(0, 8)
    monkeypatch.setattr(native, "submit", lambda *_: None)
    with pytest.raises(mn.Error, match="did not finish"):
        memory.read(8, 8)


@pytest.mark.parametrize("fault", ["a step is dropped", pytest.param("destroyed", marks=pytest.mark.slow)])
def test_fit_keeps_its_last_good_checkpoint(fault, tmp_path, monkeypatch):
    """Metal goes on after its watchdog has ended a command buffer."""
    gpu, submit, dropping = backend.Gpu(), native.submit, []
    monkeypatch.setattr(native, "submit", lambda *args: dropping.pop() if dropping else submit(*args))

    class Fault(mn.Callback):
        def on_step(self, run):
            if run.step == 5:
                native.lib.wgpuDeviceDestroy(gpu.device._internal) if fault == "destroyed" else dropping.append(1)

    def fit(device, folder, *callbacks):
        mn.seed(0)
        model, data = nn.Linear(4, 4), tuple(np.random.default_rng(0).normal(size=(2, 16, 4)))
        settings = {"steps": 10, "batch_size": 2, "checkpoint_every": 4, "callbacks": callbacks, "progress": False}
        mn.fit(model, data, loss=mn.mse_loss, device=device, run_dir=folder, resume=True, **settings)
        return model.state_dict().values()

    with pytest.raises(mn.Error, match="the GPU has been lost"):
        fit(gpu, tmp_path / "cut", Fault())
    assert len(list(tmp_path.rglob("*.safetensors"))) == 1
    assert_same_bits(fit("gpu", tmp_path / "cut"), fit("gpu", tmp_path / "whole"))


def test_all_programs_together_keep_few_command_buffers(monkeypatch):
    monkeypatch.setattr(commands, "_MOST_READY", 64)
    counters = [counter(backend.shared_gpu()) for _ in range(4)]
    for _, program in counters * 2:
        for _ in range(30):
            program(1.0)
    parts = [
        part for _, x in counters for parts in x._last.executable.launchers[0]._commands.values() for part in parts
    ]
    assert [part._job is not None for part in parts] == [False, False, True, True]
    assert sum(len(part._ready) for part in parts) <= 64 and [total.numpy() for total, _ in counters] == [60] * 4


def test_a_profile_records_fewer_passes_at_once_than_metal_allows(monkeypatch):
    assert launcher._MOST_TIMED + commands._MOST_READY + 4 * launcher._MOST_SUBMISSIONS // 3 <= 1364
    program, seconds, counts = (
        mn.compile(lambda x: -abs(mn.exp(x)) + x, "gpu", optimize=False),
        context.Context.seconds,
        [],
    )
    program(1.0)
    monkeypatch.setattr(launcher, "_MOST_TIMED", 3)
    monkeypatch.setattr(context.Context, "seconds", lambda s, x, n: counts.append(len(x)) or seconds(s, x, n))
    assert len(program.profile(runs=1).kernels) == 4 and set(counts) == {3, 1}


COUNTING = """
import ctypes, os, sys, meganeura as mn
from meganeura.runtime.wgpu import backend, native
gpu, total = backend.Gpu(), mn.nn.Buffer(0.0)
program = mn.compile(lambda x: total.assign(total + x), gpu, optimize=False)
def fails(function, *arguments):
    try:
        function(*arguments)
    except mn.Error as error:
        assert "the GPU has been lost" in str(error), error
    else:
        sys.exit("no error")
"""


def test_a_gpu_that_is_destroyed_just_before_a_submit_does_not_end_the_process():
    """That makes wgpu panic. An abort that is none of its own must still end the process."""
    script = """
submit = native.submit
native.submit = lambda *args: native.lib.wgpuDeviceDestroy(gpu.device._internal) or submit(*args)
fails(program, 1.0), fails(program, 1.0)
print("survived", flush=True)
os.abort()
"""
    status, output = finish(start_python("-c", COUNTING + script))
    assert "panicked" in output and "survived" in output and status not in (0, 1), output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "first"),
    [
        ("submit", "fails(program, 1.0)"),
        ("submit", "fails(total.numpy)"),
        ("poll", "fails(gpu.allocate, 4)"),
        ("poll", "fails(total.numpy)"),
        ("poll", "fails(program.profile)"),
        ("poll", "sys.exit()"),
    ],
)
def test_a_driver_that_loses_the_device_does_not_end_the_process(where, first, tmp_path):
    try:
        ctypes.CDLL("libvulkan_lvp.so")
    except OSError:
        pytest.skip("needs Mesa's lavapipe")
    library, manifest = tmp_path / "losing.so", tmp_path / "losing.json"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", Path(__file__).with_name("losing.c"), "-o", library], check=True)
    driver = {"library_path": str(library), "api_version": "1.1.0"}
    manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": driver}))
    script = f"""
for _ in range(50):
    program(1.0)
ctypes.c_int.in_dll(driver := ctypes.CDLL(sys.argv[1]), "lose_in_{where}").value = 1
{first}
fails(program, 1.0), fails(total.numpy), fails(gpu.allocate, 4)
driver.recover()
assert mn.compile(abs, "gpu", optimize=False)(-2.0) == 2
"""
    assert "panicked" in run_python("-c", COUNTING + script, library, VK_ICD_FILENAMES=manifest)
