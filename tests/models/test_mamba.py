import numpy as np
import pytest
import torch
import transformers

import meganeura as mn
from meganeura import nn
from tests.support import GPU, assert_close, plan_of

IDS, LABELS = np.random.default_rng(0).integers(0, 11, (2, 2, 19))


def twins(width, **sizes):
    torch.manual_seed(0)
    theirs = transformers.MambaForCausalLM(
        transformers.MambaConfig(vocab_size=11, hidden_size=width, num_hidden_layers=2, **sizes)
    )
    return mn.models.MambaLM(11, width, 2, sizes.get("state_size", 16), sizes.get("conv_kernel", 4)), theirs


@pytest.mark.slow_cases("gpu")
def test_logits_and_gradients_match_transformers(device):
    model, theirs = twins(20, state_size=5)
    with torch.no_grad():
        for parameter in theirs.parameters():  # biases of 0 and gains of 1 would hide a mix-up
            parameter += 0.05 * torch.randn_like(parameter)
    model.load_state_dict(theirs.state_dict())
    logits = theirs(torch.tensor(IDS), use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(LABELS).flatten()).backward()
    names, parameters = zip(*model.named_parameters())

    def function(ids, labels):
        return (logits := model(ids)), mn.grad(mn.cross_entropy(logits, labels), parameters)

    ours, gradients = mn.compile(function, device)(IDS, LABELS)
    assert_close(ours, logits.detach().numpy())
    assert set(names) == dict(theirs.named_parameters()).keys()
    for name, gradient in zip(names, gradients):
        assert_close(gradient, theirs.get_parameter(name).grad.numpy(), 1e-4)


def test_initial_values_are_distributed_like_those_of_transformers():
    model, theirs = twins(256)
    for name, value in model.state_dict().items():
        other = theirs.state_dict()[name].numpy()
        np.testing.assert_allclose(
            *(np.quantile(x, [0.1, 0.5, 0.9]) for x in (value, other)), atol=0.25 * other.std() + 1e-6, err_msg=name
        )
    exempt = {name.split(".", 3)[-1] for name, parameter in model.named_parameters() if not parameter._variable.decay}
    assert exempt == {"norm.weight", "weight", "mixer.A_log", "mixer.D", "mixer.conv1d.bias", "mixer.dt_proj.bias"}


@pytest.mark.parametrize(("d_conv", "where"), [(4, "cpu"), (4, GPU), (1, "reference")])
@pytest.mark.slow_cases("gpu")
def test_a_state_continues_the_sequence(d_conv, where):
    model = mn.models.MambaLM(11, 8, 2, 3, d_conv)
    state = model.new_state(2)
    program, whole = mn.compile(lambda ids: model(ids, state), where), mn.compile(model, "reference")(IDS)
    pieces = [program(IDS[:, :17]), program(IDS[:, 17:18]), program(IDS[:, 18:])]
    assert_close(np.concatenate(pieces, 1), whole)
    for own in state:
        own.reset()
    assert_close(program(IDS[:, :1]), whole[:, :1])


def test_a_state_that_is_used_twice_in_one_call_continues_too():
    model = mn.models.MambaLM(11, 8, 1, 3)
    state = model.new_state(2)
    program = mn.compile(lambda ids: mn.concat([model(ids[:, :4], state), model(ids[:, 4:], state)], 1), "reference")
    pieces = [program(IDS[:, :9]), program(IDS[:, 9:18])]
    assert_close(np.concatenate(pieces, 1), mn.compile(model, "reference")(IDS[:, :18]))


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda model: lambda ids: model(ids)])
def test_growth_reaches_a_trainer_of_something_that_holds_the_model(wrap):
    model = mn.models.MambaLM(11, 8, 1, 3)
    trainer = mn.Trainer(wrap(model), mn.cross_entropy, device="reference")
    trainer.step(IDS, LABELS)
    [new] = model.grow(1, freeze=0)
    trainer.step(IDS, LABELS)
    assert new.mixer.out_proj.weight.numpy().all()


