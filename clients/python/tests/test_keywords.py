"""Units, keywords and addresses, which need no broker."""

import inspect
import pickle
import re
from datetime import timedelta

import pytest

import allotment
from allotment import Invalid, _brokers, _requests, _retry, _submissions, pb
from harness import GIB

HOUR = 3_600_000


def built(**keywords):
    return _requests.request(keywords).request


@pytest.mark.parametrize(
    ("keyword", "field", "expected", "values"),
    [
        ("memory", "memory_bytes", GIB, [GIB, 2.0**30, "1G", "1g", "1GB", "1Gi", " 1.0 gib ", "1024M"]),
        ("memory", "memory_bytes", 103, ["0.1K", "103B"]),
        ("memory", "memory_bytes", 0, [0, "0", None]),
        ("scratch", "scratch_bytes", (1 << 53) + 1, ["9007199254740993B", (1 << 53) + 1]),
        ("cpus", "cpu_millis", 300, [0.3, 3 * 0.1, ".3", "300m"]),
        ("cpus", "max_cpu_millis", 8000, [(2, 8), "2-8", ["500m", "8"]]),
        ("bandwidth", "bandwidth_mbps", 10_000, [10_000, "10G", "10Gbps", "10 gbit/s", "0.01Tb/s"]),
        ("ttl", "ttl_ms", 1.5 * HOUR, [5400, timedelta(minutes=90), "1h30m", "1.5h", "01:30:00", "PT90M"]),
        ("ttl", "ttl_ms", 51 * HOUR, ["2-03", "2-3:00", "2-03:00:00", "2 days, 03:00:00", "2d, 3:00:00"]),
        ("walltime", "walltime_ms", 168 * HOUR, ["1w", "P7D", "P6DT24H", "168:00:00", "6 days 24 hours"]),
        ("walltime", "walltime_ms", 100, [0.1, "100ms", 0.0991]),
    ],
)
def test_amounts_are_read_as_numbers_and_as_people_write_them(keyword, field, expected, values):
    assert [getattr(built(**{keyword: value}), field) for value in values] == [expected] * len(values)


@pytest.mark.parametrize(
    ("keyword", "value", "cause"),
    [
        ("memory", "512", "'512MiB' or '512GiB'"),
        ("memory", 16, "'16MiB' or '16GiB'"),
        ("memory", "100m", "Docker (write 100MiB)"),
        ("memory", "-1G", "negative"),
        ("memory", "8E", "too large"),
        ("memory", "1e3G", "expected a size"),
        ("memory", "1" * 200, "longer than"),
        ("cpus", 0.0005, "finer than a thousandth"),
        ("cpus", float("nan"), "expected a number"),
        ("cpus", True, "expected a number"),
        ("cpus", "8-2", "from the least to the most"),
        ("gpus", 1.5, "a fraction sits on one card"),
        ("gpu_shares", 0, "at least 1"),
        ("bandwidth", "10GB/s", "bytes a second"),
        ("walltime", "30:00", "(write 30m00s), or hours and minutes, as in row (write 30h00m)"),
        ("walltime", "240", "(write 240s) or minutes"),
        ("walltime", "P1M", "no fixed length"),
        ("walltime", "unlimited", "expected a duration"),
        ("walltime", "1h30", "expected a duration"),
        ("walltime", "", "expected a duration"),
        ("ttl", timedelta(seconds=-1), "negative"),
        ("processes", 1.5, "whole number"),
        ("layout", "tight", "'pack' or 'spread'"),
        ("tags", {"run": 7}, "strings"),
        ("parts", [{"memory": "5"}], "invalid memory '5'"),
        ("parts", [{"ttl": 5}], "unknown keyword 'ttl'"),
    ],
)
def test_doubtful_values_are_refused_with_the_keyword_and_the_cause(keyword, value, cause):
    with pytest.raises(Invalid, match=f"invalid {keyword}.*{re.escape(cause)}"):
        built(**{keyword: value})


def test_wrong_keywords_are_named():
    with pytest.raises(TypeError, match="unknown keyword 'cpu'; did you mean 'cpus'"):
        built(cpu=1)
    with pytest.raises(Invalid, match="processes does not go with processes_per_directory"):
        built(processes=1, processes_per_directory=1)
    with pytest.raises(Invalid, match="contradicts gpus=0"):
        built(gpus=0, gpu_memory="1G")


def test_every_typed_keyword_is_translated():
    assert set(allotment.Request.__annotations__) == set(_requests._REQUEST)
    assert set(allotment.Submission.__annotations__) == set(_submissions._SUBMISSION)
    assert set(allotment.Part.__annotations__) == set(_requests._PART)
    assert set(allotment.Resize.__annotations__) == {*_requests._RESIZE, *_requests._CHANGE}
    assert set(allotment.Quota.__annotations__) == set(_requests._QUOTA)
    assert set(allotment.Filter.__annotations__) == set(_requests._FILTER)


@pytest.mark.parametrize("name", ["Client", "Lease", "Watcher", "Log", "Heartbeats"])
def test_both_flavours_have_the_same_members(name):
    def members(cls):
        return {
            member: list(inspect.signature(value).parameters.values()) if callable(value) else None
            for member, value in inspect.getmembers(cls)
            if not member.startswith("_")
        }

    assert members(getattr(allotment, name)) == members(getattr(allotment, f"Async{name}"))


def test_a_rejection_can_leave_a_worker_process():
    error = pickle.loads(pickle.dumps(allotment.NotNow(pb.Rejection(message="no room", nodes=2))))
    assert (type(error), str(error), error.rejection.nodes) == (allotment.NotNow, "no room", 2)


def test_addresses_are_read_as_people_write_them(monkeypatch):
    def read(brokers):
        return ",".join(allotment.AsyncClient(brokers).brokers)

    assert read(" a:1, HTTP://b/ ,[::1],https://c") == "a:1,http://b:7411,[::1]:7411,https://c:7411"
    assert read("/run/a.sock,unix:///b,unix:/c,unix:1") == "unix:/run/a.sock,unix:/b,unix:/c,unix:1"
    assert read(None) == "127.0.0.1:7411"
    monkeypatch.setenv("ALLOT_BROKER", "a,b:2")
    assert read(None) == read(["a", "b:2"]) == "a:7411,b:2"
    for text in ["7411", "::1", "a b:1", "user@a:1", "a/path", "a:", "a:0", "a:65536", "ftp://a", "unix://"]:
        with pytest.raises(Invalid, match=re.escape(repr(text))):
            _brokers.parse(text)


def test_patience_doubles_after_each_round_of_silence_and_ends_at_the_limit():
    schedule, spent, waits, pause = _retry.Schedule(total=30, refused=1.5, addresses=2), 0, [], 0
    while pause is not None:
        waits.append(schedule.patience(spent))
        spent += waits[-1]
        pause = schedule.after(_retry.Silent(), spent)
    assert waits == [2, 2, 4, 4, 8, 8, 2]
