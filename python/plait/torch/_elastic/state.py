"""All that a rank needs to take part in a job from some step on, and what two ranks must share."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from plait import _state_codec
from plait._errors import ArgumentError
from plait._tensors import memory_order
from plait._text import warn
from plait.torch._elastic.buffers import buffer_slots, overwrite
from plait.torch._placeholder import Placeholder, dense

# What is compared, such as "parameter 'head.bias'", and its value, such as "float32[10]".
Description = dict[str, str]


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class TrainingState:
    """The user's objects, and the job's own step and seed.

    Attributes:
        step: The step that runs, or between steps the next one.
        names, parameters: The model's, followed by any that only an optimiser has.
        description: What a checkpoint must agree on.
        layouts: What ranks must also agree on, since they sum gradients in memory order.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        others: Mapping[str, Stateful],
        shards: int,
        seed: int,
    ) -> None:
        self.step = 0
        self.seed = seed
        self.shards = shards
        self._model, self._optimizers, self._others = model, list(optimizers), dict(others)
        named: dict[Tensor, str] = {
            tensor: name
            for name, tensor in model.named_parameters()
            if not isinstance(tensor, Placeholder)
        }
        self._loose: list[Tensor] = []
        for optimizer in optimizers:
            for parameter in dense(p for group in optimizer.param_groups for p in group["params"]):
                if parameter not in named:
                    named[parameter] = f"(number {len(self._loose)} outside the model)"
                    self._loose.append(parameter)
        self.names, self.parameters = list(named.values()), list(named)
        self.buffers = buffer_slots(model)
        self._modules = list(model.modules())
        self._check_tensors()
        self.description = self._describe(named)
        self.layouts = {
            f"the memory format of {name!r}": f"dimensions in the order {memory_order(tensor)}"
            for tensor, name in named.items()
            if not tensor.is_contiguous()
        }
        self.layouts["the number of buffers"] = str(len(self.buffers))
        for other in others.values():
            if isinstance(other, torch.amp.GradScaler):
                # It makes its scale at the first loss, which a rank without shards never sees.
                other.scale(torch.zeros((), device=self.parameters[0].device))
        self._size = sum(entry.size for entry in self.capture().entries)  # Checks the types too.

    @property
    def size_estimate(self) -> int:
        """In bytes, with room for the two moments that an optimiser may add."""
        return self._size + 2 * sum(parameter.nbytes for parameter in self.parameters)

    def count_in_eval_mode(self) -> int:
        return sum(not module.training for module in self._modules)

    def capture(self) -> _state_codec.Snapshot:
        """The result shares memory with the live tensors."""
        job = {
            "step": self.step,
            "seed": self.seed,
            "threads": torch.get_num_threads(),
            "cpu": torch.backends.cpu.get_cpu_capability(),
        }
        transient = {slot.name: slot.tensor for slot in self.buffers if not slot.is_persistent}
        return _state_codec.encode(
            {
                "job": job,
                "model": self._model.state_dict(),
                "buffers": transient,
                "parameters": self._loose,
                "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
                "state": {name: other.state_dict() for name, other in self._others.items()},
            }
        )

    def load(self, snapshot: _state_codec.Snapshot) -> None:
        saved = _state_codec.decode(snapshot)
        self._model.load_state_dict(saved["model"])
        for slot in self.buffers:
            values = saved["buffers"].get(slot.name)
            if values is not None and slot.fits(values):
                overwrite(slot.tensor, values)
        for parameter, values in zip(self._loose, saved["parameters"], strict=True):
            overwrite(parameter, values)
        for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        for name, other in self._others.items():
            other.load_state_dict(saved["state"][name])
        job = saved["job"]
        self.step, self.seed = job["step"], job["seed"]
        if job["threads"] != torch.get_num_threads():
            torch.set_num_threads(job["threads"])
        if job["cpu"] != (cpu := torch.backends.cpu.get_cpu_capability()):
            warn(
                f"the job has used PyTorch's {job['cpu']} kernels and this rank has {cpu}, so "
                "results may differ in their last bits; set ATEN_CPU_CAPABILITY alike on all hosts"
            )

    def _check_tensors(self) -> None:
        if not self.parameters:
            raise ArgumentError("plait: the model has no parameters")
        buffers = [(slot.name, slot.tensor) for slot in self.buffers]
        for name, tensor in [*zip(self.names, self.parameters, strict=True), *buffers]:
            if nn.parameter.is_lazy(tensor):
                raise ArgumentError(
                    f"plait: {name!r} has no shape yet; run the model once before Elastic()"
                )
            if not (tensor.is_cpu or tensor.is_cuda):
                raise ArgumentError(f"plait: {name!r} is on {tensor.device}, not on a CPU or CUDA")

    def _describe(self, named: dict[Tensor, str]) -> Description:
        def type_of(tensor: Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        description = {"shards": str(self.shards)}
        description |= {f"parameter {name!r}": type_of(tensor) for tensor, name in named.items()}
        for slot in self.buffers:
            if slot.is_persistent:
                description[f"buffer {slot.name!r}"] = type_of(slot.tensor)
        for number, optimizer in enumerate(self._optimizers):
            description[f"optimiser {number}"] = type(optimizer).__name__
            for index, group in enumerate(optimizer.param_groups):
                for position, parameter in enumerate(dense(group["params"])):
                    subject = f"the place of {named[parameter]!r} in optimiser {number}"
                    description[subject] = f"number {position} of group {index}"
        description |= {f"state[{name!r}]": "present" for name in sorted(self._others)}
        return description


def first_difference(ours: Description, theirs: Description) -> tuple[str, str, str] | None:
    """What differs first, our value and theirs."""
    for subject in {**ours, **theirs}:
        if ours.get(subject) != theirs.get(subject):
            return subject, ours.get(subject, "absent"), theirs.get(subject, "absent")
    for our_subject, their_subject in zip(ours, theirs, strict=True):
        if our_subject != their_subject:
            return "the next in order", our_subject, their_subject
    return None
