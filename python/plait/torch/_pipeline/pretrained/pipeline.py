"""The Pipeline that from_pretrained returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait import _core
from plait._checks import positive
from plait._errors import ArgumentError, Error, MismatchError
from plait.pipeline import NodeError, Runner
from plait.torch._pipeline.joining import AnyGroup, join
from plait.torch._pipeline.outcome import agree_on_outcome
from plait.torch._pipeline.pipeline import Pipeline
from plait.torch._pipeline.pretrained import saving
from plait.torch._pipeline.pretrained.decoding import read_options
from plait.torch._pipeline.pretrained.generation import RESULT, Generation, join_rows
from plait.torch._pipeline.pretrained.loss import next_token_loss
from plait.torch._pipeline.pretrained.model_stage import prepare_batch
from plait.torch._pipeline.pretrained.opening import Opened, open_stages
from plait.torch._pipeline.pretrained.together import SharedError, together
from plait.torch._pipeline.schedules import find_schedule
from plait.torch._pipeline.settings import is_duration, ranks_per_replica
from plait.torch._pipeline.step import Step


class PretrainedPipeline(Pipeline):
    """A causal language model in stages. Pipeline.from_pretrained describes the arguments.

    Attributes:
        config: The model's configuration.
        cuts: The first layer of each stage but the first.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        microbatches: int = 1,
        *,
        schedule: Any = "1f1b",
        stages_per_rank: int | None = None,
        loss_fn: Callable[[Tensor, Any], Any] | None = None,
        parallelize: Callable[[nn.Module], object] | None = None,
        recompute: bool = False,
        replicas: int = 1,
        group: AnyGroup = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        def load() -> Any:
            own, count = _place(ranks, schedule, stages_per_rank, replicas)
            self._opened = opened = open_stages(name_or_folder, own, count, **options)
            config = opened.model.config
            adapter = "with" if opened.adapter else "without"
            tokens = config.get_text_config().vocab_size
            return (
                f"{config.model_type} of {tokens} tokens in {config.dtype} cut at {opened.cuts}, "
                f"{adapter} LoRA"
            )

        with ExitStack() as joined:
            ranks, release = join(group, "pipeline", timeout if is_duration(timeout) else None)
            joined.callback(release)
            try:
                _require_one_model(ranks, together([ranks], "from_pretrained()", load))
                if parallelize is not None:
                    together([ranks], "parallelize", partial(_apply, parallelize, self._opened))
            except SharedError as shared:
                raise shared.error from shared.error.__cause__
            model = self._opened.model
            super().__init__(
                self._opened.stages,
                microbatches,
                partial(_loss, loss_fn or partial(next_token_loss, model)),
                schedule,
                tied=self._opened.tied_parameters(),
                recompute=recompute,
                replicas=replicas,
                group=ranks,
                timeout=timeout,
            )
            self.config, self.cuts = model.config, self._opened.cuts
            layout = self._layout
            self._generation = Generation(model, self.stages, layout.stages)
            runner = Runner(
                self._generation.graph(layout.rank_of, layout.ranks), self._groups.stages
            )
            self._generator = self._resources.enter_context(runner)
            joined.enter_context(self._resources.pop_all())  # So that these close first.
            self._resources.enter_context(joined.pop_all())

    @property
    def generation_config(self) -> Any:
        """The defaults of generate(). save_pretrained() writes them too."""
        return self._opened.model.generation_config

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Each layer keeps only its inputs, and runs again in the backward pass.

        Args:
            gradient_checkpointing_kwargs: For torch's checkpoint(), which is not reentrant here.
        """
        # A reentrant one would give LoRA no gradients behind a frozen embedding.
        options = {**(gradient_checkpointing_kwargs or {}), "use_reentrant": False}
        self._opened.model._set_gradient_checkpointing(True, partial(checkpoint, **options))

    def gradient_checkpointing_disable(self) -> None:
        """Undoes gradient_checkpointing_enable()."""
        self._opened.model._set_gradient_checkpointing(False)

    def step(self, inputs: Any = None, targets: Any = None) -> Tensor:
        """Pipeline.step() for token ids or a tokenizer's result, and unshifted labels."""
        return super().step(prepare_batch(inputs), targets)

    def evaluate(self, inputs: Any = None, targets: Any = None) -> Tensor:
        """Returns the mean loss of the counted tokens, in evaluation mode and without gradients."""
        return super().evaluate(prepare_batch(inputs), targets)

    def predict(self, inputs: Any = None) -> list[Any] | None:
        """Returns each micro-batch's logits; None before the last stage."""
        outputs = super().predict(prepare_batch(inputs))
        return outputs and [logits for logits, _ in outputs]

    def generate(
        self, inputs: Any = None, generation_config: Any = None, **options: Any
    ) -> Tensor | list[Tensor]:
        """Continues the prompts, and returns them with the new tokens on every rank, on the CPU.

        Args:
            inputs: Read by the first stage: token ids, or a mapping with `input_ids` and
                `attention_mask`, which may also be given by name. A list holds micro-batches, and
                gives a list.
            options: Settings of Transformers' GenerationConfig, the same on all ranks.
        """
        named = {key: options.pop(key) for key in ("input_ids", "attention_mask") if key in options}
        if named and inputs is None:
            inputs = named
        elif named:
            inputs = {**(inputs if isinstance(inputs, Mapping) else {"input_ids": inputs}), **named}
        config = None

        def begin() -> Any:
            nonlocal config
            if self._fsdp is not None or self._lockstep is not None:
                raise ArgumentError(
                    "plait: sharded stages cannot generate; save the model, and open it again "
                    "without parallelize"
                )
            config = read_options(self._opened.model, generation_config, options)
            count = self._generation.begin(config, inputs, self.microbatches)
            settings = {k: repr(v) for k, v in vars(config).items() if not k.startswith("_")}
            return count, isinstance(inputs, list), settings

        try:
            with self._on_all_ranks(), self._evaluating():
                answers = self._together("generate()", begin)
                count, is_list, _ = next(each for each in answers if each[0] is not None)
                self._together("generate()", partial(_require_equal, [a[2] for a in answers]))
                parts = self._run_generation(count)
        finally:
            self._generation.end()
        return parts if is_list else join_rows(config, parts)

    def save_pretrained(self, folder: str | os.PathLike[str]) -> None:
        """Writes a checkpoint that Transformers opens, or with LoRA an adapter that PEFT opens.

        Every rank calls it with the same folder, on a file system that they share. An older
        checkpoint there stays whole until the new one is.
        """
        stages, *copies = self._groups.dimensions()
        position = None if any(group.rank for group in copies) else stages.rank
        with self._on_all_ranks(), self._groups.using_timeout(self._timeout):
            saving.save(
                self._opened, folder, position, partial(self._together, "save_pretrained()")
            )

    def _run_generation(self, count: int) -> list[Tensor]:
        results, failure = {}, None
        try:
            results = self._generator.step(count, timeout=self._timeout)
        except NodeError as error:
            failure = error
        if isinstance(outcome := agree_on_outcome(self._groups, Step(1), False, failure), Error):
            raise outcome
        return results[RESULT.format(self._groups.stages.rank)]

    def _together(self, subject: str, work: Callable[[], Any]) -> list[Any]:
        return together(self._groups.dimensions(), subject, work)

    @contextmanager
    def _on_all_ranks(self) -> Iterator[None]:
        """Like _aborting_on_errors(), but an error that all ranks share breaks nothing."""
        error = None
        try:
            with self._aborting_on_errors():
                try:
                    yield
                except SharedError as shared:
                    error = shared.error
        finally:
            if self._broken is not None:
                self._generator.close()
        if error is not None:
            raise error


