"""Every call of the API, for asyncio. The blocking client runs this one on a thread."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import islice
from typing import Any, TypeVar

from typing_extensions import Self, Unpack

from allotment import _bookings, _jobs, _pipeline, _settings, _submissions, pb
from allotment import _requests as requests
from allotment import _units as units
from allotment._bookings import Start
from allotment._connection import Connection, Missed
from allotment._errors import AllotmentError, Invalid, UnknownAllocation, Unreachable, booked, granted
from allotment._heartbeats import AsyncHeartbeats
from allotment._jobs import States
from allotment._keeper import Keeper, chunks
from allotment._lease import AsyncLease, check_renewed
from allotment._logs import AsyncLog
from allotment._requests import Filter, Period, Quota, Request, Resize, reading
from allotment._retry import FIRST_CONTACT_TIMEOUT, SILENCE, TIMEOUT
from allotment._settings import Credentials
from allotment._submissions import JobId, Submission, Word, job_id, number
from allotment._tasks import Opening, seen_through
from allotment._units import Duration
from allotment._waiting import Answer, OnWait, Wait, Waiters, patience
from allotment._watch import AsyncWatcher, Position

_Page = TypeVar(
    "_Page",
    pb.ListNodesResponse,
    pb.ListAllocationsResponse,
    pb.ListQueueResponse,
    pb.ListBookingsResponse,
    pb.ListJobsResponse,
    pb.ListTenantsResponse,
    pb.GetUsageResponse,
)

# The most that the API takes.
_SAMPLES_PER_CALL = 1000


class AsyncClient:
    """A connection to a broker, for one event loop. It connects at its first call.

    `brokers` is `HOST[:PORT]` or `unix:PATH`, or several in a list or between commas. What it and
    `credentials` leave out comes from the environment, and then from the files that `allot login` writes.

    A call is repeated until a broker answers, for at most `timeout`. While every address refuses the
    connection and none has ever answered, `first_contact_timeout` applies too: raise it in a program that
    may start before its broker. None means no limit.
    """

    def __init__(
        self,
        brokers: str | Iterable[str] | None = None,
        *,
        timeout: Duration | None = TIMEOUT,
        first_contact_timeout: Duration | None = FIRST_CONTACT_TIMEOUT,
        **credentials: Unpack[Credentials],
    ) -> None:
        with reading("timeout", timeout):
            total = units.seconds(timeout)
        with reading("first_contact_timeout", first_contact_timeout):
            first_contact = units.seconds(first_contact_timeout)
        self._connection = Connection(*_settings.resolve(brokers, credentials), total, first_contact)
        self._call = self._connection.call
        self._keeper = Keeper(self._connection)
        self._waiters = Waiters(self._connection)
        self._heartbeats: list[AsyncHeartbeats] = []

    @property
    def brokers(self) -> tuple[str, ...]:
        """The addresses that this client tries."""
        return tuple(map(str, self._connection.addresses))

    async def close(self) -> None:
        """Ends heartbeats, waits and calls, and detaches the remaining leases: their work may still run."""
        try:
            parts = [self._waiters.close(), self._keeper.close()]
            await asyncio.gather(*parts, *(beats.close() for beats in self._heartbeats))
        finally:
            self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def caller(self) -> pb.GetCallerResponse:
        """Whom the broker takes this client for, and with what rights."""
        return await self._call(pb.GetCallerRequest(), pb.GetCallerResponse)

    # Leases, which the client renews and watches.

    def acquire(
        self,
        *,
        wait: bool | Duration | None = None,
        wait_for_nodes: bool = False,
        on_wait: OnWait | None = None,
        **request: Unpack[Request],
    ) -> Opening[AsyncLease]:
        """Takes resources on a lease, of 60 s unless `ttl` says otherwise. Raises `NotNow` or `Never`.

        With `ttl=None` there is no lease: the grant outlasts any outage, and also your program's death.

        With `wait=True` or a duration, what cannot start now joins the queue, and a timeout raises
        `TimedOut`. `wait_for_nodes` waits even if no registered node could serve it. `on_wait` is called
        with the waiting request when it joins, and when its reason changes. An interrupt takes it out of
        the queue. If its `booking` ends meanwhile, it raises `UnknownBooking`.
        """
        plan = self._plan(wait=wait, wait_for_nodes=wait_for_nodes, on_wait=on_wait, **request)
        return Opening(self._acquire(plan))

    def adopt(self, id: str) -> Opening[AsyncLease]:
        """Takes on a live allocation, as after your own restart, and renews it at once."""
        return Opening(self._adopt(id))

    async def adopt_all(self, **filter: Unpack[Filter]) -> list[AsyncLease]:
        """Adopts every live allocation that passes the filter, except those of jobs.

        One that is revoked has `must_stop` set.
        """
        if not (where := requests.where(filter)).ListFields():
            raise Invalid("adopt_all needs a filter, such as tags=…; without one it would take everyone's")
        return await self._keep([it for it in await self._list(where) if not it.job_id])

    def _plan(
        self,
        *,
        wait: bool | Duration | None = None,
        wait_for_nodes: bool = False,
        on_wait: OnWait | None = None,
        **request: Unpack[Request],
    ) -> Wait | pb.RequestResourcesRequest:
        """Reads the arguments of `acquire`."""
        request.setdefault("ttl", requests.DEFAULT_TTL)
        if seconds := patience(wait, wait_for_nodes):
            return Wait(self._waiters, request, seconds, wait_for_nodes, on_wait)
        return requests.request(request)

    async def _acquire(
        self, plan: Wait | pb.RequestResourcesRequest, missed: Missed | None = None
    ) -> AsyncLease:
        if isinstance(plan, Wait):
            return self._lease(*await plan.run())

        async def take() -> AsyncLease:
            return self._lease(*await self._ask(plan, missed))

        return await seen_through(take(), undo=AsyncLease._abandon)

    async def _abandon(self, message: pb.RequestResourcesRequest, answer: Answer | None) -> None:
        """For a request whose caller was interrupted. A repeat of its key finds any grant that it made."""
        with suppress(AllotmentError):
            call = self._connection.timed_call
            answer = answer or await call(lambda: message, pb.RequestResourcesResponse, SILENCE)
            await self._lease(*answer)._abandon()

    def _lease(self, response: pb.RequestResourcesResponse, sent: float) -> AsyncLease:
        allocation = granted(response)
        if response.HasField("renewal"):
            check_renewed(response.renewal)
            return self._keeper.keep(allocation, response.renewal, sent)
        renewal = pb.Renewal(status=pb.RENEWAL_STATUS_RENEWED)
        if allocation.HasField("ttl_ms"):
            renewal.ttl_ms = allocation.ttl_ms
        if allocation.HasField("walltime_ms"):
            renewal.walltime_left_ms = allocation.walltime_ms
        return self._keeper.keep(allocation, renewal, sent)

    async def _adopt(self, id: str) -> AsyncLease:
        for lease in await self._keep([(await self.allocation(id)).allocation]):
            return lease
        raise UnknownAllocation(f"allocation {id} has ended")

    async def _keep(self, allocations: list[pb.Allocation]) -> list[AsyncLease]:
        renewals = await self._renew([allocation.id for allocation in allocations])
        return [
            self._keeper.keep(allocation, renewal, sent)
            for allocation, (renewal, sent) in zip(allocations, renewals, strict=True)
            if renewal.status != pb.RENEWAL_STATUS_UNKNOWN
        ]

    # A launcher's single calls.

    async def request(
        self,
        *,
        wait: bool | Duration | None = None,
        wait_for_nodes: bool = False,
        on_wait: OnWait | None = None,
        **request: Unpack[Request],
    ) -> pb.Allocation:
        """Takes resources, which are yours to renew and release. Raises `NotNow` or `Never`.

        However often it is sent, it takes them at most once. There is no lease unless `ttl` or `preemptible`
        is given. It waits as `acquire` does.
        """
        if seconds := patience(wait, wait_for_nodes):
            return granted((await Wait(self._waiters, request, seconds, wait_for_nodes, on_wait).run())[0])
        return granted((await self._ask(requests.request(request)))[0])

    async def dry_run(self, **request: Unpack[Request]) -> pb.Allocation:
        """Gives the answer that `request` would get, and takes nothing. A new allocation has no id."""
        return granted((await self._ask(requests.request(request, dry_run=True)))[0])

    async def cancel(self, id: str) -> pb.CancelResponse:
        """Takes a waiting request out of the queue. If it has started, the answer names its allocation."""
        return await self._call(pb.CancelRequest(id=id), pb.CancelResponse)

    async def release(self, id: str, *, force: bool = False) -> pb.ReleaseResponse:
        """Releases an allocation. Repeating it changes nothing.

        A command under `allot run` is told to stop first, and the answer is then `stopping`. `force` frees
        its resources at once.
        """
        message = pb.ReleaseRequest(id=id, end_reason=pb.END_REASON_FORCED if force else None)
        return await self._call(message, pb.ReleaseResponse)

    async def renew(self, id: str, *, ttl: Duration | None = None) -> pb.Renewal:
        """Renews a lease, counted from before this call. Any status but RENEWED means: stop the work."""
        return (await self.renew_all([id], ttl=ttl))[0]

    async def renew_all(self, ids: Iterable[str], *, ttl: Duration | None = None) -> list[pb.Renewal]:
        """Renews many leases, each on its own, and gives their renewals in the same order."""
        with reading("ttl", ttl):
            ttl_ms = None if ttl is None else units.millis(ttl)
        return [renewal for renewal, _ in await self._renew(requests.names(ids), ttl_ms)]

    async def resize(self, allocation: pb.Allocation | str, **changes: Unpack[Resize]) -> pb.Allocation:
        """Releases a part of an allocation, grows it or extends it: all of the change or none.

        Pass the allocation as you last saw it, or its id to change it as it is now. Raises `NotNow`,
        `Never` or `StaleRevision`.
        """
        if isinstance(allocation, str):
            allocation = (await self.allocation(allocation)).allocation
        elif not isinstance(allocation, pb.Allocation):
            raise Invalid(f"resize takes a pb.Allocation or its id, not {type(allocation).__name__}")
        return granted(await self._call(requests.resize(allocation, changes), pb.ResizeResponse))

    async def allocation(self, id: str) -> pb.GetAllocationResponse:
        """A live allocation, and what is left of its walltime."""
        return await self._call(pb.GetAllocationRequest(id=id), pb.GetAllocationResponse)

    async def book(
        self,
        name: str,
        *,
        start: Start = None,
        length: Duration,
        users: str | Iterable[str] = (),
        whole_tenant: bool = False,
        unused_after: Duration | None = None,
        dry_run: bool = False,
        **request: Unpack[Request],
    ) -> pb.Booking:
        """Keeps resources for the requests that give `booking=name`. Raises `NotNow`, `Never` or `NameTaken`.

        `start` is a datetime, a timedelta from now, or None for now. A naive datetime is local time. Beside
        what to keep, the request may have only `pools`, `tenant`, `user`, `tags` and `key`. However often it
        is sent, it books once.

        It is for the request's user, and for the tenant's `users` or the `whole_tenant`. It is given up if
        nothing has used it `unused_after` its start, which is 30 minutes by default.
        """
        message = _bookings.book(name, start, length, users, unused_after, dry_run, request)
        message.whole_tenant = whole_tenant
        try:
            return booked(await self._call(message, pb.BookResponse))
        except Unreachable as error:
            error.key = message.request.key or None
            raise

    async def unbook(self, name: str) -> pb.Booking:
        """Cancels a booking or a scheduled drain, and gives it as it last was. Its grants stand."""
        return (await self._call(pb.UnbookRequest(name=name), pb.UnbookResponse)).booking

    async def push_samples(self, id: str, samples: Iterable[pb.Sample], *, node: str = "") -> None:
        """Tells what an allocation uses, for work that the node's agent cannot see.

        `node` is needed if it has several. Samples whose call had to be repeated may count twice.
        """
        remaining = iter(samples)
        while some := list(islice(remaining, _SAMPLES_PER_CALL)):
            await self._call(pb.PushSamplesRequest(id=id, node=node, samples=some), pb.PushSamplesResponse)

    async def report(self, id: str, *, with_files: bool = False) -> pb.GetReportResponse:
        """The usage of an allocation that has rules, and its verdicts, which its release makes final.

        `with_files` adds the report as JSON and as a page. Raises `NoReport`.
        """
        return await self._call(pb.GetReportRequest(id=id, with_files=with_files), pb.GetReportResponse)

    async def find_nodes(self, *, boot_id: str = "", host: str = "") -> list[pb.Node]:
        """The nodes whose agent runs in that boot, or else the one that has the host's name."""
        return list(
            (await self._call(pb.FindNodesRequest(boot_id=boot_id, host=host), pb.FindNodesResponse)).nodes
        )

    async def pipeline(self, operations: Iterable[_pipeline.Operation]) -> list[pb.Outcome]:
        """Decides many requests, releases and renewals in order, without a round trip each.

        Each gets one outcome, tagged with its index. Rejections and failures are outcomes too.
        """
        return await _pipeline.run(self._connection, operations)

    async def _ask(self, message: pb.RequestResourcesRequest, missed: Missed | None = None) -> Answer:
        try:
            response, sent = await self._connection.timed_call(
                lambda: message, pb.RequestResourcesResponse, None, missed
            )
        except Unreachable as error:
            error.key = message.request.key or None
            raise
        if response.HasField("renewal"):
            check_renewed(response.renewal)
        return response, sent

    async def _take_back(self, allocation: pb.Allocation) -> None:
        """For a grant from the queue whose caller was interrupted before it got it."""
        if allocation.waiting_id:
            with suppress(AllotmentError):
                await self._call(pb.ReleaseRequest(id=allocation.id), pb.ReleaseResponse, SILENCE)

    async def _renew(self, ids: list[str], ttl_ms: int | None = None) -> list[tuple[pb.Renewal, float]]:
        async def some(message: pb.RenewRequest) -> list[tuple[pb.Renewal, float]]:
            response, sent = await self._connection.timed_call(lambda: message, pb.RenewResponse)
            return [(renewal, sent) for renewal in response.renewals]

        return [each for part in chunks(ids) for each in await some(pb.RenewRequest(ids=part, ttl_ms=ttl_ms))]

    # Jobs, which the cluster runs. Each call takes a job's id, or the `pb.Job` itself.

    async def submit_job(
        self,
        command: Iterable[Word] = (),
        *,
        script: str | bytes | None = None,
        **submission: Unpack[Submission],
    ) -> pb.Job:
        """Submits a job, which is on disk when this returns. Raises `Never` if it could never run.

        `command` is a program and its arguments, which no shell reads. With `script`, the text of a script
        that its `#!` line or else /bin/sh runs, it is that script's arguments.

        The job starts in this process's directory, with its umask, and with its environment less Allotment's
        credentials. However often it is sent, it is submitted once.
        """
        return await _jobs.submit(self._connection, _submissions.submission(command, script, submission))

    async def jobs(
        self,
        *,
        all: bool = False,
        since: datetime | timedelta | None = None,
        states: States = (),
        tenant: str = "",
        user: str = "",
        own: bool = False,
        ids: Iterable[JobId] = (),
        names: str | Iterable[str] = (),
        search: str = "",
    ) -> list[pb.Job]:
        """The jobs that have not ended, oldest first. `own` keeps to those of the credential's Unix user.

        `all` adds those that have ended, and `since` those that have ended since then, or in that last
        stretch of time. `states`, such as "failed", chooses among them all.

        `ids` and `names` keep to those. Each word of `search` must occur in a job's id, name, tenant, user
        or tags.
        """
        message = pb.ListJobsRequest(all=all, tenant=tenant, user=user, own=own, states=_jobs.states(states))
        message.ids.extend(map(job_id, ids))
        message.names.extend([names] if isinstance(names, str) else names)
        message.search = search
        if (since_unix_ms := _jobs.since_unix_ms(since)) is not None:
            message.since_unix_ms = since_unix_ms
        return [job async for page in self._pages(message, pb.ListJobsResponse) for job in page.jobs]

    async def job(
        self, job: JobId, *, states: States = (), max_tasks: int | None = 1000, page_token: str = ""
    ) -> pb.GetJobResponse:
        """A job, its work, and its first tasks in any of `states`, or with `max_tasks=None` all of them.

        If there may be more, pass the answer's `next_page_token` as `page_token`. Raises `UnknownJob`.
        """
        message = pb.GetJobRequest(id=job_id(job), states=_jobs.states(states), page_token=page_token)
        with reading("max_tasks", max_tasks):
            most = math.inf if max_tasks is None else requests._positive(max_tasks)
        return await _jobs.look_up(self._connection, message, most)

    async def task(self, job: JobId, index: int = 0) -> pb.Task:
        """One task, with its attempts. A job that is no array has only the index 0."""
        return await _jobs.task(self._connection, job_id(job), number("index", index))

    async def wait_for_job(self, job: JobId, timeout: Duration | None = None) -> pb.Job:
        """Waits until a job has ended, through any outage of the broker. Its `state` says how.

        After `timeout` it raises `TimeoutError`, and the job goes on.
        """
        with reading("timeout", timeout):
            seconds = units.seconds(timeout)
        return await _jobs.wait(self._connection, job_id(job), seconds)

    async def cancel_job(self, job: JobId, index: int | None = None) -> pb.ChangeJobResponse:
        """Cancels a job or one task. Running tasks get SIGTERM, and SIGKILL after their grace."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_CANCEL, index)

    async def hold_job(self, job: JobId) -> pb.ChangeJobResponse:
        """Starts no more of a job's tasks until it is resumed. Running ones go on."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_HOLD)

    async def resume_job(self, job: JobId) -> pb.ChangeJobResponse:
        """Undoes a hold."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_RESUME)

    async def retry_job(self, job: JobId, index: int | None = None) -> pb.ChangeJobResponse:
        """Runs the tasks that have ended without success again, or one of them."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_RETRY, index)

    async def requeue_task(self, job: JobId, index: int = 0) -> pb.ChangeJobResponse:
        """Runs one task again, however it ends or has ended. If it runs, it is stopped."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_REQUEUE, index)

    async def set_job_walltime(self, job: JobId, walltime: Duration | None) -> pb.ChangeJobResponse:
        """Sets the walltime of the attempts that have yet to start. `resize` extends one that runs."""
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_SET_WALLTIME, walltime=walltime)

    async def signal_job(
        self, job: JobId, index: int | None = None, *, signal: int | str
    ) -> pb.ChangeJobResponse:
        """Sends a signal, such as "USR1", to the process group of each running task, or of one."""
        with reading("signal", signal):
            signal_number = _submissions.signal_number(signal)
        return await _jobs.change(self._connection, job, pb.JOB_ACTION_SIGNAL, index, signal_number)

    def log(
        self, job: JobId, index: int = 0, *, attempt: int | None = None, offset: int = 0, follow: bool = False
    ) -> Opening[AsyncLog]:
        """Opens what a task has printed to standard output and error, in its last attempt or in that one.

        With `follow` it waits for a pending task to start, and goes on until the attempt has ended. To resume
        an earlier log, pass its `attempt` and `offset`. Reading raises `NoLogOrStep` if there is no such log.
        """
        message = pb.ReadLogRequest(id=job_id(job), index=number("index", index), follow=follow)
        with reading("attempt", attempt):
            message.attempt = 0 if attempt is None else requests._positive(attempt)
        with reading("offset", offset):
            message.offset = units.count(offset)
        return Opening(AsyncLog(self._connection, message)._open())

    # An operator's calls.

    async def status(self) -> pb.GetStatusResponse:
        """Sums up the broker and its cluster. Of several brokers, it asks the leader."""
        request = pb.GetStatusRequest(leader_only=len(self._connection.addresses) > 1)
        return await self._call(request, pb.GetStatusResponse)

    async def node(self, name: str) -> pb.Node:
        """One node."""
        return (await self._call(pb.GetNodeRequest(node=name), pb.GetNodeResponse)).node

    async def nodes(self, *, selector: str = "", state: "str | pb.NodeState | None" = None) -> list[pb.Node]:
        """The nodes, by name, in any state or in one, such as "ready".

        A long list comes in pages, each of its own moment.
        """
        message = pb.ListNodesRequest(selector=selector)
        if state is not None:
            with reading("state", state):
                message.state = requests.choice(pb.NodeState.DESCRIPTOR, state)
        pages = self._pages(message, pb.ListNodesResponse)
        return [node async for page in pages for node in page.nodes]

    async def allocations(self, **filter: Unpack[Filter]) -> list[pb.Allocation]:
        """The live allocations that pass the filter, oldest first, paged like `nodes`."""
        return await self._list(requests.where(filter))

    async def pools(self) -> list[pb.Pool]:
        """Every pool, by name."""
        return list((await self._call(pb.ListPoolsRequest(), pb.ListPoolsResponse)).pools)

    async def queue(self, **filter: Unpack[Filter]) -> list[pb.WaitingRequest]:
        """The waiting requests that pass the filter, in the order in which they are served.

        The `shape` of each is all that it asks of nodes.
        """
        pages = self._pages(pb.ListQueueRequest(filter=requests.where(filter)), pb.ListQueueResponse)
        return [waiting async for page in pages for waiting in page.requests]

    async def demand(self) -> pb.GetDemandResponse:
        """What more nodes could serve, by shape: waiting requests, and the pending tasks of jobs."""
        return await self._call(pb.GetDemandRequest(), pb.GetDemandResponse)

    async def bookings(self, **filter: Unpack[Filter]) -> list[pb.Booking]:
        """The bookings and scheduled drains that pass the filter and have not ended, by name."""
        pages = self._pages(pb.ListBookingsRequest(filter=requests.where(filter)), pb.ListBookingsResponse)
        return [booking async for page in pages for booking in page.bookings]

    async def tenants(self) -> list[pb.Tenant]:
        """Those that have a quota or have had a grant, by name, with what they hold and their share."""
        pages = self._pages(pb.ListTenantsRequest(), pb.ListTenantsResponse)
        return [tenant async for page in pages for tenant in page.tenants]

    async def usage(
        self,
        *,
        tenant: str = "",
        from_day: date | str | None = None,
        to_day: date | str | None = None,
        period: "Period | pb.Period" = "total",
        by_user: bool = False,
        user: str = "",
    ) -> list[pb.UsageRecord]:
        """CPU-hours and GPU-hours, by tenant and then by period. Days are those of UTC, and both count.

        With `by_user`, or with one `user`, each user of a tenant has records in place of the tenant's.
        """
        message = requests.usage(tenant, from_day, to_day, period)
        message.by_user, message.user = by_user, user
        pages = self._pages(message, pb.GetUsageResponse)
        return [record async for page in pages for record in page.records]

    def watch(
        self,
        *,
        from_seq: int | None = None,
        resume: Position | None = None,
        snapshot: bool = False,
        follow: bool = True,
        types: "str | pb.EventType | Iterable[str | pb.EventType]" = (),
        **filter: Unpack[Filter],
    ) -> Opening[AsyncWatcher]:
        """Opens a watch, which by default sees every change that is made after this returns.

        It starts elsewhere with one of `from_seq`, the number of the first event; `resume`, an earlier
        watcher's `position`; and `snapshot`, the present state. Without `follow`, it ends after the events
        there are. `types` keeps to some kinds of event, such as "granted".
        """
        message = pb.WatchRequest(snapshot=snapshot, no_follow=not follow)
        with reading("types", types):
            message.types.extend(requests.choices(pb.EventType.DESCRIPTOR, types))
        message.filter.CopyFrom(requests.where(filter))
        if resume is not None:
            if from_seq is not None or not isinstance(resume, Position):
                raise Invalid("resume takes a watcher's position, and from_seq a number; give one of them")
            message.ledger_id, message.from_seq = resume.ledger_id, resume.next_seq
        elif from_seq is not None:
            with reading("from_seq", from_seq):
                message.from_seq = units.count(from_seq)
        return Opening(AsyncWatcher(self._connection, message)._open())

    async def drain(self, node: str, *, reason: str = "") -> pb.Node:
        """Stops new grants on a node. Its live ones stand."""
        return (await self._call(pb.DrainRequest(node=node, reason=reason), pb.DrainResponse)).node

    async def schedule_drain(
        self, node: str, *, start: Start = None, length: Duration | None = None, reason: str = ""
    ) -> pb.Booking:
        """Drains a node from `start`, which is as in `book`, for `length` or until it is undrained.

        Meanwhile the node gets only work that ends in time or is preemptible. `unbook` cancels it.
        """
        message = _bookings.drain(node, start, length, reason)
        return (await self._call(message, pb.ScheduleDrainResponse)).drain

    async def undrain(self, node: str) -> pb.Node:
        """Lets a node get grants again."""
        return (await self._call(pb.UndrainRequest(node=node), pb.UndrainResponse)).node

    async def remove_node(self, node: str, *, force: bool = False) -> pb.RemoveNodeResponse:
        """Forgets a node. If it has grants, `force` ends them, and otherwise it raises `InUse`."""
        return await self._call(pb.RemoveNodeRequest(node=node, force=force), pb.RemoveNodeResponse)

    async def revoke(self, id: str, *, reason: str = "", force: bool = False) -> pb.RevokeResponse:
        """Tells the holder to stop. `force` ends it at once: only when you know that its work has stopped."""
        return await self._call(pb.RevokeRequest(id=id, reason=reason, force=force), pb.RevokeResponse)

    async def set_pool(self, name: str, capacity: int) -> pb.Pool:
        """Creates a pool or changes its capacity, also to less than is granted."""
        with reading("capacity", capacity):
            message = pb.SetPoolRequest(name=name, capacity=units.count(capacity))
        return (await self._call(message, pb.SetPoolResponse)).pool

    async def remove_pool(self, name: str) -> None:
        """Removes a pool that has no grants."""
        await self._call(pb.RemovePoolRequest(name=name), pb.RemovePoolResponse)

    async def set_quota(
        self,
        tenant: str,
        *,
        unset: str | Iterable[str] = (),
        replace: bool = False,
        per_user: bool = False,
        booked: bool = False,
        **quota: Unpack[Quota],
    ) -> pb.Quota:
        """Changes the given parts of a tenant's quota, and returns all of it. "*" stands for every tenant.

        First, `unset` drops keywords or entries such as "pools.matlab", and `replace` drops everything.
        With `per_user`, the amounts and `unset` are about the most that each one user of the tenant may hold.
        With `booked`, they are about the sum of its bookings, and `allocations` counts those.
        """
        message = requests.quota(tenant, unset, replace, per_user, booked, quota)
        return (await self._call(message, pb.SetQuotaResponse)).quota

    async def _list(self, where: pb.Filter) -> list[pb.Allocation]:
        pages = self._pages(pb.ListAllocationsRequest(filter=where), pb.ListAllocationsResponse)
        return [allocation async for page in pages for allocation in page.allocations]

    async def _pages(self, message: Any, response: type[_Page]) -> AsyncIterator[_Page]:
        while True:
            yield (page := await self._call(message, response))
            if not page.next_page_token:
                return
            message.page_token = page.next_page_token

    # An agent's call.

    def heartbeats(self, *nodes: pb.NodeCapacity) -> Opening[AsyncHeartbeats]:
        """Registers nodes, and keeps them alive in the background. Raises `NodeRefused` or `Invalid`."""

        async def start() -> AsyncHeartbeats:
            beats = AsyncHeartbeats(self._connection, nodes)
            self._heartbeats = [*(each for each in self._heartbeats if not each._task.done()), beats]
            return await beats._start()

        return Opening(start())
