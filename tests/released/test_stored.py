"""What each release has stored opens, whole, in this one."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from itertools import count
from unittest import mock

import grpc
import pytest
import views
from history import History
from releases import read
from rig import API, CALM, Served, agent, etcd, serve, until

import allotment
from allotment import pb
from harness import ROOT, Relay, allot, reserve_port

STORES = ["plain", "restored", "on-etcd"]


def known(value, recorded):
    """`value`, less the keys that have come since `recorded`."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: known(inner, recorded[key]) for key, inner in value.items() if key in recorded}
    if isinstance(value, list) and isinstance(recorded, list) and len(value) == len(recorded):
        return list(map(known, value, recorded))
    return value


@contextlib.contextmanager
def opened(release, name, directory, *flags):
    """`name` is one of `STORES`, or "backup"."""
    if name == "backup":
        allot("restore", release / "ledger.backup", "--data-dir", directory / "data")
    else:
        shutil.copytree(release / name, directory / "data")
    with contextlib.ExitStack() as stack:
        if name == "on-etcd":
            store = stack.enter_context(etcd(directory))
            store.load(read(release, "etcd-keys"))
            flags = (*flags, "--etcd", store.address)
        broker = stack.enter_context(serve(directory, *CALM, *flags))
        if name == "backup":
            broker.show("undrain --restored")
        yield broker


def assert_whole(broker, recorded):
    shown = views.ledger(broker, recorded["state"]["seq"])

    # Live allocations go on counting, and a broker that is killed forgets the time since its last commit.
    accounts = {(it["tenant"], it["period"]): it for it in shown.pop("accounts")}
    for account in recorded.pop("accounts"):
        now = accounts[account["tenant"], account["period"]]
        for hours in ("cpu_hours_granted", "gpu_hours_granted"):
            assert now.pop(hours) == pytest.approx(account.pop(hours), abs=0.05)
        assert known(now, account) == account
    assert known(shown, recorded) == recorded


@pytest.mark.parametrize("name", STORES)
def test_the_whole_ledger_is_as_it_was_recorded(release, name, tmp_path):
    with opened(release, name, tmp_path) as broker:
        assert_whole(broker, read(release, name))


@pytest.mark.parametrize("name", [*STORES, "backup"])
def test_old_usage_has_no_user_and_live_allocations_count_for_theirs(release, name, tmp_path):
    with opened(release, name, tmp_path) as broker:
        broker.show(" ".join(["cancel", *(it["id"] for it in broker.show("queue"))]))
        for allocation in broker.show("allocations"):
            broker.show(f"revoke --force {allocation['id']}")
        users = broker.show("usage --by user")
        for tenant in broker.show("usage"):
            for key in ("cpu_hours_granted", "gpu_hours_granted", "cpu_hours_used", "grants"):
                parts = [it[key] for it in users if it["tenant"] == tenant["tenant"]]
                assert sum(parts) == pytest.approx(tenant[key], rel=1e-12)
        named = [it for it in users if it["user"] != "(unknown)"]
        assert named and all(it["cpu_hours_granted"] > 0 for it in named)
        if release.name == "0.1.0":
            assert {it["grants"] for it in named} == {0}
        broker.kill()
        broker.boot()
        assert broker.show("usage --by user") == users


@pytest.mark.parametrize("name", STORES)
def test_a_first_start_that_is_killed_at_any_write_loses_nothing(release, name, tmp_path):
    library, control = tmp_path / "faults.so", tmp_path / "faults.control"
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "tests/src/faults.c", "-o", library], check=True)
    control.write_bytes(bytes(16))
    faults = {"LD_PRELOAD": str(library), "FAULTS_CONTROL": str(control)}
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(etcd(tmp_path)) if name == "on-etcd" else None
        flags = (*CALM, "--etcd", store.address) if store else CALM
        broker = Served(tmp_path, stack.enter_context(reserve_port()), flags)
        stack.callback(broker.kill)
        for step in count(1):
            shutil.rmtree(tmp_path / "data", ignore_errors=True)
            shutil.copytree(release / name, tmp_path / "data")
            if store:
                store.load(read(release, "etcd-keys"))
            with mock.patch.dict(os.environ, faults, FAULTS_DIE_AT=str(step)):
                broker.spawn()
            if broker.comes_up():
                break
            assert broker.process.returncode == -signal.SIGKILL
            if store:
                # As its lease would, seconds later.
                store.remove("/allot/leader")
            broker.boot()
            assert_whole(broker, read(release, name))
            broker.kill()
    assert step > 5, "the library met too few of the writes"


