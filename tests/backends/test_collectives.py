"""What ranks exchange, on real processes, through shared memory and through gloo."""

import os
import signal
from functools import reduce
from pathlib import Path

import psutil
import pytest
import torch

from rollserve_engine.backends.deepspeed.torch_collectives import RankLost
from rollserve_engine.kernels.collectives import Partition
from rollserve_engine.kernels.cpu.kernels import CpuKernels
from rollserve_engine.kernels.cpu.shared_memory import BUFFER_BYTES
from rollserve_engine.kernels.interface import Rows
from tests.support import ranks as support
from tests.support.ranks import start_ranks
from tests.support.server import wait_until

pytestmark = pytest.mark.slow

WIDTH = 20_003  # It ends inside a vector, and a buffer holds only about 200 such rows.
ROWS = 450


@pytest.fixture(scope="module", params=["shared memory", "gloo"])
def three(request, tmp_path_factory):
    with start_ranks(tmp_path_factory.mktemp("ranks"), 3, request.param != "gloo") as ranks:
        assert ranks.run(transport) == [request.param] * 3
        yield ranks


def transport(group):
    return group.collectives.description


def term(rank, width=WIDTH):
    """Of such different sizes that any other order of the sum gives other bits."""
    return torch.randn(ROWS, width, generator=torch.Generator().manual_seed(rank)) * 100.0**rank


def sums_in_order(group):
    x, out, rows = term(group.rank), torch.empty(ROWS, WIDTH), Rows(0)
    expected, wrong = reduce(torch.add, map(term, range(group.size))), []
    run = CpuKernels(torch.float32, 2).program([group.collectives.all_reduce(x, out, rows, accumulate=True)])
    for rows.value in (1, 2, ROWS, 209, 210, 9):
        out.fill_(1)
        run()
        if not (torch.equal(out[: rows.value], 1 + expected[: rows.value]) and (out[rows.value :] == 1).all()):
            wrong.append(rows.value)
    return wrong


def test_sums_have_the_same_bits_on_every_rank_and_in_any_batch(three):
    assert three.run(sums_in_order) == [[]] * 3


def gathers(group):
    columns, whole = Partition((0, 5, 5 + WIDTH, 40 + WIDTH), group.rank), term(0, 40 + WIDTH)
    out = torch.empty_like(whole)
    CpuKernels(torch.float32, 2).program(
        [group.collectives.all_gather(whole[:, columns.own], out, Rows(ROWS), columns)]
    )()
    return torch.equal(out, whole)


def test_uneven_columns_are_gathered(three):
    assert three.run(gathers) == [True] * 3


def counts_up(group):
    """A rank that read a buffer too late, or too soon, would see another round's numbers."""
    x, kernels, totals = torch.zeros(1, 16), CpuKernels(torch.float32, 1), []
    run = kernels.program([group.collectives.all_reduce(x, x, Rows(1))])
    for number in range(300):
        x.fill_(number + group.rank)
        run()
        totals += x.unique().tolist()
    return totals


def test_exchanges_that_follow_one_another_do_not_mix(three):
    assert three.run(counts_up) == [[3 * number + 3 for number in range(300)]] * 3


def receives(group, length):
    numbers = list(range(-1, length - 1))
    return group.collectives.broadcast([] if group.rank else numbers) == numbers


@pytest.mark.parametrize("length", [0, 3, BUFFER_BYTES // 8 - 1, BUFFER_BYTES // 8 + 5])
def test_a_plan_of_any_length_arrives(three, length):
    assert three.run(receives, length) == [True] * 3


def process_id(group):
    return os.getpid()


def step(group):
    return group.broadcast_step()


def test_a_waiting_rank_sleeps_wakes_and_notices_a_death_and_no_file_is_made(tmp_path):
    with start_ranks(tmp_path, 2) as ranks:
        first, second = map(psutil.Process, ranks.run(process_id))
        mapped = Path(f"/proc/{second.pid}/maps").read_text()
        assert "/memfd:rollserve ranks" in mapped
        assert all("/sem." in line for line in mapped.splitlines() if "/dev/shm" in line)  # those of this test's pools
        assert not {*first.cpu_affinity()} & {*second.cpu_affinity()}
        waiting = ranks.submit(1, step)
        wait_until(lambda: "poll" in Path(f"/proc/{second.pid}/wchan").read_text())
        assert (ranks.submit(0, step).result(), waiting.result()) == ([], [])
        waiting = ranks.submit(0, step)
        second.send_signal(signal.SIGKILL)
        with pytest.raises(RankLost, match="its process has ended"):
            waiting.result()


def set_timeout(group, milliseconds):
    group.collectives._arguments["timeout"] = milliseconds


def sums_alone(group):
    x = torch.zeros(1, 16)
    CpuKernels(torch.float32, 2).program([group.collectives.all_reduce(x, x, Rows(1))] * 1000)()
    group.check_ranks()


def test_a_program_ends_when_a_rank_stalls(tmp_path):
    with start_ranks(tmp_path, 2) as ranks:
        ranks.run(set_timeout, 500)
        with pytest.raises(RankLost, match="it has stalled"):
            ranks.submit(0, sums_alone).result(support.TIMEOUT / 10)
