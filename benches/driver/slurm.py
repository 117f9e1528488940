"""One measurement of Slurm. This module runs again, inside namespaces of its own."""

import json
import os
import pwd
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from string import Template

from . import namespaces
from .fifo import Fifo
from .peers import Peers
from .process import ROOT, Figures, figures, output

# A node that is finishing a job takes no other, so there are enough that one is usually free.
NODES = 32
# The controller's. The nodes take the next ones, and in a new namespace all are free.
BASE_PORT = 7000
# Several times what the daemons take on two busy cores.
START_SECONDS = 30
# More than any run of allocations takes of one node.
NODE_CPUS = 64
# By default a batch job may wait 3 s for the scheduler, even beside a free CPU.
BATCH_SETTINGS = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0\n"


def measure(peers: Peers, data_dir: Path, clients: int, seconds: float) -> Figures:
    arguments = [peers.root, "allocations", clients, seconds]
    return namespaces.measure(__name__, data_dir, arguments, peers.environment())


def measure_tasks(peers: Peers, data_dir: Path, slots: int, tasks: int) -> Figures:
    return namespaces.measure(__name__, data_dir, [peers.root, "tasks", slots, tasks], peers.environment())


def _wait_for(what: str, is_ready: Callable[[], bool]) -> None:
    deadline = time.monotonic() + START_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"{what} did not start in {START_SECONDS} s")
        time.sleep(0.1)


def _is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", BASE_PORT)) == 0


def _start_cluster(peers: Peers, directory: Path, nodes: int, cpus: int, more_settings: str = "") -> None:
    namespaces.set_up(directory)
    settings = Template((ROOT / "benches/slurm/slurm.conf").read_text()).substitute(
        user=pwd.getpwuid(os.getuid()).pw_name,
        plugins=peers.slurm_plugins,
        directory=directory,
        nodes=nodes,
        cpus=cpus,
        port=BASE_PORT,
        node_ports=f"{BASE_PORT + 1}-{BASE_PORT + nodes}",
    )
    Path("slurm.conf").write_text(settings + more_settings)
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")

    def start(program: str, *arguments: str) -> None:
        subprocess.Popen([peers.program(program), *arguments], stdout=sys.stderr)

    output([peers.program("mungekey"), f"--keyfile={directory}/munge.key"])
    files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
    start(
        "munged", "--foreground", "--force", "--num-threads=4", f"--socket={directory}/munge.socket", *files
    )
    _wait_for("munged", Path("munge.pid").exists)
    start("slurmctld", "-D")
    _wait_for("slurmctld", _is_listening)
    for number in range(1, nodes + 1):
        start("slurmd", "-D", "-N", f"n{number}", "-d", str(peers.program("slurmstepd")))
    idle = [peers.program("sinfo"), "--noheader", "--Node", "--format=%t"]
    _wait_for("slurmd", lambda: output(idle).stdout.split() == ["idle"] * nodes)


def _allocations(peers: Peers, directory: Path, clients: str, seconds: str) -> Figures:
    _start_cluster(peers, directory, NODES, NODE_CPUS)
    return figures([peers.slurm_client, clients, seconds])


def _tasks(peers: Peers, directory: Path, slots: str, tasks: str) -> Figures:
    _start_cluster(peers, directory, 1, int(slots), BATCH_SETTINGS)
    fifo = Fifo(directory / "fifo")
    # Slurm runs only scripts, and this one needs no shell.
    Path("true").write_text("#!/bin/true\n")
    sbatch = [peers.program("sbatch"), "--parsable", "--mem=1", "--output=/dev/null"]
    start = time.perf_counter()
    array = output([*sbatch, f"--array=1-{tasks}", "true"]).stdout.strip()
    output([*sbatch, f"--dependency=afterok:{array}", f"--wrap={shlex.join(fifo.writer)}"])
    fifo.wait()
    return {"tasks": int(tasks), "tasks_per_second": int(tasks) / (time.perf_counter() - start)}


if __name__ == "__main__":
    directory, root, kind, *arguments = sys.argv[1:]
    take = {"allocations": _allocations, "tasks": _tasks}[kind]
    print(json.dumps(take(Peers(Path(root)), Path(directory), *arguments)))
