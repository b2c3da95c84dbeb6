"""Trains a DLRM, which predicts clicks from 13 counts and 26 categories. Prints the held-out AUC.

python examples/dlrm.py
plait run -n 4 python examples/dlrm.py train.txt --servers 2
plait run --restart -n 4 python examples/dlrm.py day_0.gz --servers 2 --replicas 2 --checkpoint run

The file has Criteo's columns: a label, the counts and the categories, of which any but the label
may be empty. DuckDB reads it: `pip install duckdb`. Without a file the data is synthetic.
"""

import argparse
import math
import sys
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import torch
from rich.progress import track
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import plait.ps
import plait.torch

COUNTS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]
DIM = 16
SYNTHETIC_SAMPLES = 200_000


class Samples(NamedTuple):
    labels: Tensor  # [samples]
    counts: Tensor  # [samples, 13]
    keys: Tensor  # [samples, 26]


def read_samples(path: Path, limit: int | None) -> Samples:
    columns = dict.fromkeys(["label", *COUNTS], "FLOAT") | dict.fromkeys(CATEGORIES, "TEXT")
    # DuckDB numbers every bad line only in its table of rejects, which a LIMIT leaves empty.
    query = "FROM read_csv(?, columns = ?, store_rejects = ?) LIMIT ?"
    rejects = "SELECT line, error_message FROM reject_errors ORDER BY line"
    parts = []
    try:
        table = duckdb.connect().execute(query, [str(path), columns, not limit, limit])
        while rows := table.fetchmany(50_000):
            cells = list(zip(*rows, strict=True))
            numbers = np.array(cells[:14], np.float32).T  # An empty cell becomes NaN.
            # Tables take any int64, so categories need no dictionary. "Empty" is one of them.
            keys = [plait.ps.hash_keys([name or "" for name in column]) for column in cells[14:]]
            parts.append((numbers[:, 0], np.nan_to_num(numbers[:, 1:]), np.stack(keys, axis=1)))
        if not limit and (bad := table.execute(rejects).fetchone()):
            sys.exit(f"cannot read {path}: line {bad[0]}: {bad[1]}")
    except duckdb.Error as error:
        sys.exit(f"cannot read {path} as 40 columns of UTF-8 text: {str(error).splitlines()[0]}")
    if not parts:
        sys.exit(f"{path} has no samples")
    samples = Samples(
        *(torch.from_numpy(np.concatenate(each)) for each in zip(*parts, strict=True))
    )
    if len(wrong := np.flatnonzero(~np.isin(samples.labels, [0, 1]))):
        sys.exit(f"cannot read {path}: the label of sample {wrong[0] + 1} is neither 0 nor 1")
    return samples


def make_samples(size: int) -> Samples:
    """Every category has an effect on the click, and so have the first counts."""
    random = np.random.default_rng(0)
    counts = random.geometric(0.1, (size, len(COUNTS))).astype(np.float32) - 1
    logits = np.log1p(counts[:, 0]) / 2 - np.log1p(counts[:, 1]) / 2 - 1.5
    keys = []
    for kinds in np.geomspace(4, 10_000, len(CATEGORIES)).astype(int):
        ids = (kinds ** random.random(size)).astype(int)  # Few are common, and many are rare.
        logits += random.normal(0, 0.4, kinds)[ids]
        keys.append(plait.ps.hash_keys([f"{number:08x}" for number in range(kinds)])[ids])
    labels = (random.logistic(size=size) < logits).astype(np.float32)
    return Samples(*map(torch.from_numpy, (labels, counts, np.stack(keys, axis=1))))


