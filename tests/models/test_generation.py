import copy
import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura.models import GPT, decoding, from_pretrained
from meganeura.models.sampling import Sampler
from meganeura.program import program as programs
from tests.models import twins
from tests.support import assert_close, plan_of

PROMPT = np.random.default_rng(0).integers(0, 23, 300).tolist()
GREEDY = {"temperature": 0, "device": "reference"}


@pytest.fixture
def load(tmp_path):
    def load(kind, **settings):
        twins.tiny(kind, tmp_path, **settings)
        return from_pretrained(tmp_path)

    return load


@pytest.fixture
def built(monkeypatch):
    """Gains an entry for each program that is compiled."""
    found, original = [], programs.Callee
    monkeypatch.setattr(programs, "Callee", lambda *arguments: found.append(1) or original(*arguments))
    return found


def without_a_cache(model, prompt, count):
    ids, program = list(prompt), mn.compile(model, "reference")
    length = min(len(ids) + count, model.context or len(ids) + count)
    for _ in range(count):
        seen = ids[-length:]
        ids.append(int(program([seen + [0] * (length - len(seen))])[0, len(seen) - 1].argmax()))
    return ids[len(prompt) :]


def lively_gpt(rng, context):
    model = GPT(23, context, 8, 1, 2)
    model.load_state_dict({name: rng.normal(size=x.shape) for name, x in model.named_parameters()})
    return model


@pytest.mark.slow_cases(*twins.SLOW)
@pytest.mark.parametrize("kind", twins.LANGUAGES)
def test_the_cache_gives_the_logits_and_tokens_of_transformers(kind, device, tmp_path):
    theirs = twins.tiny(kind, tmp_path)
    model, expected = from_pretrained(tmp_path), twins.their_logits(theirs, [PROMPT[:60]])[0]
    assert model.generate(PROMPT[:3], 50, temperature=0, device=device).tolist() == twins.their_tokens(
        theirs, PROMPT[:3], 50
    )
    [decoder] = decoding._decoders(model).values()
    for length in (1, 32, 35, 57):  # with padding, without, and over two chunks
        decoder.reset()
        logits = [decoder.read(PROMPT[:length]), *(decoder.step(PROMPT[i], i) for i in range(length, length + 3))]
        assert_close(logits, expected[length - 1 : length + 3], 1e-4)


@pytest.mark.parametrize("kind", twins.LANGUAGES)
def test_two_programs_serve_all_prompts_and_calls(kind, load, built):
    model = load(kind)
    names, first = list(model.state_dict()), model.generate(PROMPT[:2], 5, **GREEDY).tolist()
    later = model.generate(PROMPT[:41], 9, **GREEDY).tolist()
    assert model.generate(PROMPT[:2], 5, **GREEDY).tolist() == first
    assert len(built) == 2 and list(model.state_dict()) == names
    assert later == without_a_cache(model, PROMPT[:41], 9)


def test_the_cache_is_updated_in_place(load, device):
    decoder = decoding.Decoder(model := load("mistral"), model.context, device)
    decoder.step(1, 0)
    caches = {x._variable for block in decoder._memory for x in (block.keys, block.values)}
    writers = [x for x in plan_of(decoder.program).launches if any(x.slots[at] in caches for _, at in x.kernel.stores)]
    assert [x.kernel.archetype for x in writers] == ["scatter"] * 2
    for launch in writers:  # the table is read where the result is written
        table = launch.kernel.values[launch.kernel.values[-1].args[0]]
        assert (table.op, table.attrs[0]) == ("load", launch.kernel.stores[0][1])


def test_a_cache_grows_by_buckets_and_then_slides(rng, monkeypatch):
    monkeypatch.setattr(decoding, "_SMALLEST", 4)
    model = lively_gpt(rng, 37)
    expected = without_a_cache(model, PROMPT[:1], 50)
    assert model.generate(PROMPT[:1], 50, **GREEDY).tolist() == expected and len(set(expected)) > 3
    assert model.generate(PROMPT[:50], 5, **GREEDY).tolist() == without_a_cache(model, PROMPT[:50], 5)
    assert [capacity for *_, capacity in decoding._decoders(model)] == [4, 16, 37]


