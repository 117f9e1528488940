"""What a watch and a log share: reading one stream at a time, in a task that outlives each call."""

import asyncio
from typing import Any, Generic, TypeVar

from typing_extensions import Self

from allotment import _units as units
from allotment._tasks import stop
from allotment._transport import Stream

Item = TypeVar("Item")


class Reader(Generic[Item]):
    _stream: Stream[Any] | None
    _reading: asyncio.Task[Any] | None
    _ended: bool

    async def next(self, timeout: units.Duration | None = None) -> Item | None:
        raise NotImplementedError

    async def close(self) -> None:
        """Stops reading."""
        self._ended = True
        try:
            if self._reading:
                await stop(self._reading)
        finally:
            self._drop_stream()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        if (item := await self.next()) is None:
            raise StopAsyncIteration
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _drop_stream(self) -> None:
        if self._stream:
            self._stream.close()
            self._stream = None
