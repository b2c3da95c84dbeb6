"""Turns --listen, --join and --restart into the settings PLAIT_JOIN and PLAIT_JOIN_ONLY."""

import os
import re
from collections.abc import Mapping

# For Plait's own jobs, which must not join one that the user's environment names.
NO_JOINING = {"PLAIT_JOIN": "", "PLAIT_JOIN_ONLY": ""}

_NAME = re.compile(r"[\w.-]+", re.ASCII)
_HOST = r"(?:[\w.-]+|\[[\w:.%-]+\])"
_HOSTS_AND_PORT = re.compile(rf"{_HOST}(?:,{_HOST})*:(\d{{1,5}})", re.ASCII)


def _check_join_address(where: str, source: str, env: Mapping[str, str]) -> None:
    """Refuses here what would otherwise fail on every rank, and again after each restart."""
    if _NAME.fullmatch(where):
        return
    address = _HOSTS_AND_PORT.fullmatch(where)
    if not address or not 0 < int(address[1]) < 65536:
        raise ValueError(
            f"{source} must be a name of letters, digits and ._- or else HOST[,HOST...]:PORT, "
            f"got {where!r}"
        )
    if not env.get("PLAIT_SECRET"):
        raise ValueError(
            f"{source} names a TCP port, so PLAIT_SECRET must be set, to the same value on all "
            "hosts; `openssl rand -hex 32` makes one"
        )


def join_variables(
    env: Mapping[str, str], listen: str | None, join: str | None, restart: bool, dashes: str = ""
) -> dict[str, str]:
    """Returns what to add to `env`, or raises ValueError. `dashes` goes before options' names."""
    if listen is not None and join is not None:
        raise ValueError(
            f"give {dashes}listen or {dashes}join, not both: {dashes}listen also joins a job that "
            "already runs"
        )
    if listen is not None:
        _check_join_address(listen, f"{dashes}listen", env)
        return {"PLAIT_JOIN": listen, "PLAIT_JOIN_ONLY": "0"}
    if join is not None:
        _check_join_address(join, f"{dashes}join", env)
        return {"PLAIT_JOIN": join, "PLAIT_JOIN_ONLY": "1"}
    if not restart:
        return {}
    if env.get("PLAIT_JOIN"):
        _check_join_address(env["PLAIT_JOIN"], "PLAIT_JOIN", env)
        return {}
    if env.get("PLAIT_JOIN_ONLY") == "1":
        raise ValueError("PLAIT_JOIN_ONLY is set, but no PLAIT_JOIN says which job to join")
    return {"PLAIT_JOIN": f"run-{os.urandom(12).hex()}"}
