"""Runs coroutines for blocking callers, on an event loop that has a thread of its own."""

import asyncio
import functools
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import TypeVar

from allotment._errors import Closed
from allotment._tasks import stop

_T = TypeVar("_T")


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process, because a fork does not inherit the thread."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="allotment", daemon=True).start()
    return loop


class Runner:
    def __init__(self) -> None:
        self._pid = os.getpid()
        self._loop = _loop_of(self._pid)

    def check_process(self) -> None:
        if os.getpid() != self._pid:
            raise Closed(
                "a client does not survive a fork; use the start method 'spawn', and a client in each process"
            )

    def post(self, callback: Callable[[], object]) -> None:
        """Has the loop call it soon."""
        self._loop.call_soon_threadsafe(callback)

    def run(
        self, start: Callable[[], Awaitable[_T]], undo: Callable[[_T], Awaitable[object]] | None = None
    ) -> _T:
        """Blocks for the result. An interrupt cancels the call, and goes on once that has cleaned up.

        A result that came just too late to be cancelled goes to `undo`.
        """
        self.check_process()
        outcome: Future[asyncio.Task[_T]] = Future()
        tasks: list[asyncio.Task[_T]] = []

        async def call() -> _T:
            return await start()

        def begin() -> None:
            tasks.append(self._loop.create_task(call()))
            tasks[0].add_done_callback(outcome.set_result)

        async def abandon() -> None:
            await stop(*tasks)
            if undo and tasks and not tasks[0].cancelled() and not tasks[0].exception():
                await undo(tasks[0].result())

        try:
            self._loop.call_soon_threadsafe(begin)
            task = outcome.result()
        except BaseException:
            asyncio.run_coroutine_threadsafe(abandon(), self._loop).result()
            raise
        return task.result()
