"""A rank of run.py's healing and newcomer sections: `healing_rank.py PLAN EVENTS`.

Trains one MLP, under plait.torch.Elastic or under torchft on Gloo, until its standard input closes.
It appends a line of JSON to the file EVENTS for each step, and whenever its state is read.
harness/replicas.py describes the plan and the events.
"""

import json
import os
import socket
import sys
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from ddp_step import LEARNING_RATE, make_batch, make_mlp
from torch import nn

import plait.torch

_TIMEOUT = timedelta(seconds=60)  # torchft's default.


class Training:
    """What both libraries train, and the record of their progress."""

    def __init__(self, optimizer: str, shards: int, events: str) -> None:
        self.model = make_mlp()
        self.optimizer = getattr(torch.optim, optimizer)(self.model.parameters(), lr=LEARNING_RATE)
        self.shards = shards
        self._events = os.open(events, os.O_WRONLY | os.O_APPEND)

    def loss(self, step: int, shard: int) -> torch.Tensor:
        inputs, labels = make_batch(torch.Generator().manual_seed(step * self.shards + shard))
        return nn.functional.cross_entropy(self.model(inputs), labels)

    def record(self, kind: str, **fields: object) -> None:
        event = {"kind": kind, "pid": os.getpid(), "time": time.monotonic(), **fields}
        os.write(self._events, f"{json.dumps(event)}\n".encode())

    def record_step(self, step: int, members: int, batches: int, began: float | None) -> None:
        checksum = list(self.model.parameters())[-1].detach().abs().sum().item()
        fields = {"members": members, "batches": batches, "began": began, "checksum": checksum}
        self.record("step", step=step, **fields)

    def state_dict(self) -> dict[str, Any]:
        """Holds nothing. A library calls it as it begins to serve a newcomer."""
        self.record("state")
        return {}

    def load_state_dict(self, _: object) -> None:
        pass


def train_with_plait(training: Training) -> None:
    trainer = plait.torch.Elastic(
        training.model, training.optimizer, shards=training.shards, state={"probe": training}
    )
    began: dict[int, float] = {}  # By the number of members, this step's first forward pass.

    def loss(step: int, shard: int) -> torch.Tensor:
        began.setdefault(trainer.size, time.monotonic())
        return training.loss(step, shard)

    for step in trainer.steps(10**9):
        began.clear()
        training.optimizer.zero_grad()
        trainer.backward(loss)
        training.optimizer.step()
        training.record_step(step, trainer.size, training.shards, began.get(trainer.size))


def _start_manager(training: Training, plan: dict[str, Any], group: Any, store: Any) -> Any:
    import torchft
    from torchft.checkpointing.pg_transport import PGTransport

    def state() -> dict[str, Any]:
        parts = {"probe": training, "model": training.model, "optimizer": training.optimizer}
        return {name: part.state_dict() for name, part in parts.items()}

    def load(received: dict[str, Any]) -> None:
        training.model.load_state_dict(received["model"])
        training.optimizer.load_state_dict(received["optimizer"])

    transport = None
    if plan["transport"] == "PGTransport":
        cpu = torch.device("cpu")
        transport = PGTransport(group, _TIMEOUT, cpu, lambda: {"user": {"default": state()}})
    return torchft.Manager(
        group,
        load,
        state,
        min_replica_size=1,
        use_async_quorum=plan["async_quorum"],
        rank=0,
        world_size=1,
        store_addr=socket.gethostname(),
        store_port=store.port,
        lighthouse_addr=plan["lighthouse"],
        replica_id=f"replica{os.environ['RANK']}",
        checkpoint_transport=transport,
        init_sync=False,  # All start from the same seed.
    )


def train_with_torchft(training: Training, plan: dict[str, Any]) -> None:
    """Does without torchft 0.2's DDP class, which fails an assertion when a Gloo peer dies."""
    import torchft

    group = torchft.ProcessGroupGloo(_TIMEOUT)
    store = dist.TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
    manager = _start_manager(training, plan, group, store)
    works: list[Any] = []
    for parameter in training.model.parameters():
        # In place, and while the backward pass goes on.
        parameter.register_post_accumulate_grad_hook(
            lambda ready: works.append(manager.allreduce(ready.grad))
        )

    while True:
        manager.start_quorum()
        began = time.monotonic()
        training.optimizer.zero_grad()
        training.loss(manager.current_step(), int(os.environ["RANK"])).backward()
        for work in works:
            if not manager.errored():
                work.wait()
        works.clear()
        if manager.should_commit():
            training.optimizer.step()
            members = manager.num_participants()
            training.record_step(manager.current_step() - 1, members, members, began)
        else:
            # Closing its connections frees the peers that wait for this rank, and not for the dead
            # one. They would otherwise wait for Gloo's timeout.
            group.abort()


def _exit_with_the_driver() -> None:
    os.read(0, 1)
    os._exit(0)


def main(plan: dict[str, Any], events: str) -> None:
    threading.Thread(target=_exit_with_the_driver, daemon=True).start()
    training = Training(plan["optimizer"], plan["shards"], events)
    tensors = 3 if plan["optimizer"] == "AdamW" else 1  # The weights, and AdamW's two moments.
    training.record("start", bytes=tensors * sum(p.nbytes for p in training.model.parameters()))
    if plan["torchft"]:
        train_with_torchft(training, plan["torchft"])
    else:
        train_with_plait(training)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
