"""plait.torch.Embedding and EmbeddingBag train as PyTorch's own layers do."""

import numpy as np
import pytest

import plait
import ranks
from plait import ps

from .jobs import counter, on_workers, run, spread

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

from plait.torch import Embedding, EmbeddingBag  # noqa: E402

VOCABULARY, DIM = 30, 6
IDS = torch.from_numpy(spread(range(VOCABULARY)))
# PyTorch's first optimiser imports many modules, so make one before the forks.
torch.optim.SGD([torch.zeros(1)])
OPTIMIZER_PAIRS = {
    "sgd": (ps.SGD, torch.optim.SGD),
    "adagrad": (ps.Adagrad, torch.optim.Adagrad),
    "adam": (ps.Adam, torch.optim.SparseAdam),
}


def draw(*seed, shape):
    return torch.from_numpy(np.random.default_rng(seed).integers(VOCABULARY, size=shape))


def table_and_reference(job, name, kind, layer, **options):
    """Plait's table, and PyTorch's layer and optimiser with the same rows and default settings."""
    torch.set_num_threads(1)
    ours, theirs = OPTIMIZER_PAIRS[kind]
    table = job.table(name, dim=DIM, optimizer=ours(), init=ps.Normal(std=1))
    rows = table.pull(IDS, create=False).clone()
    reference = layer.from_pretrained(rows, freeze=False, sparse=True, **options)
    return table, reference, theirs(reference.parameters())


def assert_same_rows(table, reference):
    # The smallest default rate, 0.001, moves a row far more than this.
    torch.testing.assert_close(table.pull(IDS, create=False), reference.weight, rtol=0, atol=2e-6)


def test_two_servers_and_two_workers_with_ddp_equal_one_process(tmp_path):
    plait.torch.build_adapter()

    def train(job, workers, kind):
        table, embedding, optimizer = table_and_reference(job, kind, kind, nn.Embedding)
        torch.manual_seed(0)
        head = nn.Linear(DIM, 1)
        reference = nn.Sequential(embedding, nn.Linear(DIM, 1))
        reference[1].load_state_dict(head.state_dict())
        model = nn.parallel.DistributedDataParallel(
            nn.Sequential(Embedding(table), head), process_group=workers
        )
        dense = torch.optim.SGD([*model.parameters(), *reference[1].parameters()], lr=0.1)
        for step in range(6):
            indices = draw(step, shape=(2, 4, 3))
            (model(IDS[indices[job.index]]) - 3).square().mean().backward()
            (reference(indices) - 3).square().mean().backward()
            job.step()
            for each in (dense, optimizer):
                each.step()
                each.zero_grad()
        assert_same_rows(table, embedding)
        torch.testing.assert_close(head.weight, reference[1].weight)

    @ranks.on_ranks(4)
    def _(world):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        dist.init_process_group("plait", store=store, rank=world.rank, world_size=4)
        with ps.init(servers=2) as job:
            workers = dist.new_group(job.worker_ranks)
            for kind in OPTIMIZER_PAIRS if job.is_worker else ():
                train(job, workers, kind)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_two_features_share_a_table_over_four_micro_batches(mode):
    offsets = torch.tensor([0, 3, 3, 8])

    def train(job, kind, pooling, weighted, padding):
        name = f"{kind} {pooling} {weighted} {padding}"
        options = {"mode": pooling, "padding_idx": padding}
        table, reference, optimizer = table_and_reference(
            job, name, kind, nn.EmbeddingBag, **options
        )
        options["padding_idx"] = None if padding is None else int(IDS[padding])
        first, second = EmbeddingBag(table, **options), EmbeddingBag(table, **options)
        for step in range(3):
            for part in range(4):
                flat, square = draw(step, part, 0, shape=10), draw(step, part, 1, shape=(4, 5))
                weights = [torch.linspace(1, 2, 10, requires_grad=True) for _ in range(2)]
                ours, theirs = weights if weighted else (None, None)
                output = first(IDS[flat], offsets, ours) + second(IDS[square])
                expected = reference(flat, offsets, theirs) + reference(square)
                torch.testing.assert_close(output, expected)
                (output - 20).square().mean().backward()
                (expected - 20).square().mean().backward()
                torch.testing.assert_close(weights[0].grad, weights[1].grad)
            job.step()
            optimizer.step()
            optimizer.zero_grad()
        assert_same_rows(table, reference)

    def work(job):
        for kind in OPTIMIZER_PAIRS:
            for case in (("sum", True, None), ("mean", False, None), ("mean", False, 3)):
                train(job, kind, *case)

    run(work, servers=2, mode=mode)


@on_workers()
def test_eval_mode_and_no_grad_store_and_train_nothing(job):
    table = job.table("items", dim=DIM)
    layer, bag = Embedding(table).eval(), EmbeddingBag(table, include_last_offset=True).eval()
    unstored = layer(IDS)
    assert not unstored.requires_grad
    torch.testing.assert_close(bag(IDS, torch.tensor([0, len(IDS)]))[0], unstored.mean(0))
    with torch.no_grad():
        layer.train().prefetch(IDS)
        layer(IDS)
    job.step()
    assert len(table) == 0
    assert torch.equal(layer(IDS), unstored)
    assert len(table) == len(IDS)


@on_workers()
def test_padding_prefetches_and_reused_tensors(job):
    table = counter(job)
    layer = Embedding(table, padding_idx=-1)
    ids = torch.tensor([[4, -1], [4, 9]], dtype=torch.int32)
    for step in range(3):
        rows = layer(ids)
        assert rows[..., 0].tolist() == [[-4 * step, 0], [-4 * step, -2 * step]]
        layer.prefetch(ids)
        rows.mul_(2).sum().backward()
        job.step()
    assert len(table) == 2
    assert table.evict(min_count=5) == 2  # Each call that had a prefetch made no pull.

    ids = torch.tensor([1])
    rows = Embedding(table)(ids)
    ids[0] = 2
    rows.mul_(3).sum().backward()
    job.step()
    assert table.pull(torch.tensor([1, 2])).tolist() == [[-3, -3], [0, 0]]
    assert layer(torch.empty(0, 3, dtype=torch.int64)).shape == (0, 3, 2)
    assert Embedding(table)(torch.tensor(1)).shape == layer(torch.tensor(1)).shape == (2,)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_wrong_ids_and_gradients_change_no_row(mode):
    def work(job):
        table = counter(job)
        with pytest.raises(plait.ArgumentError, match="takes a table"):
            Embedding(1000)
        with pytest.raises(plait.ArgumentError, match=r"int64 or int32, not torch\.float32"):
            Embedding(table)(torch.ones(2))
        with pytest.raises(plait.ArgumentError, match="CPU array of float32"):
            table.push(IDS, torch.ones(len(IDS), 2, dtype=torch.bfloat16))
        with pytest.raises(plait.ArgumentError, match="infinite"):
            (Embedding(table)(IDS) / 0).sum().backward()
        job.step()
        assert not table.pull(IDS).any()

    run(work, mode=mode)
