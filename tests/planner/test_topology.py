import os

import pytest

from llmserve_planner.errors import LlmserveError
from llmserve_planner.topology import read_machine
from tests.planner.sysroots import (
    CPU,
    GIB,
    NODE,
    cgroup1,
    cgroup2,
    meminfo,
    runs,
    write_files,
    write_sysroot,
)


def test_groups_come_from_the_kernels_lists(tmp_path):
    nodes = [range(0, 8, 2), range(1, 8, 2)]
    summary = read_machine(write_sysroot(tmp_path, nodes, sockets=nodes, threads=2)).summary()
    assert (summary["sockets"], summary["cores"]) == (2, 8)
    assert summary["core_cpus"][:2] == [[0, 8], [1, 9]]
    assert summary["l3_cpus"] == [list(range(0, 16, 2)), list(range(1, 16, 2))]
    assert summary["numa_nodes"][1] == {
        "id": 1,
        "cpus": list(range(1, 16, 2)),
        "memory_bytes": 64 * GIB,
    }
    assert summary["instruction_sets"] == ["avx2", "avx512_vnni"]


def test_masks_nul_bytes_sparse_nodes_and_no_online_file(tmp_path):
    files = {f"{NODE}/node45/cpumap": "00000003,00000003\n\0"}
    for cpu in (0, 1, 32, 33):
        siblings = "00000003,00000000" if cpu >= 32 else "00000000,00000003"
        files[f"{CPU}/cpu{cpu}/topology/thread_siblings"] = siblings + "\n\0"
        files[f"{CPU}/cpu{cpu}/topology/core_siblings"] = siblings
        files[f"{CPU}/cpu{cpu}/topology/physical_package_id"] = -1
    summary = read_machine(write_files(tmp_path, files)).summary()
    assert summary["core_cpus"] == [[0, 1], [32, 33]]
    assert (summary["sockets"], summary["l3_cpus"]) == (2, [])
    assert summary["numa_nodes"] == [{"id": 45, "cpus": [0, 1, 32, 33], "memory_bytes": None}]


def test_offline_cpus_and_nodes_are_left_out(tmp_path):
    files = {f"{CPU}/online": "1-7", f"{CPU}/cpu2/online": 0, f"{NODE}/online": 1}
    machine = read_machine(write_sysroot(tmp_path, runs(2, 2), threads=2, files=files))
    assert machine.summary()["core_cpus"] == [[1, 5], [3, 7], [4], [6]]
    assert [core.node for core in machine.cores] == [None, 1, None, 1]
    assert {machine.home_node(core) for core in machine.cores} == {1}


def test_a_kernel_without_numa_has_one_node(tmp_path):
    files = {f"{CPU}/cpu0/online": 1, "proc/meminfo": "MemTotal: 4096 kB\nMemAvailable: 1024 kB"}
    (node,) = read_machine(write_files(tmp_path, files)).nodes
    assert (node.id, node.cpus, node.memory_bytes, node.free_bytes) == (0, (0,), 2**22, 2**20)


def test_a_memoryless_node_uses_the_nearest_memory(tmp_path):
    files = {f"{NODE}/node0/meminfo": meminfo(0, 0), f"{NODE}/node0/distance": "10 21 12"}
    machine = read_machine(write_sysroot(tmp_path, runs(1, 1, 1), files=files))
    assert [machine.home_node(core) for core in machine.cores] == [2, 1, 2]


@pytest.mark.parametrize(
    "files",
    [
        cgroup2({"pod/app/cpuset.cpus.effective": "2-4", "pod/app/cpuset.mems.effective": 1}),
        cgroup2({"pod/cpuset.cpus.effective": "2-4", "pod/cpuset.mems.effective": 1}),
        cgroup1("cpuset", {"pod/app/cpuset.cpus": "2-4", "pod/app/cpuset.mems": 1}),
        cgroup1("cpuset", {"cpuset.cpus": "2-4", "cpuset.mems": 1}, mounted="/pod/app"),
        {"proc/self/status": "Cpus_allowed_list:\t2-4\nMems_allowed_list:\t1"},
        {
            "proc/mounts": r"none /sys/old\040style cpuset rw 0 0",
            "proc/self/cpuset": "/job",
            "sys/old style/cpus": "0-7",
            "sys/old style/job/cpus": "2-4",
            "sys/old style/job/mems": 1,
        },
    ],
    ids=["v2", "v2 parent", "v1", "v1 in a container", "affinity", "legacy"],
)
def test_a_cpuset_narrows_cpus_and_memory(tmp_path, files):
    machine = read_machine(write_sysroot(tmp_path, runs(4, 4), files=files))
    assert machine.summary()["l3_cpus"] == [[2, 3], [4]]
    assert [node.allowed for node in machine.nodes] == [False, True]


@pytest.mark.parametrize(
    "files",
    [
        cgroup2({"pod/app/cpu.max": "max 100000", "pod/app/memory.max": "max"}),
        cgroup1("cpu", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}),
        cgroup1("memory", {"memory.limit_in_bytes": 9223372036854771712}),
    ],
)
def test_unlimited_is_no_limit(tmp_path, files):
    machine = read_machine(write_sysroot(tmp_path, runs(2), files=files))
    assert (machine.cpu_quota, machine.memory_limit_bytes) == (None, None)


def test_a_parents_other_children_use_up_its_memory(tmp_path):
    files = {"pod/app/memory.max": 8 * GIB, "pod/memory.max": 9 * GIB}
    files["pod/memory.current"] = 6 * GIB
    machine = read_machine(write_sysroot(tmp_path, runs(2), files=cgroup2(files)))
    assert (machine.memory_limit_bytes, machine.free_bytes) == (8 * GIB, 3 * GIB)


@pytest.mark.parametrize(
    ("name", "values", "kinds"),
    [
        ("cpu_capacity", [446, 1024, 1024, 800], [2, 0, 0, 1]),
        ("cpufreq/cpuinfo_max_freq", [5000, 5200, 3800, 3800], [0, 0, 1, 1]),
        ("cpufreq/cpuinfo_max_freq", [4700, 4800, 4900, 5000], [0, 0, 0, 0]),
    ],
)
def test_kinds_of_core(tmp_path, name, values, kinds):
    files = {f"{CPU}/cpu{cpu}/{name}": value for cpu, value in enumerate(values)}
    machine = read_machine(write_sysroot(tmp_path, runs(4), files=files))
    assert [core.kind for core in machine.cores] == kinds


def test_this_machine_follows_the_affinity_mask():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        assert read_machine().cpus == [max(allowed)]
    finally:
        os.sched_setaffinity(0, allowed)


def test_a_wrong_or_damaged_sysroot_is_refused(tmp_path):
    with pytest.raises(LlmserveError, match="--sysroot takes a folder"):
        read_machine(tmp_path)
    with pytest.raises(LlmserveError, match="cpu/online should list"):
        read_machine(write_sysroot(tmp_path, runs(2), files={f"{CPU}/online": "0-"}))
