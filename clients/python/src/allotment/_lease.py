"""One allocation in a client's care: its deadline, what its holder is told, and its release.

A blocking caller makes a lease and leaves it on its own thread. So the loop's objects are touched only in
`_sync`, and not at all for a lease that the loop has never had to look at.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy

from typing_extensions import Self, Unpack

from allotment import _requests as requests
from allotment import _units as units
from allotment import pb
from allotment._connection import Connection, Missed
from allotment._errors import AllotmentError, MustStop, granted
from allotment._news import News, NewsKind, standing
from allotment._retry import SILENCE
from allotment._tasks import log, on_loop, seen_through, wait_for

# Two renewals in a row can fail before a lease runs out.
_RENEWALS_PER_PERIOD = 3
# Unread alerts that are kept, for a holder that never reads them while a card flaps.
_MAX_UNREAD = 4096

_REVOKED = (NewsKind.REVOKED, "it is revoked")
_EXPIRED = (NewsKind.LEASE_EXPIRED, "no renewal was acknowledged in time")
_WALLTIME_OVER = (NewsKind.WALLTIME_OVER, "its walltime is over")
_ENDED = (NewsKind.ENDED, "it has ended")
_BY_STATUS = {pb.RENEWAL_STATUS_REVOKED: _REVOKED, pb.RENEWAL_STATUS_WALLTIME_OVER: _WALLTIME_OVER}
_BY_END_REASON = {
    pb.END_REASON_RELEASED: (NewsKind.ENDED, "someone else released it"),
    pb.END_REASON_LEASE_EXPIRED: _EXPIRED,
    pb.END_REASON_WALLTIME_OVER: _WALLTIME_OVER,
    pb.END_REASON_FORCED: (NewsKind.ENDED, "it was ended by force"),
    pb.END_REASON_NODE_REMOVED: (NewsKind.ENDED, "an operator removed its node"),
}
# What the history is to say of work that stopped for each cause.
_END_REASONS = {
    NewsKind.REVOKED: pb.END_REASON_REVOKED,
    NewsKind.WALLTIME_OVER: pb.END_REASON_WALLTIME_OVER,
    NewsKind.LEASE_EXPIRED: pb.END_REASON_LEASE_EXPIRED,
}


def check_renewed(renewal: pb.Renewal) -> None:
    """For the repeat of a key: no work may start on a grant that is being taken back."""
    if renewal.status != pb.RENEWAL_STATUS_RENEWED:
        kind, message = _BY_STATUS.get(renewal.status, _ENDED)
        raise MustStop(News(kind=kind, allocation_id=renewal.id, message=message))


class AsyncLease:
    """An allocation that the client renews and watches. Leaving its `async with` block releases it."""

    def __init__(
        self,
        connection: Connection,
        allocation: pb.Allocation,
        forget: Callable[[str], None],
        reschedule: Callable[[], None],
    ) -> None:
        self._connection = connection
        self._allocation = allocation
        self._forget, self._reschedule = forget, reschedule
        self._stop: News | None = None
        self._alerts: list[News] = []
        self._unread: deque[News] = deque(maxlen=_MAX_UNREAD)
        self._told = asyncio.Event()
        self._callbacks: list[Callable[[News], object]] = []
        # These are times of `time.monotonic`.
        self._lease_end = self._walltime_end = self._due = math.inf
        # When it last heard of a longer walltime.
        self._extended = -math.inf
        self._interval = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._let_go = False
        self._is_on_loop = False

    @property
    def id(self) -> str:
        return self._allocation.id

    @property
    def allocation(self) -> pb.Allocation:
        """What is granted, as last heard: resizes and alerts show here."""
        return self._allocation

    @property
    def deadline(self) -> float | None:
        """The `time.monotonic` at which the work must stop unless a renewal moves it, if there is one."""
        deadline = min(self._lease_end, self._walltime_end)
        return None if deadline == math.inf else deadline

    @property
    def must_stop(self) -> News | None:
        """Why the work must stop, or None while it may go on."""
        # It reads the clock, because a loop that was held up has yet to run the timer.
        if self._stop is None and time.monotonic() >= min(self._lease_end, self._walltime_end):
            return self._news(*self._nearest_end())
        return self._stop

    def check(self) -> None:
        """Raises `MustStop` if the work must stop. It makes no call, so it suits an inner loop."""
        if news := self.must_stop:
            raise MustStop(news)

    async def wait(self, timeout: units.Duration | None = None) -> News | None:
        """The next news, or None after `timeout`. Once the work must stop, always the news of that."""
        with requests.reading("timeout", timeout):
            end = time.monotonic() + units.seconds(timeout)
        self._is_on_loop = True
        while not self.must_stop and not self._unread:
            self._told.clear()
            if not await wait_for(self._told, end - time.monotonic()):
                return None
        return self.must_stop or self._unread.popleft()

    def on_news(self, callback: Callable[[News], object]) -> None:
        """Has the event loop call `callback` with each piece of news, starting with what stands.

        Your own `release` or `detach` does not call it.
        """
        if not self._let_go:
            self._callbacks.append(callback)
            for news in [self._stop] if self._stop else self._alerts:
                asyncio.get_running_loop().call_soon(callback, news)

    async def resize(self, **changes: Unpack[requests.Resize]) -> pb.Allocation:
        """Releases a part, grows it or extends it. If it cannot, it raises `NotNow` or `Never` and stays."""
        message = requests.resize(self._allocation, changes)
        allocation = granted(await self._connection.call(message, pb.ResizeResponse))
        if allocation.revision > self._allocation.revision:
            self._update(allocation)
        if message.HasField("walltime_ms") and not self.must_stop:
            # So that `deadline` has moved on return. If this fails, the keeper goes on trying.
            with suppress(AllotmentError):
                renew = pb.RenewRequest(ids=[self.id])
                response, sent = await self._connection.timed_call(lambda: renew, pb.RenewResponse, SILENCE)
                self._renewed(response.renewals[0], sent)
        return allocation

    async def release(self) -> None:
        """Releases it. Call it once the work has stopped, also after a revocation."""
        await self._release(None, self._release_call())

    async def detach(self) -> None:
        """Stops renewing and releases nothing, so that another process can adopt it within its lease."""
        self._detach()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._let_go:
            with self._exiting(kind) as total:
                await self._release(total, self._release_call())

    def __repr__(self) -> str:
        return f"<lease {self.id}: {self.must_stop.kind.value if self.must_stop else 'held'}>"

    async def _abandon(self) -> None:
        """For a grant whose caller was interrupted before it got it."""
        await self.__aexit__(asyncio.CancelledError)

    @contextmanager
    def _exiting(self, kind: type[BaseException] | None) -> Iterator[float | None]:
        """Surrounds the release at the end of a block, and gives its time limit."""
        leased = self._allocation.HasField("ttl_ms")
        interrupted = kind is not None and not issubclass(kind, Exception)
        try:
            # Whoever interrupts wants a prompt end, and a lease returns by itself.
            yield SILENCE if interrupted and leased else None
        except AllotmentError as error:
            if kind is None and not leased:
                raise
            log.warning("allocation %s is not released: %s", self.id, error)

    def _release_call(self) -> pb.ReleaseRequest:
        stop = self.must_stop
        return pb.ReleaseRequest(id=self.id, end_reason=_END_REASONS.get(stop.kind) if stop else None)

    async def _release(
        self, total: float | None, call: pb.ReleaseRequest, missed: Missed | None = None
    ) -> None:
        self._leave_released()
        await seen_through(self._connection.call(call, pb.ReleaseResponse, total, missed))

    def _leave_released(self) -> None:
        self._leave(NewsKind.RELEASED, "it is released")

    def _detach(self) -> None:
        self._leave(NewsKind.DETACHED, "it is detached from its client")

    def _leave(self, kind: NewsKind, message: str) -> None:
        self._let_go = True
        self._callbacks.clear()
        self._lose(kind, message)
        # Ctrl-C may have cut an earlier call short.
        self._changed()

    def _renewed(self, renewal: pb.Renewal, sent: float) -> None:
        if self._stop:
            return
        if self.must_stop:
            self._lose(*self._nearest_end())
        elif renewal.status != pb.RENEWAL_STATUS_RENEWED:
            self._lose(*_BY_STATUS.get(renewal.status, _ENDED))
        else:
            self._due = math.inf
            if renewal.HasField("ttl_ms"):
                self._interval = renewal.ttl_ms / 1000 / _RENEWALS_PER_PERIOD
                self._lease_end, self._due = sent + renewal.ttl_ms / 1000, sent + self._interval
            if renewal.HasField("walltime_left_ms"):
                # A walltime never shrinks, and an answer from before an extension may come late.
                known = -math.inf if self._walltime_end == math.inf else self._walltime_end
                self._walltime_end = max(known, sent + renewal.walltime_left_ms / 1000)
            if sent < self._extended:
                self._due = self._extended
            self._changed()

    def _start_timer(self) -> None:
        self._is_on_loop = True
        self._sync()

    def _changed(self) -> None:
        if self._is_on_loop:
            on_loop(self._connection.loop, self._sync)

    def _sync(self) -> None:
        """Brings the timer and those who wait up to date."""
        if self._timer:
            self._timer.cancel()
        if self._stop or self._unread:
            self._told.set()
        if not self._stop and (deadline := self.deadline):
            loop = self._connection.loop
            self._timer = loop.call_later(deadline - time.monotonic(), self._lose, *self._nearest_end())

    def _update(self, allocation: pb.Allocation) -> None:
        # The answer to a resize can overtake the watch.
        if allocation.revision >= self._allocation.revision:
            if allocation.walltime_ms > self._allocation.walltime_ms:
                # Only a renewal tells what is left: the last one may or may not have counted the extension.
                self._due = self._extended = time.monotonic()
                self._reschedule()
            self._allocation = allocation
            known, self._alerts = set(self._alerts), standing(allocation)
            for news in self._alerts:
                if news not in known:
                    self._unread.append(news)
                    self._tell(news)
        if allocation.revoked:
            reason = allocation.revoke_reason
            self._lose(NewsKind.REVOKED, f"it is revoked: {reason!r}" if reason else "it is revoked")

    def _judged(self, verdict: pb.Verdict) -> None:
        # A copy, since the holder may be reading the last one on another thread.
        allocation = deepcopy(self._allocation)
        for old in allocation.verdicts:
            if old.name == verdict.name:
                old.CopyFrom(verdict)
        self._update(allocation)

    def _ended(self, reason: pb.EndReason = pb.END_REASON_UNSPECIFIED) -> None:
        self._lose(*_BY_END_REASON.get(reason, _ENDED))

    def _nearest_end(self) -> tuple[NewsKind, str]:
        return _WALLTIME_OVER if self._walltime_end <= self._lease_end else _EXPIRED

    def _news(self, kind: NewsKind, message: str) -> News:
        return News(kind=kind, allocation_id=self.id, message=message)

    def _lose(self, kind: NewsKind, message: str) -> None:
        if self._stop is None:
            self._forget(self.id)
            self._stop = self._news(kind, message)
            self._tell(self._stop)

    def _tell(self, news: News) -> None:
        self._changed()
        # A holder that does not listen would otherwise never find out.
        if not self._let_go:
            log.warning("%s", news)
            for callback in self._callbacks:
                self._connection.loop.call_soon_threadsafe(callback, news)
