"""The queue, on a broker that asks for no credentials."""

import os

import pytest
from forwarder import forwarded
from pages import MARKUP, ask, button, confirm, expect_redrawn, go, picture, press, rows, says, shows
from playwright.sync_api import expect
from waiters import enqueue

pytestmark = pytest.mark.usefixtures("agent")


def test_a_request_shows_its_place_reason_and_reservation_until_it_starts(broker, client, dashboard):
    expect(dashboard.locator("#queue-list")).to_have_text("Nothing is waiting.")
    held = client.request(cpus=3, walltime="2h")
    dashboard.locator("#map").press("Home")
    expect(dashboard.locator("#pointed")).to_contain_text("ready, CPUs 75%")
    unreserved = picture(dashboard, "#map canvas")
    whole, small = enqueue(broker.address, [{"cpus": 4, "tenant": "lab", "priority": 1}, {"cpus": 1}])
    first, second = rows(dashboard, "Queue").nth(0), rows(dashboard, "Queue").nth(1)
    for text in [f"1{whole}", "lab", "4 CPUs", "priority 1", "for resources", "in ", "1 node reserved"]:
        expect(first).to_contain_text(text)
    for text in [f"2{small}", "no walltime", "behind others", "unknown"]:
        expect(second).to_contain_text(text)
    expect(dashboard.locator("#summary")).to_contain_text("2waiting")
    expect(dashboard.locator("#pointed")).to_contain_text("reserved")
    expect_redrawn(dashboard, "#map canvas", unreserved)
    press(dashboard, "Enter")
    dashboard.locator("#facts").get_by_role("link", name=whole).click()
    expect(dashboard.locator("#facts")).to_contain_text("Why it waits")

    client.release(held.id)
    [granted] = client.allocations()
    says(dashboard.locator("#facts"), "It has started")
    dashboard.locator("#facts").get_by_role("link", name=granted.id).click()
    says(dashboard.locator("#facts"), f"as {whole}")
    press(dashboard, "Escape")
    expect(rows(dashboard, "Queue")).to_contain_text([small])
    expect(rows(dashboard, "Events").first).to_contain_text("waited")


def test_the_keyboard_alone_cancels(broker, client, dashboard):
    client.request(cpus=4)
    [waiting] = enqueue(broker.address, [{}])
    expect(rows(dashboard, "Queue")).to_have_count(1)
    dashboard.locator("#queue-list").focus()
    press(dashboard, "ArrowDown", "Enter")
    button(dashboard, "Cancel request").press("Enter")
    press(dashboard, "Tab", "Enter")
    expect(dashboard.locator("#facts")).to_contain_text("It has left the queue.")
    expect(dashboard.locator("#act")).to_be_hidden()
    assert client.queue() == []
    press(dashboard, "Escape")
    dashboard.get_by_label("Kind of event").select_option("waiting")
    expect(rows(dashboard, "Events")).to_contain_text([f"cancelled {waiting}", f"queued {waiting}"])


def test_the_form_names_the_quota_or_the_request_in_the_way(broker, client, dashboard):
    client.set_quota("lab", cpus=2)
    client.request(cpus=1.5, tenant="lab", walltime="2h")
    expect(ask(dashboard, tenant="lab")).to_contain_text("It is over its quota")
    expect(dashboard.locator("#answer td")).to_have_text(["CPUs", "1", "0.5"])
    [whole] = enqueue(broker.address, [{"cpus": 4}])
    expect(ask(dashboard, tenant="")).to_contain_text(f"It would delay the waiting request {whole}.")
    expect(ask(dashboard, walltime="1h")).to_contain_text("It fits")
    expect(ask(dashboard, walltime="3h")).to_contain_text("It is not its turn")
    expect(ask(dashboard, priority="1")).to_contain_text("It fits")


def test_markup_stays_text_in_the_queue_and_in_quotas(broker, client, dashboard):
    tenant, pools = f"tenant{MARKUP}", {f"pool{MARKUP}": 1}
    client.set_pool(*pools, 2)
    client.set_quota(tenant, pools=pools, resources={"constructor": 1})
    request = {"tenant": tenant, "user": f"user{MARKUP}", "tags": {"job": f"tag{MARKUP}"}, "pools": pools}
    client.request(**request)
    enqueue(broker.address, [request])
    expect(rows(dashboard, "Queue")).to_contain_text("for its quota")
    rows(dashboard, "Queue").click()
    for place in ["#queue-list", "#event-list", "#facts"]:
        shows(dashboard.locator(place), "tenant", "pool", "user", "tag")
    go(dashboard, "usage")
    shows(dashboard.locator("#tenant-list"), "tenant", "pool")
    says(dashboard.locator("#tenant-list"), "0 of 1 constructor")
    expect(dashboard.locator("img[src=x]")).to_have_count(0)


def test_a_long_queue_is_counted_and_only_its_head_is_listed(broker, client, dashboard):
    client.request(cpus=4)
    ids = enqueue(broker.address, [{"tags": {"job": f"job-{number}."}} for number in range(3000)])
    expect(dashboard.locator("#queue-count")).to_have_text("200 of 3,000")
    assert dashboard.locator("*").count() < 1000
    dashboard.get_by_label("Filter the queue").fill("JOB-42.")
    expect(rows(dashboard, "Queue")).to_contain_text([ids[42]])
    go(dashboard, f"?request={ids[250]}")
    says(dashboard.locator("#facts"), "waiting", "job-250.")


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
def test_another_user_of_the_machine_sees_every_tenant_and_cancels_only_its_own(broker, client, page):
    held = client.request(cpus=4, tenant="lab")
    theirs, own = enqueue(broker.address, [{"tenant": "lab"}, {"tenant": "art", "user": "54321"}])
    with forwarded(broker.address, uid=54321) as address:
        page.goto(f"http://{address}/")
        expect(page.locator("#who")).to_have_text("unix:54321 · launcher")
        for subject in [f"allocation={held.id}", f"request={theirs}"]:
            go(page, f"?{subject}")
            expect(page.locator("#facts")).to_contain_text("lab")
            expect(page.locator("#act")).to_be_hidden()
        go(page, f"?request={own}")
        confirm(page, "Cancel request")
        press(page, "Escape")
        expect(rows(page, "Queue")).to_contain_text([theirs])
        expect(page.locator("#queue-count")).to_have_text("1")
