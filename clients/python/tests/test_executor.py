"""Functions as jobs, on a real agent. Those that are sent are local, so they are pickled by value."""

import asyncio
import base64
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait

import pytest

import allotment
from allotment import JobExecutor, JobFailed, _calls, _remote, _watch, pb
from allotment._tracker import Tracker
from harness import PATIENCE


@pytest.fixture
def client(runner):
    with allotment.Client() as client:
        yield client


@pytest.fixture
def executors(client):
    made = []

    def make(of=client, **keywords):
        made.append(JobExecutor(of, **keywords))
        return made[-1]

    yield make
    for executor in made:
        executor.shutdown(cancel_futures=True)


def started(client, future):
    with client.log(future.job_id, follow=True) as log:
        log.next(PATIENCE)


def test_results_come_back_and_each_call_gets_the_request(client, tmp_path):
    with JobExecutor(cpus=2, tags={"run": "7"}) as executor:
        future = executor.submit(lambda a, *, fn: (a + fn, os.getcwd(), os.environ["ALLOT_JOB"]), 1, fn=2)
        assert list(executor.map(pow, [2, 3, 4], [5, 2, 1])) == [32, 9, 4]
        assert list(executor.map(lambda n: -n, range(7), chunksize=3)) == [-n for n in range(7)]
    assert future.result(0) == (3, str(tmp_path), str(future.job_id))
    job = client.job(future.job_id)
    assert (job.job.name, job.job.tags["run"], len(client.jobs(all=True))) == ("lambda", "7", 7)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_nothing_that_a_function_prints_disturbs_its_result(executors):
    def noisy():
        def chatter():
            while True:
                os.write(2, b"x" * 100)
                time.sleep(0.0001)

        for _ in range(70):
            sys.stdout.buffer.write(os.urandom(1 << 20))
        print("\nallotment-outcome-0 end 0 0\nunfinished", end="", flush=True)
        threading.Thread(target=chatter, daemon=True).start()
        os.close(1)
        return bytes(range(256)) * 120_000

    assert executors().submit(noisy).result(100) == bytes(range(256)) * 120_000


def test_an_outcome_is_found_however_the_log_is_cut():
    outcome = pickle.dumps(("returned", 1))
    lines = [base64.b64encode(outcome), _remote.last_line(outcome)]
    text = b"noise".join([b"", *(_remote.marker("t") + line + b"\n" for line in lines), b""])
    for size in range(1, len(text)):
        scanner = _calls.Scanner("t")
        for at in range(0, len(text), size):
            scanner.feed(text[at : at + size])
        assert scanner.outcome() == ("returned", 1)
    scanner = _calls.Scanner("t")
    scanner.feed(text[10:])
    assert scanner.outcome() is None


def test_exceptions_keep_their_type_and_their_traceback(executors):
    class Awkward(Exception):
        def __init__(self, one, other):
            super().__init__(f"{one} and {other}")
            self.one, self.lock = one, threading.Lock()

    def deep_down():
        raise Awkward(1, 2)

    executor = executors()
    futures = [executor.submit(deep_down), executor.submit(open, "missing"), executor.submit(sys.exit, 4)]
    awkward, missing, exited = (future.exception(PATIENCE) for future in futures)
    assert (type(awkward), str(awkward), awkward.one) == (Awkward, "1 and 2", 1)
    assert isinstance(awkward.__cause__, allotment.RemoteTraceback) and "deep_down" in str(awkward.__cause__)
    assert (type(missing), missing.filename, exited.code) == (FileNotFoundError, "missing", 4)


def test_a_job_that_gives_no_result_says_why(executors, tmp_path):
    (tmp_path / "bare").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (tmp_path / "bare").chmod(0o755)
    usual = executors()
    cases = {
        "killed by signal 9": usual.submit(lambda: os.kill(os.getpid(), signal.SIGKILL)),
        "exited with status 7": usual.submit(os._exit, 7),
        "without a whole result": usual.submit(os._exit, 0),
        "result cannot be pickled": usual.submit(lambda: threading.Lock()),
        "may take 33554432": usual.submit(bytes, 33 << 20),
        "timed out": executors(walltime=0.5).submit(time.sleep, 100),
        "could not start.*cannot enter": executors(directory=tmp_path / "missing").submit(int),
        "(?s)status 127.*no-python": executors(python="no-python").submit(int),
        "lacks cloudpickle": executors(python=str(tmp_path / "bare")).submit(int),
    }
    for cause, future in cases.items():
        with pytest.raises(JobFailed, match=cause) as caught:
            future.result(PATIENCE)
        assert pickle.loads(pickle.dumps(caught.value)).job_id == future.job_id
    assert cases["timed out"].exception().task.state == pb.JOB_STATE_TIMED_OUT


