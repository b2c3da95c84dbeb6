"""The passes of one stage, each as the firing of a node."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait._errors import ArgumentError
from plait.pipeline import Firing
from plait.torch._pipeline.backward import WeightGradients, backward, backward_to_inputs
from plait.torch._pipeline.batches import map_tensors, tensors_in
from plait.torch._pipeline.step import Step
from plait.torch._pipeline.walks import modules_in, parameters_in

# The indices in a forward firing's result. The values that skip stages come last.
SAVED, NOTHING, OUTPUT, FIRST_SKIP = range(4)
# The index of the weights pass's work in a backward firing's result, after the edges' gradients.
WEIGHT_GRADIENTS = -1

_NEVER_MODIFY_INPUT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.Embedding)
_NO_STEP = Step(1)


class Saved(NamedTuple):
    """What a forward firing leaves for the backward one. Tensors are listed by edge."""

    inputs: list[list[Tensor]]
    outputs: list[list[Tensor]]
    seed: Tensor | None = None  # The gradient of the last stage's loss.


class Stage:
    """One module of the pipeline. Its firings all run on the thread that calls step()."""

    def __init__(self, module: nn.Module, index: int, stages: int, skips_out: int) -> None:
        self.module = module
        self.call: Callable[..., Any] = module
        self.index = index
        self.recompute = False
        self.splits_backward = False
        self.inputs_are_copies = False  # All come from other ranks, and so have no history.
        self._is_last = index == stages - 1
        self._skips_out = skips_out
        self._takes_one_argument = type(module).forward is nn.Sequential.forward
        self._step = _NO_STEP
        self._device: torch.device | None = None
        self._may_change_input = True

    def enter(self, step: Step) -> None:
        self._step = step
        first = next(iter(parameters_in(modules_in(self.module)) or self.module.buffers()), None)
        self._device = None if first is None else first.device
        layer: Any = self.module
        while type(layer) is nn.Sequential and layer._modules:
            layer = next(iter(layer._modules.values()))
        # Autocast would cache the casts of inputs that are leaves until the step's end.
        self._may_change_input = type(layer) not in _NEVER_MODIFY_INPUT or step.under_autocast

    def leave(self) -> None:
        self._step = _NO_STEP

    def forward(self, firing: Firing, *values: Any) -> tuple[Any, ...]:
        """Takes the previous stage's output, then the values that skipped to here.

        For a step's first micro-batch, that output comes as _pack_first() has packed it.
        """
        step, is_first = self._step, firing.microbatch == 0
        leaves: list[list[Tensor]] = []
        if self.index == 0:
            if step.input_error is not None:
                raise step.input_error
            inputs = [step.inputs[firing.microbatch]]
        else:
            inputs = list(values)
            if is_first:
                inputs[0], step.rows = unpack_first(values[0], firing.microbatches)
            inputs = [self._detach(each, leaves) for each in inputs]

        if self.recompute and torch.is_grad_enabled():
            output = self._run_checkpointed(inputs)
        else:
            output = self._run(inputs)
        if self._is_last:
            return self._finish_last_stage(firing, output, leaves), None
        results = self._split_off_skips(output) if self._skips_out else [output]
        saved = Saved(leaves, [*map(_needing_gradients, results)])
        if is_first:
            results[0] = _pack_first(results[0], step.rows)
        return saved, None, *results

    def backward(self, firing: Firing, saved: Saved, *gradients: Any) -> list[Any]:
        """Takes and returns each edge's gradients: a list, or the only one by itself.

        Those from the next stage come paired with the micro-batch's shift, unless that is 0.
        """
        step = self._step
        if gradients and type(gradients[0]) is tuple:
            first, step.shifts[firing.microbatch] = gradients[0]
            gradients = (first, *gradients[1:])
        if not (step.shifts or step.under_autocast):
            return self._backward(saved, gradients)
        if step.prepare_backward(firing.microbatch):
            result = self._backward(saved, gradients)
        else:
            with step.adjusted_backward(firing.microbatch):
                result = self._backward(saved, gradients)
        if self.index > 0 and firing.microbatch in step.shifts:
            result[0] = result[0], step.shifts[firing.microbatch]
        return result

    def _backward(self, saved: Saved, gradients: tuple[Any, ...]) -> list[Any]:
        tensors, seeds = [], []
        for outputs, arrived in zip(saved.outputs, gradients or [saved.seed], strict=True):
            listed: Any = [arrived] if len(outputs) == 1 else arrived
            for output, gradient in zip(outputs, listed, strict=True):
                if gradient is not None:
                    tensors.append(output)
                    seeds.append(gradient if output.is_cpu else gradient.to(output.device))
        remaining = None
        if tensors and self.splits_backward:
            inputs = [leaf for leaves in saved.inputs for leaf in leaves]
            remaining = backward_to_inputs(tuple(tensors), tuple(seeds), inputs)
        elif tensors:
            backward(tuple(tensors), tuple(seeds))
        if self._step.without_gradient != []:
            self._step.separate_new_gradients()
        return [*map(_gradients_of, saved.inputs), remaining]

    def weights(self, firing: Firing, remaining: WeightGradients | None, _nothing: None) -> None:
        if remaining is None:
            return
        step = self._step
        if step.prepare_backward(firing.microbatch):
            return remaining.accumulate(step.separate_new_gradients)
        with step.adjusted_backward(firing.microbatch):
            remaining.accumulate(step.separate_new_gradients)

    def _detach(self, value: Any, leaves: list[list[Tensor]]) -> Any:
        """Starts a new autograd graph at the value's tensors, and appends their list."""
        if self.inputs_are_copies:
            leaves.append(_needing_gradients(value))
            return value
        found: list[Tensor] = []
        leaves.append(found)

        def cut(tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            found.append(tensor.detach().requires_grad_())
            return found[-1]

        return map_tensors(cut, value)

    def _to_device(self, tensor: Tensor) -> Tensor:
        stays = self._device is None or tensor.device == self._device
        return tensor if stays else tensor.to(self._device)

    def _private_copy(self, tensor: Tensor) -> Tensor:
        """A module may change its input in place, which autograd forbids on a leaf.

        The first stage's micro-batches also share one version counter, and a stage that is
        recomputed needs its input again.
        """
        moved = self._to_device(tensor)
        if moved is not tensor or not self._may_change_input or not torch.is_grad_enabled():
            return moved
        must_copy = tensor.requires_grad or self.index == 0 or self.recompute
        return tensor.clone() if must_copy else tensor

    def _run(self, values: list[Any]) -> Any:
        if len(values) == 1 and type(values[0]) is Tensor:
            return self.call(self._private_copy(values[0]))
        value, *skipped = [map_tensors(self._private_copy, each) for each in values]
        arguments = (*value, *skipped) if isinstance(value, tuple) else (value, *skipped)
        if self._takes_one_argument and len(arguments) > 1:
            return self.call(arguments if skipped else value)
        return self.call(*arguments)

    def _run_checkpointed(self, values: list[Any]) -> Any:
        # The tensor tells checkpoint() which device's random state to restore.
        on_device = torch.empty(0, device=self._device)
        return checkpoint(lambda _: self._run(values), on_device, use_reentrant=False)

    def _split_off_skips(self, output: Any) -> list[Any]:
        """The next stage's value, then those that skip it."""
        count = self._skips_out
        if not isinstance(output, tuple) or len(output) < count:
            raise ArgumentError(
                f"plait: stage {self.index} starts {count} of the skips, so it must return a tuple "
                "that ends with a value for each"
            )
        return [output[:-count], *output[-count:]]

    def _finish_last_stage(self, firing: Firing, output: Any, leaves: list[list[Tensor]]) -> Any:
        step = self._step
        if step.loss_fn is None:
            return step.outputs.append(output)
        loss, seed = step.take_loss(firing, output, self._to_device)
        return Saved(leaves, [[loss]], seed)


def _pack_first(output: Any, rows: list[int]) -> Any:
    """Pairs the output with each micro-batch's rows, unless its own shape tells them.

    A bare tensor reaches another rank sooner, and that rank is waiting for it.
    """
    has_rows = type(output) is Tensor and not output.is_nested and output.dim() > 0
    return output if has_rows and rows.count(output.shape[0]) == len(rows) else (output, rows)


def unpack_first(packed: Any, microbatches: int) -> tuple[Any, list[int]]:
    return packed if type(packed) is tuple else (packed, [packed.shape[0]] * microbatches)


def _needing_gradients(value: Any) -> list[Tensor]:
    if type(value) is Tensor:
        return [value] if value.requires_grad else []
    return [tensor for tensor in tensors_in(value) if tensor.requires_grad]


def _gradients_of(leaves: list[Tensor]) -> Any:
    return _dense(leaves[0].grad) if len(leaves) == 1 else [_dense(leaf.grad) for leaf in leaves]


def _dense(gradient: Tensor | None) -> Tensor | None:
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient
