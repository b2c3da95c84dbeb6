"""The sections that go through torch.distributed. They measure the installed Plait."""

import json
import statistics
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from harness import BenchError
from harness.build import REPOSITORY
from harness.rows import Row, Times, speed_ups
from harness.session import KIB, MIB, SIZES, Session
from plait.bench._measure import collect, measure
from plait.bench._plan import Plan

_TARGETS = {8: 20, MIB: 10, 25 * MIB: 7}

Cells = dict[tuple[str, int, int], dict[str, Sequence[float]]]


def require_torch() -> None:
    if not find_spec("torch"):
        raise BenchError("PyTorch is not installed; choose other sections with --sections")


def measure_cells(session: Session, dtypes: Sequence[str], sizes: Sequence[int]) -> Cells:
    require_torch()
    cells: Cells = {}
    for ranks in session.ranks or [2]:
        ops = session.ops or ["all_reduce"]
        plan = Plan(ranks, ops, dtypes, session.sizes or sizes, session.rounds, use_torch=True)
        for result in measure(plan):
            name = result.library if len(dtypes) == 1 else f"{result.library} {result.dtype}"
            cells.setdefault((result.op, ranks, result.size_bytes), {})[name] = result.round_seconds
    return cells


def against_gloo(session: Session) -> Iterator[Row]:
    for cell, times in measure_cells(session, ["float32"], SIZES[:-1]).items():
        target = _TARGETS.get(cell[2]) if cell[:2] == ("all_reduce", 2) else None
        yield Row(*cell, speed_ups(times, "plait", ["gloo"]), at_least=target, round_seconds=times)


def bfloat16(session: Session) -> Iterator[Row]:
    for cell, times in measure_cells(session, ["bfloat16", "float32"], [MIB, 25 * MIB]).items():
        ours = {name: seconds for name, seconds in times.items() if name.startswith("plait")}
        ratios = speed_ups(ours, "plait bfloat16", ["plait float32"])
        yield Row(*cell, ratios, at_least=0.8, round_seconds=ours)


def async_calls(session: Session) -> Iterator[Row]:
    require_torch()
    sizes = session.sizes or [8, 8 * KIB, 64 * KIB, MIB]
    pairs = (("wait", "blocking", 1.5), ("future", "blocking", 3), ("functional", "fake", 1.25))
    plan = json.dumps({"sizes": sizes, "rounds": session.rounds, "deepspeed": False})
    for ranks in session.ranks or [2]:
        found = collect([str(REPOSITORY / "bench/tensor_calls.py"), plan], ranks)
        for _, size, times in found:
            for subject, base, limit in pairs:
                target = limit if (size, ranks) == (8 * KIB, 2) else None
                ratios = speed_ups(times, base, [subject])
                label = f"{subject} over {base}"
                yield Row(label, ranks, size, ratios, at_most=target, round_seconds=times)


def step_row(name: str, ranks: int, times: Times, base: str) -> Row:
    """How much longer Plait takes than the contender `base`."""
    extra = [100 * (ratio - 1) for ratio in speed_ups(times, base, ["plait"])]
    return Row(name, ranks, 0, extra, at_most=5, round_seconds=times)


def _steps(session: Session, script: str, base: str, sizes: Sequence[int] = (2,)) -> Iterator[Row]:
    require_torch()
    for ranks in session.ranks or sizes:
        times = collect([str(REPOSITORY / "bench" / script), str(session.rounds)], ranks)
        yield step_row("step", ranks, times, base)


def ddp_step(session: Session) -> Iterator[Row]:
    return _steps(session, "ddp_step.py", "no-op hook")


def fsdp_step(session: Session) -> Iterator[Row]:
    return _steps(session, "fsdp_step.py", "fake")


def elastic_step(session: Session) -> Iterator[Row]:
    return _steps(session, "elastic_step.py", "DDP", (2, 4))


def _medians_of_parts(values: Sequence[float], parts: int) -> list[float]:
    length = len(values) // parts
    return [statistics.median(values[i * length : (i + 1) * length]) for i in range(parts)]


def guard(session: Session) -> Iterator[Row]:
    require_torch()
    script = str(REPOSITORY / "bench/guard_cost.py")
    for ranks in session.ranks or [2]:
        calls = collect([script, "calls", str(session.rounds)], ranks)
        for base in ("fake", "Plait", "Gloo"):
            name = "DETAIL" if base == "Gloo" else f"guarded {base}"
            added = [1e6 * (on - off) for on, off in zip(calls[name], calls[base], strict=True)]
            times = {"off": calls[base], "DETAIL" if name == "DETAIL" else "guard": calls[name]}
            limit = 3 if base == "fake" else None
            yield Row(f"µs a call of {base}", ranks, 32, added, at_most=limit, round_seconds=times)
        steps = collect([script, "ddp", str(session.rounds)], ranks)
        for name, base, limit in (("guard", "off", 0.5), ("DETAIL", "Gloo", None)):
            longer = [100 * (ratio - 1) for ratio in speed_ups(steps, base, [name])]
            figures = _medians_of_parts(longer, session.rounds)
            times = {"off": steps[base], name: steps[name]}
            yield Row("% of a DDP step", ranks, 0, figures, at_most=limit, round_seconds=times)
        shares = [100 * ratio for ratio in speed_ups(steps, "off", ["spent"])]
        yield Row("% of it in the guard", ranks, 0, _medians_of_parts(shares, session.rounds))
        median, longest = collect([script, "report", str(session.rounds)], ranks)
        yield Row("ms to the report, median", ranks, 0, [1e3 * median])
        yield Row("ms to the report, longest", ranks, 0, [1e3 * longest], at_most=200)
