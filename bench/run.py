"""Measures Plait against Open MPI, MPICH and Gloo, and prints each figure beside its target.

Every call gets a rewritten input and follows a barrier; its time is the slowest rank's. The
libraries take short turns in each round. A time is the median over the rounds, and a ratio is the
median of the rounds' own ratios. To repeat one measurement:

    python bench/run.py --sections two-ranks --ops all_reduce --sizes 1MiB
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from harness import (
    BenchError,
    SkipSectionError,
    healing,
    links,
    network,
    pipeline,
    programs,
    ps,
    pytorch,
    recommender,
    resources,
    speed,
    threads,
    traffic,
)
from harness.build import REPOSITORY
from harness.rows import Row, make_table
from harness.session import MPIS, Session
from rich.console import Console

from plait.bench._measure import RanksFailedError
from plait.bench._plan import OPS, names_from, parse_sizes
from plait.bench._report import describe_host
from plait.cli import positive_int


class Section(NamedTuple):
    title: str
    figure: str
    measure: Callable[..., Iterator[Row]]  # Takes the session, and `options` as keywords.
    options: tuple[str, ...] = ()


SECTIONS = {
    "two-ranks": Section("C++, float32, against the faster MPI", "speed-up", speed.two_ranks),
    "shared": Section("C++, Plait on ctx.empty() buffers", "speed-up", speed.shared_buffers),
    "many-ranks": Section("C++, float32, more ranks", "speed-up", speed.many_ranks),
    "bfloat16": Section("C++, bfloat16's bytes per second over float32's", "ratio", speed.bfloat16),
    "keyed": Section("C++, a cached keyed call against a plain one", "extra µs", speed.keyed),
    "subgroup": Section("C++, forming a subgroup", "ms", speed.subgroup),
    "memory": Section("Peak PSS growth of a rank beyond its buffers", "MiB", resources.memory),
    "wide": Section("What the ranks of a wide host hold", "count", resources.wide_host),
    "waiting": Section("CPU use of a waiting rank", "% of a core", resources.waiting),
    "pool": Section("The pool on 2 threads, against the fastest peer", "speed-up", threads.pool),
    "engine": Section("An empty instruction in one of 16 chains", "speed-up", threads.engine),
    "cluster-sync": Section("Idle ranks, against a barrier", "times as long", threads.cluster_sync),
    "engine-memory": Section("Growth over ten million instructions", "MiB", threads.engine_memory),
    "idle": Section("CPU use of an idle context", "% of a core", threads.idle),
    "torch": Section("torch.distributed, float32, against Gloo", "speed-up", pytorch.against_gloo),
    "torch-bfloat16": Section(
        "torch.distributed, bfloat16 over float32", "ratio", pytorch.bfloat16
    ),
    "async": Section(
        "Asynchronous calls of torch.distributed", "times as long", pytorch.async_calls
    ),
    "deepspeed": Section("ctx.world on tensors, against DeepSpeed", "speed-up", programs.deepspeed),
    "ddp": Section("DDP step of an MLP, against a no-op comm hook", "% longer", pytorch.ddp_step),
    "fsdp": Section("FSDP2 step of a GPT, against the fake backend", "% longer", pytorch.fsdp_step),
    "elastic": Section("Elastic's step of an MLP, against DDP's", "% longer", pytorch.elastic_step),
    "healing": Section(
        "A rank is killed and restarted, beside torchft",
        "figure",
        healing.kills,
        ("kills", "kill_every"),
    ),
    "newcomer": Section("A newcomer's state over 1 Gbit/s", "% of the link", healing.newcomer),
    "guard": Section("What the guard adds, beside DEBUG=DETAIL", "figure", pytorch.guard),
    "decode": Section(
        "A token of tensor-parallel decoding, against the fake backend", "% longer", programs.decode
    ),
    "import": Section("What an installed Plait adds", "ms", programs.import_cost),
    "demo": Section("plait demo", "validation loss", programs.demo, ("text", "steps")),
    "trainer": Section(
        "Hugging Face's Trainer, against Gloo", "figure", programs.trainer, ("model", "steps")
    ),
    "lightning": Section("Lightning, against Gloo", "figure", programs.lightning),
    "ps": Section("Parameter server, against its peers", "figure", ps.against_rpc),
    "ps-variants": Section("Parameter server, other workloads", "figure", ps.variants),
    "ps-growth": Section("Parameter server, a table that grows", "figure", ps.growth),
    "ps-collection": Section(
        "26 tables of 100,000 x 64, against their peers", "figure", recommender.collection
    ),
    "ps-replicas": Section(
        "Parameter server, 2 servers with 2 copies of each row",
        "figure",
        recommender.replicas,
        ("kills",),
    ),
    "tcp": Section("C++, loopback TCP, against Open MPI's", "speed-up", network.against_open_mpi),
    "tcp-torch": Section("torch.distributed, TCP, against Gloo", "speed-up", network.against_gloo),
    "link": Section("all_reduce, 2 hosts of 2 ranks, 1 Gbit/s", "ratio", links.shaped_link),
    "links": Section(
        "Every call on slow links, against the link and Gloo",
        "ratio",
        links.every_call,
        ("links", "layouts"),
    ),
    "tls": Section("PLAIT_TLS=1 on 1 Gbit/s", "ratio", links.encryption),
    "tcp-tls": Section(
        "PLAIT_TLS=1 on loopback, against Gloo in the clear", "speed-up", network.encrypted
    ),
    "compress": Section("all_reduce on 1 Gbit/s, against Gloo", "speed-up", links.compression),
    "compress-demo": Section(
        "The demo's validation loss, against the uncompressed one",
        "thousandths",
        programs.compressed_demo,
        ("text", "steps"),
    ),
    "start": Section("Python ranks start, all_reduce and end", "s", network.large_start),
    "traffic": Section(
        "Simulated traffic between hosts of 8 ranks", "count", traffic.between_hosts, ("simulator",)
    ),
    "pipeline": Section("1F1B step, 2 stages, 16 micro-batches", "speed-up", pipeline.steps),
    "schedules": Section("A step of 4 micro-batches", "share of the time", pipeline.schedules),
    "actors": Section("C++, a chain of 8 actors, against oneTBB", "speed-up", pipeline.hops),
}


def parse_rank_counts(text: str) -> list[int]:
    counts = [positive_int(word) for word in text.split(",")]
    if min(counts) < 2:
        raise argparse.ArgumentTypeError("it takes at least 2 ranks")
    return counts


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    libraries = ["plait", *MPIS]
    add("--sections", type=names_from(list(SECTIONS)), default="all", help=", ".join(SECTIONS))
    add("--libraries", type=names_from(libraries), default="all", help=", ".join(libraries))
    add("--ops", type=names_from(OPS), help=f"in place of each section's own: {', '.join(OPS)}")
    add("--sizes", type=parse_sizes, help="in place of each section's own, such as 8,4KiB,1MiB")
    add("--ranks", type=parse_rank_counts, help="in place of each section's own, such as 2,4")
    for name, choices in (("links", links.LINKS), ("layouts", links.LAYOUTS)):
        names = list(choices)
        add(
            f"--{name}",
            type=names_from(names),
            default="all",
            help=f"for links: {', '.join(names)}",
        )
    add("--rounds", type=positive_int, default=5, help="default: %(default)s")
    add("--json", type=argparse.FileType("w"), metavar="FILE", help="also write every round here")
    for mpi in MPIS:
        add(f"--{mpi}", type=Path, metavar="PREFIX", help="default: install it from conda-forge")
    add("--peers", type=Path, metavar="PREFIX", help="the same for oneTBB, Taskflow, LLVM OpenMP")
    add("--text", type=Path, metavar="FILE", help="for demo, which is skipped without one")
    add("--model", default="distilbert/distilgpt2", help="for trainer: a name or a folder")
    add("--steps", type=positive_int, help="in place of demo's and trainer's own")
    add("--kills", type=positive_int, default=3, help="for healing, ps-replicas; default: 3")
    add("--kill-every", type=positive_int, default=10, metavar="SECONDS", help="default: 10")
    add("--simulator", type=Path, metavar="FILE", help="for traffic; default: build simulator_test")
    add("--build-dir", type=Path, default=REPOSITORY / "build/bench", help="default: build/bench")
    add("--build-only", action="store_true", help="build the programs and measure nothing")
    return parser.parse_args()


def run_sections(args: argparse.Namespace, session: Session, found: dict[str, list[Row]]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
    skipped = []
    for name in args.sections:
        section = SECTIONS[name]
        rows = found[name] = []
        options = {option: getattr(args, option) for option in section.options}
        try:
            for row in section.measure(session, **options):
                rows.append(row)
        except SkipSectionError as error:
            print(f"bench: skipping {name}: {error}", file=sys.stderr)
            skipped.append(name)
        finally:
            if rows:
                console.print(make_table(f"{name}: {section.title}", section.figure, rows))
    targets_met = [row.met for rows in found.values() for row in rows if row.met is not None]
    console.print(f"{sum(targets_met)} of {len(targets_met)} targets met.")
    if skipped:
        console.print(f"Skipped: {', '.join(skipped)}.")


def main() -> int:
    args = parse_arguments()
    prefixes = {mpi: getattr(args, mpi) for mpi in MPIS}
    filters = (args.libraries, args.ops, args.sizes, args.ranks)
    session = Session(*filters, args.rounds, args.build_dir.resolve(), prefixes, args.peers)
    found: dict[str, list[Row]] = {}
    try:
        if args.build_only:
            for library in args.libraries:
                session.program(library)
        else:
            run_sections(args, session, found)
    except (BenchError, RanksFailedError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        if args.json:
            sections = {
                name: [asdict(row) | {"value": row.value, "met": row.met} for row in rows]
                for name, rows in found.items()
            }
            with args.json:
                json.dump({"host": describe_host(), "sections": sections}, args.json, indent=2)
    return 0


if __name__ == "__main__":
    sys.exit(main())
