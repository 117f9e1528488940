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
from functools import partial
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
NODE_MIB = 262144
# The defaults of MariaDB and slurmdbd.
DATABASE_PORT, ACCOUNTING_PORT = 3306, 6819
# By default a batch job may wait 3 s for the scheduler, even beside a free CPU.
BATCH_SETTINGS = "SchedulerParameters=batch_sched_delay=0,sched_min_interval=0\n"


def measure(peers: Peers, data_dir: Path, clients: int, seconds: float) -> Figures:
    arguments = [peers.root, "allocations", clients, seconds]
    return namespaces.measure(__name__, data_dir, arguments, peers.environment())


def measure_tasks(peers: Peers, data_dir: Path, slots: int, tasks: int) -> Figures:
    return namespaces.measure(__name__, data_dir, [peers.root, "tasks", slots, tasks], peers.environment())


def wait_for(what: str, is_ready: Callable[[], bool], seconds: int = START_SECONDS) -> None:
    deadline = time.monotonic() + seconds
    while not is_ready():
        if time.monotonic() > deadline:
            sys.exit(f"{what} is not ready after {seconds} s")
        time.sleep(0.1)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_cluster(
    peers: Peers,
    directory: Path,
    nodes: int,
    cpus: int,
    more_settings: str = "",
    *,
    accounts: bool = False,
    gangs: bool = False,
) -> None:
    namespaces.set_up(directory)
    user = pwd.getpwuid(os.getuid()).pw_name

    def configure(name: str, more: str = "") -> None:
        settings = Template((ROOT / "benches/slurm" / name).read_text()).substitute(
            user=user,
            plugins=peers.slurm_plugins,
            directory=directory,
            nodes=nodes,
            cpus=cpus,
            memory=NODE_MIB,
            port=BASE_PORT,
            node_ports=f"{BASE_PORT + 1}-{BASE_PORT + nodes}",
        )
        # Each command would complain of a setting that is given twice.
        replaced = tuple(line.partition("=")[0] + "=" for line in more.splitlines())
        kept = [line for line in settings.splitlines(keepends=True) if not line.startswith(replaced)]
        # slurmdbd refuses a file that others may read.
        Path(name).touch(0o600)
        Path(name).write_text("".join(kept) + more)

    if accounts:
        more_settings += "AccountingStorageType=accounting_storage/slurmdbd\n"
        more_settings += f"AccountingStoragePass={directory}/munge.socket\n"
    configure("slurm.conf", more_settings)
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")

    # A daemon tells by its name which one it is. With Debian's suffix, slurmctld crashes in its accounting.
    for name in ("munged", "mariadbd", "slurmdbd", "slurmctld", "slurmd", "slurmstepd"):
        Path(name).symlink_to(peers.program(name))

    def start(program: str, *arguments: str) -> None:
        subprocess.Popen([directory / program, *arguments], stdout=sys.stderr)

    def start_munged(name: str) -> None:
        files = [f"--{kind}-file={directory}/{name}.{kind}" for kind in ("pid", "seed")]
        files += [f"--key-file={directory}/munge.key", f"--socket={directory}/{name}.socket"]
        start("munged", "--foreground", "--force", "--num-threads=4", *files)
        wait_for("munged", Path(f"{name}.pid").exists)

    output([peers.program("mungekey"), f"--keyfile={directory}/munge.key"])
    start_munged("munge")
    if accounts:
        Path("database").mkdir()
        files = [f"--datadir={directory}/database", f"--tmpdir={directory}", "--socket=socket"]
        start("mariadbd", "--no-defaults", "--skip-grant-tables", f"--user={user}", *files)
        wait_for("mariadbd", partial(is_listening, DATABASE_PORT))
        configure("slurmdbd.conf")
        start("slurmdbd", "-D")
        wait_for("slurmdbd", partial(is_listening, ACCOUNTING_PORT))
    start("slurmctld", "-D")
    wait_for("slurmctld", partial(is_listening, BASE_PORT))
    for number in range(1, nodes + 1):
        settings = directory / "slurm.conf"
        # A job on several nodes sends them all one credential, and a munged accepts it only once.
        if gangs:
            start_munged(f"munge{number}")
            own = settings.read_text().replace("munge.socket", f"munge{number}.socket")
            settings = directory / f"n{number}.conf"
            settings.write_text(own)
        start("slurmd", "-D", "-f", str(settings), "-N", f"n{number}", "-d", f"{directory}/slurmstepd")
    idle = [peers.program("sinfo"), "--noheader", "--Node", "--format=%t"]
    wait_for("slurmd", lambda: output(idle).stdout.split() == ["idle"] * nodes)


def _allocations(peers: Peers, directory: Path, clients: str, seconds: str) -> Figures:
    start_cluster(peers, directory, NODES, NODE_CPUS)
    return figures([peers.slurm_client, clients, seconds])


def _tasks(peers: Peers, directory: Path, slots: str, tasks: str) -> Figures:
    start_cluster(peers, directory, 1, int(slots), BATCH_SETTINGS)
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
