"""Published models against transformers. They are fetched from the Hugging Face Hub; `-s` shows the errors."""

import re
from pydoc_data.topics import topics

import numpy as np
import peft
import pytest
import transformers

import meganeura as mn
from meganeura.models import from_pretrained, load_tokenizer
from tests.models import twins
from tests.support import assert_close, run_python

SMOL, GPT2, RESNET = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "microsoft/resnet-50"
PROMPT = "The history of the dragonfly begins"


def batches(name):
    if name == RESNET:
        rng = np.random.default_rng(0)
        return [(rng.standard_normal((4, 3, 224, 224), np.float32), rng.integers(0, 1000, 4)) for _ in range(5)]
    ids = load_tokenizer(name).encode(topics["types"])[: 5 * 2 * 33].reshape(5, 2, 33)
    return [(x[:, :-1], x[:, 1:]) for x in ids]


def test_one_published_model_quickly():
    model, theirs, prompt = from_pretrained(GPT2), twins.their_model(GPT2), load_tokenizer(GPT2).encode(PROMPT)
    assert_close(mn.compile(model, "cpu")(prompt[None]), twins.their_logits(theirs, prompt[None]), 1e-4)
    assert model.generate(prompt, 50, temperature=0, device="cpu").tolist() == twins.their_tokens(theirs, prompt, 50)


def test_a_new_process_fetches_quietly():
    """Here transformers has imported parts of huggingface_hub that a user's script has not."""
    assert run_python("-c", f"from meganeura import models; print(len(models.load_tokenizer({GPT2!r})))") == "50257\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOL, RESNET])
def test_a_published_model(name):
    settings = twins.NO_DROPOUT if name == GPT2 else {}
    model, theirs, data = from_pretrained(name, **settings), twins.their_model(name, **settings), batches(name)
    logits, worst, whole = twins.errors(model, theirs, *data[0], "cpu")
    print(f"\n{name}: logits {logits:.1e}, worst parameter's gradient {worst:.1e}, whole gradient {whole:.1e}")
    assert logits < 1e-4 and whole < 1e-3
    if name == RESNET:
        # Rounding puts a few ReLUs on the other side of zero, which moves single parameters' gradients by up to 5e-3
        # even between transformers' own float32 and float64. So those are compared in float64.
        images, labels = data[0][0][:1, :, :64, :64].astype(float), data[0][1][:1]
        assert twins.errors(model, twins.their_model(name).double(), images, labels, "reference")[1] < 1e-9
    else:
        assert worst < 1e-3
        prompt = load_tokenizer(name).encode(PROMPT)
        assert model.generate(prompt, 50, temperature=0, device="cpu").tolist() == twins.their_tokens(
            theirs, prompt, 50
        )
    ours, expected = twins.five_losses(model, theirs, data, "cpu", 2e-5)
    print(f"losses {np.abs(ours / expected - 1).max():.1e}")
    np.testing.assert_allclose(ours, expected, rtol=1e-4)


@pytest.mark.parametrize("name", [GPT2, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_a_published_tokenizer(name):
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    text = " naïve 蜻蛉 🪰 1234\r\n<|endoftext|>" + topics["types"][:2000]
    assert ours.encode(text).tolist() == theirs.encode(text) and ours.decode(ours.encode(text)) == text
    assert (len(ours), ours.end_of_text) == (len(theirs), theirs.eos_token_id)


@pytest.mark.slow
def test_the_example(tmp_path):
    output = run_python(
        "examples/finetune_lora.py", "--steps", 20, "--batch", 1, "--sample", 9, "--out", tmp_path, "--device", "cpu"
    )
    before, after = map(float, re.search(r"held-out loss (\S+) -> (\S+)", output).groups())
    assert after < before - 0.05
    ids = np.array([transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode(topics["if"])[:64]])
    ours = mn.compile(mn.nn.load_lora(from_pretrained(SMOL), tmp_path / "adapter"), "cpu")(ids)
    assert_close(twins.their_logits(twins.their_model(tmp_path / "merged"), ids), ours, 1e-4)
    assert_close(
        twins.their_logits(peft.PeftModel.from_pretrained(twins.their_model(SMOL), tmp_path / "adapter"), ids),
        ours,
        1e-4,
    )


@pytest.mark.slow
def test_the_benchmark(tmp_path):
    twins.tiny("llama", tmp_path)
    options = ["--seconds", 0.01, "--length", 8, "--prompts", 5, "--tokens", 4]
    assert "| LoRA steps" in run_python("-m", "benchmarks.finetune", "--model", tmp_path, *options)
