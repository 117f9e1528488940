"""Debian's Redis, etcd, Slurm and MariaDB, unpacked. Installing them would start their services."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from .process import ROOT, Failure, output

PACKAGES = [
    "redis-server",
    "redis-tools",
    "etcd-server",
    "slurmctld",
    "slurmd",
    "slurm-client",
    "slurm-wlm-basic-plugins",
    "libslurm-dev",
    "munge",
    "slurmdbd",
    "slurm-wlm-mysql-plugin",
    "mariadb-server-core",
]


@dataclass(frozen=True)
class Peers:
    root: Path

    def unpack(self) -> None:
        """Fetches the packages, and the libraries of theirs that this machine lacks. It needs no root."""
        # The client is built last, so a directory that is half made is made again.
        if not self.slurm_client.exists() or not all(any(self.root.glob(f"{it}_*.deb")) for it in PACKAGES):
            shutil.rmtree(self.root, ignore_errors=True)
            self.root.mkdir(parents=True)
            plan = output(["apt-get", "install", "--simulate", "--no-install-recommends", *PACKAGES]).stdout
            missing = re.findall(r"^Inst (\S+)", plan, re.MULTILINE)
            output(["apt-get", "download", *sorted({*PACKAGES, *missing})], cwd=self.root)
            for package in self.root.glob("*.deb"):
                output(["dpkg-deb", "--extract", package, self.root])
        folders = [f"-I{self.root}/usr/include", f"-L{self.slurm_plugins.parent}"]
        source = ROOT / "benches/slurm/client.c"
        build = ["cc", "-O2", "-Wall", "-pthread", *folders, source, "-lslurm", "-o", self.slurm_client]
        output(build, self.environment())

    @property
    def slurm_client(self) -> Path:
        return self.root / "slurm-client"

    @property
    def slurm_plugins(self) -> Path:
        return self._find("usr/lib/*/slurm-wlm")

    def program(self, name: str) -> Path:
        # Debian adds a suffix to the names of Slurm's daemons.
        return self._find(f"usr/*bin/{name}*")

    def version(self, package: str) -> str:
        return output(["dpkg-deb", "--field", self._find(f"{package}_*.deb"), "Version"]).stdout.strip()

    def environment(self) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": f"{self.slurm_plugins.parent}:{self.slurm_plugins}"}

    def _find(self, pattern: str) -> Path:
        for path in sorted(self.root.glob(pattern)):
            return path
        raise Failure(f"{self.root} has no {pattern}; remove it and run again")
