"""plait.torch.Elastic: its arguments, and the order of things around a step."""

import math
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from plait import _context, _core
from plait._checks import at_least, integer
from plait._errors import ArgumentError
from plait.torch._elastic.changes import ChangeReporter
from plait.torch._elastic.checkpoints import Checkpoints
from plait.torch._elastic.events import ElasticEvent
from plait.torch._elastic.membership import Membership
from plait.torch._elastic.seeds import AFTER_BACKWARD, BEFORE_BACKWARD, seed_generators
from plait.torch._elastic.shards import Loss
from plait.torch._elastic.state import Stateful, TrainingState
from plait.torch._elastic.step import StepProtocol
from plait.torch._elastic.termination import Termination
from plait.torch._elastic.usage_warnings import UsageWarnings


class _Phase(Enum):
    OUTSIDE = auto()
    BEFORE_BACKWARD = auto()
    IN_BACKWARD = auto()
    AFTER_BACKWARD = auto()


class _Steps(Iterator[int]):
    """The loop, with its length for progress bars."""

    def __init__(self, loop: Iterator[int], length: int) -> None:
        self._loop, self._length = loop, length

    def __next__(self) -> int:
        return next(self._loop)

    def __len__(self) -> int:
        return self._length


class Elastic:
    """Data-parallel training whose result does not depend on which ranks take part, or when.

    Making one joins the job. It returns once the model, the optimiser and `state` are the job's:
    those of a running rank, of the newest checkpoint, or else of rank 0.

    Args:
        model: Not wrapped in DistributedDataParallel.
        optimizer: One, or a list.
        shards: How many parts each step's batch has. More ranks than that are spares.
        state: Whatever else changes from step to step, such as a schedule, by name. Each value has
            state_dict() and load_state_dict().
        checkpoint: A folder to save to, and to resume from.
        checkpoint_every: Steps between checkpoints. By default one is saved every five minutes.
        seed: Of the random numbers in steps(). By default `torch.initial_seed()`. Newcomers and
            resumed jobs take the job's.
        group: By default the world of plait.init(). The first change of ranks closes it.
        on_change: Called on every rank with an ElasticEvent. By default one rank prints it.

    Raises:
        ArgumentError: An argument is wrong, or a state_dict() holds what cannot be copied.
        MismatchError: The other ranks or the checkpoint have another model or other `shards`.

    Example:
        >>> trainer = plait.torch.Elastic(model, optimizer, shards=8)
        >>> for step in trainer.steps(1000):
        ...     trainer.backward(lambda step, shard: model(batch(step, shard)).square().mean())
        ...     optimizer.step()
    """

    __module__ = "plait.torch"

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        shards: int = 8,
        *,
        state: Mapping[str, Stateful] | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        seed: int | None = None,
        group: _core.Group | None = None,
        on_change: Callable[[ElasticEvent], object] | None = None,
    ) -> None:
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        others = {} if state is None else state
        _check_objects(model, optimizers, others, group, on_change)
        model = getattr(model, "_orig_mod", model)  # Names must not depend on torch.compile.
        shards = _integer("shards", shards, 1)
        seed = torch.initial_seed() if seed is None else _integer("seed", seed, 0)
        self._state = TrainingState(model, optimizers, others, shards, seed % 2**64)
        self._checkpoints = _open_checkpoints(checkpoint, checkpoint_every, self._state)
        self._phase = _Phase.OUTSIDE
        self._loop: Callable[[], Generator[int, None, None] | None] = lambda: None
        is_double = any(parameter.dtype is torch.float64 for parameter in self._state.parameters)
        self._loss_type = torch.float64 if is_double else torch.float32
        self._termination = Termination()
        with self._termination:
            with self._termination.immediate():
                group = _context.init().world if group is None else group
            self._membership = Membership(
                group, self._state, self._checkpoints, ChangeReporter(on_change), self._termination
            )
            del group  # An old group keeps its connections open.
            self._membership.begin_step()
            if self._termination.requested:
                self._termination.exit()
        self._warnings = UsageWarnings(self._state)
        self._protocol = StepProtocol(
            self._state, self._membership, self._checkpoints, self._termination, self._warnings
        )

    @property
    def step(self) -> int:
        """The step that runs. Outside steps(), the next one."""
        return self._state.step

    @property
    def rank(self) -> int:
        """This process's place among the ranks. It changes when others leave."""
        return self._membership.group.rank

    @property
    def size(self) -> int:
        """How many ranks the job has now."""
        return self._membership.group.size

    @property
    def group(self) -> _core.Group:
        """The group of the current ranks, for collectives once training is over."""
        return self._membership.group

    def steps(self, count: int) -> Iterator[int]:
        """Yields each step from the job's current one up to `count` - 1.

        Between two steps ranks leave and join, and checkpoints are taken. A rank that was dropped
        and has returned skips the steps that it missed.

        Raises:
            SystemExit: With 143, at the end of a step, after SIGTERM.
            PeerError: The job has gone on without this rank, which cannot return.
            TimeoutError: Too few ranks were reachable for as long as the group's timeout.
            MismatchError: The ranks' weights differ.
        """
        count = _integer("the number of steps", count, 0)
        if self._phase is _Phase.IN_BACKWARD:
            raise ArgumentError("plait: steps() cannot be called from the loss")
        if (earlier := self._loop()) is not None:
            earlier.close()  # After a `break`, a progress bar may still hold it.
        if self.rank == 0:
            self._warnings.check_start(count)
        loop = self._run(count)
        self._loop = weakref.ref(loop)
        return _Steps(loop, max(0, count - self.step))

    def backward(self, loss: Loss) -> torch.Tensor:
        """Sets each `.grad` to the mean over all shards, and returns the mean loss.

        Args:
            loss: `loss(step, shard)` returns that shard's mean loss, or a pair of its sum and
                count. Any rank may be asked for any shard, also more than once.

        Raises:
            Exception: Whatever `loss` raised on this rank.
            Error: It raised on another rank. The message has the traceback.
            MismatchError: The ranks' weights differ.
        """
        if self._phase is _Phase.OUTSIDE:
            raise ArgumentError("plait: call backward() within `for step in trainer.steps(n)`")
        if self._phase is not _Phase.BEFORE_BACKWARD:
            raise ArgumentError(
                f"plait: backward() was called twice in step {self.step}; to accumulate gradients, "
                "use more shards"
            )
        if not callable(loss):
            raise ArgumentError(
                f"plait: backward() takes a function loss(step, shard), not a {type(loss).__name__}"
            )
        if not torch.is_grad_enabled():
            raise ArgumentError("plait: backward() was called while gradients are disabled")
        self._phase, outcome = _Phase.IN_BACKWARD, _Phase.BEFORE_BACKWARD
        try:
            mean = self._protocol.backward(loss)
            outcome = _Phase.AFTER_BACKWARD
        finally:
            self._phase = outcome
            self._seed(AFTER_BACKWARD)
        return torch.tensor(mean, dtype=self._loss_type, device="cpu")

    def _run(self, count: int) -> Generator[int, None, None]:
        if self.step >= count:
            return
        self._membership.timeouts.expect_warm_up(1)  # The ranks may have done anything meanwhile.
        with self._termination:
            try:
                while self.step < count:
                    self._leave_if_announced()
                    self._membership.begin_step()
                    if self.step < count:
                        yield from self._run_step()
                        if self.step < count:
                            self._save_if_due()
                if self.step == count:
                    self._protocol.end()
                self._seed(BEFORE_BACKWARD)
                if self.rank == 0:
                    self._warnings.note_end(count)
            finally:
                if self._checkpoints is not None:
                    self._checkpoints.wait()
            if self._termination.requested:
                self._membership.group.close()
                self._termination.exit()

    def _run_step(self) -> Iterator[int]:
        self._seed(BEFORE_BACKWARD)
        self._phase = _Phase.BEFORE_BACKWARD
        try:
            yield self.step
            if self._phase is _Phase.BEFORE_BACKWARD:
                self._protocol.skip()
                self._phase = _Phase.AFTER_BACKWARD
        finally:
            if self._phase is _Phase.AFTER_BACKWARD:
                self._state.step += 1
            self._phase = _Phase.OUTSIDE

    def _save_if_due(self) -> None:
        if self._checkpoints is not None and self.rank == 0 and not self._membership.is_left_out:
            self._checkpoints.save_if_due()

    def _leave_if_announced(self) -> None:
        leavers, self._protocol.leavers = self._protocol.leavers, []
        if self._termination.requested and self.rank in leavers:
            if len(leavers) == self.size:
                self._protocol.end()
            self._membership.group.close()
            self._termination.exit()

    def _seed(self, place: int) -> None:
        seed_generators(self._state.seed, self.step, place)

    def __repr__(self) -> str:
        return f"<plait.torch.Elastic: rank {self.rank} of {self.size}, step {self.step}>"


