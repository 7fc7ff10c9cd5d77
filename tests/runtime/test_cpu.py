import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import meganeura as mn
from meganeura.codegen.c.emit import emit, prelude
from meganeura.runtime.cpu import Cpu, find_compiler
from meganeura.runtime.cpu.compiler import runtime_source
from tests import sanitize
from tests.support import against_reference, archetypes, finish, plan_of, run_python, start_python

TRAIN = """
import numpy as np, meganeura as mn
trainer = mn.Trainer(mn.nn.Linear(2, 1), mn.mse_loss, mn.SGD(0.1), device="cpu")
for _ in range(2):
    losses = [float(trainer.step(np.eye(2), [[1.0], [2.0]])) for _ in range(100)]
    mn.compile(trainer.model, "cpu")(np.eye(2))
print(trainer.report.device, losses[-1] < 1e-6)
"""


def every_archetype(x, w, at):
    h = mn.layer_norm(mn.gelu(x @ w.T + w[at].mean(0)))
    heads = h.reshape(2, -1, 2, 20).swapaxes(1, 2)
    y = mn.attention(heads, heads, heads, causal=True) * 2
    y = mn.ssm_scan(y[0], mn.softplus(y[1]), -abs(w[:20, :3]), y[0, ..., :3], y[1, ..., :3]) * mn.silu(y[1])
    return y, *mn.grad((y * y).sum(), [x, w])


@pytest.fixture
def arrays(rng):
    return rng.normal(size=(134, 40)), rng.normal(size=(40, 40)) / 6, rng.integers(0, 40, 9)


def cpu_like(**changes):
    cpu = Cpu(find_compiler())
    cpu.target = replace(cpu.target, **changes)
    return cpu


@pytest.mark.parametrize(("width", "registers"), [(4, 32), pytest.param(16, 32, marks=pytest.mark.slow)])
def test_other_vector_widths(width, registers, arrays):
    against_reference(every_archetype, arrays, cpu_like(vector_width=width, vector_registers=registers))


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
@pytest.mark.linux
def test_with_clang(arrays, monkeypatch):
    monkeypatch.setenv("CC", "clang")
    against_reference(every_archetype, arrays, Cpu(find_compiler.__wrapped__()))


def test_the_thread_count_changes_no_bit(arrays):
    alone, many = (mn.compile(every_archetype, cpu_like(cores=n))(*arrays) for n in (1, 5))
    for a, b in zip(alone, many):
        np.testing.assert_array_equal(a, b)


@pytest.mark.skipif(
    not all(map(shutil.which, ["qemu-aarch64", "aarch64-linux-gnu-gcc"])), reason="needs an Arm compiler and QEMU"
)
def test_on_arm(arrays, tmp_path):
    """Builds a plan for Arm with the runtime, runs it under emulation, and compares with the reference."""
    program = mn.compile(every_archetype, "cpu")
    program(*arrays)
    plan, target = plan_of(program), cpu_like(vector_width=4, vector_registers=32, cores=2).target
    assert not plan.variables and len(plan.chunks) == 1 and len(set(archetypes(program))) == 7
    kernels = [emit(launch.kernel, target) for launch in plan.launches]
    slots = [", ".join(f"arena + {slot.offset}" for slot in launch.slots) for launch in plan.launches]
    packs = [
        [f"{{kernel{i}, (void *[]){{{slots[i]}}}, {task}}}" for i in pack for task in range(kernels[i].tasks)]
        for pack in plan.packs
    ]
    steps = ", ".join(f"{{(Task[]){{{', '.join(tasks)}}}, {len(tasks)}}}" for tasks in packs)
    main = f"""
        #include <stdio.h>
        static _Alignas(64) char arena[{plan.chunks[0]}], scratch[2 << 20];
        static Counter counters[{3 * len(packs)}];
        int main(void) {{
          fread(arena, 1, sizeof arena, stdin);
          run_plan((Pack[]){{{steps}}}, {len(packs)}, 2, counters, scratch, 1 << 20, NULL);
          fwrite(arena, 1, sizeof arena, stdout);
        }}"""
    sources = [kernel.source.replace("NAME", f"kernel{i}") for i, kernel in enumerate(kernels)]
    (tmp_path / "plan.c").write_text("\n".join([runtime_source(), prelude(4), *sources, main]))
    flags = [word for word in find_compiler().command[1:] if "native" not in word]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, "-static", "plan.c", "-pthread", "-lm"], cwd=tmp_path, check=True)
    memory = program._last.executable.launchers[0].chunks[0].bytes
    memory[max(x.region.offset + x.region.nbytes for x in plan.inputs.values()) :] = 255
    done = subprocess.run(
        ["qemu-aarch64", "a.out"], cwd=tmp_path, input=memory.tobytes(), capture_output=True, check=True
    )
    for output, expected in zip(plan.outputs.values(), mn.compile(every_archetype, "reference")(*arrays), strict=True):
        result = np.frombuffer(done.stdout, np.float32, expected.size, output.region.offset)
        np.testing.assert_allclose(result, expected.ravel(), atol=2e-5 * np.abs(expected).max())


def test_with_no_compiler_numpy_runs_after_one_warning():
    output = run_python("-W", "always::RuntimeWarning", "-c", TRAIN, CC="no-such-compiler")
    assert "cpu (NumPy) True" in output and output.count("found no C compiler") == 1 and "pip install ziglang" in output


def test_libraries_are_cached_and_a_damaged_one_is_rebuilt(tmp_path):
    def built():
        assert "cpu True" in run_python("-c", TRAIN, MEGANEURA_CACHE=tmp_path)
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("c/*/*")}

    first = built()
    damaged = min(first)
    damaged.write_bytes(damaged.read_bytes()[:5000])
    second = built()
    # Some linkers write the time into a library, and so give it another name.
    assert [path.parent for path in second if first.get(path) != second[path]] == [damaged.parent]


OVERRUN = """
import numpy as np, meganeura as mn, tests.sanitize
from meganeura.runtime.cpu import Cpu
tests.sanitize.pytest_configure(None)
print(mn.compile(mn.exp, "cpu")(np.zeros(21)).sum(), flush=True)
source = Cpu.source
Cpu.source = lambda *arguments: source(*arguments).replace("slots[0]", "slots[0] + 4")
mn.compile(mn.exp, "cpu")(np.zeros(21))
"""


@pytest.mark.slow
@pytest.mark.linux
def test_the_sanitizers_see_a_load_of_one_element_too_many():
    status, output = finish(start_python("-c", OVERRUN, **sanitize.environment()))
    assert status and output.startswith("21.0") and "AddressSanitizer" in output


def test_threads_are_an_argument_and_share_the_weights(rng):
    layer, batch = mn.nn.Linear(256, 256), rng.normal(size=(2, 256, 256))
    trainers = [mn.Trainer(layer, mn.mse_loss, mn.SGD(0.1), device="cpu", threads=n) for n in (1, 3)]
    losses = [float(trainer.step(*batch)) for trainer in trainers * 2]
    assert losses == sorted(set(losses), reverse=True) and len(layer.weight._variable.replicas) == 1
    assert [x._last.executable.launchers[0]._threads for x in trainers] == [1, 3]
    for bad in (0, 1.5, 10**6):
        with pytest.raises(mn.Error, match="threads must be"):
            mn.compile(layer, threads=bad)
