"""Reading and writing a model's folder: odd files give the same model, and bad ones an error that names the cause."""

import json
import shutil
import sys
import tracemalloc

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
from safetensors.numpy import load_file, save_file

import meganeura as mn
from meganeura.models import from_pretrained, load_tokenizer
from tests.models import twins
from tests.support import assert_close, run_python

WEIGHTS, INDEX, NORM = "model.safetensors", "model.safetensors.index.json", "model.norm.weight"


@pytest.fixture
def folder(tmp_path):
    twins.tiny("llama", tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def sharded(tmp_path):
    twins.tiny("llama").save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    assert len(list((tmp_path / "sharded").glob("*.safetensors"))) > 2
    return tmp_path / "sharded"


def assert_holds(model, expected):
    np.testing.assert_equal(model.state_dict(), {name: np.asarray(x) for name, x in expected.items()})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("shard_size", ["1GB", "2KB"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_types_and_shards(dtype, shard_size, tmp_path):
    theirs = twins.tiny("llama").to(dtype)
    theirs.save_pretrained(tmp_path, max_shard_size=shard_size)
    model = from_pretrained(str(tmp_path))
    assert_holds(model, theirs.float().state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.context == 64
    model.save_pretrained(tmp_path)
    assert sorted(contents(tmp_path)) == ["config.json", "generation_config.json", WEIGHTS]
    assert_holds(from_pretrained(tmp_path), theirs.state_dict())
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float32"


def test_a_config_with_a_byte_order_mark_and_crlf(folder):
    expected, path = from_pretrained(folder).state_dict(), folder / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_holds(from_pretrained(folder), expected)


def test_a_file_of_the_body_alone_with_the_masks_of_old_versions(tmp_path):
    theirs = twins.tiny("gpt2", tmp_path)
    weights = {name.removeprefix("transformer."): x for name, x in load_file(tmp_path / WEIGHTS).items()}
    save_file(weights | {"h.0.attn.bias": np.ones((1, 1, 60, 60), bool)}, tmp_path / WEIGHTS)
    assert_holds(from_pretrained(tmp_path), theirs.state_dict())


def test_loading_draws_nothing_and_holds_one_copy(tmp_path):
    twins.tiny("llama", tmp_path, hidden_size=128, intermediate_size=256, num_hidden_layers=8)
    state = mn.nn.init.generator().bit_generator.state
    tracemalloc.start()
    from_pretrained(tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.3 * (tmp_path / WEIGHTS).stat().st_size
    assert mn.nn.init.generator().bit_generator.state == state


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("llama", {"model_type": "t5"}, 'model_type is "t5", but meganeura implements only "llama"'),
        ("llama", {"model_type": None}, "model_type is null"),
        ("llama", {"model_type": ["llama"]}, "model_type is"),
        ("llama", {"quantization_config": {"bits": 4}, "novel": False}, 'quantization_config={"bits": 4}, novel=false'),
        ("llama", {"auto_map": {"AutoModel": "x.Y"}}, "auto_map"),
        ("llama", {"sliding_window": 4}, "sliding_window=4"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("llama", {"hidden_act": "mish"}, 'hidden_act is "mish"'),
        ("llama", {"rope_interleaved": True}, "rope_interleaved is true"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 'rope_type is "dynamic"'),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_parameters says otherwise"),
        ("llama", {"rope_theta": 5}, "rope_theta is 5, but the rotary settings beside it say 10000"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2, "mscale": 3}}, "mscale=3"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"rope_theta": 1}}, "rope_theta is 1"),
        ("llama", {"rope_parameters": 3}, "must be an object"),
        ("llama", {"hidden_size": "16"}, 'hidden_size is "16", but it must be an integer'),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("llama", {"vocab_size": 2**30}, "elements"),
        ("llama", {"num_key_value_heads": 3}, "must divide num_attention_heads"),
        ("llama", {"head_dim": 3}, "even width"),
        ("llama", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("llama", {"tie_word_embeddings": "no"}, "true or false"),
        ("llama", {"tie_word_embeddings": False}, "'lm_head.weight' is missing"),
        ("llama", {"num_hidden_layers": 9}, "'model.layers.1.self_attn.q_proj.weight' is missing.*; 62 more"),
        ("mistral", {"attention_bias": True}, "attention_bias is true"),
        ("qwen2", {"layer_types": ["full_attention"]}, "each of 2 layers"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention is true"),
        ("gpt2", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("gpt2", {"attn_pdrop": 2}, "attn_pdrop is 2"),
        ("mamba", {"hidden_act": "relu"}, "hidden_act"),
        ("resnet", {"layer_type": "preactivation"}, "layer_type"),
        ("resnet", {"depths": [1]}, "depths"),
        ("resnet", {"num_labels": 3}, "id2label names 23 classes"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 10**400}}, "factor is 1000"),
    ],
)
def test_settings_that_cannot_be_honoured(kind, settings, message, tmp_path):
    twins.tiny(kind, tmp_path)
    twins.edit_config(tmp_path, **settings)
    with pytest.raises(mn.Error, match=message):
        from_pretrained(tmp_path)


def test_the_caller_can_waive_a_setting_but_not_misspell_one(folder):
    twins.edit_config(folder, trained_by="someone")
    assert from_pretrained(folder, trained_by=None, max_position_embeddings=7).context == 7
    with pytest.raises(mn.Error, match="atention_dropout"):
        from_pretrained(folder, trained_by=None, atention_dropout=0.1)
    with pytest.raises(mn.Error, match="JSON can hold"):
        from_pretrained(folder, dtype=torch.float32)
    for settings in ({"dtype": "int8"}, {"torch_dtype": "float64"}, {"num_labels": 3}):
        with pytest.raises(mn.Error, match=f" {next(iter(settings))} is "):
            from_pretrained(folder, trained_by=None, **settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rms_norm_eps": None, "use_cache": None, "quantization_config": None, "rope_parameters": None}),
        ("llama", {"rms_norm_eps": 1, "mlp_bias": 0, "dtype": "float32"}),
        ("mistral", {"sliding_window": None}),
        ("gpt2", {"scale_attn_weights": None, "n_inner": None}),
        ("mamba", {"time_step_rank": None}),
        ("resnet", {"num_labels": None}),
    ],
)
def test_transformers_loads_what_was_saved_with_the_settings_of_the_caller(kind, settings, tmp_path):
    theirs, (x, _) = twins.tiny(kind, tmp_path), twins.batch(kind)
    assert_holds(model := from_pretrained(tmp_path, **settings), theirs.state_dict())
    model.save_pretrained(tmp_path)
    assert_close(mn.compile(model, "reference")(x), twins.their_logits(twins.their_model(tmp_path), x))