def _integer(name: str, value: Any, least: int) -> int:
    return at_least(name, integer(name, value, bits=math.inf), least)


def _check_objects(
    model: object, optimizers: Sequence[object], state: object, group: object, on_change: object
) -> None:
    def refuse(requirement: str, value: object) -> ArgumentError:
        return ArgumentError(f"plait: {requirement}, not a {type(value).__name__}")

    if not isinstance(model, nn.Module):
        raise refuse("model must be a torch.nn.Module", model)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise refuse("Elastic sums the gradients itself, so model must be the plain module", model)
    for optimizer in optimizers:
        if not (_is_stateful(optimizer) and hasattr(optimizer, "param_groups")):
            raise refuse("optimizer must be a torch optimiser or a list of them", optimizer)
    if not isinstance(state, Mapping):
        raise refuse('state must be a dict such as {"schedule": schedule}', state)
    for name, value in state.items():
        if not isinstance(name, str):
            raise refuse("each key of state must be a string", name)
        if not _is_stateful(value):
            raise refuse(f"state[{name!r}] must have state_dict() and load_state_dict()", value)
    if group is not None and not isinstance(group, _core.Group):
        raise refuse("group must be a plait.Group", group)
    if on_change is not None and not callable(on_change):
        raise refuse("on_change must be a function", on_change)


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _open_checkpoints(folder: Any, every: Any, state: TrainingState) -> Checkpoints | None:
    if folder is None:
        return None
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise ArgumentError(f"plait: checkpoint must be the path of a folder, not {folder!r}")
    every = None if every is None else _integer("checkpoint_every", every, 1)
    return Checkpoints(Path(folder).expanduser(), every, state)
