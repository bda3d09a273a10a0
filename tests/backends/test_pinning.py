"""Which cores each rank gets, on machines that /sys describes."""

import pytest

from rollserve_engine.backends.deepspeed.pinning import describe_cores, divide_cores, find_cores


@pytest.fixture
def root(tmp_path):
    """Two nodes of eight cores, numbered in turn, as some servers have them. CPU n + 16 shares a core with CPU n."""
    for cpu in range(32):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        (folder / f"node{cpu % 2}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 16},{cpu % 16 + 16}\n")
    return tmp_path


@pytest.mark.parametrize(
    ("allowed", "ranks", "expected"),
    [
        (range(32), 2, [(8, {0}), (8, {1})]),
        (range(32), 4, [(4, {0}), (4, {0}), (4, {1}), (4, {1})]),
        (range(32), 3, [(5, {0}), (5, {0, 1}), (6, {1})]),
        ({*range(16)} - {0, 2}, 2, [(6, {0}), (8, {1})]),
        ({0, *range(1, 16, 2)}, 2, [(4, {0, 1}), (5, {1})]),
        ({0, 2}, 2, [(1, {0}), (1, {0})]),
    ],
)
def test_ranks_get_whole_cores_and_keep_to_a_node_where_that_is_fair(root, allowed, ranks, expected):
    shares = divide_cores(find_cores(allowed, root), ranks)
    assert [(len(share), {core.node for core in share}) for share in shares] == expected
    assert sorted(cpu for share in shares for core in share for cpu in core.cpus) == sorted(allowed)


def test_a_core_comes_with_its_other_thread(root):
    assert describe_cores(divide_cores(find_cores(range(32), root), 16)[8]) == "CPU 1,17 (NUMA node 1)"


def test_without_sys_each_cpu_is_a_core(tmp_path):
    shares = divide_cores(find_cores({0, 1, 2, 3, 4, 6}, tmp_path), 2)
    assert list(map(describe_cores, shares)) == ["CPU 0-2 (NUMA node 0)", "CPU 3-4,6 (NUMA node 0)"]
