"""A lease is renewed, is released however its block ends, and tells its holder of trouble."""

import asyncio
import signal
import threading
import time

import pytest

import allotment
from allotment import NewsKind, pb
from harness import PATIENCE, node, until


async def test_a_block_releases_also_on_an_exception(client, agent):
    async with client.acquire(cpus=4) as lease:
        assert (lease.allocation.ttl_ms, lease.must_stop, await lease.wait(0)) == (60_000, None, None)
    assert (await lease.wait()).kind is NewsKind.RELEASED
    with pytest.raises(ZeroDivisionError):
        async with client.acquire(cpus=4, ttl=None) as lease:
            assert lease.deadline is None
            raise ZeroDivisionError
    assert await client.allocations() == []


async def test_a_cancelled_task_releases(agent):
    async def hold():
        async with client.acquire():
            await asyncio.Event().wait()

    async with allotment.AsyncClient() as client:
        task = asyncio.create_task(hold())
        await until(client.allocations)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await client.allocations() == []


async def test_a_grant_that_is_on_its_way_at_a_cancellation_is_released(agent, relay):
    granted, cancelled = threading.Event(), threading.Event()
    relay.on_reply = lambda name, context: (granted.set(), cancelled.wait(PATIENCE))
    async with allotment.AsyncClient(relay.address) as client:
        task = asyncio.create_task(client.acquire(ttl=None))
        await until(granted.is_set)
        task.cancel()
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await client.allocations() == []


BLOCKING = """
import allotment
with allotment.Client() as client, client.acquire() as lease:
    print("held")
    lease.wait()
"""
ASYNCIO = """
import allotment, asyncio
async def main():
    async with allotment.AsyncClient() as client, client.acquire() as lease:
        print("held")
        await asyncio.sleep(0.2)
        print("waiting")
        await lease.wait()
asyncio.run(main())
"""


@pytest.mark.parametrize(("program", "lines"), [(BLOCKING, 1), (ASYNCIO, 2)], ids=["blocking", "asyncio"])
def test_ctrl_c_releases(agent, spawn, program, lines):
    # A shell's background job inherits SIGINT ignored.
    holder = spawn("-c", f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler){program}")
    assert all(holder.stdout.readline() for _ in range(lines))
    with allotment.Client() as client:
        assert len(client.allocations()) == 1
        holder.send_signal(signal.SIGINT)
        assert holder.communicate()[1].endswith("KeyboardInterrupt\n")
        assert client.allocations() == []


IN_FLIGHT = """
import allotment, signal, sys
client = allotment.Client(sys.argv[1])
signal.signal(signal.SIGINT, {handler})
client.status()
with client, client.acquire(ttl=None):
    pass
"""


@pytest.mark.parametrize("during", ["RequestResources", "Release"])
async def test_ctrl_c_in_a_blocking_call_leaves_no_grant(agent, relay, spawn, during):
    arrived, ended = threading.Event(), threading.Event()

    def hold(name, context):
        if name == during and not arrived.is_set():
            context.add_callback(ended.set)
            arrived.set()
            ended.wait(PATIENCE)

    relay.on_reply = hold
    holder = spawn("-c", IN_FLIGHT.format(handler="signal.default_int_handler"), relay.address)
    await until(arrived.is_set)
    holder.send_signal(signal.SIGINT)
    assert holder.communicate(timeout=PATIENCE)[1].endswith("KeyboardInterrupt\n")
    # The interrupted call may not have arrived, so it is sent again.
    assert [name for name, _ in relay.calls].count(during) == 2
    with allotment.Client() as client:
        assert client.allocations() == []


async def test_a_signal_handler_may_close_the_client_in_a_blocking_call(agent, relay, spawn):
    ended = threading.Event()
    relay.on_reply = lambda name, context: name == "RequestResources" and ended.wait(PATIENCE)
    holder = spawn("-c", IN_FLIGHT.format(handler="lambda *_: client.close()"), relay.address)
    await until(lambda: relay.sent("RequestResources", pb.RequestResourcesRequest))
    holder.send_signal(signal.SIGINT)
    try:
        assert holder.communicate(timeout=PATIENCE)[1].endswith("the client is closed\n")
    finally:
        ended.set()


async def test_a_release_wakes_whoever_waits_on_the_lease(client, agent):
    await (await client.acquire()).release()
    lease = await client.acquire()
    waiting = asyncio.ensure_future(lease.wait(PATIENCE))
    await asyncio.sleep(0.01)
    await lease.release()
    assert (await waiting).kind is NewsKind.RELEASED


async def test_a_later_lease_is_watched_though_nobody_waits_on_it(client, agent):
    await client.acquire(ttl="1h")
    await asyncio.sleep(0.1)
    lease = await client.acquire(ttl="1h")
    await client.revoke(lease.id)
    assert (await until(lambda: lease.must_stop)).kind is NewsKind.REVOKED


@pytest.mark.serve("--notice 0s")
async def test_leases_outlive_their_period_in_shared_calls(connect, agent, relay):
    client = connect(relay.address)
    leases = [await client.acquire(cpus=0.1, ttl="3s") for _ in range(20)]
    assert await leases[-1].wait("3.5s") is None
    assert ([lease.must_stop for lease in leases], len(await client.allocations())) == ([None] * 20, 20)
    assert len(relay.sent("Renew", pb.RenewRequest)[-1].ids) == 20


