"""The blocking flavour. Each method runs its asyncio twin, whose signature it takes.

Taking a lease and releasing it make their first attempt on the caller's thread, because the hops to the
loop would take longer than the broker does. If that gets no answer, the twin goes on from there.
"""

import functools
import threading
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from typing_extensions import Self, Unpack

from allotment import pb
from allotment._client import AsyncClient
from allotment._connection import Missed
from allotment._errors import AllotmentError
from allotment._heartbeats import AsyncHeartbeats
from allotment._lease import AsyncLease
from allotment._logs import AsyncLog
from allotment._news import News
from allotment._requests import Filter
from allotment._retry import FIRST_CONTACT_TIMEOUT, SILENCE, TIMEOUT
from allotment._runner import Runner
from allotment._settings import Credentials
from allotment._units import Duration
from allotment._waiting import Wait
from allotment._watch import AsyncWatcher, Position

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Twin = TypeVar("_Twin")
_Wrapper = TypeVar("_Wrapper")


class _Blocking(Generic[_Twin]):
    def __init__(self, twin: _Twin, runner: Runner) -> None:
        self._twin = twin
        self._runner = runner

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        twin: Any = self._twin
        self._runner.run(lambda: twin.__aexit__(*error))


def _on_a_thread(callback: Callable[[_T], object]) -> Callable[[_T], None]:
    """So that it may block, and use the client."""
    return lambda value: threading.Thread(target=callback, args=(value,)).start()


def _move_callbacks(keywords: dict[str, Any]) -> None:
    if keywords.get("on_wait"):
        keywords["on_wait"] = _on_a_thread(keywords["on_wait"])


