"""Groups whose ranks come from several launches, each of which had a host to itself."""

import multiprocessing
from datetime import timedelta

import pytest

import plait
from hosts.cluster import cluster
from ranks import assert_usable

# Each rank's launcher gave it the same rank and size as the new group does, and says that all
# ranks are local.
ONE_HOST_EACH = {"LOCAL_WORLD_SIZE": 2, "PLAIT_LEADER": None, "PLAIT_SECRET": None}


def test_a_broadcast_joins_hosts_whatever_the_launchers_say():
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def main(rank):
        def broadcast(text):
            return receiver.recv() if rank else sender.send(text) or text

        with plait.init(rank=rank, size=2, broadcast=broadcast) as context:
            assert_usable(context.world)
            return context.leader_ip

    with receiver, sender, cluster([1, 1], **ONE_HOST_EACH) as job:
        job.fork_all(main)
        assert job.results() == ["127.0.0.1", "10.77.0.1"]


@pytest.mark.parametrize("how", ["merge", "reconfigure"])
def test_pytorch_joins_hosts_whatever_the_launchers_say(how, tmp_path):
    torch = pytest.importorskip("torch")
    if how == "reconfigure" and torch.__version__ < (2, 14):
        pytest.skip("needs PyTorch 2.14")
    dist = torch.distributed
    pytest.importorskip("plait.torch._backend")  # Builds the adapter, once.
    timeout = timedelta(seconds=50)

    def main(rank):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        if how == "merge":
            dist.init_process_group("plait", store=dist.HashStore(), rank=0, world_size=1)
            group = dist.group.WORLD.merge_remote_group(store, 2, timeout)
        else:
            dist.init_process_group(
                "plait", store=store, rank=rank, world_size=2, enable_reconfigure=True
            )
            store.set(f"handle{rank}", dist._get_reconfigure_handle())
            dist._reconfigure(1, [store.get(f"handle{peer}").decode() for peer in (0, 1)]).wait()
            group = dist.group.WORLD
        total = torch.tensor([rank + 1])
        group.allreduce([total]).wait()
        group.barrier().wait()
        dist.destroy_process_group()
        return total.item()

    with cluster([1, 1], **ONE_HOST_EACH) as job:
        job.fork_all(main)
        assert job.results() == [3, 3]
