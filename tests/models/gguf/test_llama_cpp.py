"""Against llama.cpp's own programs, which must be on the path."""

import ast
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pytest

from meganeura import models
from tests.models.gguf.cases import CASES, TEXTS, TOKENIZERS, logits, with_tokenizer
from tests.support import ROOT, assert_close, run_python

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXACT = "--threads", 1, "--ctx-size", 256, "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"


def command(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return [program, *map(str, arguments)]


def run(*arguments, text=""):
    done = subprocess.run(command(*arguments), input=text.encode(), capture_output=True, timeout=900)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout.decode(errors="replace")


def their_tokens(path, text):
    return json.loads(run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable", text=text))


@contextmanager
def serving(path):
    """Gives a function that posts to llama-server, on a socket in a folder of its own."""

    def post(route, **values):
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(address)
            connection.request("POST", route, json.dumps(values))
            return json.load(connection.getresponse())

    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/llama.sock"
        server = subprocess.Popen(command("llama-server", "-m", path, "--host", address, "--no-warmup", *EXACT))
        try:
            while not os.path.exists(address) or "error" in post("/tokenize", content=""):
                assert server.poll() is None
                time.sleep(0.2)
            yield post
        finally:
            server.kill()
            server.wait()


def their_prompt(post, messages):
    return post("/tokenize", content=post("/apply-template", messages=messages)["prompt"], add_special=True)["tokens"]


def their_answer(path, messages):
    with serving(path) as post:
        [choice] = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=24)["choices"]
    return choice["message"]["content"]


def their_logits(path, text):
    """Of the last token."""
    run("llama-debug", "-m", path, "-p", text, *EXACT, "--save-logits", "--logits-output-dir", path.with_suffix(""))
    return np.fromfile(path.with_suffix("") / f"llamacpp-{path.stem}.bin", np.float32)


def requantized(path, kind, *options):
    run("llama-quantize", *options, path, made := path.with_name(f"{kind}.gguf"), kind, 1)
    return made


@pytest.mark.parametrize("case", CASES)
def test_logits_agree(case, tmp_path):
    model = with_tokenizer("smollm", tmp_path, case)
    model.save_gguf(path := tmp_path / "model.gguf")
    expected = logits(model, their_tokens(path, TEXTS[0]))[-1]
    # For Gemma's GELU it looks up float16 values in a table.
    assert_close(their_logits(requantized(path, "F32"), TEXTS[0]), expected, 3e-3 if "gemma" in case else 1e-4)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokens_agree(name, tmp_path):
    with_tokenizer(name, tmp_path).save_gguf(path := tmp_path / "model.gguf")
    original, read = models.load_tokenizer(tmp_path), models.load_tokenizer(path)
    for text in *TEXTS, (ROOT / "docs/guides/data.md").read_text(encoding="utf-8"):
        assert their_tokens(path, text) == original.encode(text).tolist() == read.encode(text).tolist()
    chat = [{"role": role, "content": text} for role, text in zip(("user", "assistant", "user"), TEXTS)]
    with serving(path) as post:
        assert their_prompt(post, chat) == original.chat(chat, True).tolist()


@pytest.mark.parametrize(
    "kind", ["BF16", "Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "IQ4_NL"]
)
def test_files_of_llama_quantize_load(kind, tmp_path):
    with_tokenizer("smollm", tmp_path, width=256).save_gguf(tmp_path / "model.gguf")
    path = requantized(tmp_path / "model.gguf", kind)
    floats = requantized(path, "F32", "--allow-requantize")  # in blocks, llama.cpp rounds the activations too
    assert_close(
        logits(models.from_pretrained(path), their_tokens(path, TEXTS[0]))[-1], their_logits(floats, TEXTS[0]), 1e-4
    )


def test_a_split_file_loads(tmp_path):
    (model := with_tokenizer("smollm", tmp_path)).save_gguf(tmp_path / "model.gguf")
    run("llama-gguf-split", "--split-max-tensors", 8, tmp_path / "model.gguf", tmp_path / "part")
    np.testing.assert_equal(
        models.from_pretrained(tmp_path / "part-00001-of-00003.gguf").state_dict(), model.state_dict()
    )


@pytest.fixture(scope="module")
def smol(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("smol"), models.from_pretrained(SMOL)
    for kind in None, "q8_0", "q4_0":
        model.save_gguf(folder / f"ours-{kind}.gguf", kind)
    return folder


def test_a_published_tokenizer_gives_the_same_tokens(smol):
    original, read = models.load_tokenizer(SMOL), models.load_tokenizer(path := smol / "ours-None.gguf")
    for text in *TEXTS, "<|im_start|>user\nHi<|im_end|>\n", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"):
        assert their_tokens(path, text) == original.encode(text).tolist() == read.encode(text).tolist()
        assert read.decode(read.encode(text)) == text


@pytest.mark.parametrize("kind", [None, "q8_0", "q4_0", "Q4_K_M"])
def test_a_published_model_gives_the_same_answer(kind, smol):
    path = requantized(smol / "ours-None.gguf", kind) if kind == "Q4_K_M" else smol / f"ours-{kind}.gguf"
    model, tokenizer = models.from_pretrained(path), models.load_tokenizer(path)
    prompt = tokenizer.chat(chat := [{"role": "user", "content": "What is the capital of France?"}], True)
    answer = tokenizer.decode(model.generate(prompt, 24, temperature=0, device="cpu"))
    # Whether it goes on after the first sentence is nearly a tie, which rounded activations can turn.
    assert their_answer(path, chat).startswith("The capital of France is Paris")
    floats = requantized(path, "F32", "--allow-requantize")
    assert their_answer(floats, chat) == answer
    floats.unlink()


def test_a_model_that_was_tuned_on_a_4_bit_base_gives_the_answers_that_it_was_taught(tmp_path):
    command("llama-completion")  # to skip before the training
    path = ROOT / "examples/instruction_tuning.py"
    taught = ast.literal_eval(re.search(r"FACTS = (\{.*?\})", path.read_text(encoding="utf-8"), re.DOTALL)[1])
    print(output := run_python(path, cwd=tmp_path))
    # It gets only the question, and takes the template and the end token from the file.
    chat = "--jinja", "--conversation", "--single-turn", "--temp", 0, "-n", 40, "--no-display-prompt", "--threads", 1
    for question, answer in taught.items():
        assert f"> {question}\n{answer}\n" in output
        theirs = run("llama-completion", "-m", tmp_path / "tuned.gguf", "-p", question, *chat)
        assert theirs.strip() == f"{answer} [end of text]"
