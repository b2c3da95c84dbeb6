"""Records the last training step of this rank's stages, and gathers the ranks' records."""

from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from plait._errors import ArgumentError
from plait.pipeline import Firing
from plait.torch._pipeline.agreement import require_agreement
from plait.torch._pipeline.batches import tensors_in
from plait.torch._pipeline.graphs import Layout
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.stage import SAVED, Saved, Stage, unpack_first
from plait.torch._pipeline.timelines.activations import activation_bytes
from plait.torch._pipeline.timelines.measured import PassRecord, StageRecord, measure
from plait.torch._pipeline.timelines.timeline import Timeline
from plait.torch._pipeline.timelines.track import KEPT_MICROBATCHES

# Inputs whose numbers of elements agree in so many leading bits share one count of activations.
_SIZE_BITS = 5


class _Timer:
    """Times one kind of pass of one stage. `after` sees each firing, outside its time."""

    __slots__ = ("_after", "_function", "end", "seconds", "stream", "times")

    def __init__(
        self,
        function: Callable[..., Any],
        after: Callable[[Firing, tuple[Any, ...], Any], None] | None = None,
    ) -> None:
        self._function = function
        self._after = after
        self.stream: torch.cuda.Stream | None = None  # A pass ends when this has run its kernels.
        self.times: list[float] = []
        self.seconds = self.end = 0.0

    def run(self, firing: Firing, *values: Any) -> Any:
        start = perf_counter()
        result = self._function(firing, *values)
        if self.stream is not None:
            self.stream.synchronize()
        self.end = end = perf_counter()
        self.seconds += end - start
        if firing.microbatch < KEPT_MICROBATCHES:
            self.times += start, end
        if self._after is not None:
            self._after(firing, values, result)
        return result


class RecordedStage:
    """Stands for a Stage in the training graph."""

    def __init__(self, stage: Stage, layout: Layout) -> None:
        self._stage = stage
        self._timers = {
            "forward": _Timer(stage.forward, self._after_forward),
            "backward": _Timer(stage.backward),
        }
        if layout.schedule.splits_backward:
            self._timers["weights"] = _Timer(stage.weights, self._after_weights)
        for kind, timer in self._timers.items():
            setattr(self, kind, timer.run)
        self._senders = [
            self._timers[kind]
            for kind, to in (("forward", stage.index + 1), ("backward", stage.index - 1))
            if 0 <= to < layout.stages and layout.rank_of(to) != layout.rank_of(stage.index)
        ]
        self._counted: dict[int, tuple[int, int]] = {}  # Elements of an input, and bytes.
        self._on_gpu = False
        self.clear()

    def clear(self) -> None:
        for timer in self._timers.values():
            timer.times.clear()
            timer.seconds = 0.0
        self._microbatches = self._bytes = 0
        self._largest_input = -1
        self._splits = False

    def record(self) -> StageRecord:
        passes = {
            kind: PassRecord(times=timer.times, seconds=timer.seconds, end=timer.end)
            for kind, timer in self._timers.items()
        }
        return StageRecord(
            stage=self._stage.index,
            microbatches=self._microbatches,
            passes=passes,
            splits=self._splits,
            bytes=self._bytes,
            on_gpu=self._on_gpu,
        )

    def _after_forward(self, firing: Firing, values: tuple[Any, ...], result: Any) -> None:
        """Keeps the bytes of the step's largest micro-batch, and counts them if its size is new."""
        if type(result) is not tuple:  # A tensor-parallel stage skips its passes after a failure.
            return
        if not values:
            value = self._stage._step.inputs[firing.microbatch]
        else:
            value = values[0] if firing.microbatch else unpack_first(values[0], 1)[0]
        size = value.numel() if type(value) is Tensor else _elements(value)
        if size > self._largest_input:
            self._largest_input = size
            self._microbatches = firing.microbatches
            self._follow_device()
            dropped = max(size.bit_length() - _SIZE_BITS, 0)
            if (key := size >> dropped << dropped) not in self._counted:
                inputs = tensors_in([value, *values[1:]])
                self._counted[key] = size, self._count(firing.microbatch, inputs, result[SAVED])
            elements, found = self._counted[key]
            self._bytes = found if size == elements else found * size // elements

    def _after_weights(self, _: Firing, values: tuple[Any, ...], _result: None) -> None:
        if values[0] is not None:
            self._splits = True

    def _follow_device(self) -> None:
        """A pass whose result leaves the rank may wait for the GPU, as the copy that follows would.

        Waiting in other passes would slow the step.
        """
        device = self._stage._device
        self._on_gpu = device is not None and device.type == "cuda"
        for timer in self._senders:
            timer.stream = torch.cuda.current_stream(device) if self._on_gpu else None

    def _count(self, microbatch: int, inputs: list[Tensor], saved: Saved) -> int:
        step, module = self._stage._step, self._stage.module
        # A micro-batch is a view of the caller's whole batch, which the pipeline does not keep.
        cut = [each for each in (step.inputs, step.targets) if isinstance(each, list)]
        batch = tensors_in([each[microbatch : microbatch + 1] for each in cut])
        if not self._stage.recompute:
            inputs = tensors_in(saved.inputs)
        others = [*module.parameters(), *module.buffers(), *batch]
        return activation_bytes(inputs, tensors_in(saved.outputs), others)


def _elements(value: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(value))


class Recorder:
    """Keeps the record of a Pipeline's last training step."""

    def __init__(self, layout: Layout, stages: Mapping[int, Stage]) -> None:
        self.stages = {index: RecordedStage(stage, layout) for index, stage in stages.items()}
        self._layout = layout
        self._problem = "none has run yet"

    def begin_step(self) -> None:
        self._problem = "the last one failed"
        for stage in self.stages.values():
            stage.clear()

    def end_step(self) -> None:
        self._problem = ""

    def require_step(self) -> None:
        if self._problem:
            raise ArgumentError(
                f"plait: timeline() shows the last step(), but {self._problem}; "
                "Timeline.plan() shows a schedule without one"
            )

    def gather(self, groups: PipelineGroups) -> Timeline:
        own = [stage.record() for stage in self.stages.values()]
        answers = require_agreement(groups.stages, "a Pipeline", "calls timeline()", own)
        records = sorted((each for answer in answers for each in answer), key=lambda r: r["stage"])
        replica = None if groups.replicas is None else groups.replicas.rank
        return measure(self._layout, records, list(groups.stages.members), replica)