def test_all_weights_that_do_not_fit_are_named(folder):
    weights, up = load_file(folder / WEIGHTS), "model.layers.0.mlp.up_proj.weight"
    del weights["model.layers.0.input_layernorm.weight"]
    save_file(weights | {NORM: np.ones(3), "score": np.ones(1), up: weights[up].astype(np.int8)}, folder / WEIGHTS)
    with pytest.raises(mn.Error) as error:
        from_pretrained(folder)
    for part in ("input_layernorm.weight' is missing", "'score' is unexpected", "shape (3,), not (16,)", "type I8"):
        assert part in str(error.value)


def test_a_tied_head_may_be_stored_but_must_be_equal(folder):
    weights, expected = load_file(folder / WEIGHTS), from_pretrained(folder).state_dict()
    save_file(weights | {"lm_head.weight": expected["lm_head.weight"]}, folder / WEIGHTS)
    assert_holds(from_pretrained(folder), expected)
    save_file(weights | {"lm_head.weight": expected["lm_head.weight"] + 1}, folder / WEIGHTS)
    with pytest.raises(mn.Error, match="tied but differ"):
        from_pretrained(folder)


def claiming(shape, end):
    header = json.dumps({NORM: {"dtype": "F32", "shape": shape, "data_offsets": [0, end]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(64)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (WEIGHTS, lambda data: data[:-1], "cut short"),
        (WEIGHTS, lambda data: data[:50], "cut short"),
        (WEIGHTS, lambda data: b"", "cut short"),
        (WEIGHTS, lambda data: b"\xff" * 8 + data[8:], "damaged"),
        (WEIGHTS, lambda data: claiming([2**40], 2**42), "damaged"),
        (WEIGHTS, lambda data: claiming([2**40], 64), "damaged"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: b'{"\xff": 1}', "not valid JSON"),
        ("config.json", lambda data: b"[" * 10**5, "not valid JSON"),
        ("config.json", lambda data: b"[]", "must hold a JSON object"),
    ],
)
def test_damaged_files(name, damage, message, folder):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(mn.Error, match=f"{name} .*{message}"):
        from_pretrained(folder)


@pytest.mark.parametrize("shard", ["../model/" + WEIGHTS, "..\\x.safetensors", "C:x.safetensors", "x.bin", 3, "whole"])
def test_a_shard_must_lie_in_the_folder(shard, sharded, folder):
    twins.edit_config(sharded, name=INDEX, weight_map={NORM: str(folder / WEIGHTS) if shard == "whole" else shard})
    with pytest.raises(mn.Error, match="not a safetensors file in its own folder"):
        from_pretrained(sharded)


def test_a_wrong_index(sharded):
    homes = json.loads((sharded / INDEX).read_text())["weight_map"]
    shutil.copy(sharded / homes[NORM], sharded / "twice.safetensors")
    for weight_map, message in [
        ([], "no weight_map"),
        (homes | {NORM: "absent.safetensors"}, "cannot read .*absent.safetensors"),
        (homes | {"ghost": homes[NORM]}, "'ghost' is not in"),
        (homes | {"ghost": "twice.safetensors"}, "is in both"),
    ]:
        twins.edit_config(sharded, name=INDEX, weight_map=weight_map)
        with pytest.raises(mn.Error, match=message):
            from_pretrained(sharded)


def test_folders_without_a_model(folder):
    save_file({}, folder / WEIGHTS, {"meganeura": "2"})
    with pytest.raises(mn.Error, match="format version 2"):
        from_pretrained(folder)
    (folder / WEIGHTS).rename(folder / "pytorch_model.bin")
    for source, message in [
        (folder, "Pickles such as pytorch_model.bin are never read"),
        (folder.parent, "has no config.json"),
        (str(folder / "absent"), "absent is not a folder$"),
        (folder / "config.json", "is not a folder$"),
        (None, "name of a folder"),
        ("", "name of a folder"),
        ("a\0", "name of a folder"),
    ]:
        with pytest.raises(mn.Error, match=message):
            from_pretrained(source)


def test_only_the_needed_files_of_one_commit_are_fetched(sharded, monkeypatch, capsys):
    asked = []

    def download(name, revision, allow_patterns, tqdm_class):
        tqdm_class(desc="Fetching", total=1).close()
        if name != "some/model":
            raise ConnectionError("no such model")
        asked.append((revision, set(allow_patterns)))
        return str(sharded)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert_holds(from_pretrained("some/model"), twins.tiny("llama").state_dict())
    assert [revision for revision, _ in asked] == [None, sharded.name, sharded.name]
    assert "Fetching" not in capsys.readouterr().err
    assert asked[2][1] == {path.name for path in sharded.glob("*.safetensors")}
    asked.clear()
    from_pretrained("some/model", revision="v1")
    assert [revision for revision, _ in asked] == ["v1", sharded.name, sharded.name]
    for source, revision, message in [(sharded, "v1", "is a folder"), ("some/model", 3, "not 3")]:
        with pytest.raises(mn.Error, match=f"revision .*{message}"):
            from_pretrained(source, revision=revision)
    asked.clear()
    with pytest.raises(mn.Error, match="novel"):
        from_pretrained("some/model", novel=1)
    assert not [name for _, names in asked for name in names if "safetensors" in name]
    with pytest.raises(mn.Error, match=r"some/other is not a folder, and cannot be fetched.*no such model"):
        from_pretrained("some/other")


def test_the_extras_are_needed_only_where_they_are_used(tmp_path, monkeypatch):
    twins.tiny("llama").bfloat16().save_pretrained(tmp_path)
    code = """
import sys, meganeura
print(sys.modules.keys() & {"huggingface_hub", "tokenizers", "ml_dtypes"})
print(type(meganeura.models.from_pretrained(sys.argv[1])).__name__)
"""
    assert run_python("-c", code, tmp_path).split() == ["set()", "Llama"]
    for module, attempt in {
        "ml_dtypes": lambda: from_pretrained(tmp_path),
        "huggingface_hub": lambda: from_pretrained("some/model"),
        "tokenizers": lambda: load_tokenizer(tmp_path),
    }.items():
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(mn.Error, match=rf'{module}: pip install .*"{module}[<>]'):
            attempt()


def test_the_tokenizer_is_saved_although_its_folder_is_gone(folder, tmp_path):
    (folder / "tokenizer.json").write_text("words")
    model = from_pretrained(folder)
    shutil.rmtree(folder)
    model.save_pretrained(saved := tmp_path / "new" / "folder")
    assert (saved / "tokenizer.json").read_text() == "words"
    assert (saved / WEIGHTS).stat().st_mode == (saved / "config.json").stat().st_mode


def test_a_save_that_fails_loses_nothing(sharded, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    model, before = from_pretrained(sharded), contents(sharded)
    with pytest.raises(mn.Error, match="cannot write"):
        model.save_pretrained(sharded / "config.json")
    monkeypatch.setattr("meganeura.formats.files.save_file", full)
    with pytest.raises(mn.Error, match="No space left"):
        model.save_pretrained(sharded)
    assert contents(sharded) == before


def test_what_could_not_be_loaded_again_is_not_saved(folder, tmp_path):
    model = from_pretrained(folder)
    model.lm_head = mn.nn.Linear(16, 5)
    with pytest.raises(mn.Error, match=r"cannot describe, at 'lm_head.bias'; 'lm_head.weight'"):
        model.save_pretrained(folder)
    with pytest.raises(mn.Error, match="cannot describe"):
        mn.models.MambaLM(5, 8, 1, head=mn.nn.PrototypeHead(8, 5)).save_pretrained(folder)
    mn.nn.save_lora(model := mn.nn.add_lora(from_pretrained(folder), 2), tmp_path)
    with pytest.raises(mn.Error, match="holds an adapter"):
        model.save_pretrained(tmp_path)
    with pytest.raises(mn.Error, match="only an adapter"):
        from_pretrained(tmp_path)


def test_a_model_and_an_adapter_never_share_a_folder(folder, tmp_path):
    model = mn.nn.add_lora(from_pretrained(folder), 2)
    with pytest.raises(mn.Error, match="holds a model"):
        mn.nn.save_lora(model, folder)
    mn.nn.save_lora(model, tmp_path / "adapter")
    shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(mn.Error, match="both a model and an adapter"):
        from_pretrained(folder)


def test_an_adapter_is_not_saved_without_the_new_weights_under_it(folder, tmp_path):
    twins.tiny("resnet", tmp_path / "resnet")
    (grown := from_pretrained(folder)).grow(1)
    for model in (grown, from_pretrained(tmp_path / "resnet", num_labels=4)):
        with pytest.raises(mn.Error, match="would lose the model's new head or blocks"):
            mn.nn.save_lora(mn.nn.add_lora(model, 2), tmp_path / "adapter")


def test_a_tokenizer_in_a_folder(tmp_path):
    with pytest.raises(mn.Error, match=r"has no tokenizer\.json"):
        load_tokenizer(tmp_path)
    (path := tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(mn.Error, match="is not a tokenizer"):
        load_tokenizer(tmp_path)
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.add_special_tokens(["<end>"])
    inner.enable_truncation(2)
    path.write_text(inner.to_str(), encoding="utf-8-sig")
    tokenizer = load_tokenizer(tmp_path)
    ids = tokenizer.encode("a b c <end>")
    assert (ids.tolist(), ids.dtype, len(tokenizer), tokenizer.end_of_text) == ([0, 1, 2, 3], np.int32, 4, None)
    assert tokenizer.decode(ids) == "a b ? <end>" and tokenizer.decode(tokenizer.encode("")) == ""
    for name, values, end in [
        ("config.json", {"eos_token_id": [1, 2]}, 1),
        ("tokenizer_config.json", {"eos_token": {"content": "<end>"}}, 3),
    ]:
        (tmp_path / name).write_text(json.dumps(values))
        assert load_tokenizer(tmp_path).end_of_text == end
    for method, argument, message in [
        (tokenizer.encode, b"a", "takes a string"),
        (tokenizer.encode, "\ud800", "not valid Unicode"),
        (tokenizer.decode, [4], "outside the range 0 to 3"),
        (tokenizer.decode, [[0]], "one row"),
        (tokenizer.decode, 0, "one row"),
    ]:
        with pytest.raises(mn.Error, match=message):
            method(argument)
