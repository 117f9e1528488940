"""Ask an Allotment broker for resources, release them, run jobs, and watch its ledger.

    with allotment.Client() as client, client.acquire(cpus=4, memory="16G") as lease:
        print("run on", lease.allocation.placements[0].address)

`AsyncClient` is the same for asyncio. Answers are the API's own messages, in `allotment.pb`.

Later releases keep the names in `__all__`, their members that have no leading underscore, and the messages
and enums of `pb`. They may add keywords, members, fields, enum values and subclasses of exceptions. Leases,
watchers, logs, futures, heartbeats, news and exceptions come from a client, so their constructors may change.
"""

from allotment import pb
from allotment._blocking import Client, Heartbeats, Lease, Log, Watcher
from allotment._calls import RemoteTraceback
from allotment._client import AsyncClient
from allotment._errors import (
    Abandoned,
    AllotmentError,
    AlreadyEnded,
    Cancelled,
    Closed,
    InUse,
    Invalid,
    JobFailed,
    KeyConflict,
    LimitReached,
    MustStop,
    NameTaken,
    Never,
    NodeAway,
    NodeRefused,
    NoLogOrStep,
    NoReport,
    NotConfigured,
    NotNow,
    NotWaiting,
    OtherLedger,
    PermissionDenied,
    RateLimited,
    Rejected,
    Revoked,
    SeqGone,
    SeqInFuture,
    StaleRevision,
    TimedOut,
    Unauthenticated,
    UnknownAllocation,
    UnknownBooking,
    UnknownJob,
    UnknownNode,
    UnknownPool,
    Unreachable,
    Untrusted,
)
from allotment._executor import JobExecutor, JobFuture
from allotment._heartbeats import AsyncHeartbeats
from allotment._lease import AsyncLease
from allotment._logs import AsyncLog
from allotment._news import News, NewsKind
from allotment._requests import Filter, Part, PlacementChange, Quota, Request, Resize, Rule
from allotment._settings import Credentials
from allotment._submissions import Submission
from allotment._watch import AsyncWatcher, Position

__all__ = [
    "Abandoned",
    "AllotmentError",
    "AlreadyEnded",
    "AsyncClient",
    "AsyncHeartbeats",
    "AsyncLease",
    "AsyncLog",
    "AsyncWatcher",
    "Cancelled",
    "Client",
    "Closed",
    "Credentials",
    "Filter",
    "Heartbeats",
    "InUse",
    "Invalid",
    "JobExecutor",
    "JobFailed",
    "JobFuture",
    "KeyConflict",
    "Lease",
    "LimitReached",
    "Log",
    "MustStop",
    "NameTaken",
    "Never",
    "News",
    "NewsKind",
    "NoLogOrStep",
    "NoReport",
    "NodeAway",
    "NodeRefused",
    "NotConfigured",
    "NotNow",
    "NotWaiting",
    "OtherLedger",
    "Part",
    "PermissionDenied",
    "PlacementChange",
    "Position",
    "Quota",
    "RateLimited",
    "Rejected",
    "RemoteTraceback",
    "Request",
    "Resize",
    "Revoked",
    "Rule",
    "SeqGone",
    "SeqInFuture",
    "StaleRevision",
    "Submission",
    "TimedOut",
    "Unauthenticated",
    "UnknownAllocation",
    "UnknownBooking",
    "UnknownJob",
    "UnknownNode",
    "UnknownPool",
    "Unreachable",
    "Untrusted",
    "Watcher",
    "pb",
]
