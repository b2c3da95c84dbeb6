"""plait.ps.open(): a checkpoint's rows in this process, for reading."""

from collections.abc import Mapping
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._checks import integer
from plait._errors import ArgumentError
from plait.ps._arguments import PathLike, all_keys, array, is_tensor, number, path_bytes
from plait.ps._options import DTYPES, Initializer, flatten
from plait.ps._progress import ProgressOption, reporter
from plait.ps._saved_state import SavedState, name_bytes, name_text
from plait.ps._table import shaped_rows


class ReadOnlyTable:
    """A table of a ReadOnlyCheckpoint, in whichever version is in service. len() counts its rows.

    Attributes:
        name: Its name in the checkpoint.
        checkpoint: The ReadOnlyCheckpoint that holds it.
    """

    __module__ = "plait.ps"

    def __init__(self, checkpoint: "ReadOnlyCheckpoint", name: str) -> None:
        self.checkpoint = checkpoint
        self.name = name

    @property
    def dim(self) -> int:
        """The floats of a row."""
        return self._info()[1]

    @property
    def rows(self) -> int | None:
        """Their number if the table is dense, else None."""
        return self._info()[2]

    @property
    def dtype(self) -> str:
        """How the weights are held: "float32" or "bfloat16". Pulls give float32."""
        return DTYPES[self._info()[3]]

    def pull(self, keys: Any = None, *, create: bool = False) -> Any:
        """As Table.pull(keys, create=False): unknown keys give their initial rows."""
        if create:
            raise ArgumentError(f"plait: table {self.name!r} is read-only, so it creates no rows")
        return self.checkpoint.pull({self.name: keys})[self.name]

    def __len__(self) -> int:
        return self._info()[4]

    def __bool__(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        is_table = isinstance(other, ReadOnlyTable)
        return is_table and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.checkpoint, self.name))

    def __deepcopy__(self, _: object) -> "ReadOnlyTable":
        return self  # A copy of a model shares the table.

    def __repr__(self) -> str:
        return f"<plait.ps.ReadOnlyTable {self.name!r}>"

    def _info(self) -> tuple[bytes, int, int | None, int, int]:
        return self.checkpoint._native.table(name_bytes(self.name))


class ReadOnlyCheckpoint:
    """A checkpoint's weights and state in this process's memory. plait.ps.open() makes it.

    Any thread may use it. Leaving a `with` block closes it, and so does dropping it and its tables.
    """

    __module__ = "plait.ps"

    def __init__(self, native: _core.PsCheckpoint) -> None:
        self._native = native
        self._state: SavedState | None = None

    @property
    def tables(self) -> dict[str, ReadOnlyTable]:
        """The tables of the version in service, by name."""
        names = (name_text(info[0]) for info in self._native.tables())
        return {name: ReadOnlyTable(self, name) for name in names}

    def __getitem__(self, name: str) -> ReadOnlyTable:
        tables = self.tables
        if name not in tables:
            raise KeyError(f"the checkpoint has no table {name!r}, only {list(tables)}")
        return tables[name]

    def __contains__(self, name: object) -> bool:
        return name in self.tables

    @property
    def state(self) -> SavedState:
        """The values that were saved with this version. Each version gives another object."""
        native, state = self._native.state(), self._state
        if state is None or not native.is_same(state._native):
            state = self._state = SavedState(native)
        return state

    @property
    def steps(self) -> int:
        """The training steps that were complete when this version was saved."""
        return self._native.steps()

    def pull(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """Takes keys by table, and returns their rows by table, all from one version."""
        if not isinstance(keys, Mapping):
            raise ArgumentError(f"plait: keys must be a dict by table, not a {type(keys).__name__}")
        checked = [self._keys(name, given) for name, given in keys.items()]
        pulled = self._native.pull([name_bytes(name) for name in keys], checked)
        return {
            name: shaped_rows(rows, (*each.shape, dim), is_tensor(given))
            for (name, given), each, (rows, dim) in zip(keys.items(), checked, pulled, strict=True)
        }

    def refresh(self, *, progress: ProgressOption = False) -> bool:
        """Takes up the folder's latest save, and returns whether that is a new one.

        Other threads may pull meanwhile. If it raises, the old version stays in service.
        """
        with reporter(progress, "Reading") as report:
            return self._native.refresh(report)

    def close(self) -> None:
        """Stops following and frees the rows. Later calls raise CancelledError."""
        self._native.close()
        self._state = None

    def __enter__(self) -> "ReadOnlyCheckpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keys(self, name: str, keys: Any) -> NDArray[np.int64]:
        if not isinstance(name, str):
            raise ArgumentError(f"plait: a table's name must be text, not {name!r}")
        if keys is not None:
            return array(f"the keys of table {name!r}", keys, np.int64)
        return all_keys(name, ReadOnlyTable(self, name).rows)


def open(  # noqa: A001
    path: PathLike,
    *,
    follow: bool = False,
    interval: float = 1.0,
    init: Mapping[str, Initializer | tuple[Initializer, int]] | None = None,
    progress: ProgressOption = None,
) -> ReadOnlyCheckpoint:
    """Reads a checkpoint's weights into this process, without a job or the optimisers' state.

    Args:
        path: The folder that Job.save() has written.
        follow: A thread calls refresh() again and again, and warns if that fails.
        interval: The seconds between those calls.
        init: By table, an initialiser or a pair of one and a seed, in place of the saved ones.
            Format version 1 saved none, so that without this a pull of an unknown key raises.
        progress: As for Job.save().
    """
    if not isinstance(init, Mapping | None) or not all(isinstance(n, str) for n in init or ()):
        raise ArgumentError(f"plait: init must be a dict by table's name, not {init!r}")
    initial_rows = []
    for name, given in (init or {}).items():
        kind, seed = given if isinstance(given, tuple) and len(given) == 2 else (given, 0)
        choice = flatten("init", kind, get_args(Initializer))
        initial_rows.append((name_bytes(name), choice, integer("seed", seed)))
    options = (path_bytes(path), bool(follow), number("interval", interval), initial_rows)
    with reporter(progress, "Reading") as report:
        return ReadOnlyCheckpoint(_core.PsCheckpoint.open(*options, report))
