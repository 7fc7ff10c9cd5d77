"""Whole trainings, which must learn their task."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import meganeura as mn
from meganeura import nn


def clusters(rng, *sizes):
    """Sets of noisy copies of ten images, with their labels."""
    centres = rng.standard_normal((10, 784))
    for size in sizes:
        labels = rng.integers(10, size=size)
        yield centres[labels] + rng.standard_normal((size, 784)), labels


def test_graph_built_by_hand(rng):
    [(X, Y)] = clusters(rng, 300)
    g = mn.Graph()
    x = g.input("x", (128, 784))
    y = g.input("y", (128,), "int32")
    w = g.parameter("w", np.zeros((784, 10)))
    g.output("loss", mn.cross_entropy(x @ w, y))
    history = mn.fit(g, {"x": X, "y": Y}, optimizer=mn.AdamW(lr=1e-3), epochs=5)
    assert len(history.loss) == 15
    assert_allclose(history.loss[0], np.log(10), rtol=1e-6)
    assert ((X @ g.state_dict()["w"]).argmax(1) == Y).all()


def test_layers_traced_into_a_graph(rng):
    (X, Y), (X_val, Y_val), (X_test, Y_test) = clusters(rng, 300, 50, 50)
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    history = mn.fit(
        model, (X, Y), loss=mn.cross_entropy, batch_size=128, epochs=5, validation=(X_val, Y_val), metrics=["accuracy"]
    )
    logits = mn.compile(model)(X_test)
    assert len(history.validation) == 5
    assert history.validation[-1]["accuracy"] == 1
    assert (logits.argmax(1) == Y_test).all()
    assert "update parameter '0.weight'" in history.trainer.dump()


@pytest.mark.slow_cases("gpu")
def test_gan_learns_a_gaussian(device, rng):
    generator = nn.Linear(1, 1)
    critic = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def fake():
        return generator(mn.random.normal((64, 1)))

    def critic_loss(real):
        return mn.binary_cross_entropy(critic(mn.concat([real, fake()], 0)), np.repeat([[1.0], [0.0]], 64, 0))

    def trainer(loss, module, rate, seed):
        optimizer = mn.Adam(mn.warmup_cosine(rate, 0, 600), betas=(0.5, 0.99))
        return mn.Trainer(loss, optimizer=optimizer, device=device, params=module.parameters(), seed=seed)

    critic_trainer = trainer(critic_loss, critic, 0.03, 0)
    generator_trainer = trainer(lambda: mn.binary_cross_entropy(critic(fake()), 1.0), generator, 0.01, 1)
    generator.load_state_dict({"weight": [[1.0]], "bias": [0.0]})
    for _ in range(600):
        critic_trainer.step(rng.normal(1.5, 0.5, (64, 1)))
        generator_trainer.step()
    assert_allclose([generator.bias.numpy().item(), abs(generator.weight.numpy().item())], [1.5, 0.5], atol=0.1)


class VAE(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.Linear(4, 2), nn.Linear(1, 4)

    def forward(self, x):
        mean, log_variance = mn.split(self.encoder(x), 2, -1)
        z = mean + mn.exp(log_variance / 2) * mn.random.normal(mean.shape)
        error = ((self.decoder(z) - x) ** 2).sum(-1).mean() / (2 * 0.5**2)
        divergence = (mean**2 + mn.exp(log_variance) - log_variance - 1).mean() / 2
        return {"loss": error + divergence, "error": error, "divergence": divergence}


@pytest.mark.slow_cases("gpu")
def test_vae_finds_the_hidden_factor(device, rng):
    """A linear VAE's optimum is known: it is probabilistic PCA."""
    direction = np.array([1.0, -1.0, 0.5, 0.0])
    data = rng.standard_normal((2048, 1)) * direction + 0.5 * rng.standard_normal((2048, 4))
    model = VAE()
    history = mn.fit(
        model, data, batch_size=128, steps=500, optimizer=mn.Adam(mn.warmup_cosine(0.05, 0, 500)), device=device
    )
    found, outputs = model.decoder.weight.numpy()[:, 0], history.trainer.outputs
    assert_allclose(found * np.sign(found[0]), direction, atol=0.1)
    assert_allclose(outputs["error"] + outputs["divergence"], history.loss[-1], rtol=1e-6)
    assert_allclose(outputs["divergence"], np.log(1 + direction @ direction / 0.5**2) / 2, atol=0.2)


@pytest.mark.slow_cases("gpu")
def test_net_solves_a_differential_equation(device):
    """u′ = −2tu and u(0) = 1 give u = exp(−t²)."""
    net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))

    def residual(t):
        u = net(t)
        [slope] = mn.grad(u.sum(), [t])
        return ((slope + 2 * t * u) ** 2).mean() + (u[0, 0] - 1) ** 2

    t = np.linspace(0, 2, 32)[:, None]
    mn.fit(residual, [t], steps=800, optimizer=mn.Adam(mn.warmup_cosine(0.03, 20, 800)), device=device)
    between = (t[1:] + t[:-1]) / 2
    assert_allclose(mn.compile(net, "reference")(between), np.exp(-(between**2)), atol=0.01)
