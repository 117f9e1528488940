"""The program that runs a pickled call on a node. Its text travels in the job's script.

It must not import this package, which the node may lack. It prints the outcome in base64, as lines that begin
with a marker that is new for each call. A last line has a checksum.
"""

import base64
import os
import pickle
import sys
import traceback
import zlib
from collections.abc import Callable
from contextlib import suppress

# In base64 this takes 44 of the last 56 MiB of a log, which the node keeps.
MAX_OUTCOME_BYTES = 32 << 20
# A line is then below Linux's PIPE_BUF, so nothing that another thread or process prints can split it.
LINE_BYTES = 3000
RETURNED, RAISED, UNSENDABLE = "returned", "raised", "unsendable"


def marker(token: str) -> bytes:
    """It is not in the script, so a function may even print that."""
    return f"\nallotment-outcome-{token} ".encode()


def last_line(outcome: bytes) -> bytes:
    return f"end {len(outcome)} {zlib.crc32(outcome)}".encode()


def try_dumps(dumps: Callable[[object], bytes], value: object) -> bytes | None:
    with suppress(Exception):
        return dumps(value)
    return None


def describe(error: BaseException, dumps: Callable[[object], bytes]) -> object:
    """The exception, and its parts for when it cannot be pickled or built again as a whole."""
    arguments = [it if try_dumps(dumps, it) else repr(it) for it in error.args]
    attributes = {name: it for name, it in vars(error).items() if try_dumps(dumps, it)}
    parts = try_dumps(dumps, (type(error), tuple(arguments), attributes))
    return try_dumps(dumps, error), parts, "".join(traceback.format_exception(error))


def run(version: str, call: bytes) -> tuple[str, object]:
    dumps: Callable[[object], bytes] = pickle.dumps
    if version != (own := "{}.{}".format(*sys.version_info)):
        return UNSENDABLE, f"{sys.executable} on its node is Python {own}, and the call is for {version}"
    try:
        import cloudpickle
    except ImportError:
        return UNSENDABLE, f"{sys.executable} on its node lacks cloudpickle; install it, or give python="
    try:
        dumps = cloudpickle.dumps
        function, args, kwargs = pickle.loads(call)
        result = function(*args, **kwargs)
    except BaseException as error:
        return RAISED, describe(error, dumps)
    try:
        return RETURNED, dumps(result)
    except Exception as error:
        return UNSENDABLE, f"its result cannot be pickled: {error}"


def main(token: str, version: str, directories: list[str], path: list[str], call: str) -> None:
    # The function may close or redirect standard output, and may fork.
    log, pid = os.dup(1), os.getpid()
    for directory in directories:
        with suppress(OSError):
            os.chdir(os.path.expanduser(directory))
            os.environ["PWD"] = os.getcwd()
            break
    sys.path[:0] = path
    kind, value = run(version, base64.b64decode(call))
    if os.getpid() != pid:
        os._exit(0)
    if kind == RAISED and isinstance(value, tuple):
        with suppress(Exception):
            print(value[-1], end="", file=sys.stderr)
    # The oldest protocol that every supported Python reads, in case the two differ.
    outcome = pickle.dumps((kind, value), 4)
    if len(outcome) > MAX_OUTCOME_BYTES:
        what = "result" if kind == RETURNED else "exception"
        why = f"its {what} takes {len(outcome)} bytes, and may take {MAX_OUTCOME_BYTES}; write it to a file"
        kind, outcome = UNSENDABLE, pickle.dumps((UNSENDABLE, why), 4)
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    os.set_blocking(log, True)
    for at in range(0, len(outcome), LINE_BYTES):
        os.write(log, marker(token) + base64.b64encode(outcome[at : at + LINE_BYTES]) + b"\n")
    os.write(log, marker(token) + last_line(outcome) + b"\n")
    # So that the job counts as failed, and is tried again if it has retries.
    sys.exit(kind != RETURNED)
