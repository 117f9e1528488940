"""What a broker shows, taken in one way when a release is recorded and when a later one is tested."""

import re

from helps import usage
from rig import get, serve

import allotment
from harness import ROOT

# As a script would type them, on a copy of the recorded ledger. {id} is the first grant, and {job} the job.
# The job fits no node, since no agent is there to end it.
SCRIPT = """
request --cpus 2 --memory 1G --select name=big-2 --key script --ttl 1h --walltime 2h --tag a=b --rule OverUse
request --cpus 1 --dry-run
request --cpus 1 --select name=small-4
request --cpus 1000
request --memory 100m
renew {id}
resize {id} --cpus 1
allocations {id}
env {id} --node big-2
run --dry-run --any-node --ttl 1h -- true
allocations
report {id}
revoke {id}
release {id}
release 0-0
cancel {waiting}
queue
submit --hold --wait-for-nodes --select zone=later -- true
jobs --all
jobs {job}
resume {job}
hold {job}
demand
cancel {job}
wait {job}
retry {job}
book script --select name=big-2 --from +1d --for 1h
drain big-2 --from +2d --for 1h
bookings
unbook script
status
nodes
nodes gpu
drain big-2
undrain big-2
remove spot
pool set seat 2
pool list
pool remove seat
quota set other --cpus 2
quota list
quota remove other
usage --period day
usage --by user
backup script.backup
restore script.backup --data-dir script-data
bench --nodes 5 --duration 200ms
simulate openb --nodes nodes.csv --pods pods.csv --seeds 1
simulate swf log.swf
init --dir keys --host 127.0.0.1
"""
# Then on a broker with those keys.
SECURED_SCRIPT = """
token create ada --role launcher --tenant lab --user ada --lifetime 1h
token list
token revoke ada
cert create n --role agent --out n
cert revoke n
whoami
login {token}
"""
FILES = {
    "nodes.csv": "sn,cpu_milli,memory_mib,gpu,model\na,8000,8192,2,T4\n",
    "pods.csv": "name,cpu_milli,memory_mib,num_gpu,gpu_milli\np,1000,1024,1,500\n",
    "log.swf": "; MaxProcs: 10\n1 0 -1 100 6 -1 -1 6 120 -1 1 7 -1 -1 -1 -1 -1 -1\n",
}


def ledger(broker, last_seq=None):
    """The state, the kept events up to `last_seq`, the tenants, their accounts and the jobs."""
    status = broker.show("status")
    last_seq = last_seq or status["seq"]
    [state] = broker.show("watch --snapshot --no-follow")
    events = broker.show(f"watch --from {status['oldest_seq']} --no-follow")
    # On a new day, a broker tells the accounts the date.
    assert {event["type"] for event in events if event["seq"] > last_seq} <= {"usage_recorded"}
    events = [event for event in events if event["seq"] <= last_seq]
    tenants = [{**tenant, "share": None} for tenant in broker.show("quota list")]
    accounts = broker.show("usage --period day")
    jobs = [broker.show(f"jobs {job['id']}") for job in broker.show("jobs --all")]
    state = {**state, "seq": last_seq}
    return {"state": state, "events": events, "tenants": tenants, "accounts": accounts, "jobs": jobs}


def reports(broker, events):
    ended = [event["allocation"] for event in events if event["type"] == "ended"]
    shown = [broker.show(f"report {it['id']}") for it in ended if it["profiler_rules"]]
    # A delivery's place has the data directory's path in it.
    return [{**it, "deliveries": [each["state"] for each in it["deliveries"]]} for it in shown]


def retries(broker, asked):
    """What each key stands for: an id, an error, or nothing."""
    answers = [broker.call("Launcher.RequestResources", **call) for call in asked]
    return [it.get("error") or it.get("allocation", it.get("waiting", {})).get("id") for it in answers]


def script(broker):
    """Each command's exit status, and the type of each value that it prints."""
    results, fields = {}, {"waiting": broker.show("queue")[-1]["id"]}

    def type_in(lines, to, **env):
        for line in lines.strip().splitlines():
            status, printed = to.run(line.format(**fields), **env)
            if "id" not in fields:
                fields["id"] = printed[0]["allocation"]["id"]
            if line.startswith("submit"):
                fields["job"] = printed[0]["job"]["id"]
            # `run` names a holder only on the boot of the recording. `allocations` shows one anywhere.
            shown = {it for it in types(printed) if not (line.startswith("run") and ".holder." in it)}
            results[line] = [f"exit {status}", *sorted(shown)]
        return printed[0]

    broker.write(FILES)
    made = type_in(SCRIPT, broker)
    fields["token"] = made["tokens"]["operator"]
    with serve(broker.directory / "keys", "--config", made["config"]) as secured:
        type_in(SECURED_SCRIPT, secured, ALLOT_TOKEN=fields["token"])
    return results


def typed_retries(broker, typed):
    """As `retries`, for requests that the command line and the Python library build."""
    broker.write(typed["files"])
    with allotment.Client(broker.address) as client:
        called = [client.request(**keywords).id for keywords in typed["keywords"]]
    return [broker.show(line)["allocation"]["id"] for line in typed["commands"]] + called


def types(value, path=""):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from types(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from types(inner, f"{path}[]")
    elif value is not None:
        yield f"{path} {'number' if type(value) in (int, float) else type(value).__name__}"


def flags(*command):
    subcommands, own = usage(*command)
    found = {" ".join(["allot", *command]): sorted(own)}
    for subcommand in sorted(set(subcommands) - {"help"}):
        found |= flags(*command, subcommand)
    return found


def names(broker):
    """By kind, the names that a program may rely on."""
    example = (ROOT / "deploy/allot.toml").read_text("utf-8")
    page = get(broker.address, "metrics")
    metrics = set(re.findall(r"^# TYPE (.*)", page, re.MULTILINE))
    for name, labels in re.findall(r"^(\w+){(.*)}", page, re.MULTILINE):
        metrics |= {f"{name} by {label}" for label in re.findall(r'(\w+)="', labels)}
    settings = re.findall(r"^(?:# )?(\w+) = ", example, re.MULTILINE)
    return {**flags(), "settings": sorted(settings), "metrics": sorted(metrics), **script(broker)}
