"""What each release has stored opens, whole, in this one."""

import contextlib
import shutil

import pytest
import views
from history import History
from releases import read
from rig import API, CALM, agent, etcd, serve, until

from harness import allot


def known(value, recorded):
    """`value`, less the keys that have come since `recorded`."""
    if isinstance(value, dict) and isinstance(recorded, dict):
        return {key: known(inner, recorded[key]) for key, inner in value.items() if key in recorded}
    if isinstance(value, list) and isinstance(recorded, list) and len(value) == len(recorded):
        return list(map(known, value, recorded))
    return value


@contextlib.contextmanager
def opened(release, name, directory, *flags):
    shutil.copytree(release / name, directory / "data")
    with contextlib.ExitStack() as stack:
        if name == "on-etcd":
            store = stack.enter_context(etcd(directory))
            store.load(read(release, "etcd-keys"))
            flags = (*flags, "--etcd", store.address)
        yield stack.enter_context(serve(directory, *CALM, *flags))


@pytest.mark.parametrize("name", ["plain", "restored", "on-etcd"])
def test_the_whole_ledger_is_as_it_was_recorded(release, name, tmp_path):
    recorded = read(release, name)
    with opened(release, name, tmp_path) as broker:
        shown = views.ledger(broker, recorded["state"]["seq"])

    # Live allocations go on counting, and a broker that is killed forgets the time since its last commit.
    accounts = {(it["tenant"], it["period"]): it for it in shown.pop("accounts")}
    for account in recorded.pop("accounts"):
        now = accounts[account["tenant"], account["period"]]
        for hours in ("cpu_hours_granted", "gpu_hours_granted"):
            assert now.pop(hours) == pytest.approx(account.pop(hours), abs=0.05)
        assert known(now, account) == account
    assert known(shown, recorded) == recorded


@pytest.mark.parametrize("name", ["plain", "restored", "on-etcd"])
def test_keys_hold_and_everything_can_be_added_back(release, name, tmp_path):
    calls = read(release, "calls")
    with opened(release, name, tmp_path) as broker:
        assert views.retries(broker, calls["asked"]) == calls["retries"]
        assert views.typed_retries(broker, calls["typed"]) == calls["typed_ids"]
        broker.show(" ".join(["cancel", *(it["id"] for it in broker.show("queue"))]))
        for allocation in broker.show("allocations"):
            # A release would wait for the custom evaluator.
            broker.show(f"revoke --force {allocation['id']}")
        for node in broker.show("nodes"):
            assert known(node["available"], node["capacity"]) == node["capacity"]
        assert [pool["available"] for pool in broker.show("pool list")] == [10]


def test_a_backup_restores(release, tmp_path):
    allot("restore", release / "ledger.backup", "--data-dir", tmp_path / "data")
    recorded = read(release, "plain")["state"]
    with serve(tmp_path, *CALM) as broker:
        broker.show("undrain --restored")
        state = views.ledger(broker)["state"]
    for part in ("nodes", "pools", "allocations", "waiting", "quotas"):
        assert known(state[part], recorded[part]) == recorded[part]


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
        ("AlertKind", alerts, "kind"),
    ]:
        unspecified, *values = API.FindEnumTypeByName(f"allot.v1.{enum}").values
        prefix = unspecified.name.removesuffix("UNSPECIFIED")
        words = {value.name.removeprefix(prefix).lower() for value in values}
        assert words - {entry.get(key) for entry in entries} == set()
