"""A worker's handle to a table."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait import _core
from plait._errors import ArgumentError
from plait.ps._arguments import (
    PathLike,
    all_keys,
    array,
    is_tensor,
    number,
    optional_integer,
    path_bytes,
)
from plait.ps._progress import ProgressOption, reporter

_Batch = tuple[NDArray[np.int64], NDArray[np.float32]]


def shaped_rows(rows: NDArray[np.float32], shape: tuple[int, ...], as_tensor: bool) -> Any:
    rows = rows.reshape(shape)
    return sys.modules["torch"].from_numpy(rows) if as_tensor else rows


class Prefetch:
    """Rows that are on their way. Table.prefetch() makes it."""

    __module__ = "plait.ps"

    def __init__(self, native: _core.PsPrefetch, shape: tuple[int, ...], as_tensor: bool) -> None:
        self._native = native
        self._shape = shape
        self._as_tensor = as_tensor

    def wait(self) -> Any:
        """Returns the rows, once. In sync mode they are those of the last step completed by now."""
        return shaped_rows(self._native.wait(), self._shape, self._as_tensor)


class Table:
    """Rows of float32 under int64 keys. Job.table() makes it, and len() counts its rows.

    Attributes:
        name: Its name in the job.
        dim: The floats of a row.
        rows: Their number if the table is dense, else None.
        dtype: How the servers store weights: "float32" or "bfloat16".
    """

    __module__ = "plait.ps"

    def __init__(
        self,
        native: _core.PsTable,
        name: str,
        dim: int,
        rows: int | None,
        job: Any,
        dtype: str,
    ) -> None:
        self._native = native
        self.name = name
        self.dim = dim
        self.rows = rows
        self.dtype = dtype
        self._job = job
        self._deferred: list[Any] | None = None  # Takes the layers' gradients in a pipeline's step.

    def pull(self, keys: Any = None, *, create: bool = True) -> Any:
        """Returns the rows of `keys`, in the shape `keys.shape + (dim,)`.

        Args:
            keys: Integers, in any shape and with repeats. For a torch tensor the rows are one too,
                and else a NumPy array. None means all rows of a dense table.
            create: If false, nothing is stored or counted. Unknown keys give their initial rows.
        """
        checked = self._keys(keys)
        rows = self._native.pull(checked, bool(create))
        return shaped_rows(rows, (*checked.shape, self.dim), is_tensor(keys))

    def prefetch(self, keys: Any = None, *, create: bool = True) -> Prefetch:
        """Starts a pull and returns at once.

        Example:
            >>> upcoming = table.prefetch(next_keys)
            >>> table.push(keys, gradients); job.step()
            >>> rows = upcoming.wait()
        """
        checked = self._keys(keys)
        native = self._native.prefetch(checked, bool(create))
        return Prefetch(native, (*checked.shape, self.dim), is_tensor(keys))

    def push(self, keys: Any, gradients: Any) -> None:
        """Sends float32 gradients in the shape that pull(keys) has. Repeated keys' are summed.

        It copies them, and waits for the servers only if they are far behind.

        Raises:
            ArgumentError: A type or shape is wrong, or a value is not finite. Nothing was sent.
        """
        self._native.push(*self._batch(keys, gradients))

    def discard(self) -> None:
        """Job.discard() for this table alone."""
        self._native.discard()
        self._job._waiting.forget(self)

    def scale_gradients(self, factor: float) -> None:
        """Multiplies this worker's gradients that wait for its next step."""
        self._native.scale_gradients(number("factor", factor))

    @property
    def lr(self) -> float:
        """The learning rate. Setting it changes it for all workers, from the open step on."""
        return self._native.lr()

    @lr.setter
    def lr(self, lr: float) -> None:
        self._native.set_lr(number("lr", lr))

    def evict(self, *, max_age: int | None = None, min_count: int | None = None) -> int:
        """Removes the rows that fail either test, and returns how many. Every worker calls it.

        Args:
            max_age: Keeps the rows that were pulled or pushed in the last so many steps, or since.
            min_count: Keeps the rows that at least so many pulls have held.
        """
        return self._native.evict(
            optional_integer("max_age", max_age), optional_integer("min_count", min_count)
        )

    def export_safetensors(self, path: PathLike, *, progress: ProgressOption = None) -> None:
        """Writes a file with the tensors "keys" and "weights". Every worker calls it."""
        with reporter(progress, f"Exporting {self.name}") as report:
            self._native.export_safetensors(path_bytes(path), report)

    def import_safetensors(self, path: PathLike, *, progress: ProgressOption = None) -> None:
        """Sets the rows of such a file and resets their optimiser state. Every worker calls it."""
        with reporter(progress, f"Importing {self.name}") as report:
            self._native.import_safetensors(path_bytes(path), report)

    def __len__(self) -> int:
        return self._native.size()

    def __bool__(self) -> bool:
        return True  # Else `if table:` would ask the servers.

    def __repr__(self) -> str:
        return f"<plait.ps.Table {self.name!r} of dim {self.dim}>"

    def __copy__(self) -> "Table":
        return self

    def __deepcopy__(self, _: object) -> "Table":
        return self

    def __reduce__(self) -> Any:
        raise TypeError(
            f"plait: cannot pickle table {self.name!r} or a model that holds it, since its rows "
            'are on the servers; use job.save(path, state={"model": model})'
        )

    def _keys(self, keys: Any) -> NDArray[np.int64]:
        if keys is not None:
            return array(f"the keys of table {self.name!r}", keys, np.int64)
        return all_keys(self.name, self.rows)

    def _batch(self, keys: Any, gradients: Any) -> _Batch:
        what = f"the gradients of table {self.name!r}"
        checked, values = self._keys(keys), array(what, gradients, np.float32)
        if values.shape != (*checked.shape, self.dim):
            raise ArgumentError(
                f"plait: {what} have the shape {values.shape}, but keys of shape {checked.shape} "
                f"need {(*checked.shape, self.dim)}"
            )
        return checked, values
