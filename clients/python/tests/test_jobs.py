"""Submitting jobs to a real agent, following them, and changing them."""

import asyncio
import os
import re
import signal
from datetime import timedelta

import pytest

import allotment
from allotment import _submissions, pb
from harness import PACKAGE, PATIENCE, USER, until

GATED = "echo one; until [ -e gate ]; do sleep 0.05; done; echo two"


def built(command=("true",), script=None, **keywords):
    return _submissions.submission(command, script, keywords)


async def printed(client, job, *args, **keywords):
    async with client.log(job, *args, **keywords) as log:
        return (await log.read()).decode()


async def ended(client, job):
    return pb.JobState.Name((await client.wait_for_job(job, PATIENCE)).state).removeprefix("JOB_STATE_")


@pytest.mark.parametrize(
    ("array", "ranges"),
    [
        (range(10_000_000), [(0, 9_999_999, 1)]),
        (range(9, 0, -4), [(1, 9, 4)]),
        ([7, *range(5000, 10, -1), range(8, 10)], [(7, 9, 1), (11, 5000, 1)]),
        ("0-99:10, 200%4", [(0, 90, 10), (200, 200, 1)]),
    ],
)
def test_an_array_becomes_few_ranges(array, ranges):
    assert [(it.first, it.last, it.step) for it in built(array=array).array] == ranges


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"command": "echo hi"}, "use script="),
        ({"script": PACKAGE}, "read_bytes"),
        ({"script": "#" * (2 << 20)}, "may have 2097152"),
        ({"array": 5}, "range(5)"),
        ({"array": range(0)}, "empty"),
        ({"array": "9-1"}, "empty"),
        ({"array": [-1]}, "negative"),
        ({"array": "0-9%2", "max_running": 3}, "drop one"),
        ({"each_line": []}, "there are none"),
        ({"each_line": "a\nb"}, "splitlines"),
        ({"user": "bob"}, "drop user"),
        ({"wait": False}, "always waits"),
        ({"after": "17"}, "whole number"),
        ({"warn": ("NOPE", 5)}, "such as 'USR1'"),
        ({"env": {"A": 1}}, "strings or None"),
    ],
)
def test_doubtful_submissions_are_refused(keywords, cause):
    with pytest.raises(allotment.Invalid, match=re.escape(cause)):
        built(**keywords)


