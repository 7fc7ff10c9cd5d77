"""Every example once: across ranks, resumes and read-ahead, also with PyTorch's loaders and samplers."""

import json

import numpy as np
import pytest
import torch
from numpy.testing import assert_equal
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import meganeura as mn
from meganeura import nn
from tests.support import run_python
from tests.train.fit.test_ranks import launcher


class Counting(nn.Module):
    """Under `SGD(1)` each weight counts how often its row was trained on."""

    def __init__(self, rows):
        self.seen = nn.Parameter(np.zeros(rows))

    def forward(self, numbers, *_):
        return -self.seen[numbers.reshape(len(numbers), -1)[:, 0]].sum()


def counts(data, rows, **settings):
    return mn.fit(Counting(rows), data, optimizer=mn.SGD(1), device="reference", **settings).trainer.model.seen.numpy()


def numbered(rows):
    return TensorDataset(torch.arange(rows))


class Reshuffled:
    def __init__(self, seed, size=4):
        self.rng, self.size = np.random.default_rng(seed), size

    def __iter__(self):
        return iter(self.rng.permutation(24).reshape(-1, self.size))


class Batching(BatchSampler):
    pass


def on_ranks(folder):
    from mpi4py import MPI

    torch.manual_seed(rank := MPI.COMM_WORLD.rank)
    found, rows, own = {}, numbered(509), torch.arange(509) % 2 == rank
    sources = {
        "shuffled": lambda: DataLoader(rows, 32, shuffle=True),
        "sharded": lambda: DataLoader(rows, 32, sampler=DistributedSampler(rows, 2, rank)),
        "by hand": lambda: DataLoader(rows, 32, sampler=SubsetRandomSampler(range(rank, 509, 2))),
        "weighted": lambda: DataLoader(rows, 32, sampler=WeightedRandomSampler(own * 1.0, int(own.sum()), False)),
        "batched": lambda: DataLoader(rows, batch_sampler=Batching(DistributedSampler(rows, 2, rank), 32, False)),
        "overlapping": lambda: DataLoader(rows, 32, sampler=DistributedSampler(rows, 2, rank, seed=rank)),
        "halves": lambda: (np.arange(rank, 508, 2),),
        "stream": lambda: Reshuffled(rank),
    }
    for name, source in sources.items():
        settings = {"distributed": True, "epochs": 2, "run_dir": f"{folder}/{name}", "resume": True}
        try:
            counts(source(), 509, steps=11, **settings)
            found[name] = sorted(set(counts(source(), 509, **settings).tolist()))
        except mn.Error as error:
            found[name] = str(error)
    settings = {"validation": sources["shuffled"](), "optimizer": mn.SGD(1), "device": "reference", "distributed": True}
    found["validation"] = mn.fit(Counting(509), sources["sharded"](), **settings).validation[0]["loss"]
    if rank:
        print(json.dumps(found))


def test_loaders_across_ranks(tmp_path):
    code = "import sys; from tests.pitfalls.test_examples_once import on_ranks; on_ranks(sys.argv[1])"
    found = json.loads(run_python("-c", code, tmp_path, launcher=launcher()))
    assert found["shuffled"] == found["sharded"] == found["by hand"] == found["weighted"] == found["batched"] == [2]
    assert found["validation"] == -509
    assert "overlap" in found["overlapping"] and "other examples on one rank" in found["halves"]
    assert "gives each rank other batches" in found["stream"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("by_example", [False, True])
def test_a_data_set_may_refill_its_arrays(accumulate, by_example, rng):
    x = rng.normal(size=(64, 2)).astype(np.float32)

    class Rows:
        room = np.zeros(2, np.float32)

        def __len__(self):
            return 64

        def __getitem__(self, numbers):
            self.room[:] = x[numbers]
            return self.room, 2 * x[numbers]

    class Batches(Rows, mn.data.Dataset):
        room = np.zeros((8, 2), np.float32)

    def run(data):
        mn.seed(0)
        settings = {"batch_size": 8, "accumulate": accumulate, "shuffle": False, "validate_every": 1}
        history = mn.fit(nn.Linear(2, 2), data, loss=mn.mse_loss, validation=data, device="reference", **settings)
        return history.loss, history.validation

    assert run(Rows() if by_example else Batches()) == run((x, 2 * x))


def test_validation_that_runs_only_once_is_refused_before_training():
    class Stream(torch.utils.data.IterableDataset):
        rows = iter(range(8))

        def __iter__(self):
            return self.rows

    with pytest.raises(mn.Error, match="validation gives its batches only once"):
        counts((np.arange(8),), 8, validation=DataLoader(Stream(), 4), epochs=2, callbacks=[exit])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, number):
        return torch.tensor([number / 12, np.random.random()]) + torch.rand(2), torch.tensor([float(number)])


@pytest.mark.parametrize("stop", [3, 7])
@pytest.mark.parametrize("own", [True, False])
def test_a_seeded_loader_resumes_as_if_unbroken(own, stop, tmp_path):
    def loader():
        torch.manual_seed(1), np.random.seed(1), mn.seed(0)
        return DataLoader(Noisy(), 4, shuffle=True, generator=torch.Generator().manual_seed(3) if own else None)

    def losses(steps, **settings):
        data = loader()
        return mn.fit(nn.Linear(2, 1), data, loss=mn.mse_loss, steps=steps, device="reference", **settings).loss

    losses(stop, run_dir=tmp_path)
    assert losses(12, run_dir=tmp_path, resume=True) == pytest.approx(losses(12), rel=1e-6)
    data, trainer = loader(), mn.Trainer(nn.Linear(2, 1), mn.mse_loss, device="reference")
    assert [float(trainer.step(*batch)) for _ in range(4) for batch in data] == losses(12)


