"""Slurm's commands, given to Slurm and to Allotment. This module runs again, inside namespaces of its own."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import namespaces, slurm
from .fifo import Fifo
from .peers import Peers
from .process import Failure, Figures, output

BROKER_PORT = 6000
SBATCH = "sbatch --parsable --mem=1 --output=/dev/null"
# Enough to keep two cores busy while some wait for a reply.
SUBMITTERS = 8
# Slurm writes its accounts in the background, long after `scancel` has returned.
ACCOUNTING_SECONDS = 180


@dataclass(frozen=True)
class System:
    """A cluster, and the folder of the commands that reach it."""

    commands: Path

    @property
    def environment(self) -> dict[str, str]:
        return {"PATH": f"{self.commands}:{os.environ['PATH']}"}

    def shell(self, line: str) -> str:
        return output(["sh", "-ec", line], self.environment).stdout

    def seconds(self, line: str, lines: int) -> float:
        """How long it takes to print so many lines."""
        start = time.perf_counter()
        printed = self.shell(line)
        seconds = time.perf_counter() - start
        if (count := printed.count("\n")) != lines:
            raise Failure(f"`{line}` of {self.commands} printed {count} lines, not {lines}")
        return seconds


def install(allot: Path, directory: Path) -> Path:
    """A copy starts sooner than the linker's own file, which is cached in smaller pieces."""
    (directory / "installed").mkdir(exist_ok=True)
    return Path(shutil.copy(allot, directory / "installed"))


def start_both(
    peers: Peers, allot: Path, directory: Path, nodes: int, cpus: int, settings: str, *, accounts: bool
) -> dict[str, System]:
    """Two clusters of like nodes. The settings are Slurm's."""
    slurm.start_cluster(peers, directory, nodes, cpus, settings, accounts=accounts, gangs=nodes > 1)
    os.environ["ALLOT_BROKER"] = address = f"127.0.0.1:{BROKER_PORT}"
    ours = System(directory / "commands")
    allot = install(allot, directory)
    output([allot, "slurm", "install", ours.commands])
    subprocess.Popen([allot, "serve", f"--listen={address}", "--data-dir=broker"], stdout=sys.stderr)
    slurm.wait_for("the broker", partial(slurm.is_listening, BROKER_PORT))
    agent = ["agent", "--run-jobs", "--allow-root-jobs", "--no-nvml", "--confine=off", "--address=127.0.0.1"]
    amounts = [f"--cpus={cpus}", f"--memory={slurm.NODE_MIB}MiB"]
    for name in (f"n{number}" for number in range(1, nodes + 1)):
        own = [f"--name={name}", f"--state-dir={directory}/agent-{name}"]
        subprocess.Popen([allot, *agent, *amounts, *own], stdout=sys.stderr)
    slurm.wait_for("the agents", lambda: ours.shell("sinfo -hN -o %t").split() == ["idle"] * nodes)
    return {"allot": ours, "slurm": System(peers.program("sbatch").parent)}


def measure(peers: Peers, allot: Path, data_dir: Path, kind: str, *sizes: int) -> Figures:
    return namespaces.measure(__name__, data_dir, [peers.root, allot, kind, *sizes], peers.environment())


def _in_turns(systems: dict[str, System], rounds: int, name: str, take: Callable[[System], float]) -> Figures:
    taken = [{side: take(system) for side, system in systems.items()} for _ in range(rounds)]
    return {f"{side}_{name}": [{"seconds": it[side]} for it in taken] for side in systems}


def _submissions(peers: Peers, allot: Path, directory: Path, rounds: int, slots: int, *sizes: int) -> Figures:
    jobs, tasks = sizes
    systems = start_both(peers, allot, directory, 1, slots, slurm.BATCH_SETTINGS, accounts=False)
    fifo = Fifo(directory / "fifo")
    Path("true").write_text("#!/bin/true\n")

    def array(system: System) -> float:
        last = shlex.quote(shlex.join(fifo.writer))
        start = time.perf_counter()
        system.shell(f"{SBATCH} --dependency=afterok:$({SBATCH} --array=1-{tasks} true) --wrap={last}")
        fifo.wait()
        return time.perf_counter() - start

    # Slurm's daemon sets a task's groups, which no other user may do.
    taken = _in_turns(systems, rounds, "array", array) if os.getuid() == 0 else {}
    loop = f"for job in $(seq {jobs}); do {SBATCH} --hold true; done"
    taken |= _in_turns(systems, rounds, "sbatch", lambda system: system.seconds(loop, jobs))
    return taken | {"slots": slots, "tasks": tasks, "submissions": jobs}


def _listings(peers: Peers, allot: Path, directory: Path, rounds: int, jobs: int) -> Figures:
    # Or else Slurm would forget the cancelled jobs before it has accounted for them all.
    systems = start_both(peers, allot, directory, 1, 1, "MinJobAge=300\n", accounts=True)
    Path("true").write_text("#!/bin/true\n")
    for system in systems.values():
        system.shell("scontrol update NodeName=n1 State=DRAIN Reason=bench")
        system.shell(f"seq {jobs} | xargs -P{SUBMITTERS} -I@ {SBATCH} --job-name=job@ true")
    taken = _in_turns(systems, rounds, "squeue", lambda system: system.seconds("squeue -h", jobs))
    for system in systems.values():
        system.shell("scancel --state=PENDING")
    # By default it starts at midnight, which may pass meanwhile.
    sacct = "sacct -n --starttime=now-1hour"
    slurm.wait_for(
        "accounting", lambda: systems["slurm"].shell(sacct).count("CANCELLED") == jobs, ACCOUNTING_SECONDS
    )
    taken |= _in_turns(systems, rounds, "sacct", lambda system: system.seconds(sacct, jobs))
    return taken | {"jobs": jobs}


if __name__ == "__main__":
    directory, root, allot, kind, *sizes = sys.argv[1:]
    kinds: dict[str, Callable[..., Figures]] = {"submissions": _submissions, "listings": _listings}
    print(json.dumps(kinds[kind](Peers(Path(root)), Path(allot), Path(directory), *map(int, sizes))))
