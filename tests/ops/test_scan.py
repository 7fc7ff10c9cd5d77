"""The selective scan against a plain loop in PyTorch, finite differences and the reference."""

import re

import numpy as np
import pytest
import torch

import meganeura as mn
from meganeura import nn
from tests.support import against_reference, archetypes, assert_close, plan_of, run_python


def operands(rng, batch, time, channels, states):
    """x, delta, a, b, c, d and h0."""
    x, delta = rng.normal(size=(batch, time, channels)), rng.uniform(0.01, 0.5, (batch, time, channels))
    b, c = rng.normal(size=(2, batch, time, states))
    rest = -rng.uniform(0.1, 2, (channels, states)), b, c, rng.normal(size=channels)
    return [array.astype(np.float32) for array in (x, delta, *rest, rng.normal(size=(batch, channels, states)))]


def weighted(*results):
    return sum((x * np.cos(np.arange(x.size)).reshape(x.shape)).sum() for x in results)


def with_gradients(*tensors):
    y, h = mn.ssm_scan(*tensors, return_state=True)
    return y, h, *mn.grad(weighted(y, h), tensors)


def gated(x, delta, a, b, c, d, h0, z):
    y = mn.ssm_scan(x, mn.softplus(delta), a, b, c, d, h0) * mn.silu(z)
    return y, *mn.grad(weighted(y), [x, delta, a, b, c, d, h0, z])


def test_the_reference_against_a_loop_in_pytorch(rng):
    arrays = operands(rng, 2, 7, 3, 4)
    x, delta, a, b, c, d, h = tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    ys = []
    for t in range(7):
        h = (delta[:, t, :, None] * a).exp() * h + delta[:, t, :, None] * b[:, t, None] * x[:, t, :, None]
        ys.append((h * c[:, t, None]).sum(2) + d * x[:, t])
    y = torch.stack(ys, 1)
    loss = sum((v * torch.arange(v.numel()).double().cos().float().reshape(v.shape)).sum() for v in (y, h))
    expected = [y, h, *torch.autograd.grad(loss, tensors)]
    for result, value in zip(mn.compile(with_gradients, "reference")(*arrays), expected, strict=True):
        assert_close(result, value.detach().numpy(), 1e-12)


def test_the_reference_against_finite_differences(rng):
    arrays = [np.round(x * 256) / 256 for x in operands(rng, 2, 5, 3, 2)]  # so that the steps are exact in float32
    loss = mn.compile(lambda *xs: weighted(*mn.ssm_scan(*xs, return_state=True)), "reference")
    for i, gradient in enumerate(mn.compile(with_gradients, "reference")(*arrays)[2:]):
        step = rng.choice([-1, 1], gradient.shape) * 2.0**-14
        up, down = (loss(*arrays[:i], arrays[i] + sign * step, *arrays[i + 1 :]) for sign in (1, -1))
        assert (up - down) / 2 == pytest.approx((gradient * step).sum(), rel=1e-5)


SHAPES = [(2, 1, 3, 1), (1, 255, 129, 3), (2, 257, 8, 16)]
SLOW_SHAPES = [(1, 1, 1, 1), (3, 3, 127, 129), (2, 16, 64, 17), (1, 129, 1, 127)]


@pytest.mark.parametrize("shape", [*SHAPES, *(pytest.param(shape, marks=pytest.mark.slow) for shape in SLOW_SHAPES)])
@pytest.mark.slow_cases("gpu-optimized-shape1")
def test_values_and_gradients(shape, device, optimize_or_slow, rng):
    arrays = operands(rng, *shape)
    against_reference(with_gradients, arrays, device, optimize_or_slow)
    if shape[1] != 257:
        against_reference(gated, [*arrays, rng.normal(size=shape[:3])], device, optimize_or_slow)


def test_without_rewrites(device, rng):
    against_reference(gated, [*operands(rng, 2, 19, 5, 3), rng.normal(size=(2, 19, 5))], device, optimize=False)


def test_a_long_decay(device, optimize):
    def function(ones):
        return mn.ssm_scan(ones, ones, [[-1.0]], ones, ones)

    assert mn.compile(function, device, optimize)(np.ones((1, 200, 1)))[0, -1, 0] == pytest.approx(1.58198, abs=1e-5)


@pytest.mark.slow_cases("gpu")
def test_two_chunks_equal_one_long_scan(device, rng):
    def chunked(x, delta, a, b, c, d, h0):
        first, h = mn.ssm_scan(x[:, :19], delta[:, :19], a, b[:, :19], c[:, :19], d, h0, return_state=True)
        second, h = mn.ssm_scan(x[:, 19:], delta[:, 19:], a, b[:, 19:], c[:, 19:], d, h, return_state=True)
        y = mn.concat([first, second], 1)
        return y, h, *mn.grad(weighted(y, h), [x, delta, a, b, c, d, h0])

    arrays = operands(rng, 2, 38, 5, 3)
    for result, whole in zip(mn.compile(chunked, device)(*arrays), mn.compile(with_gradients, "reference")(*arrays)):
        assert_close(result, whole)