@pytest.mark.parametrize("name", [*STORES, "backup"])
def test_a_watch_gets_whole_events_from_any_kept_number(release, name, tmp_path):
    def assert_each_start_gives(events):
        for at, first in enumerate(events):
            assert list(client.watch(from_seq=first.seq, follow=False))[: len(events) - at] == events[at:]

    with opened(release, name, tmp_path) as broker, allotment.Client(broker.address) as client:
        old = list(client.watch(from_seq=client.status().oldest_seq, follow=False))
        held = client.allocations()
        broker.show(" ".join(["cancel", *(it["id"] for it in broker.show("queue"))]))
        broker.show("request --cpus 1")
        for allocation in held:
            broker.show(f"revoke --force {allocation.id}")
        events = list(client.watch(from_seq=old[0].seq, follow=False))
        assert [event.seq for event in events] == list(range(old[0].seq, client.status().seq + 1))
        assert events[: len(old)] == old
        ended = {it.allocation.id: it.allocation for it in events if it.type == pb.EVENT_TYPE_ENDED}
        for allocation in held:
            for field in ("key", "tenant", "user", "tags", "pools", "placements", "profiler_rules"):
                assert getattr(ended[allocation.id], field) == getattr(allocation, field)
        assert_each_start_gives(events)

        # Only the second may leave a snapshot.
        for stop in (signal.SIGKILL, signal.SIGTERM):
            broker.process.send_signal(stop)
            broker.process.wait()
            broker.boot()
            assert_each_start_gives(events)


@pytest.mark.parametrize("name", [*STORES, "backup"])
def test_keys_hold_and_everything_can_be_released(release, name, tmp_path, capfd):
    calls = read(release, "calls")
    with opened(release, name, tmp_path) as broker:
        assert views.retries(broker, calls["asked"]) == calls["retries"]
        assert views.typed_retries(broker, calls["typed"]) == calls["typed_ids"]
        for call, answer in zip(calls["asked"], calls["retries"], strict=True):
            if answer not in (None, "FAILED_PRECONDITION"):
                other = {**call, "request": {**call["request"], "priority": -1}}
                assert broker.call("Launcher.RequestResources", **other) == {"error": "ALREADY_EXISTS"}
        for line in calls["typed"]["commands"]:
            assert broker.run(f"{line} --tag another=request") == (1, [])
            assert "a different request" in capfd.readouterr().err
        with allotment.Client(broker.address) as client:
            for keywords in calls["typed"]["keywords"]:
                with pytest.raises(allotment.KeyConflict):
                    client.request(**keywords, priority=-1)
        broker.show(" ".join(["cancel", *(it["id"] for it in broker.show("queue"))]))
        for allocation in broker.show("allocations"):
            # A release would wait for the custom evaluator.
            broker.show(f"revoke --force {allocation['id']}")
        for node in broker.show("nodes"):
            assert known(node["available"], node["capacity"]) == node["capacity"]
        assert [pool["available"] for pool in broker.show("pool list")] == [10]


class Nameless(Relay):
    """The recorded requests that wait name no user, and the clients always name one."""

    def service(self, details):
        handler = super().service(details)

        def ask(encoded, context):
            call = pb.RequestResourcesRequest.FromString(encoded)
            call.request.user = ""
            return handler.unary_unary(call.SerializeToString(), context)

        is_request = details.method.endswith("/RequestResources")
        return grpc.unary_unary_rpc_method_handler(ask) if is_request else handler


