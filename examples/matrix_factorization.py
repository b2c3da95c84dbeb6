"""Biased matrix factorisation of a ratings file. Prints the error on a held-out tenth.

python examples/matrix_factorization.py ratings.csv
plait run -n 4 python examples/matrix_factorization.py ratings.csv --servers 1

A row has a user, an item and a rating; ids are any text. The columns are found by their headings,
or else are the first three. --user, --item and --rating choose others. CleverCSV finds the
separator: `pip install clevercsv`.
"""

import argparse
import itertools
import math
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import clevercsv
import torch
from torch import Tensor, nn

import plait.ps
from plait.torch import Embedding

BATCH = 1024  # Ratings for each worker.
MIN_RATINGS = 10
MAX_RATING = 1e8  # Larger numbers are times.
TITLE_ROWS = 20  # How far down the header may be.
HEADINGS = {
    "user": "user|customer|reviewer|^uid$",
    "item": "item|movie|product|book|isbn|^iid$",
    "rating": "rating|score|stars",
}
NOT_RATINGS = "time|date|id$|^ts$"
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")

Cells = list[str]
Choices = dict[str, str | None]  # The options --user, --item and --rating.


class Ratings(NamedTuple):
    users: Tensor
    items: Tensor
    values: Tensor
    columns: str  # Which columns were read, in words.


class BadFileError(Exception):
    pass


def parse_rating(cell: str) -> float | None:
    # A comma is a decimal mark, unless it could be a thousands separator.
    cell = cell if re.fullmatch(r".*,\d{3}", cell) else cell.replace(",", ".")
    return float(cell) if NUMBER.fullmatch(cell) and abs(float(cell)) < 1e30 else None


def is_comment(cells: Cells) -> bool:
    """An id may start with "#" too, but not with "# "."""
    return bool(re.match(r"#(\s|$)", cells[0])) or (cells[0][:1] == "#" and len(cells) < 3)


def places_of(role: str, header: Cells, choice: str | None) -> list[int]:
    """The columns that could hold the role. "user_id" ranks before "user_age"."""
    words = HEADINGS[role]
    patterns = [rf"\W*({words})[\W_]*id", rf"\W*({words})s?", rf".*({words}).*"]
    for pattern in [re.escape(choice)] if choice else patterns:
        if found := [at for at, cell in enumerate(header) if re.fullmatch(pattern, cell, re.I)]:
            return found
    return []


def find_columns(
    rows: list[Cells], is_header: bool, choices: Choices
) -> tuple[dict[str, int], str]:
    """The place of each role in a row, and the same in words."""
    first = rows[0]
    judged = [first] if is_header else [cells for cells in rows if len(cells) == len(first)]
    # "::" leaves empty columns, which are not counted.
    filled = [at for at, column in enumerate(zip(*judged, strict=True)) if any(column)]
    if not is_header and len(filled) > 2 and filled[1] - filled[0] != filled[2] - filled[1]:
        raise BadFileError(f"a column is empty, or an id holds a part of the separator: {first}")
    usual = dict(zip(HEADINGS, filled, strict=False))
    columns: dict[str, int] = {}
    for role in ("rating", "user", "item"):  # In this order, "Book-Rating" is no item.
        choice = choices.get(role)
        found = places_of(role, first, choice) if is_header else []
        if choice and choice.isdecimal():
            found = filled[int(choice) - 1 : int(choice)]
        elif not choice and not found and role in usual:
            is_reordered = any(
                at != usual.get(r) and not choices.get(r) for r, at in columns.items()
            )
            is_no_rating = role == "rating" and re.search(NOT_RATINGS, first[usual[role]], re.I)
            found = [] if is_reordered or is_no_rating else [usual[role]]
        found = [at for at in found if at not in columns.values()]
        if len(found) != 1:
            cause = "several columns could hold" if found else "no column holds"
            advice = f"give --{role} a heading or a number. The columns are"
            raise BadFileError(f"{cause} the {role}; {advice} {[first[at] for at in filled]}")
        columns[role] = found[0]
    names = [
        f"{role} is column {filled.index(at) + 1}" + (f" ({first[at]!r})" if is_header else "")
        for role, at in sorted(columns.items(), key=lambda pair: pair[1])
    ]
    return columns, ", ".join(names)