@pytest.mark.parametrize(("time", "bound"), [(4, 1e-5), (16384, 1e-4)])
@pytest.mark.slow_cases("16384")
def test_the_probe(time, bound):
    errors = re.findall(
        r"^[cg]pu +\w+ +\S+ +(\S+)$", run_python("examples/scan_probe.py", "--time", time), re.MULTILINE
    )
    assert len(errors) == 12 and max(map(float, errors)) < bound


@pytest.mark.slow_cases("gpu")
def test_nothing_as_large_as_all_states_is_stored(device, rng):
    program = mn.compile(gated, device)
    program(*operands(rng, 1, 255, 129, 16), rng.normal(size=(1, 255, 129)))
    assert max(x.size for launch in plan_of(program).launches for x in launch.fused.writes) < 255 * 129 * 16 / 3


@pytest.mark.parametrize("left", [False, True])
def test_softplus_and_gate_go_into_one_kernel_with_the_state(left, rng):
    def function(x, delta, a, b, c, d, h0, z):
        y, h = mn.ssm_scan(x, mn.softplus(delta), a, b, c, d, h0, return_state=True)
        return (mn.silu(z) * y if left else y * mn.silu(z)), h

    program = against_reference(function, [*operands(rng, 2, 5, 3, 2), rng.normal(size=(2, 5, 3))], "cpu")
    assert {"softplus-into-scan", "gate-into-scan", "state-from-gated-scan"} <= {*program.report.rules_fired}
    assert archetypes(program).count("scan") == 1 and "softplus, gated" in program.dump()
    assert not re.search("sigmoid|log1p", program.dump())


def test_what_a_rule_would_absorb_keeps_its_gradient(rng):
    def function(x, delta, a, b, c, d, h0, z):
        step, twin, gate = mn.softplus(delta), mn.softplus(delta), mn.silu(z)
        y = mn.ssm_scan(x, step, a, b, c, d, h0)
        return mn.grad(weighted(y * gate + twin), [step, twin, gate, y, delta])

    against_reference(function, [*operands(rng, 2, 5, 3, 2), rng.normal(size=(2, 5, 3))], "cpu")


def test_a_gate_that_depends_on_the_scan(rng):
    def function(*tensors):
        y, h = mn.ssm_scan(*tensors, return_state=True)
        result = y * mn.silu(y + h.sum(2)[:, None])
        return result, *mn.grad(weighted(result), tensors)

    against_reference(function, operands(rng, 2, 5, 3, 2), "cpu")


def test_the_causal_convolution_and_its_silu_are_one_kernel_in_training(device, rng):
    trainer = mn.Trainer(nn.Mamba(16), mn.mse_loss, device=device)
    trainer.step(*rng.normal(size=(2, 2, 20, 16)))
    kernels = [{value.op for value in launch.kernel.values} for launch in plan_of(trainer).launches]
    first_product = next(i for i, ops in enumerate(kernels) if "matmul" in ops)
    assert {"pad", "reduce", "sigmoid"} <= next(ops for ops in kernels[first_product:] if "pad" in ops)


def test_errors(rng):
    x, delta, a, b, c, _, _ = operands(rng, 2, 5, 3, 4)
    with pytest.raises(mn.Error, match=r"ssm_scan.*c must have shape \(2, 5, 4\), not \(2, 5, 3\).*test_scan.py"):
        mn.ssm_scan(x, delta, a, b, x)
    with pytest.raises(mn.Error, match=r"x must be \(batch, T, D\)"):
        mn.ssm_scan(x[0], delta, a, b, c)

    def twice(x):
        return mn.grad(mn.grad((mn.ssm_scan(x, delta, a, b, c) ** 2).sum(), [x])[0].sum(), [x])

    with pytest.raises(mn.Error, match="no second derivative"):
        mn.compile(twice, "cpu")(x)


def test_a_gate_keeps_its_second_derivative(rng):
    def function(z, *tensors):
        [slope] = mn.grad((mn.ssm_scan(*tensors) * mn.silu(z)).sum(), [z])
        return mn.grad((slope * slope).sum(), [z])

    against_reference(function, [rng.normal(size=(2, 5, 3)), *operands(rng, 2, 5, 3, 2)], "cpu")


@pytest.mark.slow_cases("gpu")
def test_a_state_that_forgets_at_once(device, rng):
    arrays = operands(rng, 1, 20, 3, 2)
    arrays[2][0] = -np.inf
    against_reference(lambda *tensors: mn.ssm_scan(*tensors, return_state=True), arrays, device)
