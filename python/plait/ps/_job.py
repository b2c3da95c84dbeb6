"""plait.ps.init() and its Job: this rank's role as server or worker, its steps and checkpoints."""

import atexit
import os
import sys
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

from plait import _context, _core
from plait._checks import integer, is_text
from plait._errors import ArgumentError, CancelledError, Error
from plait.ps._arguments import PathLike, choice, number, optional_integer, path_bytes
from plait.ps._options import DTYPES, SGD, Initializer, Normal, Optimizer, dtype_name, flatten
from plait.ps._progress import ProgressOption, reporter
from plait.ps._saved_state import SavedState, name_text
from plait.ps._state import restoring, saving
from plait.ps._table import Table
from plait.ps._waiting import Waiting

_Layout = Literal["block", "interleaved", "colocated"]
_Mode = Literal["sync", "stale", "async"]


class Job:
    """This rank's part in a parameter-server job. plait.ps.init() makes it.

    Leaving a `with` block closes it, and so does the interpreter's exit. After an exception both
    abort it instead.

    Attributes:
        is_server: With the colocated layout, `is_worker` is true as well.
        is_worker: Whether this rank may use tables.
        is_idle: Whether it has neither role.
        is_replacement: Whether it is a server that has joined in the place of a lost one.
        is_first_worker: Whether it is the worker with index 0.
        index: Its place among the ranks of its role, from 0.
        num_servers, num_workers, num_hosts: The job's totals.
        server_ranks, worker_ranks: The ranks of each role, by index.
        addresses, pids: By rank, the IP address of its host, and its process there.
        server_group, worker_group: For collectives among one role. None on other ranks.
    """

    __module__ = "plait.ps"

    def __init__(self, native: _core.PsJob, mode: str) -> None:
        self._native = native
        self._mode = mode
        self._tables: dict[str, Table] = {}
        self._waiting = Waiting()
        self._has_warned_of_state_dict = False
        (
            self.is_server,
            self.is_worker,
            self.index,
            self.num_hosts,
            self.server_ranks,
            self.worker_ranks,
            self.addresses,
            self.pids,
        ) = native.roles()
        self.is_replacement = native.is_replacement()
        self.is_idle = not self.is_server and not self.is_worker
        self.is_first_worker = self.is_worker and self.index == 0
        self.num_servers = len(self.server_ranks)
        self.num_workers = len(self.worker_ranks)
        self.server_group, self.worker_group = native.groups()

    def serve(self) -> None:
        """Answers the workers until all have closed. An idle or colocated rank returns at once."""
        self._native.serve()

    def table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer = SGD(),  # noqa: B008
        init: Initializer = Normal(),  # noqa: B008
        seed: int = 0,
        rows: int | None = None,
        admit_after: int = 1,
        max_bytes: int | None = None,
        dtype: object = "float32",
    ) -> Table:
        """Creates a table, or joins the one of this name.

        Args:
            name: Its name in the job and in checkpoints.
            dim: The floats of a row.
            optimizer: What the servers do with gradients.
            init: With `seed`, `name` and the key, it decides a new row.
            seed: Any int64.
            rows: Makes the table dense: it has exactly the keys from 0 to rows - 1.
            admit_after: A key gets a row once this many pulls have held it.
            max_bytes: The memory that the table may use, shared equally by the servers.
            dtype: How weights are stored: "float32" or "bfloat16", or such a type of torch or
                NumPy. Pulls, pushes and the optimiser's state are float32 with both.

        Raises:
            MismatchError: The table exists with other options.
        """
        if not is_text(name):
            raise ArgumentError(f"plait: a table's name must be text, not {name!r}")
        dim, rows = integer("dim", dim), optional_integer("rows", rows)
        dtype = dtype_name(dtype)
        native = self._native.table(
            name,
            dim,
            flatten("optimizer", optimizer, get_args(Optimizer)),
            flatten("init", init, get_args(Initializer)),
            integer("seed", seed),
            rows,
            integer("admit_after", admit_after),
            optional_integer("max_bytes", max_bytes),
            DTYPES.index(dtype),
        )
        return self._tables.setdefault(name, Table(native, name, dim, rows, self, dtype))

    def tables(self) -> dict[str, Table]:
        """All of the job's tables by name, loaded ones too.

        A loaded table that no worker declares has its saved options and rate.

        Raises:
            ArgumentError: A table of format version 1, which lacks its options, is undeclared.
        """
        tables = {}
        for native, encoded, dim, rows, weight_type in self._native.tables():
            name = name_text(encoded)
            table = Table(native, name, dim, rows, self, DTYPES[weight_type])
            tables[name] = self._tables.setdefault(name, table)
        return tables

    def step(self) -> None:
        """Ends this worker's step. Its later pulls see its earlier pushes.

        In sync mode it waits for all open workers, and their gradients are averaged and applied.

        Raises:
            ArgumentError: Under a TableOptimizer, a layer's gradient was not finite. The step was
                made without this worker's gradients.
        """
        error = next(iter(self._waiting.errors.values()), None)
        if error is not None:
            self.discard()
        self._waiting.clear()
        self._native.step()
        if error is not None:
            raise ArgumentError(f"{error}; the step was made without this worker's gradients")

    def discard(self) -> None:
        """Drops this worker's gradients that wait for its next step, as for a skipped batch.

        Those are all in sync mode. In the other modes they are the layers', since push() is applied
        at once.
        """
        self._native.discard()
        self._waiting.clear()

    def gradient_norms(self, tables: Iterable[Table]) -> list[float]:
        """For each table, the 2-norm of the gradient that the next step would apply.

        In sync mode that is the mean over the workers, and every open worker calls this. In the
        other modes it is this worker's own.
        """
        tables = list(tables)
        for table in tables:
            if not isinstance(table, Table):
                raise ArgumentError(f"plait: gradient_norms takes tables, not {table!r}")
        return self._native.gradient_norms([table._native for table in tables])

    def open_workers(self) -> list[int]:
        """Asks the servers for the indices of the workers that have not closed or been left out."""
        return self._native.open_workers()

    def copies(self) -> int:
        """Asks the servers for the fewest complete copies that any row has now. For workers."""
        return self._native.copies()

    @property
    def steps(self) -> int:
        """This worker's steps, counted on from those of the checkpoint that it loaded last."""
        return self._native.steps()

    @property
    def timeout(self) -> float:
        """The seconds that this rank waits for a server or worker. At first the group's timeout."""
        return self._native.timeout()

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        self._native.set_timeout(number("timeout", timeout))

    def save(
        self,
        path: PathLike,
        *,
        state: Mapping[str, Any] | None = None,
        delta: bool = False,
        progress: ProgressOption = None,
    ) -> None:
        """Writes all tables with their optimiser state, and `state`. Every open worker calls it.

        Args:
            path: A folder that all servers and workers reach. Its checkpoint is replaced as a
                whole, or not at all.
            state: By name, objects with state_dict(), arrays, tensors and plain values. The first
                open worker's are saved, and replace all earlier state. Nothing is pickled.
            delta: Adds only what has changed to the checkpoint that this job saved or loaded last.
            progress: Whether to show a bar (by default, on a terminal), or a function that takes
                the bytes done and in all.
        """
        with saving(state) as collect, reporter(progress, "Saving") as report:
            self._native.save(path_bytes(path), bool(delta), report, collect)

    def load(
        self,
        path: PathLike,
        *,
        state: Mapping[str, Any] | None = None,
        strict: bool = False,
        progress: ProgressOption = None,
    ) -> SavedState:
        """Replaces all tables and restores `state`, or raises on all workers and changes nothing.

        Every open worker calls it. The checkpoint may come from any number of servers.

        Args:
            path: The folder that save() has written.
            state: By name, the objects whose load_state_dict() gets the saved value. Other values
                are left alone. The checkpoint must have every name.
            strict: A declaration that departs from the checkpoint, before or after this call,
                raises MismatchError instead of giving a warning.
            progress: As for save().

        Returns:
            All saved values by name.
        """
        with restoring(state) as restore, reporter(progress, "Loading") as report:
            saved = self._native.load(path_bytes(path), bool(strict), report, restore)
        self._waiting.clear()
        return SavedState(saved)

    def barrier(self) -> None:
        """Waits for all servers and open workers. A server in serve() counts as having come."""
        self._native.barrier()

    def close(self) -> None:
        """A worker leaves, and the others go on. A server first serves until all have left."""
        if self in _open:
            _open.remove(self)
        self._native.close()

    def abort(self) -> None:
        """Ends the job at once: the other ranks' calls raise PeerError."""
        self._native.abort()
        self.close()

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        roles = ["server"] * self.is_server + ["worker"] * self.is_worker
        return f"<plait.ps.Job: {' and '.join(roles) or 'idle rank'} {self.index}>"


