"""Tenants' holdings, quotas and accounts."""

import pytest
from pages import ask, go, rows, says
from playwright.sync_api import expect

from allotment import pb
from harness import node


def test_a_tenant_shows_all_that_it_holds_and_all_of_its_quota(agent, client, dashboard):
    client.set_pool("licences", 5)
    client.set_quota(
        "lab", cpus=1, gpus=2, max_walltime="1h", max_priority=7, waiting=9, weight=2, borrow=True
    )
    client.set_quota("lab", per_user=True, cpus=3)
    client.set_quota("lab", booked=True, gpus=8, allocations=2, max_booking="4h")
    terms = ["longest walltime 1h", "highest priority 7", "waiting requests 9", "weight 2", "may borrow"]
    terms += ["each user: CPUs 3", "booked: GPUs 8, bookings 2", "longest booking 4h"]
    says(rows(dashboard, "Events").first, *terms)
    expect(ask(dashboard, tenant="lab", cpus="4").locator("td")).to_contain_text(["CPUs per user", "4", "3"])

    client.request(tenant="lab", memory="3G", pools={"licences": 2})
    client.request(tenant="lab", cpus=1.25, ttl="5m")
    go(dashboard, "usage")
    held = [
        "2.25 of 1 CPU",
        "0 of 2 GPUs",
        "3 GiB memoryno limit",
        "2 licences",
        "2 allocations",
        "1 borrowed",
    ]
    says(dashboard.locator("#tenant-list li"), *held, *terms)
    client.set_quota("lab", replace=True)
    expect(dashboard.locator("#tenant-list .meter")).to_have_count(0)


def test_the_accounts_are_the_brokers_for_the_chosen_days(client, dashboard):
    client.heartbeats(node(cpu_cores=4000, gpus=[pb.GpuDevice(id=f"g{at}", index=at) for at in range(8)]))
    owners = [("lab", "ada", 8), ("lab", "bob", 0), ("art", "eve", 0)]
    held = [client.request(cpus=1000, gpus=gpus, tenant=tenant, user=user) for tenant, user, gpus in owners]
    for _ in range(2):
        client.push_samples(held[0].id, [pb.Sample(cpu_millis=500_000)])
        dashboard.wait_for_timeout(100)
    for one in held:
        client.release(one.id)
    go(dashboard, "usage")
    expect(rows(dashboard, "Accounts")).to_contain_text(["lab", "ada", "bob", "art", "eve"])
    [art, lab], [eve, ada, bob] = client.usage(), client.usage(by_user=True)
    assert ada.cpu_hours_used > 0
    for row, account in zip(rows(dashboard, "Accounts").all(), [lab, ada, bob, art, eve], strict=True):
        cells = [text.split("\n")[0] for text in row.locator("> *").all_inner_texts()[1:]]
        figures = [
            account.cpu_hours_granted,
            account.cpu_hours_used,
            account.gpu_hours_granted,
            0,
            account.grants,
        ]
        assert [float(text) if text[:1].isdigit() else 0 for text in cells] == pytest.approx(
            figures, rel=0.006
        )
    expect(dashboard.locator("#usage-charts .dotted")).to_have_text(["lab", "art", "lab"])

    rows(dashboard, "Accounts").first.click()
    expect(dashboard.locator("#usage-charts .dotted")).to_have_text(["ada", "bob", "ada"])
    dashboard.get_by_label("First day").fill("2020-01-01")
    dashboard.get_by_label("Last day").fill("2020-12-31")
    says(dashboard.locator("#account-list"), "Nothing was granted in this period")
    assert "from=2020-01-01&to=2020-12-31" in dashboard.url
    dashboard.get_by_label("Period", exact=True).select_option("year")
    expect(rows(dashboard, "Accounts")).to_have_count(3)
    expect(dashboard.locator(".bars").first.locator("> div")).to_have_count(12)
