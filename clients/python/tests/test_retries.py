"""Lost replies, dead addresses and outages."""

import asyncio
import time

import pytest

import allotment
from allotment import pb


async def test_a_retry_reuses_the_key(connect, agent, relay):
    client = connect(relay.address)
    relay.lose_first_reply()
    grant = await client.request()
    assert [sent.request.key for sent in relay.sent("RequestResources", pb.RequestResourcesRequest)] == [
        grant.key
    ] * 2
    relay.lose_first_reply()
    [outcome] = await client.pipeline([{}])
    assert outcome.request.repeated
    assert await client.allocations() == [grant, outcome.request.allocation]


async def test_a_lease_is_taken_and_released_through_lost_replies(connect, agent, relay):
    client = connect(relay.address)
    await client.status()
    relay.lose_first_reply()
    async with client.acquire(ttl=None) as lease:
        assert [grant.id for grant in await client.allocations()] == [lease.id]
        relay.lose_first_reply()
    assert len(relay.sent("Release", pb.ReleaseRequest)) == 2


async def test_a_first_attempt_that_may_have_arrived_is_remembered(connect, agent, relay):
    client = connect(relay.address, timeout=0.5)
    await client.status()
    relay.on_reply = lambda name, context: relay.server.stop(0) and time.sleep(0.2)
    with pytest.raises(allotment.Unreachable) as caught:
        await client.acquire(key="k")
    assert (caught.value.outcome_unknown, caught.value.key) == (True, "k")


async def test_requests_through_a_killed_broker_are_granted_once_each(client, agent, broker):
    async def ask():
        return [(await client.request(cpus="1m")).id for _ in range(50)]

    await client.status()
    askers = [asyncio.create_task(ask()) for _ in range(4)]
    await asyncio.sleep(0.02)
    await broker.kill_and_start()
    ids = [id for asker in askers for id in await asker]
    assert sorted(ids) == sorted(grant.id for grant in await client.allocations())


async def test_dead_addresses_are_passed_over(connect, broker, refusing, silent):
    assert (await connect([refusing, silent, broker.address]).status()).role == pb.BROKER_ROLE_LEADER


@pytest.mark.plain
async def test_giving_up_says_whether_the_call_may_have_arrived(connect, refusing, silent):
    with pytest.raises(allotment.Unreachable, match=f"{refusing}.*refused") as caught:
        await connect(refusing, timeout=None, first_contact_timeout=0.2).request()
    assert not caught.value.outcome_unknown
    with pytest.raises(allotment.Unreachable, match="does not answer") as caught:
        await connect(silent, timeout=0.2).request(key="k")
    assert (caught.value.outcome_unknown, caught.value.key) == (True, "k")


def test_proxy_variables_are_ignored(spawn, refusing):
    proxies = dict.fromkeys(["grpc_proxy", "https_proxy", "http_proxy"], f"http://{refusing}")
    program = "import allotment; print(allotment.Client().status().nodes)"
    process = spawn("-c", program, no_proxy="", no_grpc_proxy="", **proxies)
    assert process.communicate() == ("0\n", "")


def test_a_client_refuses_to_work_after_a_fork(spawn):
    program = "import allotment, os; client = allotment.Client(); os.wait() if os.fork() else client.status()"
    assert "does not survive a fork" in spawn("-c", program).communicate()[1]
