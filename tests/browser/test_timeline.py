"""The timeline, with its bookings and scheduled drains."""

import time
from datetime import timedelta

import pytest
from pages import MARKUP, button, confirm, go, press, rows, says, shows
from playwright.sync_api import expect
from waiters import enqueue

pytestmark = pytest.mark.usefixtures("agent")

HOUR_MS = 3_600_000


def hours_of(page, bar):
    """Where it begins and ends on an axis of six hours, and its part of the row's height."""
    expect(bar).to_be_visible()
    box, track = bar.bounding_box(), page.locator(".track[data-node=n1]").bounding_box()
    ends = [6 * (x - track["x"]) / track["width"] for x in (box["x"], box["x"] + box["width"])]
    return pytest.approx([*ends, box["height"] / track["height"]], abs=0.03)


def test_work_estimates_and_bookings_lie_where_the_broker_says(broker, client, dashboard):
    client.request(cpus=3, walltime="1h")
    enqueue(broker.address, [{"cpus": 4, "walltime": "30m"}])
    client.book("later", start=timedelta(hours=2), length="1h", cpus=1)
    client.schedule_drain("n1", start=timedelta(hours=4), length="1h")
    [held], [waiting], start = client.allocations(), client.queue(), int(time.time() * 1000) - HOUR_MS
    go(dashboard, f"timeline?from={start}")
    bar = dashboard.locator(".track[data-node=n1] .bar")
    [drain, later] = client.bookings()
    for kind, begins, hours, height in [
        ("running", held.granted_unix_ms, 1, 0.75),
        ("estimate", waiting.estimated_start_unix_ms, 0.5, 1),
        ("booking", later.from_unix_ms, 1, 0.25),
        ("drain", drain.from_unix_ms, 1, 1),
    ]:
        at = (begins - start) / HOUR_MS
        assert hours_of(dashboard, bar.and_(dashboard.locator(f".{kind}"))) == [at, at + hours, height], kind
    bar.and_(dashboard.locator(".running")).click()
    says(dashboard.locator("#drawer-title"), held.id)


def test_a_drag_books_a_node_and_a_clash_offers_the_earliest_start(client, dashboard):
    start = (int(time.time()) // 3600 + 1) * HOUR_MS
    go(dashboard, f"timeline?from={start}")
    track = dashboard.locator(".track[data-node=n1]").bounding_box()

    def drag(*hours):
        for hour, act in zip(hours, [dashboard.mouse.down, dashboard.mouse.up], strict=True):
            dashboard.mouse.move(track["x"] + track["width"] * hour / 6, track["y"] + 5, steps=3)
            act()

    drag(4, 5)
    dashboard.go_back()
    expect(dashboard.locator("#book")).to_be_hidden()
    drag(1, 3)
    says(dashboard.locator("#book-answer"), "once it has a name")
    dashboard.keyboard.type("demo day")
    button(dashboard, "Book").dblclick()
    says(dashboard.locator("#drawer-title"), "Booking demo day")
    [made] = client.bookings()
    assert (made.from_unix_ms, made.until_unix_ms) == (start + HOUR_MS, start + 3 * HOUR_MS)
    assert made.placements[0].exclusive
    press(dashboard, "Escape")

    drag(2, 4)
    dashboard.keyboard.type("second")
    says(dashboard.locator("#book-answer"), "It cannot be booked for then")
    expect(button(dashboard, "Book")).to_be_disabled()
    dashboard.get_by_role("button", name="Try from").click()
    dashboard.locator("#book").get_by_label("For", exact=True).fill("4:00")
    says(dashboard.locator("#book-answer"), "For is invalid")
    dashboard.locator("#book").get_by_label("For", exact=True).fill("4h")
    button(dashboard, "Book").click()
    says(dashboard.locator("#drawer-title"), "Booking second")
    assert client.bookings()[1].from_unix_ms == made.until_unix_ms
    confirm(dashboard, "Unbook")
    says(dashboard.locator("#facts"), "ended: cancelled")
    assert client.bookings() == [made]


def test_bookings_follow_a_snapshot_and_the_events_after_it(broker, client, page):
    name, owner = f"name{MARKUP}", {"tenant": f"tenant{MARKUP}", "user": f"user{MARKUP}"}
    client.book(name, length="4h", cpus=2, **owner)
    page.goto(f"http://{broker.address}/#/timeline")
    entries = rows(page, "Bookings")
    says(entries, "started", "2 CPUs on n1 for", " until ")

    held = client.request(booking=name, cpus=2, **owner)
    [waiting] = enqueue(broker.address, [{"booking": name, **owner}])
    drain = client.schedule_drain("n1", start=timedelta(hours=1), reason=f"reason{MARKUP}")
    says(entries.nth(1), "in 59m", "drain of n1", "until undrained", drain.warning)
    shows(page.locator("#booking-list"), "name", "tenant", "user", "reason")
    shows(page.locator("#timeline-rows"), "name", "reason")
    for subject in [f"allocation={held.id}", f"request={waiting}"]:
        go(page, f"?kind=book&{subject}")
        shows(page.locator("#facts"), "name")
    says(page.locator("#facts"), "for a booking")
    shows(page.locator("#event-list"), "name", "tenant", "user", "reason")
    expect(page.locator("img[src=x]")).to_have_count(0)

    client.unbook(drain.name)
    client.unbook(name)
    says(page.locator("#event-list"), f"booking cancelled {name}")
    go(page, "timeline")
    expect(page.locator("#booking-list")).to_have_text("Nothing is booked.")
