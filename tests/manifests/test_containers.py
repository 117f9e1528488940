"""The Dockerfile, the Compose file and the Kubernetes manifests.

No engine runs them here. Their own tools check their form, and their commands run as plain processes, with
each volume in a temporary directory and the broker on loopback.
"""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import time
import urllib.request
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
BINARY = Path(os.environ.get("ALLOT_BIN") or ROOT / "target/debug/allot").resolve()
# In seconds. Only a test that fails waits this long.
PATIENCE = 60


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Container:
    """Runs commands with a container's variables, and with its paths and its port replaced."""

    def __init__(self, host, mounts, variables):
        self.host = host
        self.changes = {path: str(host.directory / name) for path, name in mounts.items()}
        for directory in self.changes.values():
            os.makedirs(directory, exist_ok=True)
        self.changes["7411"] = str(host.port)
        self.env = {name: self.adapt(value) for name, value in variables.items()}
        self.env.update(PATH=f"{host.directory}/bin:{os.defpath}", HOME=str(host.directory / "home"))

    def adapt(self, text):
        pattern = "|".join(map(re.escape, sorted(self.changes, key=len, reverse=True)))
        return re.sub(pattern, lambda found: self.changes[found[0]], text)

    def start(self, *command):
        self.host.processes.append(subprocess.Popen(list(map(self.adapt, command)), env=self.env))

    def run(self, *command, check=True):
        command = list(map(self.adapt, command))
        return subprocess.run(command, env=self.env, stdout=subprocess.PIPE, text=True, check=check)

    def nodes(self):
        listed = self.run("allot", "nodes", "--json", check=False)
        return json.loads(listed.stdout) if listed.returncode == 0 else None


class Host:
    def __init__(self, directory, port):
        self.directory, self.port, self.processes = directory, port, []
        (directory / "bin").mkdir()
        (directory / "bin/allot").symlink_to(BINARY)

    def stop(self):
        while self.processes:
            process = self.processes.pop()
            process.kill()
            process.wait()

    def certifies(self, volume, address):
        """Whether the broker's certificate has the name by which the manifest calls it."""
        certificate = (self.directory / volume / "keys/broker.crt").read_text()
        name = address.rpartition(":")[0].encode()
        # A DNS name in DER has this tag, and then its length.
        return bytes([0x82, len(name)]) + name in ssl.PEM_cert_to_DER_cert(certificate)


@pytest.fixture
def host(tmp_path_factory):
    # The socket never listens. It keeps its port for a server that names it.
    with socket.socket() as port:
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        host = Host(tmp_path_factory.mktemp("host"), port.getsockname()[1])
        yield host
        host.stop()


