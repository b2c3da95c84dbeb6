"""The empty parameter that stands for a layer's rows, and the gradient that stands for theirs.

PyTorch freezes, clips and unscales through `parameters()`, so each layer has such a parameter. Its
gradient holds no values. It asks the servers only when somebody takes its norm or scales it.
"""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils import _foreach_utils

from plait._errors import ArgumentError
from plait.ps import Table


class Owner(Protocol):
    """The part of TableOptimizer that placeholders use."""

    def _tables_of(self, placeholder: "Placeholder") -> list[Table]: ...
    def _norms(self, tables: list[Table]) -> dict[Table, float]: ...
    def _discard(self, tables: list[Table]) -> None: ...


class Placeholder(nn.Parameter):
    """Its owner is a TableOptimizer. Without one, changes to its gradient reach no table."""

    # The defaults serve copies too, which have no owner. A weak reference replaces `owner`.
    owner: Callable[[], Owner | None] = staticmethod(lambda: None)
    is_in_layer = True

    @property
    def grad(self) -> Tensor | None:
        # It exists even if this worker has sent nothing, since all workers take a norm together.
        if not self.requires_grad:
            return None
        gradient = Tensor._make_subclass(RemoteGradient, self.detach())
        gradient.placeholder = self
        return gradient

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        owner = self.owner()
        if owner is None or (isinstance(value, RemoteGradient) and value.placeholder is self):
            return
        if value is not None:
            raise _refusal("replace")
        owner._discard(owner._tables_of(self))

    def __getstate__(self) -> dict[str, Any]:
        return {}


class RemoteGradient(Tensor):
    """Reads as an empty tensor, except for the operations in _OPERATIONS."""

    placeholder: Placeholder

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name, options = getattr(function, "__name__", ""), options or {}
        if name == "__get__" and function.__self__.__name__ == "data":
            name = "detach"
        with torch._C.DisableTorchFunctionSubclass():
            first = arguments[0] if arguments else None
            targets = first if isinstance(first, list | tuple) else [first]
            if any(isinstance(each, cls) for each in targets):
                if name in _OPERATIONS:
                    return _OPERATIONS[name](function, *arguments, **options)
                if _changes_values(name) and any(map(_owner, targets)):
                    raise _refusal(f"apply {name}() to")
                if name.strip("_") in _READERS and any(map(_owner, targets)):
                    _warn_of_empty_gradient()
            return function(*arguments, **options)


def new_placeholder(device: torch.device | None = None, dtype: Any = torch.float32) -> Placeholder:
    _adapt_pytorch()
    empty = torch.empty(0, device=device, dtype=dtype)
    # No checkpoint has the placeholder, so loading one would leave it on the meta device.
    return Placeholder(torch.empty(0, device="cpu", dtype=dtype) if empty.is_meta else empty)


