"""Quotas and accounts."""

from datetime import date, datetime, timedelta, timezone

import pytest

import allotment
from allotment import pb
from harness import GIB, allot


async def test_a_quota_changes_in_parts_and_its_rejection_says_so(client, agent):
    await client.set_quota("lab", cpus=2, memory="8G", gpus=0, max_walltime="1h", weight=2)
    quota = await client.set_quota("lab", unset=["memory", "max_walltime"], max_priority=-1, borrow=False)
    assert quota == pb.Quota(cpu_millis=2000, gpu_millis=0, weight=2, max_priority=-1, borrow=False)
    await client.request(tenant="lab", cpus=1.5, memory="1G", priority=-1)
    with pytest.raises(allotment.NotNow, match="over the quota") as caught:
        await client.request(tenant="lab", priority=-1)
    assert list(caught.value.rejection.quota) == [pb.Shortfall(name="cpu_millis", need=1000, offered=500)]
    [lab] = await client.tenants()
    assert (lab.name, lab.quota, lab.held.amounts.memory_bytes) == ("lab", quota, GIB)
    assert await client.set_quota("lab", replace=True) == pb.Quota()
    await client.request(tenant="lab")
    with pytest.raises(allotment.Invalid, match="unset"):
        await client.set_quota("lab", unset="cores")
    with pytest.raises(TypeError, match="did you mean 'gpus'"):
        await client.set_quota("lab", gpu=1)


async def test_the_flag_and_the_keyword_unset_by_the_same_names(client):
    await client.set_pool("matlab", 3)
    for names in ["pool.matlab,resource.fpga,max-walltime", "pools.matlab,resources.fpga,max_walltime_ms"]:
        quota = allotment.Quota(cpus=1, pools={"matlab": 1}, resources={"fpga": 1}, max_walltime="1h")
        await client.set_quota("lab", **quota)
        assert await client.set_quota("lab", unset=names) == pb.Quota(cpu_millis=1000)
        await client.set_quota("lab", **quota)
        allot("quota", "set", "lab", "--unset", names)
        assert (await client.tenants())[0].quota == pb.Quota(cpu_millis=1000)


async def test_usage_is_summed_by_tenant_and_period(client, agent):
    first_day = datetime.now(timezone.utc).date()
    for tenant in ["lab", "lab", "ci"]:
        await client.request(tenant=tenant)
    ci, lab = await client.usage()
    assert (ci.tenant, ci.grants, lab.tenant, lab.grants, lab.period) == ("ci", 1, "lab", 2, "")
    days = await client.usage(tenant="lab", from_day=first_day, period="day")
    assert date.fromisoformat(days[0].period) >= first_day
    assert sum(day.cpu_hours_granted for day in days) >= lab.cpu_hours_granted > 0
    assert await client.usage(to_day=str(first_day - timedelta(days=1))) == []
    for keywords in [{"from_day": "yesterday"}, {"period": "year"}]:
        with pytest.raises(allotment.Invalid, match=f"invalid {next(iter(keywords))}"):
            await client.usage(**keywords)


async def test_usage_is_split_by_user(client, agent):
    for tenant, user in [("lab", "bo"), ("lab", "ada"), ("lab", "bo"), ("ci", "bo")]:
        await client.request(tenant=tenant, user=user)
    rows = [(it.tenant, it.user, it.grants) for it in await client.usage(by_user=True)]
    assert rows == [("ci", "bo", 1), ("lab", "ada", 1), ("lab", "bo", 2)]
    assert [(it.tenant, it.grants) for it in await client.usage(user="bo")] == [("ci", 1), ("lab", 2)]


async def test_limits_on_each_user_change_apart_from_the_tenants(client):
    await client.set_quota("lab", gpus=8)
    quota = await client.set_quota("lab", per_user=True, gpus=2, cpus=0, pools={"matlab": 1}, borrow=True)
    each = pb.Limits(gpu_millis=2000, cpu_millis=0, pools={"matlab": 1})
    assert quota == pb.Quota(gpu_millis=8000, borrow=True, per_user=each)
    await client.set_quota("lab", per_user=True, unset="gpus")
    quota = await client.set_quota("lab", unset="per-user.pool.matlab,borrow")
    assert quota == pb.Quota(gpu_millis=8000, per_user=pb.Limits(cpu_millis=0))
    with pytest.raises(TypeError, match="per_user"):
        await client.set_quota("lab", per_user=True, waiting=1)
