"""Single calls and streams on one gRPC channel, awaited from any event loop.

It uses grpcio's threaded interface. `grpc.aio` has one poller for the whole process, which misbehaves
under the two loops that the blocking client and a program's own would make.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from allotment import _batcher, pb
from allotment._batcher import Batcher, Ending
from allotment._brokers import Address
from allotment._credentials import Loaded
from allotment._errors import Closed, from_status, status_of
from allotment._retry import SILENCE, Away, Busy, Miss, Refused, Silent, Standby, Unproven
from allotment._tasks import settle, wait_for
from allotment.pb import access_pb2, agent_pb2, jobs_pb2, launcher_pb2, operator_pb2

R = TypeVar("R", bound=Message)

_OPTIONS = [
    # A cluster's `https_proxy` is for the internet. The command line does not use it either.
    ("grpc.enable_http_proxy", 0),
    # Channels that share connections also share gRPC's reconnect back-off, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    # The answer to a batch may be larger than gRPC's 4 MiB, and its grants must not be lost for that.
    ("grpc.max_receive_message_length", -1),
    ("grpc.service_config_disable_resolution", 1),
    # Pings find a dead broker under a quiet stream, which has no call to time out.
    ("grpc.keepalive_time_ms", int(SILENCE * 1000)),
    ("grpc.keepalive_timeout_ms", int(SILENCE * 1000)),
    ("grpc.http2.ping_timeout_ms", int(SILENCE * 1000)),
    ("grpc.http2.max_pings_without_data", 0),
]
# gRPC says only in words that a call never left. Any other wording counts as "may have arrived".
_NOT_SENT = ("failed to connect to all addresses", "DNS resolution failed", "errors resolving")
UNKNOWN_AUTHORITY = (
    "its certificate is not from an authority that this client trusts; check the address, and that the "
    "token or the CA file is this cluster's"
)
NO_TLS = "it does not speak TLS; for a plain broker, give no token and no CA file"
_OTHER_NAME = (
    "its certificate is for other names; call it by one of those, or add the name with "
    "`allot init --renew --host`"
)
# The same goes for why a handshake failed. The first that matches counts.
_HANDSHAKES = {
    "certificate has expired": "its certificate has expired; `allot init --renew` makes a new one",
    "CERTIFICATE_VERIFY_FAILED": UNKNOWN_AUTHORITY,
    "WRONG_VERSION_NUMBER": NO_TLS,
    "is not in peer certificate": _OTHER_NAME,
    "Hostname Verification Check failed": _OTHER_NAME,
}
# A call is known by its request's type. One that streams its requests is known by its response's.
_PATHS = {
    (method.output_type if method.client_streaming else method.input_type).full_name: (
        f"/{service.full_name}/{method.name}"
    )
    for module in (access_pb2, agent_pb2, jobs_pb2, launcher_pb2, operator_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


_MISSES = {"RATE_LIMITED": Busy, "NODE_AWAY": Away, "NOT_LEADER": Standby}


def _failure(failure: grpc.RpcError | pb.Failure) -> Exception:
    """A `Miss` if another attempt can help, and otherwise the broker's answer."""
    status = status_of(failure)
    if status.reason in _MISSES:
        return _MISSES[status.reason](status.details)
    if status.code == grpc.StatusCode.DEADLINE_EXCEEDED:
        return Silent()
    if status.code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return from_status(status)
    details = status.details or "the connection broke"
    if not details.startswith(_NOT_SENT):
        return Miss(details)
    cause = next((cause for words, cause in _HANDSHAKES.items() if words in details), None)
    return Unproven(cause) if cause else Refused(details.split("last error: ")[-1])


def _unpack(share: _batcher.Share) -> bytes | None:
    """The response that a batch gave to one operation, or None if that must go as a call of its own."""
    if isinstance(share, pb.Outcome):
        if (kind := share.WhichOneof("result")) == "failure":
            raise _failure(share.failure)
        # Encoded, because a part of a message keeps the whole of it in memory.
        return getattr(share, kind).SerializeToString() if kind else None
    if share is not None and isinstance(miss := _failure(share), Miss):
        raise miss
    return None


