"""Elastic jobs on several hosts, which are network namespaces."""

from elastic.jobs import Training, assert_calm, set_floor, start
from hosts.cluster import cluster
from ranks import Latch


def test_a_host_that_was_cut_off_returns():
    def main(rank):
        training = Training(first_seed=rank)

        def before(step):
            set_floor(0.5 if (rank, step) == (0, 4) else 60)
            if step == 4:
                ready.arrive(rank)
                cut.wait()
            if (rank, step) == (0, 7):
                dropped.arrive()
                training.await_newcomers()

        return training.run(before=before)

    ready, cut, dropped, Training.newcomers_wanted = Latch(2), Latch(), Latch(), Latch()
    with cluster([1, 1], PLAIT_JOIN="host0,host1:29500") as job:
        for rank in range(2):
            start(job, rank, main)
        ready.wait()
        job.hosts.cut(job.hosts[1])
        cut.arrive()
        dropped.wait()
        job.hosts.heal()
        outcomes = job.results(killed=[])
    assert_calm(outcomes)
    assert outcomes[1].kinds == ["left_out", "joined"]
    assert list(outcomes[1].losses) == [0, 1, 2, 3, 4, 8, 9, 10, 11]
