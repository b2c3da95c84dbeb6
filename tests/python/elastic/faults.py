"""Injects faults into Elastic's private steps, on the calling rank."""

import plait
from plait.torch._elastic import gradients


def before_call(owner, name, action):
    """Has this rank call `action()` before each call of `owner.name`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments: action() or original(*arguments))


def fail_after_sum(training, failing_step, action=lambda: None):
    """The sum of that step succeeds on the other ranks, and fails on this one, once."""
    original, failures = gradients.GradientSum.reduce, [plait.PeerError("injected")]

    def reduce(*arguments):
        sums = original(*arguments)
        if training.trainer.step == failing_step and failures:
            action()
            raise failures.pop()
        return sums

    gradients.GradientSum.reduce = reduce
