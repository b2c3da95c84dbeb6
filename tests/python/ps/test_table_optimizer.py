"""With plait.torch.TableOptimizer, tables take part in all that is done to an optimiser."""

# ruff: noqa: E402

import copy
import math

import pytest

import plait
import ranks
from plait import ps

from .jobs import counter, on_workers, run

torch = pytest.importorskip("torch")
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.testing import assert_close

from plait.torch import Embedding, EmbeddingBag, EmbeddingBagCollection, TableOptimizer

from .test_embedding import VOCABULARY, draw
from .test_layer_habits import ID, applied

KEYS = torch.arange(VOCABULARY)


class Model(nn.Module):
    """Two layers share the items. One of them is called twice or not at all."""

    def __init__(self, users, items):
        super().__init__()
        self.features = EmbeddingBagCollection({"user": users, "item": items})
        self.history = EmbeddingBag(items, "sum")
        self.head = nn.Linear(5, 1)

    def forward(self, ids, has_history):
        pooled = self.features({"user": ids[:, :1], "item": ids})
        output = self.head(pooled.values()).sum(1)
        if has_history:
            output = output + (self.history(ids + 1) * self.history(ids)).sum(1)
        return output, pooled


class Reference(nn.Module):
    def __init__(self, users, items, head):
        super().__init__()
        self.users, self.items = (
            nn.EmbeddingBag.from_pretrained(each.pull(KEYS, create=False), False, mode="sum")
            for each in (users, items)
        )
        self.head = copy.deepcopy(head)

    def forward(self, ids, has_history):
        output = self.head(torch.cat([self.users(ids[:, :1]), self.items(ids)], 1)).sum(1)
        return output + has_history * (self.items(ids + 1) * self.items(ids)).sum(1)


