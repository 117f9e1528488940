"""The keywords of requests, resizes, quotas and filters, and their translation to the API's messages.

Limits and most contradictions are the broker's to check.
"""

import difflib
import getpass
import operator
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date
from functools import cache, lru_cache, reduce
from typing import Any, Literal, TypedDict, TypeVar

from google.protobuf.descriptor import EnumDescriptor
from google.protobuf.message import Message

from allotment import _units as units
from allotment import pb
from allotment._errors import Invalid
from allotment._units import Amount, Duration

if sys.platform != "win32":
    import pwd

# In seconds: twice the time for which a call is retried, and soon over once its holder is gone.
DEFAULT_TTL = 60


class Part(TypedDict, total=False):
    """What to take on one node or, with a gang's keywords, for each process. None means "left out"."""

    cpus: Amount | tuple[Amount, Amount] | None
    """2, 0.5, "500m", or a range: (2, 8) or "2-8". One by default."""
    memory: Amount | None
    scratch: Amount | None
    bandwidth: Amount | None
    gpus: Amount | None
    """Whole cards, or a fraction of one shared card."""
    gpu_shares: int | None
    gpu_memory: Amount | None
    """With whole `gpus`, the least memory of each card. Alone, this much of one shared card."""
    gpu_models: str | Iterable[str] | None
    """Any of these: a list, or "A100,H100"."""
    resources: Mapping[str, int] | None
    image: str | None
    selector: str | None
    """Only nodes whose labels match, such as "zone=a and not spot" or "name=node7"."""
    min_performance: float | None
    exclusive: bool | None
    preferred_nodes: str | Iterable[str] | None
    processes: int | None
    processes_per_directory: int | None
    directories: int | None
    threads_per_process: int | None
    gpus_per_process: int | None
    memory_per_cpu: Amount | None
    memory_per_gpu: Amount | None
    layout: "Literal['pack', 'spread'] | pb.Layout | None"
    processes_per_node: int | None
    within: str | None
    """A label, such as "rack", of which all the nodes have the same value."""


class Rule(TypedDict, total=False):
    """A profiler rule, with the fields of `ProfilerRuleConfiguration`."""

    rule_configuration_name: str
    """Names the verdict and, unless the parameter `rule_to_invoke` does, picks the built-in rule."""
    rule_evaluator_image: str | None
    """By default "builtin"."""
    rule_parameters: Mapping[str, str | float] | None
    instance_type: str | None
    volume_size_in_gb: int | None
    local_path: str | None
    s3_output_path: str | None


class Request(Part, total=False):
    """The keywords of `acquire`, `request`, `dry_run` and `book`."""

    parts: Sequence[Part] | None
    """Unlike requests, such as a driver and its workers, that become one allocation."""
    pools: Mapping[str, int] | None
    key: str | None
    """The same key gives the same allocation. A random one by default."""
    ttl: Duration | None
    walltime: Duration | None
    walltime_per_directory: Duration | None
    tenant: str | None
    user: str | None
    """Your login name by default."""
    tags: Mapping[str, str] | None
    priority: int | None
    preemptible: bool | None
    """It may be revoked for a waiting request of a higher priority. It comes with a lease."""
    claim: int | None
    """Takes the GPUs that this process of yours is using without a grant."""
    booking: str | None
    """Takes from the booking of this name, once that has started. The walltime is cut to its end."""
    grace: Duration | None
    """How long the work has from SIGTERM to SIGKILL, within the broker's `max_grace`."""
    profiler_rules: str | Sequence[str | Rule] | None
    """Each is a built-in rule as `NAME[:K=V,…]`, or a `Rule`."""


class PlacementChange(TypedDict, total=False):
    """The amounts to hold afterwards on one node, in total. What is left out stays as it is."""

    node: str | None
    part: int | None
    release: bool | None
    processes: int | None
    cpus: Amount | None
    memory: Amount | None
    scratch: Amount | None
    bandwidth: Amount | None
    gpus: Amount | None
    release_gpus: str | Iterable[str] | None
    resources: Mapping[str, int] | None


