"""A step's collectives, repeated with whoever is left until they succeed."""

import time
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._errors import ArgumentError, Error, MismatchError, summarize
from plait._text import name_ranks, warn
from plait.torch._elastic import drift, report, roll_call
from plait.torch._elastic.buffers import StepBuffers
from plait.torch._elastic.checkpoints import Checkpoints
from plait.torch._elastic.gradients import GradientSum
from plait.torch._elastic.membership import FAILURES, Membership
from plait.torch._elastic.messages import gather_json, gather_records
from plait.torch._elastic.plan import Plan, plan_for
from plait.torch._elastic.report import ReportKind
from plait.torch._elastic.shards import Loss, ShardResults, ShardRunner
from plait.torch._elastic.state import TrainingState
from plait.torch._elastic.termination import Termination
from plait.torch._elastic.timeouts import transfer_time
from plait.torch._elastic.usage_warnings import UsageWarnings

T = TypeVar("T")

_MOST_IN_PAIRS = 8  # With more ranks, a pass for each level takes longer than exchanging slices.


class _RaisedByLossError(Exception):
    """Carries the user's exception past the handler of Plait's own, which it may resemble."""


class _KnownFailureError(Exception):
    """The group is broken, although no call of this rank has failed yet."""


class StepProtocol:
    """One rank's side of the steps.

    Attributes:
        leavers: The ranks that announced in the last step that they leave after it.
    """

    def __init__(
        self,
        state: TrainingState,
        membership: Membership,
        checkpoints: Checkpoints | None,
        termination: Termination,
        warnings: UsageWarnings,
    ) -> None:
        self.leavers: list[int] = []
        self._state, self._membership, self._timeouts = state, membership, membership.timeouts
        self._checkpoints, self._termination = checkpoints, termination
        self._sum = GradientSum(state.parameters)
        self._warnings = warnings

    def backward(self, loss: Loss) -> float:
        state = self._state
        buffers = StepBuffers(state.buffers)
        runner = ShardRunner(loss, state.parameters, buffers, state.seed, state.step, state.shards)
        return self._repeat(lambda: self._try_backward(runner), in_step=True)

    def skip(self) -> None:
        """Takes the place of backward() in a step without it."""

        def attempt() -> None:
            self._finish(self._exchange_reports(ReportKind.SKIPPED, self._slice_checksum()))

        self._repeat(attempt, in_step=True)

    def end(self) -> None:
        """Waits until all ranks are here and the checkpoint is saved, and compares all weights."""
        self._repeat(self._try_end, in_step=False)

    def _repeat(self, attempt: Callable[[], T], in_step: bool) -> T:
        raised: list[BaseException] = []
        while not raised:
            self._membership.settle(in_step)
            try:
                return attempt()
            except (*FAILURES, _KnownFailureError) as error:
                self._membership.note_failure(error)
            except _RaisedByLossError as carrier:
                raised.append(carrier.args[0])
            except (MismatchError, ArgumentError):  # All ranks raise these at the same point.
                raise
            except BaseException:
                self._membership.abandon()
                raise
        raise raised.pop()

    def _plan(self) -> tuple[_core.Group | None, Plan, int]:
        team = self._membership.team
        size, rank = (1, 0) if team is None else (team.size, team.rank)
        return team, plan_for(self._state.shards, size), rank

    def _pairs(self, plan: Plan, timeout: float) -> list[_core.Group]:
        """Groups of two whose all_reduces, one after another, are the tree, if that is faster."""
        membership, team = self._membership, self._membership.team
        if team is None or not plan.is_level:
            return []
        if team.size == 2:
            return [team]
        if team is membership.group and membership.is_on_one_host and team.size <= _MOST_IN_PAIRS:
            return membership.pairs(timeout)
        return []

    def _slice_checksum(self) -> int:
        return drift.slice_checksum(self._state.step, self._state.parameters)

    def _try_backward(self, runner: ShardRunner) -> float:
        team, plan, rank = self._plan()
        checksum = self._slice_checksum()
        results = runner.run(plan.subtrees[rank], self._membership.is_broken)
        if results.interrupted:
            raise _KnownFailureError
        if results.error is not None and self._termination.requested:
            # A scheduler's SIGTERM also ends the workers that load data. The others must go on.
            cause = summarize(results.error)
            warn(f"leaving within a step, since the loss raised after SIGTERM: {cause}")
            self._membership.group.close()
            self._termination.exit()
        try:
            records = self._exchange_reports(ReportKind.BACKWARD, checksum, results)
            if records["failed"].any():
                self._raise_loss_error(records, results, plan.held[rank])
        except FAILURES as failure:
            if results.error is None:
                raise
            self._membership.note_failure(failure)
        if results.error is not None:
            raise _RaisedByLossError(results.error)
        mean, divisor = report.mean_loss(records, plan)

        started = time.monotonic()
        timeout = self._timeouts.for_step(float(records["seconds"].max()))
        if self._timeouts.is_warming_up:
            timeout += transfer_time(self._state.size_estimate)
        changed = report.flagged(records, "changed")
        data = np.empty(runner.buffers.size_of(changed), np.uint8)
        if changed and rank == 0:
            np.concatenate(list(results.buffers.values()), out=data)
        if changed and team is not None:
            team.broadcast(data, 0, timeout=timeout)
        used = report.flagged(records, "used")
        if rank == 0:
            self._warnings.check_step(records[: self._state.shards], bool(used))
        pairs = self._pairs(plan, timeout)
        runner.forget_sums()
        try:
            sums = self._sum.reduce(team, pairs, plan, results.partials, used, timeout)
        except BaseException:
            self._sum.release()
            raise
        self._timeouts.sum_time = time.monotonic() - started

        runner.buffers.apply(changed, data)
        self._sum.assign(sums, divisor)
        self._finish(records)
        return mean

    def _raise_loss_error(self, records: NDArray[Any], results: ShardResults, held: range) -> None:
        """Raises on the ranks that have no exception of their own."""
        own = None
        if results.error is not None:
            shard = held[min(len(results.losses), len(held) - 1)]
            own = shard, "".join(traceback.format_exception(results.error)).rstrip()
        errors = gather_json(self._membership.team, own, self._timeouts.for_step())
        if own is None:
            ranks = records["failed"].nonzero()[0].tolist()
            shard, text = errors[ranks[0]]
            place = f"shard {shard} of step {self._state.step}, on rank {ranks[0]}"
            raise _RaisedByLossError(Error(f"plait: the loss raised in {place}:\n{text}", ranks))

    def _try_end(self) -> None:
        membership, state = self._membership, self._state
        if membership.is_left_out:
            return
        saving_time = 0.0
        if self._checkpoints is not None:
            if membership.group.rank == 0:
                self._checkpoints.save_and_wait()
            else:
                saving_time = self._timeouts.for_warm_up() + transfer_time(state.size_estimate)
        tensors = dict(zip(state.names, state.parameters, strict=True))
        tensors |= {slot.name: slot.tensor for slot in state.buffers if slot.is_persistent}
        checksums = drift.whole_checksums(list(tensors.values()))
        checksum = roll_call.digest(checksums) % 2**32
        records = self._exchange_reports(ReportKind.END, checksum, extra_time=saving_time)
        self._timeouts.start_work()
        if (records["kind"] == ReportKind.END).all() and (records["checksum"] != checksum).any():
            by_rank = gather_json(membership.team, checksums, self._timeouts.for_step())
            for name, values in zip(tensors, zip(*by_rank, strict=True), strict=True):
                drift.require_equal(values, name, state.step)

    def _exchange_reports(
        self,
        kind: ReportKind,
        checksum: int,
        results: ShardResults | None = None,
        extra_time: float = 0.0,
    ) -> NDArray[Any]:
        state, timeouts, group = self._state, self._timeouts, self._membership.group
        team, plan, rank = self._plan()
        dtype = report.record_type(len(plan.held[0]), len(state.parameters), len(state.buffers))
        own, seconds = np.zeros(1, dtype), timeouts.busy_time() + timeouts.sum_time
        own["step"], own["kind"] = state.step, kind
        own["seconds"], own["checksum"] = seconds, checksum
        own["leaves"] = self._termination.requested
        own["newcomers_wait"] = team is group and group.waiting > 0
        if results is not None:
            report.enter_results(own, results)
            own["in_eval_mode"] = state.count_in_eval_mode()
        # A rank that has computed nothing cannot tell how long a first step takes.
        timeout = timeouts.limit
        if timeouts.has_history or (plan.held[rank] and not own["failed"][0]):
            timeout = min(timeout, timeouts.for_step(seconds) + extra_time)
        records = gather_records(team, own, timeout)
        if kind is ReportKind.END:
            return records
        # A newcomer may first have to leave an earlier steps(), which the others have left.
        while (records["kind"] == ReportKind.END).any():
            records = gather_records(team, own, timeouts.for_warm_up())
        self._check_agreement(records)
        return records

    def _check_agreement(self, records: NDArray[Any]) -> None:
        state = self._state
        if (records["step"] != state.step).any():
            steps = records["step"].tolist()
            raise MismatchError(f"plait: the ranks are in different steps: {steps}")
        skipped = (records["kind"] == ReportKind.SKIPPED).nonzero()[0].tolist()
        if 0 < len(skipped) < len(records):
            raise MismatchError(
                f"plait: {name_ranks(skipped)} did not call backward() in step {state.step}, and "
                "the others did",
                skipped,
            )
        name = state.names[drift.parameter_to_check(state.step, state.parameters)]
        drift.require_equal(records["checksum"].tolist(), name, state.step)

    def _finish(self, records: NDArray[Any]) -> None:
        membership = self._membership
        # A request to leave counts only if all members have received it.
        is_whole = membership.team is membership.group
        self.leavers = records["leaves"].nonzero()[0].tolist() if is_whole else []
        self._timeouts.record_step(float(records["seconds"].max()))
        self._timeouts.start_work()
        membership.finish_step(self.leavers, bool(records["newcomers_wait"].any()))
