"""What PyTorch's users do with a model works on each kind of layer."""

# ruff: noqa: E402

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import plait
from plait.ps._state import in_checkpoint

from .jobs import counter, on_workers, run

torch = pytest.importorskip("torch")
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from plait.torch import Elastic, Embedding, EmbeddingBag, EmbeddingBagCollection

torch.optim.SGD([torch.zeros(1)])  # It imports many modules, so do that before the forks.
ID = torch.tensor([[7]])


class OneFeature(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.layer = EmbeddingBagCollection({"item": table})

    def forward(self, ids):
        return self.layer({"item": ids})["item"]


def for_each_layer(check):
    """Runs `check(job, make)` in one job. `make(**options)` gives a new table and its layer."""

    def work(job):
        torch.set_num_threads(1)
        tables = []
        for kind in (Embedding, EmbeddingBag, OneFeature):

            def make(kind=kind, **options):
                tables.append(counter(job, f"{kind.__name__} {len(tables)}", **options))
                return tables[-1], kind(tables[-1])

            check(job, make)

    return lambda: run(work) and None


def applied(job, table):
    """Steps, and returns the sum of all gradients that the row of ID has had."""
    job.step()
    return -table.pull(ID, create=False)[0, 0, 0].item()


def failing_in_backward():
    """A tensor whose gradient comes after those of all that are made later, and then raises."""
    tensor = torch.ones(1, requires_grad=True) * 1
    tensor.register_hook(lambda _: 1 / 0)
    return tensor


@for_each_layer
def test_freezing(job, make):
    def in_a_loop(model, on):
        for parameter in model.parameters():
            parameter.requires_grad = on

    def module_by_module(model, on):
        for parameter in (p for each in model.modules() for p in each.parameters(recurse=False)):
            parameter.requires_grad = on

    for switch in (nn.Module.requires_grad_, in_a_loop, module_by_module):
        table, layer = make()
        model = nn.Sequential(layer)
        switch(model, False)
        assert not model(ID).requires_grad
        assert (applied(job, table), len(table)) == (0, 0)
        switch(model, True)
        model(ID).sum().backward()
        assert applied(job, table) == 1


@for_each_layer
def test_a_failed_backward_pass_applies_nothing(job, make):
    (table, layer), (other, other_layer) = make(), make()
    layer(ID).sum().backward()  # An earlier pass stays.
    with pytest.raises(plait.ArgumentError, match="infinite"):
        (other_layer(ID) / 0 + layer(ID)).sum().backward()

    def reentrant(function):
        return lambda x: checkpoint(function, x, use_reentrant=True)

    def plain(x):
        return layer(ID) * x

    for function in (plain, reentrant(plain), reentrant(reentrant(plain))):
        with pytest.raises(ZeroDivisionError):
            function(failing_in_backward()).sum().backward()
    output = layer(ID)
    engine = torch.autograd.Variable._execution_engine
    late = torch.ones(1, requires_grad=True)
    late.register_hook(lambda _: engine.queue_callback(lambda: 1 / 0))  # As DDP's may fail.
    with pytest.raises(ZeroDivisionError):
        (late * 1 + layer(ID)).sum().backward()
    assert (applied(job, table), applied(job, other)) == (1, 0)
    output.sum().backward()
    assert applied(job, table) == 2


@for_each_layer
def test_only_passes_that_accumulate_gradients_train(job, make):
    table, layer = make()
    factor = torch.ones(1, requires_grad=True)
    loss = (layer(ID) * factor).sum()
    torch.autograd.grad(loss, [factor, *layer.parameters()], retain_graph=True)
    loss.backward(inputs=[factor], retain_graph=True)
    assert applied(job, table) == 0
    loss.backward(inputs=list(layer.parameters()), retain_graph=True)
    loss.backward()
    assert applied(job, table) == 2

    def train(index):
        start = failing_in_backward() if index % 2 else 0
        (start + layer(ID)).sum().backward()

    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(train, index) for index in range(20)]
    assert sum(future.exception() is None for future in futures) == 10
    assert applied(job, table) == 12


@for_each_layer
def test_a_recomputed_pull_counts_once(job, make):
    for kinds in ([False], [True], [False, False], [True, False], [False, True], [True, True]):
        table, layer = make(admit_after=2)

        def forward(x, kinds=kinds, layer=layer):
            if not kinds:
                return layer(ID) * x
            return checkpoint(lambda x: forward(x, kinds[1:]), x, use_reentrant=kinds[0]) * x

        for expected in range(2):
            forward(torch.ones(1, requires_grad=True)).sum().backward()
            assert (applied(job, table), len(table)) == (expected, expected), kinds


