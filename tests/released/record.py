"""Records what the binary stores and offers, in a new folder that later releases are tested against.

tests/run record VERSION
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import views
from history import TYPED, History
from rig import CALM, etcd, serve, until

from harness import ROOT, allot

# SQLite, the broker and the agent make these again.
PASSING = shutil.ignore_patterns("*-shm", "lock", "reports", "*.socket")


def write(path, value):
    """With each entry of a list on its own line, to be compared by eye."""
    line = lambda it: json.dumps(it, ensure_ascii=False, separators=(",", ":"))  # noqa: E731
    rows = lambda it: "[\n" + ",\n".join(map(line, it)) + "\n]" if isinstance(it, list) else line(it)  # noqa: E731
    entries = ",\n".join(f"{line(key)}:{rows(inner)}" for key, inner in value.items())
    path.write_text(f"{{\n{entries}\n}}\n", "utf-8")


@contextlib.contextmanager
def recording(name, *flags):
    """A broker, whose ledger is recorded as it shows it after the block, and as it has stored it."""
    with serve(scratch / name, *CALM, *flags) as broker:
        yield broker
        write(out / f"{name}.json", views.ledger(broker))
    shutil.copytree(scratch / name / "data", out / name, ignore=PASSING)


def go_on(broker):
    """So that events follow the snapshot of a restore."""
    broker.show("undrain --restored")
    broker.show("request --cpus 1 --key after-the-restore")
    until(lambda: not any(booking["warning"] for booking in broker.show("bookings")))


[version] = sys.argv[1:]
out = Path(__file__).with_name(version)
out.mkdir()
buf = Path(sys.executable).with_name("buf")
subprocess.run([buf, "build", "--exclude-source-info", "-o", out / "proto.binpb"], cwd=ROOT, check=True)
shutil.copy(ROOT / "deploy/allot.toml", out)

with tempfile.TemporaryDirectory() as temporary:
    scratch, history = Path(temporary), History()
    for name in ("plain", "restored", "on-etcd", "copy"):
        (scratch / name).mkdir()
    history.live(scratch / "plain")
    shutil.copytree(scratch / "plain/agent", out / "agent", ignore=PASSING)

    with serve(scratch / "plain", *CALM, "--socket", scratch / "socket") as broker:
        operator = {"ALLOT_BROKER": f"unix:{scratch}/socket"}
        token = broker.show("token create ci --role launcher --tenant lab --user ada", **operator)["secret"]
        caller = broker.show("whoami", ALLOT_TOKEN=token)
        # This folds SQLite's log into the database, which keeps the folder small.
        broker.process.terminate()
        broker.process.wait()

    with recording("plain") as broker:
        broker.show(f"backup {out}/ledger.backup")
        reports = views.reports(broker, views.ledger(broker)["events"])

    shutil.copytree(scratch / "plain/data", scratch / "copy/data")
    with serve(scratch / "copy", *CALM) as broker:
        calls = {"asked": history.asked, "retries": views.retries(broker, history.asked)}
        calls |= {"typed": TYPED, "typed_ids": history.typed_ids}
        write(out / "calls.json", {**calls, "reports": reports, "token": token, "caller": caller})
    shutil.rmtree(scratch / "copy/data")
    shutil.copytree(scratch / "plain/data", scratch / "copy/data")
    with serve(scratch / "copy", *CALM) as broker:
        write(out / "names.json", views.names(broker))

    allot("restore", out / "ledger.backup", "--data-dir", scratch / "restored/data")
    with recording("restored") as broker:
        go_on(broker)

    with etcd(scratch) as store:
        allot("restore", out / "ledger.backup", "--etcd", store.address)
        with recording("on-etcd", "--etcd", store.address) as broker:
            go_on(broker)
        write(out / "etcd-keys.json", store.dump())