@pytest.mark.parametrize("name", [*STORES, "backup"])
@pytest.mark.parametrize("caller", ["command", "library"])
def test_a_client_takes_up_the_wait_that_its_key_stands_for(release, name, caller, tmp_path):
    calls = read(release, "calls")
    key = calls["asked"][-1]["request"]["key"]
    keywords = {"key": key, "parts": [{"selector": "name=small-6"}, {"gpu_memory": "1G"}], "wait": True}
    with opened(release, name, tmp_path) as broker, contextlib.ExitStack() as stack:
        relay = Nameless(broker)
        stack.callback(relay.server.stop, None)
        blockers = [it["id"] for it in broker.show("allocations --node small-6 --node gpu")]
        queues = []

        def make_room(call, _):
            if call == "RequestResources":
                queues.append([it["id"] for it in broker.show("queue") if it["key"] == key])
                broker.show(" ".join(["release", *blockers]))

        relay.on_reply = make_room
        if caller == "command":
            broker.write({"request.json": json.dumps(keywords)})
            printed = broker.show("request --file request.json", ALLOT_BROKER=relay.address)
            granted = printed["allocation"]["id"]
        else:
            granted = stack.enter_context(allotment.Client(relay.address)).request(**keywords).id
        assert queues[0] == [calls["retries"][-1]]
        assert views.retries(broker, calls["asked"][-1:]) == [granted]


def test_a_backup_restores(release, tmp_path):
    recorded = read(release, "plain")
    with opened(release, "backup", tmp_path) as broker:
        until(lambda: not any(booking["warning"] for booking in broker.show("bookings")))
        shown = views.ledger(broker)
    state = {part: value for part, value in recorded["state"].items() if isinstance(value, list)}
    # A restore holds the unfinished jobs, so their tasks leave the queue.
    state["waiting"] = [it for it in state["waiting"] if not it.get("job_id")]
    assert known(shown["state"], state) == state
    for job, was in zip(shown["jobs"], recorded.get("jobs", []), strict=True):
        if was["state"] in ("pending", "running"):
            was |= {"held": True, "reason": "held", "waits_for": "hold"}
        assert known(job, was) == was


def test_reports_are_kept(release, tmp_path):
    recorded = read(release, "calls")["reports"]
    with opened(release, "plain", tmp_path) as broker:
        assert (
            recorded and known(views.reports(broker, read(release, "plain")["events"]), recorded) == recorded
        )


def test_a_token_still_works(release, tmp_path):
    calls = read(release, "calls")
    with opened(release, "plain", tmp_path, "--socket", tmp_path / "socket") as broker:
        assert known(broker.show("whoami", ALLOT_TOKEN=calls["token"]), calls["caller"]) == calls["caller"]


def test_an_agent_keeps_its_node(release, tmp_path):
    shutil.copytree(release / "plain", tmp_path / "data")
    shutil.copytree(release / "agent", tmp_path / "agent")
    with serve(tmp_path, "--suspect-after", "1s", "--lost-after", "1h") as broker:
        until(lambda: broker.show("nodes real")["node"]["state"] == "suspect")
        # With another identity it would be refused the name, and exit.
        with agent(broker, tmp_path / "agent") as process:
            until(lambda: process.poll() is not None or broker.show("nodes real")["node"]["state"] == "ready")
            assert process.poll() is None


def test_the_next_recording_has_every_kind_of_event(tmp_path):
    """So whoever adds a kind also has it recorded with the release that brings it."""
    History().live(tmp_path)
    with serve(tmp_path, *CALM) as broker:
        events = views.ledger(broker)["events"]
    alerts = [alert for event in events for alert in (event["allocation"] or {}).get("alerts", [])]
    for enum, entries, key in [
        ("EventType", events, "type"),
        ("EndReason", events, "end_reason"),
        ("DequeueReason", events, "dequeue_reason"),
        ("BookingEnd", events, "booking_end"),
        ("AlertKind", alerts, "kind"),
    ]:
        unspecified, *values = API.FindEnumTypeByName(f"allot.v1.{enum}").values
        prefix = unspecified.name.removesuffix("UNSPECIFIED")
        words = {value.name.removeprefix(prefix).lower() for value in values}
        assert words - {entry.get(key) for entry in entries} == set()