def make_model(job, name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    users, items = (
        job.table(f"{name} {dim}", dim, optimizer=ps.SGD(0.1), init=ps.Normal(std=1))
        for dim in (2, 3)
    )
    model = Model(users, items)
    return model, Reference(users, items, model.head), (users, items)


def clip_beside_pytorch(job, name, wrap, scaler=None, foreach=None):
    inner, reference, tables = make_model(job, name)
    model = wrap(inner)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    ours = [torch.optim.SGD(model.parameters(), 0.1), TableOptimizer(model)]
    theirs = torch.optim.SGD(reference.parameters(), 0.1)
    schedules = [torch.optim.lr_scheduler.StepLR(each, 1, 0.5) for each in (*ours, theirs)]
    for step in range(3):
        ids = draw(step, shape=(job.num_workers, 4, 3)) % (VOCABULARY - 1)
        scaler.scale(model(ids[job.index], job.index == step)[0].square().mean()).backward()
        for worker, own in enumerate(ids):
            (reference(own, worker == step).square().mean() / len(ids)).backward()
        for optimizer in ours:
            scaler.unscale_(optimizer)
        norm = clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
        expected = clip_grad_norm_(reference.parameters(), 0.5)
        assert expected > 0.5
        assert_close(getattr(norm, "full_tensor", norm.clone)(), expected)
        for optimizer in ours:
            scaler.step(optimizer)
        scaler.update()
        for each in (theirs, *schedules):
            each.step()
        model.zero_grad()
        reference.zero_grad()
    assert job.steps % 3 == 0
    for table, layer in zip(tables, (reference.users, reference.items), strict=True):
        assert_close(table.pull(KEYS, create=False), layer.weight)


def check_an_overflow_on_one_worker(job, workers):
    inner, _, tables = make_model(job, "overflow")
    model = DistributedDataParallel(inner, process_group=workers)
    optimizer, scaler = TableOptimizer(model), torch.amp.GradScaler("cpu", init_scale=4)
    before = [table.pull(KEYS) for table in tables]
    output, _ = model(KEYS[None], True)
    scaler.scale(output + inner.history(ID).sum() * (math.inf if job.index else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    job.step()
    assert_close([table.pull(KEYS) for table in tables], before, rtol=0, atol=0)


def test_replicas_clip_and_skip_as_one_process_does(tmp_path):
    plait.torch.build_adapter()

    @ranks.on_ranks(2)
    def _(world):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("plait", store=store, rank=world.rank, world_size=2)
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
        with ps.init(layout="colocated") as job:
            clip_beside_pytorch(job, "plain", DistributedDataParallel)
            clip_beside_pytorch(
                job,
                "scaled",
                lambda model: DistributedDataParallel(model, find_unused_parameters=True),
                torch.amp.GradScaler("cpu"),
                foreach=False,
            )
            clip_beside_pytorch(job, "sharded", lambda model: fully_shard(model, mesh=mesh))
            check_an_overflow_on_one_worker(job, None)

            layer = EmbeddingBagCollection({"item": counter(job)})
            layer.register_forward_hook(lambda *call: type(call[2])(
                call[2].values() * layer.factor, call[2]._columns
            ))  # fmt: skip
            layer.factor = nn.Parameter(torch.ones(1))
            model = DistributedDataParallel(layer, find_unused_parameters=True)
            for _ in range(2):  # DDP must find the graph in an output that is the layer's own.
                model({"item": ID})["item"].sum().backward()
                job.step()
            assert layer.factor.grad.item() == -2

        with ps.init(layout="colocated", mode="async") as job:
            model = DistributedDataParallel(make_model(job, "async")[0])
            optimizer = TableOptimizer(model)
            model(KEYS[None] * job.index, True)[0].backward()
            norms = clip_grad_norm_(model.parameters(), 1).repeat(2) * torch.tensor([1, -1])
            world.all_reduce(norms, op="max")
            assert norms.sum() == 0
            optimizer.step()
            check_an_overflow_on_one_worker(job, None)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_steps_zero_grad_and_overflows(mode):
    def work(job):
        clip_beside_pytorch(job, "alone", lambda model: model)
        table, other = counter(job), counter(job, "other")
        layer, other_layer = Embedding(table), EmbeddingBag(other)
        optimizer = TableOptimizer([layer, other_layer])
        for zero in (optimizer.zero_grad, layer.zero_grad, lambda: layer.zero_grad(False)):
            layer(ID).sum().backward()
            zero()
        steps = job.steps
        optimizer.step(lambda: layer(ID).sum().backward())
        assert (job.steps - steps, applied(job, table)) == (1, 1)

        def overflow(scale=lambda loss: loss):
            scale(layer(ID).sum()).backward()
            scale((other_layer(ID) / 0).sum()).backward()

        scaler = torch.amp.GradScaler("cpu", init_scale=8)
        overflow(scaler.scale)
        scaler.step(optimizer)
        scaler.update()
        assert (scaler.get_scale(), applied(job, table)) == (4, 1)
        scaler.scale(layer(ID).sum()).backward()
        scaler.step(optimizer)
        assert applied(job, table) == 2

        overflow()
        assert clip_grad_norm_(other_layer.parameters(), 1) == math.inf
        with pytest.raises(plait.ArgumentError, match=r"infinite.*without this worker's gradients"):
            optimizer.step()
        overflow()
        job.discard()
        layer(ID).sum().backward()
        layer.rows.grad /= 4
        assert applied(job, table) == 2.25

    run(work, mode=mode)


@on_workers()
def test_rates_state_and_refusals(job):
    users, items = counter(job, "users"), counter(job, "items")
    layers = [Embedding(users), Embedding(items)]
    with pytest.warns(UserWarning, match="clipping leave out the rows.*TableOptimizer"):
        clip_grad_norm_(layers[0].parameters(), 1)
    optimizer = TableOptimizer(layers)
    optimizer.param_groups[1]["lr"] = 0.25
    optimizer.step()
    assert (users.lr, items.lr) == (1, 0.25)
    saved = optimizer.state_dict()
    items.lr = 3
    optimizer = TableOptimizer(layers[::-1])
    optimizer.load_state_dict(saved)
    assert (users.lr, items.lr) == (1, 0.25)

    parameters = list(layers[0].parameters())
    for call, message in [
        (lambda: TableOptimizer(parameters), "takes a model or its layers"),
        (lambda: TableOptimizer(nn.Linear(1, 1)), "found no layer"),
        (lambda: clip_grad_norm_(parameters, 1, norm_type=1), r"cannot take the 1\.0-norm"),
        (lambda: nn.utils.clip_grad_value_(parameters, 1), "cannot apply .*clamp"),
        (lambda: TableOptimizer(layers[0]).load_state_dict(saved), "state is of the tables"),
    ]:
        with pytest.raises(plait.ArgumentError, match=message):
            call()


@on_workers(layout="colocated")
def test_reading_the_values_of_a_tables_gradient_warns(job):
    layer = plait.torch.Embedding(job.table("items", 2))
    optimizer = plait.torch.TableOptimizer(layer)
    layer(torch.tensor([1])).sum().backward()
    with pytest.warns(UserWarning, match="reads as an empty tensor"):
        layer.rows.grad.pow(2)
    optimizer.step()
    with pytest.raises(plait.ArgumentError, match="not its parameters"):
        plait.torch.TableOptimizer(layer.parameters())
