"""Joins the job, agrees with the other ranks on torchrun's variables, and prints them as JSON.

`plait run` runs this as a helper process under mpirun or srun, before it starts the command.
"""

import json
import os
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import plait

_INFO_BYTES = 512
_LOOPBACK = "127.0.0.1"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("", 0))
        return [probe.getsockname()[1] for probe in probes]


def _all_gather_json(world: Any, info: dict[str, Any]) -> list[dict[str, Any]]:
    infos = np.empty((world.size, _INFO_BYTES), np.uint8)
    own = np.frombuffer(bytearray(json.dumps(info).ljust(_INFO_BYTES), "ascii"), np.uint8)
    world.all_gather(infos, own)
    return [json.loads(row.tobytes()) for row in infos]


def _agree_on_variables(context: Any) -> dict[str, object]:
    rank, size = context.world.rank, context.world.size
    host = f"{socket.gethostname()} {Path('/proc/self/ns/net').stat().st_ino}"
    info: dict[str, Any] = {"host": host, "leader_ip": context.leader_ip}
    if rank == 0:
        info |= {"ports": _free_ports(2), "job": os.urandom(16).hex()}
        info |= {"secret": os.urandom(16).hex()}
    infos = _all_gather_json(context.world, info)
    hosts = list(dict.fromkeys(each["host"] for each in infos))
    local_ranks = [other for other in range(size) if infos[other]["host"] == host]
    reached = [context.leader_ip, *(each["leader_ip"] for each in infos)]
    ip = next((each for each in reached if each != _LOOPBACK), _LOOPBACK)
    store_port, leader_port = infos[0]["ports"]
    variables: dict[str, object] = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local_ranks.index(rank),
        "LOCAL_WORLD_SIZE": len(local_ranks),
        "GROUP_RANK": hosts.index(host),
        "GROUP_WORLD_SIZE": len(hosts),
        "PLAIT_JOB": infos[0]["job"],
    }
    defaults: dict[str, object] = {"MASTER_ADDR": ip, "MASTER_PORT": store_port}
    if len(hosts) > 1 and not os.environ.get("PLAIT_FILE"):
        defaults["PLAIT_LEADER"] = f"[{ip}]:{leader_port}" if ":" in ip else f"{ip}:{leader_port}"
        defaults["PLAIT_SECRET"] = infos[0]["secret"]
    return variables | {name: os.environ.get(name) or value for name, value in defaults.items()}


def main() -> int:
    # Only the user's command should write the trace, take newcomers or be one.
    for name in ("PLAIT_TRACE", "PLAIT_JOIN", "PLAIT_JOIN_ONLY"):
        os.environ.pop(name, None)
    try:
        with plait.init() as context:
            variables = _agree_on_variables(context)
    except plait.Error as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    print(json.dumps({name: str(value) for name, value in variables.items()}))
    return 0


if __name__ == "__main__":
    sys.exit(main())
