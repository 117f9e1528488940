"""The Debian package under real systemd and Podman."""

import pytest
from cluster import Cluster, manual
from guest import User, until

CONFIG = "/etc/allot/broker/allot.toml"
# What NVIDIA's does at its first run after a boot: it loads a module, and makes a device file.
NVIDIA_SMI = "#!/bin/sh -e\nmodprobe dummy\nmknod -m 666 /dev/nvidiactl c 195 255\n"


def with_image(user: User, runtime: str = "podman") -> User:
    user.run(f"{runtime} image inspect busybox || {runtime} import /srv/busybox.tar busybox")
    return user


def test_a_user_runs_commands_with_and_without_a_lease_and_a_stranger_cannot(cluster: Cluster) -> None:
    for flags in ["", "--ttl 10m"]:
        assert cluster.alice.run(f"allot run --cpus 1 {flags} -- id --user --name") == "alice"
        assert cluster.allocations() == []
    assert not cluster.bob.succeeds("allot request --cpus 1 --broker head:7411")
    assert not cluster.bob.succeeds("cat /etc/allot/agent.env || cat /etc/allot/broker/ca.key")


def test_a_reload_a_renewal_and_the_socket_work_in_the_sandbox(cluster: Cluster) -> None:
    cluster.root.run("allot init --renew && systemctl reload allot-broker")
    status = "systemctl show --value --property StatusText allot-broker"
    until("the reload", lambda: cluster.root.run(status) == "reloaded")
    cluster.root.run("allot token create more --role viewer && grep more /etc/allot/broker/credentials.toml")
    cluster.root.run(f"""
        echo 'socket = "/run/allot/allot.sock"' >>{CONFIG}
        systemctl restart allot-broker
        allot login --broker unix:/run/allot/allot.sock --system
    """)
    assert "bob" in cluster.bob.run("allot whoami")
    cluster.bob.run("allot run --cpus 1 --wait -- true")
    cluster.root.run("rm /etc/allot/client.toml")


def test_the_agent_stops_a_users_abandoned_work(cluster: Cluster) -> None:
    cluster.abandon(cluster.alice, "sh -c 'trap \"\" TERM; sleep 1001; :'", "sleep 1001")
    cluster.await_return("sleep 1001")


@pytest.mark.parametrize("name", [pytest.param("root", marks=pytest.mark.long), "alice"])
def test_a_container_gets_its_limits_and_is_stopped_when_it_is_abandoned(cluster: Cluster, name: str) -> None:
    user = with_image(getattr(cluster, name))
    run = "podman run --rm --network none busybox"
    hog = user.attempt(
        f"allot run --memory 128MiB -- {run} sh -c 'head -c 300000000 /dev/zero | tail' || exit $?"
    )
    assert b"out of memory" in hog.stderr and (hog.returncode, cluster.allocations()) == (137, [])
    assert not user.run("podman ps --all --quiet")

    cluster.abandon(user, f"{run} sleep 1002", "sleep 1002")
    cluster.await_return("sleep 1002")
    until("Podman to notice", lambda: not user.run("podman ps --quiet"))


@pytest.mark.long
def test_a_reboot_keeps_a_grant_ends_a_run_and_wakes_the_gpu_driver(cluster: Cluster) -> None:
    kept = cluster.alice.run("allot request --memory 64M --quiet")
    cluster.root.write("/usr/bin/nvidia-smi", NVIDIA_SMI, "755")
    cluster.alice.start("allot run --cpus 1 -- sleep 1003")
    until("the command", lambda: cluster.is_running("sleep 1003"))
    cluster.guest.reboot()

    assert cluster.root.run("systemctl --failed --no-legend") == ""
    until("the run's grant to return", lambda: [it["id"] for it in cluster.allocations()] == [kept])
    cluster.alice.run(f"allot release {kept} && allot run --cpus 1 --wait -- true")
    assert len(cluster.root.json("allot nodes --json")) == 1
    cluster.root.run(
        "test -c /dev/nvidiactl; test -d /sys/module/dummy; rm /usr/bin/nvidia-smi /dev/nvidiactl"
    )


@pytest.mark.long
def test_a_power_cut_keeps_a_grant_and_ends_a_run(cluster: Cluster) -> None:
    cluster.root.run("sync")
    cluster.alice.start("allot run --cpus 1 -- sleep 1004")
    until("the command", lambda: cluster.is_running("sleep 1004"))
    kept = cluster.alice.run("allot request --memory 64M --quiet")
    cluster.guest.cut_power()
    until("the run's grant to return", lambda: [it["id"] for it in cluster.allocations()] == [kept])


@pytest.mark.long
def test_an_upgrade_restarts_the_services_under_a_running_command(cluster: Cluster) -> None:
    pids = "systemctl show --value --property MainPID allot-broker allot-agent"
    before = cluster.root.run(pids).split()
    wrapper = cluster.alice.start("allot run --cpus 1 -- sleep 1005")
    until("the command", lambda: cluster.is_running("sleep 1005"))
    cluster.root.run("dpkg --install /root/allotment.deb")
    assert not {"0", *before} & set(cluster.root.run(pids).split())
    assert len(cluster.allocations()) == 1 and cluster.is_running("sleep 1005")
    cluster.alice.run(f"kill {wrapper}")
    cluster.await_return("sleep 1005")


@pytest.mark.long
def test_a_directory_with_lost_files_is_refused_and_the_manual_restores_it(cluster: Cluster) -> None:
    kept = cluster.alice.run("allot request --memory 64M --quiet")
    cluster.root.run("""
        allot backup ledger.backup
        rm /var/lib/allot-broker/{journal.db-wal,high-water}
        systemctl kill --signal KILL --kill-whom main allot-broker
    """)
    until("the refusal", lambda: cluster.root.succeeds("journalctl --unit allot-broker --grep 'is damaged'"))
    cluster.root.run(manual("docs/operations/recovery.md", "systemctl stop"))
    assert [it["id"] for it in cluster.allocations()] == [kept]
    cluster.root.run("allot undrain --restored")
    cluster.alice.run("allot run --cpus 1 --wait -- true")


@pytest.mark.long
def test_a_broker_without_credentials_knows_its_callers_in_the_sandbox(cluster: Cluster) -> None:
    cluster.root.run(f"""
        mv {CONFIG} {CONFIG}.secured && install -o allot /dev/null {CONFIG}
        systemctl restart allot-broker
    """)
    try:
        assert "bob" in cluster.bob.run("allot whoami")
        assert not cluster.bob.succeeds("allot pool set licence 1")
    finally:
        cluster.root.run(f"mv {CONFIG}.secured {CONFIG} && systemctl restart allot-broker")
