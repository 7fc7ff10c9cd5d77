"""`train` on chats, and `generate` chatting with the result."""

import io
import json

import pytest
import transformers

import meganeura as mn
from meganeura.cli import main
from meganeura.formats.config import Config
from meganeura.models.llama import Llama
from tests.models.chat_tokenizers import save
from tests.support import run_python
from tests.train.fit.job import events

TAUGHT = [("one", "two three"), ("two", "five"), ("one", "two three", "four", "one one")]
QUICK = "--from base --lora 8 --watch-every 0 --device reference"


def write_chats(path, chats):
    turns = [[{"role": role, "content": x} for role, x in zip(["user", "assistant"] * 2, chat)] for chat in chats]
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in turns))


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs one beside chats.jsonl and a base model that has no end token, and gives all that it printed."""
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 8}
    sizes |= {"vocab_size": len(mn.models.load_tokenizer(save(tmp_path / "base"))), "max_position_embeddings": 48}
    mn.seed(0)
    model = Llama(Config(config := {"model_type": "llama", "eos_token_id": None, **sizes}, "test"))
    model.load_state_dict({"lm_head.weight": 3 * model.lm_head.weight.numpy()}, strict=False)
    model._config = config
    model.save_pretrained("base")
    write_chats(tmp_path / "chats.jsonl", TAUGHT)

    def run(words, given=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(given))
        try:
            main(words.split())
        except SystemExit:
            return capsys.readouterr().err.splitlines()[-1]
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("flags", ["", pytest.param("--quantize nf4", marks=pytest.mark.slow)])
def test_the_result_gives_the_answers_that_it_was_taught(flags, command):
    assert "3 chats and 0 that are held out" in command(f"train chats.jsonl {QUICK} --lr 0.01 {flags}")
    assert len(events("run", "step")) == 100
    greedy = "--temperature 0 --device reference"
    for source in "run", "run/model --chat", f"base --adapter run/adapter --chat {flags}":
        assert command(f"generate {source} {greedy} --prompt two") == "five\n"
    assert command(f"generate run {greedy}", "one\n\nfour\n") == "two three\none one\n"
    assert command(f"generate run {greedy} --no-chat --prompt two --tokens 0") == "two\n"

    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    message = {"role": "user", "content": "one"}
    prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained("run/model").generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(ids[0]).endswith("assistant\ntwo three<|end|>")


def test_a_gguf_file_as_the_base(command):
    mn.models.from_pretrained("base").save_gguf("base.gguf", "q8_0")
    assert "100 steps" in command(f"train chats.jsonl {QUICK} --from base.gguf --lr 0.01")
    mn.models.from_pretrained("run/model").save_gguf("tuned.gguf")
    for source in "run", "tuned.gguf", "base.gguf --adapter run/adapter":
        assert command(f"generate {source} --chat --temperature 0 --device reference --prompt two") == "five\n"


def test_without_adapters_all_of_a_quantized_file_is_trained(command):
    mn.models.from_pretrained("base").save_gguf("base.gguf", "q8_0")
    assert "2 steps" in command("train chats.jsonl --from base.gguf --steps 2 --watch-every 0 --device reference")
    before, after = (mn.models.from_pretrained(name).state_dict() for name in ("base.gguf", "run/model"))
    assert [name for name in before if (before[name] == after[name]).all()] == []


def test_epochs_a_validation_and_a_resume(command, tmp_path):
    write_chats(tmp_path / "more.jsonl", [("a" * (i % 7), "b" * (i % 5)) for i in range(57)])
    train = f"train chats.jsonl more.jsonl {QUICK} --batch-size 18 --sample 2 --lr 0"
    assert "54 chats and 6 that are held out" in command(f"{train} --epochs 1")
    assert "from step 3" in command("train --resume --epochs 2 --device reference")
    command(f"{train} --steps 6 --run-dir whole")
    assert [x["step"] for x in events("run", "eval")] == [3, 6]
    assert [x["loss"] for x in events("run", "step")] == [x["loss"] for x in events("whole", "step")]
    assert "<|end|>\n<|start|>assistant\n" in events("run", "sample")[0]["text"]
    assert "is on chats" in command("train --resume --raw")


def test_mistakes(command, tmp_path):
    write_chats(tmp_path / "long.jsonl", [TAUGHT[0], ("one", "a" * 50)])
    write_chats(tmp_path / "bad.jsonl", [TAUGHT[0], ("one",)])
    for words, message in [
        ("train chats.jsonl", "Chats need a model --from"),
        (f"train bad.jsonl {QUICK}", "bad.jsonl, line 2: it has no answer"),
        (f"train long.jsonl {QUICK}", "long.jsonl, line 2: it has 61 tokens, but"),
        (f"train chats.jsonl {QUICK} --epochs 1 --steps 1", "give one of them"),
        (f"train chats.jsonl {QUICK} --raw --epochs 1", "epochs is for chats"),
        (f"train chats.jsonl {QUICK} --patience 1", "too few to hold any out"),
        ("train chats.jsonl --from base --quantize nf4", "under --lora"),
        ("generate base --no-chat --system a", "is for a chat"),
    ]:
        assert message in command(words)
    assert "1 steps" in command(f"train long.jsonl {QUICK} --context 48 --steps 1")


@pytest.mark.slow
def test_it_needs_no_pytorch(command):
    barred = "import sys; sys.modules.update(torch=None, transformers=None); from meganeura.cli import main; main()"
    for words in "train chats.jsonl --from base --lora 8 --lr 0.01", "generate run --temperature 0 --prompt two":
        output = run_python("-c", barred, *words.split(), "--device", "cpu", cwd=".")
    assert output == "five\n"
