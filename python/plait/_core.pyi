from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, final, overload

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Buffer, Unpack

from plait._errors import Error
from plait._values import Received

__version__: str

class _DLPack(Protocol):
    def __dlpack__(self) -> object: ...

_Array: TypeAlias = Buffer | _DLPack
_Parts: TypeAlias = _Array | Sequence[_Array]
_Compress: TypeAlias = Literal["bfloat16", "int8"] | None
_Counts: TypeAlias = Iterable[int] | None
_Op: TypeAlias = Literal["sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum"]

class _Send(TypedDict, total=False):
    timeout: float | None

class _Call(_Send, total=False):
    key: str | None

@final
class Work:
    def wait(self, timeout: float | None = None) -> None: ...
    def wait_for(self, duration: float) -> bool: ...
    def is_completed(self) -> bool: ...
    def error(self) -> Error | None: ...
    def cancel(self) -> None: ...
    def source(self) -> int | None: ...
    def result(self) -> Any: ...
    def then(self, callback: Callable[[Error | None], object]) -> None: ...

@final
class Group:
    timeout: float
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def name(self) -> str: ...
    @property
    def members(self) -> list[int]: ...
    @property
    def sequence_number(self) -> int: ...
    @property
    def key_resolutions(self) -> int: ...
    def error(self) -> Error | None: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False, **options: Unpack[_Call]) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True], **options: Unpack[_Call]) -> Work: ...
    @overload
    def all_reduce(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        compress: _Compress = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def all_reduce(
        self,
        data: _Array,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        compress: _Compress = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def reduce(
        self,
        data: _Array,
        root: int,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def reduce(
        self,
        data: _Array,
        root: int,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def broadcast(
        self, data: _Array, root: int, *, async_op: Literal[False] = False, **options: Unpack[_Call]
    ) -> None: ...
    @overload
    def broadcast(
        self, data: _Array, root: int, *, async_op: Literal[True], **options: Unpack[_Call]
    ) -> Work: ...
    @overload
    def broadcast(
        self,
        data: _Array | None,
        *,
        key: str,
        is_source: bool = False,
        async_op: Literal[False] = False,
        timeout: float | None = None,
    ) -> Any: ...
    @overload
    def broadcast(
        self,
        data: _Array | None,
        *,
        key: str,
        is_source: bool = False,
        async_op: Literal[True],
        timeout: float | None = None,
    ) -> Work: ...
    @overload
    def all_gather(
        self,
        output: _Parts,
        input: _Array,
        *,
        counts: _Counts = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def all_gather(
        self,
        output: _Parts,
        input: _Array,
        *,
        counts: _Counts = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def gather(
        self,
        output: _Parts | None,
        input: _Array,
        root: int,
        *,
        counts: _Counts = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def gather(
        self,
        output: _Parts | None,
        input: _Array,
        root: int,
        *,
        counts: _Counts = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def scatter(
        self,
        output: _Array,
        input: _Parts | None,
        root: int,
        *,
        counts: _Counts = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def scatter(
        self,
        output: _Array,
        input: _Parts | None,
        root: int,
        *,
        counts: _Counts = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def reduce_scatter(
        self,
        output: _Array,
        input: _Parts,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        counts: _Counts = None,
        compress: _Compress = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def reduce_scatter(
        self,
        output: _Array,
        input: _Parts,
        op: _Op = "sum",
        *,
        factor: float | None = None,
        counts: _Counts = None,
        compress: _Compress = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def all_to_all(
        self,
        output: _Parts,
        input: _Parts,
        *,
        output_counts: _Counts = None,
        input_counts: _Counts = None,
        async_op: Literal[False] = False,
        **options: Unpack[_Call],
    ) -> None: ...
    @overload
    def all_to_all(
        self,
        output: _Parts,
        input: _Parts,
        *,
        output_counts: _Counts = None,
        input_counts: _Counts = None,
        async_op: Literal[True],
        **options: Unpack[_Call],
    ) -> Work: ...
    @overload
    def send(
        self,
        data: _Array,
        peer: int,
        *,
        tag: int = 0,
        async_op: Literal[False] = False,
        **options: Unpack[_Send],
    ) -> None: ...
    @overload
    def send(
        self,
        data: _Array,
        peer: int,
        *,
        tag: int = 0,
        async_op: Literal[True],
        **options: Unpack[_Send],
    ) -> Work: ...
    @overload
    def recv(
        self,
        data: _Array,
        peer: int | None = None,
        *,
        tag: int = 0,
        async_op: Literal[False] = False,
        **options: Unpack[_Send],
    ) -> int: ...
    @overload
    def recv(
        self,
        data: _Array,
        peer: int | None = None,
        *,
        tag: int = 0,
        async_op: Literal[True],
        **options: Unpack[_Send],
    ) -> Work: ...
    def subgroup(
        self, ranks: Iterable[int], *, name: str | None = None, timeout: float | None = None
    ) -> Group: ...
    @overload
    def split(
        self, color: int, order: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> Group: ...
    @overload
    def split(
        self, color: None, order: int = 0, *, name: str | None = None, timeout: float | None = None
    ) -> None: ...
    def shrink(
        self,
        exclude: Iterable[int] = (),
        *,
        name: str | None = None,
        timeout: float | None = None,
        force: bool = False,
        exclude_late: bool = False,
    ) -> Group: ...
    def grow(
        self, *, name: str | None = None, timeout: float | None = None, exclude_late: bool = False
    ) -> Group: ...
    def rejoin(self, *, timeout: float | None = None) -> Group: ...
    @property
    def takes_newcomers(self) -> bool: ...
    @property
    def waiting(self) -> int: ...
    def _require_agreement(self, subject: str, opinion: str, attachment: str, /) -> list[str]: ...
    def failed_ranks(self) -> list[int]: ...
    def abort(self) -> None: ...
    def close(self) -> None: ...

@final
class PipelineGraph:
    def add(
        self,
        kind: str,
        name: str,
        every: int | None,
        rank: int,
        thread: int,
        priority: int,
        runs_here: bool,
        /,
    ) -> None: ...
    def connect(self, producer: int, consumer: int, buffer: int | None, /) -> None: ...
    def check(self) -> None: ...
    def firing_order(self, microbatches: int, /) -> list[int]: ...
    def to_graphviz(self) -> str: ...

@final
class PipelineRunner:
    @staticmethod
    def open(graph: PipelineGraph, group: Group, fixed_order: bool, /) -> PipelineRunner: ...
    def step(
        self,
        fire: Callable[[int, int, int, int, int, list[Any]], tuple[bool, list[Any]]],
        describe: Callable[[int, BaseException], bytes],
        microbatches: int | None,
        timeout: float | None,
        /,
    ) -> tuple[Error, str] | None: ...
    def close(self) -> None: ...

@final
class Context:
    @staticmethod
    def open(
        rank: int | None,
        size: int | None,
        timeout: float | None,
        broadcast: Callable[[str], str] | None,
        share: Group | None = None,
        join: str | None = None,
        join_only: bool | None = None,
    ) -> Context: ...
    @staticmethod
    def open_with_store(
        rank: int, size: int, timeout: float, store: object, purpose: str, share: Group | None
    ) -> Context: ...
    @staticmethod
    def within(group: Group, name: str, timeout: float) -> Context: ...
    def world(self) -> Group: ...
    def rank_sync(self, timeout: float | None) -> None: ...
    def cluster_sync(self, timeout: float | None) -> None: ...
    def joined(self) -> bool: ...
    def leader_ip(self) -> str: ...
    def empty_bytes(self, size_bytes: int) -> NDArray[np.uint8]: ...
    def close(self) -> None: ...

def default_timeout() -> float: ...
def complete_options(capsule: object, share: Group | None) -> None: ...
def capsule_of(group: Group) -> object: ...
def group_in(capsule: object) -> Group: ...

_Keys: TypeAlias = NDArray[np.int64]
_Progress: TypeAlias = Callable[[int, int], object] | None

def hash_objects(texts: list[Any], seed: int, keys: _Keys, /) -> int: ...
def hash_padded_bytes(texts: NDArray[np.uint8], seed: int, keys: _Keys, /) -> int: ...
def hash_padded_unicode(texts: NDArray[np.uint32], seed: int, keys: _Keys, /) -> int: ...

@final
class PsPrefetch:
    def wait(self) -> NDArray[np.float32]: ...

@final
class PsGradients:
    def send(self, scale: float = 1.0) -> None: ...

@final
class PsLookup:
    def matches(
        self, ids: Any, offsets: Any, id_counts: Sequence[int] | None, weights: Any
    ) -> bool: ...
    def wait(self, keep_rows: bool) -> NDArray[np.float32]: ...
    def gradients(self, gradient: Any, trained: Sequence[bool]) -> PsGradients: ...
    def weight_gradients(self, gradient: Any) -> NDArray[np.float32]: ...

@final
class PsCollection:
    def __init__(self, tables: Sequence[PsTable], poolings: Sequence[int]) -> None: ...
    def start(
        self,
        ids: Any,
        offsets: Any,
        id_counts: Sequence[int] | None,
        weights: Any,
        create: bool | Sequence[bool],
    ) -> PsLookup: ...

@final
class PsTable:
    def size(self) -> int: ...
    def pull(self, keys: _Keys, create: bool) -> NDArray[np.float32]: ...
    def prefetch(self, keys: _Keys, create: bool) -> PsPrefetch: ...
    def push(self, keys: _Keys, gradients: NDArray[np.float32]) -> None: ...
    def prepare(self, keys: _Keys, gradients: NDArray[np.float32]) -> PsGradients: ...
    def discard(self) -> None: ...
    def scale_gradients(self, factor: float) -> None: ...
    def lr(self) -> float: ...
    def set_lr(self, lr: float) -> None: ...
    def evict(self, max_age: int | None, min_count: int | None) -> int: ...
    def export_safetensors(self, path: bytes, progress: _Progress) -> None: ...
    def import_safetensors(self, path: bytes, progress: _Progress) -> None: ...

@final
class PsJob:
    @staticmethod
    def open(
        group: Group,
        servers: int | None,
        workers: int | None,
        layout: int,
        mode: int,
        staleness: int | None,
        replicas: int,
        min_workers: int | None,
    ) -> PsJob: ...
    def roles(self) -> tuple[bool, bool, int, int, list[int], list[int], list[str], list[int]]: ...
    def groups(self) -> tuple[Group | None, Group | None]: ...
    def table(
        self,
        name: str,
        dim: int,
        optimizer: tuple[int, list[float]],
        init: tuple[int, list[float]],
        seed: int,
        rows: int | None,
        admit_after: int,
        max_bytes: int | None,
        dtype: int,
    ) -> PsTable: ...
    def is_replacement(self) -> bool: ...
    def serve(self) -> None: ...
    def step(self) -> None: ...
    def discard(self) -> None: ...
    def gradient_norms(self, tables: Sequence[PsTable]) -> list[float]: ...
    def open_workers(self) -> list[int]: ...
    def copies(self) -> int: ...
    def steps(self) -> int: ...
    def timeout(self) -> float: ...
    def set_timeout(self, timeout: float) -> None: ...
    def tables(self) -> list[tuple[PsTable, bytes, int, int | None, int]]: ...
    def save(
        self,
        path: bytes,
        delta: bool,
        progress: _Progress,
        state: Callable[[], dict[bytes, bytes] | bytes] | None,
    ) -> None: ...
    def load(
        self,
        path: bytes,
        strict: bool,
        progress: _Progress,
        restore: Callable[[PsState], bytes | None] | None,
    ) -> PsState: ...
    def barrier(self) -> None: ...
    def close(self) -> None: ...
    def abort(self) -> None: ...

@final
class PsState:
    def names(self) -> list[bytes]: ...
    def view(self, name: bytes) -> NDArray[np.uint8]: ...
    def is_same(self, other: PsState) -> bool: ...

# A table's name, dim, dense rows, weight type and size.
_TableInfo: TypeAlias = tuple[bytes, int, int | None, int, int]

@final
class PsCheckpoint:
    @staticmethod
    def open(
        path: bytes,
        follow: bool,
        interval: float,
        initial_rows: list[tuple[bytes, tuple[int, list[float]], int]],
        progress: _Progress,
    ) -> PsCheckpoint: ...
    @staticmethod
    def inspect(
        path: bytes, progress: _Progress
    ) -> tuple[
        int,
        int,
        int,
        int,
        list[tuple[_TableInfo, str, float | None, int, int]],
        list[tuple[bytes, int]],
        list[bytes],
    ]: ...
    def pull(
        self, names: list[bytes], keys: list[_Keys]
    ) -> list[tuple[NDArray[np.float32], int]]: ...
    def tables(self) -> list[_TableInfo]: ...
    def table(self, name: bytes) -> _TableInfo: ...
    def state(self) -> PsState: ...
    def steps(self) -> int: ...
    def refresh(self, progress: _Progress) -> bool: ...
    def close(self) -> None: ...

def call_site_of(thread_id: int) -> str: ...
def begin_exit() -> None: ...
def cpu_quota() -> float | None: ...
def features() -> tuple[str, list[str]]: ...

@final
class Pool:
    def __init__(self, threads: int, pin: bool) -> None: ...
    @staticmethod
    def of(context: Context) -> Pool: ...
    def size(self) -> int: ...
    def resize(self, threads: int) -> None: ...
    def run(self, tasks: tuple[Callable[[], object], ...]) -> None: ...
    def parallel_for(self, count: int, grain: int, body: Callable[[int, int], object]) -> None: ...

@final
class Stream:
    @property
    def name(self) -> str: ...
    def idle(self) -> bool: ...

@final
class Done:
    def __call__(self, error: BaseException | None = None) -> None: ...

@final
class Engine:
    def __init__(self, pool: Pool, high_water: int, low_water: int) -> None: ...
    @staticmethod
    def of(context: Context) -> Engine: ...
    def make_stream(self, name: str, ordered: bool) -> Stream: ...
    def submit(self, instructions: tuple[tuple[object, ...], ...], after_all: bool) -> None: ...
    def copy(self, to: _Array, source: _Array, stream: Stream | None) -> None: ...
    def wait(self, timeout: float | None) -> None: ...
    def stall_report(self) -> str: ...
    def shutdown(self) -> None: ...

@final
class Future:
    def result(self, timeout: float | None) -> list[tuple[bytes, list[Received]]]: ...
    def sent(self) -> bool: ...
    def done(self) -> bool: ...

@final
class Controller:
    def __init__(self, context: Context) -> None: ...
    def submit(self, name: str, note: bytes, arrays: list[object], ranks: object) -> Future: ...
    def fail(self, reason: str, timeout: float | None) -> None: ...
    def dead_workers(self) -> list[int]: ...
    def replace(
        self, timeout: float | None, supply: Callable[[list[int]], None] | None, replaced: list[int]
    ) -> None: ...
    def close(self, timeout: float | None) -> None: ...

@final
class Worker:
    def __init__(self, context: Context) -> None: ...
    def group(self) -> Group: ...
    def define(
        self, name: str, body: Callable[[bytes, list[Received]], tuple[bytes, list[object]] | str]
    ) -> None: ...
    def serve(self) -> None: ...
