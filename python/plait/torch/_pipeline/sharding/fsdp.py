"""Makes FSDP2 gather a rank's parameters once before a step, and reduce once after it.

So the passes make no call of FSDP's. Its ranks may then run different numbers of micro-batches, one
may fail alone, and a weights pass finds the parameters that its backward pass used.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState

from plait import _core
from plait.torch._pipeline import autocast
from plait.torch._pipeline.dtensors import multiply
from plait.torch._pipeline.sharding.peers import fsdp_modules, parameter_groups

# Where older versions of FSDP keep an unreduced gradient that is wider than its parameter.
_SEPARATE_SUM = "unsharded_accumulated_grad"


class Fsdp:
    """The FSDP modules of a rank's stages. `peers` are the ranks that they are sharded over."""

    def __init__(self, modules: nn.Module, peers: _core.Group) -> None:
        self._peers = peers
        self._modules = fsdp_modules(modules)
        self._states = list(dict.fromkeys(module._get_fsdp_state() for module in self._modules))
        self._groups = list(dict.fromkeys(g for m in self._modules for g in parameter_groups(m)))
        self._parameters = [each for group in self._groups for each in group.fsdp_params]
        self._settings = ExitStack()  # Restores the program's own settings.
        self._syncs: dict[Any, bool] = {}  # By group: what the program has asked for.
        self._unreduced: dict[Any, Tensor | None] = {}  # By parameter, from steps without a sync.

    def parameters(self) -> list[nn.Parameter]:
        """The sharded parameters."""
        return [each.sharded_param for each in self._parameters]

    def separate_sums(self) -> list[Tensor]:
        sums = (vars(each).get(_SEPARATE_SUM) for each in self._parameters)
        return [each for each in sums if each is not None]

    def gather(self) -> None:
        """Keeps the parameters whole, and their gradients unreduced, until release()."""
        self._peers.barrier()  # Unlike FSDP's own calls, it has the pipeline's timeout.
        for state in self._states:
            state._lazy_init()
        for module in self._modules:
            module.unshard()
        self._syncs = {group: group.reduce_grads for group in self._groups}
        for group in self._groups:
            kept = {"post_forward_mesh_info": None, "reshard_after_backward": False}
            self._settings.enter_context(_setting(group, reduce_grads=False, **kept))
        self._unreduced = {each: _replace_gradient(each, None) for each in self._parameters}

    def release(self) -> None:
        """Drops the gradients since gather(), unless reduce() has taken them."""
        self._settings.close()
        for each, gradient in self._unreduced.items():
            _replace_gradient(each, gradient)
        self._unreduced = {}
        self._end_passes()
        for module in self._modules:
            module.reshard()

    def reduce(self, factor: float) -> None:
        """Scales the step's gradients, and sums them into the shards."""
        self._end_passes()
        # All peers must reduce the same parameters, even one that had no batch.
        used = [_gradient(p) is not None or old is not None for p, old in self._unreduced.items()]
        used_anywhere = np.array(used, np.int8)
        self._peers.all_reduce(used_anywhere, op="max")
        for each, is_used in zip(self._parameters, used_anywhere, strict=True):
            if is_used and _gradient(each) is None:
                leaf = each.unsharded_param
                leaf.grad = torch.zeros_like(leaf, dtype=leaf.grad_dtype)
        with ExitStack() as stack:
            for group in self._groups:
                group.post_backward()  # It leaves each parameter one gradient, in the right type.
                divisor = group.gradient_divide_factor
                own_factor = factor if divisor is None else factor * self._peers.size / divisor
                multiply([_gradient(each) for each in group.fsdp_params], own_factor)
                settings = {"gradient_divide_factor": 1.0, "force_sum_reduction_for_comms": True}
                stack.enter_context(_setting(group, reduce_grads=self._syncs[group], **settings))
            for each, earlier in self._unreduced.items():
                if earlier is not None:
                    _replace_gradient(each, earlier + _gradient(each))
            self._unreduced = {}
            self._end_passes()
            with autocast.turned_off():
                self._run_empty_backward_pass()

    def _run_empty_backward_pass(self) -> None:
        """FSDP reduces all that is pending when a backward pass that it has seen ends."""
        for state in {id(state._state_ctx): state for state in reversed(self._states)}.values():
            trigger = torch.zeros((), device="cpu", requires_grad=True)
            trigger.register_hook(state._pre_backward)  # type: ignore[no-untyped-call]
            trigger.backward()  # type: ignore[no-untyped-call]

    def _end_passes(self) -> None:
        """A pass that has failed half way leaves FSDP in the middle of it."""
        for state in self._states:
            state._training_state = TrainingState.IDLE
            state._modules_to_run_forward.clear()
            state._state_ctx.iter_forward_root = None
            state._state_ctx.post_backward_final_callback_queued = False
            getattr(state._comm_ctx, "post_forward_order", []).clear()
        for group in self._groups:
            group._training_state = TrainingState.IDLE
            group._post_forward_indices.clear()


@contextmanager
def _setting(group: Any, **values: Any) -> Iterator[None]:
    """FSDP's own setters have no getters, with which to restore the program's settings."""
    before = {name: getattr(group, name) for name in values}
    vars(group).update(values)
    try:
        yield
    finally:
        vars(group).update(before)


def _gradient(parameter: Any) -> Any:
    """The parameter's unreduced gradient."""
    separate = vars(parameter).get(_SEPARATE_SUM)
    return parameter.unsharded_param.grad if separate is None else separate


def _replace_gradient(parameter: Any, gradient: Tensor | None) -> Any:
    """Returns the gradient that it replaces."""
    old, leaf = _gradient(parameter), parameter.unsharded_param
    if _SEPARATE_SUM in vars(parameter):
        is_wider = gradient is not None and gradient.dtype != leaf.dtype
        vars(parameter)[_SEPARATE_SUM], gradient = (
            (gradient, None) if is_wider else (None, gradient)
        )
    leaf.grad = gradient
    return old
