"""A ledger's life, in which every kind of event happens, and which leaves something of every kind behind."""

import contextlib
import threading
import time

from rig import CALM, agent, serve, until
from views import typed_retries

GIB = 1 << 30
DAY_MS = 86_400_000
HASTY = [
    *("--suspect-after", "1s", "--lost-after", "2s", "--notice", "100ms", "--wait-grace", "2s"),
    *("--sample-period", "100ms", "--revoke-idle-after", "1h", "--idle-warning", "59m59s"),
    *("--keep-jobs-for", "1s"),
]
SMALL = [f"small-{number}" for number in range(1, 8)]

# A key's fingerprint is of the request as it is sent, so how a client builds one is kept too.
TYPED = {
    "commands": [
        "request --key typed-1 --user ada",
        "request --key typed-2 --user ada --cpus 0.5-1 --memory 1G --scratch 1G --bandwidth 1Gbps "
        "--pool licence=1 --select rack=r1 --node big-1 --prefer big-1 --image base:1 --min-performance 1.1 "
        "--resource fpga=1 --ttl 24h --walltime 48h --tag a=b --priority 1 --preemptible "
        "--rule OverUse:tolerance=20",
        "request --key typed-3 --user ada --gpus 0.1 --gpu-model A100",
        "request --key typed-4 --user ada --processes 2 --threads-per-process 1 --memory-per-cpu 1G --spread",
        "request --key typed-5 --user ada --file set.toml",
        "request --key typed-6 --user ada --workflow workflow.toml --action fit --directories 2",
    ],
    "keywords": [
        {"key": "called-1", "user": "ada"},
        {"key": "called-2", "user": "ada", "cpus": 1, "memory": "1G", "tags": {"a": "b"}, "walltime": "48h"},
        {
            "key": "called-3",
            "user": "ada",
            "gpus": 0.1,
            "gpu_models": ["A100"],
            "profiler_rules": ["OverUse"],
        },
        {"key": "called-4", "user": "ada", "processes": 2, "layout": "spread"},
    ],
    "files": {
        "set.toml": 'within = "rack"\ntag.job = "x"\n[[parts]]\ncpus = 1\n[[parts]]\nprocesses = 2\n',
        "workflow.toml": '[[action]]\nname = "fit"\n[action.resources]\nprocesses.per_directory = 1\n',
    },
}


def node(name, cpu_cores=2, **fields):
    identity = {"id": name, "boot_id": "first", "instance": "1", "host": name, "pid_namespace": 7}
    return {"name": name, "cpu_cores": cpu_cores, "memory_gb": 16, "agent": identity, **fields}


def cluster():
    cards = [
        {"id": f"GPU-{index}", "index": index, "model": "A100", "memory_bytes": 40 * GIB}
        for index in range(6)
    ]
    cards[0]["links"], cards[1]["links"] = ["GPU-1"], ["GPU-0"]
    cards[4]["sharing"] = {
        "gpu_sharing_strategy": "GPU_SHARING_STRATEGY_MPS",
        "max_shared_clients_per_gpu": 4,
    }
    cards[5]["intruders"] = [{"pid": 4711, "user": "mallory", "command": "miner"}]
    sharing = {"gpu_sharing_strategy": "GPU_SHARING_STRATEGY_TIME_SHARING", "max_shared_clients_per_gpu": 8}
    big = {
        "network_bandwidth_gbps": 25,
        "relative_performance": 1.5,
        "scratch_bytes": 500 * GIB,
        "images": ["base:1"],
        "labels": {"rack": "r1", "instance_type": "large", "site": "Zürich"},
        "resources": {"fpga": 4},
        "evaluator_images": ["checker:1"],
    }
    nodes = [
        node("big-1", 32, address="192.0.2.1", **big),
        node("big-2", 32, **big),
        node("gpu", 16, gpus=cards, gpu_sharing=sharing),
        node("spot", ephemeral=True, cpu_millis=1500),
        *map(node, SMALL),
    ]
    return {it["name"]: it for it in nodes}


def on(name, **fields):
    return {"selector": f"name={name}", **fields}


def rule(name, **fields):
    parameters = {"rule_to_invoke": name, "patience": "2"}
    builtin = {"rule_evaluator_image": "builtin", "rule_parameters": parameters}
    return {"rule_configuration_name": name, **builtin, **fields}


