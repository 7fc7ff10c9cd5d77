"""Constant arrays become ops only if those give the very same bits."""

import numpy as np
import pytest

import meganeura as mn
from meganeura import nn
from meganeura.ir import toposort
from meganeura.ir.evaluate import evaluate
from meganeura.ops.core import tensor
from meganeura.passes.constants import generated
from meganeura.passes.resolve import Resolved
from tests.support import assert_same_bits

CAUSAL = np.tri(5, dtype=bool)
ONE_OFF = CAUSAL.copy()
ONE_OFF[3, 1] = False

GENERATED = {
    "count": np.arange(7),
    "column of counts": np.arange(7)[:, None],
    "bools": CAUSAL,
    "inverse": ~CAUSAL,
    "transposed in memory": CAUSAL.T,
    "integers": CAUSAL.astype(np.int64),
    "floats": np.tri(5),
    "minus infinity": np.where(CAUSAL, 0, -np.inf),
    "minus zero": (1 - np.tri(5)) * -1e9,
    "zeros of both signs": np.where(CAUSAL, 0.0, -0.0),
    "nan": np.where(CAUSAL, 1, np.nan),
    "identity": np.eye(4),
    "batch": np.broadcast_to(CAUSAL, (2, 1, 5, 5)),
}
KEPT = {
    "count from one": np.arange(1, 8),
    "count with two exchanged": np.array([0, 2, 1, 3]),
    "count of floats": np.arange(7.0),
    "vector": CAUSAL[2],
    "one row": CAUSAL[2:3],
    "all alike": np.ones((3, 3)),
    "one element off": ONE_OFF,
    "one matrix off": np.stack([CAUSAL, ONE_OFF]),
    "three values": np.tri(5) + np.eye(5),
    "two bands": np.eye(5, k=1) + np.eye(5, k=-1),
    "one minus zero": np.where(CAUSAL, 1, np.where(np.arange(25).reshape(5, 5) == 8, -0.0, 0.0)),
}


def assert_generated(array):
    node = tensor(array)._node
    result = generated(node, node.attrs[0].read())
    assert all(x.op != "state" for x in toposort([result]))
    assert_same_bits(evaluate([result], None, "float32"), [node.attrs[0].read()])


@pytest.mark.parametrize("name", GENERATED)
def test_generated(name):
    assert_generated(GENERATED[name])


@pytest.mark.parametrize("shape", [(2, 2), (3, 5), (5, 3)])
def test_every_band(shape):
    distance = np.subtract.outer(*map(np.arange, shape))
    for near in range(1 - shape[1], shape[0]):
        for far in range(near, shape[0]):
            if not (band := (near <= distance) & (distance <= far)).all():
                assert_generated(band)
                assert_generated(np.where(band, -2.0, 3.0))


@pytest.mark.parametrize("name", KEPT)
def test_kept(name):
    node = tensor(KEPT[name])._node
    assert generated(node, node.attrs[0].read()) is node


@pytest.mark.parametrize("kind", [nn.Parameter, nn.Buffer])
def test_what_may_change_is_kept(kind):
    state = kind(np.tri(5))
    traced = mn.trace(lambda: state)._computation()
    assert Resolved(traced, training=False, optimize=True).computation.roots == [state._node]
