"""Why a call failed. Each exception can be pickled, so that it can leave a worker process."""

from datetime import datetime, timedelta, timezone
from typing import NamedTuple

import grpc
from google.rpc import error_details_pb2, status_pb2

from allotment import pb
from allotment._news import News


class AllotmentError(Exception):
    """The base of this package's exceptions, and itself an answer that this release does not know.

    A later release may raise a subclass in the place of any of them.
    """


class Rejected(AllotmentError):
    """Nothing was taken. `rejection` names the constraints, quota, request or booking in the way."""

    rejection: pb.Rejection

    def __init__(self, rejection: pb.Rejection) -> None:
        super().__init__(rejection)
        self.rejection = rejection

    def __str__(self) -> str:
        return self.rejection.message

    @property
    def booking(self) -> str | None:
        """The booking that has what it needs, that it names, or that could not be made."""
        return self.rejection.booking or None

    @property
    def longest_walltime(self) -> timedelta | None:
        """Where another's booking is in the way: it would fit now with this `walltime`, if there is one."""
        if not self.rejection.HasField("longest_walltime_ms"):
            return None
        return timedelta(milliseconds=self.rejection.longest_walltime_ms)

    @property
    def earliest(self) -> datetime | None:
        """For a booking that does not fit: the earliest `start` that would do, if one is sure."""
        if not self.rejection.HasField("earliest_unix_ms"):
            return None
        return datetime.fromtimestamp(self.rejection.earliest_unix_ms / 1000, timezone.utc)


class NotNow(Rejected):
    """It would fit if other grants or bookings ended, or if a silent or drained node returned."""


class TimedOut(NotNow):
    """It has waited until its timeout."""


class Never(Rejected):
    """It would not fit even if every registered node were empty, ready and undrained."""


class Unreachable(AllotmentError):
    """No broker answered in time."""

    outcome_unknown: bool = True
    """A broker may have acted on the call. Repeat it to find out."""
    key: str | None = None
    """For a request, a booking or a job, the key with which to repeat it."""


class Untrusted(AllotmentError):
    """The broker did not prove itself, so neither the call nor a token was sent."""


class Unauthenticated(AllotmentError):
    """The call has no credential, or one that is unknown, expired or revoked."""


class PermissionDenied(AllotmentError):
    """The caller's role does not allow the call, or the allocation is another's."""


class RateLimited(AllotmentError):
    """The caller stayed over its rate for as long as the client tried. Nothing changed."""


class NotConfigured(AllotmentError):
    """The broker's settings do not provide for the call."""


class NameTaken(AllotmentError):
    """Another token or booking has the name."""


class MustStop(AllotmentError):
    """The work must stop, or must not start. `news` says why."""

    news: News

    def __init__(self, news: News) -> None:
        super().__init__(news)
        self.news = news


class Closed(AllotmentError):
    """The client was closed, or belongs to another process."""


class NodeRefused(AllotmentError):
    """The broker does not accept a node's report, as when another machine has its name."""


class Invalid(AllotmentError, ValueError):
    """A value is malformed, out of range or contradicts another. Nothing changed."""


class KeyConflict(AllotmentError):
    """The request's key was used with another body."""


class AlreadyEnded(AllotmentError):
    """The request's key belongs to an allocation that has ended."""


class UnknownAllocation(AllotmentError):
    """There is no such allocation."""


class UnknownNode(AllotmentError):
    """There is no such node."""


class UnknownPool(AllotmentError):
    """There is no such pool."""


class UnknownBooking(AllotmentError):
    """There is no such booking, or the one for which the request waited has ended."""


class UnknownJob(AllotmentError):
    """There is no such job or task, or the job has been forgotten."""


class NoLogOrStep(AllotmentError):
    """A log cannot be had: its attempt has not started, or the log is gone."""


class NodeAway(AllotmentError):
    """The agent of a log's node is not in touch. Try again when it is back."""


class JobFailed(AllotmentError):
    """An executor's job gave no result: it was killed, timed out or could not start, for example."""

    job_id: int
    task: pb.Task
    """Its `state` and `history` say how it ended."""

    def __init__(self, message: str, job_id: int, task: pb.Task) -> None:
        super().__init__(message, job_id, task)
        self.job_id, self.task = job_id, task

    def __str__(self) -> str:
        return str(self.args[0])


class InUse(AllotmentError):
    """The node or pool has grants."""


class LimitReached(AllotmentError):
    """One of the broker's limits is reached."""


class SeqGone(AllotmentError):
    """The event to watch from is no longer kept. Start again from a snapshot."""


class SeqInFuture(AllotmentError):
    """The event to watch from is further on than the ledger's next."""


class OtherLedger(AllotmentError):
    """The broker holds another ledger than the one that was watched. Start again from a snapshot."""


class StaleRevision(AllotmentError):
    """The allocation was resized since you saw it. Look again."""


