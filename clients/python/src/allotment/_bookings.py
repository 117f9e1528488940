"""The arguments of bookings and scheduled drains, and their translation to the API's messages."""

import time
from collections.abc import Iterable
from datetime import datetime, timedelta

from allotment import _requests as requests
from allotment import _units as units
from allotment import pb
from allotment._requests import Request, reading
from allotment._units import Duration

Start = datetime | timedelta | None


def _unix_ms(start: Start) -> int | None:
    """None means now, which is the broker's to tell: this clock's now would be past when the call arrives."""
    if start is None:
        return None
    if isinstance(start, timedelta):
        return round(time.time() * 1000) + units.millis(start) if start else None
    if not isinstance(start, datetime):
        raise ValueError("expected a datetime, a timedelta from now, or None for now")
    # These read it by the offsets before and after a change of the clocks, so they differ only during one.
    first, second = (start.replace(fold=fold).timestamp() for fold in (0, 1))
    if first > second:
        raise ValueError("that time does not exist, since the clocks go forward then; choose another")
    if first < second and start.utcoffset() is None:
        one, other = (datetime.fromtimestamp(it).astimezone().isoformat() for it in (first, second))
        raise ValueError(f"that local time occurs twice, as {one} and as {other}; give it a tzinfo")
    return round(start.timestamp() * 1000)


def _start(start: Start) -> int | None:
    with reading("start", start):
        return _unix_ms(start)


def _millis(keyword: str, value: Duration | None) -> int | None:
    with reading(keyword, value):
        return None if value is None else units.millis(value)


def book(
    name: str,
    start: Start,
    length: Duration,
    users: str | Iterable[str],
    unused_after: Duration | None,
    dry_run: bool,
    keywords: Request,
) -> pb.BookRequest:
    message = pb.BookRequest(
        name=name,
        request=requests.request(keywords, dry_run).request,
        from_unix_ms=_start(start),
        length_ms=_millis("length", length),
        unused_after_ms=_millis("unused_after", unused_after),
        dry_run=dry_run,
    )
    with reading("users", users):
        message.users.extend(requests.listed(users))
    return message


def drain(node: str, start: Start, length: Duration | None, reason: str) -> pb.ScheduleDrainRequest:
    return pb.ScheduleDrainRequest(
        node=node, reason=reason, from_unix_ms=_start(start), length_ms=_millis("length", length)
    )
