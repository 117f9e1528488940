"""A function call as a job's script, and its outcome in the task's log. `_remote` is the other end."""

import base64
import functools
import inspect
import pickle
import shlex
import sys
from contextlib import suppress
from typing import Any

from allotment import _remote, pb
from allotment._errors import JobFailed

# The shell reads only the script's first line, and Python the rest. Run as a file, the script would put the
# node's temporary directory, to which anybody may write, on `sys.path`.
_LOADER = "import sys; exec(compile(open(sys.argv.pop(), 'rb').read().partition(b'\\n')[2], '<job>', 'exec'))"
# Of a log's end, for the message about a task that gave no outcome.
_TAIL_BYTES = 1000


class RemoteTraceback(Exception):
    """The `__cause__` of an exception that a function raised on a node. Its text is the traceback there."""


@functools.cache
def _program() -> str:
    return inspect.getsource(_remote)


def script(call: bytes, token: str, python: str | None, directories: list[str]) -> bytes:
    """Without `python`, it runs this interpreter, with this `sys.path`, if the node has it."""
    run = f'-c {shlex.quote(_LOADER)} "$0"'
    if python is None:
        own = shlex.quote(sys.executable)
        start, path = f"[ -x {own} ] && exec {own} {run}; exec python3 {run}", [*map(str, sys.path)]
    else:
        start, path = f"exec {shlex.quote(python)} {run}", []
    version = "{}.{}".format(*sys.version_info)
    arguments = (token, version, directories, path, base64.b64encode(call).decode())
    return f"{start}\n{_program()}\nmain{arguments!a}\n".encode()


class Scanner:
    """Picks the lines of an outcome from a log, and keeps little else."""

    def __init__(self, token: str) -> None:
        self._marker = _remote.marker(token)
        self._unread = b""
        self._lines: list[bytes] = []
        self.tail = b""

    def feed(self, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]
        text, at = self._unread + data, 0
        while (start := text.find(self._marker, at)) >= 0:
            body = start + len(self._marker)
            if (at := text.find(b"\n", body)) < 0:
                self._unread = text[start:]
                return
            self._lines.append(text[body:at])
        self._unread = text[max(at, len(text) - len(self._marker)) :]

    @property
    def has_lines(self) -> bool:
        return bool(self._lines)

    def outcome(self) -> tuple[str, Any] | None:
        """None unless it is whole."""
        with suppress(ValueError):
            outcome = b"".join(map(base64.b64decode, self._lines[:-1]))
            if self._lines[-1:] == [_remote.last_line(outcome)]:
                kind, value = pickle.loads(outcome)
                return kind, value
        return None


def has_outcome(task: pb.Task) -> bool:
    """Whether the task ran, and ended by itself, so that its log is worth reading."""
    if task.state not in (pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_FAILED) or not task.history:
        return False
    return task.history[-1].ending.HasField("exit_code") or task.history[-1].ending.HasField("signal")


def result(id: int, task: pb.Task, log: Scanner) -> Any:
    """What the function returned. Raises what it raised, or `JobFailed`."""
    if (outcome := log.outcome()) is None:
        raise JobFailed(f"job {id} {_ending(task, log)}", id, task)
    kind, value = outcome
    if kind == _remote.UNSENDABLE:
        raise JobFailed(f"job {id} failed: {value}", id, task)
    if kind == _remote.RAISED:
        whole, parts, trace = value
        unknown = f"job {id} raised an exception that cannot be unpickled here: {trace.splitlines()[-1]}"
        cause = RemoteTraceback(f"in job {id} on {task.node}:\n{trace.rstrip()}")
        error = _exception(whole, parts)
        raise (JobFailed(unknown, id, task) if error is None else error) from cause
    try:
        return pickle.loads(value)
    except Exception as error:
        raise JobFailed(f"the result of job {id} cannot be unpickled here: {error!r}", id, task) from error


def _exception(whole: bytes | None, parts: bytes | None) -> BaseException | None:
    # Pickle calls the class with `args`, which fails for many that have a constructor of their own.
    with suppress(Exception):
        if whole and isinstance(error := pickle.loads(whole), BaseException):
            return error
    with suppress(Exception):
        kind, args, attributes = pickle.loads(parts or b"")
        bare: BaseException = kind.__new__(kind)
        bare.args = args
        vars(bare).update(attributes)
        return bare
    return None


def _ending(task: pb.Task, log: Scanner) -> str:
    ending = task.history[-1].ending if task.history else pb.Ending()
    if log.has_lines or task.state == pb.JOB_STATE_SUCCEEDED:
        what = "ended without a whole result in its log"
    elif task.state != pb.JOB_STATE_FAILED:
        what = {
            pb.JOB_STATE_CANCELLED: "was cancelled",
            pb.JOB_STATE_TIMED_OUT: "timed out",
            pb.JOB_STATE_OUT_OF_MEMORY: "ran out of memory",
            pb.JOB_STATE_PREEMPTED: "was preempted",
            pb.JOB_STATE_NODE_FAILED: "lost its node",
        }.get(task.state, "ended")
    elif ending.HasField("signal"):
        what = f"was killed by signal {ending.signal}"
    elif ending.HasField("exit_code"):
        what = f"exited with status {ending.exit_code} before its function returned"
    else:
        what = "could not start"
    reason, tail = ending.reason or task.reason, log.tail.decode(errors="replace").strip()
    return "".join(
        [
            what,
            f" (on {task.node})" if task.node else "",
            f": {reason}" if reason else "",
            f"; its log ends with:\n{tail}" if tail and not log.has_lines else "",
        ]
    )