def test_the_build_context_is_a_whole_workspace_and_has_what_the_dockerfile_copies(tmp_path):
    rules = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if not line.startswith("#")]
    assert rules[0] == "*"
    for name in (rule.removeprefix("!") for rule in rules[1:]):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name, symlinks=True)
        else:
            shutil.copy(ROOT / name, tmp_path)
    cargo = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    workspace = json.loads(subprocess.run(cargo, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    [package] = [it for it in workspace["packages"] if it["id"] in workspace["workspace_default_members"]]
    dockerfile = (DEPLOY / "Dockerfile").read_text()
    assert f"FROM rust:{package['rust_version']}-" in dockerfile
    assert re.search(r"--bin (\w+)", dockerfile)[1] in [target["name"] for target in package["targets"]]
    assert all((tmp_path / name).exists() for name in re.findall(r"/src/(?!target/)(\S+)", dockerfile))
    assert (tmp_path / "crates/proto/proto/allot/v1").is_dir()


def test_compose_starts_a_secured_cluster_and_keeps_it_over_a_restart(host):
    tool = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    env = {**os.environ, "ALLOT_HOST": "head.example.org"}
    config = subprocess.run([*tool, "config"], cwd=DEPLOY, env=env, stdout=subprocess.PIPE, check=True)
    # Its output is a Compose file again, in which a dollar sign is doubled.
    services = yaml.safe_load(config.stdout.replace(b"$$", b"$"))["services"]

    def container(name, **variables):
        volumes = services[name]["volumes"]
        pairs = [it.split(":")[:2] if isinstance(it, str) else (it["source"], it["target"]) for it in volumes]
        mounts = {target: source for source, target in pairs} | {"/tmp": f"{name}-tmp"}
        return Container(host, mounts, services[name]["environment"] | variables)

    init, broker, agent = (
        container("init"),
        container("broker"),
        container("agent", ALLOT_BROKER="127.0.0.1:7411"),
    )
    check = services["broker"]["healthcheck"]["test"][1:]
    for _ in range(2):
        assert init.run(*services["init"]["entrypoint"]).stdout == ""
        assert broker.run(*check, check=False).returncode != 0
        broker.start("allot", *services["broker"]["command"], "--listen=127.0.0.1:7411")
        agent.start(*services["agent"]["command"])
        until(lambda: broker.run(*check, check=False).returncode == 0)
        assert [node["name"] for node in until(broker.nodes)] == ["head"]
        assert agent.nodes() is None, "a caller without credentials is let in"
        host.stop()
    assert host.certifies("broker", services["agent"]["environment"]["ALLOT_BROKER"])
    assert host.certifies("broker", "head.example.org:7411")


@pytest.fixture(scope="module")
def manifests():
    folder = DEPLOY / "kubernetes"
    files = yaml.safe_load((folder / "kustomization.yaml").read_text())["resources"]
    assert {*files, "kustomization.yaml"} == {path.name for path in folder.iterdir()}
    return {it["kind"]: it for name in files for it in yaml.safe_load_all((folder / name).read_text())}


@pytest.mark.parametrize("version", ["1.33", "1.37"])
def test_the_manifests_fit_the_schemas_of_kubernetes(manifests, version):
    for manifest in manifests.values():
        assert kubernetes_validate.validate(manifest, version, strict=True) == version


def test_the_pods_start_a_secured_cluster_and_keep_it_over_a_restart(manifests, host):
    def container(kind, spec, **supplied):
        mounts = {it["mountPath"]: f"{kind}-{it['name']}" for it in spec["volumeMounts"]}
        return Container(host, mounts, {it["name"]: it.get("value") for it in spec["env"]} | supplied)

    pod = manifests["StatefulSet"]["spec"]["template"]
    assert manifests["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
    [init], [serve] = pod["spec"]["initContainers"], pod["spec"]["containers"]
    [report] = manifests["DaemonSet"]["spec"]["template"]["spec"]["containers"]
    broker, direct = container("broker", serve), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    node = {"NODE_NAME": "n1", "NODE_IP": "127.0.0.1"}
    agent = container("agent", report, ALLOT_BROKER="127.0.0.1:7411", ALLOT_JOIN_TOKEN="", **node)
    arguments = [re.sub(r"\$\((\w+)\)", lambda it: node[it[1]], argument) for argument in report["args"]]
    for start in range(2):
        assert container("broker", init).run(*init["command"]).stdout == ""
        broker.start("allot", *serve["args"], "--listen=127.0.0.1:7411")
        until(lambda: broker.nodes() is not None)
        with direct.open(
            f"http://127.0.0.1:{host.port}{serve['readinessProbe']['httpGet']['path']}"
        ) as probe:
            assert probe.status == 200
        if start == 0:
            made = broker.run("allot", "token", "create", "nodes", "--role=join", "--node=*")
            agent.env["ALLOT_JOIN_TOKEN"] = made.stdout
        agent.start("allot", *arguments)
        assert [node["name"] for node in until(broker.nodes)] == ["n1"]
        host.stop()
    assert host.certifies(
        "broker-state", next(it["value"] for it in report["env"] if it["name"] == "ALLOT_BROKER")
    )
