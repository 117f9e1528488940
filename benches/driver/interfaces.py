"""Times everyday calls by command, from Python and as JSON. `measure acquire` runs it beside a cluster."""

import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection
from string import Template
from typing import NamedTuple

from allotment import Client

from .process import Failure, Figures
from .slurm import wait_for

RUNS = 5
# A call is not repeated once its runs have taken this long.
ENOUGH_SECONDS = 0.7
CAP_SECONDS = 15
# All that this module takes is this tenant's, and is given back for the audit that `measure` makes.
TENANT = "lab"
REQUEST = {"cpuMillis": 1000, "tenant": TENANT}
# Of the pending jobs.
SHAPES = 16
BOOKINGS = 10


class Sample(NamedTuple):
    """Each run has its own, so that a call that changes something is never a mere repeat."""

    NODE: str
    ID: str
    JOB: int


class Row(NamedTuple):
    """In the command and the body, $NAME stands for a field of the sample."""

    command: str
    python: Callable[[Client, Sample], object] | None = None
    method: str | None = None
    body: Figures | None = None
    # Whether its output grows with the number of nodes or allocations.
    grows: bool = False


OPERATOR, LAUNCHER, JOBS = (f"/allot.v1.{it}Service/" for it in ("Operator", "Launcher", "Job"))
ROWS = [
    Row("status", lambda c, _: c.status(), OPERATOR + "GetStatus"),
    Row("nodes", lambda c, _: c.nodes(), OPERATOR + "ListNodes", grows=True),
    Row("nodes $NODE", lambda c, s: c.node(s.NODE), OPERATOR + "GetNode", {"node": "$NODE"}),
    Row(
        "nodes --select rack=r1",
        lambda c, _: c.nodes(selector="rack=r1"),
        OPERATOR + "ListNodes",
        {"selector": "rack=r1"},
    ),
    Row(
        "nodes --state lost",
        lambda c, _: c.nodes(state="lost"),
        OPERATOR + "ListNodes",
        {"state": "NODE_STATE_LOST"},
    ),
    Row("allocations", lambda c, _: c.allocations(), OPERATOR + "ListAllocations", grows=True),
    Row("allocations $ID", lambda c, s: c.allocation(s.ID), LAUNCHER + "GetAllocation", {"id": "$ID"}),
    Row(
        "allocations --node $NODE",
        lambda c, s: c.allocations(nodes=s.NODE),
        OPERATOR + "ListAllocations",
        {"filter": {"nodes": ["$NODE"]}},
    ),
    Row(
        f"allocations --tenant {TENANT}",
        lambda c, _: c.allocations(tenant=TENANT),
        OPERATOR + "ListAllocations",
        {"filter": {"tenant": TENANT}},
    ),
    Row("allocations --ended"),
    Row("queue", lambda c, _: c.queue(), OPERATOR + "ListQueue"),
    Row("demand", lambda c, _: c.demand(), OPERATOR + "GetDemand"),
    Row(
        "request --dry-run",
        lambda c, _: c.dry_run(cpus=1),
        LAUNCHER + "RequestResources",
        {"request": REQUEST, "dryRun": True},
    ),
    Row(
        f"request --tenant {TENANT}",
        lambda c, _: c.request(cpus=1, tenant=TENANT),
        LAUNCHER + "RequestResources",
        {"request": REQUEST},
    ),
    Row("renew $ID", lambda c, s: c.renew(s.ID), LAUNCHER + "Renew", {"ids": ["$ID"]}),
    Row("release $ID", lambda c, s: c.release(s.ID), LAUNCHER + "Release", {"id": "$ID"}),
    Row(
        "submit --wait-for-nodes -- true",
        lambda c, _: c.submit_job(["true"], wait_for_nodes=True),
        JOBS + "Submit",
        {"request": REQUEST, "work": {"command": ["true"], "directory": "/"}, "wait": {"forNodes": True}},
    ),
    Row("jobs", lambda c, _: c.jobs(), JOBS + "ListJobs"),
    Row("jobs $JOB", lambda c, s: c.job(s.JOB), JOBS + "GetJob", {"id": "$JOB"}),
    Row(
        "cancel $JOB",
        lambda c, s: c.cancel_job(s.JOB),
        JOBS + "ChangeJob",
        {"id": "$JOB", "action": "JOB_ACTION_CANCEL"},
    ),
    Row("usage", lambda c, _: c.usage(), OPERATOR + "GetUsage"),
    Row("quota list", lambda c, _: c.tenants(), OPERATOR + "ListTenants"),
    Row("pool list", lambda c, _: c.pools(), OPERATOR + "ListPools"),
    Row("bookings", lambda c, _: c.bookings(), OPERATOR + "ListBookings"),
    Row(
        "watch --no-follow --snapshot --node $NODE",
        lambda c, s: list(c.watch(follow=False, snapshot=True, nodes=s.NODE)),
        OPERATOR + "Watch",
        {"noFollow": True, "snapshot": True, "filter": {"nodes": ["$NODE"]}},
    ),
    Row("drain $NODE", lambda c, s: c.drain(s.NODE), OPERATOR + "Drain", {"node": "$NODE"}),
    Row("undrain $NODE", lambda c, s: c.undrain(s.NODE), OPERATOR + "Undrain", {"node": "$NODE"}),
]


