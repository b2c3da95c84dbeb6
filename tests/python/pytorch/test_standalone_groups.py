"""plait.torch.process_group(): groups from a store, a rank and a size."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import plait
import plait.torch
from process_info import heap_bytes
from ranks import Latch, assert_released, die, held_resources, run_command

from .helpers import SHORT
from .jobs import TIMEOUT, distributed_test, fork


def store_in(folder, name="store"):
    return dist.FileStore(str(folder / name), -1)


def assert_usable(group):
    x = torch.full((3,), group.rank() + 1.0)
    dist.all_reduce(x, group=group)
    assert x.tolist() == [group.size() * (group.size() + 1) / 2] * 3


def test_a_plait_group_stands_for_the_store():
    def main(_rank, _folder):
        world = plait.init().world
        if world.rank == 0:
            return
        members = world.subgroup([1, 2])
        with pytest.raises(plait.ArgumentError, match="has its own rank and size"):
            plait.torch.process_group(members, 0, 2)
        group = plait.torch.process_group(members, timeout=TIMEOUT)
        assert (group.rank(), group.size()) == (members.rank, 2)
        assert_usable(group)
        del group
        members.barrier()

    fork(3, main, launcher=True)


def test_a_group_needs_no_default_group():
    def main(rank, folder):
        group = plait.torch.process_group(store_in(folder), rank, 2, TIMEOUT)
        assert (group.rank(), group.size()) == (rank, 2)
        assert_usable(group)

        x = torch.tensor([rank])
        dist.broadcast(x, group=group, group_src=1)
        assert x.item() == 1
        (group.send if rank == 0 else group.recv)([x.add_(5 - rank)], 1 - rank, 0).wait()
        assert x.item() == 6

        model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
        model(torch.full((2,), float(rank))).backward()
        assert model.module.weight.grad.tolist() == [[0.5, 0.5]]

        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.all_reduce(torch.ones(2 + rank), group=group)
        dist.barrier(group)
        assert not dist.is_initialized()

    fork(2, main)


@distributed_test(2)
def test_a_group_is_independent_of_the_default_group(tmp_path):
    group = plait.torch.process_group(store_in(tmp_path), 1 - dist.get_rank(), 2, TIMEOUT)
    x = torch.tensor([dist.get_rank()])
    dist.broadcast(x, group=group, group_src=0)
    assert x.item() == 1
    dist.barrier()
    group.abort()
    dist.barrier()

    group = plait.torch.process_group(store_in(tmp_path), dist.get_rank(), 2, TIMEOUT)
    dist.destroy_process_group()
    assert_usable(group)


def test_survivors_of_an_abort_and_of_a_death_form_new_groups():
    aborted, formed = Latch(2), Latch(3)

    def main(rank, folder):
        store = store_in(folder)
        group = plait.torch.process_group(store, rank, 3, TIMEOUT)
        assert_usable(group)
        if rank == 2:
            aborted.wait()
            group.abort()
        else:
            work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            aborted.arrive(rank)
            with pytest.raises(dist.DistBackendError, match="abort"):
                work.wait()

        group = plait.torch.process_group(store, rank, 3, TIMEOUT)
        assert_usable(group)
        formed.arrive(rank)
        formed.wait()
        if rank == 0:
            die()
        with pytest.raises(dist.DistBackendError, match="rank 0"):
            dist.barrier(group)
        assert plait.torch.failed_ranks(group) == [0]
        assert_usable(plait.torch.process_group(store, rank - 1, 2, TIMEOUT))

    fork(3, main, killed=[0])


def test_dropped_groups_leave_nothing_behind():
    rounds = 60

    def use_and_drop(rank, folder, index):
        group = plait.torch.process_group(store_in(folder, str(index)), rank, 2, TIMEOUT)
        dist.all_reduce(torch.ones(1 << 17), group=group, async_op=True).get_future().wait()
        if index % 3 == 1:
            group.shutdown()
        elif index % 3 == 2 and rank == 0:
            group.recv([torch.ones(1)], 1, 0).wait()
            group.abort()
        elif index % 3 == 2:
            pending = group.barrier()
            group.send([torch.ones(1)], 0, 0)
            with pytest.raises(dist.DistBackendError):
                pending.wait()

    def main(rank, folder):
        for index in range(9):
            use_and_drop(rank, folder, index)
        before, bytes_before = held_resources(), heap_bytes()
        for index in range(9, 9 + rounds):
            use_and_drop(rank, folder, index)
        assert_released(before)
        return heap_bytes() - bytes_before

    assert max(fork(2, main)) < 1024 * rounds


def test_a_missing_rank_is_named_and_the_store_serves_again():
    gave_up = Latch()

    def main(rank, folder):
        if rank == 0:
            with pytest.raises(dist.DistError, match="rank 1"):
                plait.torch.process_group(store_in(folder), 0, 2, SHORT)
            gave_up.arrive()
        gave_up.wait()
        assert_usable(plait.torch.process_group(store_in(folder), rank, 2, TIMEOUT))

    fork(2, main)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (
            {"store": "file://x"},
            "store must be a torch.distributed.Store or a plait.Group, not str",
        ),
        ({"rank": "0"}, "rank must be an integer, not '0'"),
        ({"size": 1.0}, "size must be an integer"),
        ({"rank": 1}, "no rank 1 in a group of size 1"),
        ({"rank": -1}, "no rank -1"),
        ({"size": 0}, "group of size 0"),
        ({"timeout": 30}, "timeout must be a timedelta"),
        ({"timeout": timedelta(0)}, "at least 1 ms"),
    ],
)
def test_a_wrong_argument_is_named(wrong, cause):
    with pytest.raises(plait.ArgumentError, match=cause):
        plait.torch.process_group(**{"store": dist.HashStore(), "rank": 0, "size": 1} | wrong)


def test_plait_torch_does_not_load_torchft():
    code = "import sys; from plait.torch import process_group; sys.exit('torchft' in sys.modules)"
    run_command(sys.executable, "-c", code)
