"""Pipelines with the parameter server."""

# ruff: noqa: E402

import copy

import pytest

torch = pytest.importorskip("torch")

from torch import nn
from torch.nn.functional import mse_loss

import plait.ps
from plait.pipeline import NodeError
from plait.torch import Embedding, Pipeline, TableOptimizer

from .models import WIDTH, linear, on_ranks, unsplit


@pytest.mark.parametrize("recompute", [False, True])
def test_a_table_in_the_first_stage_of_two_replicas_equals_one_process(recompute):
    def masked(output, targets):
        kept = targets[:, 0] > -0.5
        return mse_loss(output[kept], targets[kept], reduction="sum"), kept.sum()

    @on_ranks(5)
    def _(world):
        torch.set_default_dtype(torch.float32)
        with plait.ps.init(servers=1) as job:
            if job.is_server:
                return job.serve()
            replica, position = divmod(job.index, 2)
            table = job.table("ids", dim=WIDTH, optimizer=plait.ps.SGD(lr=0.5))
            keys = torch.arange(6)
            reference = nn.Embedding.from_pretrained(table.pull(keys), freeze=False)
            layers = [linear(), linear()]
            stage = layers[1] if position else nn.Sequential(Embedding(table), layers[0])
            pipe = Pipeline(
                stage, 3, masked, recompute=recompute, replicas=2, group=job.worker_group
            )
            own = [slice(0, 11), slice(11, 16)][replica]

            for _ in range(2):
                ids, targets = torch.randint(6, (16,)), torch.randn(16, WIDTH)
                with pytest.raises(NodeError):  # The other replica's pushes must not count.
                    pipe.step(ids[own], targets[own] if replica else None)
                loss = pipe.step(ids[own], targets[own])
                job.step()

                total, count = masked(unsplit([reference, *layers], ids), targets)
                reference.weight.data -= (
                    0.5 * torch.autograd.grad(total / count, reference.weight)[0]
                )
                torch.testing.assert_close(loss, total / count)
                torch.testing.assert_close(table.pull(keys), reference.weight)
            return None


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_tables_are_clipped_if_a_table_optimizer_trains_them(mode):
    def growing_counts(output, targets):
        """The divisor grows with the counts, so the table's gradients are of several scales."""
        kept = targets[:, 0] > 0
        return mse_loss(output[kept], targets[kept], reduction="sum"), kept.sum()

    @on_ranks(3)
    def _(world):
        torch.set_default_dtype(torch.float32)
        with plait.ps.init(servers=1, mode=mode) as job:
            if job.is_server:
                return job.serve()
            table = job.table("ids", dim=WIDTH, optimizer=plait.ps.SGD(lr=0.5))
            keys = torch.arange(12)
            rows = nn.Embedding.from_pretrained(table.pull(keys), freeze=False)
            layers = nn.ModuleList([linear(), linear()])
            reference = nn.Sequential(rows, *copy.deepcopy(layers))
            stage = layers[1] if job.index else nn.Sequential(Embedding(table), layers[0])
            pipe = Pipeline(stage, 3, growing_counts, group=job.worker_group)
            targets = torch.rand(12, WIDTH) + 1
            targets[1:4] = targets[6:8] = -1

            for has_optimizer in (False, True):
                optimizer = TableOptimizer(stage) if has_optimizer and job.index == 0 else job
                reference.zero_grad()
                layers.zero_grad()
                pipe.step(keys, targets)
                torch.div(*growing_counts(reference(keys), targets)).backward()
                clipped = reference if has_optimizer else reference[1:]
                norm = nn.utils.clip_grad_norm_(clipped.parameters(), 0.1)
                if has_optimizer:
                    with pytest.raises(plait.ArgumentError, match="only a 2-norm"):
                        pipe.clip_grad_norm_(0.1, 1)
                torch.testing.assert_close(pipe.clip_grad_norm_(0.1).float(), norm)
                optimizer.step()
                rows.weight.data -= 0.5 * rows.weight.grad
                if job.index == 0:
                    torch.testing.assert_close(table.pull(keys), rows.weight)
            return None
