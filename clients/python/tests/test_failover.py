"""Two brokers that share a real etcd."""

import contextlib
import shutil
import subprocess

import pytest

import allotment
from allotment import pb
from harness import Broker, address_of, init, node, reserve_port, until


@pytest.fixture
def pair(tmp_path, monkeypatch):
    with contextlib.ExitStack() as stack:
        url, peer = (f"http://{address_of(stack.enter_context(reserve_port()))}" for _ in range(2))
        flags = [
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
        ]
        flags += [f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=default={peer}"]
        stack.callback(stack.enter_context(subprocess.Popen(["etcd", *flags], cwd=tmp_path)).kill)
        made = init(tmp_path / "keys")
        monkeypatch.setenv("ALLOT_TOKEN", made["tokens"]["operator"])
        brokers = []
        for name in ["first", "second"]:
            keys = shutil.copytree(tmp_path / "keys", tmp_path / name / "keys")
            flags = ["--etcd", url, "--config", keys / "allot.toml"]
            brokers.append(Broker(tmp_path / name, stack.enter_context(reserve_port()), flags))
            stack.callback(brokers[-1].kill)
            brokers[-1].start()
        yield brokers


async def test_a_lease_an_agent_and_a_key_follow_the_lead(pair):
    leader, standby = pair
    async with allotment.AsyncClient([standby.address, leader.address]) as client:
        assert (await client.status()).role == pb.BROKER_ROLE_LEADER
        async with client.heartbeats(node()), client.acquire(cpus=1, ttl="30s") as lease:
            before = await client.request(cpus=1, key="job")
            leader.kill()
            assert (await client.request(cpus=1, key="job")).id == before.id
            assert (await client.request(cpus=1)).fencing_token > before.fencing_token
            assert (await client.renew(lease.id)).status == pb.RENEWAL_STATUS_RENEWED
        await until(lambda: has_allocations(client, 2))


async def has_allocations(client, count):
    return (await client.status()).allocations == count


def test_a_standby_alone_says_where_the_leader_is_and_that_nothing_happened(pair):
    leader, standby = pair
    with allotment.Client(standby.address, timeout=2) as client:
        assert client.status().role == pb.BROKER_ROLE_STANDBY
        with pytest.raises(allotment.Unreachable, match=leader.address) as raised:
            client.request(cpus=1)
    assert not raised.value.outcome_unknown
