"""Carries DTensors between stages, as each rank's own part with a description of the whole."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from plait import _values
from plait._errors import ArgumentError
from plait.torch._pipeline.batches import map_tensors
from plait.torch._pipeline.dtensors import whole
from plait.torch._pipeline.graphs import Layout
from plait.torch._pipeline.sharding.peers import mesh_dimensions

_PART = "plait.dtensor"  # The key that marks a dict as a DTensor's part.


class Boundary:
    """Calls a stage's module, with DTensors in the place of such dicts."""

    def __init__(
        self, module: nn.Module, index: int, layout: Layout, parallel_stages: Sequence[int]
    ) -> None:
        """`parallel_stages` have a mesh for tensor parallelism. Others get whole tensors."""
        self._module = module
        self._mesh = tensor_mesh(module)
        ends = [index + 1, *(end for start, end in layout.skips if start == index)]
        self._ends = [] if index == layout.stages - 1 else ends
        self._parallel_stages = parallel_stages
        self._own = layout.stages_of(layout.rank_of(index))

    def __call__(self, *arguments: Any) -> Any:
        output = self._module(*(arguments if self._mesh is None else self._unpack(arguments)))
        if not self._ends:
            return output
        following, *skip_ends = self._ends
        if not skip_ends or not isinstance(output, tuple) or len(output) < len(skip_ends):
            return self._prepare(output, following)
        ends = [following] * (len(output) - len(skip_ends)) + skip_ends
        return tuple(map(self._prepare, output, ends))

    def _prepare(self, value: Any, end: int) -> Any:
        value = map_tensors(_pack if end in self._parallel_stages else whole, value)
        if end not in self._own:
            # The runner would refuse it too, but would stop tensor peers at different passes.
            _values.encode(map_tensors(lambda _: None, value))
        return value

    def _unpack(self, value: Any) -> Any:
        if isinstance(value, dict) and _PART in value:
            return self._rebuild(value)
        if not isinstance(value, (dict, tuple, list)):
            return value
        old = list(value.values() if isinstance(value, dict) else value)
        new = [self._unpack(each) for each in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            return dict(zip(value, new, strict=True))
        return value._make(new) if hasattr(value, "_make") else type(value)(new)

    def _rebuild(self, packed: dict[str, Any]) -> DTensor:
        if packed["mesh"] != tuple(self._mesh.shape):
            raise ArgumentError(
                f"plait: a DTensor came from a mesh of shape {packed['mesh']}, but this stage's "
                f"tensor parallelism has the shape {tuple(self._mesh.shape)}"
            )
        placements = [Replicate() if each is None else Shard(each) for each in packed["cuts"]]
        shape = packed["shape"]
        stride = torch.empty(shape, device="meta").stride()
        part = packed[_PART].contiguous()
        return DTensor.from_local(part, self._mesh, placements, shape=shape, stride=stride)


def tensor_mesh(module: nn.Module) -> Any:
    """None if the module has no tensor-parallel parameters."""
    for mesh, data, tensor in mesh_dimensions(module):
        if tensor:
            return mesh[tuple(mesh.mesh_dim_names[each] for each in tensor)] if data else mesh
    return None


def _pack(tensor: Tensor) -> Any:
    if not isinstance(tensor, DTensor):
        return tensor
    # Partial sums are completed here, since their gradients have another layout than they.
    cuts = [each.dim if type(each) is Shard else None for each in tensor.placements]
    tensor = tensor.redistribute(placements=[Replicate() if c is None else Shard(c) for c in cuts])
    mesh = tuple(tensor.device_mesh.shape)
    return {_PART: tensor.to_local(), "mesh": mesh, "cuts": cuts, "shape": tensor.shape}
