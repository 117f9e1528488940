"""A secured cluster of two nodes, and a user who follows docs/slurm.md on it."""

import json
import os
import pwd
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from key_files import KEYS

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("ALLOT_BIN") or ROOT / "target/debug/allot").resolve()
USER = pwd.getpwuid(os.geteuid()).pw_name
TENANT = "lab"
# In seconds. Only a test that fails waits this long.
PATIENCE = 240
# In seconds. After it, the broker and the agents stop even if pytest has been killed.
LIFETIME = 600


def recipe(name):
    """The page's block of code that starts with a comment of this name."""
    page = (ROOT / "docs/slurm.md").read_text(encoding="utf-8")
    [text] = re.findall(rf"^```\w+\n((?:#![^\n]*\n)?# {re.escape(name)}\n.*?)^```$", page, re.M | re.S)
    # So that Dask and Parsl listen on loopback only.
    return text.replace('"eth0"', '"lo"')


def until(condition, patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.2)
    return result


class Lab(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory, self.home, self.work = directory, directory / "home", directory / "home/work"
        self.work.mkdir(parents=True)
        path = [self.home / "slurm-bin", Path(sys.executable).parent, os.environ["PATH"]]
        # No variable holds a credential, so jobs have only what `allot login` keeps in the home.
        self.env = {"HOME": str(self.home), "USER": USER, "LANG": "C.UTF-8", "PATH": ":".join(map(str, path))}

    def start(self):
        # It never listens, and keeps the port for the broker.
        port = self.enter_context(socket.socket())
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        self.env["ALLOT_BROKER"] = address = "{}:{}".format(*port.getsockname())
        keys = self.directory / "keys"
        made = json.loads(self.run(BINARY, "init", "--json", "--host", "127.0.0.1", "--dir", keys))
        operator = {"ALLOT_TOKEN": made["tokens"]["operator"]}
        flags = [f"--{flag}={keys / file}" for flag, file in KEYS.items()]
        self.daemon("broker", "serve", "--listen", address, "--data-dir", self.directory / "data", *flags)
        until(lambda: self.attempt(BINARY, "status", **operator).returncode == 0, 30)

        def token(*words):
            return self.run(BINARY, "token", "create", *words, **operator).strip()

        for node in ("n1", "n2"):
            flags = ["--name", node, "--address", "127.0.0.1", "--state-dir", self.directory / node]
            flags += ["--cpus", "4", "--memory", "8G", "--no-nvml", "--gpus", "0", "--confine", "off"]
            flags += ["--label", "partition=cpu", "--run-jobs", *["--allow-root-jobs"] * (os.geteuid() == 0)]
            self.daemon(node, "agent", *flags, ALLOT_TOKEN=token(node, "--role", "agent"))
        self.run(BINARY, "login", token("user", "--role", "launcher", "--tenant", TENANT, "--user", USER))
        del self.env["ALLOT_BROKER"]
        self.run(BINARY, "slurm", "install", self.home / "slurm-bin")
        until(lambda: self.run("sinfo", "-h", "-p", "cpu", "-t", "idle", "-o", "%D").strip() == "2", 30)
        # Jobs outlive their agents.
        self.callback(self.cancel_all)

    def daemon(self, name, *words, **env):
        with open(self.directory / f"{name}.log", "w") as log:
            command = ["timeout", "--kill-after=10", str(LIFETIME), BINARY, *words]
            process = subprocess.Popen(command, env=self.env | env, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.terminate)

    def cancel_all(self):
        self.run("scancel", "--me")
        self.wait_until_idle()

    def wait_until_idle(self):
        until(lambda: not self.run("squeue", "--noheader"))

    def attempt(self, *command, **env):
        """Runs a command in the user's directory, and then stops whatever it has left running."""
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=self.work, env=self.env | env, text=True, start_new_session=True, **streams
        ) as process:
            try:
                output, errors = process.communicate(timeout=PATIENCE)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def run(self, *command, **env):
        result = self.attempt(*command, **env)
        assert result.returncode == 0, f"{command} printed:\n{result.stdout}{result.stderr}"
        return result.stdout

    def write(self, name, text=None):
        """Writes a file of the user's, which by default is the page's recipe of that name."""
        path = self.home / name[2:] if name.startswith("~/") else self.work / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(recipe(name) if text is None else text)

    def python(self, name, text=None):
        self.write(name, text)
        return self.run("python", name)

    def jobs(self, fields, *flags):
        """These fields of each job that `sacct` lists."""
        listing = self.run("sacct", "-X", "--noheader", "--parsable2", "--format", fields, *flags)
        return [tuple(line.split("|")) for line in listing.splitlines()]
