"""`plait bench`: latency and bus bandwidth by size, beside Gloo."""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

from plait.bench._plan import ELEMENT_BYTES, OPS, Plan, format_size, names_from, parse_sizes
from plait.cli import UsageError, positive_int

__all__ = ["add_arguments", "run"]

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ranks", type=positive_int, default=2, metavar="N", help="ranks to start (default: 2)"
    )
    parser.add_argument(
        "--op",
        type=names_from(OPS),
        default="all_reduce",
        metavar="OP,...",
        help=f"all, or any of {', '.join(OPS)} (default: %(default)s)",
    )
    parser.add_argument(
        "--dtype",
        type=names_from(list(ELEMENT_BYTES)),
        default="float32",
        metavar="TYPE,...",
        help=f"all, or any of {', '.join(ELEMENT_BYTES)} (default: %(default)s)",
    )
    parser.add_argument(
        "--sizes",
        type=parse_sizes,
        default="8,4KiB,64KiB,1MiB,25MiB",
        metavar="SIZE,...",
        help="bytes of the whole message, rounded up to whole elements (default: %(default)s)",
    )
    parser.add_argument(
        "--rounds",
        type=positive_int,
        default=5,
        metavar="N",
        help="turns that each library gets at each size (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results as JSON")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw them, as .png, .svg or .pdf"
    )


def _check_writable(option: str, path: Path) -> None:
    if path.is_dir() or not path.parent.is_dir():
        problem = "it is a folder" if path.is_dir() else f"there is no folder {path.parent}"
        raise UsageError(f"{option}: cannot write {path}: {problem}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{option}: cannot write {path}: permission denied")


def _check_outputs(args: argparse.Namespace) -> None:
    """Checks the output files now, so that a long measurement is not lost to a bad path."""
    if args.json:
        _check_writable("--json", args.json)
    if not args.plot:
        return
    _check_writable("--plot", args.plot)
    if args.plot.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot: {args.plot} must end in one of {', '.join(_PLOT_SUFFIXES)}")
    if args.op == ["barrier"]:
        raise UsageError("--plot draws by size, and a barrier has none")
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _check_plan(plan: Plan) -> None:
    if plan.ranks < 2:
        raise UsageError("--ranks must be at least 2: one rank has nothing to exchange")
    if "bfloat16" in plan.dtypes and not plan.use_torch:
        raise UsageError("--dtype bfloat16 needs PyTorch, which is not installed")
    # For each type a rank holds its values, an input and an output, and briefly what it expects.
    needed_bytes = max(plan.sizes) * plan.ranks * (3 * len(plan.dtypes) + 1)
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed_bytes > memory_bytes:
        raise UsageError(
            f"--sizes: {format_size(max(plan.sizes))} on {plan.ranks} ranks needs about "
            f"{needed_bytes >> 30} GiB of memory, and this host has {memory_bytes >> 30}"
        )


def run(args: argparse.Namespace) -> int:
    use_torch = find_spec("torch") is not None
    plan = Plan(args.ranks, args.op, args.dtype, args.sizes, args.rounds, use_torch)
    _check_plan(plan)
    _check_outputs(args)

    from plait.bench import _report
    from plait.bench._measure import RanksFailedError, measure

    if use_torch:
        print("Measuring Plait and Gloo through torch.distributed...", flush=True)
    else:
        print("PyTorch is not installed: measuring Plait's NumPy API alone...", flush=True)
    try:
        results = measure(plan)
    except RanksFailedError as error:
        return error.status
    _report.print_tables(results)
    try:
        if args.json:
            _report.write_json(results, use_torch, args.json)
        if args.plot:
            _report.write_plot(results, args.plot)
    except OSError as error:
        raise UsageError(f"cannot write the results: {error}") from None
    return 0
