"""A request waits through whatever befalls its broker, and leaves nothing behind when it stops waiting."""

import asyncio
import signal
import threading
import time

import pytest

import allotment
from allotment import NewsKind, _waiting, pb
from harness import PATIENCE, node, until


@pytest.fixture
def operator(broker):
    with allotment.Client() as client:
        yield client


@pytest.fixture
def full(operator, agent):
    """The id of an allocation that holds every CPU."""
    return operator.request(cpus=4).id


@pytest.fixture
def brief_grace(broker, tmp_path):
    (tmp_path / "grace.toml").write_text('wait_grace = "1s"')
    broker.flags += ["--config", tmp_path / "grace.toml"]
    broker.kill()
    broker.start()


async def queued(call, operator):
    """Starts a call, and gives its task and its waiting request."""
    task = asyncio.ensure_future(call)
    return task, (await until(lambda: task.done() or operator.queue()))[-1]


def result(task):
    return asyncio.wait_for(task, PATIENCE)


async def test_a_wait_ends_in_a_lease_that_counts_from_its_collection(client, operator, full):
    told = []
    task, waiting = await queued(client.acquire(cpus=2, ttl=30, wait=True, on_wait=told.append), operator)
    await until(lambda: told)
    assert [(each.id, each.reason) for each in told] == [(waiting.id, pb.WAIT_REASON_RESOURCES)]
    released = time.monotonic()
    operator.release(full)
    lease = await result(task)
    assert released + 30 <= lease.deadline <= time.monotonic() + 30
    assert lease.allocation.waiting_id == waiting.id
    assert not operator.allocation(lease.id).allocation.uncollected


async def test_demand_sums_what_waits_by_shape(client, operator, full):
    tasks = [asyncio.ensure_future(client.request(cpus=2, selector="name=n1", wait=True)) for _ in range(2)]
    await until(lambda: len(operator.queue()) == 2)
    [demand] = (await client.demand()).demand
    assert (demand.count, demand.shape.amounts.cpu_millis) == (2, 2000)
    assert [waiting.shape for waiting in await client.queue()] == [demand.shape] * 2
    operator.release(full)
    await result(asyncio.gather(*tasks))


async def test_a_timeout_is_a_kind_of_not_now(client, operator, full):
    with pytest.raises(allotment.TimedOut) as caught:
        await client.request(wait="300ms")
    assert caught.value.rejection.timed_out
    with pytest.raises(allotment.NotNow) as caught:
        await client.request(wait=0)
    assert not isinstance(caught.value, allotment.TimedOut)
    assert await client.queue() == []


async def test_what_can_never_fit_waits_only_for_nodes(client, operator, agent):
    with pytest.raises(allotment.Never):
        await client.request(cpus=8, wait=True)
    with pytest.raises(allotment.Invalid, match="wait_for_nodes contradicts"):
        await client.request(wait=False, wait_for_nodes=True)
    with pytest.raises(allotment.Invalid, match="invalid wait '5'"):
        await client.request(wait="5")
    task, waiting = await queued(client.request(cpus=8, wait_for_nodes=True), operator)
    assert waiting.reason == pb.WAIT_REASON_NODES
    operator.heartbeats(node("big", cpu_cores=8))
    assert (await result(task)).placements[0].node == "big"


async def test_a_wait_outlasts_an_outage_that_is_longer_than_any_call(connect, broker, operator, full):
    task, waiting = await queued(connect(timeout=1).request(wait=True), operator)
    broker.kill()
    await asyncio.sleep(2.5)
    await broker.kill_and_start()
    operator.release(full)
    assert (await result(task)).waiting_id == waiting.id


async def test_a_wait_with_a_deadline_does_not_outlast_a_dead_broker(connect, broker, operator, full):
    task, waiting = await queued(connect(timeout=1).request(wait=2), operator)
    broker.kill()
    with pytest.raises(allotment.Unreachable) as caught:
        await result(task)
    assert caught.value.key == waiting.key


async def test_a_deadline_that_passes_in_an_outage_is_a_timeout(client, broker, operator, full):
    task, _ = await queued(client.request(wait=2), operator)
    broker.kill()
    await asyncio.sleep(3)
    await broker.kill_and_start()
    with pytest.raises(allotment.TimedOut) as caught:
        await result(task)
    assert caught.value.rejection.timed_out
    assert operator.queue() == []


async def test_a_stream_keeps_the_place(brief_grace, client, operator, full):
    task, waiting = await queued(client.request(wait=True), operator)
    await asyncio.sleep(2.5)
    operator.release(full)
    assert (await result(task)).waiting_id == waiting.id


async def test_a_request_without_a_stream_asks_instead(client, operator, full, monkeypatch):
    monkeypatch.setattr(_waiting, "MAX_ATTENDED", 0)
    task, waiting = await queued(client.request(wait=True), operator)
    operator.release(full)
    assert (await result(task)).waiting_id == waiting.id


