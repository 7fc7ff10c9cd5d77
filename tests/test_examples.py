"""The examples and the benchmarks run."""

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
@pytest.mark.slow_cases("cnn")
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
@pytest.mark.slow_cases("options1")
def test_char_gpt(options):
    output = run_python(
        "examples/char_gpt.py", "--steps", 200, "--layers", 1, "--width", 32, "--device", "cpu", *options
    )
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert first > 4.4 and last < 3.3


@pytest.mark.parametrize(
    ("steps", "most", "device"), [(25, 0.8, "reference"), pytest.param(400, 0.3, "cpu", marks=pytest.mark.slow)]
)
def test_diffusion(steps, most, device, tmp_path):
    options = "--steps", steps, "--width", 8, "--device", device
    output = run_python(ROOT / "examples/diffusion.py", *options, cwd=tmp_path)
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < most * first
    header, pixels = (tmp_path / "samples.pgm").read_bytes().split(b"\n", 1)
    assert header == b"P5 96 12 255" and len(pixels) == 96 * 12
    if steps > 100:  # small white discs on black
        pixels = np.frombuffer(pixels, np.uint8)
        assert (pixels < 64).mean() > 0.6 and (pixels > 192).mean() > 0.05


@pytest.mark.slow
def test_experts():
    output = run_python("examples/experts.py", "--tokens", 256, "--steps", 30, "--device", "cpu")
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < 0.3 * first


@pytest.mark.slow
def test_graph_network():
    output = run_python("examples/graph_network.py", "--nodes", 2000, "--steps", 30, "--device", "cpu")
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.9


def test_every_example_is_run():
    tests = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("tests/**/test_*.py"))
    assert [path.name for path in ROOT.glob("examples/*.py") if f"examples/{path.name}" not in tests] == []


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("steps --workloads mlp --peers eager", "| mlp |"),
        ("ablation --workloads mlp --families parts", "| mlp |"),
        ("running fit crowded --workloads mlp", "| mlp |"),
        pytest.param("optimizer formulas memory --workloads gpt-s", "200.0 [ 1. -1.  0.]", marks=pytest.mark.slow),
        pytest.param("running watch shards --workloads mlp", "peak memory", marks=pytest.mark.slow),
        pytest.param("quantized 135m:nf4:1 --layers 1 --batch 1 8", "| 135m:nf4:1 |", marks=pytest.mark.slow),
        pytest.param("kernels", "| layer norm |", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow_cases("steps ", "ablation ")
def test_benchmarks(command, expected):
    assert expected in run_python("-m", *f"benchmarks.{command} --seconds 0.01".split())


@pytest.mark.slow
def test_the_benchmark_of_lengths():
    assert "| 1 × 32 |" in run_python("-m", "benchmarks.length", "--batch", 1, "--lengths", 32)


@pytest.mark.slow
def test_the_benchmark_of_perplexity():
    options = "--windows", 1, "--length", 16, "--formats", "nf4", "--device", "cpu"
    output = run_python("-m", "benchmarks.perplexity", ROOT / "README.md", *options)
    assert 1 < float(re.search(r"\| nf4 \| \d+ \| (\S+) \|", output)[1]) < 5000  # of 49,152 tokens