def dense(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    """The parameters that are no placeholders."""
    return [each for each in parameters if not isinstance(each, Placeholder)]


@functools.cache
def _adapt_pytorch() -> None:
    """Keeps layers' placeholders out of optimisers, and clipping on its batched path.

    An optimiser that held a placeholder would refuse a state_dict() saved without it, would discard
    the tables' gradients in zero_grad(), and would have GradScaler unscale them a second time.
    PyTorch has no hook for the making of an optimiser, so its method is wrapped.
    """
    add_param_group = torch.optim.Optimizer.add_param_group

    def is_left_out(entry: Any) -> bool:
        parameter = entry[-1] if isinstance(entry, tuple) and entry else entry  # It may be named.
        return isinstance(parameter, Placeholder) and parameter.is_in_layer

    @functools.wraps(add_param_group)
    def add_without_placeholders(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        given = param_group.get("params") if isinstance(param_group, dict) else None
        if isinstance(given, Iterable) and not isinstance(given, set):  # PyTorch refuses the rest.
            entries = [given] if isinstance(given, Tensor) else given
            param_group["params"] = [entry for entry in entries if not is_left_out(entry)]
        add_param_group(self, param_group)

    torch.optim.Optimizer.add_param_group = add_without_placeholders  # type: ignore[method-assign]
    getattr(_foreach_utils, "_foreach_supported_types", []).append(RemoteGradient)


def _changes_values(name: str) -> bool:
    in_place = name.endswith("_") and not name.endswith("__")
    return name == "all_reduce" or (in_place and name not in ("requires_grad_", "detach_"))


def _refusal(action: str) -> ArgumentError:
    return ArgumentError(
        f"plait: cannot {action} the gradient of a table, which is on the servers; it can be "
        "clipped by its 2-norm, multiplied, divided and zeroed"
    )


def _owner(tensor: Any) -> Owner | None:
    return tensor.placeholder.owner() if isinstance(tensor, RemoteGradient) else None


def _tables(tensor: Any) -> list[Table]:
    owner = _owner(tensor)
    return [] if owner is None else owner._tables_of(tensor.placeholder)


def _measure(gradients: Sequence[Tensor]) -> list[float]:
    """Each one's 2-norm, with one call of all workers for each optimiser."""
    tables = [_tables(gradient) for gradient in gradients]
    wanted: dict[Owner, list[Table]] = {}
    for gradient, own in zip(gradients, tables, strict=True):
        if (owner := _owner(gradient)) is not None:
            wanted.setdefault(owner, []).extend(own)
    norms: dict[Table, float] = {}
    for owner, own in wanted.items():
        norms |= owner._norms(list(dict.fromkeys(own)))
    return [sum(norms[table] ** 2 for table in own) ** 0.5 for own in tables]


def _norms(gradients: Sequence[Tensor], order: Any) -> list[float]:
    if not all(map(_owner, gradients)):
        _warn_of_missing_optimizer()
    if order not in (2, "fro", None) and any(map(_owner, gradients)):
        raise _refusal(f"take the {order}-norm of")
    return _measure(gradients)


@functools.cache
def _warn_of_empty_gradient() -> None:
    warnings.warn(
        "plait: a table's gradient is on the servers, and reads as an empty tensor here; only its "
        "norm() tells its size, and whether it is finite",
        stacklevel=1,
    )


@functools.cache
def _warn_of_missing_optimizer() -> None:
    warnings.warn(
        "plait: gradient norms and clipping leave out the rows of tables; to include them, use "
        "plait.torch.TableOptimizer(model) in place of job.step()",
        stacklevel=1,
    )


def _norm(_: Any, gradient: Tensor, *arguments: Any, **options: Any) -> Tensor:
    order = arguments[0] if arguments else options.get("ord", options.get("p"))
    dtype = options.get("dtype") or gradient.dtype
    return torch.tensor(_norms([gradient], order)[0], dtype=dtype, device=gradient.device)


def _foreach_norm(function: Any, tensors: Sequence[Tensor], *arguments: Any, **options: Any) -> Any:
    remote = [each for each in tensors if isinstance(each, RemoteGradient)]
    local = [each for each in tensors if not isinstance(each, RemoteGradient)]
    local_norms: Any = function(local, *arguments, **options) if local else ()
    # The results must be of one kind, which under FSDP is DTensor.
    like = local_norms[0] if local else remote[0].new_empty((), dtype=options.get("dtype"))
    values = _norms(remote, arguments[0] if arguments else options.get("ord"))
    ours, theirs = (torch.full_like(like, value) for value in values), iter(local_norms)
    return tuple(next(ours if isinstance(each, RemoteGradient) else theirs) for each in tensors)


def _scale(gradient: Tensor, factor: Any) -> Tensor:
    for table in _tables(gradient):
        table._job._waiting.scale(table, float(factor))
    return gradient


def _foreach_mul(function: Any, tensors: Sequence[Tensor], factor: Any) -> Sequence[Tensor]:
    is_list = isinstance(factor, list | tuple)
    local = []
    for index, tensor in enumerate(tensors):
        if isinstance(tensor, RemoteGradient):
            _scale(tensor, factor[index] if is_list else factor)
        else:
            local.append(index)
    if local:
        function([tensors[i] for i in local], [factor[i] for i in local] if is_list else factor)
    return tensors


def _zero(_: Any, gradient: RemoteGradient) -> Tensor:
    gradient.placeholder.grad = None
    return gradient


def _unscale(function: Any, tensors: Sequence[Tensor], found_inf: Tensor, factor: Tensor) -> None:
    """GradScaler's operation. In sync mode all workers find the same."""
    remote = [each for each in tensors if isinstance(each, RemoteGradient)]
    if local := [each for each in tensors if not isinstance(each, RemoteGradient)]:
        function(local, found_inf, factor)
    if not sum(_measure(remote)) < float("inf"):
        found_inf.fill_(1)
        return
    for gradient in remote:
        _scale(gradient, factor)


# How hand-written norms and checks of finiteness start.
_READERS = {"pow", "square", "mul", "abs", "isfinite", "isnan", "isinf", "clone", "double"}
_READERS |= {"view", "reshape", "flatten", "cat"}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "detach": lambda _, gradient: gradient,
    "norm": _norm,
    "linalg_norm": _norm,
    "linalg_vector_norm": _norm,
    "_foreach_norm": _foreach_norm,
    "mul_": lambda _, gradient, factor: _scale(gradient, factor),
    "div_": lambda _, gradient, divisor: _scale(gradient, 1 / divisor),
    "__idiv__": lambda _, gradient, divisor: _scale(gradient, 1 / divisor),
    "_foreach_mul_": _foreach_mul,
    "zero_": _zero,
    "_amp_foreach_non_finite_check_and_unscale_": _unscale,
}
