"""A container's limits, read from files that the tests lay out as Linux does."""

import numpy as np
import psutil
import pytest

import meganeura as mn
from meganeura import cgroups, process
from meganeura.runtime import open_device

MIB = 2**20
pytestmark = pytest.mark.posix


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a machine with 64 cores. A mount is the group that it shows, its folder, its type and its options."""

    def enter(files, groups="0::/", mounts=(("/", "", "cgroup2", "rw"),)):
        tree = tmp_path / "c group"
        for name, text in files.items():
            (tree / name).parent.mkdir(parents=True, exist_ok=True)
            (tree / name).write_text(f"{text}\n")
        lines = ["22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw"]
        for root, folder, kind, options in mounts:
            place = str(tree / folder).replace(" ", r"\040")
            lines.append(f"35 22 0:30 {root} {place} rw,nosuid shared:9 - {kind} cgroup {options}")
        (tmp_path / "mountinfo").write_text("\n".join(lines) + "\n")
        (tmp_path / "cgroup").write_text(groups + "\n")

    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr(process, "usable_cores", lambda: set(range(64)))
    return enter


def limits():
    cpu = open_device("cpu")
    return cpu.target.cores, cpu.capacity


@pytest.mark.parametrize(("quota", "threads"), [(200000, 2), (150000, 2), (1000, 1), (10**8, 64), ("max", 64)])
def test_the_quota_bounds_the_threads(quota, threads, container):
    container({"cpu.max": f"{quota} 100000", "memory.max": "max"})
    assert limits() == (threads, psutil.virtual_memory().total)
    assert open_device("cpu", 5).target.cores == 5


def test_the_tightest_of_nested_groups_holds(container):
    files = {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000", "a/b/c/cpu.max": "200000 50000"}
    files |= {"a/memory.max": 900 * MIB, "a/b/memory.max": 700 * MIB, "a/other/memory.max": MIB}
    container(files, "0::/a/b/c")
    assert limits() == (3, 700 * MIB)


def test_version_1_with_a_mount_of_only_the_container(container):
    files = {"cpu/cpu.cfs_quota_us": 400000, "cpu/job/cpu.cfs_quota_us": -1, "cpuset/cpu.cfs_quota_us": 1}
    files |= {f"{x}/cpu.cfs_period_us": 100000 for x in ("cpu", "cpu/job", "cpuset")}
    files |= {"memory/memory.limit_in_bytes": 800 * MIB, "memory/job/memory.limit_in_bytes": 2**63 - 4096}
    files |= {"memory/memory.stat": f"active_anon 0\ntotal_active_anon {200 * MIB}\ntotal_inactive_file {500 * MIB}"}
    kinds = {"cpu": "cpu,cpuacct", "cpuset": "cpuset", "memory": "memory"}
    groups = "".join(f"4:{x}:/docker/1f/job\n" for x in kinds.values()) + "0::/"
    container(files, groups, [("/docker/1f", folder, "cgroup", f"rw,{x}") for folder, x in kinds.items()])
    assert limits() == (4, 800 * MIB) and process.usable_threads(200 * MIB) == 3


@pytest.mark.parametrize(("group", "root"), [("/elsewhere", "/docker/1f"), ("/../elsewhere", "/"), (None, None)])
def test_what_is_not_this_process_group_sets_no_limit(group, root, container):
    if group:
        container({"cpu.max": "100000 100000", "memory.max": MIB}, f"0::{group}", [(root, "", "cgroup2", "rw")])
    assert limits() == (64, psutil.virtual_memory().total)


def test_a_program_needs_room_beside_what_is_taken(container):
    def run(size):
        return mn.compile(lambda x: x[:, None] * x, "cpu", optimize=False, threads=2)(np.ones(size))

    container({"memory.max": 300 * MIB, "memory.stat": f"inactive_anon {200 * MIB}\nactive_anon {90 * MIB}"})
    with pytest.raises(mn.Error, match=r"the program needs [\d.]+ [MG]iB, but cpu has 300.00 MiB; use a smaller"):
        run(2**14)
    with pytest.raises(mn.Error, match=r"the program needs [\d.]+ MiB more, but only 10.00 MiB of the container's"):
        run(2**11)
    container({"memory.stat": f"active_anon {90 * MIB}\nactive_file {100 * MIB}\ninactive_file {100 * MIB}"})
    assert run(2**11).sum() == 2**22


def test_the_optimizer_needs_room(container, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGANEURA_CACHE", str(tmp_path))
    container({"memory.max": 100 * MIB, "memory.stat": f"active_anon {80 * MIB}"})
    with pytest.raises(mn.Error, match=r"optimizing the program needs [\d.]+ MiB more"):
        mn.compile(mn.exp, "cpu")(1.0)


def test_weights_and_moments_need_room(container):
    container({})
    with mn.nn.init.skipped():  # as for a pretrained model
        model = mn.nn.Linear(2048, 2048)
    container({"memory.max": 300 * MIB, "memory.stat": f"inactive_anon {270 * MIB}"})
    values = np.ones((2048, 2048), np.float32)
    for make in (
        lambda: mn.nn.Linear(2048, 2048),
        lambda: mn.nn.Embedding(2048, 2048),
        lambda: mn.nn.Parameter(values),
        lambda: model.load_state_dict({"weight": values, "bias": values[0]}),
    ):
        with pytest.raises(mn.Error, match=r"a weight needs [\d.]+ MiB more.*raise its memory limit"):
            make()
    with pytest.raises(mn.Error, match=r"the program needs [\d.]+ MiB more"):
        mn.Trainer(lambda: model.weight.sum(), optimizer=mn.AdamW(), device="cpu", optimize=False).step()
