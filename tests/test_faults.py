"""Faults around a program end in the right result or a clear error."""

import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

import meganeura as mn
from meganeura.egraph import engine
from meganeura.ir import Variable
from meganeura.ops.state import State
from meganeura.process import collector_paused
from meganeura.runtime.cpu import Cpu, find_compiler
from meganeura.runtime.cpu.compiler import Compiler
from meganeura.runtime.wgpu import backend, native
from tests.support import run_python


def test_a_program_larger_than_the_memory_is_refused(device):
    """Buffers of zeros take no memory yet."""
    if device == "gpu" and backend.shared_gpu().capacity == np.inf:
        pytest.skip("filling a real card would disturb the tests that run beside this one")
    count = int(Cpu(find_compiler()).capacity // 2**27) + 1
    buffers = [State(Variable.zeros((2**25,))) for _ in range(count)]
    with pytest.raises(mn.Error, match=r"needs [\d,.]+ GiB, but .* has [\d,.]+ GiB; use a smaller batch"):
        mn.compile(lambda: sum(x[0] for x in buffers), device, optimize=False)()


def test_a_lost_gpu_is_an_error_wherever_it_shows():
    gpu = backend.Gpu()
    trainer, batch = mn.Trainer(mn.nn.Linear(4, 4), mn.mse_loss, device=gpu), np.ones((2, 4, 4))
    program, losses = mn.compile(lambda: mn.random.uniform() + 1, gpu), [trainer.step(*batch) for _ in range(20)]
    count = mn.nn.Buffer(0)
    inputless = mn.compile(lambda: count.assign(count + 1) or count * 2, gpu)
    for _ in range(20):  # until their commands are recorded ahead
        program(), inputless()
    native.lib.wgpuDeviceDestroy(gpu.device._internal)
    attempts = [lambda: trainer.step(*batch), lambda: float(losses[-1]), trainer.model.state_dict, program, inputless]
    attempts += [lambda: mn.compile(mn.exp, gpu)(1.0), mn.compile(lambda: mn.random.uniform() + 1, gpu)]
    for attempt in attempts:
        with pytest.raises(mn.Error, match="the GPU has been lost"):
            attempt()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo out of luck >&2; exit 1", "the C compiler failed(.|\n)*out of luck"),
        ("kill -9 $$", "the C compiler failed"),
        ("exit 0", "cannot keep a kernel"),
        ('while [ "$1" != -o ]; do shift; done; echo rubbish > "$2"', "cannot keep a kernel"),
    ],
)
@pytest.mark.posix
def test_a_failing_compiler_is_an_error(script, message):
    broken = Cpu(Compiler(("sh", "-c", script, "cc"), find_compiler().macros))
    with pytest.raises(mn.Error, match=message):
        mn.compile(mn.exp, broken, optimize=False)(1.0)


@pytest.mark.parametrize("fault", ["not a folder", "full"])
def test_a_cache_that_takes_nothing_only_costs_time(fault, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setenv("MEGANEURA_CACHE", str(tmp_path / "cache"))
    if fault == "full":
        write = Path.write_bytes
        monkeypatch.setattr(Path, "write_bytes", lambda a, b: (full if tmp_path in a.parents else write)(a, b))
    else:
        (tmp_path / "cache").touch()
    assert mn.compile(lambda x: x * 3, "cpu")(2.0) == 6
    assert not list(tmp_path.glob("cache/c/*/*"))


def test_a_panic_in_egglog_is_an_error():
    with pytest.raises(mn.Error, match="egglog failed in the stage fuse"):
        engine.EGraph("fuse", ["fusion.egg"], {"no-such-table": [(1,)]}, engine.Effort())


def test_threads_take_turns(device):
    total = mn.nn.Buffer(0.0)

    def square(x):
        total.assign(total + 1)
        return x @ x

    shared = mn.compile(square, device)

    def work(i):
        own = mn.compile(lambda x: x * (i + 2), device)
        return all(shared(np.eye(50) * i)[0, 0] == i * i and own(1.0) == i + 2 for _ in range(100))

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(work, range(3)))
    assert total.numpy() == 300


def test_threads_may_share_a_trainer(device):
    w = mn.nn.Parameter(0.0)
    trainer = mn.Trainer(lambda x: w * x + 1000 * x, optimizer=mn.SGD(1.0), device=device)
    switching = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(3) as pool:
            losses = pool.map(lambda _: [float(trainer.step(1.0)) for _ in range(100)], range(3))
            assert sorted(loss for own in losses for loss in own) == list(range(701, 1001))
    finally:
        sys.setswitchinterval(switching)


def test_a_finished_run_frees_its_programs_without_the_collector(device, tmp_path):
    data, model = (np.ones((4, 2)), np.ones((4, 1))), mn.nn.Linear(2, 1)
    with collector_paused():
        history = mn.fit(model, data, loss=mn.mse_loss, device=device, validation=data, run_dir=tmp_path, watch_every=1)
        trainer = weakref.ref(history.trainer)
        del history
        assert trainer() is None


@pytest.mark.parametrize("trained", [False, True])
def test_a_dropped_model_frees_its_weights_without_the_collector(trained, device, optimize):
    model, x = mn.nn.Linear(2, 2), np.ones((4, 2))
    weight = weakref.ref(model.weight._variable)
    with collector_paused():
        if trained:
            float(mn.Trainer(model, mn.mse_loss, device=device, optimize=optimize).step(x, x))
        else:
            mn.compile(model, device, optimize)(x)
        del model
        assert weight() is None


