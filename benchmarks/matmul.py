"""Times a square float32 matrix product whose operands stay on the device: python -m benchmarks.matmul --device gpu"""

import argparse
import statistics
import time

import numpy as np

import meganeura as mn


def flops(size, device, flip_a, flip_b, seconds=0.3):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, size, size), np.float32)
    graph = mn.Graph()
    left, right, result = graph.buffer("a", a), graph.buffer("b", b), graph.buffer("c", np.zeros_like(a))
    result.assign((left.T if flip_a else left) @ (right.T if flip_b else right))
    product, peek = mn.compile(graph, device), mn.compile(lambda: mn.nn.Buffer(0.0) + 1, device)

    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            product()
        peek()  # reading anything waits for all that was queued before it
        return (time.perf_counter() - start) / count

    run(1)
    rows = rng.choice(size, min(size, 16), replace=False)
    expected = (a.T if flip_a else a)[rows].astype(np.float64) @ (b.T if flip_b else b)
    np.testing.assert_allclose(result.numpy()[rows], expected, atol=1e-4 * size**0.5)
    count = max(2, round(seconds / run(2)))
    return 2 * size**3 / statistics.median(run(count) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--size", type=int, help="default: 4096 on a GPU, 1024 on the CPU")
    args = parser.parse_args()
    size = args.size or (4096 if args.device == "gpu" else 1024)
    for name, flips in {"a @ b": (False, False), "a @ b.T": (False, True), "a.T @ b": (True, False)}.items():
        print(f"{size}³  {name:8} {flops(size, args.device, *flips) / 1e9:10,.0f} GFLOP/s", flush=True)


if __name__ == "__main__":
    main()
