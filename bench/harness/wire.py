"""A switch with a delay, for kernels without netem: `wire.py BITS_PER_SECOND SECONDS PID...`.

It gives the network namespace of each PID a tun device, eth0, and carries IPv4 packets to the
namespace whose number, from 1, ends their address. A packet takes SECONDS, and each namespace
receives at most the rate. It prints a line once the devices exist, and ends with its stdin.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

MTU = 1500
PAYLOAD_BYTES = MTU - 52  # Less the headers of IPv4 and TCP, with timestamps.

_QUEUE_SECONDS = 0.1  # What a port buffers before it drops packets.
_TUNSETIFF, _TUNSETOFFLOAD = 0x400454CA, 0x400454D0
_FLAGS = 0x0001 | 0x1000 | 0x4000  # IFF_TUN, IFF_NO_PI, IFF_VNET_HDR
# Checksums and TCP segmentation. Packets of up to 64 KiB leave the cores to the ranks.
_OFFLOADS = 0x01 | 0x02
_VNET_HEADER = struct.Struct("<BBHHHH")
_ADDRESS_END = _VNET_HEADER.size + 19


def _open_device(pid: int) -> int:
    with Path(f"/proc/{pid}/ns/net").open("rb") as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
            raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _FLAGS))
    fcntl.ioctl(device, _TUNSETOFFLOAD, _OFFLOADS)
    return device


def _wire_bytes(packet: bytes) -> float:
    """A packet that stands for several segments counts the headers of each."""
    is_segmented = _VNET_HEADER.unpack_from(packet)[1] != 0
    size = len(packet) - _VNET_HEADER.size
    return (size - (MTU - PAYLOAD_BYTES)) * MTU / PAYLOAD_BYTES if is_segmented else size


def _carry(devices: Sequence[int], bytes_per_second: float, delay: float) -> None:
    queues: list[deque[tuple[float, bytes]]] = [deque() for _ in devices]
    free_at = [0.0] * len(devices)  # When each port will have sent what it has queued.
    while True:
        due = min((queue[0][0] for queue in queues if queue), default=None)
        timeout = None if due is None else max(0, due - time.monotonic())
        for source in select.select([0, *devices], [], [], timeout)[0]:
            if source == 0:
                return
            with contextlib.suppress(BlockingIOError):
                while True:
                    packet = os.read(source, 1 << 17)
                    port = packet[_ADDRESS_END] - 1
                    if packet[_VNET_HEADER.size] >> 4 != 4 or not 0 <= port < len(devices):
                        continue
                    arrival = time.monotonic() + delay
                    if free_at[port] - arrival <= _QUEUE_SECONDS:
                        leaves = max(arrival, free_at[port])
                        free_at[port] = leaves + _wire_bytes(packet) / bytes_per_second
                        queues[port].append((leaves, packet))
        now = time.monotonic()
        for device, queue in zip(devices, queues, strict=True):
            while queue and queue[0][0] <= now:
                with contextlib.suppress(OSError):  # The device is down.
                    os.write(device, queue.popleft()[1])


def main(bits_per_second: str, delay: str, *pids: str) -> None:
    try:
        devices = [_open_device(int(pid)) for pid in pids]
    except OSError as error:
        sys.exit(f"cannot make a tun device: {error}")
    with contextlib.suppress(PermissionError):  # A wire does not wait for a core.
        os.nice(-15)
    print(flush=True)
    _carry(devices, float(bits_per_second) / 8, float(delay))


if __name__ == "__main__":
    main(*sys.argv[1:])
