"""Finds the ranks that share this rank's stages, and forms Plait groups of them.

The ranks of a Pipeline's group are one *copy* of the pipeline. Its *data* peers are the copies that
FSDP shards over, each with its own batch. Its *tensor* peers work on one batch together.
"""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from plait import _core
from plait._errors import ArgumentError, MismatchError
from plait.torch._pipeline.agreement import gather, require_agreement
from plait.torch._pipeline.dtensors import is_dtensor
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.joining import join_ranks

# For "data" and "tensor", if the stages have such peers: their global ranks, with this rank's.
Peers = dict[str, list[int]]

_WORDS = {"data": "FSDP", "tensor": "tensor parallelism"}


def fsdp_modules(modules: nn.Module) -> list[Any]:
    """The modules under FSDP, outer ones first."""
    return [each for each in modules.modules() if hasattr(each, "_get_fsdp_state")]


def parameter_groups(module: Any) -> list[Any]:
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


def mesh_dimensions(modules: nn.Module) -> Iterator[tuple[Any, list[int], list[int]]]:
    """For each DTensor parameter: its mesh, and that mesh's data and tensor dimensions."""
    data_meshes = {
        id(each.sharded_param): group.mesh_info.mesh
        for module in fsdp_modules(modules)
        for group in parameter_groups(module)
        for each in group.fsdp_params
    }
    seen = set()
    for parameter in filter(is_dtensor, modules.parameters()):
        mesh, data_mesh = parameter.device_mesh, data_meshes.get(id(parameter))  # type: ignore[attr-defined]
        if (mesh, data_mesh) not in seen:
            seen.add((mesh, data_mesh))
            data = [each for each in range(mesh.ndim) if _is_data(mesh, each, data_mesh)]
            yield mesh, data, [each for each in range(mesh.ndim) if each not in data]


def _is_data(mesh: Any, dimension: int, data_mesh: Any) -> bool:
    if data_mesh is None:
        return False
    if mesh.size(dimension) == 1:
        return bool(dimension < data_mesh.ndim)  # FSDP puts its own dimensions first.
    return set(_ranks_along(mesh, [dimension])) <= set(data_mesh.mesh.flatten().tolist())


def _ranks_along(mesh: Any, dimensions: list[int]) -> list[int]:
    own = enumerate(mesh.get_coordinate())
    index = tuple(slice(None) if each in dimensions else place for each, place in own)
    return sorted(mesh.mesh[index].flatten().tolist())


def find_peers(modules: nn.Module) -> Peers:
    _refuse_other_wrappers(modules)
    for module in fsdp_modules(modules):
        module.reshard()  # After a forward call its parameters may be the gathered ones.
    peers: Peers = {}
    for mesh, *dimensions in mesh_dimensions(modules):
        for kind, along in zip(_WORDS, dimensions, strict=True):
            ranks = _ranks_along(mesh, along)
            if along and peers.setdefault(kind, ranks) != ranks:
                raise ArgumentError(
                    f"plait: {_WORDS[kind]} must use the same ranks for all parameters, but some "
                    f"are on ranks {peers[kind]} and some on {ranks}"
                )
    return peers


def _refuse_other_wrappers(modules: nn.Module) -> None:
    """These reduce gradients within each backward pass, before the scale is final."""
    fsdp1 = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    replicated = getattr(sys.modules.get("torch.distributed._composable.replicate"), "DDP", ())
    for module in modules.modules():
        if isinstance(module, (DistributedDataParallel, fsdp1, replicated)):
            raise ArgumentError(
                f"plait: a stage holds a {type(module).__name__}, which would average gradients "
                "before their scale is known; use Pipeline(replicas=) or fully_shard() instead"
            )


def join_peers(
    group: _core.Group,
    groups: PipelineGroups,
    found: Sequence[Peers],
    summary: str,
    timeout: float | None,
) -> None:
    """Adds the peers' groups to `groups`. `found` has the peers of each rank of `group`.

    A rank whose stages are not sharded has peers too. It learns them from one that knows its own.
    """
    members = gather(group, dist.get_rank())
    groups.global_ranks = dict(zip(group.members, members, strict=True))
    for kind, word in _WORDS.items():
        known = {rank: each[kind] for rank, each in enumerate(found) if kind in each}
        if not known:
            continue
        if kind == "data" and groups.replicas is not None:
            raise ArgumentError(
                "plait: stages under FSDP take no replicas=; give fully_shard() a mesh of two "
                "dimensions to replicate them"
            )
        for ranks in known.values():
            if len(shared := sorted(set(ranks).intersection(members))) > 1:
                raise ArgumentError(
                    f"plait: ranks {shared} share a stage by {word}, so they cannot be in one "
                    'Pipeline\'s group; pass one such as group=mesh["pp"].get_group()'
                )
        name, leader, copies = f"pipeline's {kind} peers", min(known), None
        if group.rank == leader:
            peers = groups.adopt(*join_ranks(known[leader], name, timeout))
            copies = gather(peers, members)
        copies = gather(group, copies)[leader]
        _check_copies(copies, members, known, word)
        if group.rank != leader:
            ranks = [copy[group.rank] for copy in copies]
            peers = groups.adopt(*join_ranks(ranks, name, timeout))
        try:
            require_agreement(peers, "a Pipeline", summary)
            refusal = ""
        except MismatchError as error:
            refusal = str(error)
        if refusal := max(gather(group, refusal)):
            raise MismatchError(refusal)
        if kind == "data":
            groups.replicas = peers
        else:
            groups.tensor = peers


def _check_copies(
    copies: list[list[int]], members: list[int], known: dict[int, list[int]], word: str
) -> None:
    for rank, ranks in known.items():
        beside = [copy[rank] for copy in copies if len(copy) == len(members)]
        if beside != ranks:
            raise MismatchError(
                f"plait: all stages must use {word} over the same copies of the pipeline, which "
                f"are ranks {copies}, but rank {members[rank]} shares its stage with ranks {ranks}"
            )
