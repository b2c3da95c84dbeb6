"""plait.torch.torchft, under the real torchft's Manager.

A Manager's servers listen on all interfaces, so every process here runs in a network namespace.
"""

import itertools
import os
import signal
from importlib import import_module

import pytest
import torch
import torch.distributed as dist

from hosts.cluster import cluster
from ranks import Latch, assert_released, die, held_resources

from .jobs import TIMEOUT

LOOPBACK = "127.0.0.1"
LIGHTHOUSE = f"{LOOPBACK}:29510"
STEPS_OF_A_PHASE = 3


@pytest.fixture
def job(needs_packages):
    needs_packages("torchft")
    import_module("torch._dynamo")  # Once, and not by the optimiser of each process.
    variables = dict.fromkeys(name for name in os.environ if name.startswith("TORCHFT_"))
    variables |= dict.fromkeys(["RANK", "WORLD_SIZE", "PLAIT_LEADER", "PLAIT_SECRET"])
    with cluster([4], **variables | {"TORCHFT_USE_OTEL": "false", "no_proxy": "*"}) as job:
        yield job


def serve_lighthouse():
    from torchft.coordination import LighthouseServer

    _server = LighthouseServer(
        bind=LIGHTHOUSE, min_replicas=2, join_timeout_ms=60_000, heartbeat_timeout_ms=1000
    )
    signal.pause()


class Replica:
    """A replica group of one rank, with torchft's own DDP and optimiser wrapper."""

    def __init__(self, index, heals_through):
        import torchft
        from torchft.checkpointing.pg_transport import PGTransport

        from plait.torch.torchft import ProcessGroupPlait

        torch.set_num_threads(1)
        torch.manual_seed(os.getpid())  # Only torchft's copy makes the weights equal.
        self.module = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
        adam = torch.optim.AdamW(self.module.parameters())
        self.group = ProcessGroupPlait(TIMEOUT)
        self._store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)

        def load(state):
            self.module.load_state_dict(state["model"])
            adam.load_state_dict(state["optimizer"])

        transport = PGTransport(self.group, TIMEOUT, torch.device("cpu"))
        self.manager = torchft.Manager(
            self.group,
            load,
            lambda: {"model": self.module.state_dict(), "optimizer": adam.state_dict()},
            min_replica_size=2,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=self._store.port,
            lighthouse_addr=f"http://{LIGHTHOUSE}",
            replica_id=f"replica{index}",
            hostname=LOOPBACK,
            checkpoint_transport=transport if heals_through == "plait" else None,
        )
        # Several buckets, so that some all-reduces start on a group that has already failed.
        self.model = torchft.DistributedDataParallel(self.manager, self.module, bucket_cap_mb=1e-4)
        self.optimizer = torchft.Optimizer(self.manager, adam)
        self.weights = {}  # After each step that this replica committed.
        self.errors = []

    def step(self):
        """Returns how many replicas took part, or 0 if the step was not committed."""
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 8)).square().mean().backward()
        self.optimizer.step()
        if error := self.manager.errored():
            self.errors.append(str(error))
            return 0
        weights = torch.nn.utils.parameters_to_vector(self.module.parameters())
        self.weights[self.manager.current_step()] = weights.tolist()
        return self.manager.num_participants()

    def train_with(self, participants):
        """Trains until that many replicas have committed some steps in a row."""
        counts = []
        while counts[-STEPS_OF_A_PHASE:] != [participants] * STEPS_OF_A_PHASE:
            counts.append(self.step())


@pytest.mark.parametrize(("victim", "heals_through"), [(0, "http"), (2, "plait")])
def test_a_killed_replica_comes_back_and_the_weights_agree(job, victim, heals_through):
    went_on, finished = Latch(2), Latch(3)
    survivors = [index for index in range(3) if index != victim]

    def finish(replica, index):
        replica.train_with(3)
        finished.arrive(index)
        finished.wait()
        return replica.weights, replica.errors

    def survive(index):
        replica = Replica(index, heals_through)
        replica.train_with(3)
        replica.train_with(2)
        went_on.arrive(survivors.index(index))
        return finish(replica, index)

    def die_within_a_step():
        replica = Replica(victim, heals_through)
        replica.train_with(3)
        replica.step()
        replica.optimizer.zero_grad()
        replica.manager.wait_quorum()  # So the others' all-reduce includes this replica.
        die()

    def come_back():
        import_module("torchft")
        went_on.wait()
        return finish(Replica(victim, heals_through), victim)

    lighthouse = job.fork(3, serve_lighthouse)
    mains = [die_within_a_step, *(lambda index=index: survive(index) for index in survivors)]
    replicas = [job.fork(0, main) for main in [*mains, come_back]]
    job.processes.remove(lighthouse)
    try:
        _, (first, errors), (second, _), (returned, _) = job.results(killed=[0])
    finally:
        lighthouse.close()

    assert any(f"rank {victim}" in error for error in errors), replicas[1].output()
    assert min(returned) > 2 * STEPS_OF_A_PHASE
    assert max(first) == max(second) == max(returned)
    for one, other in itertools.combinations([first, second, returned], 2):
        assert all(one[step] == other[step] for step in one.keys() & other.keys())
    assert len({tuple(weights) for weights in first.values()}) == len(first)


def test_errors_last_for_one_quorum_and_old_groups_close(job):
    listening, finished = Latch(), Latch()

    def main(rank):
        from plait.torch.torchft import ProcessGroupPlait

        if rank == 0:
            _store = dist.TCPStore(LOOPBACK, 29500, is_master=True, wait_for_workers=False)
            listening.arrive()
        listening.wait()
        group = ProcessGroupPlait(TIMEOUT)
        for quorum in range(8):
            group.configure(f"{LOOPBACK}:29500/{quorum}", "replica", rank, 2)
            x = torch.ones(2)
            group.allreduce([x], dist.ReduceOp.SUM).get_future().wait()
            assert (x.tolist(), group.errored()) == ([2, 2], None)

            work = group.allreduce([torch.ones(2 + rank)], dist.ReduceOp.SUM)
            (work if quorum % 2 else work.get_future()).wait()
            assert "all_reduce" in str(group.errored())
            with pytest.raises(dist.DistBackendError, match="all_reduce"):
                dist.all_reduce(torch.ones(2 + rank), group=group)
            if quorum == 1:
                group.shutdown()
                before = held_resources()
        group.abort()
        if rank == 1:  # Rank 0's count includes the store's connections.
            assert_released(before)
            finished.arrive()
        finished.wait()

    for rank in range(2):
        job.fork(rank, lambda rank=rank: main(rank))
    job.wait()
