"""Rules, pushed samples and verdicts."""

import json

import pytest

import allotment
from allotment import NewsKind, pb
from harness import GIB, node


async def test_the_holder_hears_of_a_finding_and_the_verdicts_are_final_after_release(client):
    await client.heartbeats(node())
    idle = allotment.Rule(
        rule_configuration_name="dozing", rule_parameters={"rule_to_invoke": "IdleAllocation", "patience": 3}
    )
    lease = await client.acquire(cpus=2, memory="1G", profiler_rules=[idle, "OverUse"])
    quiet = pb.Sample(cpu_millis=0, memory_bytes=GIB // 2, read_bytes_per_second=0, write_bytes_per_second=0)
    await client.push_samples(lease.id, [quiet] * 1001)
    news = await lease.wait(20)
    assert (news.kind, news.must_stop, "dozing" in news.message) == (
        NewsKind.ISSUES_FOUND,
        False,
        True,
    )
    assert lease.allocation.verdicts[0].status == pb.RULE_STATUS_ISSUES_FOUND
    await lease.release()
    report = await client.report(lease.id, with_files=True)
    assert (report.ended, report.samples) == (True, 1001)
    statuses = [(rule["name"], rule["status"]) for rule in json.loads(report.json)["rules"]]
    assert statuses == [("dozing", "IssuesFound"), ("OverUse", "NoIssuesFound")]


async def test_a_bad_rule_is_refused_with_the_choices_and_no_rules_give_no_report(client):
    await client.heartbeats(node())
    with pytest.raises(allotment.Invalid, match="LowGPUUtilization"):
        await client.request(profiler_rules="Lazy")
    for text in ["IdleAllocation:20", "IdleAllocation:patience=1,patience=2"]:
        with pytest.raises(allotment.Invalid, match="each KEY=VALUE once"):
            await client.request(profiler_rules=text)
    with pytest.raises(allotment.Invalid, match="did you mean 'local_path'"):
        await client.request(profiler_rules=[{"rule_configuration_name": "OverUse", "localpath": "x"}])
    with pytest.raises(allotment.NoReport):
        await client.report((await client.request()).id)
