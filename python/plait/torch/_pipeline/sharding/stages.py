"""Prepares the stages of a Pipeline in which any stage, on any rank, is sharded."""

from collections.abc import Mapping

from torch import nn

from plait.torch._pipeline.agreement import gather
from plait.torch._pipeline.graphs import Layout
from plait.torch._pipeline.groups import PipelineGroups
from plait.torch._pipeline.sharding.boundary import Boundary, tensor_mesh
from plait.torch._pipeline.sharding.fsdp import Fsdp
from plait.torch._pipeline.sharding.lockstep import Lockstep
from plait.torch._pipeline.sharding.peers import fsdp_modules, parameter_groups
from plait.torch._pipeline.stage import Stage


def prepare(
    stages: Mapping[int, Stage], modules: nn.Module, layout: Layout, groups: PipelineGroups
) -> tuple[Fsdp | None, Lockstep | None]:
    fsdp = lockstep = None
    if groups.replicas is not None and any(map(parameter_groups, fsdp_modules(modules))):
        fsdp = Fsdp(modules, groups.replicas)
    if groups.tensor is not None:
        lockstep = Lockstep(modules, groups)
        own = [index for index, stage in stages.items() if tensor_mesh(stage.module) is not None]
        parallel = [index for listed in gather(groups.stages, own) for index in listed]
        for index, stage in stages.items():
            stage.call = Boundary(stage.module, index, layout, parallel)
            lockstep.wrap(stage)
    return fsdp, lockstep
