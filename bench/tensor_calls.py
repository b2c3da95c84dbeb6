"""A rank of run.py's async and deepspeed sections: `tensor_calls.py PLAN FOLDER`.

Times the ways to all_reduce one tensor. PLAN is JSON: `sizes`, `rounds` and `deepspeed`.
"""

import gc
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import turns
from torch.distributed import _functional_collectives as functional

import plait
from plait.bench._apis import TorchApi

# Returns the result, or anything else if that is in the argument.
Way = Callable[[torch.Tensor], object]


def asynchronous_ways() -> dict[str, Way]:
    world, fake = dist.group.WORLD, turns.fake_group()
    start: Any = dist.all_reduce
    return {
        "blocking": lambda x: start(x),
        "wait": lambda x: start(x, async_op=True).wait(),
        "future": lambda x: start(x, async_op=True).get_future().wait(),
        "functional": lambda x: functional.wait_tensor(functional.all_reduce(x, "sum", world)),
        "fake": lambda x: functional.wait_tensor(functional.all_reduce(x, "sum", fake)),
    }


def load_deepspeed(api: TorchApi, folder: Path) -> tuple[Way, list[str]]:
    """Its operator, and the types that it can run on this processor."""
    # It opens no socket: the address and the port only name its files in /dev/shm.
    os.environ |= {"LOCAL_SIZE": str(api.size), "MASTER_ADDR": folder.name, "MASTER_PORT": "0"}
    os.environ |= {"DS_ACCELERATOR": "cpu", "TORCH_EXTENSIONS_DIR": f"{sys.prefix}/extensions"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # For ninja.
    builder = import_module("deepspeed.ops.op_builder").ShareMemCommBuilder()
    builder.load(verbose=False).initialize(api.size, api.rank)
    dist.barrier()
    for file in Path("/dev/shm").glob(f"*{folder.name}*"):
        file.unlink(missing_ok=True)
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    dtypes = ["float32", "bfloat16"] if has_avx512 else ["float32"]
    return torch.ops.deepspeed.inference_all_reduce_, dtypes


def time_ways(
    api: TorchApi, ways: Mapping[str, Way], dtype: str, size_bytes: int, rounds: int
) -> dict[str, list[float]]:
    kind = getattr(torch, dtype)
    pattern = (torch.arange(max(1, size_bytes // kind.itemsize)) % 7).to(kind)
    values, tensor = pattern + api.rank, pattern.clone()
    expected = api.size * pattern + sum(range(api.size))
    barrier = plait.init().world.barrier
    calls = max(4, min(400, (64 << 20) // size_bytes))

    def take_turn(name: str) -> float:
        way, seconds = ways[name], []
        for _ in range(calls):
            tensor.copy_(values)
            barrier()
            start = time.perf_counter()
            result = way(tensor)
            seconds.append(time.perf_counter() - start)
        result = result if isinstance(result, torch.Tensor) else tensor
        assert name == "fake" or torch.equal(result, expected), name
        return statistics.median(api.maximum(seconds)[calls // 4 :])

    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds):
        for name in ways:
            times[name].append(take_turn(name))
    return times


def main(plan: dict[str, Any], folder: Path) -> None:
    api = turns.join(folder)
    if plan["deepspeed"]:
        operator, dtypes = load_deepspeed(api, folder)
        ways: dict[str, Way] = {"plait": plait.init().world.all_reduce, "deepspeed": operator}
    else:
        ways, dtypes = asynchronous_ways(), ["bfloat16"]
    gc.disable()
    found = [
        (dtype, size, time_ways(api, ways, dtype, size, plan["rounds"]))
        for dtype in dtypes
        for size in plan["sizes"]
    ]
    turns.finish(api, folder, found)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), Path(sys.argv[2]))
