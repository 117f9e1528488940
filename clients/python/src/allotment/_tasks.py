"""Waiting and cancelling in asyncio."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from allotment._errors import AllotmentError
from allotment._retry import SILENCE

log = logging.getLogger("allotment")

_T = TypeVar("_T")
_Context = TypeVar("_Context", bound=AbstractAsyncContextManager[Any])


async def wait_for(event: asyncio.Event, timeout: float) -> bool:
    """Whether the event is set in time. Before Python 3.12, `asyncio.wait_for` can lose a cancellation."""
    if not event.is_set():
        waiting = asyncio.ensure_future(event.wait())
        try:
            await asyncio.wait([waiting], timeout=None if timeout == math.inf else timeout)
        finally:
            waiting.cancel()
    return event.is_set()


def settle(future: asyncio.Future[_T], result: _T) -> None:
    """Unless whoever awaited it has been cancelled."""
    if not future.done():
        future.set_result(result)


def on_loop(loop: asyncio.AbstractEventLoop, callback: Callable[[], object]) -> None:
    """Calls it on the loop's thread: at once if this is that thread, and otherwise soon."""
    if asyncio._get_running_loop() is loop:
        callback()
    else:
        loop.call_soon_threadsafe(callback)


async def stop(*tasks: asyncio.Task[Any]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def seen_through(
    work: Coroutine[Any, Any, _T], undo: Callable[[_T], Awaitable[object]] | None = None
) -> _T:
    """Awaits `work`. A cancellation gives it a moment more, and hands its result to `undo`."""
    loop = asyncio.get_running_loop()
    # Every grant and release comes this way, and `asyncio.wait` costs several times as much.
    task, ended = loop.create_task(work), loop.create_future()
    task.add_done_callback(partial(settle, ended))
    try:
        await ended
    except asyncio.CancelledError:
        try:
            await asyncio.wait([task], timeout=SILENCE)
            if task.done() and not task.cancelled() and not task.exception() and undo:
                with suppress(AllotmentError):
                    await undo(task.result())
        finally:
            task.cancel()
        raise
    return task.result()


class Opening(Coroutine[Any, Any, _Context]):
    """A coroutine whose result is a context manager: `await` it, or use it in `async with`."""

    def __init__(self, coroutine: Coroutine[Any, Any, _Context]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, _Context]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> _Context:
        self._context = await self._coroutine
        await self._context.__aenter__()
        return self._context

    async def __aexit__(self, *error: Any) -> None:
        await self._context.__aexit__(*error)
