"""Checks a Pipeline's arguments, on each rank and between ranks."""

import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from plait import _core
from plait._checks import as_integer, positive
from plait._errors import ArgumentError, MismatchError, quote
from plait.torch._pipeline.agreement import require_agreement
from plait.torch._pipeline.graphs import Layout
from plait.torch._pipeline.schedules import Schedule, find_schedule
from plait.torch._pipeline.sharding.peers import Peers, find_peers
from plait.torch._pipeline.split import TIES


@dataclass(frozen=True)
class Settings:
    modules: list[nn.Module]
    layout: Layout
    replicas: int
    tied: dict[str, list[nn.Parameter]]  # This rank's copies of each weight.
    peers: Peers

    def summary(self) -> str:
        """What all ranks must agree on."""
        return (
            f"{len(self.modules)} stages a rank, schedule={self.layout.schedule.name!r}, "
            f"replicas={self.replicas}, skips={self.layout.skips}"
        )

    def checksum(self) -> int:
        """Of the parameters' shapes, on which the ranks that hold the same stages must agree."""
        shapes = [list(p.shape) for module in self.modules for p in module.parameters()]
        return zlib.crc32(str(shapes).encode())


def is_duration(timeout: Any) -> bool:
    return isinstance(timeout, (int, float)) and timeout >= 0


def ranks_per_replica(size: int, replicas: Any) -> int:
    ranks, left_over = divmod(size, positive("replicas", replicas))
    if left_over:
        raise ArgumentError(f"plait: {size} ranks cannot be divided among {replicas} replicas")
    return ranks


def read_settings(
    size: int, stage: Any, loss_fn: Any, schedule: Any, replicas: Any, tied: Any, skips: Any
) -> Settings:
    modules = list(stage) if isinstance(stage, (list, tuple, nn.ModuleList)) else [stage]
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise ArgumentError("plait: stage must be an nn.Module, or a list of one or more")
    if any(nn.parameter.is_lazy(each) for module in modules for each in module.parameters()):
        raise ArgumentError("plait: a stage has lazy parameters; call it once to give them shapes")
    schedule = find_schedule(schedule)
    ranks = ranks_per_replica(size, replicas)
    layout = read_layout(ranks, ranks * len(modules), schedule, skips)
    losses = [loss_fn] if isinstance(loss_fn, nn.Module) else []
    peers = find_peers(nn.ModuleList(modules + losses))
    return Settings(modules, layout, size // ranks, _read_ties(tied, modules), peers)


def read_layout(ranks: int, stages: int, schedule: Schedule, skips: Any) -> Layout:
    layout = Layout(ranks, stages, schedule, _read_skips(skips, stages))
    _check_placement(layout)
    return layout


def _check_placement(layout: Layout) -> None:
    name, held = layout.schedule.name, layout.stages // layout.ranks
    if (wanted := layout.schedule.stages_per_rank) not in (None, held):
        advice = '; several need schedule="interleaved" or "gpipe"' if wanted == 1 else ""
        raise ArgumentError(
            f"plait: schedule {name!r} has {wanted} of the stages on each rank, but this rank "
            f"gave {held}{advice}"
        )
    places = [layout.rank_of(stage) for stage in range(layout.stages)]
    if any(places.count(rank) != held for rank in range(layout.ranks)):
        raise ArgumentError(
            f"plait: schedule {name!r} places the stages on the ranks {places}, but each of "
            f"{layout.ranks} ranks holds {held}"
        )


def _read_skips(skips: Any, stages: int) -> list[tuple[int, int]]:
    try:
        pairs = [(as_integer("a skip", start), as_integer("a skip", end)) for start, end in skips]
    except (TypeError, ValueError):
        raise ArgumentError(f"plait: skips must be pairs of stages, not {skips!r}") from None
    for start, end in pairs:
        if not 0 <= start < end < stages:
            raise ArgumentError(
                f"plait: the skip {start, end} must lead to a later one of stages 0 to {stages - 1}"
            )
    return pairs


def _read_ties(tied: Any, modules: Sequence[nn.Module]) -> dict[str, list[nn.Parameter]]:
    if tied is not None and not isinstance(tied, Mapping):
        raise ArgumentError("plait: tied must map names to parameters")
    own = {id(parameter) for module in modules for parameter in module.parameters()}
    found: dict[str, list[nn.Parameter]] = {}
    names: dict[int, str] = {}
    for name, given in (tied or {}).items():
        copies = list(given) if isinstance(given, (list, tuple)) else [given]
        if not isinstance(name, str) or not copies or not own.issuperset(map(id, copies)):
            raise ArgumentError(
                f"plait: tied[{name!r}] must name a parameter of this rank's stage, as it is after "
                "any sharding"
            )
        found[name] = list(dict.fromkeys(copies))
        if any(names.setdefault(id(copy), name) != name for copy in copies):
            raise ArgumentError("plait: tied gives one parameter two names")
    for part in (part for module in modules for part in module.modules()):
        for name, path in getattr(part, TIES, {}).items():
            parameter = part.get_parameter(path)
            if id(parameter) not in names:
                names[id(parameter)] = name
                found.setdefault(name, []).append(parameter)
    return found


def agree(
    group: _core.Group, own: Settings | ArgumentError
) -> tuple[dict[str, list[int]], list[Peers]]:
    """Raises unless all ranks' settings fit.

    Returns who holds each tied weight, in a replica, and the peers of each rank.
    """
    if isinstance(own, ArgumentError):
        with suppress(MismatchError):  # The other ranks raise it; this one has the cause.
            require_agreement(group, "a Pipeline", f"refused: {quote(own)}")
        raise own
    layout = own.layout
    attachment = [sorted(own.tied), own.checksum(), own.peers]
    answers = require_agreement(group, "a Pipeline", own.summary(), attachment)

    holders: dict[str, list[int]] = {}
    for rank, (names, checksum, _) in enumerate(answers):
        if checksum != answers[rank % layout.ranks][1]:
            first, other = group.members[rank % layout.ranks], group.members[rank]
            raise MismatchError(
                f"plait: the replicas of a Pipeline disagree on the shapes of their parameters: "
                f"rank {other} differs from rank {first}"
            )
        if names != answers[rank % layout.ranks][0]:
            raise MismatchError("plait: the replicas of a Pipeline disagree on its tied weights")
        for name in names if rank < layout.ranks else ():
            holders.setdefault(name, []).append(rank)
    for name, positions in holders.items():
        if len(positions) == 1 and len(own.modules) == 1 and layout.ranks > 1:
            raise MismatchError(f"plait: only stage {positions[0]} has the tied weight {name!r}")
    return holders, [peers for *_, peers in answers]