def features_of(keys: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Each feature's ids and offsets, as for nn.EmbeddingBag. In this data a bag has one id."""
    offsets = torch.arange(len(keys))
    return {name: (ids, offsets) for name, ids in zip(CATEGORIES, keys.T.contiguous(), strict=True)}


class Dlrm(nn.Module):
    def __init__(self, job: plait.ps.Job, lr: float) -> None:
        super().__init__()
        optimizer = plait.ps.RowwiseAdagrad(lr)
        tables = {name: job.table(name, DIM, optimizer=optimizer) for name in CATEGORIES}
        self.embeddings = plait.torch.EmbeddingBagCollection(tables, mode="sum")
        self.bottom = nn.Sequential(
            nn.Linear(len(COUNTS), 64), nn.ReLU(), nn.Linear(64, DIM), nn.ReLU()
        )
        self.pairs = tuple(torch.triu_indices(1 + len(tables), 1 + len(tables), offset=1))
        self.top = nn.Sequential(
            nn.Linear(DIM + len(self.pairs[0]), 128),
            nn.ReLU(),
            nn.Linear(128, 64),
            nn.ReLU(),
            nn.Linear(64, 1),
        )

    def forward(self, counts: Tensor, keys: Tensor) -> Tensor:
        """The logit of a click, from the dot products of all pairs of features."""
        dense = self.bottom(counts.clamp(min=0).log1p())
        sparse = self.embeddings(features_of(keys)).values()
        vectors = torch.cat([dense, sparse], dim=1).unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


def auc(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click scores above another sample. A tie counts half."""
    clicks, others = scores[labels == 1], scores[labels == 0].sort().values
    below = torch.searchsorted(others, clicks) + torch.searchsorted(others, clicks, right=True)
    return (below.double().mean() / (2 * len(others))).item()


def train(job: plait.ps.Job, args: argparse.Namespace) -> None:
    labels, counts, keys = (
        read_samples(args.file, args.samples)
        if args.file
        else make_samples(args.samples or SYNTHETIC_SAMPLES)
    )
    cut = len(labels) * 9 // 10  # The last tenth is held out: Criteo's files are in order of time.
    batches = math.ceil(cut / args.batch)
    if not batches or cut // batches < job.num_workers:
        sys.exit(
            f"a batch has fewer samples than the job has workers; there are {len(labels)} in all"
        )
    if labels[cut:].min() == labels[cut:].max():
        sys.exit("the last tenth of the samples is held out, but has only one label; shuffle them")
    steps = args.epochs * batches

    def own_samples(step: int) -> slice:
        batch = step % batches
        return slice(
            cut * batch // batches + job.index, cut * (batch + 1) // batches, job.num_workers
        )

    torch.manual_seed(0)
    model = Dlrm(job, args.lr)
    optimizer = torch.optim.Adam(model.parameters(), lr=args.dense_lr)
    state = {"model": model, "optimizer": optimizer}
    if args.checkpoint and (args.checkpoint / "checkpoint.plait").exists():
        job.load(args.checkpoint, state=state, strict=True)
        if job.is_first_worker:
            print(f"resumed after step {job.steps}")
    parallel = DistributedDataParallel(
        model, process_group=plait.torch.process_group(job.worker_group)
    )

    for step in track(range(job.steps, steps), "training", disable=not job.is_first_worker):
        own = own_samples(step)
        logits = parallel(counts[own], keys[own])
        if step + 1 < steps:  # The next rows travel during the backward pass.
            model.embeddings.prefetch(features_of(keys[own_samples(step + 1)]))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels[own])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        job.step()
        if job.steps % args.every == 0 or job.steps == steps:
            if args.checkpoint:
                job.save(args.checkpoint, state=state)  # One commit for tables and dense state.
            if job.is_first_worker:
                print(f"step {job.steps}/{steps}: loss {loss.item():.4f}", flush=True)

    if job.is_first_worker:
        held_out = zip(counts[cut:].split(args.batch), keys[cut:].split(args.batch), strict=True)
        with torch.no_grad():
            scores = torch.cat([model(*batch) for batch in held_out])
        print(f"held-out AUC {auc(scores, labels[cut:]):.6f}, on {len(scores)} samples")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="plain or gzip; default: synthetic samples")
    add("--samples", type=positive, help="use only this many; each worker holds 264 bytes of each")
    add("--epochs", type=positive, default=1, help="default: %(default)s")
    add("--batch", type=positive, default=512, help="of all workers together; default: %(default)s")
    add("--lr", type=float, default=0.05, help="of the tables; default: %(default)s")
    add("--dense-lr", type=float, default=0.002, help="of the MLPs; default: %(default)s")
    add("--servers", type=positive, help="default: every rank serves and works")
    add("--replicas", type=positive, default=1, help="copies of each row; default: %(default)s")
    add("--checkpoint", type=Path, metavar="FOLDER", help="where to save, and to resume from")
    add(
        "--every",
        type=positive,
        default=100,
        metavar="STEPS",
        help="between reports and saves; default: 100",
    )
    args = parser.parse_args()

    layout = "colocated" if args.servers is None else "block"
    with plait.ps.init(servers=args.servers, replicas=args.replicas, layout=layout) as job:
        if job.is_server:
            job.serve()
        if job.is_worker:
            train(job, args)


if __name__ == "__main__":
    main()
