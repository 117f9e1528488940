"""Bookings and scheduled drains."""

from datetime import timedelta

import pytest
from playwright.sync_api import expect
from test_page import MARKUP, ask, press, rows, shows
from waiters import enqueue

pytestmark = pytest.mark.usefixtures("agent")


def test_bookings_follow_a_snapshot_and_the_events_after_it(broker, client, page):
    name, owner = f"name{MARKUP}", {"tenant": f"tenant{MARKUP}", "user": f"user{MARKUP}"}
    client.book(name, length="4h", cpus=2, **owner)
    page.goto(f"http://{broker.address}/")
    entries = page.locator("#booking-list li")
    for text in ["started", "2 CPUs on n1 for", " until "]:
        expect(entries).to_contain_text(text)

    client.request(booking=name, cpus=2, **owner)
    enqueue(broker.address, [{"booking": name, **owner}])
    expect(rows(page, "Queue")).to_contain_text("for a booking")
    for panel in ["Allocations", "Queue"]:
        rows(page, panel).click()
        shows(page.locator("#facts"), "name")
        press(page, "Escape")

    drain = client.schedule_drain("n1", start=timedelta(hours=1), reason=f"reason{MARKUP}")
    for text in ["in 59m", "drain of n1", "until undrained", drain.warning]:
        expect(entries.nth(1)).to_contain_text(text)
    expect(entries.locator(".problem")).to_have_count(2)
    page.get_by_label("Kind of event").select_option("book")
    for place in ["#booking-list", "#event-list"]:
        shows(page.locator(place), "name", "tenant", "user", "reason")
    expect(page.locator("img[src=x]")).to_have_count(0)

    client.unbook(drain.name)
    client.unbook(name)
    expect(page.locator("#bookings")).to_be_hidden()
    expect(rows(page, "Events").first).to_contain_text(f"booking cancelled {name}")


def test_a_tenant_shows_its_limits_on_each_user_and_on_bookings(client, dashboard):
    client.set_quota("lab", per_user=True, cpus=1)
    client.set_quota("lab", booked=True, gpus=8, allocations=2, max_booking="4h")
    for place in [dashboard.locator("#tenant-list"), rows(dashboard, "Events").first]:
        for text in ["each user: CPUs 1", "booked: GPUs 8, bookings 2", "longest booking 4h"]:
            expect(place).to_contain_text(text)
    expect(ask(dashboard, tenant="lab", cpus="2").locator("td")).to_have_text(["CPUs per user", "2", "1"])
