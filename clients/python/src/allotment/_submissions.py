"""The keywords of a job, and their translation to the API's messages."""

import os
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from allotment import _bookings, pb
from allotment import _requests as requests
from allotment import _units as units
from allotment._bookings import Start
from allotment._errors import Invalid
from allotment._requests import Request, _field, _Setter, reading
from allotment._units import Duration

JobId = int | pb.Job
Word = str | os.PathLike[str]

# The broker's limits. It would refuse more too, unless the message were too long to be read at all.
MAX_WORK_BYTES = 2 << 20
_MAX_LINES_BYTES = 16 << 20
_CREDENTIALS = {
    f"ALLOT_{name}" for name in ("TOKEN", "TOKEN_FILE", "JOIN_TOKEN", "TLS_CERT", "TLS_KEY", "ETCD_PASSWORD")
}


class Submission(Request, total=False):
    """The keywords of `submit_job`: those of a request, which is for each task, and these."""

    name: str | None
    """What listings call it, in place of its program's name."""
    array: str | range | Iterable[int | range] | None
    """A task for each index, which it finds in ALLOT_TASK_INDEX: `range(100)`, `[1, 5]` or "0-99:10%4"."""
    each_line: Iterable[str] | None
    """A task for each line, which it finds in ALLOT_TASK_LINE. With `array`, the index picks the line."""
    max_running: int | None
    after: JobId | Iterable[JobId] | None
    """It starts once every task of these jobs has succeeded."""
    after_any: JobId | Iterable[JobId] | None
    after_failure: JobId | Iterable[JobId] | None
    after_each: JobId | Iterable[JobId] | None
    """Each task starts once the task of the same index in these jobs has succeeded."""
    retries: int | None
    """How often a task that fails, times out or runs out of memory is tried again."""
    no_requeue: bool | None
    """Ends a task that is preempted or whose node fails, which otherwise runs again."""
    begin: Start
    """No task starts before this datetime, or this timedelta from now."""
    hold: bool | None
    wait: bool | Duration | None
    """After so long in the queue, its pending tasks fail. Otherwise they wait for as long as it takes."""
    wait_for_nodes: bool | None
    """It is accepted although no registered node could serve it."""
    dry_run: bool | None
    """Checks it, and submits nothing. The job then has the id 0."""
    env: Mapping[str, str | None] | None
    """Variables to set beside this process's, or with None to leave out."""
    inherit_env: bool | None
    """False passes on none of this process's variables."""
    directory: Word | None
    """This process's by default. "" is the user's home on the node."""
    umask: int | None
    output: Word | None
    """A file on the node that also gets what a task prints. %j is the job's id, and %a the task's index."""
    error: Word | None
    """The same, for standard error alone."""
    pin: bool | None
    """Gives each task whole cores of its own, on a node that can pin. Its CPUs are rounded up."""
    warn: tuple[int | str, Duration] | None
    """A signal, and how long before the walltime ends or a preemption it is sent: ("USR1", "2m")."""


def _uint32(value: object) -> int:
    if (number := units.count(value)) >= 1 << 32:
        raise ValueError("it is too large")
    return number


def number(keyword: str, value: object) -> int:
    with reading(keyword, value):
        return _uint32(value)


def job_id(job: JobId) -> int:
    return job.id if isinstance(job, pb.Job) else number("job", job)


def signal_number(value: int | str) -> int:
    if not isinstance(value, str):
        return units.count(value)
    with suppress(KeyError):
        return signal.Signals["SIG" + value.strip().upper().removeprefix("SIG")]
    raise ValueError("expected a signal's number, or its name, such as 'USR1'")


def _several(values: Iterable[Any], advice: str) -> list[Any]:
    """A text would be taken for its letters."""
    if isinstance(values, str | bytes | os.PathLike):
        raise ValueError(f"expected a list; {advice}")
    return list(values)