def _place(
    ranks: _core.Group, schedule: Any, per_rank: Any, replicas: Any
) -> tuple[list[int], int]:
    """This rank's stages, and how many there are in all."""
    found = find_schedule(schedule)
    size = ranks_per_replica(ranks.size, replicas)
    if per_rank is None:
        per_rank = found.stages_per_rank or (2 if found.name == "interleaved" else 1)
    if found.stages_per_rank not in (None, positive("stages_per_rank", per_rank)):
        raise ArgumentError(
            f"plait: stages_per_rank is {per_rank}, but the schedule {found.name!r} needs "
            f"{found.stages_per_rank}"
        )
    return found.stages_of(ranks.rank % size, size, size * per_rank), size * per_rank


def _require_one_model(ranks: _core.Group, models: list[str]) -> None:
    for member, model in zip(ranks.members, models, strict=True):
        if model != models[0]:
            raise MismatchError(
                f"plait: the ranks of from_pretrained() disagree: rank {ranks.members[0]} has "
                f"{models[0]}, and rank {member} has {model}"
            )


def _require_equal(settings: list[dict[str, str]]) -> None:
    for other in settings:
        if differing := other.items() ^ settings[0].items():
            raise ArgumentError(f"plait: the ranks give different values for {min(differing)[0]}")


def _apply(parallelize: Callable[[nn.Module], object], opened: Opened) -> None:
    for stage in opened.stages:
        if parallelize(stage) not in (None, stage):
            raise ArgumentError("plait: parallelize must change the stage in place")


def _loss(loss_fn: Callable[[Tensor, Any], Any], output: Any, targets: Any) -> Any:
    logits, labels = output
    return loss_fn(logits, labels if targets is None else targets)
