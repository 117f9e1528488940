"""A secured cluster of one machine, installed from the Debian package by the manual's own commands."""

import os
import re
import subprocess
from pathlib import Path
from typing import Any

from guest import Guest, User, until
from pages import BINARY, ROOT, code_blocks

DEPLOYMENT = "docs/operations/deployment.md"


def manual(page: str, text: str) -> str:
    """The page's one block of commands that has this text."""
    [block] = [block for language, block in code_blocks(page) if language == "sh" and text in block]
    return block


def tokens(printed: str) -> dict[str, str]:
    """Those in the output of `allot init`, by role."""
    return dict(zip(["join", "operator", "launcher"], re.findall(r"\ballot_\w+", printed), strict=True))


def install_package(guest: Guest) -> None:
    env = {**os.environ, "DPKG_DEB_COMPRESSOR_TYPE": "none"}
    package = subprocess.check_output([ROOT / "deploy/debian/build", BINARY], env=env, text=True)
    guest.root.write("/tmp/allotment.deb", Path(package.strip()).read_bytes())
    guest.root.run("apt update && apt install --yes /tmp/allotment.deb && mv /tmp/allotment.deb /root")


class Cluster:
    """Root is logged in as its operator, and alice as a launcher. Bob has no credentials."""

    def __init__(self, guest: Guest) -> None:
        self.guest, self.root, self.alice, self.bob = guest, guest.root, guest.alice, guest.bob
        install_package(guest)
        self.tokens = tokens(self.root.run(manual(DEPLOYMENT, "enable --now allot-broker")))
        self.root.run(f"token={self.tokens['join']}\n" + manual(DEPLOYMENT, "enable --now allot-agent"))
        self.root.run(f"allot login --broker head:7411 {self.tokens['operator']}")
        self.await_node()
        self.alice.run(f"token={self.tokens['launcher']}\n" + manual(DEPLOYMENT, "allot run"))

    def await_node(self) -> None:
        until("a ready node", lambda: "ready" in [it["state"] for it in self.root.json("allot nodes --json")])

    def allocations(self) -> list[dict[str, Any]]:
        return self.root.json("allot allocations --json")

    def is_running(self, command: str) -> bool:
        return self.root.succeeds(f"pgrep --exact --full '{command}'")

    def abandon(self, user: User, command: str, work: str) -> None:
        """Starts `allot run`, and kills both of its supervisors once the process `work` runs."""
        wrapper = user.start(f"allot run --cpus 1 --memory 64M -- {command}")
        until(work, lambda: self.is_running(work))
        # Stopped first, so that neither can act on the other's end.
        user.run(f'both="{wrapper} $(pgrep --parent {wrapper})"; kill -STOP $both; kill -KILL $both')

    def await_return(self, work: str) -> None:
        """Waits for every grant to end, by when the process `work` must be gone."""
        until("the grant to return", lambda: not self.allocations(), patience=90)
        assert not self.is_running(work)