@pytest.mark.parametrize("kind", ["padded", "loader", "workers", "list", "reshuffled"])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_resume_with_another_batch_size_takes_the_rest_once(kind, tmp_path):
    rows = 24 if kind == "reshuffled" else 512
    source = {
        "padded": lambda size: mn.data.Padded([[i] * (2 + i % 70) for i in range(512)]),
        "loader": lambda size: DataLoader(numbered(512), size, shuffle=True),
        "workers": lambda size: DataLoader(numbered(512), size, True, num_workers=1, persistent_workers=True),
        "list": lambda size: np.split(np.arange(512), range(size, 512, size)),
        "reshuffled": lambda size: Reshuffled(0, size // 4),
    }[kind]
    counts(source(32), rows, batch_size=32, steps=4 if kind == "reshuffled" else 21, run_dir=tmp_path)
    assert_equal(counts(source(12), rows, batch_size=12, epochs=2, run_dir=tmp_path, resume=True), 2)


def test_an_epoch_keeps_its_order_when_shuffling_is_turned_off(tmp_path):
    counts((np.arange(24),), 24, batch_size=4, steps=3, run_dir=tmp_path)
    assert_equal(counts((np.arange(24),), 24, batch_size=4, epochs=2, shuffle=False, run_dir=tmp_path, resume=True), 2)


@pytest.mark.parametrize("steps", [3, 6])
@pytest.mark.parametrize(
    "source",
    [
        lambda rows: (rows,),
        lambda rows: DataLoader(TensorDataset(torch.tensor(rows)), 4),
        lambda rows: mn.data.Padded([[i, i] for i in rows]),
        lambda rows: np.split(rows, 6),
        lambda rows: Reshuffled(rows[0]),
    ],
)
def test_other_data_is_refused_unless_it_is_wanted(source, steps, tmp_path):
    settings = {"batch_size": 4, "run_dir": tmp_path}
    before = counts(source(np.arange(24)), 48, epochs=1, steps=steps, **settings)
    with pytest.raises(mn.Error, match=r'had other .*resume="anyway"'):
        counts(source(np.arange(24, 48)), 48, epochs=2, resume=True, **settings)
    after = counts(source(np.arange(24, 48)), 48, steps=steps + 6, resume="anyway", **settings)
    assert sorted(after - before) == [0] * 24 + [1] * 24


def test_another_activation_is_refused_unless_it_is_wanted(tmp_path, rng):
    data = rng.normal(size=(8, 2)), rng.normal(size=(8, 2))

    def run(activation, steps, resume=True, loss=mn.mse_loss, p=0.1):
        model = nn.Sequential(nn.Linear(2, 2), activation, nn.Dropout(p))
        return mn.fit(model, data, loss=loss, steps=steps, run_dir=tmp_path, resume=resume, device="reference")

    run(nn.ReLU(), 2)
    for other in [{"activation": nn.Tanh()}, {"activation": nn.ReLU(), "loss": mn.l1_loss}]:
        with pytest.raises(mn.Error, match=r'other ops.*resume="anyway"'):
            run(steps=4, **other)
    assert len(run(mn.relu, 3, p=0.2).loss) == 3
    assert len(run(nn.Tanh(), 4, "anyway").loss) == 4 and len(run(nn.Tanh(), 5).loss) == 5


class Augmented(Noisy):
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __getitem__(self, number):
        return self.rng.normal(size=2), np.float32([number])


class SelfCounting:
    epoch = 0

    def __len__(self):
        return 12

    def __iter__(self):
        yield from np.random.default_rng(self.epoch).permutation(12).tolist()
        self.epoch += 1


class Stream(SelfCounting):
    def __iter__(self):
        for rows in np.reshape(list(super().__iter__()), (3, 4)):
            yield np.random.normal(size=(4, 2)), rows[:, None]


@pytest.mark.parametrize(
    "source",
    [
        Noisy,
        Stream,
        lambda: DataLoader(Subset(Augmented(), range(12)), 4),
        lambda: DataLoader(Noisy(), 4, sampler=SelfCounting()),
        lambda: DataLoader(
            Noisy(), batch_sampler=Batching(RandomSampler(Noisy(), generator=torch.Generator()), 4, False)
        ),
    ],
)
def test_seeded_sources_resume_as_if_unbroken(source, tmp_path):
    def losses(steps, **settings):
        torch.manual_seed(1), np.random.seed(1), mn.seed(0)
        settings |= {"loss": mn.mse_loss, "batch_size": 4, "device": "reference"}
        return mn.fit(nn.Linear(2, 1), source(), steps=steps, **settings).loss

    losses(3, run_dir=tmp_path), losses(7, run_dir=tmp_path, resume=True)
    assert losses(12, run_dir=tmp_path, resume=True) == pytest.approx(losses(12), rel=1e-6)


def test_a_samplers_epoch_counts_on_from_the_users():
    sampler = DistributedSampler(numbered(16), 1, 0)
    sampler.set_epoch(5)
    first = list(sampler)[:4]
    assert_equal(np.flatnonzero(counts(DataLoader(numbered(16), 4, sampler=sampler), 16, steps=1)), sorted(first))
