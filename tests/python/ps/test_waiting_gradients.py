"""Gradients that wait for a step can be measured, scaled and discarded."""

import numpy as np
import pytest

import plait

from .jobs import batch, counter, keys_of, ones, run, spread


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_norm_is_that_of_the_mean_and_scaling_and_discarding_act_on_one_worker(replicas):
    def total(worker):
        summed = np.zeros((60, 8))
        for part in range(2):
            keys, gradients = batch((worker, part), 8)
            np.add.at(summed, [spread(range(60)).tolist().index(key) for key in keys], gradients)
        return summed

    def work(job):
        table, other, unused = (counter(job, name, dim=8) for name in "abc")
        other.push([1], ones(other, [1], 100))
        job.discard()
        for part in range(2):
            table.push(*batch((job.index, part), 8))
        other.push([1], ones(other, [1], 4))
        norms = job.gradient_norms([table, unused, other])
        assert norms == pytest.approx([np.linalg.norm(total(0) + total(1)) / 2, 0, 4 * 8**0.5])
        if job.is_first_worker:
            table.scale_gradients(0.5)
            other.discard()
        job.step()
        expected = -(total(0) / 2 + total(1)) / 2
        np.testing.assert_allclose(table.pull(spread(range(60))), expected, atol=1e-6)
        assert (other.pull([1]) == -2).all()
        with pytest.raises(plait.ArgumentError, match="scaled by nan"):
            table.scale_gradients(float("nan"))

    run(work, servers=2, workers=2, replicas=replicas)


def test_outside_sync_mode_only_prepared_gradients_wait():
    def work(job):
        table, keys = counter(job, f"own {job.index}"), keys_of(1, 2)
        table.push(keys, ones(table, keys))
        table._native.prepare(keys, ones(table, keys, 100)).send()
        job.discard()
        table._native.prepare(keys, ones(table, keys, 1000))  # Never sent.
        table._native.prepare(keys, ones(table, keys, 8)).send(0.25)
        assert (table.pull(keys) == -1).all()
        assert job.gradient_norms([table]) == [4]
        job.step()
        assert (table.pull(keys) == -3).all()

    run(work, servers=2, workers=2, mode="async")
