"""A model from a file trains and generates as it does in its own library."""

import copy
import json
import warnings

import numpy as np
import onnx
import pytest
import tokenizers
import torch
import transformers
from torch import nn
from torch.nn import functional as F

import meganeura as mn
from meganeura.cli import main
from meganeura.models import from_pretrained, load_tokenizer
from tests.interop.onnx.exports import Function
from tests.models import twins
from tests.support import assert_close

OLDER = {"dynamo": False}


@pytest.fixture
def export(tmp_path):
    torch.manual_seed(0)

    def export(model, x, **options):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(model.eval(), (x,), tmp_path / "model.onnx", verbose=False, **options)
        return tmp_path / "model.onnx"

    return export


def trainer_of(module):
    return mn.Trainer(module, mn.mse_loss, mn.SGD(0.3), device="reference")


def check_training(module, model, x):
    """The same number of weights, and the same results after three steps."""
    assert sum(p.size for p in module.parameters() if not p.frozen) == sum(p.numel() for p in model.parameters())
    model = copy.deepcopy(model)
    target, trainer = torch.randn_like(model(x)), trainer_of(module)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(3):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            trainer.step(x.numpy(), target.numpy())
        optimizer.zero_grad()
        F.mse_loss(model(x), target).backward()
        optimizer.step()
    assert_close(mn.compile(module, "reference")(x.numpy()), model(x).detach().numpy(), 1e-4)


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), torch.randn(2, 5, 8)


def norms():
    """Gains of ones and biases of zeros, which equal each other, the statistics, and the exporter's own constants."""
    zeroed, again = nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)
    nn.init.zeros_(zeroed.bias)
    layers = [nn.LayerNorm(6), nn.GroupNorm(4, 4), nn.PReLU(4), zeroed, again, nn.PReLU(4), nn.BatchNorm2d(4), again]
    layers += [nn.InstanceNorm2d(4, affine=True), nn.Tanh(), nn.LayerNorm(6, elementwise_affine=False)]
    return nn.Sequential(*layers), torch.randn(2, 4, 6, 6)


def tied_and_copied():
    """The exporter merges small tensors only, and makes a copy of a large one for each use."""
    big, small = nn.Linear(40, 40), nn.Linear(40, 8)
    tied = nn.Linear(40, 40)
    tied.weight = big.weight

    def forward(m, x):
        x = m.tied(m.big(m.big(x).tanh()).tanh())
        return F.linear(m.small(x).tanh(), m.small.weight.t()) + m.twin(x.tanh()).sum(-1, keepdim=True) / 8

    return Function(forward, big=big, tied=tied, small=small, twin=copy.deepcopy(small)), torch.randn(2, 3, 40)


@pytest.mark.parametrize("options", [{}, OLDER], ids=["newer", "older"])
@pytest.mark.parametrize("make", [encoder, norms, tied_and_copied])
def test_equal_weights_train_apart_and_tied_ones_together(make, options, export):
    model, x = make()
    check_training(mn.load_onnx(export(model, x, **options)), model, x)


def same_input():
    layer = nn.Linear(8, 8)
    return Function(lambda m, x: m.a(x) * m.b(x).tanh(), a=layer, b=copy.deepcopy(layer))


def computed():
    start, rate = nn.Parameter(torch.randn(1, 1, 8)), nn.Parameter(torch.randn(8))
    return Function(lambda m, x: (x + m.start.expand(2, 5, 8)) * m.rate.exp(), start=start, rate=rate)


def crossed():
    layer = nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)
    return Function(lambda m, x: m.layer(x, x.cos()), layer=layer)


def straight_through():
    def forward(m, x):
        return m.b((y := m.a(x)) + (y.round() - y).detach())

    return Function(forward, a=nn.Linear(8, 8), b=nn.Linear(8, 8))


def without_biases():
    layer = nn.Linear(8, 8, bias=False)
    return nn.Sequential(layer, nn.Tanh(), copy.deepcopy(layer))


@pytest.mark.parametrize(
    ("make", "options", "remedy"),
    [
        (same_input, {}, "optimize"),
        (computed, {}, "optimize"),
        (straight_through, {}, "optimize"),
        pytest.param(crossed, {}, "optimize", marks=pytest.mark.slow),
        (without_biases, OLDER, "do_constant_folding"),
    ],
)
def test_where_the_file_cannot_tell_the_error_gives_an_option_that_helps(make, options, remedy, export):
    model, x = make(), torch.randn(2, 5, 8)
    module = mn.load_onnx(path := export(model, x, **options))
    assert_close(mn.compile(module, "reference")(x.numpy()), model(x).detach().numpy())
    with pytest.raises(mn.Error, match=f"{remedy}=False"):
        trainer_of(module).step(x.numpy(), x.numpy())
    trainer_of(mn.load_onnx(path, trained="*")).step(x.numpy(), x.numpy())
    check_training(mn.load_onnx(export(model, x, **options, **{remedy: False})), model, x)