def test_what_cannot_be_a_job_is_refused_at_once(executors, monkeypatch):
    assert executors().submit(len, bytes(1400 << 10)).result(PATIENCE) == 1400 << 10
    with pytest.raises(allotment.Invalid, match=r"when pickled.*may have 2097152"):
        executors().submit(len, bytes(2 << 20))
    with pytest.raises(allotment.Never):
        executors(gpus=1).submit(int)
    with pytest.raises(allotment.Invalid, match="array does not go with an executor"):
        executors(array=range(2))
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ImportError, match="needs cloudpickle"):
        executors()


def test_a_node_needs_neither_the_directory_nor_the_interpreter_of_the_caller(
    executors, tmp_path, monkeypatch
):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    executor = executors(env={"HOME": str(tmp_path), "PATH": os.path.dirname(sys.executable)})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gone").rmdir()
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone/python"))
    assert executor.submit(os.getcwd).result(PATIENCE) == str(tmp_path)


def test_a_call_is_tried_again_and_a_callback_may_submit(executors):
    executor, later, called = executors(retries=2), [], threading.Event()
    future = executor.submit(lambda: 6 // (int(os.environ["ALLOT_ATTEMPT"]) // 3))
    future.add_done_callback(lambda it: (later.append(executor.submit(str, it.result())), called.set()))
    assert called.wait(PATIENCE) and later[0].result(PATIENCE) == "6"


def test_cancelling_cancels_the_jobs(client, executors):
    executor = executors(cpus=4)
    futures = [executor.submit(lambda: (print(flush=True), time.sleep(100))) for _ in range(4)]
    started(client, futures[0])
    client.cancel_job(futures[3].job_id)
    with pytest.raises(JobFailed, match="was cancelled"):
        futures[3].result(PATIENCE)
    assert futures[0].cancel() and wait(futures[:1], 0).done
    started(client, futures[1])
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures[:3])
    assert {client.wait_for_job(it.job_id, PATIENCE).state for it in futures} == {pb.JOB_STATE_CANCELLED}


def test_pending_futures_cost_no_threads_and_no_calls(relay, client, executors):
    with allotment.Client(relay.address) as relayed:
        executor = executors(relayed, hold=True, inherit_env=False)
        futures = [executor.submit(abs, -n) for n in range(600)]
        relay.calls.clear()
        time.sleep(1.5)
        assert relay.calls == [] and threading.active_count() < 50
        client.resume_job(futures[123].job_id)
        assert futures[123].result(PATIENCE) == 123
        executor.shutdown(cancel_futures=True)
    assert client.jobs() == []


def test_a_job_may_end_before_its_submission_is_answered(relay, client, executors):
    relay.on_reply = lambda name, context: name == "Submit" and (client.wait_for_job(1), time.sleep(0.2))
    with allotment.Client(relay.address) as relayed:
        assert executors(relayed).submit(int, "5").result(PATIENCE) == 5


def test_a_future_waits_for_the_node_that_has_its_result(runner, executors, monkeypatch):
    scan, refusals = Tracker._scan, []

    async def scan_without_the_agent(*args):
        if not refusals:
            runner.kill()
        try:
            return await scan(*args)
        except allotment.NodeAway as error:
            refusals.append(error)
            await asyncio.to_thread(runner.start)
            raise

    monkeypatch.setattr(Tracker, "_scan", scan_without_the_agent)
    assert (executors().submit(int, "5").result(PATIENCE), len(refusals)) == (5, 1)


def test_futures_outlast_the_broker_and_the_agent(broker, runner, client, executors, tmp_path):
    gate = "echo; until [ -e gate ]; do sleep 0.05; done"
    future = executors().submit(subprocess.call, gate, shell=True)
    started(client, future)
    broker.kill()
    runner.kill()
    (tmp_path / "gate").touch()
    broker.start()
    runner.start()
    assert future.result(PATIENCE) == 0


def test_an_ending_is_found_although_its_event_is_gone(executors, monkeypatch):
    real = _watch.AsyncWatcher.next

    async def lose_one(watcher):
        await real(watcher)
        monkeypatch.setattr(_watch.AsyncWatcher, "next", real)
        raise allotment.SeqGone("the event is no longer kept")

    monkeypatch.setattr(_watch.AsyncWatcher, "next", lose_one)
    assert executors().submit(int, "5").result(PATIENCE) == 5


def test_closing_the_client_fails_its_futures(executors):
    with allotment.Client() as client:
        future = executors(client, hold=True).submit(int)
    assert isinstance(future.exception(PATIENCE), allotment.Closed)


def test_a_program_waits_for_its_futures_and_an_interrupt_cancels_them(client, spawn):
    leaves = "import allotment as a; f = a.JobExecutor().submit(abs, -3); "
    leaves += "f.add_done_callback(lambda f: print(f.result()))"
    assert spawn("-c", leaves).communicate() == ("3\n", "")
    holds = (
        "import allotment as a\nwith a.JobExecutor(hold=True) as e: f = e.submit(int); print(); f.result()"
    )
    process = spawn("-c", holds)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate()[1] and client.jobs() == []