def test_training_in_chunks_carries_the_state():
    model = mn.models.MambaLM(11, 8, 1, 3)
    state = model.new_state(2)
    trainer = mn.Trainer(lambda ids: model(ids, state), mn.cross_entropy, mn.SGD(0), device="cpu")
    losses = [float(trainer.step(IDS[:, i : i + 9], LABELS[:, i : i + 9])) for i in (0, 9)]
    whole = mn.compile(lambda ids, labels: mn.cross_entropy(model(ids), labels), "reference")(
        IDS[:, :18], LABELS[:, :18]
    )
    assert np.mean(losses) == pytest.approx(whole, rel=1e-5)
    assert [x.kernel.archetype for x in plan_of(trainer).launches].count("scan") == 2


def test_recurrent_generation_gives_the_tokens_of_transformers():
    model, theirs = twins(20, state_size=5, initializer_range=0.5, eos_token_id=None, tie_word_embeddings=False)
    model.lm_head = nn.Linear(20, 11, bias=False)
    model.load_state_dict(theirs.state_dict())
    expected = theirs.generate(torch.tensor([[3, 1, 4]]), max_new_tokens=20, do_sample=False)[0, 3:].tolist()
    assert len(set(expected)) > 3
    assert model.generate([3, 1, 4], 20, temperature=0, device="cpu").tolist() == expected


def test_a_wrong_state_is_an_error():
    model = mn.models.MambaLM(11, 8, 2)
    with pytest.raises(mn.Error, match=r"new_state\(2\)"):
        mn.trace(lambda ids: model(ids, model.new_state(3)), IDS)
    with pytest.raises(mn.Error, match="each of 2 blocks"):
        mn.trace(lambda ids: model(ids, model.new_state(2)[:1]), IDS)


MODELS = {"mamba": lambda: mn.models.MambaLM(11, 8, 2, 3), "gpt": lambda: mn.models.GPT(11, 19, 8, 2, 2, bias=True)}


@pytest.mark.parametrize("kind", MODELS)
def test_growth_keeps_the_function_and_the_new_blocks_learn(kind, tmp_path):
    model = MODELS[kind]()
    program = mn.compile(model, "cpu")
    trainer = mn.Trainer(model, mn.cross_entropy, mn.AdamW(0.01, weight_decay=0), device="reference")
    trainer.step(IDS, LABELS)
    before, old = program(IDS), list(model._stack())
    new = model.grow([2, 0, 0], freeze=[1])
    assert model._stack() == [new[0], new[1], *old, new[2]]
    assert_close(program(IDS), before, 1e-6)

    start = [block.state_dict() for block in model._stack()]
    for _ in range(3):
        trainer.step(IDS, LABELS)
    for block, values in zip(model._stack(), start):
        assert {bool((block.state_dict()[name] != value).any()) for name, value in values.items()} == {
            block is not old[1]
        }
    assert_close(program(IDS), mn.compile(model, "reference")(IDS))

    trainer.save(tmp_path / "grown")
    twin = MODELS[kind]()
    twin.grow([0, 1, 2])
    mn.Trainer(twin, mn.cross_entropy, device="reference").load(tmp_path / "grown")
    assert_close(mn.compile(twin, "reference")(IDS), program(IDS))


def test_frozen_blocks_get_no_gradient_kernels_and_no_moments():
    model = MODELS["mamba"]()
    [new] = model.grow(2, freeze=[0, 1])
    model.backbone.embeddings.freeze()
    trainer = mn.Trainer(model, mn.cross_entropy, device="cpu")
    trainer.step(IDS, LABELS)
    assert set(trainer._state.moments) == {x._variable for x in (*new.parameters(), model.backbone.norm_f.weight)}
    assert (trainer.dump().count("scan_forward"), trainer.dump().count("scan_backward")) == (3, 1)
    products = [x for x in plan_of(trainer).launches if x.kernel.archetype == "matmul"]
    assert len(products) == (3 * 4 + 1) + (2 * 4 + 1)  # forward; backward through the head and the new block


def test_growth_outside_the_stack_changes_nothing():
    model = MODELS["mamba"]()
    for positions, freeze in [([3], [0]), ([1], [2]), ([-1], [])]:
        with pytest.raises(mn.Error, match="grow"):
            model.grow(positions, freeze)
    assert len(model.backbone.layers) == 2 and not any(x.frozen for x in model.parameters())
