"""plait.torch.Pipeline: runs a step through the stages, and agrees on its loss or its error."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Self

from plait._checks import positive
from plait._errors import ArgumentError, CancelledError, Error, MismatchError
from plait.pipeline import NodeError, Runner
from plait.torch._pipeline import autocast, tables
from plait.torch._pipeline.batches import map_tensors, split_inputs
from plait.torch._pipeline.clipping import clip
from plait.torch._pipeline.copies import share_buffers
from plait.torch._pipeline.gradients import Gradients
from plait.torch._pipeline.graphs import streaming_graph, training_graph
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.joining import AnyGroup, join
from plait.torch._pipeline.outcome import (
    agree_on_outcome,
    require_none_training,
    stages_disagree,
    with_global_rank,
)
from plait.torch._pipeline.schedules import Schedule
from plait.torch._pipeline.settings import Settings, agree, is_duration, read_settings
from plait.torch._pipeline.sharding.peers import join_peers
from plait.torch._pipeline.stage import Stage
from plait.torch._pipeline.state import State
from plait.torch._pipeline.step import Step
from plait.torch._pipeline.timelines import Recorder, Timeline
from plait.torch._pipeline.walks import modules_in


class Pipeline:
    """Trains a model that is split into stages, with the gradients of the unsplit model.

    Every rank constructs it with its own stage, and makes the same calls. A stage that returns a
    tuple feeds the next stage's arguments; anything else is its one argument. Stages may be under
    FSDP2 or tensor parallelism; `group` then has one rank for each stage.

    Args:
        stage: This rank's module. With a list, rank `r` of `n` holds stages `r`, `r + n`, ...;
            under "zero-bubble-v", stages `r` and `2 * n - 1 - r`.
        microbatches: Into how many parts a batch is cut.
        loss_fn: `loss_fn(output, targets)` returns a mean over rows, or `(sum, count)`. Only the
            last stage needs it.
        schedule: "1f1b", "gpipe", "interleaved" (1F1B for several stages a rank), "zero-bubble",
            "zero-bubble-v", or a Schedule.
        tied: Parameters that other stages hold too, each under a name that those also give. A
            list stands for several copies on this rank.
        skips: Pairs `(a, b)`: the last value that stage `a` returns goes straight to stage `b`, as
            its last argument. Several keep their order.
        recompute: Keep only a stage's inputs, and run its forward pass again for the backward one.
        replicas: Copies of the pipeline for data parallelism, each on consecutive ranks and with
            its own batch. All start from the first one's weights.
        group: A plait.Group or a ProcessGroup. By default torch's default group if there is one,
            and else the world of plait.init().
        timeout: Seconds for a step's micro-batches, and for each exchange after them. By default a
            plait.Group's, or PLAIT_TIMEOUT. With a ProcessGroup it also bounds this constructor's
            wait for the other ranks.

    Example:
        >>> pipe = plait.torch.Pipeline(stages[rank], microbatches=8, loss_fn=mse_loss)
        >>> loss = pipe.step(inputs, targets)
        >>> optimizer.step()
    """

    __module__ = "plait.torch"

    def __init__(
        self,
        stage: nn.Module | Sequence[nn.Module],
        microbatches: int = 1,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        schedule: str | Schedule = "1f1b",
        *,
        tied: Mapping[str, nn.Parameter | Sequence[nn.Parameter]] | None = None,
        skips: Sequence[tuple[int, int]] = (),
        recompute: bool = False,
        replicas: int = 1,
        group: AnyGroup = None,
        timeout: float | None = None,
    ) -> None:
        self._resources = ExitStack()
        self._close = weakref.finalize(self, self._resources.close)
        ranks, release = join(group, "pipeline", timeout if is_duration(timeout) else None)
        self._resources.callback(release)
        settings: Settings | ArgumentError
        try:
            self.microbatches = microbatches
            if loss_fn is not None and not callable(loss_fn):
                raise ArgumentError(f"plait: loss_fn must be callable, not {loss_fn!r}")
            if timeout is not None and not is_duration(timeout):
                raise ArgumentError(f"plait: timeout must be 0 or more seconds, not {timeout!r}")
            settings = read_settings(ranks.size, stage, loss_fn, schedule, replicas, tied, skips)
        except ArgumentError as refusal:
            settings = refusal
        holders, peers = agree(ranks, settings)
        assert isinstance(settings, Settings)

        self._layout = layout = settings.layout
        self._loss_fn = loss_fn
        self._timeout = timeout
        self._groups = PipelineGroups(ranks, settings.replicas)
        self._resources.callback(self._groups.close)
        if any(peers):
            summary = f"{settings.summary()}, parameter shapes with checksum {settings.checksum()}"
            join_peers(ranks, self._groups, peers, summary, timeout)
        self._replicas = 1 if self._groups.replicas is None else self._groups.replicas.size
        self._stages: dict[int, Stage] = {}
        own = layout.stages_of(self._groups.stages.rank)
        for index, module in zip(own, settings.modules, strict=True):
            skips_out = sum(start == index for start, _ in layout.skips)
            self._stages[index] = made = Stage(module, index, layout.stages, skips_out)
            made.inputs_are_copies = index - 1 not in own and not layout.skips
            made.recompute = recompute and layout.max_in_flight(index) != 1
            # A weights pass would need the activations that `recompute` is there to free.
            made.splits_backward = layout.schedule.splits_backward and not recompute
        self._is_last = layout.stages - 1 in self._stages
        self._modules = nn.ModuleList(settings.modules)
        loss_module = loss_fn if self._is_last and isinstance(loss_fn, nn.Module) else None
        if loss_module is not None:
            self._modules.append(loss_module)
        self._fsdp = self._lockstep = None
        if any(peers):
            from plait.torch._pipeline.sharding.stages import prepare

            self._fsdp, self._lockstep = prepare(self._stages, self._modules, layout, self._groups)
        self._gradients = Gradients(self._modules, self._groups, settings.tied, holders, self._fsdp)
        self._state = State(self.stages, loss_module, settings.tied, self._groups.stages)
        has_buffers = any(part._buffers for part in self._modules.modules())
        self._buffers_group = self._groups.replicas if has_buffers else None
        self._recorder = Recorder(layout, self._stages)
        # Both are made now, so that a first step has no wait that its timeout does not bound.
        self._runners = {training: self._make_runner(training) for training in (True, False)}
        self._broken: Error | None = None

    @staticmethod
    def from_pretrained(name_or_folder: Any, microbatches: int = 1, **options: Any) -> Any:
        """Opens a causal language model of Transformers in stages. Each rank reads only its own.

        Every rank calls it. The result is a Pipeline whose step() takes a batch of `input_ids` and
        unshifted labels, and that also has generate() and save_pretrained().

        Args:
            name_or_folder: A model, or a LoRA adapter, on the hub or on disk.
            options: `schedule`, `recompute`, `replicas`, `group` and `timeout` as for Pipeline;
                `dtype`, `revision`, `attn_implementation` and the like as for Transformers; and
                `device`, `peft_config`, `stages_per_rank`, `cuts`, `loss_fn` and `parallelize`.

        Example:
            >>> pipe = plait.torch.Pipeline.from_pretrained(name, microbatches=8)
            >>> loss = pipe.step(dict(input_ids=ids, attention_mask=mask), labels)
        """
        module = import_module("plait.torch._pipeline.pretrained.pipeline")  # Imports Transformers.
        return module.PretrainedPipeline(name_or_folder, microbatches, **options)

    @property
    def microbatches(self) -> int:
        """Into how many parts a batch is cut. It may be changed between steps."""
        return self._microbatches

    @microbatches.setter
    def microbatches(self, count: int) -> None:
        self._microbatches = positive("microbatches", count)

    @property
    def stages(self) -> dict[int, nn.Module]:
        """This rank's modules, by the number of their stage."""
        return {index: stage.module for index, stage in self._stages.items()}

    def parameters(self) -> Iterator[nn.Parameter]:
        """Those of this rank's stages, and of `loss_fn` if it is a module, each once."""
        return self._modules.parameters()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """parameters(), under the names of state_dict().

        All copies of a tied weight have the name of the earliest one. A rule that goes by names
        thus treats them alike, and they stay equal.
        """
        return self._state.named_parameters()

    def train(self, mode: bool = True) -> Self:
        """Sets the mode in which step() runs this rank's stages."""
        self._modules.train(mode)
        return self

    def eval(self) -> Self:
        """The same as train(False). evaluate() and predict() do not need it."""
        return self.train(False)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Resets the gradients of this rank's parameters."""
        self._modules.zero_grad(set_to_none)

    def step(self, inputs: Any = None, targets: Any = None) -> Tensor:
        """Adds the batch's gradients to `.grad`, as backward() does, and returns its mean loss.

        Args:
            inputs: Read by the first stage: a batch to cut by rows, or a list of micro-batches.
            targets: Read by the last stage, in either form.

        Raises:
            plait.pipeline.NodeError: A stage or `loss_fn` raised, or the batch was refused. Every
                rank raises it, the gradients are as before, and the next step can run.
        """
        step = Step(self._replicas, targets=targets, loss_fn=self._loss_fn or _no_loss_fn)
        step.accumulators = self._gradients.accumulators
        with (
            self._aborting_on_errors(),
            self._groups.using_timeout(self._timeout),
            torch.enable_grad(),
        ):
            self._recorder.begin_step()
            modules = modules_in(self._modules)
            self._gradients.begin_step(modules)
            try:
                with tables.deferring_pushes(modules, step.table_gradients):
                    loss, factor = self._run(step, inputs, training=True)
                self._gradients.commit(factor)
            finally:
                self._gradients.discard()
                if self._fsdp is not None:
                    self._fsdp.release()
            self._recorder.end_step()
        step.finish_deferred(factor)
        if step.table_gradients:  # Tensor peers push the same gradients.
            pushers = self._groups.copies // self._replicas
            tables.push(step.table_gradients, step.table_factors(factor / pushers))
        return loss

    def evaluate(self, inputs: Any = None, targets: Any = None) -> Tensor:
        """Returns the batch's mean loss, in evaluation mode and without gradients."""
        step = Step(self._replicas, targets=targets, loss_fn=self._loss_fn or _no_loss_fn)
        with self._aborting_on_errors(), self._evaluating():
            return self._run(step, inputs, training=False)[0]

    def predict(self, inputs: Any = None) -> list[Any] | None:
        """Like evaluate(), but returns each micro-batch's output; None before the last stage."""
        step = Step(self._replicas)
        with self._aborting_on_errors(), self._evaluating():
            self._run(step, inputs, training=False)
        return step.outputs if self._is_last else None

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the norm over all stages, and returns it.

        Each element counts once, however it is tied, sharded or replicated. Tables count if a
        TableOptimizer trains them.
        """
        with self._aborting_on_errors(), self._groups.using_timeout(self._timeout):
            norm = clip(self._modules, self._groups, self._gradients.ties, max_norm, norm_type)
        if isinstance(norm, Exception):
            raise norm
        return norm

    def state_dict(self) -> dict[str, Any]:
        """This rank's parameters and buffers, under names that no other stage's tensors have."""
        return self._state.of_modules()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes this rank's entries from `state`, which may hold those of other stages too."""
        self._state.load_modules(state)

    def optimizer_state_dict(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Each parameter's state and its group's options, under the names of state_dict()."""
        return self._state.of_optimizer(optimizer)

    def load_optimizer_state_dict(
        self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]
    ) -> None:
        """The inverse of optimizer_state_dict(). Entries of other stages are left alone."""
        self._state.load_optimizer(optimizer, state)

    def timeline(self) -> Timeline:
        """The last step() of this rank's replica, as planned and as measured. All ranks call it."""
        if self._broken is None:
            self._recorder.require_step()
        with self._aborting_on_errors(), self._groups.using_timeout(self._timeout):
            return self._recorder.gather(self._groups)

    def to_graphviz(self) -> str:
        """The training graph of one replica, in the DOT language."""
        return training_graph(self._layout, {}).to_graphviz()

    def close(self) -> None:
        """Leaves the other ranks. Dropping the pipeline does too."""
        self._broken = self._broken or CancelledError("plait: the pipeline is closed")
        self._close()

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _aborting_on_errors(self) -> Iterator[None]:
        """Aborts the groups after any error but NodeError: other ranks may not have seen it."""
        if self._broken is not None:
            raise type(self._broken)(str(self._broken), self._broken.ranks)
        try:
            yield
        except NodeError:
            raise
        except BaseException as error:
            if self._broken is not None:  # All ranks know of it.
                raise
            self._broken = CancelledError(f"plait: {type(error).__name__} broke the pipeline")
            if isinstance(error, Error):
                self._broken = type(error)(str(error), error.ranks)
            self._groups.abort()
            if self._lockstep is not None:
                self._lockstep.abort()
            for runner in self._runners.values():
                runner.close()
            raise

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._modules.modules()]
        self._modules.eval()
        try:
            with self._groups.using_timeout(self._timeout), torch.no_grad():
                yield
        finally:
            for module, mode in modes:
                module.training = mode
            if self._fsdp is not None:
                self._fsdp.release()

    def _make_runner(self, training: bool) -> Runner:
        stages = self._recorder.stages if training else self._stages
        graph = (training_graph if training else streaming_graph)(self._layout, stages)
        return self._resources.enter_context(Runner(graph, self._groups.stages, fixed_order=True))

    def _run(self, step: Step, inputs: Any, training: bool) -> tuple[Tensor, float]:
        """Returns the mean loss, and the factor that corrects the gradients."""
        count = None
        if 0 in self._stages:
            try:
                inputs = map_tensors(step.defer, inputs)
                step.inputs, step.rows = split_inputs(inputs, self.microbatches)
                count = len(step.rows)
            except Exception as refusal:
                step.input_error, count = refusal, 1  # The first firing tells all ranks.
        if self._lockstep is not None:
            self._lockstep.begin(step, training)
            count = 1 if step.input_error else count
        if self._fsdp is not None:
            self._fsdp.gather()
        step.under_autocast = autocast.is_on()
        if step.under_autocast:
            with autocast.own_cache():
                error = self._run_passes(step, count, training)
        else:
            error = self._run_passes(step, count, training)
        outcome = agree_on_outcome(self._groups, step, training, error)
        if training and self._buffers_group is not None:
            share_buffers(self._buffers_group, self._modules)
        if isinstance(outcome, Error):
            if not isinstance(outcome, NodeError):
                self._broken = Error(str(outcome), outcome.ranks)
            try:
                raise outcome
            finally:
                del outcome, error  # Or a cycle would keep the failed pass's activations alive.
        return outcome

    def _run_passes(self, step: Step, count: int | None, training: bool) -> Error | None:
        """Returns an error that all ranks of this replica have."""
        for stage in self._stages.values():
            stage.enter(step)
        try:
            if not training:
                require_none_training(self._runners[True], self._groups.stages, self._timeout)
            self._runners[training].step(count, timeout=self._timeout)
        except NodeError as error:
            if self._lockstep is not None:
                raise self._lockstep.as_fatal(error) from error
            return with_global_rank(error, self._groups)
        except MismatchError as error:
            raise stages_disagree() from error
        finally:
            for stage in self._stages.values():
                stage.leave()
        return None if self._lockstep is None else self._lockstep.finish(step)


def _no_loss_fn(*_: Any) -> None:
    raise ArgumentError("plait: the last stage's Pipeline needs a loss_fn")
