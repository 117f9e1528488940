"""Calls that are made together share a batch, and each still gets the answer and the retries of its own."""

import asyncio
import threading

import pytest

import allotment
from allotment import _transport, pb
from allotment.pb import access_pb2, agent_pb2, jobs_pb2, launcher_pb2, operator_pb2
from harness import PATIENCE, until


def together(calls):
    return asyncio.gather(*calls, return_exceptions=True)


def names(relay):
    return [name for name, _ in relay.calls]


def test_no_two_calls_are_known_by_one_message():
    modules = access_pb2, agent_pb2, jobs_pb2, launcher_pb2, operator_pb2
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    assert len(_transport._PATHS) == sum(len(service.methods) for service in services)


async def test_each_of_a_batch_gets_its_own_answer(agent, relay):
    async with allotment.AsyncClient(relay.address) as client:
        await client.release((await client.request(key="used", ttl=60)).id)
        relay.calls.clear()
        odd = [{"cpus": 8}, {"key": "used"}, {"selector": "(("}]
        asks = [*odd, *({"tags": {"nth": str(nth)}} for nth in range(6))]
        answers = await together(client.acquire(**ask) for ask in asks)
        kinds = [allotment.Never, allotment.AlreadyEnded, allotment.Invalid]
        assert list(map(type, answers)) == kinds + [allotment.AsyncLease] * 4 + [allotment.NotNow] * 2
        assert [lease.allocation.tags["nth"] for lease in answers[3:7]] == list("0123")
        assert await together(lease.release() for lease in answers[3:7]) == [None] * 4
        assert names(relay) == ["Batch"] * 2
        assert await client.allocations() == []


async def test_what_no_batch_takes_goes_by_itself(agent, relay):
    async with allotment.AsyncClient(relay.address) as client:
        large = {f"{nth:0100}": "x" * 100 for nth in range(20)}
        asks = [client.request(cpus=0.1, **ask) for ask in [{}, {"processes": 2}, {"tags": large}]]
        gang = client.request(processes=2, processes_per_node=1, cpus=0.1)
        answers = await together([*asks, gang, client.dry_run()])
        assert list(map(type, answers)) == [pb.Allocation] * 3 + [allotment.Never, pb.Allocation]
        [batch] = relay.sent("Batch", pb.PipelineRequest)
        assert (len(batch.operations), len(await client.allocations())) == (3, 3)


async def test_more_calls_than_a_batch_takes(client, agent):
    leases = await asyncio.gather(*(client.acquire(cpus="1m") for _ in range(1100)))
    assert {lease.id for lease in leases} == {grant.id for grant in await client.allocations()}
    await asyncio.gather(*(lease.release() for lease in leases))
    assert await client.allocations() == []


async def test_a_cancellation_in_flight_releases_only_its_own_grant(agent, relay):
    granted, cancelled = threading.Event(), threading.Event()
    relay.on_reply = lambda name, context: (granted.set(), cancelled.wait(PATIENCE))
    async with allotment.AsyncClient(relay.address) as client:
        tasks = [asyncio.create_task(client.acquire(ttl=None)) for _ in range(3)]
        bare = asyncio.create_task(client.request(cpus=8))
        await until(granted.is_set)
        for task in (tasks[1], bare):
            task.cancel()
        cancelled.set()
        first, second, third, _ = await together([*tasks, bare])
        assert isinstance(second, asyncio.CancelledError)
        assert [grant.id for grant in await client.allocations()] == [first.id, third.id]
        assert "Batch" in names(relay)


async def test_a_lost_batch_is_repeated_with_its_keys(agent, relay):
    async with allotment.AsyncClient(relay.address) as client:
        relay.lose_first_reply()
        leases = await asyncio.gather(*(client.acquire() for _ in range(4)))
        assert names(relay)[0] == "Batch"
        assert [lease.id for lease in leases] == [grant.id for grant in await client.allocations()]


@pytest.mark.serve("--rate-limit 20")
async def test_those_of_a_batch_that_are_over_the_rate_back_off(agent):
    async with allotment.AsyncClient() as client:
        grants = await asyncio.gather(*(client.request(cpus="1m") for _ in range(50)))
        assert len({grant.id for grant in grants}) == len(await client.allocations()) == 50
