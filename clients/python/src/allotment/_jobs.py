"""The calls about jobs that take more than one message: submitting, looking up, waiting and changing."""

import asyncio
import math
import secrets
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TypeAlias

from allotment import _bookings, pb
from allotment import _requests as requests
from allotment import _units as units
from allotment._connection import Connection
from allotment._errors import Unreachable, submitted
from allotment._requests import reading
from allotment._retry import SILENCE
from allotment._submissions import JobId, job_id, number
from allotment._tasks import stop
from allotment._units import Duration

States: TypeAlias = "str | pb.JobState | Iterable[str | pb.JobState]"

# The most that the API gives.
_PAGE = 1000


def states(given: States) -> list[pb.JobState]:
    with reading("states", given):
        return requests.choices(pb.JobState.DESCRIPTOR, given)


def since_unix_ms(since: datetime | timedelta | None) -> int | None:
    with reading("since", since):
        if isinstance(since, timedelta):
            since = datetime.now().astimezone() - timedelta(milliseconds=units.millis(since))
        return _bookings._unix_ms(since)


async def submit(connection: Connection, message: pb.SubmitRequest) -> pb.Job:
    try:
        return submitted(await connection.call(message, pb.SubmitResponse))
    except Unreachable as error:
        error.key = message.request.key or None
        raise


async def look_up(connection: Connection, message: pb.GetJobRequest, most: float) -> pb.GetJobResponse:
    """Joins pages until they have `most` tasks."""
    whole = pb.GetJobResponse()
    while True:
        message.page_size = int(min(most - len(whole.tasks), _PAGE))
        page = await connection.call(message, pb.GetJobResponse)
        if whole.HasField("job"):
            whole.tasks.extend(page.tasks)
        else:
            whole = page
        whole.next_page_token = message.page_token = page.next_page_token
        if not page.next_page_token or len(whole.tasks) >= most:
            return whole


async def task(connection: Connection, id: int, index: int, total: float | None = None) -> pb.Task:
    return (await connection.call(pb.GetJobRequest(id=id, index=index), pb.GetJobResponse, total)).tasks[0]


async def wait(connection: Connection, id: int, timeout: float) -> pb.Job:
    async def until_ended() -> pb.Job:
        while True:
            job = (await connection.call(pb.WaitJobRequest(id=id), pb.WaitJobResponse, math.inf)).job
            if job.HasField("ended_unix_ms"):
                return job

    waiting = asyncio.ensure_future(until_ended())
    try:
        await asyncio.wait([waiting], timeout=None if timeout == math.inf else timeout)
        if waiting.done():
            return waiting.result()
    finally:
        await stop(waiting)
    # A timeout that is shorter than a call still finds a job that has ended.
    if timeout < SILENCE:
        with suppress(Unreachable):
            look = pb.GetJobRequest(id=id, page_size=1)
            job = (await connection.call(look, pb.GetJobResponse, SILENCE - timeout)).job
            if job.HasField("ended_unix_ms"):
                return job
    raise TimeoutError(f"job {id} was not seen to end in time; it has not been cancelled")


async def change(
    connection: Connection,
    job: JobId,
    action: pb.JobAction,
    index: int | None = None,
    signal: int = 0,
    walltime: Duration | None = None,
) -> pb.ChangeJobResponse:
    message = pb.ChangeJobRequest(id=job_id(job), action=action, key=secrets.randbits(64) | 1)
    if index is not None:
        message.index = number("index", index)
    with reading("signal", signal):
        message.signal = signal
    if walltime is not None:
        with reading("walltime", walltime):
            message.walltime_ms = units.millis(walltime)
    return await connection.call(message, pb.ChangeJobResponse)
