"""plait.torch.TableOptimizer: the servers' optimisers behind the interface of torch.optim."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from plait._errors import ArgumentError
from plait.ps import Table
from plait.torch._placeholder import Placeholder, new_placeholder
from plait.torch._table_layer import layers_in, tables_in


class TableOptimizer(torch.optim.Optimizer):
    """Steps the tables of a model, so that schedulers, clipping and GradScaler work on them.

    It has a parameter group for each table, with "table" (its name) and "lr". The update rule and
    its state stay on the servers. While it exists, `model.zero_grad()` discards the tables'
    gradients, and `clip_grad_norm_(model.parameters(), ...)` includes them.

    Args:
        model: A module, or several. The tables of all their layers must be of one job.

    Example:
        >>> dense, tables = AdamW(model.parameters()), plait.torch.TableOptimizer(model)
        >>> loss.backward()
        >>> torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        >>> dense.step(); tables.step(); model.zero_grad()
    """

    __module__ = "plait.torch"
    # GradScaler then calls step() even after an overflow, so that no worker misses a step.
    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module | Iterable[nn.Module]) -> None:
        modules = _as_one_module(model)
        self._layers, self._tables = layers_in(modules), tables_in(modules)
        if not self._tables:
            raise ArgumentError("plait: TableOptimizer found no layer with a table of a job")
        self._job = self._tables[0]._job
        for table in self._tables:
            if table._job is not self._job:
                raise ArgumentError(
                    f"plait: tables {self._tables[0].name!r} and {table.name!r} are of different "
                    "jobs, and each job needs its own TableOptimizer"
                )
        wrappers = (each for each in modules.modules() if isinstance(each, DistributedDataParallel))
        self._ddp = next(wrappers, None)
        self._rates = [table.lr for table in self._tables]  # As last seen in the groups.
        self._grouped: dict[int, Table] = {}  # By the id of its group's placeholder.
        groups = []
        for table, rate in zip(self._tables, self._rates, strict=True):
            placeholder = new_placeholder(torch.device("cpu"))
            placeholder.is_in_layer, placeholder.owner = False, weakref.ref(self)
            self._grouped[id(placeholder)] = table
            groups.append({"params": [placeholder], "table": table.name, "lr": rate})
        super().__init__(groups, {"lr": self._rates[0]})
        for layer in self._layers:
            layer.rows.owner = weakref.ref(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Gives the tables their groups' rates, and calls job.step().

        Raises:
            ArgumentError: A gradient was not finite, and no GradScaler has seen it. The step was
                made without this worker's gradients.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):  # GradScaler sets these two.
            self._discard(self._tables)
        elif (scale := getattr(self, "grad_scale", None)) is not None:
            factor = 1 / float(scale)
            for table in self._tables:
                self._job._waiting.scale(table, factor)
        self._send_rates()
        self._job.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients that backward passes have sent since the last step."""
        self._discard(self._tables)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.param_groups) == len(self._tables):
            raise ArgumentError("plait: a TableOptimizer takes no more groups; make a new one")
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the groups, and sets the tables' rates. Job.load() restores all other state."""
        saved = {group.get("table"): group for group in state_dict["param_groups"]}
        names = [table.name for table in self._tables]
        if saved.keys() != set(names):
            raise ArgumentError(
                f"plait: the state is of the tables {list(saved)}, but the optimiser has {names}"
            )
        super().load_state_dict({**state_dict, "param_groups": [saved[name] for name in names]})
        self._rates = [table.lr for table in self._tables]
        self._send_rates()

    def __reduce__(self) -> Any:
        raise ArgumentError("plait: cannot pickle or copy a TableOptimizer; take its state_dict()")

    def _send_rates(self) -> None:
        for index, group in enumerate(self.param_groups):
            if (rate := float(group["lr"])) != self._rates[index]:
                self._tables[index].lr = rate
                self._rates[index] = rate

    def _tables_of(self, placeholder: Placeholder) -> list[Table]:
        """A table that layers share belongs to the first that trains it, and so counts once."""
        if not placeholder.is_in_layer:
            return [self._grouped[id(placeholder)]]
        earlier: set[Table] = set()
        for layer in self._layers:
            if layer.rows is placeholder:
                return [table for table in layer._trained_tables() if table not in earlier]
            earlier.update(layer._trained_tables())
        return []

    def _norms(self, tables: list[Table]) -> dict[Table, float]:
        norms = self._job._waiting.norms(self._job, tables)
        if self._ddp is not None and self._job._mode != "sync" and tables:
            # These norms are this worker's own, but the replicas must clip and skip alike.
            squares = torch.tensor(norms, dtype=torch.float64, device=self._ddp.device).square()
            dist.all_reduce(squares, group=self._ddp.process_group)
            norms = (squares / self._ddp.process_group.size()).sqrt().tolist()
        return dict(zip(tables, norms, strict=True))

    def _discard(self, tables: list[Table]) -> None:
        if waiting := self._job._waiting.tables:
            for table in waiting.intersection(tables):
                table.discard()


def _as_one_module(model: Any) -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    modules = list(model) if isinstance(model, Iterable) else [model]
    for module in modules:
        if not isinstance(module, nn.Module):
            found = "its parameters" if torch.is_tensor(module) else f"a {type(module).__name__}"
            raise ArgumentError(f"plait: TableOptimizer takes a model or its layers, not {found}")
    return nn.ModuleList(modules)
