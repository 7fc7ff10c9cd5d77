"""The examples and the README's code run, and learn."""

import gzip
import re

import numpy as np
import pytest

from tests.support import ROOT, run_python


def test_graph_builder(tmp_path):
    output = run_python("examples/graph_builder.py", "--device", "cpu", "--dot", tmp_path / "step.dot")
    assert "matmul kernel" in output and float(re.search(r"accuracy (\S+)", output)[1]) > 0.95
    assert (tmp_path / "step.dot").read_text().startswith("digraph")


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_fashion_mnist(model, tmp_path, rng):
    labels = rng.integers(0, 10, 256, np.uint8)
    images = rng.integers(0, 256, (10, 28, 28), np.uint8)[labels]
    for split in ("train", "t10k"):
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
    output = run_python("examples/fashion_mnist.py", tmp_path, "--model", model, "--epochs", 15, "--device", "cpu")
    assert "test accuracy 1.0000" in output


@pytest.mark.parametrize("options", [[], ["--mamba", "--prototypes"]])
def test_char_gpt(options):
    output = run_python(
        "examples/char_gpt.py", "--steps", 200, "--layers", 1, "--width", 32, "--device", "cpu", *options
    )
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert first > 4.4 and last < 3.3


@pytest.mark.parametrize(
    "page", ["README.md", "docs/training.md", "docs/runs.md", "docs/data.md", "docs/mamba.md", "docs/optimizer.md"]
)
def test_code_in_the_docs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    run_python("-c", "\n".join(blocks), cwd=tmp_path)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("steps --workloads mlp --peers eager", "| mlp |"),
        ("optimizer ablation --workloads mlp", "| mlp |"),
        ("running fit crowded --workloads mlp", "| mlp |"),
        pytest.param("optimizer formulas memory --workloads gpt-s", "200.0 [ 1. -1.  0.]", marks=pytest.mark.slow),
        pytest.param("running watch shards --workloads mlp", "peak memory", marks=pytest.mark.slow),
        pytest.param("kernels", "| layer norm |", marks=pytest.mark.slow),
    ],
)
def test_benchmarks(command, expected):
    assert expected in run_python("-m", *f"benchmarks.{command} --seconds 0.01".split())


def test_the_benchmark_of_lengths():
    assert "| 1 × 32 |" in run_python("-m", "benchmarks.length", "--batch", 1, "--lengths", 32)
