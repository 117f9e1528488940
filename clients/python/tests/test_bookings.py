"""Bookings and scheduled drains."""

import asyncio
import re
import time
from datetime import date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

import allotment
from allotment import _bookings, pb
from harness import until

HOUR = timedelta(hours=1)
HOUR_MS = 3_600_000


async def test_a_booking_is_listed_used_and_cancelled(client, agent):
    booking = await client.book("demo", length="1h", cpus=3, tenant="lab", users="bo,cy", unused_after=600)
    assert booking.started and booking.until_unix_ms - booking.from_unix_ms == HOUR_MS
    assert (booking.users, booking.unused_after_ms) == (["bo", "cy"], 600_000)
    assert await client.bookings(tenant="lab") == [booking]
    assert await client.bookings(tenant="art") == []
    async with client.watch(snapshot=True) as watcher:
        assert list(watcher.snapshot.bookings) == [booking]
        async with client.acquire(booking="demo", cpus=3, tenant="lab", user="bo") as lease:
            assert lease.allocation.booking == "demo"
        with pytest.raises(allotment.PermissionDenied):
            await client.request(booking="demo", tenant="lab", user="stranger")
        with pytest.raises(allotment.NameTaken):
            await client.book("demo", length="1h")
        assert (await client.unbook("demo")).used
        while (event := await watcher.next(30)).type != pb.EVENT_TYPE_BOOKING_ENDED:
            pass
        assert (event.booking.name, event.booking_end) == ("demo", pb.BOOKING_END_CANCELLED)
    with pytest.raises(allotment.UnknownBooking):
        await client.unbook("demo")
    with pytest.raises(allotment.Invalid, match="does not go with a booking"):
        await client.book("demo", length="1h", ttl="1m")


async def test_a_rejection_names_the_booking_and_what_would_fit(client, agent):
    first = await client.book("first", start=HOUR, length=HOUR, cpus=4, whole_tenant=True)
    assert first.whole_tenant and first.from_unix_ms == pytest.approx(
        time.time() * 1000 + HOUR_MS, abs=30_000
    )
    with pytest.raises(allotment.NotNow) as caught:
        await client.request(walltime="2h")
    assert (caught.value.booking, caught.value.earliest) == ("first", None)
    assert HOUR / 2 < caught.value.longest_walltime < HOUR

    with pytest.raises(allotment.NotNow) as caught:
        await client.book("second", start=HOUR, length=HOUR)
    assert caught.value.longest_walltime is None
    second = await client.book("second", start=caught.value.earliest, length=HOUR, dry_run=True)
    assert second.from_unix_ms == caught.value.rejection.earliest_unix_ms >= first.until_unix_ms
    with pytest.raises(allotment.Never):
        await client.book("huge", length=HOUR, cpus=5)
    assert await client.bookings() == [first]


async def test_a_wait_fails_when_its_booking_ends(client, agent):
    await client.book("later", start=HOUR, length=HOUR)
    waiter = asyncio.ensure_future(client.request(booking="later", wait=True))
    [waiting] = await until(client.queue)
    assert (waiting.booking, waiting.reason) == ("later", pb.WAIT_REASON_BOOKING)
    await client.unbook("later")
    with pytest.raises(allotment.UnknownBooking):
        await waiter


async def test_a_retry_books_once(connect, agent, relay, silent):
    client = connect(relay.address)
    relay.lose_first_reply()
    booking = await client.book("demo", start=HOUR, length=HOUR)
    first, second = relay.sent("Book", pb.BookRequest)
    assert first == second and await client.bookings() == [booking]
    with pytest.raises(allotment.Unreachable) as caught:
        await connect(silent, timeout=0.2).book("other", length=HOUR, key="k")
    assert caught.value.key == "k"


async def test_a_drain_is_scheduled_and_cancelled(client, agent):
    later = await client.schedule_drain("n1", start=datetime.now(timezone.utc) + HOUR, reason="disks")
    assert (later.drain_reason, later.started, later.HasField("until_unix_ms")) == ("disks", False, False)
    now = await client.schedule_drain("n1", length="10m")
    assert (await client.node("n1")).drained
    await client.unbook(now.name)
    assert not (await client.node("n1")).drained and await client.bookings(nodes="n1") == [later]
    with pytest.raises(allotment.Invalid, match="in the past"):
        await client.schedule_drain("n1", start=datetime.now(timezone.utc) - HOUR)


async def test_a_quota_limits_bookings(client, agent):
    quota = await client.set_quota("lab", booked=True, cpus=2, allocations=1, max_booking="2h")
    assert quota == pb.Quota(booked=pb.Limits(cpu_millis=2000, allocations=1), max_booking_ms=2 * HOUR_MS)
    for keywords in [{"cpus": 3, "length": "1h"}, {"length": "3h"}]:
        with pytest.raises(allotment.Never, match="quota"):
            await client.book("demo", tenant="lab", **keywords)
    await client.set_quota("lab", booked=True, unset="cpus,max_booking")
    assert await client.set_quota("lab", unset="booked.allocations") == pb.Quota()
    with pytest.raises(TypeError, match="per_user does not go with booked"):
        await client.set_quota("lab", booked=True, per_user=True, cpus=1)


@pytest.fixture
def central_european_time():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def sent(start):
    message = _bookings.drain("n1", start, None, "")
    return message.from_unix_ms if message.HasField("from_unix_ms") else None


def test_a_naive_start_is_local_time(central_european_time):
    unix_ms = datetime(2031, 10, 26, 1, 30, tzinfo=timezone.utc).timestamp() * 1000
    assert sent(datetime(2031, 10, 26, 3, 30)) == unix_ms + HOUR_MS
    assert sent(datetime(2031, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))) == unix_ms
    assert sent(None) is sent(timedelta(0)) is None


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (datetime(2031, 3, 30, 2, 30), "does not exist"),
        (datetime(2031, 10, 26, 2, 30), "2031-10-26T02:30:00+02:00 and as 2031-10-26T02:30:00+01:00"),
        (-HOUR, "negative"),
        (date(2031, 1, 1), "expected a datetime"),
        (3600, "expected a datetime"),
    ],
)
def test_a_doubtful_start_is_refused_with_the_cause(central_european_time, start, cause):
    with pytest.raises(allotment.Invalid, match=f"invalid start.*{re.escape(cause)}"):
        sent(start)
