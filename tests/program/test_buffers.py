import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import meganeura as mn
from meganeura import nn
from tests.support import GPU


def test_assignment_takes_effect_when_the_call_ends(device, optimize):
    total = nn.Buffer([0.0, 10.0])

    def add(x):
        total.assign(total + x)
        return total, total * 2

    program = mn.compile(add, device, optimize)
    results = [program(np.float32(1)) for _ in range(3)]
    assert_array_equal(results, [[[i, 10 + i], [2 * i, 20 + 2 * i]] for i in range(3)])
    assert_array_equal(total.numpy(), [3, 13])


def test_buffers_swap_and_read_themselves_in_another_order(device, optimize):
    start = np.arange(9.0).reshape(3, 3)
    a, b, square = nn.Buffer([1.0, 2.0]), nn.Buffer([3.0, 4.0]), nn.Buffer(start)

    def swap():
        a.assign(b)
        b.assign(a)
        square.assign(square.T + 1)

    program = mn.compile(swap, device, optimize)
    for _ in range(3):
        assert program() is None
    assert_array_equal([a.numpy(), b.numpy()], [[3, 4], [1, 2]])
    assert_array_equal(square.numpy(), start.T + 3)


def test_buffer_of_a_graph_moves_between_devices():
    g = mn.Graph()
    count = g.buffer("count", 0)
    count.assign(count + 1)
    g.output("before", count)
    programs = [mn.compile(g, device) for device in ("cpu", GPU, "reference")]
    assert [program()["before"] for program in programs * 2] == list(range(6))
    g.load_state_dict({"count": 40})
    assert programs[1]()["before"] == 40
    assert_array_equal(g.state_dict()["count"], np.int32(41), strict=True)


def test_key_value_cache_equals_causal_attention(device, rng):
    q, k, v = rng.standard_normal((3, 1, 2, 5, 4))
    keys, values, position = nn.Buffer(np.zeros(k.shape)), nn.Buffer(np.zeros(v.shape)), nn.Buffer([0])

    def decode(q, k, v):
        all_keys, all_values = mn.put(keys, position, k, 2), mn.put(values, position, v, 2)
        keys.assign(all_keys)
        values.assign(all_values)
        position.assign(position + 1)
        return mn.attention(q, all_keys, all_values, mask=np.arange(5) <= position)

    program = mn.compile(decode, device)
    steps = [program(*(x[:, :, t : t + 1] for x in (q, k, v))) for t in range(5)]
    whole = mn.compile(lambda q, k, v: mn.attention(q, k, v, causal=True), "reference")(q, k, v)
    assert_allclose(np.concatenate(steps, 2), whole, atol=1e-5)

    with pytest.raises(mn.Error, match="holds 5, outside the range -5 to 4"):
        program(q[:, :, :1], k[:, :, :1], v[:, :, :1])
    assert_array_equal(keys.numpy(), np.float32(k))
    assert position.numpy() == 5


def test_program_goes_on_after_a_bad_index(device):
    table = nn.Parameter([10.0, 20.0, 30.0])
    program = mn.compile(lambda ids: table[ids] + table[ids * 2], device)
    with pytest.raises(mn.Error, match="input 'ids' holds 7, outside the range -3 to 2"):
        program([0, 7])
    with pytest.raises(mn.Error, match="a computed index holds 4, outside the range -3 to 2"):
        program([0, 2])
    assert_array_equal(program([1, -1]), [50, 50])