class Resize(PlacementChange, total=False):
    """The keywords of `resize`: those of one placement, and these."""

    placements: Sequence[PlacementChange] | None
    pools: Mapping[str, int] | None
    add: Part | None
    """More placements, as a new part."""
    walltime: Duration | None
    """A longer walltime, counted from the grant."""


class Quota(TypedDict, total=False):
    """The keywords of `set_quota`. The amounts are the most that a tenant's allocations may hold together."""

    cpus: Amount | None
    memory: Amount | None
    scratch: Amount | None
    bandwidth: Amount | None
    gpus: Amount | None
    resources: Mapping[str, int] | None
    pools: Mapping[str, int] | None
    allocations: int | None
    waiting: int | None
    max_priority: int | None
    default_walltime: Duration | None
    max_walltime: Duration | None
    max_booking: Duration | None
    """The longest that one booking may last."""
    cpus_per_gpu: Amount | None
    """For a request for GPUs that states no CPUs."""
    memory_per_gpu: Amount | None
    weight: float | None
    """Its fair share beside others', 1 by default."""
    borrow: bool | None
    """Lets a request that has a lease go over the limits, on capacity that nobody waits for."""


class Filter(TypedDict, total=False):
    """Chooses allocations, or events. Every keyword must match, and an empty list matches nothing."""

    allocation_ids: str | Iterable[str] | None
    nodes: str | Iterable[str] | None
    tenant: str | None
    user: str | None
    tags: Mapping[str, str] | None


_Setter = Callable[[Any, Any], None]
_M = TypeVar("_M", bound=Message)


@contextmanager
def reading(keyword: str, value: object) -> Iterator[None]:
    """Names the keyword in whatever is wrong with its value."""
    try:
        yield
    except (ValueError, TypeError, OverflowError) as error:
        shown = "" if isinstance(error, Invalid) else f" {value!r:.100}"
        raise Invalid(f"invalid {keyword}{shown}: {error}") from None


def _build(message: _M, setters: Mapping[str, _Setter], keywords: Mapping[str, object]) -> _M:
    for keyword, value in dict(keywords).items():
        if keyword not in setters:
            alike = difflib.get_close_matches(keyword, setters, n=1)
            hint = f"did you mean {alike[0]!r}?" if alike else f"the keywords are {', '.join(setters)}"
            raise TypeError(f"unknown keyword {keyword!r}; {hint}")
        if value is not None:
            with reading(keyword, value):
                setters[keyword](message, value)
    return message


def _field(path: str, convert: Callable[[Any], object] = lambda value: value) -> _Setter:
    """Sets a field of any kind, such as "gpu.models"."""
    *parents, name = path.split(".")

    def setter(message: Message, value: object) -> None:
        owner = reduce(getattr, parents, message)
        owner.MergeFrom(type(owner)(**{name: convert(value)}))

    return setter


