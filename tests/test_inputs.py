"""Input as people bring it: it gives the result of plain arrays, or an error that names the cause."""

import gzip
import struct

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_equal
from torch.utils.data import DataLoader, Subset, TensorDataset

import meganeura as mn
from meganeura import nn

# Values that every type holds exactly. The last column is 0 or 1.
X = np.array([[i % 5, i * 3 % 7, i % 2] for i in range(8)], np.float32)
Y = np.array([0, 1, 2, 1, 0, 2, 2, 1], np.int32)
INDEX = [5, 2, 7, 0, 3, 6, 1, 4]


def model(outputs=3):
    mn.seed(0)
    return nn.Linear(3, outputs)


def fit(data, outputs=3, **settings):
    usual = {"loss": mn.cross_entropy, "batch_size": 4, "shuffle": False, "device": "reference"}
    history = mn.fit(model(outputs), data, **usual | settings)
    return history.loss, history.validation


def step(x, y, device="reference"):
    return float(mn.Trainer(model(), mn.cross_entropy, device=device).step(x, y))


ENTRANCES = {
    "fit": lambda x, y: fit((x, y), validation=(x, y), metrics="accuracy"),
    "batches": lambda x, y: fit(iter([(x, y)] * 2), accumulate=2, validation=iter([(x, y)])),
    "graph": lambda x, y: mn.fit(mn.trace(model(), X), [(x, y)], loss=mn.cross_entropy, device="reference").loss,
    "Trainer": step,
    "compile": lambda x, y: mn.compile(lambda x, y: mn.cross_entropy(model()(x), y), "reference")(x, y),
}


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def with_value(array, row, value, dtype=None):
    changed = array.astype(dtype or array.dtype)
    changed[row, ...].flat[-1] = value
    return changed


GOOD = {
    "float64 and int64": (X.astype("float64"), Y.astype("int64")),
    "float16 and uint8": (X.astype("float16"), Y.astype("uint8")),
    "uint8 and uint64": (X.astype("uint8"), Y.astype("uint64")),
    "int64 and int8": (X.astype("int64"), Y.astype("int8")),
    "big-endian": (X.astype(">f4"), Y.astype(">i4")),
    "lists": (X.tolist(), Y.tolist()),
    "lists of arrays": (list(X), list(Y)),
    "objects": (X.astype(object), Y.astype(object)),
    "column order": (np.asfortranarray(X), Y),
    "strided": (X.repeat(2, 1)[:, ::2], Y[::-1].copy()[::-1]),
    "read-only": (read_only(X), read_only(Y)),
    "masked, with nothing hidden": (np.ma.array(X), Y),
    "a column of labels": (X, Y[:, None]),
    "pandas": (pd.DataFrame(X), pd.Series(Y)),
    "pandas, a frame of labels": (pd.DataFrame(X), pd.DataFrame(Y)),
    "pandas, a shuffled index": (pd.DataFrame(X, index=INDEX), pd.Series(Y, index=INDEX)),
    "pandas, mixed columns": (pd.DataFrame(X).astype({0: int, 2: bool}), Y),
    "pandas, nullable": (pd.DataFrame(X).astype({0: "Int64", 1: "Float32", 2: "boolean"}), pd.Series(Y, dtype="Int64")),
    "pandas, categories of numbers": (pd.DataFrame(X).astype({0: "category"}), pd.Series(Y, dtype="category")),
    "torch": (torch.tensor(X).double(), torch.tensor(Y).long()),
    "torch, transposed halves": (torch.tensor(X.T.copy()).half().T, torch.tensor(Y)),
}


@pytest.mark.parametrize("entrance", ENTRANCES.values(), ids=ENTRANCES)
@pytest.mark.parametrize("arrays", GOOD.values(), ids=GOOD)
def test_arrays_of_every_kind_give_one_result(arrays, entrance):
    assert_equal(entrance(*arrays), entrance(X, Y))


@pytest.mark.parametrize("kind", ["big-endian", "column order", "strided", "read-only"])
def test_a_device_reads_any_layout(kind, device):
    assert step(*GOOD[kind], device) == step(X, Y, device)


