"""Joins the job, agrees with the other ranks on torchrun's variables, and prints them as JSON."""

import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import plait

_NOTE_BYTES = 512
_LOOPBACK = "127.0.0.1"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def _exchange(world: Any, note: dict[str, Any]) -> list[dict[str, Any]]:
    notes = np.empty((world.size, _NOTE_BYTES), np.uint8)
    own = np.frombuffer(bytearray(json.dumps(note).ljust(_NOTE_BYTES), "ascii"), np.uint8)
    world.all_gather(notes, own)
    return [json.loads(row.tobytes()) for row in notes]


def _agree(context: Any) -> dict[str, object]:
    rank, size = context.world.rank, context.world.size
    host = f"{socket.gethostname()} {Path('/proc/self/ns/net').stat().st_ino}"
    note: dict[str, Any] = {"host": host, "leader_ip": context.leader_ip}
    if rank == 0:
        note |= {"ports": _free_ports(2), "job": os.urandom(16).hex()}
        note |= {"secret": os.urandom(16).hex()}
    notes = _exchange(context.world, note)
    hosts = list(dict.fromkeys(each["host"] for each in notes))
    neighbours = [other for other in range(size) if notes[other]["host"] == host]
    reached = [context.leader_ip, *(each["leader_ip"] for each in notes)]
    ip = next((each for each in reached if each != _LOOPBACK), _LOOPBACK)
    store_port, leader_port = notes[0]["ports"]
    variables: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": neighbours.index(rank),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": hosts.index(host),
        "GROUP_WORLD_SIZE": len(hosts),
        "PLAIT_JOB": notes[0]["job"],
    }
    defaults: dict[str, object] = {"MASTER_ADDR": ip, "MASTER_PORT": store_port}
    if len(hosts) > 1 and not os.environ.get("PLAIT_FILE"):
        defaults["PLAIT_LEADER"] = f"[{ip}]:{leader_port}" if ":" in ip else f"{ip}:{leader_port}"
        defaults["PLAIT_SECRET"] = notes[0]["secret"]
    return variables | {name: os.environ.get(name) or value for name, value in defaults.items()}


def main() -> int:
    os.environ.pop("PLAIT_TRACE", None)  # The trace is the command's.
    try:
        with plait.init() as context:
            variables = _agree(context)
    except plait.Error as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps({name: str(value) for name, value in variables.items()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
