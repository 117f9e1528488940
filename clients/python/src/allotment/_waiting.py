"""A request's wait in the queue: it keeps its place, collects its grant, and leaves nothing behind."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

from allotment import _requests as requests
from allotment import _units as units
from allotment import pb
from allotment._connection import Connection
from allotment._errors import (
    Abandoned,
    AllotmentError,
    AlreadyEnded,
    Cancelled,
    Closed,
    Invalid,
    MustStop,
    NotWaiting,
    Unreachable,
)
from allotment._lease import check_renewed
from allotment._retry import FIRST_PAUSE, SILENCE, Miss, jittered
from allotment._tasks import log, seen_through
from allotment._transport import Channel

OnWait = Callable[[pb.WaitingRequest], object]
# With when the call that got it was sent.
Answer = tuple[pb.RequestResourcesResponse, float]

# Each has a thread, and takes one of a connection's 4,096 streams, which renewals need too.
MAX_ATTENDED = 1000
# In seconds. A request without a stream asks this often, which is well within the usual `wait_grace`.
_POLL = 2.0
# Between looks at why it waits, for a caller that listens.
_REFRESH = 10.0
# By how long the broker may be late with a timeout. An outage can make it later.
_LATE = 1.0


def patience(wait: bool | units.Duration | None, for_nodes: bool) -> float:
    """How many seconds the caller will wait."""
    if wait is None:
        return math.inf if for_nodes else 0.0
    with requests.reading("wait", wait):
        seconds = 0.0 if wait is False else units.seconds(None if wait is True else wait)
    if for_nodes and not seconds:
        raise Invalid(f"wait_for_nodes contradicts wait={wait!r}; drop one")
    return seconds


class Waiters:
    """All of one client's waits."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.waits: set[Wait] = set()
        self.attended = 0
        self.closing = False

    async def close(self) -> None:
        self.closing = True
        await asyncio.gather(*(wait.cancel() for wait in self.waits))


