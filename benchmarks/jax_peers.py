"""The workloads on which JAX is the fastest peer on a CPU. Its Mamba is a `lax.scan`."""

import jax
import jax.numpy as jnp


def norm(x, gain):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-5) * gain


def mixer(w, x):
    x, z = jnp.split(x @ w["in_proj.weight"].T, 2, -1)
    taps, time, a = w["conv1d.weight"][:, 0].T, x.shape[1], -jnp.exp(w["A_log"])
    padded = jnp.pad(x, ((0, 0), (len(taps) - 1, 0), (0, 0)))
    x = jax.nn.silu(sum(padded[:, i : i + time] * tap for i, tap in enumerate(taps)) + w["conv1d.bias"])
    rank = w["dt_proj.weight"].shape[1]
    step, b, c = jnp.split(x @ w["x_proj.weight"].T, [rank, rank + a.shape[1]], -1)
    delta = jax.nn.softplus(step @ w["dt_proj.weight"].T + w["dt_proj.bias"])

    def advance(h, now):
        x, delta, b, c = now
        h = jnp.exp(delta[..., None] * a) * h + (delta * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    _, y = jax.lax.scan(advance, jnp.zeros((len(x), *a.shape)), [t.swapaxes(0, 1) for t in (x, delta, b, c)])
    return ((y.swapaxes(0, 1) + w["D"] * x) * jax.nn.silu(z)) @ w["out_proj.weight"].T


def mamba(w, ids):
    x = w["backbone.embeddings.weight"][ids]
    for layer in range(sum(name.endswith("A_log") for name in w)):
        own = {name.split(".mixer.")[-1]: x for name, x in w.items() if f".layers.{layer}." in name}
        x = x + mixer(own, norm(x, w[f"backbone.layers.{layer}.norm.weight"]))
    return norm(x, w["backbone.norm_f.weight"]) @ w["backbone.embeddings.weight"].T


def mlp(w, x):
    for layer in (0, 2):
        x = jax.nn.relu(x @ w[f"{layer}.weight"].T + w[f"{layer}.bias"])
    return x @ w["4.weight"].T + w["4.bias"]


class JaxStep:
    """A jitted AdamW step from these weights."""

    peak_bytes, version = None, f"JAX {jax.__version__}"

    def __init__(self, name, weights):
        self.model = {"mlp": mlp, "mamba": mamba}[name]
        w = {name: jnp.asarray(value) for name, value in weights.items() if name != "lm_head.weight"}
        self.state = w, *(jax.tree.map(jnp.zeros_like, w) for _ in range(2)), jnp.ones(())
        self.jitted = jax.jit(self._update, donate_argnums=0)
        jax.config.update("jax_default_matmul_precision", "float32")

    def _loss(self, w, x, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(self.model(w, x)), labels[..., None], -1).mean()

    def _update(self, state, ids, labels):
        w, m, v, count = state
        loss, g = jax.value_and_grad(self._loss)(w, ids, labels)
        m = {name: 0.9 * m[name] + 0.1 * g[name] for name in w}
        v = {name: 0.999 * v[name] + 0.001 * g[name] ** 2 for name in w}
        new = {}
        for name, x in w.items():
            direction = m[name] / (1 - 0.9**count) / (jnp.sqrt(v[name] / (1 - 0.999**count)) + 1e-8)
            new[name] = x - 1e-3 * (direction + 0.01 * (x.ndim > 1 and "A_log" not in name) * x)
        return (new, m, v, count + 1), loss

    def __call__(self, x, labels):
        self.state, loss = self.jitted(self.state, x, labels)
        return loss
