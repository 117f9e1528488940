"""Bursts of jobs on real agents, scaled or fixed. This module runs again, inside namespaces of its own."""

import json
import os
import random
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from . import namespaces
from .process import Figures, output
from .slurm import is_listening, wait_for

PORT = 6000
# The idle time is the scaler's default.
BOOT_MINUTES, IDLE_MINUTES = 2, 5
BURST_JOBS, BURST_EVERY_MINUTES, ARRIVAL_MINUTES = [8, 32, 16], 30, 2
JOB_MINUTES = (2, 10)
SHAPES = ["--cpus=1", "--cpus=2", "--cpus=4", "--cpus=8", "--cpus=2 --gpus=1", "--cpus=4 --gpus=2"]
# The cost and the node of each.
GROUPS = {"cpu": (1, "cpus = 16"), "gpu": (8, "cpus = 16, gpus = 4, gpu_model = 'A100'")}
# A machine is a file that holds its agent's process id. It is billed from its start to its stop.
START = """echo $(date +%s.%N) $ALLOT_GROUP 1 >>bill
flags="$ALLOT_AGENT_FLAGS --no-nvml --confine=off --address=127.0.0.1 --state-dir=agents"
(sleep {boot}; eval exec allot agent "$flags") &
echo $! >machines/$ALLOT_MACHINE
"""
STOP = """kill $(cat machines/$ALLOT_MACHINE)
echo $(date +%s.%N) $ALLOT_GROUP -1 >>bill
rm machines/$ALLOT_MACHINE
"""


def measure(allot: Path, data_dir: Path, speed: int) -> Figures:
    """Time passes `speed` times as fast as it would, and the figures are in the replay's time."""
    scaled = namespaces.measure(__name__, data_dir, [allot, speed, {}])
    fixed = namespaces.measure(__name__, data_dir, [allot, speed, json.dumps(scaled["peak"])])
    return {"speed": speed, "scaled": scaled, "fixed": fixed}


def _jobs() -> list[tuple[float, float, str]]:
    """The minute of each one's arrival, its minutes of work, and its flags."""
    chance = random.Random(1)
    return sorted(
        (
            burst * BURST_EVERY_MINUTES + chance.uniform(0, ARRIVAL_MINUTES),
            chance.uniform(*JOB_MINUTES),
            chance.choice(SHAPES),
        )
        for burst, jobs in enumerate(BURST_JOBS)
        for _ in range(jobs)
    )


def _start_cluster(minute: float, fleet: dict[str, int]) -> None:
    Path("machines").mkdir()
    Path("start").write_text(START.format(boot=BOOT_MINUTES * minute))
    Path("stop").write_text(STOP)
    lines = ["period = '100ms'", f"idle_after = '{1000 * IDLE_MINUTES * minute:.0f}ms'"]
    for name, (cost, node) in GROUPS.items():
        lines += [
            f"[groups.{name}]\nmin = {fleet.get(name, 0)}\nmax = {fleet.get(name, max(BURST_JOBS))}",
            f"cost = {cost}\nstart = 'sh start'\nlist = 'ls machines'\nstop = 'sh -e stop'",
            f"node = {{ {node}, memory = '64G', allow_root_jobs = true }}",
        ]
    Path("autoscale.toml").write_text("\n".join(lines))
    subprocess.Popen(["allot", "serve", f"--listen=127.0.0.1:{PORT}", "--data-dir=broker"], stdout=sys.stderr)
    wait_for("the broker", partial(is_listening, PORT))
    subprocess.Popen(["allot", "autoscale", "--config=autoscale.toml"], stdout=sys.stderr)
    wait_for("the fleet", lambda: len(_listed("nodes")) == sum(fleet.values()))


def _listed(*command: str) -> list[Figures]:
    listed: list[Figures] = json.loads(output(["allot", *command, "--json"]).stdout)
    return listed


def _bill() -> tuple[float, dict[str, int]]:
    """The machine-seconds, and the most machines that each group had at once."""
    seconds, running, peak = 0.0, dict.fromkeys(GROUPS, 0), dict.fromkeys(GROUPS, 0)
    for moment, group, change in sorted(map(str.split, Path("bill").read_text().splitlines())):
        seconds -= int(change) * float(moment)
        running[group] += int(change)
        peak[group] = max(peak[group], running[group])
    return seconds, peak


def _replay(speed: int, fleet: dict[str, int]) -> Figures:
    minute = 60 / speed
    _start_cluster(minute, fleet)
    start, ids = time.monotonic(), []
    for arrival, minutes, flags in _jobs():
        time.sleep(max(0, start + arrival * minute - time.monotonic()))
        submit = ["allot", "submit", "--quiet", "--wait-for-nodes", *flags.split()]
        ids.append(output([*submit, "--", "sleep", f"{minutes * minute:.3f}"]).stdout.strip())
    length = len(BURST_JOBS) * BURST_EVERY_MINUTES * minute
    # It fails unless every job has succeeded.
    output(["allot", "wait", *ids], timeout=length)
    if fleet:
        seconds, peak = sum(fleet.values()) * max(length, time.monotonic() - start), fleet
    else:
        wait_for("the scaling down to no machine", lambda: not os.listdir("machines"))
        seconds, peak = _bill()
    waits = [
        speed * (it["started_unix_ms"] - it["submitted_unix_ms"]) / 1000 for it in _listed("jobs", "--all")
    ]
    return {
        "jobs": len(waits),
        "peak": peak,
        "machine_hours": seconds * speed / 3600,
        "mean_wait_seconds": statistics.mean(waits),
        "median_wait_seconds": statistics.median(waits),
        "max_wait_seconds": max(waits),
    }


if __name__ == "__main__":
    directory, allot, speed, fleet = sys.argv[1:]
    namespaces.set_up(Path(directory))
    Path("allot").symlink_to(allot)
    os.environ |= {"PATH": f"{directory}:{os.environ['PATH']}", "ALLOT_BROKER": f"127.0.0.1:{PORT}"}
    print(json.dumps(_replay(int(speed), json.loads(fleet))))
