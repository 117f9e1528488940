"""The connection that a client's calls share, and the loop that sends a call until it is answered."""

import asyncio
import time
import weakref
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from google.protobuf.message import Message

from allotment import pb
from allotment._brokers import Address
from allotment._credentials import Loaded
from allotment._errors import AllotmentError, Closed, NodeAway, RateLimited, Unreachable, Untrusted
from allotment._retry import SILENCE, Away, Busy, Miss, Schedule, Unproven
from allotment._tasks import log
from allotment._transport import NO_TLS, UNKNOWN_AUTHORITY, Channel, R

_T = TypeVar("_T")


@dataclass
class Missed:
    """A call's first attempt, which a blocking caller has made."""

    channel: Channel
    miss: Miss
    sent: float


class Connection:
    loop: asyncio.AbstractEventLoop
    """The client's, from its first call on."""

    def __init__(
        self,
        addresses: tuple[Address, ...],
        credentials: Loaded,
        timeout: float,
        first_contact_timeout: float,
    ) -> None:
        self.addresses = addresses
        self._credentials = credentials
        self.timeout = timeout
        self._first_contact_timeout = first_contact_timeout
        self._answered = False
        self._closed = False
        # How many times the client has moved on, which also gives the address.
        self._turn = 0
        self._channel: Channel | None = None
        self._channels: weakref.WeakSet[Channel] = weakref.WeakSet()
        self._has_blocking_attempt = False

    async def call(
        self, request: Message, response: type[R], total: float | None = None, missed: Missed | None = None
    ) -> R:
        return (await self.timed_call(lambda: request, response, total, missed))[0]

    async def timed_call(
        self,
        request: Callable[[], Message],
        response: type[R],
        total: float | None = None,
        missed: Missed | None = None,
    ) -> tuple[R, float]:
        """The response, and when the attempt that got it was sent. Each attempt makes its request anew."""

        async def attempt(channel: Channel, patience: float) -> tuple[R, float]:
            sent = time.monotonic()
            return await channel.unary(request(), response, patience), sent

        return await self.retry(attempt, total, missed)

    def blocking_attempt(self, request: Message, response: type[R]) -> tuple[R, float] | Missed | None:
        """A call's first attempt on the caller's own thread, which saves the hops to the loop and back.

        If the result is no answer, pass it to `timed_call`. Connecting is left to the loop, and so are the
        calls that other threads make meanwhile, which can share a batch there.
        """
        channel, sent = self._channel, time.monotonic()
        if not channel or channel.is_scout or not self._answered or self._has_blocking_attempt:
            return None
        try:
            self._has_blocking_attempt = True
            return channel.blocking_unary(request, response, min(SILENCE, self.timeout)), sent
        except Miss as miss:
            return Missed(channel, miss, sent)
        finally:
            self._has_blocking_attempt = False

    async def retry(
        self,
        attempt: Callable[[Channel, float], Awaitable[_T]],
        total: float | None = None,
        missed: Missed | None = None,
    ) -> _T:
        """Runs `attempt`, with a channel and its patience, until a broker answers."""
        total = self.timeout if total is None else total
        schedule = Schedule(
            total, total if self._answered else self._first_contact_timeout, len(self.addresses)
        )
        self.loop = asyncio.get_running_loop()
        began = missed.sent if missed else time.monotonic()
        if missed:
            await self._back_off(missed.channel, missed.miss, schedule, began)
        while True:
            channel, patience = self._route(), schedule.patience(time.monotonic() - began)
            try:
                if channel.is_scout:
                    await self._scout(channel, patience)
                    continue
                result = await attempt(channel, patience)
            except Miss as miss:
                await self._back_off(channel, miss, schedule, began)
            except AllotmentError:
                self._answered = True
                raise
            else:
                self._answered = True
                return result

    def check_open(self) -> None:
        if self._closed:
            raise Closed("the client is closed")

    def close(self) -> None:
        self._closed = True
        for channel in self._channels:
            channel.close()

    async def _back_off(self, channel: Channel, miss: Miss, schedule: Schedule, began: float) -> None:
        """Waits for the next attempt, or gives up."""
        log.debug("%s: %s", channel.address, miss)
        if not isinstance(miss, Busy):
            self._move_on(channel)
        if (pause := schedule.after(miss, time.monotonic() - began)) is None:
            raise self._giving_up(miss, schedule.may_have_arrived) from None
        await asyncio.sleep(pause)

    async def _scout(self, channel: Channel, patience: float) -> None:
        """Finds the authority that the token names, so that the next channel can be one with TLS."""
        try:
            answer = await channel.unary(pb.GetAuthorityRequest(), pb.GetAuthorityResponse, patience)
        except Miss as miss:
            miss.may_have_arrived = False
            raise
        except AllotmentError:
            # Anybody may have written its text.
            raise Unproven("it does not name its authority; check the address, or give tls_ca") from None
        if not self._credentials.find_authority(answer.certificates):
            raise Unproven(UNKNOWN_AUTHORITY if answer.tls else NO_TLS)
        if self._channel is channel:
            self._channel = None
            channel.retire()

    def _giving_up(self, miss: Miss, may_have_arrived: bool) -> AllotmentError:
        brokers = ",".join(map(str, self.addresses))
        if isinstance(miss, Away):
            return NodeAway(str(miss))
        if isinstance(miss, Busy) and not may_have_arrived:
            return RateLimited(str(miss))
        if isinstance(miss, Unproven) and not may_have_arrived:
            return Untrusted(f"cannot trust the broker at {brokers}: {miss}")
        error = Unreachable(f"cannot reach a broker at {brokers}: {miss}")
        error.outcome_unknown = may_have_arrived
        return error

    def _route(self) -> Channel:
        self.check_open()
        if self._channel is None:
            self._channel = Channel(self.addresses[self._turn % len(self.addresses)], self._credentials)
            self._channels.add(self._channel)
        return self._channel

    def _move_on(self, failed: Channel) -> None:
        """Of the calls that fail together only the first moves on, so that no address is skipped."""
        if self._channel is failed:
            self._turn += 1
            self._channel = None
            failed.retire()