_open: list[Job] = []


def init(
    *,
    servers: int | None = None,
    workers: int | None = None,
    layout: _Layout = "block",
    mode: _Mode = "sync",
    staleness: int | None = None,
    replicas: int = 1,
    min_workers: int | None = None,
    group: _core.Group | None = None,
) -> Job:
    """Gives each rank its role. All ranks call it, with equal arguments.

    Args:
        servers: How many ranks serve. By default one; for "interleaved" one a host.
        workers: How many work. By default all others; a rank that is left over is idle.
        layout: "block": the first ranks serve. "interleaved": both roles are spread evenly over
            the hosts. "colocated": every rank is both, so one process alone works.
        mode: "sync": a step's gradients are averaged over the workers and applied once. "stale":
            each push is applied as it comes. "async": the same, with no bound on staleness.
        staleness: For "stale", the steps that a worker may be ahead of the slowest. By default 1.
        replicas: How many servers hold each row. The job goes on while one of them lives.
        min_workers: The job goes on without dead workers while this many are left. By default it
            needs all.
        group: The job's ranks. By default the world of plait.init().
    """
    options = (
        optional_integer("servers", servers, 32),
        optional_integer("workers", workers, 32),
        choice("layout", layout, get_args(_Layout)),
        choice("mode", mode, get_args(_Mode)),
        optional_integer("staleness", staleness, 32),
        integer("replicas", replicas, 32),
        optional_integer("min_workers", min_workers, 32),
    )
    if group is None:
        group = _context.default_world()
    if not isinstance(group, _core.Group):
        raise ArgumentError(f"plait: group must be a plait.Group, not {type(group).__name__}")
    job = Job(_core.PsJob.open(group, *options), mode)
    _open.append(job)
    return job


def _close_at_exit() -> None:
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for job in list(_open):
        try:
            job.abort() if crashed else job.close()
        except CancelledError:
            pass  # The program has closed the context.
        except Error as error:
            print(error, file=sys.stderr)


atexit.register(_close_at_exit)  # After the context's handler, so it runs before that.
os.register_at_fork(after_in_child=_open.clear)