def names(value: str | Iterable[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)


def listed(value: str | Iterable[str]) -> list[str]:
    """For a field whose flag takes several names between commas."""
    return [name.strip() for text in names(value) for name in str.split(text, ",")]


def choice(enum: EnumDescriptor, value: object) -> Any:
    """A value of one of the API's enums, from itself, its name, or its word, such as "node_lost"."""
    prefix = enum.values_by_number[0].name.removesuffix("UNSPECIFIED")
    if isinstance(value, str):
        name = prefix + value.strip().upper().replace("-", "_").removeprefix(prefix)
        if name in enum.values_by_name:
            return enum.values_by_name[name].number
    elif (
        isinstance(value, int)
        and not isinstance(value, bool)
        and any(it.number == value for it in enum.values)
    ):
        return value
    *words, last = (repr(it.name.removeprefix(prefix).lower()) for it in enum.values if it.number)
    raise ValueError(f"expected {', '.join(words)} or {last}, or a value of pb.{enum.name}")


def choices(enum: EnumDescriptor, values: str | int | Iterable[str | int]) -> list[Any]:
    """Of one value or several."""
    given = [values] if isinstance(values, str | int) else values
    return [choice(enum, it) for each in given for it in (listed(each) if isinstance(each, str) else [each])]


def _counts(value: Mapping[str, int]) -> dict[str, int]:
    return {name: units.count(count) for name, count in dict(value).items()}


def _positive(value: int) -> int:
    """For fields in which the API reads 0 as "left out"."""
    if units.count(value) == 0:
        raise ValueError("it must be at least 1")
    return value


def _tags(value: Mapping[str, str]) -> dict[str, str]:
    if not all(isinstance(text, str) for pair in dict(value).items() for text in pair):
        raise ValueError("expected keys and values that are strings")
    return dict(value)


def _cpus(request: pb.ResourceRequest, value: Any) -> None:
    if isinstance(value, str) and "-" in value.strip()[1:]:
        value = value.split("-", 1)
    if not isinstance(value, tuple | list):
        request.cpu_millis = units.thousandths(value)
    elif len(value) == 2 and units.thousandths(value[0]) <= units.thousandths(value[1]):
        request.cpu_millis, request.max_cpu_millis = map(units.thousandths, value)
    else:
        raise ValueError("a range goes from the least to the most, such as (2, 8)")


def _gpus(request: pb.ResourceRequest, value: Amount) -> None:
    cards, part = divmod(units.thousandths(value), 1000)
    if cards and part:
        raise ValueError("a fraction sits on one card, so ask for less than 1 or for a whole number")
    if cards or part:
        request.gpu.count, request.gpu.millis = cards, part


def _part(keywords: Mapping[str, object], setters: Mapping[str, _Setter]) -> pb.ResourceRequest:
    return _consistent(_build(pb.ResourceRequest(), setters, keywords), keywords)


def _consistent(request: pb.ResourceRequest, keywords: Mapping[str, object]) -> pb.ResourceRequest:
    given = {keyword for keyword, value in dict(keywords).items() if value is not None}
    for total in ("processes", "walltime"):
        if total in given and f"{total}_per_directory" in given:
            raise Invalid(f"{total} does not go with {total}_per_directory; drop one")
    if "gpus" in given and request.gpu.memory_bytes and not (request.gpu.count or request.gpu.millis):
        raise Invalid("gpu_memory contradicts gpus=0; drop one")
    return request


def _builtin(text: str) -> Rule:
    name, _, rest = text.partition(":")
    pairs = [pair.partition("=") for pair in rest.replace(";", ",").split(",") if pair.strip()]
    parameters = {key.strip(): value.strip() for key, equals, value in pairs if equals}
    if len(parameters) != len(pairs):
        raise Invalid(f"{text!r} needs each KEY=VALUE once; write a rule as IdleAllocation:patience=20")
    return {"rule_configuration_name": name.strip(), "rule_parameters": parameters}


def _rule(rule: str | Rule) -> pb.ProfilerRuleConfiguration:
    keywords = _builtin(rule) if isinstance(rule, str) else rule
    return _build(pb.ProfilerRuleConfiguration(rule_evaluator_image="builtin"), _RULE, keywords)


def _rules(value: str | Sequence[str | Rule]) -> list[pb.ProfilerRuleConfiguration]:
    return [_rule(rule) for rule in ([value] if isinstance(value, str | dict) else value)]


_RULE: dict[str, _Setter] = {
    **{name: _field(name) for name in Rule.__annotations__},
    "rule_parameters": _field("rule_parameters", lambda each: {k: str(v) for k, v in dict(each).items()}),
    "volume_size_in_gb": _field("volume_size_in_gb", units.count),
}
_AMOUNTS: dict[str, _Setter] = {
    "memory": _field("memory_bytes", units.size),
    "scratch": _field("scratch_bytes", units.size),
    "bandwidth": _field("bandwidth_mbps", units.bandwidth),
    "resources": _field("resources", _counts),
}
_PART: dict[str, _Setter] = {
    "cpus": _cpus,
    **_AMOUNTS,
    "gpus": _gpus,
    "gpu_shares": _field("gpu.shares", _positive),
    "gpu_memory": _field("gpu.memory_bytes", units.size),
    "gpu_models": _field("gpu.models", listed),
    "image": _field("image"),
    "selector": _field("selector"),
    "min_performance": _field("min_performance"),
    "exclusive": _field("exclusive"),
    "preferred_nodes": _field("preferred_nodes", names),
    "processes": _field("job.processes.per_submission", units.count),
    "processes_per_directory": _field("job.processes.per_directory", units.count),
    "directories": _field("directories", _positive),
    "threads_per_process": _field("job.threads_per_process", units.count),
    "gpus_per_process": _field("job.gpus_per_process", units.count),
    "memory_per_cpu": _field("job.memory_per_cpu_mb", units.mebibytes),
    "memory_per_gpu": _field("job.memory_per_gpu_mb", units.mebibytes),
    "layout": _field("gang.layout", lambda value: choice(pb.Layout.DESCRIPTOR, value)),
    "processes_per_node": _field("gang.processes_per_node", _positive),
    "within": _field("gang.within"),
}
_OWNER: dict[str, _Setter] = {
    "tenant": _field("tenant"),
    "user": _field("user"),
    "tags": _field("tags", _tags),
}
_REQUEST: dict[str, _Setter] = {
    **_PART,
    **_OWNER,
    "parts": _field("parts", lambda parts: [_part(part, _PART) for part in parts]),
    "pools": _field("pools", _counts),
    "key": _field("key"),
    "ttl": _field("ttl_ms", units.millis),
    "walltime": _field("walltime_ms", units.millis),
    "walltime_per_directory": _field("job.walltime.per_directory_ms", units.millis),
    "priority": _field("priority"),
    "preemptible": _field("preemptible"),
    "claim": _field("claim_pid", _positive),
    "booking": _field("booking"),
    "grace": _field("grace_ms", units.millis),
    "profiler_rules": _field("profiler_rules", _rules),
}
_CHANGE: dict[str, _Setter] = {
    "node": _field("node"),
    "part": _field("part", units.count),
    "release": _field("release"),
    "processes": _field("processes", units.count),
    "cpus": _field("cpu_millis", units.thousandths),
    **_AMOUNTS,
    "gpus": _field("gpu_millis", units.thousandths),
    "release_gpus": _field("release_gpus", names),
}
_RESIZE: dict[str, _Setter] = {
    "placements": _field("placements", lambda each: [_build(pb.PlacementChange(), _CHANGE, c) for c in each]),
    "pools": _field("pools", _counts),
    "add": _field("add", lambda part: _part(part, _PART)),
    "walltime": _field("walltime_ms", units.millis),
}
# With the field's name, by which it is unset.
_QUOTA: dict[str, tuple[str, Callable[[Any], object]]] = {
    "cpus": ("cpu_millis", units.thousandths),
    "memory": ("memory_bytes", units.size),
    "scratch": ("scratch_bytes", units.size),
    "bandwidth": ("bandwidth_mbps", units.bandwidth),
    "gpus": ("gpu_millis", units.thousandths),
    "resources": ("resources", _counts),
    "pools": ("pools", _counts),
    "allocations": ("allocations", units.count),
    "waiting": ("waiting", units.count),
    "max_priority": ("max_priority", operator.index),
    "default_walltime": ("default_walltime_ms", units.millis),
    "max_walltime": ("max_walltime_ms", units.millis),
    "max_booking": ("max_booking_ms", units.millis),
    "cpus_per_gpu": ("cpu_millis_per_gpu", units.thousandths),
    "memory_per_gpu": ("memory_bytes_per_gpu", units.size),
    "weight": ("weight", float),
    "borrow": ("borrow", lambda value: value),
}
_LIMITS = pb.Limits.DESCRIPTOR.fields_by_name


def _any_of(field: str) -> _Setter:
    """The API reads an empty list as "any", so that becomes an id that no ledger gives."""

    def setter(message: pb.Filter, value: str | Iterable[str]) -> None:
        given = names(value)
        getattr(message, field if given else "allocation_ids").extend(given or ["none"])

    return setter


_FILTER: dict[str, _Setter] = {
    "allocation_ids": _any_of("allocation_ids"),
    "nodes": _any_of("nodes"),
    **_OWNER,
}


def new_key() -> str:
    return os.urandom(16).hex()


def _login() -> str:
    """Of the process, whatever `USER` says. A container's user may have only a number."""
    if sys.platform == "win32":
        with suppress(KeyError, OSError):
            return getpass.getuser()
        return ""
    return _name_of(os.geteuid())


if sys.platform != "win32":

    @cache
    def _name_of(uid: int) -> str:
        with suppress(KeyError):
            return pwd.getpwuid(uid).pw_name
        return str(uid)


@lru_cache(maxsize=256, typed=True)
def _encoded(**keywords: object) -> bytes:
    """A launcher asks for the same amounts again and again, and exact arithmetic is slow."""
    return _build(pb.ResourceRequest(), _REQUEST, keywords).SerializeToString()


def request(keywords: Request, dry_run: bool = False) -> pb.RequestResourcesRequest:
    plain = {name: it for name, it in keywords.items() if type(it) in (str, int, float) and name != "key"}
    rest = {name: it for name, it in keywords.items() if name not in plain}
    message = _consistent(_build(pb.ResourceRequest.FromString(_encoded(**plain)), _REQUEST, rest), keywords)
    if not message.key and not dry_run:
        message.key = new_key()
    if message.preemptible and "ttl" not in keywords:
        message.ttl_ms = units.millis(DEFAULT_TTL)
    message.user = message.user or _login()
    total = message.job.walltime.per_directory_ms * max(message.directories, 1)
    if 0 < total < 1 << 63 and len(message.job.ListFields()) == 1 and not message.parts:
        # A walltime alone makes no job, which would take a node beside pools, and not go with a claim.
        message.walltime_ms, message.directories = total, 0
        message.ClearField("job")
    return pb.RequestResourcesRequest(request=message, dry_run=dry_run)


def resize(allocation: pb.Allocation, keywords: Resize) -> pb.ResizeRequest:
    whole = {keyword: value for keyword, value in keywords.items() if keyword in _RESIZE}
    one = {keyword: value for keyword, value in keywords.items() if keyword not in _RESIZE}
    message = _build(pb.ResizeRequest(id=allocation.id, revision=allocation.revision), _RESIZE, whole)
    if (change := _build(pb.PlacementChange(), _CHANGE, one)).ListFields():
        message.placements.append(change)
    return message


def where(keywords: Filter) -> pb.Filter:
    return _build(pb.Filter(), _FILTER, keywords)


def _quota_field(name: str) -> str:
    """The API's name for a keyword, or for what `allot quota set --unset` takes."""
    first, dot, limit = name.partition(".")
    if (scope := first.replace("-", "_")) in ("per_user", "booked"):
        return f"{scope}{dot}{_quota_field(limit)}"
    if name.startswith(("pool.", "resource.")):
        return name.replace(".", "s.", 1)
    keyword = name.replace("-", "_")
    return _QUOTA[keyword][0] if keyword in _QUOTA else name


def quota(
    tenant: str, unset: str | Iterable[str], replace: bool, per_user: bool, booked: bool, keywords: Quota
) -> pb.SetQuotaRequest:
    values = _build(pb.Quota(), {keyword: _field(*how) for keyword, how in _QUOTA.items()}, keywords)
    with reading("unset", unset):
        fields = [_quota_field(name) for name in listed(unset)]
    if per_user and booked:
        raise TypeError("per_user does not go with booked; set each in a call of its own")
    if per_user or booked:
        scope = "per_user" if per_user else "booked"
        if values.HasField("waiting") or values.HasField("weight"):
            raise TypeError(f"waiting and weight are the whole tenant's, so they do not go with {scope}")
        fields = [
            name if name.startswith((scope, "max_booking_ms")) else f"{scope}.{name}" for name in fields
        ]
        limits = {it.name: value for it, value in values.ListFields() if it.name in _LIMITS}
        getattr(values, scope).CopyFrom(pb.Limits(**limits))
        for name in limits:
            values.ClearField(name)
    return pb.SetQuotaRequest(tenant=tenant, quota=values, unset=fields, replace=replace)


Period = Literal["total", "day", "week", "month"]


def usage(
    tenant: str, from_day: date | str | None, to_day: date | str | None, period: "Period | pb.Period"
) -> pb.GetUsageRequest:
    message = pb.GetUsageRequest(tenant=tenant)
    with reading("period", period):
        message.period = choice(pb.Period.DESCRIPTOR, period)
    for keyword, field, day in [("from_day", "from", from_day), ("to_day", "to", to_day)]:
        if day is not None:
            with reading(keyword, day):
                setattr(message, field, date.fromisoformat(str(day)).isoformat())
    return message
