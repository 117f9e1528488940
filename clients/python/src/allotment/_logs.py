"""Reading what a task has printed: a stream from its node that resumes by its offset."""

import asyncio
import math

from typing_extensions import Self

from allotment import _jobs, pb
from allotment import _units as units
from allotment._connection import Connection
from allotment._reader import Reader
from allotment._requests import reading
from allotment._retry import FIRST_PAUSE, LONGEST_PAUSE, jittered
from allotment._transport import Channel, Stream


class AsyncLog(Reader[pb.LogPiece]):
    """The log of one attempt, and an iterator over its pieces.

    It resumes where it was when the broker or the node's agent restarts. A piece whose offset is past the
    end of the last follows output that the node has dropped.
    """

    def __init__(
        self, connection: Connection, request: pb.ReadLogRequest, total: float | None = None
    ) -> None:
        self._connection = connection
        # Always the request that would get whatever comes next.
        self._request = request
        self._total = math.inf if request.follow else total
        self._stream: Stream[pb.LogPiece] | None = None
        self._reading: asyncio.Task[pb.LogPiece | None] | None = None
        self._awaits_start = False
        self._ended = False

    @property
    def offset(self) -> int:
        """Where to resume after the pieces that were yielded so far."""
        return self._request.offset

    @property
    def attempt(self) -> int | None:
        """Whose log this is, from 1. None while the last was asked for, and has yet to start."""
        return self._request.attempt or None

    async def next(self, timeout: units.Duration | None = None) -> pb.LogPiece | None:
        """The next piece, or None at the end. A `TimeoutError` or a cancellation loses nothing."""
        with reading("timeout", timeout):
            limit = None if timeout is None else units.seconds(timeout)
        if self._ended:
            return None
        # The read outlives this call, so that short timeouts cannot keep it from reconnecting.
        task = self._reading = self._reading or asyncio.ensure_future(self._read())
        await asyncio.wait([task], timeout=limit)
        if not task.done():
            raise TimeoutError("no output came in time")
        self._reading = None
        if task.cancelled() or (piece := task.result()) is None:
            self._ended = True
            self._drop_stream()
            return None
        self._request.offset = piece.offset + len(piece.data)
        return piece

    async def read(self) -> bytes:
        """All the rest. Nothing marks where the node has dropped output."""
        return b"".join([piece.data async for piece in self])

    async def _open(self) -> Self:
        await self._choose_attempt(None)
        return self

    async def _choose_attempt(self, total: float | None) -> None:
        """Turns "the last" into a number, or a stream could resume in the log of a later attempt."""
        request = self._request
        task = await _jobs.task(self._connection, request.id, request.index, total)
        if request.attempt:
            is_live = task.state in (pb.JOB_STATE_PENDING, pb.JOB_STATE_RUNNING)
            self._awaits_start = request.follow and is_live and task.attempts < request.attempt
        else:
            self._awaits_start = request.follow and task.state == pb.JOB_STATE_PENDING
            request.attempt = 0 if self._awaits_start else task.attempts

    async def _read(self) -> pb.LogPiece | None:
        pause = FIRST_PAUSE
        while self._awaits_start:
            await asyncio.sleep(jittered(pause))
            pause = min(2 * pause, LONGEST_PAUSE)
            await self._choose_attempt(math.inf)
        return await self._connection.retry(self._receive, self._total)

    async def _receive(self, channel: Channel, patience: float) -> pb.LogPiece | None:
        self._stream = self._stream or channel.server_stream(self._request, pb.LogPiece)
        try:
            return await self._stream.receive(math.inf if self._request.follow else patience)
        except BaseException:
            self._drop_stream()
            raise
