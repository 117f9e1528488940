"""Measures Allotment beside Redis, etcd, Slurm, HyperQueue and the floor, and rewrites docs/performance.md.

The exit status is 1 if a section fails. A missed target is a result, and the page says so.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import page
from .peers import Peers
from .process import ROOT, Failure
from .results import Results, filesystem, setting
from .sections import NODE_LIST, SECTIONS, TRIAL, Bench, Sizes, logs_in

TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute()
WORK = TARGET / "benches"
PAGE = ROOT / "docs/performance.md"


def _section_names(text: str) -> list[str]:
    names = text.replace(",", " ").lower().split()
    for name in names:
        if name not in SECTIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SECTIONS)}")
    return names


def _arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    add = parser.add_argument
    add("--openb", type=path, metavar="DIR", help="the CSV files of Alibaba's trace; packing needs them")
    add("--swf", type=path, metavar="DIR", help="logs of the Parallel Workloads Archive; waits needs them")
    only = f"take only these again, and keep the others ('' only renders): {', '.join(SECTIONS)}"
    add("--only", type=_section_names, metavar="SECTION,...", help=only)
    add("--allot", type=path, metavar="PATH", help="with --measure: use these binaries, and build nothing")
    add("--measure", type=path, metavar="PATH", help="the program of the package allotment-benches")
    add("--data-dir", type=path, metavar="DIR", default=WORK, help="the disk to measure (target/benches)")
    add("--trial", action="store_true", help="check the set-up at tiny sizes, into target/benches/trial")
    args = parser.parse_args()
    if (args.allot is None) != (args.measure is None):
        parser.error("give both --allot and --measure, or neither")
    for program in filter(None, [args.allot, args.measure]):
        if not program.is_file():
            parser.error(f"there is no program at {program}")
    if args.openb and not (args.openb / NODE_LIST).is_file():
        parser.error(f"{args.openb} has no {NODE_LIST}; name the trace's csv folder")
    if args.only and "packing" in args.only and not args.openb:
        parser.error("packing needs --openb DIR")
    if args.swf and not logs_in(args.swf):
        parser.error(f"{args.swf} has no *.swf or *.swf.gz; name the folder of the logs")
    if args.only and "waits" in args.only and not args.swf:
        parser.error("waits needs --swf DIR")
    return args


def _note(words: str) -> None:
    print(words, file=sys.stderr, flush=True)


def _take(names: list[str], args: argparse.Namespace, results: Results) -> list[str]:
    """Returns the sections that failed."""
    args.data_dir.mkdir(parents=True, exist_ok=True)
    if filesystem(args.data_dir) in ("tmpfs", "ramfs"):
        raise Failure(f"{args.data_dir} is in memory, where a sync is free; choose a disk with --data-dir")
    peers = Peers(WORK / "peers")
    peers.unpack()
    if args.allot is None:
        build = [
            "cargo",
            "build",
            "--profile=dist",
            "--locked",
            "--workspace",
            "--bin=allot",
            "--example=measure",
        ]
        subprocess.run(build, cwd=ROOT, check=True)
    allot = args.allot or TARGET / "dist/allot"
    measure = args.measure or TARGET / "dist/examples/measure"
    machine, failed = setting(args.data_dir, peers), []
    for name in names:
        _note(f"Measuring {name}…")
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=args.data_dir, ignore_cleanup_errors=True) as data_dir:
            sizes = TRIAL if args.trial else Sizes()
            bench = Bench(allot, measure, peers, Path(data_dir), args.openb, args.swf, sizes)
            try:
                results.record(name, machine, {"figures": SECTIONS[name](bench)})
                _note(f"  done in {time.monotonic() - started:.0f} s")
            except (Failure, OSError, ValueError) as error:
                results.record(name, machine, {"error": str(error)})
                _note(f"  FAILED: {error}")
                failed.append(name)
    return failed


def main() -> None:
    args = _arguments()
    # The servers are in process groups of their own, and are ended on the way out.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    folder = WORK / "trial" if args.trial else WORK
    folder.mkdir(parents=True, exist_ok=True)
    results = Results(
        (folder if args.trial else ROOT / "benches") / "results.json", keep=args.only is not None
    )
    traces = {"packing": args.openb, "waits": args.swf}
    everything = [name for name in SECTIONS if traces.get(name, True)]
    names = everything if args.only is None else args.only
    failed = _take(names, args, results) if names else []
    written = folder / PAGE.name if args.trial else PAGE
    page.write(results, PAGE, written)
    print(page.targets(results))
    _note(f"Wrote {written}.")
    if failed:
        raise Failure(f"some sections failed; take them again with --only {','.join(failed)}")


if __name__ == "__main__":
    try:
        main()
    except (Failure, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"benches/run: {error}")
    except KeyboardInterrupt:
        sys.exit("benches/run: interrupted; the sections that ended are kept, and --only takes the others")