class Wait:
    def __init__(
        self,
        waiters: Waiters,
        keywords: requests.Request,
        seconds: float,
        for_nodes: bool,
        tell: OnWait | None,
    ) -> None:
        self._waiters, self._connection = waiters, waiters.connection
        self._message = requests.request(keywords)
        self._is_own_key = not keywords.get("key")
        self._for_nodes, self._tell = for_nodes, tell
        self._deadline = time.monotonic() + seconds
        # As last heard, if it has been in the queue.
        self._waiting: pb.WaitingRequest | None = None
        # A call is under way that may take the grant.
        self._collecting = False

    async def run(self) -> Answer:
        """The grant or the rejection."""
        self._waiters.waits.add(self)
        try:
            response, sent = await self._decide()
            if response.HasField("renewal"):
                await self._check(response)
            return response, sent
        except asyncio.CancelledError:
            await self._withdraw()
            raise
        except Cancelled:
            if self._waiters.closing:
                raise Closed("the client is closed") from None
            raise
        except Unreachable as error:
            error.key = self._message.request.key
            raise
        finally:
            self._waiters.waits.discard(self)

    async def cancel(self) -> str:
        """The id of its allocation, if that has been collected. Unanswered, the broker's grace ends it."""
        if self._waiting:
            with suppress(AllotmentError):
                message = pb.CancelRequest(id=self._waiting.id)
                return (await self._connection.call(message, pb.CancelResponse, SILENCE)).allocation_id
        return ""

    async def _decide(self) -> Answer:
        while True:
            try:
                response, sent = await self._ask()
                while response.HasField("waiting") and time.monotonic() < self._deadline + _LATE:
                    self._note(response.waiting)
                    await self._attend(response.waiting.id)
                    response, sent = await self._collect(response.waiting.id)
                if not response.HasField("waiting"):
                    return response, sent
                # Its time is up, so the next round asks without waiting.
                self._waiting = response.waiting
                await self._connection.call(pb.CancelRequest(id=self._waiting.id), pb.CancelResponse)
            except (Abandoned, NotWaiting) as error:
                self._collecting = False
                log.warning("asks again: %s", error)
            except AlreadyEnded:
                # Its grant came and went unseen, so no work has started under that key.
                if not (self._waiting and self._is_own_key):
                    raise
                self._message.request.key = requests.new_key()

    async def _ask(self) -> Answer:
        def message() -> pb.RequestResourcesRequest:
            self._message.ClearField("wait")
            if (left := self._deadline - time.monotonic()) > 0:
                timeout_ms = None if left == math.inf else math.ceil(left * 1000)
                self._message.wait.MergeFrom(pb.Wait(timeout_ms=timeout_ms, for_nodes=self._for_nodes))
            return self._message

        async def undo(answer: Answer) -> None:
            if answer[0].HasField("waiting"):
                self._waiting = answer[0].waiting
            elif answer[0].HasField("allocation"):
                await self._release(answer[0].allocation.id)

        if self._waiters.closing:
            raise Closed("the client is closed")
        # A wrong address should fail as promptly as in any other call.
        total = self._total() if self._waiting else None
        asking = self._connection.timed_call(message, pb.RequestResourcesResponse, total)
        response, sent = await seen_through(asking, undo)
        would_wait = self._for_nodes or response.rejection.kind == pb.REJECTION_KIND_NOT_NOW
        if response.HasField("rejection") and would_wait and not self._message.HasField("wait"):
            response.rejection.timed_out = True
        return response, sent

    async def _collect(self, id: str) -> Answer:
        self._collecting = True
        message = pb.CollectRequest(id=id)
        response, sent = await self._connection.timed_call(lambda: message, pb.CollectResponse, self._total())
        self._collecting = False
        return response.answer, sent

    async def _attend(self, id: str) -> None:
        """Until there may be news. Whatever goes wrong here, Collect meets and reports."""
        end = min(self._deadline + _LATE, time.monotonic() + _REFRESH if self._tell else math.inf)

        async def attempt(channel: Channel, patience: float) -> None:
            stream = channel.server_stream(pb.AttendRequest(id=id), pb.AttendResponse)
            try:
                if await stream.receive(patience) is not None:
                    with suppress(Miss):
                        await stream.receive(end - time.monotonic())
                        return
                    await asyncio.sleep(jittered(FIRST_PAUSE))
            finally:
                stream.close()

        if self._waiters.attended < MAX_ATTENDED:
            self._waiters.attended += 1
            try:
                return await self._connection.retry(attempt, self._total())
            except (Closed, Unreachable):
                raise
            except AllotmentError as error:
                log.debug("request %s has no stream: %s", id, error)
            finally:
                self._waiters.attended -= 1
        await asyncio.sleep(min(jittered(_POLL), end - time.monotonic()))

    def _total(self) -> float:
        """No outage ends a wait before its deadline."""
        return max(0.0, self._deadline - time.monotonic()) + self._connection.timeout

    def _note(self, waiting: pb.WaitingRequest) -> None:
        before, self._waiting = self._waiting, waiting
        if before is None or (before.id, before.reason) != (waiting.id, waiting.reason):
            log.info("request %s waits: %s", waiting.id, waiting.rejection.message or "others are before it")
            if self._tell:
                asyncio.get_running_loop().call_soon(self._tell, waiting)

    async def _check(self, response: pb.RequestResourcesResponse) -> None:
        try:
            check_renewed(response.renewal)
        except MustStop:
            # It was revoked before its work could start.
            if self._waiting:
                await self._release(response.allocation.id)
            raise

    async def _withdraw(self) -> None:
        # A grant that another has collected, by the same key, may have work running.
        if (allocation_id := await self.cancel()) and (self._collecting or self._is_own_key):
            await self._release(allocation_id)

    async def _release(self, id: str) -> None:
        try:
            await self._connection.call(pb.ReleaseRequest(id=id), pb.ReleaseResponse, SILENCE)
        except AllotmentError as error:
            log.warning("allocation %s is not released: %s", id, error)
