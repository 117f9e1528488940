"""Follows an executor's jobs to their ends, with one watch for them all. It runs on the client's loop."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from allotment import _calls, _jobs, pb
from allotment._client import AsyncClient
from allotment._errors import AllotmentError, NodeAway, RateLimited, SeqGone, UnknownJob, Unreachable
from allotment._logs import AsyncLog
from allotment._retry import SILENCE, jittered
from allotment._tasks import log, stop, wait_for
from allotment._watch import AsyncWatcher

# Each log that is being read takes a thread.
_CALLS_AT_ONCE = 8
# In seconds, for the agent that has a result: time for its machine to reboot.
_NODE_PATIENCE = 600.0

Outcome = Callable[[], Any]
"""Gives the function's result, or raises. It unpickles, so it is not for the loop's thread."""


@dataclass(eq=False)
class Tracked:
    token: str
    on_end: Callable[[Outcome], object]
    """Called once, also after a cancellation."""
    id: int = 0
    is_cancelled: bool = False
    failure: Exception | None = None
    wakeup: asyncio.Event = field(default_factory=asyncio.Event)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.wakeup.set()


def _raise(error: Exception) -> None:
    raise error


class Tracker:
    def __init__(self, client: AsyncClient, tags: dict[str, str]) -> None:
        self._client, self._connection, self._tags = client, client._connection, tags
        self._jobs: dict[int, Tracked] = {}
        self._followers: set[asyncio.Task[None]] = set()
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._opening = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None
        # For each submission that awaits its answer, the jobs that have ended meanwhile. None stands for any.
        self._submitting: dict[Tracked, set[int | None]] = {}

    async def submit(self, message: pb.SubmitRequest, job: Tracked) -> None:
        await self._ensure_watch()
        ended = self._submitting[job] = set()
        try:
            answer = await _jobs.submit(self._connection, message)
        finally:
            del self._submitting[job]
        job.id = answer.id
        self._jobs[job.id] = job
        if answer.HasField("ended_unix_ms") or ended & {job.id, None}:
            job.wakeup.set()
        follower = asyncio.ensure_future(self._follow(job))
        self._followers.add(follower)
        follower.add_done_callback(self._followers.discard)

    async def close(self) -> None:
        if self._watching:
            await stop(self._watching)

    async def _ensure_watch(self) -> None:
        async with self._opening:
            if self._watching is None or self._watching.done():
                # A watch would wait for a broker without end.
                await self._client.caller()
                self._watching = asyncio.ensure_future(self._watch(await self._open_watch()))
                self._wake(None)

    async def _open_watch(self) -> AsyncWatcher:
        return await self._client.watch(types=pb.EVENT_TYPE_JOB_ENDED, tags=self._tags)

    async def _watch(self, watcher: AsyncWatcher) -> None:
        try:
            while True:
                try:
                    async with watcher:
                        async for event in watcher:
                            self._wake(event.job.id)
                except SeqGone:
                    log.info("an executor has missed events, and looks its jobs up")
                watcher = await self._open_watch()
                self._wake(None)
        except AllotmentError as error:
            for job in self._jobs.values():
                job.failure = error
            self._wake(None)

    def _wake(self, id: int | None) -> None:
        for ended in self._submitting.values():
            ended.add(id)
        for each in self._jobs if id is None else self._jobs.keys() & {id}:
            self._jobs[each].wakeup.set()

    async def _follow(self, job: Tracked) -> None:
        try:
            outcome = await self._outcome(job)
        except Exception as error:
            if job.is_cancelled and not isinstance(error, UnknownJob):
                log.warning("cannot cancel job %d: %s", job.id, error)
            outcome = partial(_raise, error)
        self._jobs.pop(job.id, None)
        job.on_end(outcome)

    async def _outcome(self, job: Tracked) -> Outcome:
        give_up = math.inf
        while True:
            await job.wakeup.wait()
            job.wakeup.clear()
            if job.failure:
                raise job.failure
            async with self._calls:
                if job.is_cancelled:
                    cancel = pb.ChangeJobRequest(id=job.id, action=pb.JOB_ACTION_CANCEL)
                    await self._connection.call(cancel, pb.ChangeJobResponse, math.inf)
                    return lambda: None
                task = await _jobs.task(self._connection, job.id, 0, math.inf)
                has_ended = task.state not in (pb.JOB_STATE_PENDING, pb.JOB_STATE_RUNNING)
                try:
                    if has_ended:
                        return partial(_calls.result, job.id, task, await self._scan(job, task))
                except (NodeAway, Unreachable, RateLimited):
                    give_up = min(give_up, time.monotonic() + _NODE_PATIENCE)
                    if time.monotonic() >= give_up:
                        raise
            if has_ended:
                # The node is away. Meanwhile, other nodes' results get this turn.
                await wait_for(job.wakeup, jittered(2 * SILENCE))
                job.wakeup.set()
            else:
                # The watch may have failed while this job was being submitted.
                await self._ensure_watch()

    async def _scan(self, job: Tracked, task: pb.Task) -> _calls.Scanner:
        scanner = _calls.Scanner(job.token)
        if _calls.has_outcome(task):
            request = pb.ReadLogRequest(id=job.id, attempt=task.attempts)
            async with AsyncLog(self._connection, request, SILENCE) as pieces:
                async for piece in pieces:
                    scanner.feed(piece.data)
        return scanner
