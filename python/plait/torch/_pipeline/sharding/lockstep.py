"""Keeps tensor peers at the same pass, even when one fails.

Their passes call collectives, so a pass that one peer starts and another does not would hang. The
runner stops each rank at whichever pass it has reached, so no exception may get to it. Instead the
peers agree after each pass on whether it has failed. From then on they skip their passes, and send
a mark in the place of each result, which makes the other stages skip theirs.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from plait._arrays import waited
from plait._errors import Error, MismatchError
from plait.pipeline import Firing, NodeError
from plait.torch._pipeline.agreement import first_failure, gather, require_agreement
from plait.torch._pipeline.batches import map_tensors
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.sharding.peers import mesh_dimensions
from plait.torch._pipeline.stage import Stage
from plait.torch._pipeline.step import Step

_SKIPPED = "plait: this pass was skipped"
# How long a rank whose pass has failed waits for its peers to end theirs. After that it takes them
# to be waiting in a collective that it will never call.
GRACE_S = 5.0
_UNUSED_TAG = 0x706C6169


class Lockstep:
    def __init__(self, modules: nn.Module, groups: PipelineGroups) -> None:
        assert groups.tensor is not None
        self._peers = groups.tensor
        self._stages = groups.stages
        self._process_groups = {
            mesh.get_group(each) for mesh, _, tensor in mesh_dimensions(modules) for each in tensor
        }
        self._step_number = -1
        self._is_skipping = False
        self._failure: list[Any] | None = None  # The arguments of a NodeError.
        self._cause: BaseException | None = None
        self._has_aborted = False

    def wrap(self, stage: Stage) -> None:
        for kind in ("forward", "backward", "weights"):
            node = f"stage {stage.index} {kind}"
            setattr(stage, kind, partial(self._fire, node, getattr(stage, kind)))

    def begin(self, step: Step, training: bool) -> None:
        """Gives `step` an input error unless the peers' batches are cut alike."""
        self._is_skipping, self._failure, self._cause = False, None, None
        self._step_number += 1
        call = "step()" if training else "evaluate() or predict()"
        require_agreement(self._peers, "the call of a tensor-parallel Pipeline", call)
        try:
            rows = f"micro-batches of {step.rows} rows"
            require_agreement(self._peers, "the batch of a tensor-parallel stage", rows)
        except MismatchError as error:
            step.input_error = step.input_error or error

    def finish(self, step: Step) -> Error | None:
        """The step's failure, on all ranks of this replica. Only a NodeError allows more steps."""
        try:
            counted = f"a count of {step.weight}, scaled by {step.divisor} {step.shifts}"
            subject = "the loss, which loss_fn must give whole on each tensor-parallel rank"
            require_agreement(self._peers, subject, "" if self._is_skipping else counted)
        except MismatchError as mismatch:
            self._failure = [str(mismatch), mismatch.ranks, "loss"]
        if (error := first_failure(self._stages, self._failure)) is not None:
            error.__cause__, self._cause = self._cause, None
        return error

    def as_fatal(self, error: NodeError) -> Error:
        """For an error that has reached the runner after all, as when a peer has died."""
        if (own := self._peers.error()) is not None:
            return own
        self._stages.barrier()  # If another stage has lost a peer, this names that peer.
        return Error(str(error), error.ranks)

    def abort(self) -> None:
        """Ends the peers' waits in the stages' collectives, for good."""
        self._has_aborted = True
        for group in self._process_groups:
            backends = [group._get_backend(device) for device in group._device_types]
            if not any(type(backend) is dist.ProcessGroupGloo for backend in backends):
                group.abort()
                continue
            # Gloo's abort() does nothing, but it closes its connections when a receive times out.
            with suppress(RuntimeError):
                peer = (group.rank() + 1) % group.size()
                work = group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
                work.wait(timedelta(milliseconds=1))

    def _fire(self, node: str, run: Callable[..., Any], firing: Firing, *values: Any) -> Any:
        self._is_skipping |= any(type(each) is str and each == _SKIPPED for each in values)
        if not self._is_skipping:
            text = ""
            try:
                result = _with_plain_messages(run(firing, *values))
            except Exception as error:
                self._cause = error
                text = (
                    f'plait: node "{node}" on rank {dist.get_rank()} failed at micro-batch '
                    f"{firing.microbatch} of step {self._step_number}: "
                    f"{type(error).__name__}: {error}"
                )
            if self._all_succeed(node, text):
                return result
            self._is_skipping = True
        return defaultdict(lambda: _SKIPPED)

    def _all_succeed(self, node: str, text: str) -> bool:
        failed, start = np.array([bool(text)], np.int8), time.monotonic()
        timer = threading.Timer(min(GRACE_S, self._peers.timeout / 2), self.abort) if text else None
        try:
            if timer is not None:
                timer.start()
            self._peers.all_reduce(failed, op="max")
        finally:
            if timer is not None:
                timer.cancel()
                timer.join()
        if not failed[0]:
            return True
        own = [text, dist.get_rank(), self._has_aborted, time.monotonic() - start]
        failures = [each for each in gather(self._peers, own) if each[0]]
        if any(has_aborted for _, _, has_aborted, _ in failures):
            # The rank that has waited longest failed first. Its abort made the others fail.
            text, rank, *_ = max(failures, key=lambda failure: failure[3])
            text += "; its peers were left in a collective, so their process group is now broken"
            self._failure = [text, [rank], None]
        else:
            self._failure = [failures[0][0], [failures[0][1]], node]
        return False


def _with_plain_messages(result: Any) -> Any:
    """Waits for the functional collectives whose results a pass sends on."""
    if isinstance(result, tuple):  # The first item of a forward pass's result has the history.
        return (result[0], *(map_tensors(waited, each) for each in result[1:]))
    return map_tensors(waited, result)
