"""Ordinary habits of training scripts that would otherwise go wrong in silence."""

import signal

import pytest
import torch

import plait
from elastic.jobs import Training, alone, assert_calm, exit_status_of, run, start
from plait.torch import Elastic
from ranks import Job


def output_of(size, main):
    with Job(size) as job:
        processes = [start(job, rank, main) for rank in range(size)]
        job.wait()
        return "".join(process.output() for process in processes)


def test_a_rank_that_stays_in_eval_mode_is_named_once():
    def main(rank):
        training = Training()
        training.run(4, before=lambda step: step == 2 and rank == 1 and training.model.eval())

    output = output_of(2, main)
    assert output.count("warning") == 1
    assert "in step 2 more of the model is in eval mode on rank 1" in output


def test_only_a_second_loop_that_is_empty_or_follows_a_change_is_warned_of():
    def main(mistake):
        training = Training()
        assert len(training.trainer.steps(3)) == 3
        training.run(3)
        if mistake == "schedule":
            training.schedule.step()
        training.run(3 if mistake == "count" else 6)

    assert output_of(1, lambda _: main(None)) == ""
    assert "steps(3) runs no step" in output_of(1, lambda _: main("count"))
    assert "changed between two calls of steps()" in output_of(1, lambda _: main("schedule"))


def test_a_loss_that_is_detached_or_calls_backward():
    def main(_rank):
        training = Training()
        trainer = training.trainer

        def with_backward(step, shard):
            (value := training.loss(step, shard)).backward()
            return value.detach()

        for _ in trainer.steps(1):
            with pytest.raises(plait.ArgumentError, match=r"has called backward\(\) itself"):
                trainer.backward(with_backward)
            trainer.backward(lambda step, shard: training.loss(step, shard).detach())

    assert "is the loss detached?" in output_of(1, main)


def test_buffers_that_differ_at_the_end_are_named():
    def main(rank):
        training = Training()
        with pytest.raises(plait.MismatchError, match=r"'1.running_mean' on rank 2"):  # noqa: PT012
            for _ in training.trainer.steps(1):
                training.trainer.backward(training.loss)
                if rank == 2:
                    training.model(torch.randn(5, 6))

    run(3, main)


def test_a_loss_that_raises_after_sigterm_ends_only_its_own_rank():
    def main(rank):
        training = Training()

        def lose_the_loader(step, _shard):
            if (rank, step) == (0, 4):
                signal.raise_signal(signal.SIGTERM)
                raise RuntimeError("DataLoader worker is killed by signal")

        training.in_loss = lose_the_loader
        return exit_status_of(training.run) if rank == 0 else training.run()

    status, *outcomes = run(3, main)
    assert status == 143
    assert_calm(outcomes)


def test_a_checkpoint_of_a_compiled_model_resumes_without_the_compiler(tmp_path):
    def main(wrap):
        model = torch.nn.Linear(2, 2)
        trainer = Elastic(wrap(model), torch.optim.SGD(model.parameters()), checkpoint=tmp_path)
        return list(trainer.steps(trainer.step + 1))

    assert alone(lambda: main(lambda model: torch.compile(model, backend="eager"))) == [0]
    assert alone(lambda: main(lambda model: model)) == [1]