def _written_range(text: str) -> range:
    if not (match := re.fullmatch(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?", text.strip())):
        raise ValueError("expected indexes such as 0-99, 1,5,9 or 0-99:10, and perhaps %MOST")
    return range(int(match[1]), int(match[2] or match[1]) + 1, int(match[3] or 1))


def _array(message: pb.SubmitRequest, value: Any) -> None:
    if isinstance(value, str):
        listed, has_most, most = value.partition("%")
        if has_most:
            _max_running(message, int(most))
        value = [_written_range(text) for text in listed.split(",")]
    elif isinstance(value, int):
        raise ValueError(f"write range({value}) for so many tasks, or [{value}] for that one index")
    given = [value] if isinstance(value, range) else value
    spans = [it if isinstance(it, range) else range(_uint32(it), it + 1) for it in given]
    # The API reads no ranges as "no array", which would run one task.
    if not spans or not all(spans):
        raise ValueError("it is empty, or has an empty range")
    for first, last, step in sorted((*sorted((it[0], it[-1])), abs(it.step)) for it in spans):
        # Neighbours are joined, since the number of ranges is limited.
        if message.array and step == message.array[-1].step == 1 and first == message.array[-1].last + 1:
            message.array[-1].last = _uint32(last)
        else:
            message.array.add(first=_uint32(first), last=_uint32(last), step=step)


def _max_running(message: pb.SubmitRequest, value: int) -> None:
    if message.max_running:
        raise Invalid("max_running does not go with an array that has %; drop one")
    message.max_running = requests._positive(value)


def _lines(value: Iterable[str]) -> list[str]:
    lines = [str.rstrip(line, "\r\n") for line in _several(value, "for a text, pass text.splitlines()")]
    if not lines:
        raise ValueError("there are none")
    if (size := sum(len(line.encode()) + 1 for line in lines)) > _MAX_LINES_BYTES:
        raise Invalid(f"they have {size} bytes, and may have {_MAX_LINES_BYTES}; put the data in a file")
    return lines


def _after(kind: pb.DependencyKind) -> _Setter:
    def dependencies(value: JobId | Iterable[JobId]) -> list[pb.Dependency]:
        jobs = [value] if isinstance(value, int | str | pb.Job) else value
        return [pb.Dependency(kind=kind, job=job_id(job)) for job in jobs]

    return _field("dependencies", dependencies)


def _warn(message: pb.SubmitRequest, value: tuple[int | str, Duration]) -> None:
    which, ahead = _several(value, "write a signal and a duration, such as ('USR1', '2m')")
    message.work.warning_signal, message.work.warning_ahead_ms = signal_number(which), units.millis(ahead)


def _wait(message: pb.SubmitRequest, value: bool | Duration) -> None:
    if value is False:
        raise ValueError("a job always waits; give a time, such as '1s'")
    if value is not True:
        message.wait.timeout_ms = units.millis(value)


def _directory(value: Word) -> str:
    return os.path.abspath(value) if os.fspath(value) else ""


def _environment(changes: Mapping[str, str | None], inherits: bool) -> bytes:
    """Its errors show no value, which may be a secret."""
    if not isinstance(changes, Mapping):
        raise Invalid("invalid env: expected a mapping of names to texts")
    for name, value in changes.items():
        if not isinstance(name, str) or not name or "=" in name or not isinstance(value, str | None):
            raise Invalid("invalid env: expected names without '=', and values that are strings or None")
        if "\0" in f"{name}{value}":
            raise Invalid(f"invalid env: {name!r} has a zero byte, so no program could get it; use a file")
    variables = {**(os.environ if inherits else {}), **changes}
    kept = [it for it in variables if variables[it] is not None and it not in _CREDENTIALS]
    return os.fsencode("".join(f"{name}={variables[name]}\0" for name in kept))


def _own_place() -> pb.Work:
    """The directory and the umask, where they can be told."""
    work = pb.Work()
    with suppress(OSError, ValueError):
        work.directory = os.getcwd()
    # `os.umask` would change it for a moment, under other threads.
    with suppress(OSError):
        if match := re.search(rb"^Umask:\s*([0-7]+)", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            work.umask = int(match[1], 8)
    return work


def _replacing(name: str, convert: Callable[[Any], object]) -> _Setter:
    """For a field of the work that has a default, which an empty value replaces too."""
    return lambda message, value: setattr(message.work, name, convert(value))


_SUBMISSION: dict[str, _Setter] = {
    **{name: _field(name) for name in ("name", "no_requeue", "hold", "dry_run")},
    "array": _array,
    "each_line": _field("lines", _lines),
    "max_running": _max_running,
    "after": _after(pb.DEPENDENCY_KIND_SUCCESS),
    "after_any": _after(pb.DEPENDENCY_KIND_ANY),
    "after_failure": _after(pb.DEPENDENCY_KIND_FAILURE),
    "after_each": _after(pb.DEPENDENCY_KIND_EACH),
    "retries": _field("retries", units.count),
    "begin": _field("begin_unix_ms", _bookings._unix_ms),
    "wait": _wait,
    "wait_for_nodes": _field("wait.for_nodes"),
    "directory": _replacing("directory", _directory),
    "umask": _replacing("umask", units.count),
    "output": _field("work.output", os.fspath),
    "error": _field("work.error", os.fspath),
    "pin": _field("work.pin"),
    "warn": _warn,
    # `submission` reads the rest. They are here so that a misspelling of one gets its hint.
    **dict.fromkeys(["env", "inherit_env", *Request.__annotations__], lambda message, value: None),
}


def submission(command: Iterable[Word], script: str | bytes | None, keywords: Submission) -> pb.SubmitRequest:
    message = requests._build(pb.SubmitRequest(work=_own_place()), _SUBMISSION, keywords)
    if keywords.get("user") is not None:
        raise Invalid("a job runs as the Unix user that your credential proves; drop user")
    if not message.work.directory and keywords.get("directory") is None:
        raise Invalid("the current directory is deleted, or its name is not UTF-8; give directory")
    asked = {keyword: value for keyword, value in keywords.items() if keyword in Request.__annotations__}
    # The broker chooses a preemptible job's lease, which its node keeps.
    message.request.CopyFrom(requests.request(cast(Request, {"ttl": None, **asked}), message.dry_run).request)
    work = message.work
    with reading("command", command):
        work.command.extend(map(os.fspath, _several(command, "for a line that a shell reads, use script=")))
    with reading("script", script):
        if not isinstance(script, str | bytes | None):
            raise ValueError("expected the script's text; for a file, pass path.read_bytes()")
        work.script = script.encode() if isinstance(script, str) else script or b""
    work.environment = _environment(keywords.get("env") or {}, keywords.get("inherit_env") is not False)
    if (size := work.ByteSize()) > MAX_WORK_BYTES:
        raise Invalid(
            f"the command, script and environment have {size} bytes, and may have {MAX_WORK_BYTES}; "
            "put the data in a file"
        )
    return message
