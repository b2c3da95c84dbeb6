"""Every blocking call of Elastic shows in status and ends on Ctrl-C, and none waits for ever.

A frozen or dead peer makes none of them raise: the call goes on without that peer.
"""

import signal

import pytest

import plait
from blocking_calls import await_waiting
from elastic.jobs import Training, set_floor, start
from ranks import Job, Latch

PEER = 1


def constructor():
    plait.init()
    return Training


def backward():
    training = Training()
    training.run(1)
    loop = training.trainer.steps(2)
    next(loop)
    return lambda: (loop, training.trainer.backward(training.loss))


def end_of_steps():
    training = Training()
    loop = training.trainer.steps(1)
    next(loop)
    training.trainer.backward(training.loss)
    return lambda: list(loop)


@pytest.mark.parametrize("prepare", [constructor, backward, end_of_steps])
@pytest.mark.parametrize("ending", ["ctrl-c", "kill", "deadline"])
def test_a_blocking_call_is_bounded_and_visible(prepare, ending):
    def main(rank):
        action = prepare()
        prepared.arrive(rank)
        if rank == PEER:
            Latch().wait()
        frozen.wait()
        if ending == "ctrl-c":
            with pytest.raises(KeyboardInterrupt):
                action()
            return None
        if ending == "deadline":
            shorten_deadlines()
        action()
        return plait.init().world.size

    def shorten_deadlines():
        plait.init().world.timeout = 0.3  # Bounds the constructor.
        set_floor(0.3)
        plait.torch._elastic.timeouts.AdaptiveTimeouts.for_warm_up = lambda _: 0.3

    prepared, frozen = Latch(2), Latch()
    with Job(2) as job:
        waiter, peer = (start(job, rank, main) for rank in range(2))
        prepared.wait()
        peer.stop()
        frozen.arrive()
        if ending != "deadline":
            await_waiting(waiter, PEER)
            waiter.send(signal.SIGINT) if ending == "ctrl-c" else peer.kill()
        assert waiter.result() == (None if ending == "ctrl-c" else 1)
