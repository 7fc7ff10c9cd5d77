"""Adapters that are listed and do not work."""

from functools import cache

import pytest

import meganeura as mn
from meganeura import runtime
from meganeura.runtime.wgpu import backend, driver, queue


class Card:
    """The real adapter under another name, with a fault."""

    def __init__(self, real, name, fault, monkeypatch):
        self.info = {**real.info, "device": name, "adapter_type": "DiscreteGPU", "backend_type": name}
        self.features, self.limits, self.requests = real.features, real.limits, 0
        self._real, self._fault, self._patch, self._shader = real, fault, monkeypatch, queue._TALLY

    def request_device_sync(self, **settings):
        self.requests += 1
        if self._fault == "no device":
            raise RuntimeError("Request device failed: the driver is too old")
        edit = {"no shader": ("fn", "nf"), "wrong result": ("+", "*"), None: ("", "")}[self._fault]
        self._patch.setattr(queue, "_TALLY", self._shader.replace(*edit))
        return self._real.request_device_sync(**settings)


@pytest.fixture
def cards(monkeypatch):
    """Lists a card for each of the given faults."""

    def listed(*faults):
        found = [Card(driver.adapters()[0], f"card {i}", fault, monkeypatch) for i, fault in enumerate(faults)]
        for module in (driver, backend):
            monkeypatch.setattr(module, "adapters", lambda: found)
        monkeypatch.setattr(backend, "_opened", cache(backend._opened.__wrapped__))
        monkeypatch.setattr(runtime, "_warn_of_idle", runtime._warn_of_idle.__wrapped__)
        monkeypatch.setattr(runtime.cuda, "shared_card", lambda *_, **__: backend.numbered_gpu(99))
        monkeypatch.setattr(runtime.cuda, "has_card", lambda: False)
        return found

    return listed


@pytest.mark.parametrize(
    ("fault", "why"), [("no device", "too old"), ("no shader", "expected"), ("wrong result", "did not finish")]
)
def test_the_next_adapter_serves_unless_the_number_is_given(fault, why, cards):
    broken, _ = cards(fault, None)
    for name in ("auto", "gpu"):
        with pytest.warns(RuntimeWarning, match=rf"runs on gpu \(card 1\), because the adapter gpu:0 .*{why}"):
            assert runtime.open_device(name).name == "gpu (card 1)"
    with pytest.raises(mn.Error, match=rf"gpu:0 \(card 0, through card 0\) does not work: .*{why}"):
        runtime.open_device("gpu:0")
    assert broken.requests == 1


def test_with_no_card_that_works_auto_takes_the_cpu(cards):
    *_, software = cards("no device", "no device", None)
    software.info["adapter_type"] = "CPU"
    with pytest.warns(RuntimeWarning, match="has a GPU, but meganeura runs on the CPU: .*gpu:0.*gpu:1"):
        assert runtime.open_device("auto").name == "cpu"
    with pytest.warns(RuntimeWarning, match=r"runs on gpu \(card 2\)"):
        assert runtime.open_device("gpu").is_software


def test_with_no_adapter_that_works_gpu_is_an_error(cards):
    cards("no device", "no device")
    with pytest.raises(mn.Error, match=r"gpu:0 .* too old; the adapter gpu:1 .* too old"):
        runtime.open_device("gpu")