BAD = {
    "requires grad": (torch.tensor(X, requires_grad=True), Y, r"cannot become a NumPy array.*detach\(\)"),
    "bfloat16": (torch.tensor(X).bfloat16(), Y, "cannot become a NumPy array.*BFloat16"),
    "sparse": (torch.tensor(X).to_sparse(), Y, "cannot become a NumPy array.*to_dense"),
    "a missing value": (pd.DataFrame(with_value(X, 5, np.nan)).astype("Int64"), Y, r"<NA> \(NAType\) at \[5, 2\]"),
    "None": (with_value(X, 6, None, object).tolist(), Y, r"None \(NoneType\) at \[6, 2\]"),
    "a column of text": (pd.DataFrame(X).assign(c="red").iloc[:, 1:], Y, r"'red' \(str\) at \[0, 2\]"),
    "categories of text": (X, pd.Series(list("abcbaccb"), dtype="category"), r"'a' \(str\) at \[0\]"),
    "dates": (X, pd.Series(pd.date_range("2020", periods=8)), "holds datetime64"),
    "strings": (X.astype(str), Y, "holds <U"),
    "complex": (X * 1j, Y, "holds complex"),
    "masked": (np.ma.masked_equal(X, 0), Y, "masked array"),
    "ragged": ([*X[:7].tolist(), [1.0]], Y, "not a rectangular array"),
    "too large for float32": (with_value(X, 1, 1e300, float), Y, r"1e\+300, which does not fit in float32"),
    "too large for int32": (X, with_value(Y, 1, 2**40, int), "1099511627776, which does not fit in int32"),
    "too large for int64": (X, with_value(Y, 1, 2**70, object), "more than 64 bits"),
    "float labels": (X, Y * 1.0, "labels must be integers"),
    "a label out of range": (X, Y + 1, "holds 3, outside the range 0 to 2"),
    "one-hot integers": (X, np.eye(3, dtype=int)[Y], "labels need shape"),
    "unequal lengths": (X, Y[:7], r"\(8, 3\).*\(7,\)"),
    "too few features": (X[:, :2], Y, r"\([48], 2\)"),
}


@pytest.mark.parametrize("entrance", ENTRANCES.values(), ids=ENTRANCES)
@pytest.mark.parametrize(("x", "y", "message"), BAD.values(), ids=BAD)
def test_bad_arrays_are_explained(x, y, message, entrance):
    with pytest.raises(mn.Error, match=message):
        entrance(x, y)


class ByNumber:
    def __init__(self, example, count=8):
        self.example, self.count = example, count

    def __len__(self):
        return self.count

    def __getitem__(self, number):
        return self.example(number)


TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))
SETS = {
    "TensorDataset": TENSORS,
    "Subset": Subset(TENSORS, range(8)),
    "DataLoader": DataLoader(TENSORS, 4),
    "tuples": ByNumber(lambda i: (X[i], int(Y[i]))),
    "dicts": ByNumber(lambda i: {"x": X[i].tolist(), "label": Y[i]}),
    "a dict of pandas": {"x": pd.DataFrame(X), "label": pd.Series(Y)},
}


@pytest.mark.parametrize("data", SETS.values(), ids=SETS)
def test_data_sets_of_every_kind_give_one_result(data):
    assert fit(data, validation=data, epochs=2) == fit((X, Y), validation=(X, Y), epochs=2)


def test_a_graphs_batch_is_filled_with_examples_that_repeat():
    def losses(data):
        graph = mn.trace(model(), np.zeros((20, 3)))
        return mn.fit(graph, data, loss=mn.cross_entropy, shuffle=False, device="reference").loss

    assert losses(TENSORS) == losses((X, Y))


def squared(prediction, target):
    return ((prediction - target) ** 2).mean()


def test_a_loss_may_compare_every_pair_on_purpose():
    assert fit((X, Y), 1, loss=lambda prediction, target: squared(prediction, target[None]))
    assert fit((X, Y), 1, loss=lambda prediction, target: squared(prediction[:, 0], target)) == fit(
        (X, Y[:, None]), 1, loss=squared
    )


