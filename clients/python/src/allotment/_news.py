"""What the holder of a lease is told."""

from dataclasses import dataclass
from enum import Enum

from allotment import pb


class NewsKind(Enum):
    """More may come: decide by `News.must_stop`."""

    REVOKED = "revoked"
    """An operator or a waiting request wants the resources back."""
    LEASE_EXPIRED = "lease_expired"
    """No renewal was acknowledged in time."""
    WALLTIME_OVER = "walltime_over"
    ENDED = "ended"
    """The allocation is over, and its resources may be someone else's already."""
    RELEASED = "released"
    """You released it."""
    DETACHED = "detached"
    """You detached it or closed its client, so nothing renews it."""
    NODE_LOST = "node_lost"
    NODE_REBOOTED = "node_rebooted"
    GPU_MISSING = "gpu_missing"
    GPU_UNHEALTHY = "gpu_unhealthy"
    IDLE = "idle"
    """It does next to nothing, and is revoked if that goes on."""
    ISSUES_FOUND = "issues_found"
    """One of its profiler rules has fired."""
    OTHER_ALERT = "other_alert"
    """Trouble with the hardware, of a kind that this release does not know."""


@dataclass(frozen=True, kw_only=True)
class News:
    """The end of a lease, or trouble with the hardware under it or with its use."""

    kind: NewsKind
    allocation_id: str
    message: str
    must_stop: bool = True
    """False for such trouble: the grant stands, and what to do is your choice."""
    node: str | None = None
    gpu_id: str | None = None

    def __str__(self) -> str:
        return f"allocation {self.allocation_id}: {self.message}"


_ALERTS = {
    pb.ALERT_KIND_NODE_LOST: (NewsKind.NODE_LOST, "node {node!r} is lost"),
    pb.ALERT_KIND_NODE_REBOOTED: (NewsKind.NODE_REBOOTED, "node {node!r} has rebooted"),
    pb.ALERT_KIND_GPU_MISSING: (NewsKind.GPU_MISSING, "GPU {gpu!r} of node {node!r} is missing"),
    pb.ALERT_KIND_GPU_UNHEALTHY: (NewsKind.GPU_UNHEALTHY, "GPU {gpu!r} of node {node!r} is unhealthy"),
    pb.ALERT_KIND_IDLE: (NewsKind.IDLE, "it is idle, and will be revoked unless it gets to work"),
}


def standing(allocation: pb.Allocation) -> list[News]:
    """Its alerts, and what its rules have found."""
    found = [verdict for verdict in allocation.verdicts if verdict.status == pb.RULE_STATUS_ISSUES_FOUND]
    alerts = [_of_alert(allocation.id, alert) for alert in allocation.alerts]
    return alerts + [_of_verdict(allocation.id, verdict) for verdict in found]


def _of_verdict(allocation_id: str, verdict: pb.Verdict) -> News:
    finding = f"{verdict.message} {verdict.advice}".strip()
    message = f"the rule {verdict.name!r} has found an issue: {finding!r}"
    return News(kind=NewsKind.ISSUES_FOUND, allocation_id=allocation_id, message=message, must_stop=False)


def _of_alert(allocation_id: str, alert: pb.Alert) -> News:
    kind, message = _ALERTS.get(alert.kind, (NewsKind.OTHER_ALERT, "node {node!r} has trouble"))
    return News(
        kind=kind,
        allocation_id=allocation_id,
        message=message.format(node=alert.node, gpu=alert.gpu_id),
        must_stop=False,
        node=alert.node or None,
        gpu_id=alert.gpu_id or None,
    )