class Overdue(BaseException):
    """No client may take this for a failure that is worth another try."""


def _interrupt(*_: object) -> None:
    raise Overdue


def _command(allot: str, words: str, sample: Sample) -> None:
    # No pipe or process group, whose cost would be a good part of a short command's.
    command = [allot, *Template(words).substitute(sample._asdict()).split()]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)


def _http(path: str, body: str | None = None) -> bytes:
    with closing(HTTPConnection(os.environ["ALLOT_BROKER"].removeprefix("http://"))) as connection:
        connection.request("POST" if body else "GET", path, body, {"content-type": "application/json"})
        response = connection.getresponse()
        answer = response.read()
    if response.status != 200 or not answer:
        raise Failure(f"{path} answered {response.status}: {answer[:200]!r}")
    return answer


def _json(method: str, body: Figures, sample: Sample) -> None:
    """Fetches every page, and parses only its token."""
    while True:
        answer = _http(method, Template(json.dumps(body)).substitute(sample._asdict()))
        if not (token := re.search(rb'"nextPageToken": ?("[^"]+")', answer)):
            return
        body = body | {"pageToken": json.loads(token[1])}


def _node(number: int) -> str:
    return f"bench-{number:06}"


def _time(client: Client, first_node: int, call: Callable[[Sample], object]) -> Figures:
    times: list[float] = []
    while len(times) < RUNS and sum(times) < ENOUGH_SECONDS:
        lease, job = (
            client.request(cpus=1, ttl="1h", tenant=TENANT),
            client.submit_job(["true"], wait_for_nodes=True),
        )
        sample, start = Sample(_node(first_node + len(times)), lease.id, job.id), time.perf_counter()
        try:
            signal.alarm(CAP_SECONDS)
            call(sample)
            times.append(time.perf_counter() - start)
        except Overdue:
            return {"over_seconds": CAP_SECONDS}
        # One call that fails must not cost the others their figures.
        except Exception as error:
            return {"error": str(error)}
        finally:
            signal.alarm(0)
            client.release(lease.id)
            client.cancel_job(job)
    return {"ms": round(1000 * statistics.median(times), 3)}


def _populate(client: Client, waiters: ThreadPoolExecutor, waiting: int, jobs: int) -> None:
    client.set_pool("licences", 100)
    client.set_quota(TENANT, cpus=100_000)
    for number in range(BOOKINGS):
        client.book(f"course{number}", start=timedelta(days=1), length="1h", cpus=8, tenant=TENANT)
    for number in range(jobs):
        client.submit_job(["true"], cpus=1 + number % SHAPES, wait_for_nodes=True)
    # Each waits for the whole of a node that is in use.
    busy = [node.name for node in client.nodes(selector="rack=r0") if node.allocations]
    for number in range(waiting):
        selector = f"name={busy[number % len(busy)]}"
        waiters.submit(client.request, wait=True, exclusive=True, selector=selector, tenant="blocked")
    wait_for("the queue", lambda: len(client.queue(tenant="blocked")) == waiting)


def _measure(allot: str, waiting: int, jobs: int) -> Figures:
    signal.signal(signal.SIGALRM, _interrupt)
    # Closing the client ends the waits.
    with ThreadPoolExecutor(waiting) as waiters, Client() as client:
        status = client.status()
        _populate(client, waiters, waiting, jobs)
        rows = []
        for row in ROWS:
            calls = {
                "command": partial(_command, allot, row.command),
                "python": partial(row.python, client) if row.python else None,
                "http": partial(_json, row.method, row.body or {}) if row.method else None,
            }
            taken = {way: _time(client, RUNS * nth, it) for nth, (way, it) in enumerate(calls.items()) if it}
            rows.append({"call": f"allot {row.command.replace('$', '')}", "grows": row.grows, **taken})
        metrics = _time(client, 0, lambda _: _http("/metrics"))
        rows.append({"call": "GET /metrics", "grows": False, "http": metrics})
        for allocation in client.allocations(tenant=TENANT):
            client.release(allocation.id)
    return {"allocations": status.allocations, "rows": rows}


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], *map(int, sys.argv[2:]))))