async def test_a_revocation_comes_from_the_watch(connect, agent, relay):
    client, heard = connect(relay.address), []
    async with client.acquire(ttl="1h") as lease, client.acquire(ttl="1h") as other:
        lease.on_news(heard.append)
        other.on_news(heard.append)
        await connect().revoke(lease.id, reason="maintenance")
        news = await lease.wait(PATIENCE)
        assert (news.kind, news.must_stop, other.must_stop) == (NewsKind.REVOKED, True, None)
        with pytest.raises(allotment.MustStop, match="maintenance"):
            lease.check()
        lease.on_news(heard.append)
        await until(lambda: len(heard) == 2)
    assert heard == [news, news]
    assert [name for name, _ in relay.calls] == ["RequestResources"] * 2 + ["Release"] * 2
    assert await client.allocations() == []


async def test_no_work_starts_on_the_repeat_of_a_revoked_key(client, agent):
    lease = await client.acquire(key="k", ttl=60)
    await client.revoke(lease.id)
    for ask in (client.acquire, client.request):
        with pytest.raises(allotment.MustStop) as caught:
            await ask(key="k", ttl=60)
        assert (caught.value.news.kind, caught.value.news.allocation_id) == (NewsKind.REVOKED, lease.id)


async def test_a_forced_ending_and_the_walltime_are_told(client, agent):
    async with client.acquire() as forced, client.acquire(walltime=0.3) as short:
        await client.revoke(forced.id, force=True)
        assert (await forced.wait(PATIENCE)).kind is NewsKind.ENDED
        assert (await short.wait(PATIENCE)).kind is NewsKind.WALLTIME_OVER


@pytest.mark.serve("--suspect-after 1s --lost-after 1s")
async def test_a_failed_gpu_and_a_lost_node_are_told_and_the_grant_stands(client):
    heartbeats = await client.heartbeats(node(gpus=[pb.GpuDevice(id="GPU-a")]))
    async with client.acquire(gpus=1) as lease:
        await heartbeats.update(node(gpus=[pb.GpuDevice(id="GPU-a", unhealthy=True)]))
        news = await lease.wait(PATIENCE)
        assert (news.kind, news.gpu_id, news.must_stop) == (NewsKind.GPU_UNHEALTHY, "GPU-a", False)
        await heartbeats.close()
        news = await lease.wait(PATIENCE)
        assert (news.kind, news.node, lease.must_stop) == (NewsKind.NODE_LOST, "n1", None)


async def test_the_deadline_counts_from_when_the_call_was_sent(connect, agent, relay):
    arrived = []
    relay.on_reply = lambda name, context: (arrived.append(time.monotonic()), time.sleep(0.1))
    before = time.monotonic()
    async with connect(relay.address).acquire(ttl=60) as lease:
        assert before + 60 <= lease.deadline <= arrived[0] + 60


async def test_a_holder_is_told_when_its_deadline_passes_in_an_outage(connect, agent, broker):
    async with connect(timeout=1).acquire(ttl=1) as lease:
        broker.kill()
        assert (await lease.wait(PATIENCE)).kind is NewsKind.LEASE_EXPIRED
        assert time.monotonic() >= lease.deadline - 0.01


async def test_a_lease_and_its_watch_outlive_a_killed_broker(client, agent, broker):
    async with client.acquire(ttl=6) as lease:
        await broker.kill_and_start()
        deadline = lease.deadline
        await until(lambda: lease.deadline > deadline)
        assert lease.must_stop is None
        await client.revoke(lease.id)
        assert (await lease.wait(PATIENCE)).kind is NewsKind.REVOKED
    assert await client.allocations() == []


async def test_a_broker_with_another_ledger_ends_the_lease(client, agent, broker):
    async with client.acquire(ttl="1h") as lease:
        await broker.kill_and_start(data="other")
        assert (await lease.wait(PATIENCE)).kind is NewsKind.ENDED


async def test_a_restarted_launcher_adopts_its_allocations(connect, agent):
    async with connect() as first:
        ids = [(await first.acquire(tags={"launcher": "me"})).id for _ in range(3)]
        other = await first.acquire(key="other", walltime="1h")
    assert other.must_stop.kind is NewsKind.DETACHED
    client = connect()
    await client.revoke(ids[2])
    leases = await client.adopt_all(tags={"launcher": "me"})
    assert [lease.id for lease in leases] == ids
    assert [lease.must_stop and lease.must_stop.kind for lease in leases] == [None, None, NewsKind.REVOKED]
    async with client.adopt(ids[0]) as lease, client.acquire(key="other", walltime="1h") as again:
        assert (again.id, lease.deadline is not None) == (other.id, True)
    assert leases[0].must_stop.kind is NewsKind.RELEASED
    assert [grant.id for grant in await client.allocations()] == ids[1:]
    with pytest.raises(allotment.UnknownAllocation):
        await client.adopt(ids[0])
    with pytest.raises(allotment.Invalid, match="needs a filter"):
        await client.adopt_all(tenant="")
    assert await client.adopt_all(allocation_ids=[]) == []