def test_the_row_of_an_embeddings_padding_is_not_trained(export):
    model, x = nn.Sequential(nn.Embedding(9, 8, padding_idx=-2), nn.Linear(8, 8)), torch.tensor([[1, 7, 0, 7]])
    check_training(mn.load_onnx(export(model, x)), model, x)


@pytest.mark.parametrize(("options", "remedy"), [({}, "optimize"), (OLDER, "do_constant_folding")])
def test_a_folded_batch_norm_is_a_warning(options, remedy, export):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4)), torch.randn(2, 4, 3, 3)
    with pytest.warns(RuntimeWarning, match=f"{remedy}=False"):
        trainer_of(mn.load_onnx(export(model, x, **options))).step(x.numpy(), x.numpy())
    check_training(mn.load_onnx(export(model, x, **options, **{remedy: False})), model, x)


@pytest.mark.parametrize("options", [{}, OLDER], ids=["newer", "older"])
def test_weights_and_checkpoints_under_the_files_own_names_load(options, export, tmp_path):
    """Older checkpoints have those, with one value for all that the exporter had merged."""
    model, x = encoder()
    path, parent = export(model, x, **options), mn.nn.Module()
    graph = onnx.load(path).graph
    own = {t.name for t in graph.initializer} | {n.output[0] for n in graph.node if n.output[0].startswith("layers.")}
    parent.body = mn.load_onnx(path)
    old = {name: value + 1 for name, value in parent.body.state_dict().items() if name in own}
    expected = {name: value + 1 for name, value in parent.body.state_dict().items()}
    expected |= {name: 0 * x for name, x in expected.items() if "out_proj.bias" in name and name not in own}
    assert len(old) < len(expected)
    parent.load_state_dict({f"body.{name}": value for name, value in old.items()})
    assert all(np.array_equal(value, expected[name]) for name, value in parent.body.state_dict().items())
    with pytest.raises(mn.Error, match="is missing"):
        parent.body.load_state_dict(dict(list(expected.items())[:-1]))


def test_copies_that_were_trained_apart_load_if_they_are_named(export):
    layer = nn.Linear(40, 40, bias=False)
    path = export(nn.Sequential(layer, nn.Tanh(), layer), torch.randn(2, 3, 40))
    old = {name: value * i for i, (name, value) in enumerate(mn.load_onnx(path).state_dict().items())}
    with pytest.raises(mn.Error, match="one tied weight but differ"):
        mn.load_onnx(path).load_state_dict(old)
    mn.load_onnx(path, trained=list(old)).load_state_dict(old)


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.linear = nn.Parameter(torch.tensor(0.5)), nn.Linear(8, 8)
        table = torch.sin(torch.arange(5)[:, None] / 3.0 ** torch.arange(8))
        buffers = {"mean": torch.randn(8), "std": 1 + torch.rand(8), "table": table, "basis": torch.randn(8, 8) / 3}
        for name, value in buffers.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.linear(((x - self.mean) / self.std + self.table) @ self.basis) * self.gain


def test_the_user_says_which_tensors_are_buffers(export):
    model, x, names = Buffered(), torch.randn(2, 5, 8), ["mean", "std", "table", "basis"]
    module = mn.load_onnx(path := export(model, x, **OLDER))
    with pytest.raises(mn.Error, match="parameters or buffers: 'gain', 'mean', 'std', 'table', 'basis'"):
        trainer_of(module).step(x.numpy(), x.numpy())
    for trained in ("*", ["gain"]):
        check_training(said := mn.load_onnx(path, trained=trained, fixed=names), model, x)
    assert said.state_dict().keys() == module.state_dict().keys()
    module = mn.load_onnx(path, trained="gain")
    for name in names:
        dict(module.named_parameters())[name].freeze()
    check_training(module, model, x)
    for wrong, message in [({"fixed": ["meen"]}, "did you mean 'mean'"), ({"trained": 3}, "takes the names")]:
        with pytest.raises(mn.Error, match=message):
            mn.load_onnx(path, **wrong)