def hold_up_first(relay, call, until_set):
    def hold(name, context):
        if name == call:
            relay.on_reply = lambda name, context: None
            until_set.wait(PATIENCE)

    relay.on_reply = hold


@pytest.mark.parametrize("granted_meanwhile", [False, True])
async def test_a_lost_place_is_asked_for_again_within_the_deadline(
    brief_grace, operator, full, granted_meanwhile
):
    async with allotment.AsyncClient() as client:
        told = []
        task = asyncio.create_task(client.request(wait="1h", on_wait=told.append))
        away = asyncio.Event()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_waiting.Wait, "_attend", lambda *_: away.wait())
            await until(lambda: told)
            if granted_meanwhile:
                operator.release(full)
                await until(lambda: not operator.allocations())
                full = operator.request(cpus=4).id
            await until(lambda: not operator.queue())
        away.set()
        await until(lambda: len(told) == 2 or task.done())
        assert told[1].id != told[0].id
        assert told[1].wait.timeout_ms <= told[0].wait.timeout_ms - 1000
        operator.release(full)
        assert [(await result(task)).id] == [each.id for each in operator.allocations()]


async def test_a_request_that_somebody_cancels_raises(client, operator, full):
    task, waiting = await queued(client.acquire(key="job-1", wait=True), operator)
    with pytest.raises(allotment.NotNow, match=waiting.id):
        await client.acquire(key="job-1")
    assert not (await client.cancel(waiting.id)).already_left
    with pytest.raises(allotment.Cancelled):
        await result(task)
    with pytest.raises(allotment.NotWaiting):
        await client.cancel("000000-q999")


async def test_closing_the_client_leaves_the_queue(client, operator, full):
    told = []
    task = asyncio.ensure_future(client.request(wait=True, on_wait=told.append))
    await until(lambda: told)
    await client.close()
    assert operator.queue() == []
    with pytest.raises(allotment.Closed):
        await result(task)


@pytest.mark.parametrize("during", ["RequestResources", "Attend", "Collect"])
async def test_a_cancelled_task_leaves_neither_a_request_nor_a_grant(operator, full, relay, during):
    cancelled, told = threading.Event(), []
    hold_up_first(relay, during, cancelled)
    async with allotment.AsyncClient(relay.address) as client:
        task, _ = await queued(client.request(wait=True, on_wait=told.append), operator)
        if during != "RequestResources":
            await until(lambda: told)
        if during == "Collect":
            operator.release(full)
            await until(lambda: not operator.allocations()[0].uncollected)
        task.cancel()
        await asyncio.sleep(0)
        cancelled.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert operator.queue() == []
        assert [each.id for each in operator.allocations()] == ([] if during == "Collect" else [full])


async def test_ctrl_c_leaves_the_queue(operator, full, spawn):
    program = spawn("-c", "import allotment; allotment.Client().request(wait=True, on_wait=print)")
    assert program.stdout.readline().startswith("id:")
    program.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in program.communicate(timeout=PATIENCE)[1]
    assert operator.queue() == []


def test_a_blocking_callback_may_use_the_client(operator, full):
    with pytest.raises(allotment.Cancelled):
        operator.acquire(wait=PATIENCE, on_wait=lambda waiting: operator.cancel(waiting.id))


async def test_a_preemptible_lease_is_revoked_for_a_higher_priority(client, operator, agent):
    assert (await client.dry_run(preemptible=True)).ttl_ms == 60_000
    async with client.acquire(cpus=4, preemptible=True) as lease:
        task, _ = await queued(client.request(priority=1, wait=True), operator)
        assert (await lease.wait(PATIENCE)).kind is NewsKind.REVOKED
    assert (await result(task)).priority == 1


@pytest.mark.parametrize("ttl", ["1h", None])
async def test_a_lease_honours_a_longer_walltime_whoever_asks_for_it(client, operator, agent, ttl):
    began = time.monotonic()
    lease = await client.acquire(walltime=100, ttl=ttl)
    await lease.resize(walltime=200)
    assert began + 199 < lease.deadline <= time.monotonic() + 200
    operator.resize(lease.allocation, walltime=300)
    await until(lambda: lease.deadline > began + 299)
    assert lease.deadline <= time.monotonic() + 300


async def test_a_snapshot_has_the_waiting_requests_and_the_quotas(client, operator, full):
    await client.set_quota("lab", cpus=2)
    task, waiting = await queued(client.request(tenant="lab", wait=True), operator)
    async with client.watch(snapshot=True) as watcher:
        assert [each.id for each in watcher.snapshot.waiting] == [waiting.id]
        assert [(each.name, each.quota.cpu_millis) for each in watcher.snapshot.quotas] == [("lab", 2000)]
        assert await client.queue(tenant="other") == []
        await client.cancel(waiting.id)
        assert (await watcher.next(PATIENCE)).dequeue_reason == pb.DEQUEUE_REASON_CANCELLED
    with pytest.raises(allotment.Cancelled):
        await result(task)
