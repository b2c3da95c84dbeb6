"""`plait inspect`: lists and verifies a checkpoint of the parameter server."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from plait import _core
from plait._errors import Error, quote
from plait._text import counted, printable
from plait.cli import UsageError
from plait.ps._options import DTYPES
from plait.ps._progress import reporter
from plait.ps._saved_state import name_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="what job.save() has written")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")


def _examine(folder: str) -> dict[str, Any]:
    try:
        with reporter(None, "Verifying") as report:
            found = _core.PsCheckpoint.inspect(os.fsencode(folder), report)
    except Error as error:
        return {"problems": [quote(error)]}
    version, steps, deltas, size, tables, state, problems = found
    return {
        "version": version,
        "steps": steps,
        "deltas": deltas,
        "bytes": size,
        "tables": [_table(*table) for table in tables],
        "state": [{"name": name_text(name), "bytes": size} for name, size in state],
        "problems": [name_text(problem) for problem in problems],
    }


def _table(info: Any, options: str, lr: float | None, updates: int, size: int) -> dict[str, Any]:
    name, dim, dense_rows, weight_type, rows = info
    return {
        "name": name_text(name),
        "rows": rows,
        "dim": dim,
        "dtype": DTYPES[weight_type],
        "dense": dense_rows is not None,
        "options": options,
        "lr": lr,
        "updates": updates,
        "bytes": size,
    }


def _lines(found: dict[str, Any]) -> list[str]:
    lines = []
    if "version" in found:
        lines.append(
            f"Step {found['steps']:,}: a full save and {counted(found['deltas'], 'delta')}, "
            f"{decimal(found['bytes'])}, format version {found['version']}"
        )
    for table in found.get("tables", ()):
        rate = "" if table["lr"] is None else f", lr now {table['lr']:g}"
        lines += [
            f"Table {table['name']!r}: {counted(table['rows'], 'row')}, {decimal(table['bytes'])}, "
            f"{counted(table['updates'], 'update')}{rate}",
            f"  {table['options']}",
        ]
    lines += [
        f"State {each['name']!r}: {decimal(each['bytes'])}" for each in found.get("state", ())
    ]
    return lines + ([f"FAIL {text}" for text in found["problems"]] or ["All checksums are right."])


def run(args: argparse.Namespace) -> int:
    if not args.folder or not Path(args.folder).is_dir():
        raise UsageError(f"{args.folder!r} is not a folder")
    found = _examine(args.folder)
    text = json.dumps(found) if args.json else "\n".join(map(printable, _lines(found)))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 1 if found["problems"] else 0
