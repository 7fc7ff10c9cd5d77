import copy
import gc
import weakref
from itertools import takewhile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura.models import GPT, decoding, from_pretrained
from meganeura.models.sampling import Sampler
from meganeura.program import program as programs
from tests.models import twins
from tests.support import GPU, assert_close, plan_of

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
        logits = [
            decoder.read(PROMPT[:length]),
            *(decoder.step([PROMPT[i]], [i])[0] for i in range(length, length + 3)),
        ]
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
    decoder.step([1], [0])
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
    assert list(decoding._decoders(model)) == [("reference", "float32", 1, 256)]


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
        {"repetition_penalty": 0},
        {"stop": "."},
        {"seed": None},
        {"device": "tpu"},
    ],
)
def test_a_stream_checks_its_arguments_at_once(wrong):
    with pytest.raises(mn.Error, match=next(iter(wrong))):
        GPT(3, 4, 4, 1, 1).stream([0], 1, **wrong)


PROMPTS = [PROMPT[i : i + length] for i, length in enumerate((5, 1, 40, 33, 2))]


def each_alone(model, prompts, count, **options):
    return [model.generate(prompt, count, **options).tolist() for prompt in prompts]


def together(model, prompts, count, **options):
    return [ids.tolist() for ids in model.generate(prompts, count, **options)]


@pytest.mark.slow_cases(*twins.SLOW, "gpu")
@pytest.mark.parametrize("kind", twins.LANGUAGES)
@pytest.mark.parametrize("where", ["reference", pytest.param("cpu", marks=pytest.mark.slow), GPU])
def test_a_batch_of_prompts_gives_the_tokens_of_transformers(kind, where, tmp_path):
    theirs = twins.tiny(kind, tmp_path, tie_word_embeddings=False)
    expected = [twins.their_tokens(theirs, prompt, 9) for prompt in PROMPTS]
    assert together(from_pretrained(tmp_path), PROMPTS, 9, temperature=0, device=where, batch_size=4) == expected


@pytest.mark.parametrize("batch_size", [2, 16])
def test_texts_that_end_grow_and_slide_at_their_own_times(batch_size, rng, monkeypatch):
    monkeypatch.setattr(decoding, "_SMALLEST", 4)
    model, options = (
        lively_gpt(rng, 37),
        {"temperature": 5, "stop": 7, "repetition_penalty": 1.5, "device": "reference"},
    )
    expected = each_alone(model, PROMPTS, 20, **options)
    assert together(model, PROMPTS, 20, batch_size=batch_size, **options) == expected
    assert len(set(map(len, expected))) > 2 and max(map(len, expected[2:4])) > 5


def test_a_batch_takes_few_calls_and_a_seed_for_each_prompt(rng, monkeypatch):
    model, options, steps = lively_gpt(rng, 16), {"temperature": 9, "device": "reference"}, []
    expected = [model.generate([1, 2], 6, seed=seed, **options).tolist() for seed in range(3)]
    step = decoding.Decoder.step
    monkeypatch.setattr(decoding.Decoder, "step", lambda *arguments: steps.append(1) or step(*arguments))
    assert together(model, np.array([[1, 2]] * 3), 6, seed=range(3), **options) == expected and len(steps) == 5
    assert together(model, [[1], [2]], 0, **options) == [[], []]


def test_a_phi_3_reads_its_text_anew_when_it_outgrows_the_original_context(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [3.0, 7.0]}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 8, "num_hidden_layers": 2}
    theirs, model = twins.tiny("phi3", tmp_path, **settings), from_pretrained(tmp_path)
    expected = [list(prompt) for prompt in PROMPTS[:3]]
    for ids in expected * 12:
        ids.append(int(twins.their_logits(theirs, [ids])[0, -1].argmax()))
    expected = [ids[-12:] for ids in expected]
    assert together(model, PROMPTS[:3], 12, **GREEDY) == each_alone(model, PROMPTS[:3], 12, **GREEDY) == expected


def test_the_models_end_tokens_and_penalty_are_the_defaults(tmp_path):
    theirs = twins.tiny("llama", tmp_path)
    plain = [twins.their_tokens(theirs, prompt, 9) for prompt in PROMPTS]
    theirs.generation_config.repetition_penalty = 1.7
    whole = [twins.their_tokens(theirs, prompt, 9) for prompt in PROMPTS]
    assert together(from_pretrained(tmp_path), PROMPTS, 9, repetition_penalty=1.7, **GREEDY) == whole != plain
    ends = [whole[0][4], whole[1][6]]
    twins.edit_config(tmp_path, name="generation_config.json", eos_token_id=ends, repetition_penalty=1.7)
    model = from_pretrained(tmp_path)
    assert together(model, PROMPTS, 9, **GREEDY) == [list(takewhile(lambda x: x not in ends, x)) for x in whole]
    assert together(model, PROMPTS, 9, stop=None, repetition_penalty=1, **GREEDY) == plain


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda model: model.generate([[0], []], 1), "prompt 1 must be a row of at least one"),
        (lambda model: model.generate(["a", "b"], 1), "prompt 0 must be a row .*tokenizer.encode"),
        (lambda model: model.generate([[0], [1, 3]], 1), "prompt 1 holds 3"),
        (lambda model: model.generate([[0], [1]], 1, seed=[1]), "1 seeds for 2 prompts"),
        (lambda model: model.generate([[0]], 1, batch_size=0), "batch_size"),
        (lambda model: model.stream([[0], [1]], 1), "generate takes several"),
    ],
)
def test_what_is_wrong_with_a_batch(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt(GPT(3, 4, 4, 1, 1))
