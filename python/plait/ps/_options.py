"""The optimisers and initialisers of tables. Their order and fields are those of plait/ps.h."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

import numpy as np

from plait._errors import ArgumentError
from plait.ps._arguments import number

DTYPES = ("float32", "bfloat16")  # In the order of WeightType.


@dataclass(frozen=True)
class SGD:
    """torch.optim.SGD without momentum. As in the other optimisers, only pushed rows decay."""

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Adagrad:
    """torch.optim.Adagrad."""

    lr: float = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


@dataclass(frozen=True)
class RowwiseAdagrad:
    """Adagrad with one accumulator a row, which sums the mean of the squared gradient."""

    lr: float = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    weight_decay: float = 0.0


@dataclass(frozen=True)
class Adam:
    """torch.optim.SparseAdam, with one step count for the table.

    Weight decay is torch.optim.Adam's, or with `decoupled_weight_decay` AdamW's.
    """

    lr: float = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False


@dataclass(frozen=True)
class Ftrl:
    """FTRL-Proximal. `l1` drives weights to exactly zero."""

    lr: float = 0.1
    _: KW_ONLY
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0


@dataclass(frozen=True)
class Normal:
    """Normally distributed weights."""

    mean: float = 0.0
    std: float = 0.01


@dataclass(frozen=True)
class Uniform:
    """Weights spread evenly from `low` to `high`."""

    low: float = -0.05
    high: float = 0.05


@dataclass(frozen=True)
class Zeros:
    """Weights of zero."""


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam | Ftrl
Initializer = Normal | Uniform | Zeros


def flatten(name: str, option: Any, kinds: tuple[type, ...]) -> tuple[int, list[float]]:
    """The index of the option's class, and its numbers."""
    index = next((i for i, kind in enumerate(kinds) if isinstance(option, kind)), None)
    if index is None:
        names = ", ".join(kind.__name__ for kind in kinds)
        advice = f"; call it, as in {option.__name__}()" if any(option is k for k in kinds) else ""
        raise ArgumentError(
            f"plait: {name} must be one of plait.ps's {names}, not {option!r}{advice}"
        )
    numbers = []
    for field in fields(kinds[index]):
        value = getattr(option, field.name)
        if field.type is bool:
            if not isinstance(value, bool | np.bool_):
                raise ArgumentError(f"plait: {field.name} must be True or False, not {value!r}")
            numbers.append(float(value))
        elif field.name != "betas":
            numbers.append(number(field.name, value))
        elif isinstance(value, tuple | list) and len(value) == 2:
            numbers += [number("a beta", beta) for beta in value]
        else:
            raise ArgumentError(f"plait: betas must be two numbers, not {value!r}")
    return index, numbers


def dtype_name(dtype: Any) -> str:
    """The one of DTYPES that a name, or a type of torch or NumPy, stands for."""
    name = (dtype.__name__ if isinstance(dtype, type) else str(dtype)).removeprefix("torch.")
    if name not in DTYPES:
        raise ArgumentError(f"plait: a table's dtype must be float32 or bfloat16, not {dtype!r}")
    return name