NAN = with_value(X, 5, np.nan)
MISTAKES = {
    "mse_loss would broadcast": (lambda: fit((X, Y), 1, loss=mn.mse_loss), r"\(4, 1\).*\(4,\).*one shape"),
    "so would the binary loss": (lambda: fit((X, Y > 0), 1, loss=mn.binary_cross_entropy), "one shape"),
    "so would one's own": (lambda: fit((X, Y), 1, loss=squared), r"squared.*broadcasts.*to \(4, 4\)"),
    "so would a metric": (
        lambda: fit((X, Y), 1, loss=lambda p, t: squared(p[:, 0], t), validation=(X, Y), metrics=[squared]),
        r"broadcasts.*to \(4, 4\)",
    ),
    "so would a column of targets": (
        lambda: mn.Trainer(lambda x: model()(x)[:, 0], squared, device="reference").step(X, Y[:, None]),
        r"broadcasts.*to \(8, 8\)",
    ),
    "no rows": (lambda: fit((X[:0], Y[:0])), "at least 1"),
    "an empty frame": (lambda: fit((pd.DataFrame(), pd.Series())), "at least 1"),
    "an empty batch": (lambda: step(X[:0], Y[:0]), "no examples"),
    "an empty data set": (lambda: fit(Subset(TENSORS, [])), "data has no examples"),
    "an empty loader": (lambda: fit(DataLoader(Subset(TENSORS, []))), "data has no batches"),
    "no rows to validate": (lambda: fit((X, Y), validation=(X[:0], Y[:0])), r"validation\[0\] is \(0, 3\)"),
    "examples of many shapes": (
        lambda: fit(ByNumber(lambda i: (X[i, : 3 - i // 2], Y[i]))),
        r"data\[0\]\[0\] is \(3,\) and data\[2\]\[0\] is \(2,\)",
    ),
    "examples that are no arrays": (lambda: fit(ByNumber(lambda i: (object(), 0))), r"data\[0\]\[0\] must hold"),
    "NaN in every batch": (lambda: fit((NAN, Y), batch_size=8), r"skipped.*data\[0\] holds NaN in row 5"),
    "infinity": (
        lambda: fit({"x": with_value(X, 2, np.inf), "y": Y}, batch_size=8),
        r"data\['x'\] holds infinity in row 2",
    ),
    "a missing label": (
        lambda: fit((X, pd.Series(with_value(Y, 3, np.nan, float), dtype="Int64"))),
        r"labels must be integers.*data\[1\] holds NaN in row 3",
    ),
    "NaN, debugged": (
        lambda: mn.Trainer(model(), mn.cross_entropy, device="reference", debug_nans=True).step(NAN, Y),
        "input 'x' holds NaN in row 5",
    ),
    "short text": (lambda: mn.data.windows(mn.data.Characters("abc").encode("abc"), 8), r"at least 9 tokens.*\(3,\)"),
    "no text": (lambda: mn.data.windows(mn.data.Characters("").encode(""), 8), "at least 9 tokens"),
}


@pytest.mark.parametrize(("attempt", "message"), MISTAKES.values(), ids=MISTAKES)
def test_mistakes_are_explained(attempt, message):
    with pytest.raises(mn.Error, match=message):
        attempt()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": (NAN, Y)}, r"1 of 2 steps changed nothing.*data\[0\] holds NaN in row 5"),
        ({"data": (X, Y), "validation": (NAN, Y)}, r"loss is not finite.*validation\[0\] holds NaN in row 5"),
    ],
)
def test_a_nan_that_the_run_survives_is_named(settings, message):
    with pytest.warns(RuntimeWarning, match=message):
        fit(**settings)


def idx(*shape, data=bytes(range(24))):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape) + data


HUGE = (2**32 - 1,) * 3
IDX = {
    "empty": b"",
    "half a header": idx(2, 3, 4)[:9],
    "cut short": idx(2, 3, 4)[:-1],
    "a huge claim": idx(*HUGE),
    "a huge claim of nothing": idx(0, *HUGE, data=b""),
    "gzipped, cut short": gzip.compress(idx(2, 3, 4), mtime=0)[:-12],
    "cut short, gzipped": gzip.compress(idx(2, 3, 4)[:-1], mtime=0),
    "a huge claim, gzipped": gzip.compress(idx(*HUGE), mtime=0),
}


@pytest.mark.parametrize("content", IDX.values(), ids=IDX)
def test_a_damaged_idx_file_is_refused_by_name(content, tmp_path):
    (tmp_path / "images.idx").write_bytes(content)
    with pytest.raises(mn.Error, match=r"images\.idx"):
        mn.data.read_idx(tmp_path / "images.idx")


CHECKPOINTS = {
    "empty": lambda content: b"",
    "half a length": lambda content: content[:4],
    "half a header": lambda content: content[:60],
    "cut short": lambda content: content[:-1],
    "a huge header": lambda content: struct.pack("<Q", 2**60) + content[8:],
    "a huge tensor": lambda content: content.replace(b'"shape":[3,3]', b'"shape":[9e9]'),
}


@pytest.mark.parametrize("damage", CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_damaged_checkpoint_is_refused_by_name(damage, tmp_path):
    (trainer := mn.Trainer(model(), device="reference")).save(path := tmp_path / "saved.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    for load in trainer.load, lambda path: mn.load_weights(model(), path):
        with pytest.raises(mn.Error, match=r"saved\.safetensors, which is damaged"):
            load(path)


@pytest.mark.parametrize("ignored", [-100, 255])
@pytest.mark.parametrize("inside", [False, True], ids=["loss=", "in the model"])
def test_a_wrapped_cross_entropy_weighs_batches_by_their_labels(ignored, inside):
    data = X, np.where(np.arange(8) < 3, ignored, Y)

    def loss(logits, labels):
        return mn.cross_entropy(logits, labels, ignored, label_smoothing=0.1)

    def run(data, **settings):
        layer = model()
        whole = (lambda x, y: {"loss": loss(layer(x), y), "logits": layer(x)}) if inside else layer
        settings |= {"loss": None if inside else loss, "optimizer": mn.SGD(0.1), "device": "reference"}
        history = mn.fit(whole, data, validation=data, metrics="accuracy", shuffle=False, **settings)
        return [*history.loss, *history.validation[0].values()]

    assert run(data, batch_size=4, accumulate=2) == pytest.approx(run((X[3:], Y[3:])))


READERS = {
    "read_text": mn.data.read_text,
    "read_idx": mn.data.read_idx,
    "read_npy": mn.data.read_npy,
    "read_npz": mn.data.read_npz,
    "TokenShards": lambda path: mn.data.TokenShards(path, 4),
    "write_shards": lambda path: mn.data.write_shards(path, [Y]),
    "save": lambda path: mn.Trainer(model(), device="reference").save(path),
    "load": lambda path: mn.Trainer(model(), device="reference").load(path),
    "load_weights": lambda path: mn.load_weights(model(), path),
}


@pytest.mark.parametrize("path", [None, "", Y], ids=["None", "empty", "array"])
@pytest.mark.parametrize("use", READERS.values(), ids=READERS)
def test_what_is_no_path_is_refused(use, path):
    with pytest.raises(mn.Error, match="expected the name of a"):
        use(path)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    for name in "save", "load", "load_weights":
        READERS[name]("~/saved")
    for name in "write_shards", "TokenShards":
        READERS[name]("~/shards")
    assert_equal(mn.data.read_npy("~/shards/000000.npy"), Y)
    assert {path.name for path in tmp_path.iterdir()} == {"saved", "shards"}


def test_weights_of_another_kind_are_not_called_damaged(tmp_path):
    np.savez(tmp_path / "weights.npz", **model().state_dict())
    torch.save({}, tmp_path / "weights.pt")
    for path in tmp_path.iterdir():
        with pytest.raises(mn.Error, match=r"not a checkpoint.*load_state_dict"):
            mn.load_weights(model(), path)
    model().load_state_dict(np.load(tmp_path / "weights.npz"))
    (gpt := mn.models.GPT(3, 2, 2, 1, 1)).save_pretrained(tmp_path)
    with pytest.raises(mn.Error, match="from_pretrained"):
        mn.load_weights(gpt, tmp_path)
    mn.Trainer(gpt, device="reference").save(tmp_path / "model.safetensors")
    with pytest.raises(mn.Error, match="is a checkpoint"):
        mn.models.from_pretrained(tmp_path)