def test_a_use_alone_does_not_tell_a_parameter_from_a_buffer(export):
    def forward(m, x):
        return F.layer_norm(m.linear(x), (8,), m.scale).sigmoid() ** m.power + m.bias

    model = Function(forward, linear=nn.Linear(8, 8), power=nn.Parameter(torch.full((1,), 3.0)))
    for name in ("scale", "bias"):
        model.register_buffer(name, torch.randn(8))
    path = export(model, x := torch.randn(2, 5, 8), **OLDER)
    with pytest.raises(mn.Error, match="parameters or buffers: 'power', 'scale', 'bias'"):
        trainer_of(mn.load_onnx(path)).step(x.numpy(), x.numpy())
    check_training(mn.load_onnx(path, trained="power", fixed=["scale", "bias"]), model, x)


def test_a_buffer_that_lost_its_name_is_not_trained(export):
    model = Function(lambda m, x: m.linear(x + m.table[:5]), linear=nn.Linear(8, 8))
    model.register_buffer("table", torch.randn(9, 8))
    path = export(model, x := torch.randn(2, 5, 8), **OLDER)
    with pytest.raises(mn.Error, match="onnx::Add") as error:
        trainer_of(mn.load_onnx(path)).step(x.numpy(), x.numpy())
    check_training(mn.load_onnx(path, fixed=str(error.value).split("'")[1]), model, x)


PROMPT = np.random.default_rng(0).integers(0, 23, 40).tolist()
GREEDY = {"temperature": 0, "device": "reference"}


@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "linear", "factor": 4.0}, 64),
        ({"rope_type": "default"}, 16),
    ],
)
def test_rotary_positions_go_on_past_the_configs(rope, context, tmp_path):
    settings = {
        "max_position_embeddings": 16,
        "use_sliding_window": False,
        "rope_parameters": rope | {"rope_theta": 50},
    }
    theirs, model = twins.tiny("qwen2", tmp_path, **settings), from_pretrained(tmp_path)
    assert model.generate(PROMPT, 30, **GREEDY).tolist() == twins.their_tokens(theirs, PROMPT, 30)
    assert model.context == context


def their_ids(folder, prompt, count):
    ids = torch.tensor([prompt])
    result = twins.their_model(folder).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count)
    return result[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "make",
    [
        lambda ids: {"repetition_penalty": 1.7},
        lambda ids: {"no_repeat_ngram_size": 1},
        lambda ids: {"no_repeat_ngram_size": 2},
        lambda ids: {"suppress_tokens": ids[2:4]},
        lambda ids: {"begin_suppress_tokens": ids[:1]},
        lambda ids: {"bad_words_ids": [ids[:2], ids[-1:]]},
        lambda ids: {"eos_token_id": [ids[0], ids[1]], "min_new_tokens": 16},
        lambda ids: {"eos_token_id": ids[0], "min_length": 19},
    ],
)
@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_penalties_and_bans(make, name, tmp_path):
    plain = twins.their_tokens(twins.tiny("llama", tmp_path), PROMPT[:3], 16)
    twins.edit_config(tmp_path, name=name, **make(plain))
    if name == "config.json":
        (tmp_path / "generation_config.json").unlink()
    assert from_pretrained(tmp_path).generate(PROMPT[:3], 16, **GREEDY).tolist() == their_ids(tmp_path, PROMPT[:3], 16)
    assert their_ids(tmp_path, PROMPT[:3], 16) != plain


@pytest.mark.parametrize(
    "settings",
    [{"do_sample": False}, {"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-5}],
    ids=lambda settings: next(iter(settings)),
)
def test_the_files_settings_are_the_defaults_of_sampling(settings, tmp_path):
    expected = twins.their_tokens(twins.tiny("llama", tmp_path), PROMPT[:3], 12)
    twins.edit_config(tmp_path, name="generation_config.json", **{"do_sample": True} | settings)
    model = from_pretrained(tmp_path, **dict.fromkeys({"min_p"} & settings.keys()))
    assert from_pretrained(tmp_path).generate(PROMPT[:3], 12, device="reference").tolist() == expected
    assert (
        model.generate(PROMPT[:3], 12, temperature=9, top_k=None, top_p=None, device="reference").tolist() != expected
    )


def test_a_way_of_generating_that_is_not_implemented_is_refused(tmp_path):
    twins.tiny("llama", tmp_path)
    twins.edit_config(tmp_path, name="generation_config.json", num_beams=4, typical_p=1.0)
    model = from_pretrained(tmp_path)
    with pytest.raises(mn.Error, match=r"generation_config\.json .* sets num_beams=4, which .* as None"):
        model.generate([1], 1, **GREEDY)
    from_pretrained(tmp_path, num_beams=None).save_pretrained(tmp_path)
    from_pretrained(tmp_path).generate([1], 1, **GREEDY)


def save_tokenizer(folder, kind):
    if kind == "Bert":
        inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(unk_token="[UNK]"))
        inner.normalizer, inner.decoder = tokenizers.normalizers.BertNormalizer(), tokenizers.decoders.WordPiece()
        inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        trainer = tokenizers.trainers.WordPieceTrainer(special_tokens=["[UNK]"], show_progress=False)
    else:
        inner, alphabet = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel.alphabet()
        if kind == "Llama":
            inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        else:
            inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
            inner.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
        )
    inner.train_from_iterator(["one two , one 's <tool> three ."], trainer)
    if kind == "Bert":
        inner.post_processor = tokenizers.processors.Sequence([])
    else:
        inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.save(str(folder / "tokenizer.json"))