def test_a_huge_count_takes_no_huge_cache(load):
    model = load("llama", max_position_embeddings=10**6)
    next(model.stream([1], 10**9, **GREEDY))
    assert list(decoding._decoders(model)) == [("reference", "float32", 256)]


def test_generation_follows_training_adapters_growth_and_new_layers(load):
    model, batch = load("llama"), twins.batch("llama")
    trainer, seen = mn.Trainer(model, mn.cross_entropy, mn.AdamW(0.3), device="reference"), set()
    for change in (
        lambda: None,
        lambda: None,
        lambda: mn.nn.add_lora(model, 2),
        lambda: mn.nn.merge_lora(model),
        lambda: model.grow(0),
        lambda: setattr(model, "lm_head", mn.nn.Linear(16, 23)),
    ):
        change()
        trainer.step(*batch)
        ids = model.generate(PROMPT[:4], 8, **GREEDY).tolist()
        assert ids == without_a_cache(model, PROMPT[:4], 8)
        seen.add(tuple(ids))
    assert len(seen) == 6


@pytest.mark.parametrize("kind", ["llama", "mamba"])
def test_streams_do_not_disturb_each_other_and_survive_growth(kind, load):
    model = load(kind, tie_word_embeddings=False)
    expected = [without_a_cache(model, PROMPT[:length], 8) for length in (3, 6)]
    pairs = []
    for pair in zip(*(model.stream(PROMPT[:length], 8, **GREEDY) for length in (3, 6))):
        pairs.append(pair)
        if len(pairs) == 4:
            model.grow(0)
    assert np.transpose(pairs).tolist() == expected


def test_a_stop_ends_the_ids_and_is_not_among_them(rng):
    model = lively_gpt(rng, 16)
    options = {"temperature": 9, "device": "reference"}
    ids = model.generate([1], 9, **options).tolist()
    assert model.generate([1], 9, stop=ids[4], **options).tolist() == ids[: ids.index(ids[4])]
    assert list(model.stream([1], 9, stop={99, ids[0]}, **options)) == []
    assert model.generate([1], 0, **options).dtype == np.int32


def test_the_programs_are_not_copied_with_the_model_and_do_not_keep_it(rng):
    model = lively_gpt(rng, 16)
    ids = model.generate([1], 5, **GREEDY).tolist()
    twin, gone = copy.deepcopy(model), weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None and twin.generate([1], 5, **GREEDY).tolist() == ids


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_diverged_weights_are_an_error_and_leave_nothing_in_the_cache(rng):
    model = lively_gpt(rng, 40)
    good, ids = model.state_dict(), model.generate([1], 5, **GREEDY).tolist()
    model.load_state_dict({"positions": good["positions"] * np.nan}, strict=False)
    with pytest.raises(mn.Error, match="not finite"):
        model.generate(PROMPT[:39], 1, **GREEDY)
    model.load_state_dict(good)
    assert model.generate([1], 5, **GREEDY).tolist() == ids


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 2, None, [0, 4, 0, 3]),
        (1, 99, 1, [1, 4, 2, 3]),
        (1, None, 0.75, [0, 4, 2, 3]),
        (1, None, 1e-9, [0, 1, 0, 0]),
        (1, 3, 0.75, [0, 4, 0, 3]),  # 7 of the 9 that top_k leaves
        (0.5, None, 0.75, [0, 16, 0, 9]),  # 25 of 30
        (1e-320, None, None, [0, 1, 0, 0]),
    ],
)
def test_top_k_and_top_p(temperature, top_k, top_p, weights):
    sample, logits = Sampler(temperature, top_k, top_p, 0), np.log([1, 4, 2, 3], dtype=np.float32)
    counts = np.bincount([sample(logits) for _ in range(2000)], minlength=4)
    assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.03)
    assert (counts > 0).tolist() == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    "wrong",
    [
        {"top_k": 0},
        {"top_k": 1.5},
        {"top_p": 0},
        {"top_p": 1.1},
        {"temperature": "1"},
        {"stop": "."},
        {"seed": None},
        {"device": "tpu"},
    ],
)
def test_a_stream_checks_its_arguments_at_once(wrong):
    with pytest.raises(mn.Error, match=next(iter(wrong))):
        GPT(3, 4, 4, 1, 1).stream([0], 1, **wrong)
