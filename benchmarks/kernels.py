"""Single kernels, with operands that stay on the device: python -m benchmarks.kernels [PART ...] --device gpu"""

import time
from functools import partial

import numpy as np

import meganeura as mn
from meganeura import nn

from .timing import heading, medians, ms, row, run_parts, seconds_a_step


class Resident:
    """A function of arrays that are kept on the device, as is its result."""

    def __init__(self, function, arrays, device):
        self.operands = [nn.Buffer(x) for x in arrays]
        self.result = nn.Buffer(np.zeros(mn.trace(lambda: function(*self.operands))._outputs["output"].shape))
        self.run = mn.compile(lambda: self.result.assign(function(*self.operands)), device)
        self.wait = mn.compile(lambda: nn.Buffer(0.0) + 1, device)  # reading anything waits for all that was queued

    def __call__(self, count):
        start = time.perf_counter()
        for _ in range(count):
            self.run()
        self.wait()
        return (time.perf_counter() - start) / count


def in_numpy(function, arrays):
    def timer(count):
        seconds = seconds_a_step(lambda: function(*arrays).flat[0], [()], count)
        time.sleep(0.15)  # OpenBLAS's threads spin for about that long, and would slow whoever is next
        return seconds

    return timer


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


LAYOUTS = {"a @ b": lambda a, b: (a, b), "a @ b.T": lambda a, b: (a, b.T), "a.T @ b": lambda a, b: (a.T, b)}
# m, n, k: a square, and those of mlp, gpt-s, mamba and smollm2.
SHAPES = {
    "cpu": [(1024, 1024, 1024), (128, 256, 784), (768, 512, 128), (2048, 512, 128), (128, 1536, 576), (1536, 576, 128)],
    "gpu": [(4096,) * 3],
    "cuda": [(4096,) * 3],
}


def matmul(args):
    """products in GFLOP/s; on the CPU, NumPy's BLAS in brackets"""
    heading("m × n × k", *LAYOUTS)
    for m, n, k in SHAPES[args.device]:
        cells = []
        for name, layout in LAYOUTS.items():
            arrays = normal((k, m) if "a.T" in name else (m, k), (n, k) if "b.T" in name else (k, n))
            timers = {"ours": Resident(lambda a, b, layout=layout: mn.matmul(*layout(a, b)), arrays, args.device)}
            if args.device == "cpu":
                timers["numpy"] = in_numpy(partial(np.matmul, out=np.empty((m, n), np.float32)), layout(*arrays))
            ours, *theirs = (2 * m * n * k / t / 1e9 for t in medians(timers, args.seconds / 4).values())
            np.testing.assert_allclose(timers["ours"].result.numpy(), np.matmul(*layout(*arrays)), atol=1e-4 * k**0.5)
            cells.append(f"{ours:,.0f}" + "".join(f" ({x:,.0f})" for x in theirs))
        row(f"{m} × {n} × {k}", *cells)


def bandwidth(args):
    """elementwise and row kernels on large tensors, against a copy"""
    cases = {
        "copy": (1, lambda x: x),
        "a * b + c": (3, lambda a, b, c: a * b + c),
        "gelu": (1, mn.gelu),
        "row sums": (1, lambda x: x.sum(-1)),
        "softmax": (1, mn.softmax),
        "layer norm": (1, mn.layer_norm),
    }
    lengths, size = (256, 1024, 8192), 2**24 if args.device == "cpu" else 2**26
    heading("GB/s (of a copy's)", *(f"rows of {length:,}" for length in lengths))
    [data], copy = normal(size), None
    for name, (count, function) in cases.items():
        rates = []
        for length in lengths:
            kernel = Resident(function, [data.reshape(-1, length)] * count, args.device)
            rates.append(4 * (count * size + kernel.result.size) / medians({name: kernel}, args.seconds / 4)[name])
        copy = copy or max(rates)
        row(name, *(f"{rate / 1e9:,.0f} ({rate / copy:.0%})" for rate in rates))


def batched(args):
    """many small W·X + b as one batch: on the CPU, in NumPy, and with --device gpu on the GPU too"""

    def affine(w, x, b):
        return w @ x + b

    heading("batch", "on", "set-up, ms", "upload, ms", "run, ms", "largest difference")
    for count, m, k, n in ((100, 20, 20, 50), (1000, 100, 100, 500)):
        arrays, label = normal((count, m, k), (count, k, n), (count, m, 1)), f"{count:,} of {m}×{k}×{n}"
        expected = affine(*(x.astype(np.float64) for x in arrays))
        for device in dict.fromkeys([args.device, "cpu"]):
            kernel = Resident(affine, arrays, device)
            first, run = kernel(1), medians({device: kernel}, args.seconds / 4)[device]
            for buffer, array in zip(kernel.operands, arrays):
                buffer._variable.write(array)
            upload = kernel(1) - kernel(1)
            difference = np.abs(kernel.result.numpy() - expected).max()
            assert difference < 1e-4 * k**0.5
            row(label, device, ms(first - upload - run), ms(max(upload, 0)), ms(run), f"{difference:.1e}")
        into = [*arrays, np.empty((count, m, n), np.float32)]
        timer = in_numpy(lambda w, x, b, out: np.add(np.matmul(w, x, out=out), b, out=out), into)
        run = medians({"numpy": timer}, args.seconds / 4)["numpy"]
        row(label, "NumPy", "", "", ms(run), f"{np.abs(into[-1] - expected).max():.1e}")


if __name__ == "__main__":
    run_parts({part.__name__: part for part in (matmul, bandwidth, batched)}, __doc__)
