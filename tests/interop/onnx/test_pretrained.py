"""all-MiniLM-L6-v2, as published."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import meganeura as mn
from tests.interop.onnx.building import run_onnxruntime

pytestmark = pytest.mark.slow

NAME = "Xenova/all-MiniLM-L6-v2"
SENTENCES = [
    "A cat sleeps.",
    "The compiler fuses the whole training step into a few kernels.",
    "It rained all night, and by morning the river had covered the lower fields.",
    "Two plus two is four.",
]


@pytest.fixture(scope="module")
def path():
    return hf_hub_download(NAME, "onnx/model.onnx")


def encoded(sentences, length):
    tokenizer = Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    tokenizer.enable_padding(length=length)
    batch = tokenizer.encode_batch(sentences)
    return [np.array([getattr(x, field) for x in batch]) for field in ("ids", "attention_mask", "type_ids")]


@pytest.mark.parametrize(("device", "count", "length"), [("cpu", 4, 24), ("cpu", 3, 129), ("gpu", 2, 16)])
def test_it_matches_onnxruntime(path, device, count, length):
    inputs, program = encoded(SENTENCES[:count], length), mn.compile(mn.load_onnx(path), device)
    assert not inputs[1].all()
    error = np.abs(program(*inputs) - run_onnxruntime(path, *inputs)[0]).max()
    print(f"largest difference {error:.1e}")
    assert error < 1e-4
    assert [program.report.rules_fired[rule] for rule in ("attention", "gelu", "layer-norm")] == [6, 6, 13]


def test_it_can_be_fine_tuned(path):
    encoder, head = mn.load_onnx(path), mn.nn.Linear(384, 2).freeze()
    before = encoder.state_dict()

    def classify(ids, mask, types):
        states = encoder(input_ids=ids, attention_mask=mask, token_type_ids=types)
        return head((states * mask[..., None]).sum(1) / mask.sum(1, keepdims=True))

    trainer = mn.Trainer(classify, mn.cross_entropy, mn.AdamW(1e-4, weight_decay=0), device="cpu")
    losses = [float(trainer.step(*encoded(SENTENCES, 24), [0, 1, 0, 1])) for _ in range(20)]
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 10
    changed = [name for name, value in encoder.state_dict().items() if (value != before[name]).any()]
    assert len(before) == 101 and all(name in changed or "key.bias" in name for name in before)  # softmax cancels that
