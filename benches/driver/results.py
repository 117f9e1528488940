"""The figures of each section, kept in a file so that one can be taken again without the others."""

import json
import os
import re
import statistics
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from .peers import Peers
from .process import Figures, output


class Missing(Exception):
    """A section has no figures. The message is what the page says in their place."""


class Results:
    def __init__(self, path: Path, *, keep: bool) -> None:
        self._path = path
        self._sections: Figures = json.loads(path.read_text()) if keep and path.exists() else {}

    def record(self, section: str, setting: str, outcome: Figures) -> None:
        """`outcome` has either `figures` or `error`."""
        date = datetime.now(UTC).date().isoformat()
        self._sections[section] = {"date": date, "setting": setting, **outcome}
        draft = self._path.with_suffix(".new")
        draft.write_text(json.dumps(self._sections, indent=1) + "\n")
        draft.replace(self._path)

    def __getitem__(self, section: str) -> Figures:
        if section not in self._sections:
            raise Missing("not measured")
        if "error" in self._sections[section]:
            raise Missing("failed")
        figures: Figures = self._sections[section]["figures"]
        return figures

    def median(self, section: str, side: str, key: str) -> float:
        return statistics.median(column(self[section][side], key))

    def provenance(self) -> str:
        dates, settings = (sorted({s[key] for s in self._sections.values()}) for key in ("date", "setting"))
        return f"Measured on {' and '.join(dates)}: {'; and '.join(settings)}." if dates else "Not measured."


def column(rounds: Sequence[Figures], key: str) -> list[float]:
    return [float(taken[key]) for taken in rounds]


def setting(data_dir: Path, peers: Peers) -> str:
    """The hardware and the peers' versions, in words."""
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    system = os.uname()
    packages = {"Redis": "redis-server", "etcd": "etcd-server", "Slurm": "slurmctld"}
    versions = [f"{name} {peers.version(it).split(':')[-1].split('-')[0]}" for name, it in packages.items()]
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else system.machine}), {memory:.0f} GiB, "
        f"Linux {system.release.split('-')[0]}, {filesystem(data_dir)}; {', '.join(versions)}"
    )


def filesystem(directory: Path) -> str:
    return output(["findmnt", "--noheadings", "--output=FSTYPE", "--target", directory]).stdout.split()[-1]
