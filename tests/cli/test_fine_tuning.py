"""`train --from`, and `generate` with each thing that it writes."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import meganeura as mn
from meganeura import nn
from meganeura.cli import main
from tests.support import assert_close
from tests.train.fit.job import events

WORDS = ["<end>", "one", "two", "three", "four", "five"]


def save_base(folder, words=WORDS):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=8, max_position_embeddings=16, initializer_range=0.3, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<end>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>").save_pretrained(folder)


@pytest.mark.parametrize("lora", [4, pytest.param(None, marks=pytest.mark.slow)])
def test_transformers_loads_the_result_and_generate_continues_with_it(lora, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_base("base")
    (tmp_path / "text.txt").write_text(" ".join(WORDS[1:] * 100))
    flags = "--context 8 --batch-size 4 --steps 150 --lr 0.03 --sample 0 --watch-every 0 --device cpu"
    main(f"train text.txt --from base {flags}{f' --lora {lora}' * bool(lora)}".split())
    assert events("run", "eval")[-1]["loss"] < events("run", "step")[0]["loss"] / 2

    model = mn.models.from_pretrained("base")
    mn.load_weights(nn.add_lora(model, lora) if lora else model, "run")
    ids = transformers.AutoTokenizer.from_pretrained("run/model")("one two three", return_tensors="pt").input_ids
    theirs = transformers.AutoModelForCausalLM.from_pretrained("run/model")(ids).logits.detach().numpy()
    assert_close(mn.compile(model, "reference")(ids), theirs)
    assert np.argmax(theirs[0], -1).tolist() == [2, 3, 4]

    for source in ["run", "run/model", *["base --adapter run/adapter"] * bool(lora)]:
        capsys.readouterr()
        main([*f"generate {source} --tokens 3 --temperature 0 --device cpu --prompt".split(), "one two"])
        assert capsys.readouterr().out == "one two three four five\n"


def test_the_result_has_the_tokenizer_that_it_was_trained_with(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_base("base")
    save_base("other", WORDS[::-1])
    (tmp_path / "text.txt").write_text(" ".join(WORDS[1:] * 100))
    flags = "--context 8 --batch-size 4 --steps 1 --sample 0 --watch-every 0 --validation-batches 0 --device reference"
    main(f"train text.txt --from base --tokenizer other --lora 1 {flags}".split())
    assert mn.models.load_tokenizer("run/model").encode("one two").tolist() == [4, 3]
    with pytest.raises(SystemExit):
        main(["generate", "run/adapter"])
    assert "pass this folder as --adapter" in capsys.readouterr().err
