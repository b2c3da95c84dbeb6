"""The baseline of ps_rate.py: a parameter server on torch.distributed.rpc, with row-wise Adagrad.

"rpc" takes raw ids as Plait does, and finds their rows with a dict. "rpc dense" is given row
numbers instead, which only a model with a fixed vocabulary has.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed import rpc


class Server:
    def __init__(self, keys: Tensor, dim: int, lr: float) -> None:
        self.row_of = {key: row for row, key in enumerate(keys.tolist())}
        self.weights = torch.empty(len(keys), dim).uniform_(-0.01, 0.01)
        self.sums = torch.zeros(len(keys))
        self.lr = lr

    def rows(self, keys: Tensor, raw: bool) -> Tensor:
        if not raw:
            return keys
        return torch.from_numpy(np.fromiter(map(self.row_of.get, keys.tolist()), np.int64))


_server: Server


def create(keys: Tensor, dim: int, lr: float) -> None:
    global _server
    _server = Server(keys, dim, lr)


def pull(keys: Tensor, raw: bool) -> Tensor:
    return _server.weights.index_select(0, _server.rows(keys, raw))


def push(keys: Tensor, gradients: Tensor, raw: bool) -> None:
    distinct, places = keys.unique(return_inverse=True)
    total = gradients.new_zeros(len(distinct), gradients.shape[1]).index_add_(0, places, gradients)
    rows = _server.rows(distinct, raw)
    sums = _server.sums[rows] + total.square().mean(dim=1)
    _server.sums[rows] = sums
    _server.weights.index_add_(0, rows, total.mul_((-_server.lr / (sums.sqrt() + 1e-10))[:, None]))


@contextmanager
def running(rank: int, folder: Path) -> Iterator[None]:
    warnings.filterwarnings("ignore", ".*deprecated")
    os.environ["TP_SOCKET_IFNAME"] = "lo"
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rpc", rpc_timeout=300)
    rpc.init_rpc(("server", "worker")[rank], rank=rank, world_size=2, rpc_backend_options=options)
    yield
    rpc.shutdown()


def trainers(
    keys: NDArray[np.int64], batch: int, dim: int, lr: float
) -> dict[str, Callable[[NDArray[np.int64]], None]]:
    call: Any = rpc.rpc_sync
    call("server", create, (torch.from_numpy(keys), dim, lr))
    gradients = torch.full((batch, dim), 0.01)
    inverse = np.uint64(pow(int(keys[1]), -1, 2**64)).astype(np.int64)  # Undoes ps_rate.keys_of.

    def train(ids: NDArray[np.int64], raw: bool) -> None:
        call("server", pull, (torch.from_numpy(ids), raw))
        call("server", push, (torch.from_numpy(ids), gradients, raw))

    return {
        "rpc": lambda ids: train(ids, True),
        "rpc dense": lambda ids: train(ids * inverse, False),
    }