WITHOUT_POSIX = """
import os, signal, sys, numpy as np, egglog, psutil, wgpu, rich.progress, filelock, concurrent.futures.thread
sys.modules["resource"] = None
del os.register_at_fork, os.sched_getaffinity, signal.SIGALRM
import meganeura as mn
print("got", mn.compile(lambda x: x @ x, "gpu")(np.eye(2) * 3)[0, 0])
"""


@pytest.mark.linux
def test_the_gpu_needs_none_of_what_windows_lacks():
    assert "got 9" in run_python("-c", WITHOUT_POSIX)


FORK = """
import os, signal, sys, numpy as np, meganeura as mn
program, x = mn.compile(lambda x: x @ x + os.getpid() - os.getpid(), sys.argv[1]), np.ones((200, 200))
program(x)
if os.fork() == 0:
    signal.alarm(120)
    for attempt in program, mn.compile(lambda x: x @ x * os.getpid() / os.getpid(), sys.argv[1]):
        try:
            print("got", round(attempt(x)[0, 0]), flush=True)
        except mn.Error as error:
            print(error, flush=True)
    os._exit(0)
print("status", os.wait()[1], round(program(x)[0, 0]))
"""


@pytest.mark.posix
def test_a_forked_child_is_right_or_is_told_to_spawn(device):
    output = run_python("-c", FORK, device)
    right = 0 if device == "gpu" else 1 if version("egglog").startswith("13.") else 2
    assert (output.count("got 200"), output.count('get_context("spawn")')) == (right, 2 - right)
    assert "status 0 200" in output


CTRL_C = """
import random, signal, sys, numpy as np, meganeura as mn
signal.signal(signal.SIGALRM, signal.default_int_handler)
chance, x, interrupted = random.Random(0), np.ones((100, 100)), 0
for seconds in [0.01, 0.05, 0.15, 0.4, 0.8, *(chance.uniform(0, 0.02) for _ in range(40))]:
    if interrupted <= 5:
        program = mn.compile(lambda x: x @ x + (min(interrupted, 5) - 5), sys.argv[1])
    if interrupted == 5:
        program(x)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds + 1e-4)
        while True:
            program(x)
    except KeyboardInterrupt:
        interrupted += 1
    assert interrupted <= 5 or (program(2 * x) == 400).all()
print("survived", interrupted)
"""


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
@pytest.mark.posix
def test_ctrl_c_while_compiling_or_running_leaves_all_in_order(device):
    assert "survived 45" in run_python("-c", CTRL_C, device)


IMPORTING = """
import signal, sys, numpy as np, meganeura as mn
compile = mn.compile
def interrupt(event, arguments, left=[sys.argv[1]]):
    if event == "import" and arguments[0] in left:
        left.clear()
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(interrupt)
try:
    compile(lambda x: x + 1, "cpu")(np.ones(3))
except KeyboardInterrupt:
    print("interrupted after the import:", sys.argv[1] in sys.modules, compile(lambda x: x + 1, "cpu")(np.ones(1)))
"""


@pytest.mark.parametrize("module", ["egglog.builtins", "jinja2.runtime"])
def test_ctrl_c_waits_for_the_end_of_an_import(module, tmp_path):
    assert "interrupted after the import: True [2.]" in run_python("-c", IMPORTING, module, MEGANEURA_CACHE=tmp_path)


UNDER_THE_LOCK = """
import faulthandler, numpy as np, meganeura as mn
faulthandler.dump_traceback_later(120, exit=True)
print(mn.compile(lambda x: x + 1, "cpu", memory_limit=2**30)(np.ones(1)))
"""


def test_compiling_under_the_lock_finds_the_usual_cache(tmp_path):
    """The other tests name a cache, so their compilers' threads import nothing to find one."""
    assert "[2.]" in run_python("-c", UNDER_THE_LOCK, MEGANEURA_CACHE="", XDG_CACHE_HOME=tmp_path)


EVERY_MOMENT = """
import random, signal, sys, time, numpy as np, meganeura as mn
signal.signal(signal.SIGALRM, signal.default_int_handler)
x, chance = np.ones((8, 8)), random.Random(0)
program = mn.compile(lambda x: x @ x, sys.argv[1], optimize=False)
for _ in range(20):
    program(x)
for _ in range(500):
    try:
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 3e-3))
        end = time.monotonic() + 10
        while time.monotonic() < end:
            program(x)
        sys.exit("an interrupt was lost")
    except KeyboardInterrupt:
        assert (program(2 * x) == 32).all()
"""


@pytest.mark.posix
def test_ctrl_c_at_any_moment_of_a_call_arrives_and_breaks_nothing(device):
    assert "Error" not in run_python("-c", EVERY_MOMENT, device)


@pytest.mark.slow
def test_a_chain_of_a_hundred_thousand_ops():
    def chain(x, library):
        for _ in range(50_000):
            x = library.tanh(x) * 1.01
        return x

    assert mn.compile(lambda x: chain(x, mn), "cpu")(1.0) == pytest.approx(chain(1.0, np), rel=1e-4)
