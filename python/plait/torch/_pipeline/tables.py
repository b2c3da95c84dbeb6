"""Defers the pushes of a pipeline's embedding tables until the step's gradient scale is known."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from plait.torch._embedding import tables_in


@contextmanager
def deferring_pushes(modules: nn.Module) -> Iterator[list[Callable[[float], None]]]:
    """Holds back what the embeddings' backward passes would push, since its scale is not final.

    Yields a function for each table, which takes the scale and pushes.
    """
    with ExitStack() as stack:
        yield [stack.enter_context(table._deferring_pushes()) for table in tables_in(modules)]