@for_each_layer
def test_copies_casts_and_pickles(job, make):
    table, layer = make()
    frozen = copy.deepcopy(layer).requires_grad_(False)
    layer(ID).sum().backward()
    copy.deepcopy(layer)(ID).sum().backward()
    assert applied(job, table) == 2
    assert frozen(ID).flatten().tolist() == [-2, -2]
    for dtype in (torch.bfloat16, torch.float16, torch.float64, torch.float32):
        output = nn.Sequential(layer).to(dtype)(ID)
        assert output.dtype == dtype
        output.sum().backward()
    layer.to("meta").to_empty(device="cpu")(ID).sum().backward()
    assert applied(job, table) == 7
    with pytest.raises(TypeError, match=r"cannot pickle table .* job\.save"):
        pickle.dumps(layer)


@for_each_layer
def test_code_that_knows_nothing_of_tables_leaves_their_gradients_alone(job, make):
    table, layer = make()
    head = nn.Linear(2, 1)
    model = nn.Sequential(layer, head)
    for parameters in (nn.Module.parameters, nn.Module.named_parameters):
        saved = torch.optim.AdamW(parameters(head)).state_dict()
        optimizer = torch.optim.AdamW(parameters(model))
        optimizer.load_state_dict(saved)
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-1, 1))
    (layer(ID).sum() + head(torch.ones(2))).backward()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "plait: gradient norms")
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1, norm_type="inf") == 1
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.grad /= 2
            parameter -= 0.1 * parameter.grad
    optimizer.step()
    optimizer.zero_grad()
    model.zero_grad()
    assert applied(job, table) == 1


@pytest.mark.parametrize("first_call", ["state_dict", "load_state_dict", "distributed"])
@on_workers()
def test_state_dicts_keep_their_keys_and_warn_once_a_job(job, first_call, tmp_path):
    table = counter(job)
    model = nn.Sequential(nn.Linear(1, 1), Embedding(table), EmbeddingBag(table), OneFeature(table))
    without_tables = nn.Sequential(nn.Linear(1, 1)).state_dict()

    def distributed():
        optimizer = torch.optim.AdamW(model.parameters())
        state = dict(enumerate(get_state_dict(model, optimizer)))
        dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
        set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])

    calls = {
        "state_dict": model.state_dict,
        "load_state_dict": lambda: model.load_state_dict(without_tables),
        "distributed": distributed,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        token = in_checkpoint.set(True)
        model.load_state_dict(model.state_dict())
        in_checkpoint.reset(token)
        assert not caught
        for _ in range(2):
            calls[first_call]()
        assert model.state_dict().keys() == without_tables.keys()
    (message,) = [str(each.message) for each in caught if "plait: " in str(each.message)]
    assert (
        "such as 'counter', are not in a model's state_dict(); save both with job.save" in message
    )


@on_workers()
def test_jagged_ids(job):
    table = job.table("items", 3, optimizer=plait.ps.SGD(1))
    rows = nn.Parameter(table.pull(torch.arange(6)))
    offsets = torch.tensor([0, 2, 2, 5])
    ids = torch.nested.nested_tensor_from_jagged(
        torch.tensor([1, 4, 0, 1, 5]), offsets, max_seqlen=3
    )
    weights = torch.nested.nested_tensor_from_jagged(torch.rand(5), offsets)
    bags = EmbeddingBag(table, "sum", padding_idx=0)
    bags.prefetch(ids)
    ours = Embedding(table)(ids).to_padded_tensor(0), bags(ids, per_sample_weights=weights)
    theirs = (
        nn.functional.embedding(ids, rows).to_padded_tensor(0),
        nn.functional.embedding_bag(
            ids, rows, mode="sum", per_sample_weights=weights, padding_idx=0
        ),
    )
    assert_close(ours, theirs)
    sum(each.square().sum() for each in ours + theirs).backward()
    job.step()
    assert_close(table.pull(torch.arange(6)), rows - rows.grad)
    narrowed = torch.nested.narrow(
        torch.arange(6).view(2, 3), 1, 0, torch.tensor([1, 2]), layout=torch.jagged
    )
    assert_close(bags(narrowed), bags(torch.tensor([0, 3, 4]), torch.tensor([0, 1])))


@on_workers()
def test_elastic_trains_a_model_with_a_layer(job):
    table = counter(job)
    model = nn.Sequential(Embedding(table), nn.Linear(2, 1, bias=False))
    nn.init.ones_(model[1].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(UserWarning, match="not in a model's state_dict"):
        trainer = Elastic(model, optimizer, shards=2, group=job.worker_group)
    for step in trainer.steps(2):
        trainer.backward(lambda *_: model(ID).sum())
        optimizer.step()
        assert applied(job, table) == step + 1

    tables = plait.torch.TableOptimizer(model)
    trainer = Elastic(model, [optimizer, tables], shards=2, group=job.worker_group)
    for step in trainer.steps(2):
        trainer.backward(lambda *_: model(ID).sum())
        tables.step()
        assert applied(job, table) == step + 3