def test_a_deleted_directory_is_not_taken_for_the_home(tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    with pytest.raises(allotment.Invalid, match="give directory"):
        built()
    assert built(directory="/").work.directory == "/"


def test_keywords_reach_the_message(monkeypatch):
    monkeypatch.setenv("ALLOT_TOKEN", "secret")
    assert b"secret" not in built().SerializeToString()
    assert built().request.key != built().request.key
    assert not built(preemptible=True).request.HasField("ttl_ms")
    assert built(preemptible=True, ttl="5m").request.ttl_ms == 300_000
    message = built(
        warn=("usr1", "2m"),
        wait=3,
        wait_for_nodes=True,
        inherit_env=False,
        env={"A": "1"},
        directory="",
        umask=0,
        after=1,
        after_each=[pb.Job(id=2)],
    )
    warning = {"warning_signal": signal.SIGUSR1, "warning_ahead_ms": 120_000}
    assert message.work == pb.Work(command=["true"], environment=b"A=1\0", umask=0, **warning)
    assert message.wait == pb.Wait(timeout_ms=3000, for_nodes=True)
    kinds = [(1, pb.DEPENDENCY_KIND_SUCCESS), (2, pb.DEPENDENCY_KIND_EACH)]
    assert [(it.job, it.kind) for it in message.dependencies] == kinds
    with pytest.raises(TypeError, match="did you mean 'retries'"):
        built(retrys=1)


async def test_a_job_starts_where_and_as_its_submitter_is(runner, client, tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT", "a b")
    monkeypatch.setenv("DROPPED", "c")
    script = 'echo "$1,$KEPT,$DROPPED,$ADDED,$ALLOT_TOKEN,$(pwd),$(umask)"; echo error >&2; exit 3'
    before = os.umask(0o027)
    try:
        job = await client.submit_job(["x"], script=script, env={"ADDED": "d", "DROPPED": None}, output="%j")
    finally:
        os.umask(before)
    assert (job.user, await ended(client, job)) == (USER, "FAILED")
    expected = f"x,a b,,d,,{tmp_path},0027\nerror\n"
    assert await printed(client, job) == (tmp_path / str(job.id)).read_text() == expected
    assert await printed(client, job.id, offset=len(expected) - 3) == "or\n"
    assert (await client.task(job)).exit_code == 3
    assert (await client.wait_for_job(job, 0)).id == job.id
    assert await client.jobs() == await client.jobs(states="succeeded") == []
    for keywords in [{"all": True, "own": True}, {"states": "failed"}, {"since": timedelta(hours=1)}]:
        assert [it.id for it in await client.jobs(**keywords)] == [job.id]


async def test_arrays_depend_on_each_other_and_are_tried_again(runner, client, tmp_path):
    first = await client.submit_job(script='[ -e "$ALLOT_TASK_LINE" ]', each_line=[".", "late"], retries=1)
    rescue = await client.submit_job(["touch", tmp_path / "late"], after_failure=first)
    assert await ended(client, rescue) == "SUCCEEDED"
    [failed] = (await client.job(first, states="failed")).tasks
    assert (failed.index, failed.line, failed.attempts) == (1, "late", 2)
    assert (await client.retry_job(first, 1)).tasks == 1
    assert await ended(client, first) == "SUCCEEDED"


async def test_a_launcher_does_not_adopt_a_job(runner, client):
    job = await client.submit_job(script=GATED, tags={"launcher": "me"})
    await until(lambda: client.allocations(tags={"launcher": "me"}))
    assert await client.adopt_all(tags={"launcher": "me"}) == []
    await client.cancel_job(job)
    assert await ended(client, job) == "CANCELLED"


async def test_tasks_come_in_pages(runner, client):
    job = await client.submit_job(["true"], array=range(2500), hold=True)
    whole = await client.job(job, max_tasks=None)
    assert ([it.index for it in whole.tasks], whole.work.command) == ([*range(2500)], ["true"])
    first = await client.job(job, max_tasks=1200)
    rest = await client.job(job, max_tasks=2000, page_token=first.next_page_token)
    assert (len(first.tasks), [*first.tasks, *rest.tasks], rest.next_page_token) == (1200, whole.tasks, "")


async def test_a_job_is_found_given_a_walltime_and_requeued(runner, client):
    job = await client.submit_job(["true"], name="wanted", hold=True)
    await client.submit_job(["true"], hold=True)
    for keywords in [{"ids": [job]}, {"names": "wanted"}, {"search": "WANT"}]:
        assert await client.jobs(**keywords) == [job]
    await client.set_job_walltime(job, "1h")
    assert (await client.job(job)).request.walltime_ms == 3_600_000
    await client.cancel_job(job)
    assert (await client.requeue_task(job)).job.state == pb.JOB_STATE_PENDING


async def test_a_job_is_held_resumed_signalled_and_cancelled(runner, client):
    script = "trap 'echo got' USR1; echo up; while :; do sleep 0.05; done 2>/dev/null"
    async with client.watch(types=["job_held", "attempt_started", "job_ended"]) as watcher:
        job = await client.submit_job(script=script, cpus=4, hold=True)
        with pytest.raises(allotment.NoLogOrStep):
            await printed(client, job)
        async with client.log(job, follow=True) as log:
            with pytest.raises(TimeoutError):
                await log.next(0.1)
            await client.resume_job(job)
            assert ((await log.next(PATIENCE)).data, log.attempt, log.offset) == (b"up\n", 1, 3)
            behind = await client.submit_job(["true"])
            assert [it.job_id for it in await client.allocations()] == [job.id]
            assert [it.job_id for it in await client.queue()] == [behind.id]
            assert (await client.hold_job(behind)).job.held
            with pytest.raises(TimeoutError):
                await client.wait_for_job(job, 0.1)
            assert (await client.signal_job(job, signal="USR1")).tasks == 1
            assert (await log.next(PATIENCE)).data == b"got\n"
            await client.cancel_job(job)
            assert await log.read() == b""
        assert await ended(client, job) == "CANCELLED"
        events = [await watcher.next(PATIENCE) for _ in range(4)]
        assert [it.job.id for it in events] == [job.id, job.id, behind.id, job.id]
        assert events[-1].job.state == pb.JOB_STATE_CANCELLED


async def test_waits_and_logs_outlast_the_broker_and_the_agent(runner, broker, connect, tmp_path):
    job = await connect().submit_job(script=GATED)
    client = connect(timeout=1)
    async with client.log(job, follow=True) as log:
        assert (await log.next(PATIENCE)).data == b"one\n"
        waiting, reading = asyncio.ensure_future(ended(client, job)), asyncio.ensure_future(log.read())
        broker.kill()
        runner.kill()
        await asyncio.sleep(1.5)
        (tmp_path / "gate").touch()
        await asyncio.to_thread(broker.start)
        await asyncio.to_thread(runner.start)
        assert (await waiting, await reading) == ("SUCCEEDED", b"two\n")


async def test_a_node_that_is_away_is_not_taken_for_the_broker(runner, broker, connect, refusing, caplog):
    client = connect([broker.address, refusing], timeout=1)
    job = await client.submit_job(script="echo one")
    await ended(client, job)
    runner.kill()
    with caplog.at_level("DEBUG", "allotment"), pytest.raises(allotment.NodeAway, match="n1"):
        await printed(client, job)
    assert refusing not in caplog.text


async def test_a_log_keeps_to_its_attempt(runner, client):
    job = await client.submit_job(script="echo attempt $ALLOT_ATTEMPT; exit 1")
    await ended(client, job)
    async with client.log(job) as log:
        await client.retry_job(job)
        await ended(client, job)
        assert [piece.data async for piece in log] == [b"attempt 1\n"]
    assert await printed(client, job) == await printed(client, job, attempt=2) == "attempt 2\n"


async def test_a_lost_reply_submits_and_retries_once(relay, runner, connect):
    client = connect(relay.address)
    relay.lose_first_reply()
    job = await client.submit_job(["false"])
    await ended(client, job)
    assert len(relay.sent("Submit", pb.SubmitRequest)) == 2 and len(await client.jobs(all=True)) == 1
    relay.lose_first_reply()
    await client.retry_job(job)
    one, other = relay.sent("ChangeJob", pb.ChangeJobRequest)
    assert one == other and one.key
    await until(lambda: client.jobs(states="failed"))


async def test_refusals_have_their_classes(runner, broker, client, connect):
    assert (await client.submit_job(["true"], dry_run=True)).id == 0
    with pytest.raises(allotment.Never):
        await client.submit_job(["true"], cpus=5)
    with pytest.raises(allotment.Never, match="selector"):
        await client.submit_job(["true"], pin=True)
    with pytest.raises(allotment.Invalid, match="warning_signal"):
        await client.submit_job(["true"], warn=("RTMIN", "1m"))
    with pytest.raises(allotment.Invalid, match="neither a command nor a script"):
        await client.submit_job()
    with pytest.raises(allotment.PermissionDenied, match="proves no Unix user"):
        await connect(token=broker.token("anon", "--role", "launcher")).submit_job(["true"])
    for call in [client.job, client.task, client.wait_for_job, client.cancel_job, client.log]:
        with pytest.raises(allotment.UnknownJob):
            await call(99)
    await client.submit_job(["true"], key="mine")
    with pytest.raises(allotment.KeyConflict):
        await client.submit_job(["false"], key="mine")


def test_the_example_runs(runner, spawn):
    expected = "2 tasks succeeded\nhello, ann\nhello, bo\n[0, 1, 4, 9]\n"
    assert spawn(PACKAGE / "examples/jobs.py").communicate() == (expected, "")