def _poster() -> Callable[..., None]:
    """A function with which other threads call into the running loop, for as long as it lasts."""
    loop = asyncio.get_running_loop()

    def post(callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(callback, *args)

    return post


class Channel:
    """A connection to one address. Once retired, it closes when its last call ends."""

    def __init__(self, address: Address, credentials: Loaded) -> None:
        self.address = address
        self.closed = False
        tls = credentials.means_tls(address)
        # gRPC takes no verifier, so it must be handed the authority that a token names. A scout fetches
        # that, without TLS and without the token.
        self.is_scout = tls and credentials.fingerprint is not None
        token = None if self.is_scout else credentials.token
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        if tls and not self.is_scout:
            self._grpc = grpc.secure_channel(address.target, credentials.tls(), _OPTIONS)
        else:
            # gRPC would name a socket's path as the host, which HTTP/2 does not allow.
            host = [("grpc.default_authority", "localhost")] if address.port is None else []
            self._grpc = grpc.insecure_channel(address.target, [*_OPTIONS, *host])
        self._methods: dict[type[Message], Any] = {}
        self._calls = 0
        self._retired = False
        self._batcher = Batcher(self._send_batch)

    async def unary(self, request: Message, response: type[R], patience: float) -> R:
        """One attempt, which may share a batch with others."""
        call = None
        self._calls += 1
        try:
            operation = _batcher.operation(request)
            if operation and (answer := _unpack(await self._batcher.share(operation, patience))) is not None:
                return response.FromString(answer)
            ended: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
            call = self._send(request, patience, partial(settle, ended))
            if isinstance(ending := await ended, bytes):
                return response.FromString(ending)
            raise _failure(ending)
        finally:
            self._end(call)

    def blocking_unary(self, request: Message, response: type[R], patience: float) -> R:
        """One attempt, from any thread. It does not keep a retired channel open."""
        encoded = request.SerializeToString()
        try:
            method = self._method(self._grpc.unary_unary, type(request))
            return response.FromString(method(encoded, timeout=patience, metadata=self._metadata))
        except grpc.RpcError as status:
            raise _failure(status) from None
        except (Closed, ValueError):
            if self.closed:
                raise Refused("the connection is closed") from None
            raise

    def server_stream(self, request: Message, response: type[R]) -> "Stream[R]":
        method = self._method(self._grpc.unary_stream, type(request))
        return self._stream(method(request.SerializeToString(), metadata=self._metadata), response)

    def duplex(self, requests: Iterable[Message], response: type[R]) -> "Stream[R]":
        """A thread of gRPC's takes the requests, so they may block."""
        encoded = (request.SerializeToString() for request in requests)
        method = self._method(self._grpc.stream_stream, response)
        return self._stream(method(encoded, metadata=self._metadata), response)

    def retire(self) -> None:
        self._retired = True
        if not self._calls:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._grpc.close()

    def _method(self, kind: Callable[[str], Any], known_by: type[Message]) -> Any:
        if self.closed:
            raise Closed("the client is closed")
        if known_by not in self._methods:
            self._methods[known_by] = kind(_PATHS[known_by.DESCRIPTOR.full_name])
        return self._methods[known_by]

    def _send(self, request: Message, patience: float, on_end: Callable[[Ending], object]) -> Any:
        post, method = _poster(), self._method(self._grpc.unary_unary, type(request))
        call = method.future(request.SerializeToString(), timeout=patience, metadata=self._metadata)
        call.add_done_callback(lambda it: it.cancelled() or post(on_end, it.exception() or it.result()))
        return call

    def _send_batch(self, batch: Message, patience: float, on_end: Callable[[Ending], None]) -> None:
        if self.closed:
            on_end(b"")
        else:
            self._send(batch, patience, on_end)

    def _stream(self, call: Any, response: type[R]) -> "Stream[R]":
        self._calls += 1
        return Stream(call, response, lambda: self._end(call))

    def _end(self, call: Any) -> None:
        if call is not None:
            call.cancel()
        self._calls -= 1
        if self._retired:
            self.retire()


class Stream(Generic[R]):
    """The responses of a call. A thread reads one ahead, so a slow reader holds the broker back."""

    def __init__(self, call: Any, response: type[R], end: Callable[[], None]) -> None:
        self._response = response
        self._end: Callable[[], None] | None = end
        self._inbox: deque[bytes | Exception | None] = deque()
        self._arrived = asyncio.Event()
        self._room = threading.Semaphore(0)
        threading.Thread(
            target=self._read, args=(call, _poster()), name="allotment-stream", daemon=True
        ).start()

    async def receive(self, patience: float) -> R | None:
        """The next response, or None at the end. Cancelling it loses nothing."""
        if not await wait_for(self._arrived, patience):
            raise Silent
        item = self._inbox[0]
        if isinstance(item, Exception):
            raise item
        if item is None:
            return None
        self._inbox.popleft()
        if not self._inbox:
            self._arrived.clear()
        self._room.release()
        return self._response.FromString(item)

    async def expect(self, patience: float) -> R:
        if (response := await self.receive(patience)) is None:
            raise Miss("the broker ended the stream")
        return response

    def close(self) -> None:
        if end := self._end:
            self._end = None
            end()
            self._room.release()

    def _read(self, call: Any, post: Callable[..., None]) -> None:
        try:
            for encoded in call:
                post(self._deliver, encoded)
                self._room.acquire()
                if not self._end:
                    break
            post(self._deliver, None)
        except grpc.RpcError as status:
            post(self._deliver, _failure(status))
        except ValueError:
            # What gRPC raises for a read on a channel that was closed a moment ago.
            post(self._deliver, Miss("the connection is closed"))

    def _deliver(self, item: bytes | Exception | None) -> None:
        self._inbox.append(item)
        self._arrived.set()
