"""Saving, resuming, and files that are damaged, foreign or old."""

import os
import resource
import shutil
import signal
import threading
from collections import Counter, OrderedDict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import plait
from elastic.jobs import STEPS, Training, alone, assert_calm, bits_of, run, start
from elastic.test_errors import Holder
from plait.torch import Elastic
from plait.torch._elastic import checkpoint_file
from ranks import Job, Latch, die, eventually

FIXTURE = Path(__file__).parent / "checkpoint_v1"


def file_of(folder, step):
    return folder / f"elastic-{step:09}.safetensors"


def save_steps(folder, *steps):
    def main():
        training = Training(checkpoint=folder)
        for step in steps:
            training.run(step)

    alone(main)


def with_output(main):
    with Job(1) as job:
        process = start(job, 0, lambda _: main())
        return process.result(), process.output()


def test_a_job_that_died_whole_resumes_at_another_size(tmp_path):
    def first_life(_rank):
        def before(step):
            if step in (4, 7):
                eventually(file_of(tmp_path, step - 1).exists, "the checkpoint")
                training.trainer._checkpoints.wait()
            if step == 8:
                die()

        training = Training(checkpoint=tmp_path, checkpoint_every=3)
        training.run(before=before)

    strays = [tmp_path / name for name in ("notes.txt", "elastic-1.safetensors", "model.draft")]
    for stray in strays:
        stray.write_text("mine")
    run(2, first_life, killed=[0, 1])
    outcomes = run(3, lambda _: Training(first_seed=5, checkpoint=tmp_path).run())
    assert_calm(outcomes)
    assert [(event.kind, event.step) for event in outcomes[1].events] == [("resumed", 6)]
    assert set(tmp_path.iterdir()) == {*strays, file_of(tmp_path, 6), file_of(tmp_path, STEPS)}
    finished = alone(lambda: Training(first_seed=5, checkpoint=tmp_path).run())
    assert (finished.bits, finished.losses) == (outcomes[0].bits, {})


def test_training_goes_on_during_a_save_and_a_killed_writer_leaves_no_trace(tmp_path):
    def main(rank):
        write = checkpoint_file.write

        def stalled(file, snapshot, description):
            has_moved_on.wait()
            write(file, snapshot, description)
            checkpoint_file.write = lambda *_: die()

        def before(step):
            if step == 4:
                has_moved_on.arrive()
                eventually(file_of(tmp_path, 3).exists, "the checkpoint")
                training.trainer._checkpoints.wait()
            if step == 6:
                Latch().wait()

        checkpoint_file.write = stalled
        training = Training(checkpoint=tmp_path, checkpoint_every=3)
        training.run(before=before)

    has_moved_on = Latch()
    run(1, main, killed=[0])
    assert len(list(tmp_path.glob("*.draft"))) == 1
    outcome = alone(lambda: Training(checkpoint=tmp_path).run())
    assert_calm([outcome])
    assert min(outcome.losses) == 3
    assert set(tmp_path.iterdir()) == {file_of(tmp_path, 3), file_of(tmp_path, STEPS)}


def test_another_rank_saves_if_rank_0_dies_in_the_last_save(tmp_path):
    def main(rank):
        if rank == 0:
            checkpoint_file.write = lambda *_: die()
        outcome = Training(checkpoint=tmp_path).run()
        assert list(tmp_path.iterdir()) == [file_of(tmp_path, STEPS)]
        return outcome

    assert_calm(run(3, main, killed=[0]))


def test_two_processes_save_the_same_step(tmp_path):
    def main(rank):
        def in_step_with_the_other(*arguments):
            writing.arrive(rank)
            writing.wait()
            write(*arguments)

        write, checkpoint_file.write = checkpoint_file.write, in_step_with_the_other
        training = Training(checkpoint=tmp_path)
        opened.arrive(rank)
        opened.wait()
        training.run(4)

    opened, writing = Latch(2), Latch(2)
    with Job(1, PLAIT_JOB=None, WORLD_SIZE=None) as job:
        processes = [start(job, None, lambda _, rank=rank: main(rank)) for rank in range(2)]
        job.wait(killed=[])
        assert [process.output() for process in processes] == ["", ""]
    assert list(tmp_path.iterdir()) == [file_of(tmp_path, 4)]
    assert_calm([alone(lambda: Training(checkpoint=tmp_path).run())])


def test_the_newest_good_checkpoint_of_any_rank_wins(tmp_path):
    folders = [tmp_path / str(rank) for rank in range(3)]
    save_steps(folders[0], 2)
    save_steps(folders[2], 5, 7)
    os.truncate(file_of(folders[2], 7), 5000)
    with Job(3) as job:
        processes = [
            start(job, rank, lambda rank: Training(checkpoint=folders[rank]).run())
            for rank in range(3)
        ]
        outcomes = job.results(killed=[])
        assert f"damaged checkpoint {file_of(folders[2], 7)}: " in processes[2].output()
    assert_calm(outcomes)
    assert min(outcomes[0].losses) == 5


