"""Gives the same commands to Debian's Slurm and to Allotment, and compares what they print.

Both run in namespaces of their own, as in the benchmark. The exit status is 1 if they differ in a way that
known.py does not list, or if it lists a difference that is gone.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from difflib import ndiff
from pathlib import Path

from cases import HELPERS, SCENES
from driver import namespaces, slurm
from driver.commands import System, start_both
from driver.peers import Peers
from driver.process import ROOT, Failure
from known import KNOWN

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()
NODES, CPUS = 2, 4
# As in Allotment, ended jobs stay for 300 s, a job that names no memory does not take all of a node's, and
# one that could never run is refused.
SETTINGS = f"{slurm.BATCH_SETTINGS}MinJobAge=300\nSelectTypeParameters=CR_CPU\nEnforcePartLimits=ALL\n"
CASE_SECONDS = 20
TIMES = [
    (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", "YYYY-MM-DDTHH:MM:SS"),
    (r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d \d{4}", "DATE"),
    # Time used. No case sets a limit of less than a minute.
    (r"( 0|RunTime=00:00):[0-5]\d ", r"\1:SS "),
    (r"(?<=_PID=)\d+", "PID"),
]


def observe(system: System, directory: Path, command: str) -> dict[str, str]:
    """What is compared, by name: the status, the first line of the errors, and the output or its fields."""
    directory.mkdir(parents=True, exist_ok=True)
    inherited = {name: os.environ[name] for name in ("ALLOT_BROKER", "SLURM_CONF", "LD_LIBRARY_PATH")}
    ended = subprocess.run(
        ["timeout", str(CASE_SECONDS), "bash", "-c", f"{HELPERS}\n{command}"],
        cwd=directory,
        env={**inherited, **system.environment, "HOME": str(directory), "USER": "root"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if ended.returncode == 124:
        # The two sides' words differ, so that this never agrees.
        return {"timeout": f"{system.commands} did not end in {CASE_SECONDS} s"}

    def plain(text: str) -> str:
        for pattern, replacement in TIMES:
            text = re.sub(pattern, replacement, text)
        return text.replace(str(directory), "DIRECTORY")

    seen = {"status": str(ended.returncode), "stderr": plain(ended.stderr).partition("\n")[0]}
    if not command.endswith(("# variables", "# fields")):
        return seen | {"stdout": plain(ended.stdout)}
    text = plain(ended.stdout)
    if "-w " not in command:
        # Either node may be the first. The variables list them in the order of the ranks.
        text = re.sub(r"(SLURMD_NODENAME|BatchHost)=n\d", r"\1=NODE", text)
        text = text.replace("NODELIST=n[2,1]", "NODELIST=n[1-2]")
    return seen | dict(re.findall(r"(?<!\S)([A-Z][\w:/]*)=(\S*)", text))


def align_ids(systems: list[System]) -> None:
    """Has both give their next job the same id. Slurm also spends ids on refusals and on an array's tasks."""

    def spend(system: System) -> int:
        return int(system.shell("id=$(sbatch --parsable -H -J spent --wrap=true); scancel $id; echo $id"))

    ids = [spend(system) for system in systems]
    while ids[0] != ids[1]:
        behind = ids.index(min(ids))
        ids[behind] = spend(systems[behind])


def compare(systems: dict[str, System], directory: Path, scenes: list[str]) -> bool:
    agreed, excused, failed, used = 0, 0, 0, set()
    cases = [(scene, line) for scene in scenes for line in SCENES[scene].strip().splitlines()]
    for scene, command in cases:
        if re.search("sbatch|srun|salloc|submit|batch ", command):
            align_ids(list(systems.values()))
        with ThreadPoolExecutor() as pool:
            runs = [
                pool.submit(observe, it, directory / side / scene, command) for side, it in systems.items()
            ]
        ours, theirs = (run.result() for run in runs)
        names = ours.keys() | theirs.keys()
        if command.endswith("# fields") and "timeout" not in names:
            names = ours.keys() & theirs.keys()
        differing = sorted(name for name in names if ours.get(name) != theirs.get(name))
        unknown = []
        for name in differing:
            rows = {row for row in KNOWN if row.command in command and name in row.names.split()}
            used |= rows
            unknown += [] if rows else [name]
        agreed += not differing
        excused += bool(differing) and not unknown
        failed += bool(unknown)
        if unknown:
            print(f"{scene}: {command}")
        for name in unknown:
            lines = ndiff(*(it.get(name, "(unset)").splitlines() for it in (theirs, ours)))
            for line in lines:
                if side := {"-": "slurm", "+": "allot"}.get(line[0]):
                    print(f"    {name}, {side}: {line[2:]!r}", flush=True)
    stale = [row for row in KNOWN if row not in used] if scenes == list(SCENES) else []
    for row in stale:
        print(f"No longer differs, so remove it from known.py: {row.names} of `{row.command}`")
    print(f"{agreed} cases agree, {excused} differ only as known.py says, and {failed} differ otherwise.")
    return not failed and not stale


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/differential/run", description=__doc__)
    parser.add_argument("--allot", type=Path, metavar="PATH", help="use this binary, and build nothing")
    parser.add_argument(
        "--only", action="append", choices=SCENES, help="run only this scene; may be repeated"
    )
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    allot, peers = (args.allot or TARGET / "debug/allot").absolute(), Peers(TARGET / "benches/peers")
    if args.inside:
        systems = start_both(peers, allot, args.inside, NODES, CPUS, SETTINGS, accounts=True)
        return 0 if compare(systems, args.inside, args.only or list(SCENES)) else 1
    if os.getuid() != 0:
        parser.error("Slurm runs jobs only for a daemon that is root; run this as root")
    if args.allot is None:
        build = ["cargo", "build", "--workspace", "--locked", "--bin=allot", "--test=processes"]
        subprocess.run(build, cwd=ROOT, check=True)
    elif not allot.is_file():
        parser.error(f"there is no program at {allot}")
    peers.unpack()
    log = TARGET / "differential.log"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, log.open("w") as errors:
        inside = [sys.executable, __file__, *sys.argv[1:], f"--inside={directory}"]
        environment = {**os.environ, **namespaces.paths(), **peers.environment()}
        ended = subprocess.run([*namespaces.unshare(), *inside], env=environment, stderr=errors, check=False)
    if ended.returncode != 0:
        print(f"The servers' messages, and any failure to run a case, are in {log}.", file=sys.stderr)
    return ended.returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"tests/differential/run: {error}")
