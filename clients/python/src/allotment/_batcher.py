"""Lets the requests and releases that are made in one turn of the event loop share a `Batch` call.

A call costs both sides many times what its operation does. Nothing waits for company: an operation that is
alone in its turn goes as its own call.
"""

import asyncio
from collections.abc import Callable
from functools import partial

import grpc
from google.protobuf.message import Message

from allotment import pb
from allotment._tasks import settle

# The most that the API takes in one call.
_MOST_OPERATIONS = 1024
# So that a full batch stays well under gRPC's 4 MiB.
_MOST_BYTES = 3072

Ending = bytes | grpc.RpcError
"""How a call ends: with its encoded response, or with a status."""
Share = pb.Outcome | grpc.RpcError | None
"""An operation's outcome, or the status of its whole batch. None if it must go as a call of its own."""
_Member = tuple[pb.Operation, asyncio.Future[Share]]


def operation(request: Message) -> pb.Operation | None:
    """None for a call that no batch takes."""
    if isinstance(request, pb.ReleaseRequest) and request.ByteSize() <= _MOST_BYTES:
        return pb.Operation(release=request)
    # A viewer may make a dry run, but no batch.
    if isinstance(request, pb.RequestResourcesRequest) and not request.dry_run:
        return pb.Operation(request=request) if request.ByteSize() <= _MOST_BYTES else None
    return None


class Batcher:
    """Those of one channel. It makes one attempt at each operation, and leaves retries to the caller."""

    def __init__(self, send: Callable[[Message, float, Callable[[Ending], None]], object]) -> None:
        self._send = send
        # By patience, in tenths of a second, since a batch has one deadline.
        self._gathering: dict[int, list[_Member]] = {}

    def share(self, operation: pb.Operation, patience: float) -> asyncio.Future[Share]:
        loop, tenths = asyncio.get_running_loop(), round(patience * 10)
        if tenths not in self._gathering:
            self._gathering[tenths] = []
            loop.call_soon(self._flush, tenths, patience)
        share: asyncio.Future[Share] = loop.create_future()
        self._gathering[tenths].append((operation, share))
        return share

    def _flush(self, tenths: int, patience: float) -> None:
        members = [member for member in self._gathering.pop(tenths) if not member[1].cancelled()]
        for start in range(0, len(members), _MOST_OPERATIONS):
            operations, shares = zip(*members[start : start + _MOST_OPERATIONS], strict=True)
            if len(shares) == 1:
                self._deliver(shares, b"")
            else:
                self._send(
                    pb.PipelineRequest(operations=operations), patience, partial(self._deliver, shares)
                )

    def _deliver(self, shares: tuple[asyncio.Future[Share], ...], ending: Ending) -> None:
        """An operation for which `ending` has no outcome goes by itself."""
        outcomes = iter(pb.PipelineResponse.FromString(ending).outcomes if isinstance(ending, bytes) else ())
        status = None if isinstance(ending, bytes) else ending
        for share in shares:
            settle(share, next(outcomes, status))
