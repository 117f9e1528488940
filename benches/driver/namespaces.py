"""Runs a module of the driver in network, host-name and process namespaces of its own.

The daemons of Slurm and HyperQueue listen on every address, and there they have only a loopback that nothing
else reaches. They all end with the module.
"""

import os
import socket
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from .process import ROOT, Figures, figures, output


def unshare() -> list[str]:
    as_user = [] if os.getuid() == 0 else ["--map-current-user", "--keep-caps"]
    return ["unshare", *as_user, "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]


def paths() -> dict[str, str]:
    # `ip` is there, and only root has it on the path.
    return {"PATH": f"{os.environ['PATH']}:/usr/sbin", "PYTHONPATH": str(ROOT / "benches")}


def measure(
    module: str, data_dir: Path, arguments: Sequence[object], environment: Mapping[str, str] | None = None
) -> Figures:
    """The figures that the module prints. Its first argument is a new directory."""
    # After an interrupt the daemons write for a moment longer, and a failed removal would hide the interrupt.
    with tempfile.TemporaryDirectory(prefix="peer-", dir=data_dir, ignore_cleanup_errors=True) as directory:
        inside = [sys.executable, "-m", module, directory, *arguments]
        return figures([*unshare(), *inside], {**paths(), **(environment or {})})


def set_up(directory: Path) -> None:
    """The module calls this first."""
    if os.getpid() != 1:
        sys.exit("this runs only in the namespaces that benches/run makes for it")
    # The first process inherits every orphan, and to Slurm a job has not ended while one is a zombie.
    if module := os.fork():
        while (ended := os.wait())[0] != module:
            pass
        os._exit(os.waitstatus_to_exitcode(ended[1]))
    output(["ip", "link", "set", "lo", "up"])
    # Slurm resolves with AI_ADDRCONFIG, which finds nothing on a host whose only address is 127.0.0.1.
    output(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"])
    socket.sethostname("localhost")
    os.chdir(directory)