def find_table(top: list[Cells], choices: Choices) -> tuple[int, bool]:
    """The table's first row, below any titles and comments, and whether that is a header."""
    wordy = [all(parse_rating(cell) is None for cell in cells) for cells in top]
    if top and top[0] in (["0", "1", "2"], ["", "0", "1", "2"]):  # As pandas heads bare columns.
        wordy[0] = True
    for at, cells in reversed(list(enumerate(top))):
        found = [places_of(role, cells, choices.get(role)) for role in HEADINGS]
        if wordy[at] and all(found) and len(set().union(*found)) >= 3:
            return at, True
    for at, cells in enumerate(top):
        if not is_comment(cells) and sum(map(bool, cells)) >= (3 if wordy[at] else 2):
            return at, wordy[at]
    raise BadFileError("it has no rows with a user, an item and a rating")


def parse_ratings(table: Iterator[Cells], choices: Choices) -> Ratings:
    stripped = ([cell.lstrip("\ufeff").strip() for cell in row] for row in table)
    rows = ((number, cells) for number, cells in enumerate(stripped, 1) if any(cells))
    top = list(itertools.islice(rows, TITLE_ROWS))
    start, is_header = find_table([cells for _, cells in top], choices)
    first = top[start][1]
    columns, description = find_columns([cells for _, cells in top[start:]], is_header, choices)
    needed = max(columns.values()) + 1
    users, items, ratings = [], [], array("f")
    for number, cells in itertools.chain(top[start + is_header :], rows):
        if is_comment(cells):
            continue
        if len(cells) < needed or any(cells[len(first) :]):
            advice = "; to heed its quotes, give --separator" if '"' in "".join(cells) else ""
            raise BadFileError(
                f"row {number} has {len(cells)} cells, not {len(first)}: {cells}{advice}"
            )
        user, item, cell = (cells[columns[role]] for role in HEADINGS)
        if (rating := parse_rating(cell)) is None:
            raise BadFileError(f"row {number}: the rating {cell!r} is not a plain number")
        if not user or not item:
            raise BadFileError(f"row {number} lacks its user or its item")
        users.append(sys.intern(unicodedata.normalize("NFC", user)))
        items.append(sys.intern(unicodedata.normalize("NFC", item)))
        ratings.append(rating)
    if len(ratings) < MIN_RATINGS:
        raise BadFileError(f"it has {len(ratings)} ratings, and {MIN_RATINGS} are the least")
    if min(ratings) > MAX_RATING and not choices.get("rating"):
        raise BadFileError(f"{description}, but the ratings look like times; give --rating")
    if len(set(users)) == len(users) and not choices.get("user"):
        raise BadFileError(
            f"{description}, but no user comes twice, as in row numbers; give --user"
        )
    # Tables take any int64, so ids need no dictionary.
    keys = (torch.as_tensor(plait.ps.hash_keys(ids)) for ids in (users, items))
    return Ratings(*keys, torch.frombuffer(ratings, dtype=torch.float32), description)


def read_ratings(path: Path, encoding: str, separator: str | None, choices: Choices) -> Ratings:
    dialect = clevercsv.dialect.SimpleDialect(separator, '"', "") if separator else None
    try:
        table = clevercsv.stream_table(path, dialect, encoding, num_chars=20_000)
        return parse_ratings(table, choices)
    except UnicodeError as error:
        sys.exit(f"cannot read {path}: {error}; unpack it, or name its encoding with --encoding")
    except clevercsv.exceptions.NoDetectionResult:
        sys.exit(f"cannot read {path}: its separator is unclear; give --separator")
    except (OSError, LookupError, ValueError, clevercsv.Error, BadFileError) as error:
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
    choices = {role: getattr(args, role) for role in HEADINGS}
    users, items, ratings, columns = read_ratings(
        args.ratings, args.encoding, args.separator, choices
    )
    generator = torch.Generator().manual_seed(0)  # All workers split and shuffle alike.
    order = torch.randperm(len(ratings), generator=generator)
    held_out, training = order[: len(order) // 10], order[len(order) // 10 :]
    mean, scale = ratings[training].mean(), ratings[training].std().clamp(min=1e-6)
    targets = (ratings - mean) / scale  # So that the same settings suit any range of ratings.

    def report(what: str, predictions: Tensor) -> None:
        error = (predictions - targets[held_out]).square().mean().sqrt() * scale
        print(f"{what}: held-out RMSE {error:.4f}", flush=True)

    if job.is_first_worker:
        print(columns)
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
    for role in HEADINGS:
        parser.add_argument(f"--{role}", metavar="COLUMN", help="its heading, or its number from 1")
    parser.add_argument("--separator", help="one character; default: guessed, with the quotes")
    parser.add_argument("--encoding", default="utf-8-sig", help="default: %(default)s")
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