class History:
    def __init__(self):
        self.nodes, self.silent = cluster(), set()
        # Each call that had a key, for a later release to repeat.
        self.asked = []

    def live(self, directory):
        """Writes `directory`/data and `directory`/agent."""
        with serve(directory, *HASTY) as self.broker, self.heartbeats():
            self.nodes_come_and_go()
            self.allocations_end()
            self.requests_leave_the_queue()
            self.bookings_come_and_go()
            self.rules_judge()
            self.a_job_is_forgotten()
        with (
            serve(directory, *CALM) as self.broker,
            self.heartbeats(),
            agent(self.broker, directory / "agent"),
        ):
            self.happens("node_joined", "real")
            self.jobs_run()
            self.things_stay()

    @contextlib.contextmanager
    def heartbeats(self):
        def beat():
            while not stop.wait(0.1):
                self.call(
                    "Agent.Heartbeat",
                    nodes=[it for it in self.nodes.values() if it["name"] not in self.silent],
                )

        stop = threading.Event()
        thread = threading.Thread(target=beat)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def call(self, name, /, **fields):
        answer = self.broker.call(name, **fields)
        assert "error" not in answer and "rejection" not in answer, (name, fields, answer)
        return answer

    def happens(self, *words):
        """Waits for an event that has all of these."""
        events = lambda: self.broker.show("watch --from 1 --no-follow")  # noqa: E731
        until(lambda: any(all(repr(word) in repr(event) for word in words) for event in events()))

    def ask(self, request, **call):
        self.asked.append({"request": {"key": f"key-{len(self.asked)}", **request}, **call})
        answer = self.call("Launcher.RequestResources", **self.asked[-1])
        return answer["waiting" if "wait" in call else "allocation"]["id"]

    def nodes_come_and_go(self):
        self.happens("node_joined", "spot")
        self.silent = set(SMALL)
        self.happens("mass_silence_began")
        self.silent = set()
        self.happens("mass_silence_ended")
        until(lambda: self.broker.show("status")["nodes_ready"] == len(self.nodes))

        for name in ("small-1", "small-2", "small-3"):
            self.ask(on(name))
        self.silent = {"small-1", "small-3"}
        self.nodes["small-2"]["agent"] |= {"boot_id": "second", "instance": "2"}
        self.happens("node_lost", "small-1")
        self.happens("node_rebooted")
        self.call("Operator.RemoveNode", node="small-3", force=True)

        self.ask({"gpu": {"count": 4}, "tenant": "vision"})
        self.nodes["gpu"]["gpus"][2]["unhealthy"] = True
        del self.nodes["gpu"]["gpus"][3]
        self.happens("gpu_missing")

        self.call("Operator.Drain", node="small-4", reason="a new fan")
        self.call("Operator.Undrain", node="small-4")

    def allocations_end(self):
        self.call("Launcher.Release", id=self.ask({}))
        self.call("Operator.Revoke", id=self.ask({}), force=True)
        supervised = self.ask({"supervised": True})
        self.call("Launcher.Release", id=supervised)
        self.call("Launcher.Release", id=supervised, end_reason="END_REASON_REVOKED")
        self.call("Launcher.Release", id=self.ask({}), end_reason="END_REASON_KILLED")
        self.call("Launcher.Release", id=self.ask({}), end_reason="END_REASON_OUT_OF_MEMORY")
        self.ask({"ttl_ms": 200})
        self.ask({"walltime_ms": 200})
        holder = {"node": "small-5", "boot_id": "first", "pid_namespace": 7, "mark": 2}
        held = self.ask(on("small-5", holder=holder))
        self.call("Agent.Heartbeat", nodes=[self.nodes["small-5"]], ended=[held])
        self.happens("lease_expired")
        self.happens("walltime_over")

    def requests_leave_the_queue(self):
        self.call("Operator.SetPool", name="seat", capacity=1)
        seat = {"pools": {"seat": 1}}
        taken = self.ask(seat)
        self.call("Launcher.Cancel", id=self.ask(seat, wait={}))
        self.ask(seat, wait={"timeout_ms": 200})
        self.ask(seat, wait={})
        self.happens("dequeued", "abandoned")

        cancelled, collected, _forgotten = (self.ask(seat, wait={}) for _ in range(3))
        self.call("Launcher.Release", id=taken)
        self.call("Launcher.Cancel", id=cancelled)
        self.call(
            "Launcher.Release", id=self.call("Launcher.Collect", id=collected)["answer"]["allocation"]["id"]
        )
        self.happens("not_collected")
        victim = self.ask({**seat, "preemptible": True, "ttl_ms": DAY_MS})
        urgent = self.ask({**seat, "priority": 1}, wait={})
        self.happens("revoked", victim)
        self.call("Launcher.Release", id=victim)
        self.call("Launcher.Cancel", id=urgent)
        self.call("Operator.RemovePool", name="seat")

    def book(self, name, request, **call):
        self.call("Launcher.Book", name=name, request=request, **{"length_ms": DAY_MS, **call})

    def bookings_come_and_go(self):
        self.book("brief", {}, length_ms=200)
        self.book("forgotten", {}, unused_after_ms=200)
        self.happens("booking_ended", "over")
        self.happens("booking_ended", "unused")

        tomorrow = int(time.time() * 1000) + DAY_MS
        self.book("moving", {"preferred_nodes": ["small-5"]}, from_unix_ms=tomorrow)
        self.book("stuck", on("small-5"), from_unix_ms=tomorrow)
        drain = self.call("Operator.ScheduleDrain", node="small-5", from_unix_ms=tomorrow)["drain"]
        self.happens("booking_moved", "moving")
        self.happens("booking_warned", "stuck")
        self.call("Launcher.RequestResources", request={"booking": "stuck", "key": "booked"}, wait={})
        for name in ("moving", "stuck", drain["name"]):
            self.call("Launcher.Unbook", name=name)

    def a_job_is_forgotten(self):
        self.broker.show("submit --wait-for-nodes -- true")
        self.broker.show("cancel 1")
        self.happens("job_forgotten")

    def jobs_run(self):
        def submit(flags):
            return self.broker.show(f"submit --cpus 0.5 {flags}")["job"]["id"]

        self.broker.write({"lines": "a\nb\n"})
        sweep = submit("--hold --each-line lines --array %1 --retries 1 --key sweep -- false")
        for words in (
            f"cancel {sweep}_1",
            f"resume {sweep}",
            f"wait {sweep}",
            f"retry {sweep}",
            f"wait {sweep}",
        ):
            self.broker.run(words)
        long = submit("-- sleep 60")
        self.broker.show(f"cancel {long}")
        self.broker.run(f"wait {long}")
        held = submit(f"--hold --array 0-99:3 --after-any {sweep},{long} -- true")
        self.call("Job.ChangeJob", id=held, action="JOB_ACTION_SET_WALLTIME", walltime_ms=DAY_MS)

    def rules_judge(self):
        rules = [rule("IdleAllocation"), rule("OverRequested", local_path="/runs"), rule("ProfilerReport")]
        idle = self.ask(on("big-1", cpu_millis=4000, memory_bytes=8 * GIB, profiler_rules=rules))

        def is_alerted():
            sample = {"unix_ms": int(time.time() * 1000), "cpu_millis": 10, "memory_bytes": 1 << 20}
            self.call("Launcher.PushSamples", id=idle, samples=[sample])
            return self.call("Launcher.GetAllocation", id=idle)["allocation"].get("alerts")

        until(is_alerted)
        self.call("Launcher.Release", id=idle)
        self.call("Operator.GetUsage")
        until(
            lambda: all(it["state"] == "delivered" for it in self.broker.show(f"report {idle}")["deliveries"])
        )

    def jobs_and_bookings_stay(self):
        # Bookings go by the calendar, and these are nearly as far off as they may be.
        years = 3600 * DAY_MS
        later = int(time.time() * 1000) + years
        self.book("standing", on("big-2", cpu_millis=2000), length_ms=years, users=["ada"])
        self.ask({"booking": "standing", "user": "ada"})
        self.book("upcoming", on("big-2", tags={"a": "b"}), from_unix_ms=later, whole_tenant=True)
        self.call("Operator.ScheduleDrain", node="small-4", reason="its last day", from_unix_ms=later)

        self.broker.write({"script": "#!/bin/sh\necho running\nexec sleep 20\n"})
        flags = "--cpus 0.5 --array 0-9%1 --walltime 48h --grace 5s --signal USR1@1m --env A=b --tag c=d"
        running = self.broker.show(f"submit {flags} --retries 2 --output out-%a script")["job"]["id"]
        until((self.broker.directory / "out-0").exists)
        self.broker.show(f"submit --array 0-9 --after-each {running} -- true")
        self.broker.show("submit --processes 2 --select zone=later --wait-for-nodes -- true")

    def things_stay(self):
        quota = {
            **{
                "cpu_millis": 12_000,
                "memory_bytes": 64 * GIB,
                "scratch_bytes": 200 * GIB,
                "gpu_millis": 2000,
            },
            **{
                "bandwidth_mbps": 20_000,
                "resources": {"fpga": 3},
                "pools": {"licence": 9},
                "allocations": 20,
            },
            **{
                "waiting": 10,
                "max_priority": 9,
                "default_walltime_ms": DAY_MS,
                "max_walltime_ms": 9 * DAY_MS,
            },
            **{"cpu_millis_per_gpu": 2000, "memory_bytes_per_gpu": GIB, "weight": 2.5, "borrow": True},
            **{"booked": {"cpu_millis": 8000, "allocations": 4}, "max_booking_ms": 9 * DAY_MS},
            "per_user": {"gpu_millis": 1000},
        }
        self.call("Operator.SetQuota", tenant="lab", quota=quota)
        self.call("Operator.SetQuota", tenant="*", quota={"waiting": 100})
        self.call("Operator.SetQuota", tenant="gone", quota={"allocations": 1})
        self.call("Operator.SetQuota", tenant="gone", replace=True)
        self.call("Operator.SetPool", name="licence", capacity=10)

        custom = {"rule_configuration_name": "custom", "rule_evaluator_image": "checker:1"}
        custom |= {"instance_type": "large", "volume_size_in_gb": 2}
        holder = {"node": "big-1", "boot_id": "first", "pid_namespace": 7, "mark": 4}
        everything = {
            **{"cpu_millis": 1000, "max_cpu_millis": 3000, "memory_bytes": GIB, "scratch_bytes": GIB},
            **{"bandwidth_mbps": 100, "resources": {"fpga": 1}, "image": "base:1", "min_performance": 1.2},
            **{"selector": "rack in (r1, r2) and not (spot or site=Oslo)", "preferred_nodes": ["big-1"]},
            **{"pools": {"licence": 2}, "ttl_ms": DAY_MS, "walltime_ms": 2 * DAY_MS, "tenant": "lab"},
            **{"user": "ada", "tags": {"run": "№ 7"}, "priority": 3, "preemptible": True},
            "holder": {**holder, "container_runtime": "CONTAINER_RUNTIME_PODMAN"},
            "profiler_rules": [rule("OverUse"), custom],
        }
        self.call("Launcher.Renew", ids=[self.ask(everything)], ttl_ms=2 * DAY_MS)
        self.ask({"cpu_millis": 10_000, "tenant": "lab", "ttl_ms": DAY_MS})
        self.ask({"gpu": {"shares": 1, "models": ["a100"]}})
        self.ask({"gpu": {"millis": 250}})
        self.ask(on("small-6", exclusive=True))
        self.ask({"pools": {"licence": 1}})
        job = {"processes": {"per_directory": 2}, "threads_per_process": 2, "memory_per_cpu_mb": 100}
        job["walltime"] = {"per_directory_ms": DAY_MS}
        gang = {"job": job, "directories": 2, "gang": {"layout": "LAYOUT_SPREAD", "within": "rack"}}
        self.call("Launcher.Resize", id=self.ask(gang), placements=[{"node": "big-2", "processes": 1}])
        self.ask({"parts": [on("big-1"), on("big-2", cpu_millis=500)]})
        self.call("Operator.Revoke", id=self.ask(on("big-2")), reason="over budget")
        self.ask(on("small-7", cpu_millis=2000))
        self.nodes["small-7"]["cpu_cores"] = 1
        self.happens("node_updated", "small-7")
        self.call("Operator.Drain", node="small-4", reason="a new disk")

        self.jobs_and_bookings_stay()
        taken = self.ask(on("small-5", cpu_millis=2000))
        self.typed_ids = typed_retries(self.broker, TYPED)
        self.ask(on("small-5", cpu_millis=2000), wait={})
        self.call("Launcher.Release", id=taken)
        self.ask({**everything, "image": "later:1"}, wait={"timeout_ms": DAY_MS, "for_nodes": True})
        self.ask({**gang, "selector": "zone=later"}, wait={"for_nodes": True})
        self.ask({"parts": [on("small-6"), {"gpu": {"memory_bytes": GIB}}]}, wait={})
