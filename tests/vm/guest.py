"""A virtual machine with systemd, cgroup v2 and Podman, in which tests run commands as root, alice or bob.

It needs no KVM, and reaches no network. Commands arrive by SSH, so each user has a real login session.
What is written to its disk lasts over a reboot, and ends with the machine.
"""

import contextlib
import json
import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import image

T = TypeVar("T")

# In seconds. Emulation on a busy machine is slow, and only a test that fails waits this long.
PATIENCE = 300
# The last option skips a test of the timer that a busy host can fail.
KERNEL_OPTIONS = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 mitigations=off no_timer_check"


def until(what: str, probe: Callable[[], T], patience: float = PATIENCE) -> T:
    """The first true result of `probe`."""
    deadline = time.monotonic() + patience
    while not (result := probe()):
        assert time.monotonic() < deadline, f"waited {patience} s for {what}"
        time.sleep(0.5)
    return result


class User:
    """Runs scripts in Bash, which stops at the first command that fails."""

    def __init__(self, name: str, ssh_config: Path) -> None:
        self.ssh = ["ssh", "-F", str(ssh_config), f"{name}@guest"]

    def attempt(self, script: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        command = [*self.ssh, f"set -eo pipefail\n{script}"]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=PATIENCE)

    def run(self, script: str, stdin: bytes = b"", status: int = 0) -> str:
        """Its standard output, or its standard error if it is meant to fail."""
        done = self.attempt(script, stdin)
        output, errors = (text.decode(errors="replace").strip() for text in (done.stdout, done.stderr))
        assert done.returncode == status, f"{script}\nexited with {done.returncode}:\n{output}\n{errors}"
        return errors if status else output

    def succeeds(self, script: str) -> bool:
        return self.attempt(script).returncode == 0

    def json(self, script: str) -> Any:
        return json.loads(self.run(script))

    def start(self, command: str) -> int:
        """Leaves a command running, with its output in `~/background.log`, and gives its process id."""
        return int(self.run(f"setsid {command} </dev/null >>~/background.log 2>&1 & echo $!"))

    def write(self, path: str, content: bytes | str, mode: str = "644") -> None:
        data = content.encode() if isinstance(content, str) else content
        self.run(f"install -D -m {mode} /dev/stdin {shlex.quote(path)}", data)


class Guest:
    def __init__(self, folder: Path, qemu: subprocess.Popen[bytes]) -> None:
        self.folder, self.qemu = folder, qemu
        self.root, self.alice, self.bob = (User(name, folder / "ssh") for name in ("root", "alice", "bob"))
        self.boot_id = ""
        self._await_boot()

    def _await_boot(self) -> None:
        def new_boot_id() -> str:
            assert self.qemu.poll() is None, f"QEMU has ended:\n{self.console()}"
            said = self.root.attempt("cat /proc/sys/kernel/random/boot_id").stdout.decode()
            return "" if said == self.boot_id else said

        self.boot_id = until("the machine to boot", new_boot_id)
        self.root.attempt("systemctl is-system-running --wait")

    def reboot(self) -> None:
        self.root.attempt("systemctl reboot")
        self._await_boot()

    def cut_power(self) -> None:
        """Resets the machine without a sync, which loses its page cache, and waits for it to come back."""
        self.root.attempt("echo b >/proc/sysrq-trigger")
        # Their connections have not heard of it.
        for user in (self.alice, self.bob):
            subprocess.run([*user.ssh, "-O", "exit"], capture_output=True)
        self._await_boot()

    def console(self) -> str:
        console = self.folder / "console"
        return console.read_text(errors="replace") if console.exists() else ""

    def logs(self) -> str:
        """What helps to understand a failure."""
        script = "journalctl --no-pager --lines 80; tail --verbose {/root,/home/*}/background.log"
        return self.root.attempt(script).stdout.decode(errors="replace") or self.console()


@contextlib.contextmanager
def boot() -> Iterator[Guest]:
    files = image.build()
    with tempfile.TemporaryDirectory() as name, socket.socket() as reserved:
        folder = Path(name)
        # The socket never listens. It keeps its port for QEMU.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        (folder / "ssh").write_text(f"""
            HostName 127.0.0.1
            Port {port}
            IdentityFile "{files}/key"
            IdentitiesOnly yes
            UserKnownHostsFile "{folder}/known_hosts"
            StrictHostKeyChecking accept-new
            KexAlgorithms curve25519-sha256
            BatchMode yes
            LogLevel ERROR
            ConnectTimeout 10
            ServerAliveInterval 10
            ControlMaster auto
            ControlPath "{folder}/%r"
            ControlPersist yes
        """)
        command = [
            *shlex.split("qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 2G -nodefaults -display none"),
            *("-kernel", files / "kernel", "-initrd", files / "initrd", "-append", KERNEL_OPTIONS),
            *("-drive", f"file={files}/disk,format=raw,if=virtio,snapshot=on"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{port}-:22"),
            *("-device", "virtio-rng-pci", "-serial", f"file:{folder}/console"),
        ]
        (folder / "console").touch()
        # QEMU ends with this process, however that ends.
        with subprocess.Popen(["setpriv", "--pdeathsig", "KILL", *command], stdin=subprocess.DEVNULL) as qemu:
            try:
                yield Guest(folder, qemu)
            finally:
                qemu.kill()
