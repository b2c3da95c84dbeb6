"""Mistakes get an error that names the cause, and the loop's other ways out work."""

import pytest
import torch
from torch import nn

import plait
from elastic.jobs import STEPS, Training, alone, assert_calm, run
from plait.torch import Elastic
from plait.torch._elastic import drift


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_wrong_arguments(tmp_path):
    def main():
        model = nn.Linear(2, 2)
        (tmp_path / "file").touch()
        usual = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
        for arguments, cause in [
            ({"model": len}, "model must be a torch.nn.Module"),
            ({"model": nn.ReLU(), "optimizer": []}, "has no parameters"),
            ({"model": nn.LazyLinear(2)}, "'weight' has no shape yet"),
            ({"model": nn.Linear(2, 2, device="meta")}, "'weight' is on meta"),
            ({"optimizer": None}, "optimizer must be"),
            ({"shards": 0}, "shards is 0, but must be 1 or more"),
            ({"shards": 2.0}, "shards must be an integer"),
            ({"seed": "1"}, "seed must be an integer"),
            ({"state": [Holder()]}, "state must be a dict"),
            ({"state": {"epoch": 3}}, r"state\['epoch'\] must have state_dict"),
            ({"state": {"a": Holder([len])}}, "cannot copy or save state.a.value.0, which is a"),
            (
                {"state": {"a": Holder(torch.eye(2).to_sparse())}},
                "state.a.value, which is a sparse",
            ),
            ({"checkpoint": tmp_path, "checkpoint_every": 0}, "checkpoint_every is 0"),
            ({"checkpoint": tmp_path / "file"}, "cannot use .*file as the folder"),
            ({"checkpoint": True}, "must be the path of a folder"),
            ({"group": "world"}, "group must be a plait.Group"),
            ({"on_change": 1}, "on_change must be a function"),
        ]:
            with pytest.raises(plait.ArgumentError, match=cause):
                Elastic(**usual | arguments)

    alone(main)


def test_misuse_of_backward_leaves_the_step_repeatable():
    def main():
        training = Training()
        trainer, weight = training.trainer, training.model[0].weight

        def resize(step, shard):
            training.model[1].running_mean = torch.zeros(3)
            return weight.sum()

        def before(step):
            for loss, cause in [
                (weight.sum(), r"takes a function loss\(step, shard\), not a Tensor"),
                (lambda *_: weight[0], r"not a tensor of shape \[6\]"),
                (lambda *_: None, "not None"),
                (lambda *_: (weight.sum(), -1), "the count must be .* not -1"),
                (lambda _, shard: (weight.sum(), 1) if shard else weight.sum(), "0 and 1 differ"),
                (lambda *_: trainer.backward(training.loss), "twice"),
                (lambda *_: trainer.steps(3), "cannot be called from the loss"),
                (resize, "the buffer '1.running_mean'"),
            ]:
                with pytest.raises(plait.ArgumentError, match=cause):
                    trainer.backward(loss)
            with torch.no_grad(), pytest.raises(plait.ArgumentError, match="are disabled"):
                trainer.backward(training.loss)

        with pytest.raises(plait.ArgumentError, match="within `for step"):
            trainer.backward(training.loss)
        with pytest.raises(plait.ArgumentError, match="number of steps"):
            trainer.steps(1e3)
        with pytest.raises(AttributeError):
            trainer.step = 3
        training.run(1, before)
        assert training.model[1].num_batches_tracked == 1
        for _ in trainer.steps(2):
            trainer.backward(training.loss)
            with pytest.raises(plait.ArgumentError, match="twice in step 1"):
                trainer.backward(training.loss)

    alone(main)


def test_ranks_that_disagree_are_told_on_what():
    def main(rank):
        for options, cause in [
            ({"shards": 8 + rank}, "shards is 8 on rank 0, and 9 on rank 1"),
            ({"width": 4 + rank}, r"'0.weight' is float32\[4, 6\] on rank 0, and float32\[5, 6\]"),
        ]:
            with pytest.raises(plait.MismatchError, match=cause):
                Training(**options, group=plait.init().world.subgroup([0, 1]))
        layout = [torch.contiguous_format, torch.channels_last][rank]
        model = nn.Conv2d(2, 2, 2).to(memory_format=layout)
        with pytest.raises(plait.MismatchError, match="the memory format of 'weight'"):
            Elastic(model, [])

    run(2, main)


@pytest.mark.parametrize("kind", [KeyError, plait.PeerError])
def test_an_exception_in_the_loss_is_raised_on_all_ranks_once(kind):
    def main(rank):
        training, mistake = Training(), kind("no such sample")

        def fail(*place):
            if place == (2, 4):
                raise mistake

        training.in_loss = fail
        with pytest.raises(kind if rank == 1 else plait.Error) as raised:
            training.run()
        if rank == 1:
            assert raised.value is mistake
            assert training.calls.count((2, 4)) == 1
        else:
            assert type(raised.value) is plait.Error
            assert raised.value.ranks == [1]
            for part in ("shard 4 of step 2, on rank 1", "no such sample", "in fail"):
                assert part in str(raised.value)
        training.in_loss = lambda *_: None
        return training.run()

    outcomes = run(3, main)
    assert_calm(outcomes)
    assert not any(outcome.events for outcome in outcomes)


def test_ctrl_c_in_the_loss_frees_the_other_ranks():
    def main(rank):
        training = Training()

        def interrupt(step, _shard):
            if (rank, step) == (0, 3):
                training.in_loss = lambda *_: None
                raise KeyboardInterrupt

        training.in_loss = interrupt
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                training.run()
        return training.run()

    assert_calm(run(2, main))


@pytest.mark.parametrize(("drifts_at", "noticed_at"), [(3, 10), (11, STEPS)])
def test_drift_names_the_rank_and_the_parameter(drifts_at, noticed_at, monkeypatch):
    monkeypatch.setattr(drift, "_SLICE_ELEMENTS", 24)

    def main(rank):
        training = Training()

        def before(step):
            if (rank, step) == (0, drifts_at):
                training.model[3].weight.data[2, 15] += 1e-3

        cause = f"by step {noticed_at}: '3.weight' on rank 0 differs from that on ranks 1, 2"
        with pytest.raises(plait.MismatchError, match=cause) as raised:
            training.run(before=before)
        assert raised.value.ranks == [0]

    run(3, main)


def test_break_continue_and_further_loops():
    def main(rank):
        training = Training()
        trainer = training.trainer
        training.run(3)
        held = trainer.steps(STEPS)
        assert next(held) == trainer.step == 3  # Left before backward(), so it is not done.
        outcome = training.run()
        assert (trainer.rank, trainer.size, trainer.step) == (rank, 2, STEPS)
        assert list(trainer.steps(STEPS)) == list(trainer.steps(2)) == []
        assert list(trainer.steps(STEPS + 2)) == [STEPS, STEPS + 1]
        for _ in trainer.steps(100):
            trainer.backward(training.loss)
            break
        assert trainer.step == STEPS + 3

        def skip_on_rank_1():
            for _ in trainer.steps(100):
                if rank == 0:
                    trainer.backward(training.loss)

        with pytest.raises(plait.MismatchError, match=r"rank 1 did not call backward\(\)"):
            skip_on_rank_1()
        return outcome

    assert_calm(run(2, main))


def test_ranks_may_end_their_loops_at_different_steps():
    def main(rank):
        training = Training()
        training.run(4 + rank)
        return training.run(8 if rank == 0 else STEPS)

    early, *others = run(3, main)
    assert_calm([early], steps=8)
    assert_calm(others)
