"""A seed combines schedules, sharding, losses and the other options; one process is the reference.

PLAIT_PIPELINE_SEEDS=0-299 gives each job that range of seeds.
"""

# ruff: noqa: E402

import contextlib
import copy
import itertools
import math
import os
import random

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import loss_parallel

from plait.pipeline import NodeError
from plait.torch import Pipeline
from plait.torch._pipeline.schedules import SCHEDULES

from . import sharding
from .models import assert_close
from .sharding import Block, assert_gradients, expect, mesh_of, on_torch_ranks, tokens, whole

# The sizes of pp, replicate, shard and tp. Without FSDP, Pipeline's replicas take the middle two.
GRIDS = {
    4: [(2, 1, 2, 1), (2, 1, 1, 2)] * 2 + [(1, 2, 2, 1), (1, 1, 2, 2), (4, 1, 1, 1)],
    8: [(2, 1, 2, 2)] * 2 + [(2, 2, 2, 1), (4, 1, 2, 1), (4, 1, 1, 2)],
}
SEEDS_IN_A_JOB = 25


class Case:
    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        pick = self.random.choice
        self.grid = pp, replicate, shard, tp = pick(GRIDS[dist.get_world_size()])
        self.copies = replicate * shard
        self.schedule = pick(sorted(SCHEDULES))
        self.stages = pp * (SCHEDULES[self.schedule].stages_per_rank or pick([1, 2]))
        self.fsdp = pick([None, "stage", "layers", "both", "blocks"]) if shard > 1 else None
        self.reshards = pick([False, True])
        self.style = pick(["plain", "sequence"]) if tp > 1 else None
        self.is_masked, self.recompute = pick([False, True]), pick([False, False, True])
        self.is_tied = self.stages > 1 and pick([False, True])
        self.reentrant = [pick([None, None, False, True]) for _ in range(self.stages)]
        self.frozen = pick([None, None, "embedding", "block0", "block0.up"])
        self.freezes_tie = self.is_tied and self.frozen == "embedding"
        # Its peers shard their stages, but this one stays as it is.
        self.plain_stage = pick([None, None, 1]) if self.style != "sequence" else None
        self.norm_type = pick([1, 2, 2, math.inf])

    def build(self):
        model = sharding.language_model(self.stages, self.is_tied)
        for block, reentrant in zip(model[1:-1], self.reentrant, strict=True):
            block.reentrant = reentrant
        self.reference = copy.deepcopy(model)

        pp, replicate, shard, tp = self.grid
        if self.fsdp:
            mesh = mesh_of(pp=pp, replicate=replicate, shard=shard, tp=tp)
            data = mesh["shard"] if replicate == 1 else mesh["replicate", "shard"]
            position, first, second, _ = mesh.get_coordinate()
            self.copy, group, replicas = first * shard + second, mesh["pp"].get_group(), 1
        else:
            mesh = mesh_of(pipelines=self.copies * pp, tp=tp)
            self.copy, position = divmod(mesh.get_coordinate()[0], pp)
            group, replicas = mesh["pipelines"].get_group(), self.copies
        indices = SCHEDULES[self.schedule].stages_of(position, pp, self.stages)
        self.own = [sharding.cut(model, self.stages)[index] for index in indices]
        for index, stage in zip(indices, self.own, strict=True):
            if index != self.plain_stage and self.style:
                sharding.parallelize(stage, mesh["tp"], self.style)
            if index != self.plain_stage and self.fsdp:
                sharding.shard(stage, data, self.fsdp, reshard_after_forward=self.reshards)
        if self.frozen:  # SequenceParallel would undo an earlier freezing.
            for each in (model, self.reference):
                for name in {self.frozen, "head"} if self.freezes_tie else {self.frozen}:
                    each.get_submodule(name).requires_grad_(False)
        ends = [layer for stage in self.own for layer in stage if not isinstance(layer, Block)]
        return Pipeline(
            self.own,
            loss_fn=sharding.summed_loss if self.is_masked else sharding.mean_loss,
            schedule=self.schedule,
            tied={"words": [each.weight for each in ends]} if self.is_tied and ends else None,
            recompute=self.recompute,
            replicas=replicas,
            group=group,
        )

    def draw_batches(self, pipe):
        """One for each copy. Some are empty or all padding, and the counts may start low."""
        pick = self.random.choice
        while True:
            batches = [
                tokens(pick([0, 1, 3, 6, 9]), pick([0, 0.5, 0.9, 1]) * self.is_masked)
                for _ in range(self.copies)
            ]
            if self.is_masked and pick([False, True]):
                for _, labels in batches:
                    labels[:2, 1:] = -100
            if any((labels != -100).any() for _, labels in batches):
                pipe.microbatches = [pick([1, 2, 3, 5]) for _ in batches][self.copy]
                return batches

    def fail_a_step(self, pipe):
        """One copy's pass raises, on all its tensor peers."""
        pick = self.random.choice
        culprit, block = pick(range(self.copies)), f"block{pick(range(self.stages))}"
        calls, failing_call = itertools.count(), pick(range(3))

        def fail(*_):
            if next(calls) == failing_call:
                raise FloatingPointError("on purpose")

        with contextlib.ExitStack() as hooks:
            for stage in self.own:
                if self.copy == culprit and hasattr(stage, block):
                    hooks.enter_context(stage.get_submodule(block).up.register_forward_hook(fail))
            pipe.microbatches = 4
            with pytest.raises(NodeError, match="FloatingPointError: on purpose"):
                pipe.step(*tokens(4))

    def set_sync(self, syncs):
        for module in nn.ModuleList(self.own).modules():
            if isinstance(module, FSDPModule):
                module.set_requires_gradient_sync(syncs)

    def run(self, pipe):
        pick = self.random.choice
        parameters = [list(pipe.parameters()), list(self.reference.parameters())]
        optimizers = [torch.optim.SGD(each, 0.3, foreach=False) for each in parameters]
        for _ in range(2):
            for remaining in reversed(range(pick([1, 2]))):
                self.set_sync(pick([False, True]) or not remaining)
                if pick([False, False, True]):
                    self.fail_a_step(pipe)
                batches = self.draw_batches(pipe)
                loss = expect(self.reference, batches)
                if pick([False, False, True]):
                    assert_close(pipe.evaluate(*batches[self.copy]), loss)
                assert_close(pipe.step(*batches[self.copy]), loss)
            limit = pick([0.05, 100])
            norm = nn.utils.clip_grad_norm_(self.reference.parameters(), limit, self.norm_type)
            assert_close(pipe.clip_grad_norm_(limit, self.norm_type), norm)
            assert_gradients(self.own, self.reference)
            set_to_none = pick([False, True])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
        ids, _ = tokens(3)
        if outputs := pipe.predict(ids):
            assert_close(torch.cat([whole(each) for each in outputs]), self.reference(ids))


# Between them these seeds have every schedule, and every way of sharding.
@pytest.mark.parametrize(
    ("size", "backend", "seeds"),
    [(4, "plait", [7, 14, 17, 21, 57]), (4, "gloo", [47]), (8, "plait", [20])],
)
def test_random_options_equal_one_process(size, backend, seeds):
    first, _, last = os.environ.get("PLAIT_PIPELINE_SEEDS", "").partition("-")
    chosen = range(int(first), int(last or first) + 1) if first else seeds
    for start in range(0, len(chosen), SEEDS_IN_A_JOB):

        @on_torch_ranks(size, backend)
        def _(part=chosen[start : start + SEEDS_IN_A_JOB]):
            for seed in part:
                case = Case(seed)
                print(f"seed {seed}: {vars(case)}")
                context = loss_parallel if case.style == "sequence" else contextlib.nullcontext
                with case.build() as pipe, context():
                    case.run(pipe)