TOOL = {"content": "<tool>", "special": False, "normalized": False}


@pytest.mark.parametrize(
    ("kind", "settings", "others"),
    [
        ("", {"added_tokens_decoder": {"901": {"content": "<call>", "lstrip": True}, "900": TOOL}}, {}),
        ("Qwen2", {"added_tokens_decoder": {"2": {"content": "</s>", "special": True}, "900": TOOL}}, {}),
        ("", {"pad_token": "<call>", "eos_token": {"__type": "AddedToken", "content": "<tool>", "rstrip": True}}, {}),
        ("", {"additional_special_tokens": ["<tool>"], "image_token": "<call>"}, {}),
        ("", {"extra_special_tokens": {"tool_token": "<tool>"}}, {}),
        ("", {}, {"added_tokens.json": {"<tool>": 900}, "special_tokens_map.json": {"sep_token": "<call>"}}),
        ("", {"split_special_tokens": True}, {}),
        ("GPT2", {"add_prefix_space": True}, {}),
        ("GPTNeoX", {"add_bos_token": True}, {}),
        ("Llama", {"add_prefix_space": False}, {}),
        ("Llama", {"legacy": True}, {}),
        ("Bert", {"do_lower_case": False, "clean_up_tokenization_spaces": True}, {}),
    ],
)
def test_a_tokenizers_settings(kind, settings, others, tmp_path):
    save_tokenizer(tmp_path, kind)
    unnamed = dict.fromkeys(("sep_token", "pad_token", "cls_token", "mask_token")) if kind == "Bert" else {}
    settings = {"tokenizer_class": f"{kind or 'PreTrained'}TokenizerFast", **settings}
    for name, values in {"tokenizer_config.json": settings, **others}.items():
        (tmp_path / name).write_text(json.dumps(values | unnamed))
    theirs, ours = transformers.AutoTokenizer.from_pretrained(tmp_path), load_tokenizer(tmp_path)
    text = "one<tool> two <call> One</s>three , one 's <|endoftext|> ."
    ids = theirs.encode(text, add_special_tokens=kind != "Bert")
    assert (ours.encode(text).tolist(), ours.decode(ids), len(ours)) == (ids, theirs.decode(ids), len(theirs))


SMALL = "--layers 1 --width 8 --heads 1 --context 8 --steps 1 --device cpu --validation-batches 0 --watch-every 0"
CHAT = json.dumps({"messages": [{"role": "user", "content": "café"}]}) + "\n"


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Gives the last line of the command's errors, or else all of its output."""
    monkeypatch.chdir(tmp_path)

    def train(name, content, flags=""):
        (tmp_path / name).write_bytes(content)
        try:
            main(f"train {name} {SMALL} {flags}".split())
        except SystemExit:
            return capsys.readouterr().err.splitlines()[-1]
        return capsys.readouterr().out

    return train


@pytest.mark.parametrize(
    ("name", "text"),
    [("chat.jsonl", CHAT * 3), ("chat.txt", CHAT * 3), ("chat", f"[\n {CHAT}]"), ("rows.CSV", "text,label\na b,1\n")],
)
def test_records_are_not_trained_on_as_text(name, text, train):
    assert "pass --raw" in train(name, text.encode())
    assert f"on {len(text)} tokens" in train(name, text.encode(), "--raw")


@pytest.mark.parametrize(("encoding", "text"), [("utf-16", "café "), ("utf-16-le", "cafe "), ("cp1252", "café ")])
def test_another_encoding_names_a_flag_that_reads_it(encoding, text, train):
    assert "--encoding" in train("text.txt", (text * 9).encode(encoding))
    assert "on 45 tokens" in train("text.txt", (text * 9).encode(encoding), f"--encoding {encoding}")


def test_settings_in_another_encoding_name_no_flag(train, tmp_path):
    (tmp_path / "a.toml").write_bytes("steps = 1".encode("utf-16"))
    assert train("text.txt", b"", "--config a.toml").endswith("save it as UTF-8")
