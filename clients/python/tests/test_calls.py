"""Each call of a launcher and an operator, and its errors."""

import pytest

import allotment
from allotment import pb
from harness import GIB, node


async def test_a_grant_has_what_was_asked_and_is_released_once(client):
    card = pb.GpuDevice(id="GPU-a", model="A100", memory_bytes=40 * GIB)
    sharing = pb.GpuSharingConfig(
        gpu_sharing_strategy=pb.GPU_SHARING_STRATEGY_MPS, max_shared_clients_per_gpu=4
    )
    big = node("big", gpus=[card], gpu_sharing=sharing, resources={"fpga": 2}, labels={"zone": "a"})
    await client.heartbeats(node(), big)
    await client.set_pool("matlab", 3)
    request = allotment.Request(
        cpus=(1, 8), memory="1.5G", gpus=0.25, gpu_models="a100", resources={"fpga": 1}, pools={"matlab": 2}
    )
    assert (await client.dry_run(**request)).id == ""
    grant = await client.request(**request, selector="zone=a", walltime="1h", tags={"run": "7"}, tenant="t")
    [place] = grant.placements
    assert (place.node, place.cpu_millis, place.memory_bytes) == ("big", 4000, 1.5 * GIB)
    assert (place.gpus[0].millis, place.resources, grant.pools) == (250, {"fpga": 1}, {"matlab": 2})
    assert (grant.cost.gpu_hours, grant.HasField("ttl_ms")) == (0.25, False)
    assert (await client.allocation(grant.id)).allocation == grant
    assert await client.allocations(tags={"run": "7"}, tenant="t", nodes="big") == [grant]
    assert await client.allocations(tags={"run": "8"}) == await client.allocations(allocation_ids=[]) == []
    assert [(await client.release(grant.id)).already_ended for _ in range(2)] == [False, True]


async def test_rejections_are_typed_and_explained(client, agent):
    await client.request(cpus=3)
    with pytest.raises(allotment.NotNow, match=r"CPU|cpu") as caught:
        await client.acquire(cpus=2)
    assert caught.value.rejection.near_miss.node == "n1"
    with pytest.raises(allotment.Never):
        await client.request(cpus=5)


async def test_errors_are_typed(client, agent):
    first = await client.request(key="k")
    assert await client.request(key="k") == first
    for error, call in [
        (allotment.KeyConflict, lambda: client.request(key="k", cpus=2)),
        (allotment.InUse, lambda: client.remove_node("n1")),
        (allotment.Invalid, lambda: client.request(selector="a=(")),
        (allotment.UnknownAllocation, lambda: client.allocation("nothing")),
        (allotment.UnknownNode, lambda: client.node("nothing")),
        (allotment.UnknownPool, lambda: client.remove_pool("nothing")),
        (allotment.SeqInFuture, lambda: client.watch(from_seq=1000)),
        (allotment.Invalid, lambda: client.watch(resume=1)),
    ]:
        with pytest.raises(error):
            await call()
    await client.release(first.id)
    with pytest.raises(allotment.AlreadyEnded):
        await client.request(key="k")
    await client.close()
    with pytest.raises(allotment.Closed):
        await client.status()


async def test_an_operator_steers_nodes_pools_and_grants(client, agent):
    grant = await client.request(ttl="1m")
    assert (await client.drain("n1", reason="fan")).drain_reason == "fan"
    assert not (await client.undrain("n1")).drained
    assert [n.name for n in await client.nodes(selector="name=n1", state=pb.NODE_STATE_READY)] == ["n1"]
    assert await client.nodes(state=pb.NODE_STATE_LOST) == []
    assert (await client.renew(grant.id, ttl="2m")).ttl_ms == 120_000
    assert (await client.revoke(grant.id, reason="mine")).allocation.revoked
    assert (await client.renew(grant.id)).status == pb.RENEWAL_STATUS_REVOKED
    assert (await client.remove_node("n1", force=True)).allocations_ended == 1
    assert [await client.set_pool("p", 2)] == await client.pools()
    await client.remove_pool("p")
    assert (await client.pools(), (await client.status()).allocations) == ([], 0)


async def test_long_lists_are_paged_and_split(client):
    await client.heartbeats(*(node(f"n{number}") for number in range(1100)))
    assert len({n.name for n in await client.nodes()}) == 1100
    outcomes = await client.pipeline([{"ttl": "5m"}] * 1100)
    ids = [outcome.request.allocation.id for outcome in outcomes]
    assert [grant.id for grant in await client.allocations()] == ids
    assert [renewal.id for renewal in await client.renew_all(ids * 10)] == ids * 10


