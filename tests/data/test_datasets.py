import threading

import numpy as np
import pytest
from numpy.testing import assert_equal

import meganeura as mn
from meganeura import data, nn
from meganeura.data.dataset import Shuffle

TOKENS = np.arange(103) * 37 % 101


@pytest.mark.parametrize("n", [1, 2, 3, 16, 17, 1000, 10_001])
def test_a_shuffle_is_a_permutation_however_it_is_cut(n):
    whole = Shuffle(n, 1, 2)[0:n]
    assert sorted(whole) == list(range(n))
    shuffle = Shuffle(n, 1, 2)
    assert_equal(np.concatenate([shuffle[i : i + 7] for i in range(0, n, 7)]), whole)


def test_shuffles_are_even_and_unrelated():
    firsts = np.bincount([Shuffle(10, seed, epoch)[0:1][0] for seed in range(40) for epoch in range(50)])
    assert firsts.min() > 150 and firsts.max() < 250
    a, b, c = (Shuffle(10**12, *key)[0:5000] / 1e12 for key in [(0, 0), (0, 1), (1, 0)])
    assert abs(np.corrcoef([a[1:], b[1:], c[1:], a[:-1], np.arange(4999)]) - np.eye(5)).max() < 0.05


def test_a_shuffle_never_changes():
    """A run that was saved with one release goes on in the same order with the next."""
    assert Shuffle(1000, 3, 1)[0:6].tolist() == [823, 128, 559, 758, 485, 114]


def test_sequences_run_across_shards_of_every_format(tmp_path):
    np.save(tmp_path / "a.npy", TOKENS[:10].astype(">i8").reshape(2, 5))
    (tmp_path / "b.bin").write_bytes(TOKENS[10:12].astype("<u2").tobytes())
    (tmp_path / "c.bin").touch()
    header = np.array([20240520, 1, 91, *[0] * 253], "<i4")
    (tmp_path / "d.bin").write_bytes(header.tobytes() + TOKENS[12:].astype("<u2").tobytes())
    (tmp_path / "._a.npy").write_bytes(b"what macOS leaves")
    for where in tmp_path, str(tmp_path / "[a-d].*"), [tmp_path / "a.npy", tmp_path / "*.bin"]:
        shards = data.TokenShards(where, 6, np.uint16)
        assert (len(shards), shards.tokens) == (17, 103)
        assert_equal(shards[np.arange(17)], data.windows(TOKENS, 6, 6))


@pytest.mark.parametrize("offset", [0, 70_000])
def test_written_shards_hold_the_documents(offset, tmp_path):
    paths = data.write_shards(tmp_path, iter([TOKENS[:70] + offset, [], (TOKENS[70:] + offset).tolist()]), 40)
    assert [len(np.load(path)) for path in paths] == [40, 40, 23] and np.load(paths[0]).itemsize == (4 if offset else 2)
    assert_equal(np.concatenate([np.load(path) for path in paths]), TOKENS + offset)
    with pytest.raises(mn.Error, match="holds shards already"):
        data.write_shards(tmp_path, [TOKENS])


class Noting(data.Dataset):
    def __init__(self, failing=None):
        self.asked, self.threads, self.failing = [], set(), failing

    def __len__(self):
        return 20

    def __getitem__(self, numbers):
        self.asked += numbers.tolist()
        self.threads.add(threading.current_thread())
        if self.failing in numbers:
            raise OSError("unreadable")
        return numbers * 1.0


def consume(dataset, **settings):
    w = nn.Parameter(0.0)
    return mn.fit(lambda x: (w * x).sum(), dataset, batch_size=3, device="reference", **settings)


def test_a_data_set_is_shuffled_for_each_epoch_and_read_in_the_background():
    consume(noting := Noting(), epochs=2)
    assert (
        sorted(noting.asked[:20]) == sorted(noting.asked[20:]) == list(range(20))
        and noting.asked[:20] != noting.asked[20:]
    )
    assert threading.current_thread() not in noting.threads


