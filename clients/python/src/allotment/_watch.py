"""Watching the ledger: a stream of events that resumes by itself, with no gap and no repeat."""

import asyncio
import math
from collections import deque
from dataclasses import dataclass

from typing_extensions import Self

from allotment import _units as units
from allotment import pb
from allotment._connection import Connection
from allotment._reader import Reader
from allotment._requests import reading
from allotment._retry import FIRST_PAUSE, Miss, jittered
from allotment._tasks import log
from allotment._transport import Channel, Stream


@dataclass(frozen=True, kw_only=True)
class Position:
    """A place in a ledger's events."""

    ledger_id: str
    next_seq: int
    """The first event that has not been seen."""


class AsyncWatcher(Reader[pb.Event]):
    """An open watch, and an iterator over its events.

    It waits out broken connections and restarts. Where it cannot go on exactly, it raises `SeqGone`,
    `SeqInFuture` or `OtherLedger`.
    """

    def __init__(self, connection: Connection, request: pb.WatchRequest) -> None:
        self._connection = connection
        # Always the request that would get whatever comes after `_ready`.
        self._request = request
        self._snapshot = pb.SnapshotPart()
        self._ready: deque[pb.Event] = deque()
        self._stream: Stream[pb.WatchResponse] | None = None
        self._reading: asyncio.Task[None] | None = None
        self._ended = False

    @property
    def snapshot(self) -> pb.SnapshotPart:
        """The whole state before the first event, if it was asked for, and otherwise empty."""
        return self._snapshot

    @property
    def position(self) -> Position:
        """Where to resume after the events that were yielded so far."""
        next_seq = self._ready[0].seq if self._ready else self._request.from_seq
        return Position(ledger_id=self._request.ledger_id, next_seq=next_seq)

    async def next(self, timeout: units.Duration | None = None) -> pb.Event | None:
        """The next event, or None at the end. A `TimeoutError` or a cancellation loses nothing."""
        with reading("timeout", timeout):
            limit = None if timeout is None else units.seconds(timeout)
        if not self._ready and not self._ended:
            # The read outlives this call, so that short timeouts cannot keep it from reconnecting.
            task = self._reading = self._reading or asyncio.ensure_future(self._read())
            await asyncio.wait([task], timeout=limit)
            if not task.done():
                raise TimeoutError("no event came in time")
            self._reading = None
            if not task.cancelled():
                task.result()
        return self._ready.popleft() if self._ready else None

    async def _open(self) -> Self:
        await self._connection.retry(self._attempt, None if self._request.no_follow else math.inf)
        return self

    async def _attempt(self, channel: Channel, patience: float) -> None:
        stream = channel.server_stream(self._request, pb.WatchResponse)
        try:
            # A snapshot is held back until it is whole, so that one that is cut short can start again.
            snapshot = pb.SnapshotPart()
            while True:
                response = await stream.expect(patience)
                snapshot.MergeFrom(response.snapshot)
                if response.next_seq:
                    break
        except BaseException:
            stream.close()
            raise
        if self._request.snapshot:
            self._snapshot = snapshot
        self._stream = stream
        self._accept(response)

    async def _read(self) -> None:
        while not self._ready and not self._ended:
            if self._stream is None:
                await asyncio.sleep(jittered(FIRST_PAUSE))
                await self._open()
                continue
            try:
                response = await self._stream.receive(math.inf)
            except Miss as miss:
                log.info("the watch is interrupted, and resumes when a broker answers: %s", miss)
                self._drop_stream()
                continue
            if response is None:
                self._ended = self._request.no_follow
                self._drop_stream()
            else:
                self._accept(response)

    def _accept(self, response: pb.WatchResponse) -> None:
        self._ready.extend(response.events)
        self._request.snapshot = False
        self._request.from_seq, self._request.ledger_id = response.next_seq, response.ledger_id
