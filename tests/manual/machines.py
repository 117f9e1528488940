"""Machines on a network of their own, so that the manual's host names and default port reach nothing else."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import ClassVar

from pages import BINARY, ROOT

ADDRESSES = {"head": "192.0.2.1", "node1": "192.0.2.2", "node2": "192.0.2.3", "gpubox": "192.0.2.4"}
# `ip` is in a directory that an ordinary user's PATH lacks.
PATH = "/usr/sbin:/sbin:/usr/bin:/bin"
PATIENCE_SECONDS = 60
_ENV = ["env", "--default-signal=INT"]


class Terminal:
    """One command, with its two output streams in the order of their writing."""

    def __init__(self, arguments, folder):
        descriptor, self._log = tempfile.mkstemp(dir=folder)
        with open(descriptor, "wb") as log:
            self._process = subprocess.Popen(
                arguments,
                env={"PATH": PATH},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def output(self):
        return Path(self._log).read_text(encoding="utf-8", errors="replace")

    def run_until(self, is_shown):
        """Returns once the output satisfies `is_shown`, the command has ended, or it has taken too long."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_shown(self.output()) and self._process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)

    def exits(self, status):
        assert self._process.wait(PATIENCE_SECONDS) == status, self.output()

    def interrupt(self):
        os.killpg(self.pid, signal.SIGINT)

    def close(self):
        if self._process.poll() is None:
            os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()


class Network(contextlib.ExitStack):
    """Each machine has its own address, host name, processes and `/etc`, and a user who is not root."""

    # What makes the namespace that all the machines are in, and what joins it.
    _UNSHARE, _JOIN = "--map-root-user", "--user --preserve-credentials"
    _USERS: ClassVar = {"ada": 1000}

    def __init__(self, folder):
        super().__init__()
        self._folder, self._keepers = folder, {}
        for name in ("bin", "etc", "home"):
            (folder / name).mkdir()
        (folder / "bin/allot").symlink_to(BINARY)
        hosts = {"localhost": "127.0.0.1"} | ADDRESSES
        (folder / "etc/hosts").write_text("".join(f"{address} {name}\n" for name, address in hosts.items()))
        users = self._USERS.items()
        (folder / "etc/passwd").write_text("".join(f"{u}:x:{n}:{n}::/home/{u}:/bin/sh\n" for u, n in users))
        (folder / "etc/group").write_text("".join(f"{u}:x:{n}:\n" for u, n in users))
        for user in self._USERS:
            self.home(user).mkdir()

    def home(self, user):
        """All machines share it."""
        return self._folder / "home" / user

    def type(self, user, machine, command):
        if machine not in self._keepers:
            self._boot(machine)
        keeper = self._keepers[machine]
        # Ctrl-C is for the command alone, so that `nsenter` lives to pass on its exit status.
        enter = f"env --ignore-signal=INT {self._enter(keeper)} --mount --uts"
        enter += f" --pid=/proc/{keeper}/ns/pid_for_children"
        return self._start(enter, *self._log_in(user), f"USER={user}", "bash", "-c", command)

    def _log_in(self, user):
        """A command that becomes the user, and ends with `env`."""
        home = self.home(user)
        # This Python has the library.
        path = f"PATH={self._folder}/bin:{Path(sys.executable).parent}:{PATH}"
        become = ["unshare", f"--map-user={self._USERS[user]}", f"--map-group={self._USERS[user]}"]
        return [*become, *_ENV, f"--chdir={home}", f"HOME={home}", f"TMPDIR={home}", path]

    def _install(self, folder):
        """A script that sets a new machine's files up."""
        return f"mount --bind {folder}/etc /etc"

    def _boot(self, machine):
        if not self._keepers:
            bridge = "ip link add lan type bridge && ip link set lan up"
            self._keepers["switch"] = self._keep(f"unshare {self._UNSHARE} --net", bridge)
        switch = self._enter(self._keepers["switch"])
        keeper = self._keepers[machine] = self._keep(
            f"{switch} unshare --net --mount --uts --pid --fork --mount-proc",
            f"{self._install(shlex.quote(str(self._folder)))} && hostname {machine} && ip link set lo up",
        )
        for place, command in [
            (switch, f"ip link add {machine} type veth peer name eth0 netns {keeper}"),
            (switch, f"ip link set {machine} master lan up"),
            (self._enter(keeper), f"ip addr add {ADDRESSES[machine]}/24 dev eth0"),
            (self._enter(keeper), "ip link set eth0 up"),
        ]:
            self._start(f"{place} {command}").exits(0)

    def _keep(self, unshare, setup):
        """The id of a process that holds new namespaces. They end with it, at the latest by themselves."""
        keeper = self._start(unshare, "sh", "-c", f"{setup} && echo booted && exec sleep 600")
        keeper.run_until(lambda output: "booted" in output)
        assert keeper.output() == "booted\n"
        return keeper.pid

    def _start(self, words, *arguments):
        terminal = Terminal([*shlex.split(words), *arguments], self._folder)
        self.callback(terminal.close)
        return terminal

    def _enter(self, keeper):
        return f"nsenter --target {keeper} {self._JOIN} --net"


class Servers(Network):
    """Machines that have the Debian package, root and two other users. Real user ids take a real root."""

    _UNSHARE = _JOIN = ""
    _USERS: ClassVar = {"root": 0, "allot": 60000, "alice": 60001, "bob": 60002}

    def __init__(self, folder):
        super().__init__(folder)
        for user, number in self._USERS.items():
            os.chown(self.home(user), number, number)
        shutil.copytree(ROOT / "deploy", folder / "etc/systemd/system")
        shutil.copy(Path(__file__).with_name("systemctl"), folder / "etc")

    def _log_in(self, user):
        become = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return [*become, *_ENV, f"--chdir=/home/{user}", f"HOME=/home/{user}", f"PATH=/run/bin:{PATH}"]

    def _install(self, folder):
        # The other users may not be able to reach the binary, or the test's folder, where those are.
        return (
            "mount -n -t tmpfs -o mode=755 run /run && mkdir /run/bin && touch /run/bin/allot"
            f" && mount -n --bind {folder}/bin/allot /run/bin/allot"
            f" && cp -r {folder}/etc /run && mv /run/etc/systemctl /run/bin"
            f" && mount -n --bind {folder}/home /home && mount -n --bind /run/etc /etc"
            " && mount -n -t tmpfs -o mode=755 state /var/lib"
        )