class Revoked(AllotmentError):
    """A revoked allocation cannot grow."""


class NoReport(AllotmentError):
    """The allocation has no rules, or ended too long ago."""


class Cancelled(AllotmentError):
    """Somebody took the waiting request out of the queue. It is not asyncio's `CancelledError`."""


class Abandoned(AllotmentError):
    """The request lost its place while its client was away. `acquire` and `request` then ask again."""


class NotWaiting(AllotmentError):
    """The broker knows of no such waiting request."""


_BY_REASON: dict[str, type[AllotmentError]] = {
    "KEY_CONFLICT": KeyConflict,
    "ALREADY_ENDED": AlreadyEnded,
    "UNKNOWN_ALLOCATION": UnknownAllocation,
    "UNKNOWN_NODE": UnknownNode,
    "UNKNOWN_POOL": UnknownPool,
    "UNKNOWN_BOOKING": UnknownBooking,
    "UNKNOWN_JOB": UnknownJob,
    "NO_LOG_OR_STEP": NoLogOrStep,
    "NODE_AWAY": NodeAway,
    "IN_USE": InUse,
    "LIMIT_REACHED": LimitReached,
    "SEQ_GONE": SeqGone,
    "SEQ_IN_FUTURE": SeqInFuture,
    "OTHER_LEDGER": OtherLedger,
    "STALE_REVISION": StaleRevision,
    "REVOKED": Revoked,
    "NO_REPORT": NoReport,
    "UNAUTHENTICATED": Unauthenticated,
    "PERMISSION_DENIED": PermissionDenied,
    "RATE_LIMITED": RateLimited,
    "NOT_CONFIGURED": NotConfigured,
    "NAME_TAKEN": NameTaken,
    "CANCELLED": Cancelled,
    "ABANDONED": Abandoned,
    "NOT_WAITING": NotWaiting,
}


def _reason_of(status: grpc.RpcError) -> str:
    """Empty unless a broker gave one."""
    info = error_details_pb2.ErrorInfo()
    for trailer in status.trailing_metadata() or ():
        if trailer.key == "grpc-status-details-bin":
            for detail in status_pb2.Status.FromString(trailer.value).details:
                detail.Unpack(info)
    return str(info.reason)


class Status(NamedTuple):
    """Why a call failed, or one operation of a batch."""

    code: grpc.StatusCode
    reason: str
    details: str


def status_of(failure: grpc.RpcError | pb.Failure) -> Status:
    if isinstance(failure, grpc.RpcError):
        return Status(failure.code(), _reason_of(failure), failure.details() or "")
    code = next((it for it in grpc.StatusCode if it.value[0] == failure.code), grpc.StatusCode.UNKNOWN)
    reason = pb.ErrorReason.DESCRIPTOR.values_by_number.get(failure.reason)
    return Status(code, reason.name.removeprefix("ERROR_REASON_") if reason else "", failure.message)


def from_status(status: Status) -> AllotmentError:
    """Reads a status that a broker sent."""
    if status.reason in _BY_REASON:
        return _BY_REASON[status.reason](status.details)
    if status.code == grpc.StatusCode.INVALID_ARGUMENT:
        return Invalid(status.details)
    return AllotmentError(f"unexpected answer from the broker: {status.code.name} {status.details}")


def granted(response: pb.RequestResourcesResponse | pb.ResizeResponse) -> pb.Allocation:
    """The allocation of an answer. Raises its rejection."""
    if response.HasField("allocation"):
        return response.allocation
    if isinstance(response, pb.RequestResourcesResponse) and response.HasField("waiting"):
        # Its key is that of a request that waits, and this caller does not.
        why = pb.Rejection(kind=pb.REJECTION_KIND_NOT_NOW, behind=response.waiting.id)
        why.message = f"the request with this key is waiting, as {why.behind}; repeat it with wait=True"
        raise NotNow(why)
    raise _rejection(response, "allocation")


def booked(response: pb.BookResponse) -> pb.Booking:
    """The booking of an answer. Raises its rejection."""
    if response.HasField("booking"):
        return response.booking
    raise _rejection(response, "booking")


def submitted(response: pb.SubmitResponse) -> pb.Job:
    """The job of an answer. Raises its rejection."""
    if response.HasField("job"):
        return response.job
    raise _rejection(response, "job")


def _rejection(
    response: pb.RequestResourcesResponse | pb.ResizeResponse | pb.BookResponse | pb.SubmitResponse,
    wanted: str,
) -> AllotmentError:
    if not response.HasField("rejection"):
        return AllotmentError(f"unexpected answer from the broker: it has no {wanted} or rejection")
    if response.rejection.timed_out:
        return TimedOut(response.rejection)
    kinds = {pb.REJECTION_KIND_NOT_NOW: NotNow, pb.REJECTION_KIND_NEVER: Never}
    return kinds.get(response.rejection.kind, Rejected)(response.rejection)
