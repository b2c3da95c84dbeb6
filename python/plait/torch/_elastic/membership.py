"""Keeps a rank in a working group whose members are all at the same step.

Every failure leads to a shrink, every new group starts with a roll call, and the roll call decides
what follows. So a failure during a recovery, a grow or a copy needs no handling of its own.
"""

import time
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any

from numpy.typing import NDArray

from plait import _context, _core, _errors
from plait._errors import MismatchError, PeerError, quote
from plait._text import name_ranks
from plait.torch._elastic import roll_call, transfer
from plait.torch._elastic.changes import ChangeReporter
from plait.torch._elastic.checkpoints import Checkpoints
from plait.torch._elastic.events import Kind
from plait.torch._elastic.messages import gather_json, gather_records
from plait.torch._elastic.resume import find_checkpoint
from plait.torch._elastic.state import TrainingState, first_difference
from plait.torch._elastic.termination import Termination
from plait.torch._elastic.timeouts import AdaptiveTimeouts, transfer_time

FAILURES = (PeerError, _errors.TimeoutError)
_PROTOCOL_VERSION = 1


class _Next(Enum):
    TRAIN = auto()
    ROLL_CALL = auto()
    SHRINK = auto()
    GROW = auto()
    REJOIN = auto()


class Membership:
    """One rank's view of the job.

    Attributes:
        group: All members, also those that wait for the state.
        team: Those that compute the current step: `group`, a subgroup, or None for this rank alone.
    """

    def __init__(
        self,
        group: _core.Group,
        state: TrainingState,
        checkpoints: Checkpoints | None,
        changes: ChangeReporter,
        termination: Termination,
    ) -> None:
        self.group = group
        self.team: _core.Group | None = None
        self.is_on_one_host = False
        self.timeouts = AdaptiveTimeouts(group.timeout, group.takes_newcomers)
        self._state, self._checkpoints = state, checkpoints
        self._changes, self._termination = changes, termination
        self._description = {"Elastic's protocol": str(_PROTOCOL_VERSION)}
        self._description |= state.description | state.layouts
        self._record = roll_call.new_record(self._description)
        self._next = _Next.ROLL_CALL
        self._planned: _Next | None = None  # What the last step's report asks of the next boundary.
        self._has_state = False
        self._is_current = False  # It has the job's newest state, as far as it knows.
        self._is_new = True
        self._knows_job = _context._open is not None and _context._open.joined
        self._timed_out = False
        self._roll_call_timeout = self.timeouts.limit
        self._newcomers: Sequence[int] = ()  # Of a grow, until they have answered a roll call.
        self._excluded: Sequence[int] = ()
        self._left_out_because = ""
        self._pairs: list[_core.Group] = []

    @property
    def is_left_out(self) -> bool:
        return self._next is _Next.REJOIN

    def is_broken(self) -> bool:
        """Whether the current step is known to fail. It takes about a microsecond."""
        if self.is_left_out:
            return False
        return self.group.error() is not None or bool(self.group.failed_ranks())

    def pairs(self, timeout: float) -> list[_core.Group]:
        """For each bit of a rank, this rank and the one that differs in it. All members call it."""
        if not self._pairs:
            rank, bits = self.group.rank, range(self.group.size.bit_length() - 1)
            members = [sorted([rank, rank ^ 1 << bit]) for bit in bits]
            self._pairs = [self.group.subgroup(pair, timeout=timeout) for pair in members]
        return self._pairs

    def note_failure(self, error: BaseException | None = None) -> None:
        self._timed_out = isinstance(error, _errors.TimeoutError)
        self.team = None
        if not self.is_left_out:
            self._next = _Next.SHRINK

    def abandon(self) -> None:
        """For an exception on this rank alone, after which its calls would not pair up."""
        for group in (self.group, *self._pairs):
            group.abort()
        self.note_failure()

    def finish_step(self, leavers: Sequence[int], newcomers_wait: bool) -> None:
        if self.team is self.group:
            self._changes.expect_leavers(leavers)
            self._planned = _Next.GROW if newcomers_wait else _Next.SHRINK if leavers else None
        elif not self.is_left_out:
            self.team = None
            self._plan_roll_call(self.timeouts.for_step(self.timeouts.busy_time()))

    def begin_step(self) -> None:
        """Lets ranks go and takes newcomers in. It may change the state, and its step."""
        if self._planned is not None and self._next is _Next.TRAIN:
            self._next = self._planned
        self.settle(in_step=False)
        while self.is_left_out:
            self._rejoin()
            self.settle(in_step=False)

    def settle(self, in_step: bool) -> None:
        """Returns once `team` can go on, or this rank is left out."""
        while not self._is_settled():
            self.team = None
            with self._termination.immediate(not self._is_current):
                if self._next is not _Next.ROLL_CALL:
                    self._regroup()
                    continue
                try:
                    self._hold_roll_call(in_step)
                except FAILURES as error:
                    self.note_failure(error)
                except BaseException:
                    self.abandon()
                    raise
            if self._is_settled():
                self.timeouts.start_work()

    def _is_settled(self) -> bool:
        return self._next in (_Next.TRAIN, _Next.REJOIN)

    def _timeout(self, seconds: float) -> float:
        """A rank that lacks the state waits to the limit, so as not to drop those that have it."""
        return min(seconds, self.timeouts.limit) if self._is_current else self.timeouts.limit

    def _plan_roll_call(self, timeout: float) -> None:
        self._next, self._roll_call_timeout = _Next.ROLL_CALL, timeout

    def _adopt(self, group: _core.Group) -> None:
        context = _context._open
        if context is not None and context.world is self.group:
            context._world = group
        self.group, self._pairs = group, []

    def _regroup(self) -> None:
        grows, self._next, self._planned = self._next is _Next.GROW, _Next.SHRINK, None
        # After a timeout the late rank has had its time. The others need only hear of the failure.
        timeout = self._timeout(self.timeouts.for_step() / (4 if self._timed_out else 1))
        deadline = time.monotonic() + self.timeouts.limit
        size = self.group.size
        while True:
            try:
                if grows:
                    self._adopt(self.group.grow(timeout=timeout, exclude_late=True))
                else:
                    self._adopt(
                        self.group.shrink(self._excluded, timeout=timeout, exclude_late=True)
                    )
                break
            except _errors.TimeoutError:  # No quorum yet. A partition may heal.
                if self._termination.requested:
                    self._termination.exit()
                if time.monotonic() > deadline:
                    raise
                grows = False
            except PeerError as error:
                self._be_left_out(quote(error))
                return
        self._excluded, self._newcomers = (), range(size, self.group.size)
        self._plan_roll_call(
            self.timeouts.for_warm_up() if self._newcomers else self.timeouts.for_step()
        )

    def _be_left_out(self, cause: str) -> None:
        self._next, self._left_out_because, self._excluded = _Next.REJOIN, cause, ()
        if self._is_current:
            self.timeouts.record_being_dropped()
        self._is_current, self._is_new, self._timed_out = False, True, False
        self._changes.forget()
        text = f"the job has gone on without this rank: {cause}"
        self._changes.report("left_out", self._state.step, 1, [self.group.rank], text, True)

    def _rejoin(self) -> None:
        with self._termination.immediate():
            if not self.group.takes_newcomers:
                raise PeerError(
                    f"plait: the job has gone on without this rank ({self._left_out_because}), and "
                    "takes no newcomers; with `plait run --restart` or PLAIT_JOIN it could return"
                )
            self._adopt(self.group.rejoin())
        self._newcomers = ()
        self._plan_roll_call(self.timeouts.limit)

    def _hold_roll_call(self, in_step: bool) -> None:
        records = self._gather_positions(in_step)
        if records is None:
            return
        steps = records["step"].tolist()
        self._is_current = self._has_state and (in_step or self._state.step == max(steps))
        self.is_on_one_host = len(set(records["host"].tolist())) == 1
        self._knows_job |= max(steps) > 0
        self.timeouts.merge(*records["timeouts"].max(axis=0).tolist())
        self._changes.note_departures(records, self.group.rank == 0)
        if not self._check_descriptions(records):
            return
        match roll_call.decide(steps, records["in_step"].tolist(), records["host"].tolist()):
            case roll_call.Resume():
                self._resume(bool(records["knows_job"].any()))
            case roll_call.FinishStep(team):
                self._form_team(team)
            case roll_call.Copy(sources):
                self._copy(sources)
            case roll_call.Train():
                if records["is_new"].any():
                    self.timeouts.expect_warm_up(2)  # The first update runs after the first report.
                self._next, self.team, self._is_new = _Next.TRAIN, self.group, False
                self._changes.note_arrivals(records, self.group.rank == 0)

    def _gather_positions(self, in_step: bool) -> NDArray[Any] | None:
        record = self._record
        record["step"] = self._state.step if self._has_state else roll_call.NO_STATE
        record["timeouts"] = self.timeouts.summary()
        record["in_step"], record["is_new"] = in_step, self._is_new
        record["knows_job"], record["timed_out"] = self._knows_job, self._timed_out
        try:
            records = gather_records(self.group, record, self._timeout(self._roll_call_timeout))
        except MismatchError:
            if not self._newcomers:
                raise
            self._refuse(self._newcomers, "a newcomer made another call than Elastic()")
            return None
        self._newcomers, self._timed_out = (), False
        return records

    def _check_descriptions(self, records: NDArray[Any]) -> bool:
        """Whether all members have the same model. The job refuses newcomers that have another."""
        hashes = records["description"]
        if (hashes == hashes[0]).all():
            return True
        descriptions = gather_json(
            self.group, self._description, self._timeout(self.timeouts.for_warm_up())
        )
        holders = (records["step"] != roll_call.NO_STATE).nonzero()[0].tolist()
        standard = holders[0] if holders else 0
        odd = (hashes != hashes[standard]).nonzero()[0].tolist()
        rank = self.group.rank if holders and self.group.rank in odd else odd[0]
        difference = first_difference(descriptions[standard], descriptions[rank])
        assert difference is not None
        subject, usual, found = difference
        if not holders:
            raise MismatchError(
                f"plait: ranks disagree on Elastic's arguments: {subject} is {usual} on rank 0, "
                f"and {found} on rank {rank}",
                odd,
            )
        cause = f"{subject} is {usual} in the job, and {found} on the newcomer"
        if self.group.rank in odd:
            self.group.close()
            raise MismatchError(f"plait: the running job has refused this rank: {cause}")
        self._refuse(odd, cause)
        return False

    def _refuse(self, ranks: Sequence[int], cause: str) -> None:
        self._next, self._excluded = _Next.SHRINK, ranks
        size = self.group.size - len(ranks)
        self._report(
            "refused", self._state.step, size, ranks, f"refused {name_ranks(ranks)}: {cause}"
        )

    def _resume(self, state_was_lost: bool) -> None:
        found = find_checkpoint(self.group, self._checkpoints, self._state.description)
        step, reader, path, snapshot = found or (0, 0, None, None)
        if self.group.rank == reader:
            if snapshot is not None:
                self._state.load(snapshot)
            self._has_state = self._is_current = True
        self._plan_roll_call(self.timeouts.for_warm_up())
        if path or state_was_lost:
            text = "no rank has the job's state any more; " if state_was_lost else ""
            text += f"resuming from {path}" if path else "starting again"
            self._report("resumed", step, self.group.size, [], text)

    def _form_team(self, team: list[int]) -> None:
        if self.group.rank not in team:
            self._plan_roll_call(2 * self.timeouts.for_step(load=self.group.size / len(team)))
            return
        if len(team) > 1:
            self.team = self.group.subgroup(team, timeout=self.timeouts.for_step())
        self._next = _Next.TRAIN

    def _copy(self, sources: dict[int, int]) -> None:
        rank, timeout = self.group.rank, self.timeouts.for_warm_up()
        if rank in sources:
            snapshot = transfer.receive_state(self.group, sources[rank], timeout)
            self._has_state = False  # In case loading raises.
            self._state.load(snapshot)
            self._has_state = self._is_current = True
        elif peers := [peer for peer, source in sources.items() if source == rank]:
            transfer.send_state(self.group, peers, self._state, timeout)
        self._plan_roll_call(timeout + transfer_time(self._state.size_estimate))

    def _report(self, kind: Kind, step: int, size: int, ranks: Sequence[int], text: str) -> None:
        self._changes.report(kind, step, size, ranks, text, self.group.rank == 0)
