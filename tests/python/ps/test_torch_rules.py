"""Tables follow torch.optim's weight decay, and take PyTorch's types."""

import pytest

from plait import ps

from .jobs import on_workers

torch = pytest.importorskip("torch")

# PyTorch's first optimiser imports many modules, so make one before the forks.
torch.optim.SGD([torch.zeros(1)])


@on_workers(workers=2)
def test_weight_decay_is_that_of_torch_optim_on_the_pushed_rows(job):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for ours, theirs in [
        (ps.SGD(0.1, weight_decay=0.3), torch.optim.SGD),
        (ps.Adagrad(0.1, weight_decay=0.3), torch.optim.Adagrad),
        (ps.Adam(0.1, weight_decay=0.3), torch.optim.Adam),
        (ps.Adam(0.1, weight_decay=0.3, decoupled_weight_decay=True), torch.optim.AdamW),
    ]:
        table = job.table(theirs.__name__, dim=5, optimizer=ours, init=ps.Normal(std=1))
        rows = table.pull(torch.arange(4))
        pushed = rows[:3].clone()
        optimizer = theirs([pushed], lr=0.1, weight_decay=0.3)
        for gradients in torch.randn(4, job.num_workers, 3, 5):
            table.push(torch.arange(3), gradients[job.index])
            job.step()
            pushed.grad = gradients.mean(0)
            optimizer.step()
        torch.testing.assert_close(table.pull(torch.arange(4)), torch.cat([pushed, rows[3:]]))


@on_workers(layout="colocated")
def test_pytorchs_integer_types_and_bfloat16_are_taken(job):
    table = job.table("items", dim=9, dtype=torch.bfloat16)
    assert table.dtype == "bfloat16"
    keys = torch.tensor([-1, 7])
    wide = table.pull(keys)
    assert torch.equal(wide, wide.bfloat16().float())
    for other in (keys.int(), keys.to(torch.int8), keys.view(torch.uint64)):
        assert torch.equal(table.pull(other), wide)
