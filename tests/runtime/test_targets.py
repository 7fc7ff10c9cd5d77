from dataclasses import astuple

import pytest

from meganeura.runtime.wgpu import backend, targets
from meganeura.runtime.wgpu.targets import APPLE, DATA_CENTRE, DISCRETE, INTEGRATED
from tests.support import ROOT, run_python


@pytest.mark.parametrize(
    ("name", "kind", "rates"),
    [
        ("NVIDIA H100 80GB HBM3", "DiscreteGPU", DATA_CENTRE),
        ("NVIDIA H200", "DiscreteGPU", DATA_CENTRE),
        ("NVIDIA A100-SXM4-40GB", "DiscreteGPU", DATA_CENTRE),
        ("NVIDIA GeForce RTX 4090", "DiscreteGPU", DATA_CENTRE),
        ("llvmpipe (LLVM 15.0.6, 256 bits)", "CPU", DATA_CENTRE),
        ("NVIDIA GeForce RTX 4080 Laptop GPU", "DiscreteGPU", DISCRETE),
        ("NVIDIA RTX A1000", "DiscreteGPU", DISCRETE),
        ("AMD Radeon RX 6600 (RADV NAVI23)", "DiscreteGPU", DISCRETE),
        ("Intel(R) Arc(TM) A310 Graphics", "DiscreteGPU", DISCRETE),
        ("Intel(R) Arc(TM) Pro A40/A50 Graphics", "DiscreteGPU", DISCRETE),
        ("Apple M3 Max", "IntegratedGPU", DISCRETE),
        ("Apple M1", "IntegratedGPU", APPLE),
        ("Intel(R) UHD Graphics 620", "IntegratedGPU", INTEGRATED),
        ("Virtio-GPU Venus", "Unknown", INTEGRATED),
    ],
)
def test_an_adapter_gets_the_rates_of_its_kind(name, kind, rates):
    assert targets.rates_of({"device": name, "adapter_type": kind}) is rates


def test_an_h100_has_the_measured_constants_and_each_kind_its_own():
    names = "NVIDIA H100 PCIe", "AMD Radeon RX 6600", "Apple M2"
    h100, *others = (
        targets.target_of({"device": x, "adapter_type": "DiscreteGPU"}, backend.DEFAULT_LIMITS) for x in names
    )
    assert astuple(h100)[:8] == (2.8e-6, 2.6e12, 2e13, 4.2e13, 0, 3e-5, 2**22, 132)
    for target, rates in zip(others, [DISCRETE, APPLE]):
        assert (
            0.5 < target.matmul_flops / rates.flops < 1 and 0.5 < target.bytes_per_second / rates.bytes_per_second < 1
        )


def test_the_cache_tells_apart_adapters_of_one_name_with_other_rates(monkeypatch):
    identity = backend.shared_gpu().identity
    monkeypatch.setattr(targets, "rates_of", lambda info: INTEGRATED._replace(cores=5))
    assert backend.Gpu().identity != identity


@pytest.mark.slow
def test_a_process_can_be_given_apples_limits():
    script = (
        "import meganeura as mn; from meganeura.runtime import open_device; gpu = open_device('gpu');"
        "print(gpu.device.limits['max-storage-buffers-per-shader-stage'], gpu.target.max_buffers, gpu.target.cores)"
    )
    assert "8 8 10" in run_python("-c", script, PYTHONPATH=ROOT / "tests" / "apple")