def test_an_error_in_the_background_comes_at_its_own_step():
    steps = []
    with pytest.raises(OSError, match="unreadable"):
        consume(Noting(failing=9), shuffle=False, callbacks=lambda run: steps.append(run.step))
    assert steps == [1, 2, 3]


def test_numpys_files(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(x := np.arange(12.0).reshape(6, 2)))
    np.savez_compressed(tmp_path / "both.npz", x=x, y=TOKENS)
    mapped = data.read_npy(tmp_path / "x.npy")
    assert isinstance(mapped, np.memmap) and not mapped.flags.writeable
    assert consume(mapped).loss == consume(x).loss
    assert_equal(data.read_npz(tmp_path / "both.npz"), {"x": x, "y": TOKENS})


def test_bad_files_are_refused_by_name(tmp_path):
    np.save(tmp_path / "whole.npy", TOKENS)
    np.save(tmp_path / "floats.npy", TOKENS / 2)
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    np.savez(tmp_path / "pickled.npz", x=np.array([{}]))
    whole = (tmp_path / "whole.npy").read_bytes()
    files = {
        "cut.npy": whole[:-1],
        "empty.npy": b"",
        "huge.npy": whole.replace(b"(103,), }" + b" " * 12, b"(103000000000000,), }"),
        "torn.npy": whole.replace(b"}", b" ", 1),
        "cut.npz": (tmp_path / "pickled.npz").read_bytes()[:-9],
        "odd.bin": b"abc",
        "short.bin": np.array([20240520, 1, 99, *[0] * 300], "<i4").tobytes(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for name in [*files, "floats.npy", "pickled.npy", "pickled.npz", "missing.npy", "missing.npz"]:
        with pytest.raises(mn.Error, match=name):
            data.read_npz(tmp_path / name) if name.endswith("z") else data.TokenShards(tmp_path / name, 1, "uint16")
    with pytest.raises(mn.Error, match="does not say what type"):
        data.TokenShards(tmp_path / "odd.bin", 1)
    with pytest.raises(mn.Error, match="need at least 104 tokens, but the shards hold 103"):
        data.TokenShards(tmp_path / "whole.npy", 103)
    shards = data.TokenShards(tmp_path / "whole.npy", 6)
    (tmp_path / "whole.npy").write_bytes(whole[:200])
    with pytest.raises(mn.Error, match=r"whole\.npy has become shorter"):
        shards[np.array([9])]


def test_padding_takes_the_least_length_that_fits():
    padded = data.Padded(
        [[1, 2, 3], [4, 5], range(6)], labels=[[-100, -100, 3], [4, 5], range(6)], lengths=[8, 2], pad=9
    )
    assert_equal(padded[np.array([0, 1])], ([[1, 2], [4, 9]], [[-100, 3], [5, -100]]))
    assert padded[np.array([1, 2])][0].shape == (2, 8)
    assert data.Padded([range(101), range(3)]).lengths == [32, 64, 100]
    for attempt in lambda: data.Padded([range(9)], lengths=[4]), lambda: data.Padded([[1]]), lambda: data.Padded([]):
        with pytest.raises(mn.Error, match="sequence"):
            attempt()


def test_padded_batches_are_of_like_lengths_and_count_only_real_tokens(rng):
    rows = [rng.integers(0, 5, n) for n in rng.integers(2, 18, 50)]
    padded, model = data.Padded(rows, lengths=[4, 8, 16]), mn.models.GPT(5, 16, 8, 1, 2)
    order = padded._order(0, 0, 4)
    mixed = [len(set(padded._widths[batch])) > 1 for batch in order[:48].reshape(-1, 4)]
    assert sorted(order) == list(range(50)) and sum(mixed) <= 2
    history = mn.fit(model, padded, loss=mn.cross_entropy, batch_size=4, validation=padded, device="reference")
    total = mn.compile(lambda x, y: mn.cross_entropy(model(x), y, reduction="sum"), "reference")
    expected = sum(total(row[None, :-1], row[None, 1:]) for row in rows) / sum(len(row) - 1 for row in rows)
    assert (
        history.validation[0]["loss"] == pytest.approx(expected, rel=1e-6) and len(list(history.trainer._traces)) <= 4
    )