def _blocking(
    method: Callable[Concatenate[_Twin, _P], Awaitable[_T]],
    undo: Callable[[_Twin, _T], Awaitable[object]] | None = None,
) -> Callable[Concatenate[_Blocking[_Twin], _P], _T]:
    @functools.wraps(method)
    def call(self: _Blocking[_Twin], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        _move_callbacks(kwargs)
        take_back: Callable[[_T], Awaitable[object]] | None = undo and functools.partial(undo, self._twin)
        return self._runner.run(lambda: method(self._twin, *args, **kwargs), take_back)

    return call


def _opening(
    method: Callable[Concatenate[AsyncClient, _P], Awaitable[_Twin]],
    wrapper: Callable[[_Twin, Runner], _Wrapper],
    undo: Callable[[_Twin], Awaitable[object]],
) -> Callable[Concatenate[_Blocking[AsyncClient], _P], _Wrapper]:
    """For a method whose result needs a blocking twin too."""

    @functools.wraps(method)
    def call(self: _Blocking[AsyncClient], /, *args: _P.args, **kwargs: _P.kwargs) -> _Wrapper:
        _move_callbacks(kwargs)
        return wrapper(self._runner.run(lambda: method(self._twin, *args, **kwargs), undo), self._runner)

    return call


def _acquiring(
    method: Callable[Concatenate[AsyncClient, _P], Awaitable[AsyncLease]],
) -> "Callable[Concatenate[_Blocking[AsyncClient], _P], Lease]":
    @functools.wraps(method)
    def call(self: _Blocking[AsyncClient], /, *args: Any, **kwargs: Any) -> Lease:
        twin, runner = self._twin, self._runner
        runner.check_process()
        _move_callbacks(kwargs)
        plan, tried = twin._plan(*args, **kwargs), None
        if not isinstance(plan, Wait):
            try:
                tried = twin._connection.blocking_attempt(plan, pb.RequestResourcesResponse)
                if isinstance(tried, tuple):
                    return Lease(twin._lease(*tried), runner)
            except AllotmentError:
                raise
            except BaseException:
                runner.run(lambda: twin._abandon(plan, tried if isinstance(tried, tuple) else None))
                raise
        missed = tried if isinstance(tried, Missed) else None
        return Lease(runner.run(lambda: twin._acquire(plan, missed), AsyncLease._abandon), runner)

    return call


class Lease(_Blocking[AsyncLease]):
    """An allocation that the client renews and watches. Leaving its `with` block releases it."""

    @property
    def id(self) -> str:
        return self._twin.id

    @property
    def allocation(self) -> pb.Allocation:
        """What is granted, as last heard: resizes, alerts and verdicts show here."""
        return self._twin.allocation

    @property
    def deadline(self) -> float | None:
        """The `time.monotonic` at which the work must stop unless a renewal moves it, if there is one."""
        return self._twin.deadline

    @property
    def must_stop(self) -> News | None:
        """Why the work must stop, or None while it may go on."""
        return self._twin.must_stop

    def check(self) -> None:
        """Raises `MustStop` if the work must stop. It makes no call, so it suits an inner loop."""
        self._twin.check()

    def on_news(self, callback: Callable[[News], object]) -> None:
        """Calls `callback` with each piece of news, starting with what stands.

        Each call has a thread of its own, so it may block and use the client. Your own `release` or
        `detach` does not call it.
        """

        async def listen() -> None:
            self._twin.on_news(_on_a_thread(callback))

        self._runner.run(listen)

    def release(self) -> None:
        """Releases it. Call it once the work has stopped, also after a revocation."""
        self._release_within(None)

    def __exit__(self, kind: Any = None, *_: object) -> None:
        twin = self._twin
        self._runner.check_process()
        if not twin._let_go:
            with twin._exiting(kind) as total:
                self._release_within(total)

    def _release_within(self, total: float | None) -> None:
        twin, runner = self._twin, self._runner
        runner.check_process()
        message = twin._release_call()
        try:
            twin._leave_released()
            tried = twin._connection.blocking_attempt(message, pb.ReleaseResponse)
        except AllotmentError:
            raise
        except BaseException:
            with suppress(AllotmentError):
                runner.run(lambda: twin._release(SILENCE, message))
            raise
        if not isinstance(tried, tuple):
            runner.run(lambda: twin._release(total, message, tried))

    wait = _blocking(AsyncLease.wait)
    resize = _blocking(AsyncLease.resize)
    detach = _blocking(AsyncLease.detach)

    def __repr__(self) -> str:
        return repr(self._twin)


class Watcher(_Blocking[AsyncWatcher]):
    __doc__ = AsyncWatcher.__doc__

    @property
    def snapshot(self) -> pb.SnapshotPart:
        """The whole state before the first event, if it was asked for, and otherwise empty."""
        return self._twin.snapshot

    @property
    def position(self) -> Position:
        """Where to resume after the events that were yielded so far."""

        async def read() -> Position:
            return self._twin.position

        return self._runner.run(read)

    next = _blocking(AsyncWatcher.next)
    close = _blocking(AsyncWatcher.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.Event:
        if (event := self.next()) is None:
            raise StopIteration
        return event


class Log(_Blocking[AsyncLog]):
    __doc__ = AsyncLog.__doc__

    @property
    def offset(self) -> int:
        """Where to resume after the pieces that were yielded so far."""
        return self._twin.offset

    @property
    def attempt(self) -> int | None:
        """Whose log this is, from 1. None while the last was asked for, and has yet to start."""
        return self._twin.attempt

    next = _blocking(AsyncLog.next)
    read = _blocking(AsyncLog.read)
    close = _blocking(AsyncLog.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.LogPiece:
        if (piece := self.next()) is None:
            raise StopIteration
        return piece


class Heartbeats(_Blocking[AsyncHeartbeats]):
    __doc__ = AsyncHeartbeats.__doc__

    update = _blocking(AsyncHeartbeats.update)
    wait = _blocking(AsyncHeartbeats.wait)
    close = _blocking(AsyncHeartbeats.close)


class Client(_Blocking[AsyncClient]):
    """A connection to a broker, which threads may share. It takes the arguments of `AsyncClient`."""

    def __init__(
        self,
        brokers: str | Iterable[str] | None = None,
        *,
        timeout: Duration | None = TIMEOUT,
        first_contact_timeout: Duration | None = FIRST_CONTACT_TIMEOUT,
        **credentials: Unpack[Credentials],
    ) -> None:
        twin = AsyncClient(
            brokers, timeout=timeout, first_contact_timeout=first_contact_timeout, **credentials
        )
        super().__init__(twin, Runner())

    @property
    def brokers(self) -> tuple[str, ...]:
        """The addresses that this client tries."""
        return self._twin.brokers

    def adopt_all(self, **filter: Unpack[Filter]) -> list[Lease]:
        """Adopts every live allocation that passes the filter. One that is revoked has `must_stop` set."""
        leases = self._runner.run(lambda: self._twin.adopt_all(**filter))
        return [Lease(lease, self._runner) for lease in leases]

    close = _blocking(AsyncClient.close)
    caller = _blocking(AsyncClient.caller)
    acquire = _acquiring(AsyncClient.acquire)
    adopt = _opening(AsyncClient.adopt, Lease, AsyncLease.detach)
    watch = _opening(AsyncClient.watch, Watcher, AsyncWatcher.close)
    heartbeats = _opening(AsyncClient.heartbeats, Heartbeats, AsyncHeartbeats.close)
    request = _blocking(AsyncClient.request, AsyncClient._take_back)
    dry_run = _blocking(AsyncClient.dry_run)
    cancel = _blocking(AsyncClient.cancel)
    release = _blocking(AsyncClient.release)
    renew = _blocking(AsyncClient.renew)
    renew_all = _blocking(AsyncClient.renew_all)
    resize = _blocking(AsyncClient.resize)
    allocation = _blocking(AsyncClient.allocation)
    book = _blocking(AsyncClient.book)
    unbook = _blocking(AsyncClient.unbook)
    push_samples = _blocking(AsyncClient.push_samples)
    report = _blocking(AsyncClient.report)
    find_nodes = _blocking(AsyncClient.find_nodes)
    pipeline = _blocking(AsyncClient.pipeline)
    submit_job = _blocking(AsyncClient.submit_job)
    jobs = _blocking(AsyncClient.jobs)
    job = _blocking(AsyncClient.job)
    task = _blocking(AsyncClient.task)
    wait_for_job = _blocking(AsyncClient.wait_for_job)
    cancel_job = _blocking(AsyncClient.cancel_job)
    hold_job = _blocking(AsyncClient.hold_job)
    resume_job = _blocking(AsyncClient.resume_job)
    retry_job = _blocking(AsyncClient.retry_job)
    requeue_task = _blocking(AsyncClient.requeue_task)
    set_job_walltime = _blocking(AsyncClient.set_job_walltime)
    signal_job = _blocking(AsyncClient.signal_job)
    log = _opening(AsyncClient.log, Log, AsyncLog.close)
    status = _blocking(AsyncClient.status)
    node = _blocking(AsyncClient.node)
    nodes = _blocking(AsyncClient.nodes)
    allocations = _blocking(AsyncClient.allocations)
    pools = _blocking(AsyncClient.pools)
    queue = _blocking(AsyncClient.queue)
    demand = _blocking(AsyncClient.demand)
    bookings = _blocking(AsyncClient.bookings)
    tenants = _blocking(AsyncClient.tenants)
    usage = _blocking(AsyncClient.usage)
    drain = _blocking(AsyncClient.drain)
    schedule_drain = _blocking(AsyncClient.schedule_drain)
    undrain = _blocking(AsyncClient.undrain)
    remove_node = _blocking(AsyncClient.remove_node)
    revoke = _blocking(AsyncClient.revoke)
    set_pool = _blocking(AsyncClient.set_pool)
    remove_pool = _blocking(AsyncClient.remove_pool)
    set_quota = _blocking(AsyncClient.set_quota)
