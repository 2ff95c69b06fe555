"""Run a command where Ray can reach nothing but itself: python benchmarks/isolated.py COMMAND…

Ray contacts cloud metadata and an outside address even with usage statistics off, so tests and benchmarks start it
only in a network namespace that holds just loopback. A PID namespace ends every process with the command.
"""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_NAMESPACES = "setpriv --pdeathsig KILL unshare --map-root-user --net --mount --pid --fork --kill-child --mount-proc"
# The shell stays as process 1, where it reaps orphans.
_SET_UP = 'ip link set lo up && mount --bind "$HOME/resolv.conf" /etc/resolv.conf && "$@"; exit $?'
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "GLOO_SOCKET_IFNAME": "lo"}


def run(command: Sequence[Any], **options: Any) -> subprocess.CompletedProcess:
    """As subprocess.run."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        environment |= _SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
        return subprocess.run(
            [*_NAMESPACES.split(), "sh", "-c", _SET_UP, "sh", *map(str, command)], env=environment, **options
        )


def obstacle() -> str | None:
    """Why no namespace can be made here, if none can."""
    try:
        attempt = run(["true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (attempt.stderr.strip() or "unshare failed") if attempt.returncode else None


def require_inside() -> None:
    """For whatever is about to start Ray."""
    is_set_up = all(os.environ.get(name) == value for name, value in _SETTINGS.items())
    if not is_set_up or [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray must not be started outside the namespace. Run this through benchmarks/isolated.py.")


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]).returncode)
