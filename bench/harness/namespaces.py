"""Virtual hosts: network namespaces on a bridge, each with a host name and an /etc/hosts.

Nothing outside them changes, and they end with the process that made them. The tests use them too.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_libc = ctypes.CDLL(None, use_errno=True)


class UnavailableError(Exception):
    """This machine does not allow namespaces, or lacks a tool."""


class Link(NamedTuple):
    """What each host may send and receive, and how long an answer takes."""

    bits_per_second: float
    round_trip: float


def _tool(name: str) -> str:
    if path := shutil.which(name, path=_PATH):
        return path
    raise UnavailableError(f"{name} is not installed")


class Host:
    """One set of namespaces. A `cat` process keeps them alive until its stdin closes."""

    def __init__(self, name: str, outer: "Host | None" = None) -> None:
        self.name = name
        self.ipv4 = self.ipv6 = ""
        self._kinds = ["net", "uts", "mnt"] if os.geteuid() == 0 else ["user", "net", "uts", "mnt"]
        unshare = [_tool("unshare"), "--net", "--uts", "--mount"]
        if outer is None and "user" in self._kinds:
            unshare.append("--map-root-user")
        unshare += ["sh", "-c", 'hostname "$0" && echo && exec cat', name]
        self._holder = subprocess.Popen(
            outer.command(unshare) if outer else unshare,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert self._holder.stdout is not None
        if (line := self._holder.stdout.readline()) != b"\n":
            self.close()
            raise UnavailableError(f"cannot make namespaces: {line.decode().strip()}")
        self.pid = self._holder.pid

    @property
    def ip(self) -> str:
        return self.ipv4 or self.ipv6

    def command(self, words: Sequence[object]) -> list[str]:
        """A command line that runs `words` on this host."""
        user = ["--user", "--preserve-credentials"] if "user" in self._kinds else []
        enter = [_tool("nsenter"), f"--target={self.pid}", *user, "--net", "--uts", "--mount"]
        return [*enter, f"--wd={Path.cwd()}", *map(str, words)]

    def enter(self) -> None:
        """Moves the calling process here. It must have one thread, as after a fork."""
        folder = Path.cwd()
        for kind in self._kinds:
            with Path(f"/proc/{self.pid}/ns/{kind}").open("rb") as namespace:
                if _libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"cannot enter the {kind} namespace")
        os.chdir(folder)

    def configure(self, tool: str, *arguments: str, script: str = "") -> None:
        command = self.command([_tool(tool), *arguments])
        done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
        if done.returncode != 0:
            raise UnavailableError(f"{tool} failed on {self.name}: {done.stderr.strip()}")

    def ip_commands(self, *lines: str) -> None:
        self.configure("ip", "-batch", "-", script="\n".join(lines) + "\n")

    def close(self) -> None:
        self._holder.kill()
        self._holder.communicate()


class Hosts:
    """host0, host1 and so on, each with an eth0 on one network. Leaving `with` ends them.

    A `link` with a round trip carries IPv4 only.
    """

    def __init__(
        self, count: int, *, ipv4: bool = True, ipv6: bool = False, link: Link | None = None
    ) -> None:
        self._hosts: list[Host] = []
        self._wire: subprocess.Popen[bytes] | None = None
        self._switch = Host("switch")
        self._folder = tempfile.TemporaryDirectory(prefix="plait-hosts-")
        try:
            for index in range(count):
                host = Host(f"host{index}", self._switch)
                self._hosts.append(host)
                host.ipv4 = f"10.77.0.{index + 1}" if ipv4 else ""
                host.ipv6 = f"fd77::{index + 1}" if ipv6 else ""
            if link and link.round_trip:
                self._add_wire(link)
            else:
                self.add_network("eth0", [[host.ipv4, host.ipv6] for host in self])
            if link:
                self.shape(f"{link.bits_per_second:.0f}bit")
            no_dns = Path(self._folder.name, "nsswitch.conf")
            no_dns.write_text("passwd: files\ngroup: files\nhosts: files\n")
            for host in self:
                if Path("/etc/nsswitch.conf").exists():
                    host.configure("mount", "--bind", str(no_dns), "/etc/nsswitch.conf")
                self.write_names(host, [f"{other.ip} {other.name}" for other in self])
                host.configure("mount", "--bind", f"{self._folder.name}/{host.name}", "/etc/hosts")
        except BaseException:
            self.close()
            raise

    def add_network(self, interface: str, addresses: Sequence[Sequence[str]]) -> None:
        """Connects all hosts by a new bridge, and gives each its addresses there."""
        lines = [f"link add name {interface} up type bridge"]
        for host in self:
            port = f"{host.name}-{interface}"
            lines.append(f"link add name {port} type veth peer name {interface} netns {host.pid}")
            lines.append(f"link set {port} master {interface} up")
        self._switch.ip_commands(*lines)
        for host, own in zip(self, addresses, strict=True):
            masked = [f"{ip}/64 nodad" if ":" in ip else f"{ip}/24" for ip in own if ip]
            added = [f"address add dev {interface} {address}" for address in masked]
            host.ip_commands("link set lo up", f"link set {interface} up", *added)

    def _add_wire(self, link: Link) -> None:
        words = [sys.executable, "-I", Path(__file__).with_name("wire.py"), link.bits_per_second]
        words += [link.round_trip / 2, *(host.pid for host in self)]
        pipe = subprocess.PIPE
        self._wire = subprocess.Popen(
            self._switch.command(words), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT
        )
        assert self._wire.stdout is not None
        if (line := self._wire.stdout.readline()) != b"\n":
            raise UnavailableError(line.decode().strip())
        for host in self:
            host.ip_commands(
                "link set lo up", "link set eth0 up", f"address add dev eth0 {host.ipv4}/24"
            )

    def write_names(self, host: Host, lines: Sequence[str]) -> None:
        """Replaces the host's /etc/hosts."""
        text = "\n".join(["127.0.0.1 localhost", *lines, ""])
        Path(self._folder.name, host.name).write_text(text)

    def shape(self, rate: str) -> None:
        """Limits what each host sends and receives, to a rate such as "1gbit"."""

        def limit(owner: Host, device: str, queue: str) -> None:
            bucket = ["tbf", "rate", rate, "burst", "256kb", "latency", queue]
            owner.configure("tc", "qdisc", "replace", "dev", device, "root", *bucket)

        for host in self:
            limit(host, "eth0", "20ms")
            if not self._wire:  # That limits its own ports.
                limit(self._switch, f"{host.name}-eth0", "100ms")

    def cut(self, host: Host, others: Sequence[Host] | None = None) -> None:
        """Silently drops the packets between `host` and `others`, by default all other hosts."""
        for other in others or [each for each in self if each is not host]:
            for receiver, sender in ((host, other), (other, host)):
                rules = [f"ip saddr {sender.ipv4} drop"] if sender.ipv4 else []
                rules += [f"ip6 saddr {sender.ipv6} drop"] if sender.ipv6 else []
                chain = "\n".join(["type filter hook input priority 0", *rules])
                script = f"table inet cuts {{\nchain input {{\n{chain}\n}}\n}}\n"
                receiver.configure("nft", "-f", "-", script=script)

    def heal(self) -> None:
        """Undoes all cuts."""
        for host in self:
            host.configure("nft", "-f", "-", script="table inet cuts\ndelete table inet cuts\n")

    def close(self) -> None:
        if self._wire:
            self._wire.kill()
            self._wire.communicate()
        for host in [*self._hosts, self._switch]:
            host.close()
        self._folder.cleanup()

    def __getitem__(self, index: int) -> Host:
        return self._hosts[index]

    def __len__(self) -> int:
        return len(self._hosts)

    def __enter__(self) -> "Hosts":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