def test_a_damaged_checkpoint_does_not_count_among_those_kept(tmp_path):
    save_steps(tmp_path, 2, 4)
    file_of(tmp_path, 4).write_bytes(b"")
    save_steps(tmp_path, 6)
    assert set(tmp_path.iterdir()) == {file_of(tmp_path, 2), file_of(tmp_path, 6)}


def test_every_change_to_a_file_is_noticed(tmp_path):
    good, path = file_of(FIXTURE, 3).read_bytes(), tmp_path / "changed"
    versions = [good[:size] for size in range(0, len(good), 97)] + [good + b"\n"]
    for place in [*range(80), *range(80, len(good), 5)]:
        versions.append(good[:place] + bytes([good[place] ^ 1 << place % 8]) + good[place + 1 :])
    for content in versions:
        path.write_bytes(content)
        with pytest.raises((checkpoint_file.DamagedError, plait.Error)):
            checkpoint_file.read(path)


def test_checkpoints_that_cannot_be_used_are_refused_by_name(tmp_path):
    def refused(kind, cause, **options):
        def main(_rank):
            with pytest.raises(kind, match=cause):
                Training(checkpoint=tmp_path, **options)

        run(2, main)

    save_steps(tmp_path, 2, 4)
    newest = file_of(tmp_path, 4)
    refused(plait.MismatchError, r"4.safetensors is of another job: parameter '0.weight'", width=3)
    refused(plait.MismatchError, "shards is 8 there, and 2 here", shards=2)
    newest.write_bytes(newest.read_bytes().replace(b'.elastic":"1"', b'.elastic":"2"'))
    refused(plait.Error, "4.safetensors has format version 2")
    for step in (2, 4):
        os.truncate(file_of(tmp_path, step), 100)
    refused(plait.Error, "no checkpoint can be read: .*4.safetensors: .*2.safetensors: ")


def test_a_failed_save_is_reported_and_loses_nothing(tmp_path):
    def main():
        training = Training(checkpoint=tmp_path, checkpoint_every=5)
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))  # Less than a checkpoint.
        outcome = training.run()
        assert threading.active_count() == 1
        return outcome

    save_steps(tmp_path, 2, 4)
    outcome, output = with_output(main)
    assert_calm([outcome])
    assert f"warning: cannot save step 5 in {tmp_path}: File too large" in output
    assert set(tmp_path.iterdir()) == {file_of(tmp_path, 2), file_of(tmp_path, 4)}


def test_a_resumed_job_adopts_the_threads_and_notices_other_kernels(tmp_path):
    def main():
        torch.set_num_threads(2)
        torch.backends.cpu.get_cpu_capability = lambda: "OTHER"
        Training(checkpoint=tmp_path)
        return torch.get_num_threads()

    save_steps(tmp_path, 1)
    threads, output = with_output(main)
    assert threads == 1
    assert "kernels and this rank has OTHER" in output


def test_all_kinds_of_state_survive_and_safetensors_opens_the_file(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    plain = {
        "counter": Counter([3, 3, np.int64(5)]),
        (1, "tuple"): [None, True, 2**80, -0.0, float("inf"), 1j, "é\udc80", b"", b"\x00\xff"],
        "ordered": OrderedDict(b=1, a={"plait.type": "set"}),
        "containers": [{1, 2}, frozenset("a"), deque([1], 3), namedtuple("Pair", "a b")(1, 2)],
        "torch": [torch.bfloat16, torch.device("cpu"), np.float32(2), np.arange(6)[::2]],
    }

    def main():
        tensors = [torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.ones(0, 3)]
        tensors += [torch.randn(3).to(t) for t in (torch.bfloat16, torch.cdouble, torch.bool)]
        models = []
        for value in ([plain, tensors], None):
            model, holder = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), Holder(value)
            average = torch.optim.swa_utils.AveragedModel(model)
            state = {"holder": holder, "average": average}
            trainer = Elastic(model, [], state=state, checkpoint=tmp_path)
            for _ in trainer.steps(2):
                average.update_parameters(model)
            models.append(bits_of(*average.state_dict().values()))
        assert models[0] == models[1]
        assert repr(holder.value[0]) == repr(plain)
        torch.testing.assert_close(holder.value[1], tensors, rtol=0, atol=0, check_stride=True)
        opened = safetensors.load_file(file_of(tmp_path, 2))
        for name, tensor in model.state_dict().items():
            assert opened[f"model.{name}"].equal(tensor)

    alone(main)


def fixture_job(folder):
    """Its values are exact in binary, so they are the same on every processor."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.5)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)
    trainer = Elastic(model, optimizer, 2, state={"schedule": schedule}, checkpoint=folder)

    def train(count):
        for _ in trainer.steps(count):
            trainer.backward(lambda step, shard: model(torch.tensor([1.0, shard])).sum())
            optimizer.step()
            schedule.step()
        return model.weight.tolist()

    return trainer, train


def test_version_1_still_opens(tmp_path):
    def main():
        trainer, train = fixture_job(shutil.copytree(FIXTURE, tmp_path / "copy"))
        assert (trainer.step, trainer._state.seed) == (3, 7)
        assert train(3) == [[-3.375, -1.6875]]
        assert train(6) == fixture_job(None)[1](6)

    alone(main)
