"""Docker, with its default AppArmor profile: as a user's runtime, and as the agent's."""

import shlex
from collections.abc import Iterator
from typing import Any

import pytest
import yaml
from cluster import Cluster
from guest import until
from pages import ROOT

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", autouse=True)
def docker(installed: Cluster) -> None:
    installed.root.run("""
        mkdir /etc/docker && echo '{"bridge": "none", "iptables": false}' >/etc/docker/daemon.json
        apt install --yes --no-install-recommends apparmor docker.io
        docker import /srv/busybox.tar busybox
        # With the machine's /usr, this stands in for the Dockerfile's image.
        tar --create --directory / bin lib lib64 | docker import - allotment
    """)


@pytest.fixture
def without_unit(cluster: Cluster) -> Iterator[None]:
    cluster.root.run("systemctl stop allot-agent && allot remove head --force")
    yield
    cluster.root.run("docker rm --force agent && allot remove head --force && systemctl start allot-agent")
    cluster.await_node()


def load(name: str) -> Any:
    return yaml.safe_load((ROOT / "deploy" / name).read_text())


def daemon_set() -> list[str]:
    """The arguments of `docker run` that give the pod's privileges."""
    pod = load("kubernetes/agent.yaml")["spec"]["template"]["spec"]
    security = pod["containers"][0]["securityContext"]
    is_unconfined = security.get("appArmorProfile") == {"type": "Unconfined"}
    return [
        *(["--pid=host"] if pod["hostPID"] else []),
        f"--user={security['runAsUser']}",
        *(f"--cap-{verb}={it}" for verb, names in security["capabilities"].items() for it in names),
        f"--security-opt=no-new-privileges:{not security['allowPrivilegeEscalation']}",
        *(["--security-opt=apparmor:unconfined"] if is_unconfined else []),
        "allotment",
    ]


def compose() -> list[str]:
    service = load("compose.yaml")["services"]["agent"]
    return [
        f"--pid={service['pid']}",
        f"--user={service['user']}",
        *(f"--cap-{verb}={it}" for verb in ("drop", "add") for it in service[f"cap_{verb}"]),
        *(f"--security-opt={it}" for it in service["security_opt"]),
        "allotment",
        *shlex.split(service["entrypoint"]),
    ]


def test_the_agent_stops_an_abandoned_container(cluster: Cluster) -> None:
    cluster.abandon(cluster.root, "docker run --rm --network none busybox sleep 1001", "sleep 1001")
    cluster.await_return("sleep 1001")
    until("Docker to notice", lambda: not cluster.root.run("docker ps --quiet"))


@pytest.mark.usefixtures("without_unit")
@pytest.mark.parametrize("privileges", [daemon_set(), compose()], ids=["kubernetes", "compose"])
def test_an_agent_in_a_container_stops_the_hosts_work(cluster: Cluster, privileges: list[str]) -> None:
    cluster.root.run(f"""
        docker info | grep apparmor
        docker run --detach --name agent --network host --read-only --tmpfs /tmp --volume /usr:/usr:ro \\
            --env ALLOT_JOIN_TOKEN={cluster.tokens["join"]} {shlex.join(privileges)} \\
            allot agent --broker head:7411 --name head --state-dir /tmp/state
    """)
    cluster.await_node()
    cluster.abandon(cluster.alice, "sh -c 'trap \"\" TERM; sleep 1002; :'", "sleep 1002")
    cluster.await_return("sleep 1002")
