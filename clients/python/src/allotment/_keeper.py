"""Looks after all of a client's leases: one task renews them in shared calls, and one watches them.

A lease that is released within a moment costs no timer and no watch. `keep` and `_forget` may run on a
blocking caller's thread, so the loop walks only copies of the leases.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

from allotment import pb
from allotment._connection import Connection
from allotment._errors import AllotmentError
from allotment._lease import AsyncLease
from allotment._retry import LONGEST_PAUSE, TIMEOUT, jittered
from allotment._tasks import log, on_loop, stop, wait_for
from allotment._watch import AsyncWatcher

_T = TypeVar("_T")

# The most ids that the API takes in one renewal or filter.
_IDS_PER_CALL = 10_000
# A watch names its allocations, so new leases need a new one. This pause, in seconds, lets a burst of
# them share it, and it grows with the snapshot so that reading snapshots stays a small part of the time.
_REWATCH_PAUSE = 0.05
_REWATCH_PAUSE_PER_LEASE = 0.0002
# A new lease gets its timer and its watch after one or two of these pauses, in seconds. The watch starts from
# a snapshot, so it misses nothing.
_ADMISSION_PAUSE = 0.025
# A lease that needs a renewal or ends within this many seconds gets them at once.
_URGENT = 1.0


def chunks(items: Sequence[_T], size: int = _IDS_PER_CALL) -> Iterator[Sequence[_T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Keeper:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._leases: dict[str, AsyncLease] = {}
        self._new: deque[AsyncLease] = deque()
        self._arrived = asyncio.Event()
        self._is_watching = self._is_closed = False
        self._reschedule = asyncio.Event()
        self._rewatch = asyncio.Event()
        self._wake_at = math.inf
        self._tasks: list[asyncio.Task[None]] = []

    def keep(self, allocation: pb.Allocation, renewal: pb.Renewal, sent: float) -> AsyncLease:
        """Takes on an allocation, with the answer to a renewal of it that was sent at `sent`."""
        self._connection.check_open()
        new = AsyncLease(self._connection, allocation, self._forget, self._reschedule.set)
        lease = self._leases.setdefault(allocation.id, new)
        if lease is new:
            lease._update(allocation)
        lease._renewed(renewal, sent)
        if not self._tasks or self._is_closed or min(lease._due, lease._walltime_end) < sent + _URGENT:
            on_loop(self._connection.loop, partial(self._admit, lease))
        else:
            self._new.append(lease)
            if not self._arrived.is_set():
                on_loop(self._connection.loop, self._arrived.set)
        return lease

    async def close(self) -> None:
        self._is_closed = True
        for lease in self._leases.copy().values():
            lease._detach()
        await stop(*self._tasks)

    def _forget(self, id: str) -> None:
        self._leases.pop(id, None)
        if self._is_watching and not self._leases:
            on_loop(self._connection.loop, self._rewatch.set)

    def _admit(self, lease: AsyncLease) -> None:
        if self._is_closed:
            lease._detach()
        if lease._stop:
            return
        if not self._tasks:
            self._tasks = [
                asyncio.ensure_future(work()) for work in (self._admit_new, self._renew, self._watch)
            ]
        lease._start_timer()
        self._rewatch.set()
        if lease._due < self._wake_at:
            self._reschedule.set()

    async def _admit_new(self) -> None:
        while True:
            await self._arrived.wait()
            count = len(self._new)
            await asyncio.sleep(_ADMISSION_PAUSE)
            self._arrived.clear()
            for _ in range(count):
                self._admit(self._new.popleft())
            if self._new:
                self._arrived.set()

    async def _renew(self) -> None:
        while True:
            self._reschedule.clear()
            self._wake_at = min((lease._due for lease in self._leases.copy().values()), default=math.inf)
            if await wait_for(self._reschedule, self._wake_at - time.monotonic()):
                continue
            # Those that are halfway there go along, so that leases of one period come to share a call.
            now = time.monotonic()
            due = [lease for lease in self._leases.copy().values() if lease._due - lease._interval / 2 <= now]
            try:
                for leases in chunks(due):
                    await self._renew_some(leases)
            except AllotmentError as error:
                if self._leases:
                    log.warning("cannot renew leases, and goes on trying: %s", error)
                    await asyncio.sleep(jittered(LONGEST_PAUSE))

    async def _renew_some(self, leases: Sequence[AsyncLease]) -> None:
        def request() -> pb.RenewRequest:
            # A retry must not prolong a lease whose holder has been told to stop in the meantime.
            ids = [lease.id for lease in leases if not lease.must_stop]
            if not ids:
                raise LookupError
            return pb.RenewRequest(ids=ids)

        try:
            response, sent = await self._connection.timed_call(request, pb.RenewResponse, TIMEOUT)
        except LookupError:
            for lease in leases:
                lease._lose(*lease._nearest_end())
            return
        for renewal in response.renewals:
            if renewed := self._leases.get(renewal.id):
                renewed._renewed(renewal, sent)

    async def _watch(self) -> None:
        followers: list[asyncio.Task[None]] = []
        try:
            while True:
                await self._rewatch.wait()
                await stop(*followers)
                self._rewatch.clear()
                # Set first, so that it is not missed if the last lease leaves meanwhile.
                self._is_watching = True
                groups = [(ids, asyncio.Event()) for ids in chunks(list(self._leases.copy()))]
                self._is_watching = bool(groups)
                followers = [asyncio.ensure_future(self._follow(*group)) for group in groups]
                # A steady flow of new leases must not cut every snapshot short.
                for _, caught_up in groups:
                    await caught_up.wait()
                await asyncio.sleep(_REWATCH_PAUSE + _REWATCH_PAUSE_PER_LEASE * len(self._leases))
        finally:
            await stop(*followers)

    async def _follow(self, ids: Sequence[str], caught_up: asyncio.Event) -> None:
        request = pb.WatchRequest(snapshot=True, filter=pb.Filter(allocation_ids=ids))
        try:
            async with await AsyncWatcher(self._connection, request)._open() as watcher:
                live = {allocation.id: allocation for allocation in watcher.snapshot.allocations}
                for id in ids:
                    if (lease := self._leases.get(id)) and id in live:
                        lease._update(live[id])
                    elif lease:
                        lease._ended()
                caught_up.set()
                async for event in watcher:
                    lease = self._leases.get(event.allocation.id or event.judgement.allocation_id)
                    if lease and event.type == pb.EVENT_TYPE_ENDED:
                        lease._ended(event.end_reason)
                    elif lease and event.HasField("judgement"):
                        lease._judged(event.judgement.verdict)
                    elif lease:
                        lease._update(event.allocation)
        except AllotmentError as error:
            log.info("the watch of the leases starts again from a snapshot: %s", error)
            await asyncio.sleep(jittered(LONGEST_PAUSE))
            caught_up.set()
            self._rewatch.set()
