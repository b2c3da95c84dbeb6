"""Biased matrix factorisation of a ratings file. Prints the error on a held-out tenth.

python examples/matrix_factorization.py ratings.csv
plait run -n 4 python examples/matrix_factorization.py ratings.csv --servers 1

A line has a user, an item and a rating, separated by commas, tabs, semicolons or "::". Further
columns are ignored. Ids are any text. A header is optional, and may put the columns in any order.
"""

import argparse
import csv
import hashlib
import itertools
import math
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import plait.ps
from plait.torch import Embedding

BATCH = 1024  # Ratings for each worker.
MIN_RATINGS = 10
SEPARATORS = ("\t", "::", ";", ",")
HEADINGS = ("user|customer|reviewer", "item|movie|product|book|isbn", "rating|score|stars")
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


class BadFileError(Exception):
    pass


def split_lines(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Gives each row that is not empty, with its line number."""
    lines, ahead = itertools.tee(line.removeprefix("\ufeff") for line in lines)
    first = re.sub('"[^"]*"', "", next((line for line in ahead if line.strip()), ""))
    del ahead
    separator = next((each for each in SEPARATORS if first.count(each) >= 2), ",")
    if separator == "::":
        lines, separator = (line.replace("::", "\x1f") for line in lines), "\x1f"
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise BadFileError(f"line {reader.line_num}: {error}") from None


def parse_rating(cell: str) -> float | None:
    # A comma is a decimal mark, unless it could be a thousands separator.
    cell = cell if re.fullmatch(r".*,\d{3}", cell) else cell.replace(",", ".")
    return float(cell) if NUMBER.fullmatch(cell) and abs(float(cell)) < 1e30 else None


def find_columns(header: list[str]) -> list[int]:
    """The columns of user, item and rating: by their headings if possible, else the first three."""
    matches = [
        [place for place, cell in enumerate(header) if re.search(words, cell, re.IGNORECASE)]
        for words in HEADINGS
    ]
    for choice in itertools.product(*matches):
        if len(set(choice)) == 3:
            return list(choice)
    if not header[0] or (matches[2] and 2 not in matches[2]):
        raise BadFileError(f"name the columns user, item and rating; the header has {header}")
    return [0, 1, 2]


def key_of(name: str) -> int:
    """Tables take any int64, so ids need no dictionary."""
    digest = hashlib.blake2b(unicodedata.normalize("NFC", name).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def parse_ratings(lines: Iterable[str]) -> tuple[Tensor, Tensor, Tensor]:
    users, items, ratings = array("q"), array("q"), array("f")
    columns, width = [0, 1, 2], 0
    for number, cells in split_lines(lines):
        if len(cells) <= max(columns) or any(cells[width or len(cells) :]):
            wanted = width or "user, item and rating"
            raise BadFileError(f"line {number} has {len(cells)} columns, not {wanted}: {cells}")
        is_first, width = not width, width or len(cells)
        user, item, cell = (cells[column] for column in columns)
        rating = parse_rating(cell)
        if is_first and rating is None and not any(map(NUMBER.fullmatch, cells)):
            columns = find_columns(cells)
        elif rating is None:
            raise BadFileError(f"line {number}: the rating {cell!r} is not a plain number")
        elif not user or not item:
            raise BadFileError(f"line {number} lacks its user or its item")
        else:
            users.append(key_of(user))
            items.append(key_of(item))
            ratings.append(rating)
    if len(ratings) < MIN_RATINGS:
        raise BadFileError(f"it has {len(ratings)} ratings, and {MIN_RATINGS} are the least")
    return (
        torch.frombuffer(users, dtype=torch.int64),
        torch.frombuffer(items, dtype=torch.int64),
        torch.frombuffer(ratings, dtype=torch.float32),
    )


def read_ratings(path: Path, encoding: str) -> tuple[Tensor, Tensor, Tensor]:
    try:
        with path.open(encoding=encoding, newline="") as lines:
            return parse_ratings(lines)
    except UnicodeError as error:
        sys.exit(f"cannot read {path}: {error}; name its encoding with --encoding")
    except (OSError, LookupError, BadFileError) as error:
        sys.exit(f"cannot read {path}: {error}")


class Model(nn.Module):
    """A row holds an id's bias and factors. Rows start near zero, which suits unseen ids."""

    def __init__(self, job: plait.ps.Job, factors: int, lr: float) -> None:
        super().__init__()
        self.users, self.items = (
            Embedding(job.table(name, 1 + factors, optimizer=plait.ps.Adagrad(lr)))
            for name in ("users", "items")
        )

    def forward(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """The predictions, and the squared norms of the rows behind them."""
        user, item = self.users(users), self.items(items)
        prediction = user[:, 0] + item[:, 0] + (user[:, 1:] * item[:, 1:]).sum(dim=1)
        return prediction, user.square().sum(dim=1) + item.square().sum(dim=1)


def train(job: plait.ps.Job, args: argparse.Namespace) -> None:
    users, items, ratings = read_ratings(args.ratings, args.encoding)
    generator = torch.Generator().manual_seed(0)  # All workers split and shuffle alike.
    order = torch.randperm(len(ratings), generator=generator)
    held_out, training = order[: len(order) // 10], order[len(order) // 10 :]
    mean, scale = ratings[training].mean(), ratings[training].std().clamp(min=1e-6)
    targets = (ratings - mean) / scale  # So that the same settings suit any range of ratings.

    def report(what: str, predictions: Tensor) -> None:
        error = (predictions - targets[held_out]).square().mean().sqrt() * scale
        print(f"{what}: held-out RMSE {error:.4f}", flush=True)

    if job.is_first_worker:
        counts = (len(ratings), len(users.unique()), len(items.unique()))
        print("{} ratings by {} users of {} items".format(*counts), f"with the mean {mean:.4f}")
        report("the mean", torch.zeros(()))
    model = Model(job, args.factors, args.lr)
    batches = math.ceil(len(training) / (BATCH * job.num_workers))
    for epoch in range(args.epochs):
        model.train()
        for batch in training[torch.randperm(len(training), generator=generator)].chunk(batches):
            own = batch[job.index :: job.num_workers]
            prediction, norms = model(users[own], items[own])
            ((prediction - targets[own]).square() + args.regularization * norms).sum().backward()
            job.step()
        if job.is_first_worker:
            report(f"epoch {epoch + 1}", model.eval()(users[held_out], items[held_out])[0])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--encoding", default="utf-8", help="default: %(default)s")
    parser.add_argument("--factors", type=int, default=32, help="default: %(default)s")
    parser.add_argument("--epochs", type=int, default=15, help="default: %(default)s")
    parser.add_argument("--lr", type=float, default=0.05, help="default: %(default)s")
    parser.add_argument("--regularization", type=float, default=0.08, help="default: %(default)s")
    parser.add_argument("--servers", type=int, help="default: every rank serves and works")
    args = parser.parse_args()

    layout = "colocated" if args.servers is None else "block"
    with plait.ps.init(servers=args.servers, layout=layout) as job:
        if job.is_server:
            job.serve()
        if job.is_worker:
            train(job, args)


if __name__ == "__main__":
    main()
