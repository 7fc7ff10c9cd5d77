import threading
from functools import cache

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura import runtime as backends
from meganeura.runtime import wgpu as gpu
from meganeura.runtime.wgpu import backend, commands, context, driver, native
from tests.support import against_reference, assert_close, plan_of, run_python


@pytest.fixture(scope="module")
def least():
    """A device with only what WebGPU guarantees."""
    device = backend.Gpu(backend.DEFAULT_LIMITS)
    assert not device.device.features and all(device.device.limits[k] == v for k, v in backend.DEFAULT_LIMITS.items())
    return device


def test_forty_tensors_in_eight_bindings(least, optimize):
    program = mn.compile(lambda *xs: (sum(xs), mn.stack(xs).sum(0)), least, optimize)
    assert [x.tolist() for x in program(*np.ones((40, 3)))] == [[40] * 3] * 2
    assert max(len(launch.slots) for launch in plan_of(program).launches) <= 8


@pytest.mark.parametrize("tables", [4, 5, 6])
def test_gathers_and_several_results_in_eight_bindings(tables, least, rng):
    def function(at, *xs):
        return (total := sum(x[at] for x in xs)), (y := mn.tanh(total)), y * y

    against_reference(function, [rng.integers(0, 9, 64), *rng.normal(size=(tables, 9, 32))], least)


@pytest.mark.slow
def test_attention_near_the_software_adapters_limit_on_loops(rng):
    against_reference(mn.attention, [rng.normal(size=(1, 1, n, 255)) for n in (4, 1100, 1100)], "gpu")
    arrays = [rng.normal(size=(1, 2, n, 64)) for n in (256, 3000, 3000)]
    assert_close(mn.compile(mn.attention, "gpu", tune=True)(*arrays), mn.compile(mn.attention, "reference")(*arrays))


def test_attention_with_every_operand_in_eight_bindings(least, rng):
    def function(q, k, v, mask, bias):
        y = mn.attention(q, k, v, mask=mask, bias=bias, dropout=0.25)
        return mn.grad((y * y).sum(), [q, k, v])

    arrays = [*rng.normal(size=(3, 2, 2, 9, 4)), rng.random((2, 1, 1, 9)) < 0.8, rng.normal(size=(9, 9))]
    results, expected = (mn.compile(function, device, training=True)(*arrays) for device in (least, "reference"))
    assert_close(np.stack(results), np.stack(expected))


def test_training_within_the_default_limits(least, rng):
    batch, losses = (rng.normal(size=(8, 4)), rng.integers(0, 3, 8)), []
    for device in (least, "reference"):
        mn.seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 3))
        trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(0.05), device=device, clip_norm=0.5)
        losses.append([float(trainer.step(*batch)) for _ in range(5)])
    assert_close(*losses)


def test_a_tensor_larger_than_a_binding(least, optimize):
    g = mn.Graph()
    g.output("total", g.input("huge", (2**25 + 1,)).sum())
    with pytest.raises(mn.Error, match=r"'huge', float32\[33554433\], takes 134,217,732 bytes.*at most 134,217,728"):
        mn.compile(g, least, optimize)


def test_memory_in_several_chunks(rng):
    device = backend.Gpu({**backend.DEFAULT_LIMITS, "max-storage-buffer-binding-size": 4096})
    weights = [nn.Parameter(w) for w in rng.normal(size=(3, 30, 30))]
    program = against_reference(lambda x, y: [x * w + y for w in weights], rng.normal(size=(2, 30, 30)), device)
    assert len(plan_of(program).chunks) == 5


def test_a_step_is_one_submit_with_no_read_back_and_no_allocation(monkeypatch):
    trainer, batch = mn.Trainer(nn.Linear(4, 4), mn.mse_loss, device="gpu"), np.ones((2, 4, 4))
    trainer.step(*batch)
    submit, submits = native.submit, []
    with monkeypatch.context() as patch:
        patch.setattr(native, "submit", lambda *args: submits.append(submit(*args)) or submits[-1])
        for name in ("read", "__init__"):
            patch.setattr(context.GpuMemory, name, None)
        losses = [trainer.step(*batch) for _ in range(20)]
    assert len(submits) == 20 and float(losses[-1]) < float(losses[0])


@pytest.mark.parametrize("compiler", [True, False])
def test_a_loop_is_recorded_ahead_if_there_is_a_compiler(compiler, monkeypatch):
    record, recorded, total = native.record, [], nn.Buffer(0.0)
    gpu.shared_gpu()
    monkeypatch.setattr(native, "record", lambda *args: recorded.append(1) or record(*args))
    if not compiler:
        monkeypatch.setattr(native, "library", lambda: None)
        monkeypatch.setattr(native, "_survivable", cache(native._survivable.__wrapped__))
    program = mn.compile(lambda x: total.assign(total + x), "gpu")
    for i in range(100):
        program(float(i))
        if compiler:  # a call does not wait for the thread
            commands._jobs().put((idle := threading.Event()).set)
            idle.wait()
    assert total.numpy() == 4950 and len(recorded) == (8 if compiler else 100)


def test_a_broken_shader_is_an_error(monkeypatch):
    monkeypatch.setattr(context, "with_prelude", lambda *_: "fn main( {")
    with pytest.raises(mn.Error, match="shader compiler"):
        mn.compile(lambda x: x + 12345, "gpu")([1.0])


def test_auto_never_takes_a_software_adapter():
    device = gpu.shared_gpu()
    assert backends.open_device("auto").name == ("cpu" if device.is_software else device.name)


def test_with_no_adapter(monkeypatch):
    monkeypatch.setattr(driver, "adapters", list)
    assert backends.open_device("auto").name == "cpu"
    with pytest.raises(mn.Error, match="no GPU adapter"):
        backend.Gpu()


def test_a_machine_with_no_desktop_prints_nothing(monkeypatch):
    monkeypatch.delenv("XDG_RUNTIME_DIR", raising=False)
    code = "import os, meganeura as mn; print(mn.compile(abs, 'gpu')(-2.0), 'XDG_RUNTIME_DIR' in os.environ)"
    output = run_python("-c", code)
    assert "2.0 False" in output and "error: XDG" not in output
