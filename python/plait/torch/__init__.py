"""Plait for PyTorch.

The backend needs no import: `torch.distributed.init_process_group("plait")` finds it.
"""

# Every `import torch` imports this package, so it loads nothing until it is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from datetime import timedelta
    from pathlib import Path

    from torch._C._distributed_c10d import Store
    from torch.distributed import ProcessGroup

    from plait._core import Group
    from plait.torch._compression import CompressionState, compress_hook
    from plait.torch._elastic import Elastic, ElasticEvent
    from plait.torch._embedding import Embedding, EmbeddingBag
    from plait.torch._embedding_collection import EmbeddingBagCollection
    from plait.torch._embedding_outputs import PooledEmbeddings
    from plait.torch._pipeline import Pipeline, Schedule, Timeline, split_sequential
    from plait.torch._table_optimizer import TableOptimizer
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        homes = {"Embedding": "_embedding", "EmbeddingBag": "_embedding"}
        homes |= {"EmbeddingBagCollection": "_embedding_collection"}
        homes |= {"PooledEmbeddings": "_embedding_outputs", "TableOptimizer": "_table_optimizer"}
        homes |= {"Pipeline": "_pipeline", "Schedule": "_pipeline", "split_sequential": "_pipeline"}
        homes |= {"Timeline": "_pipeline"}
        homes |= {"CompressionState": "_compression", "compress_hook": "_compression"}
        homes |= {"Elastic": "_elastic", "ElasticEvent": "_elastic"}
        if name not in homes:
            raise AttributeError(f"module 'plait.torch' has no attribute {name!r}")
        return getattr(import_module(f"plait.torch.{homes[name]}"), name)


__all__ = [
    "CompressionState",
    "Elastic",
    "ElasticEvent",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "Pipeline",
    "PooledEmbeddings",
    "Schedule",
    "TableOptimizer",
    "Timeline",
    "build_adapter",
    "compress_hook",
    "failed_ranks",
    "guard",
    "process_group",
    "recover",
    "split_sequential",
    "verify_calls",
]


def build_adapter() -> "Path":
    """Compiles the backend for the installed PyTorch unless it is cached, and returns its file.

    The first `init_process_group("plait")` does this by itself. Call it ahead of time for an image
    that will have no compiler.
    """
    from plait.torch import _build

    return _build.build()


def failed_ranks(group: "ProcessGroup | None" = None) -> list[int]:
    """The ranks of `group` that have died, left or been too late. Empty while it works.

    A rank is too late if a call timed out for it, or if an expired `work.wait(timeout)` waited for
    it and it has not come since. Failing those, the list has the peer that aborted or left `group`.

    Example:
        >>> try:
        ...     dist.all_reduce(x)
        ... except dist.DistBackendError:
        ...     dist.shrink_group(plait.torch.failed_ranks())
    """
    from plait.torch import _backend

    backend = _backend.required_backend(group, "failed_ranks")
    return sorted(backend._failed_ranks() or backend._ranks_in_error())


def guard(mode: str | None = None) -> None:
    """Watches the calls of every process group, whatever its backend, as PLAIT_GUARD does.

    All ranks call it, before `init_process_group` or at the same point after it. `mode` is one of
    that variable's values: "1", "warn" or "strict". By default it is the variable's, or else "1".

    Example:
        >>> plait.torch.guard()
        >>> dist.init_process_group("nccl")
    """
    from plait.torch import _guard

    _guard.guard(mode)


def verify_calls() -> None:
    """Waits until the guard knows that this rank's calls so far agree, and raises if they do not.

    `optimizer.step()` does this by itself. Call it before you update weights by hand, or save them.
    It does nothing unless the guard is on.
    """
    import sys

    if module := sys.modules.get("plait.torch._guard"):
        module.verify()


def process_group(
    store: "Store | Group",
    rank: int | None = None,
    size: int | None = None,
    timeout: "timedelta | None" = None,
) -> "ProcessGroup":
    """A Plait process group of the `size` processes that call this with the same store.

    A plait.Group, such as job.worker_group, may stand for all three. Its members then call this.

    It needs no default group, and closes when its last reference is dropped. `timeout`, by default
    PyTorch's 30 minutes, bounds the wait for the other ranks and then each call.

    Example:
        >>> group = plait.torch.process_group(dist.FileStore("store"), rank, size)
        >>> dist.all_reduce(x, group=group)
    """
    from plait.torch import _standalone

    return _standalone.create(store, rank, size, timeout)


def recover(
    group: "ProcessGroup | None" = None, timeout: "timedelta | None" = None, *, force: bool = False
) -> "ProcessGroup":
    """Replaces `group` by a working group of its survivors, who all call this.

    Unlike with `dist.shrink_group`, no rank need have failed, and one that only aborted or heard
    Ctrl-C may stay. `timeout` bounds the wait for the others; the new group keeps it. With `force`
    the callers go on without a majority, and you vouch that no other ranks do.
    """
    from plait.torch import _backend

    backend = _backend.required_backend(group, "recover")
    backend._force_shrink(force)
    try:
        return _backend.shrink(group, sorted(backend._failed_ranks()), timeout)
    finally:
        backend._force_shrink(False)