async def test_a_pipeline_gives_each_operation_its_outcome(client, agent):
    held = await client.request(cpus=4, ttl=60)
    renew, release = pb.RenewRequest(ids=[held.id]), pb.ReleaseRequest(id=held.id)
    outcomes = await client.pipeline([{}, renew, pb.ReleaseRequest(id="nothing"), release, {}])
    assert outcomes[0].request.rejection.kind == pb.REJECTION_KIND_NOT_NOW
    assert outcomes[1].renew.renewals[0].status == pb.RENEWAL_STATUS_RENEWED
    assert outcomes[2].failure.reason == pb.ERROR_REASON_UNKNOWN_ALLOCATION
    assert await client.allocations() == [outcomes[4].request.allocation]
    assert await client.pipeline([]) == []


async def test_a_job_becomes_a_gang(client):
    await client.heartbeats(*(node(name, labels={"rack": name[0]}) for name in ["a1", "b1", "b2"]))
    job = allotment.Request(processes=4, threads_per_process=2, memory_per_cpu="1G", within="rack")
    gang = await client.dry_run(**job, walltime_per_directory="30m", directories=2)
    shares = [(place.node, place.processes, place.memory_bytes) for place in gang.placements]
    assert (sorted(shares), gang.cost.cpu_hours) == ([("b1", 2, 4 * GIB), ("b2", 2, 4 * GIB)], 8)
    assert len((await client.dry_run(processes=3, layout="spread")).placements) == 3
    assert len((await client.dry_run(processes=4, processes_per_node=2)).placements) == 2
    both = await client.request(parts=[{"cpus": 3}, job])
    assert [(place.part, place.node[0]) for place in both.placements] == [(0, "a"), (1, "b"), (1, "b")]


async def test_an_allocation_shrinks_and_grows(client, agent):
    async with client.acquire(cpus=2, memory="4G") as lease:
        first = lease.allocation
        await lease.resize(cpus=1)
        with pytest.raises(allotment.Never):
            await lease.resize(memory="17G")
        await lease.resize(placements=[{"node": "n1", "memory": "8G"}])
        await lease.resize(add={"cpus": 0.5})
        held = [(place.cpu_millis, place.memory_bytes) for place in lease.allocation.placements]
        assert held == [(1000, 8 * GIB), (500, 0)]
        with pytest.raises(allotment.StaleRevision):
            await client.resize(first, cpus=3)
        assert len((await client.resize(lease.allocation, node="n1", part=1, release=True)).placements) == 1
    assert (await client.node("n1")).available.cpu_millis == 4000


async def test_a_resize_takes_an_id_too(client, agent):
    grant = await client.request(cpus=3)
    for cpus in [2, 1]:
        assert (await client.resize(grant.id, cpus=cpus)).placements[0].cpu_millis == cpus * 1000
    with pytest.raises(allotment.Invalid, match="or its id, not GetAllocationResponse"):
        await client.resize(await client.allocation(grant.id), cpus=2)


async def test_an_enum_is_its_word_or_its_value(client):
    await client.heartbeats(node("a"), node("b"))
    for layout in ["spread", pb.LAYOUT_SPREAD]:
        assert len((await client.request(processes=2, layout=layout)).placements) == 2
    for state, count in [("ready", 2), (pb.NODE_STATE_READY, 2), ("Lost", 0), (pb.NODE_STATE_LOST, 0)]:
        assert len(await client.nodes(state=state)) == count
    for period in ["day", pb.PERIOD_DAY]:
        assert {record.tenant for record in await client.usage(period=period)} == {"default"}
    for types in [["granted"], "granted,node-lost", pb.EVENT_TYPE_GRANTED, [pb.EVENT_TYPE_GRANTED, "ended"]]:
        async with client.watch(from_seq=1, follow=False, types=types) as watcher:
            assert [event.type async for event in watcher] == [pb.EVENT_TYPE_GRANTED] * 2
    for bad in ["soon", 99, True, 1.0]:
        for keyword, call, choices in [
            ("layout", client.dry_run, "'pack' or 'spread'"),
            ("state", client.nodes, "'ready', 'suspect' or 'lost'"),
            ("period", client.usage, "'week' or 'month'"),
            ("types", lambda types: client.watch(types=[types]), "'granted', 'ended'"),
        ]:
            with pytest.raises(allotment.Invalid, match=f"invalid {keyword}.*{choices}"):
                await call(**{keyword: bad})


async def test_a_machine_finds_its_node(client):
    await client.heartbeats(node("here", agent=pb.AgentIdentity(id="a", boot_id="b", instance="i")), node())
    assert [n.name for n in await client.find_nodes(boot_id="b", host="other")] == ["here"]
