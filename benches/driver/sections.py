"""The measurements. A section holds all that one ratio compares, and takes those in turns."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from . import autoscale, commands, hyperqueue, slurm
from .peers import Peers
from .process import PATIENCE_SECONDS, ROOT, Failure, Figures, figures, output

# The defaults of `allot bench`, which the floor is given too.
IN_FLIGHT = {"stream": 4096, "unary": 256}
# Connections and the pipeline of each: from many shallow ones to a few deep ones.
REDIS_SETTINGS = [(256, 16), (64, 64), (16, 256), (4, 1024), (16, 1024)]
# Slurm decides under one lock, so it gains nothing from more.
SLURM_CLIENTS = [2, 8, 32]
# Long enough for a phase to meet a snapshot.
TAILS_SECONDS = 8
# Several times the silence that makes a node suspect, and long enough for slow growth to show.
# Ended allocations' keys pile up for 40 s at any rate, and that must be over within the first half.
OVERLOAD_SECONDS = 120
POLICIES = ["pack", "tight", "best-fit", "first-fit", "spread"]
NODE_LIST = "openb_node_list_gpu_node.csv"
POD_LIST_PREFIX = "openb_pod_list_"
QUEUE_POLICIES = ["short", "easy", "fifo"]
FEW_WAITING = 100
# For the jobs of a log that have no requested time. Users commonly ask for a few times what they need.
ASSUMED_WALLTIME = "3x"
# How many real tasks run at once.
SLOTS = 2
# Before each single task. HyperQueue's scheduler rests for 20 ms after a decision, which must not count.
IDLE_SECONDS = 0.1
PYTHON_CLIENT = ROOT / "clients/python"
# How many tasks share one client.
RUST_TASKS, PYTHON_TASKS = 1_000, 200
SMALL_CLUSTER = 100


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of the targets."""

    rounds: int = 3
    seconds: float = 4
    nodes: int = 1_000
    some_nodes: int = 10_000
    many_nodes: int = 100_000
    allocations: int = 1_000_000
    waiting: int = 100_000
    stall_scales: tuple[int, ...] = (1, 10)
    agents: int = 10_000
    sampled: int = 100
    sampling_seconds: int = 30
    warm_up_cycles: int = 2_000_000
    soak_seconds: int = 600
    seeds: int = 10
    tasks: int = 3_000
    slurm_tasks: int = 20
    single_tasks: int = 20
    array: int = 1_000_000
    chain_length: int = 10
    short_tasks: int = 12
    submissions: int = 200
    listed_jobs: int = 10_000
    pending_jobs: int = 1_000
    replay_speed: int = 120


TRIAL = Sizes(
    rounds=1,
    seconds=0.5,
    nodes=100,
    some_nodes=200,
    many_nodes=400,
    allocations=2_000,
    waiting=1_000,
    stall_scales=(1,),
    agents=50,
    sampled=5,
    sampling_seconds=3,
    warm_up_cycles=1,
    soak_seconds=6,
    seeds=1,
    tasks=100,
    slurm_tasks=4,
    single_tasks=5,
    array=5_000,
    chain_length=3,
    short_tasks=4,
    submissions=10,
    listed_jobs=50,
    pending_jobs=20,
    replay_speed=600,
)


@dataclass(frozen=True)
class Bench:
    allot: Path
    measure: Path
    peers: Peers
    data_dir: Path
    openb: Path | None
    swf: Path | None
    sizes: Sizes

    def stream(self) -> Figures:
        def probe(setting: tuple[int, int]) -> float:
            return float(self._redis(*setting, self.sizes.seconds / 3)["cycles_per_second"])

        connections, pipeline = max(REDIS_SETTINGS, key=probe)
        # What is compared with the run of few nodes comes just before and just after it.
        return {"redis_connections": connections, "redis_pipeline": pipeline} | self._in_turns(
            floor=lambda: self._floor("stream"),
            redis=lambda: self._redis(connections, pipeline, self.sizes.seconds),
            allot=lambda: self._allot("stream"),
            redis_packed=lambda: self._redis(connections, pipeline, self.sizes.seconds, "packed"),
            allot_large=lambda: self._allot("stream", nodes=self.sizes.many_nodes),
            allot_unlike=lambda: self._bench({"nodes": self.sizes.nodes}, "--unlike"),
        )

    def unary(self) -> Figures:
        return self._in_turns(floor=lambda: self._floor("unary"), allot=lambda: self._allot("unary"))

    def latency(self) -> Figures:
        return self._in_turns(
            floor=lambda: self._floor("unary", 1),
            allot=lambda: self._allot("unary", 1),
            redis=lambda: self._redis(1, 1, self.sizes.seconds / 2),
        )

    def tls(self) -> Figures:
        return self._in_turns(
            plain=lambda: self._allot("stream"), tls=lambda: self._bench({"nodes": self.sizes.nodes}, "--tls")
        )

    def acquire(self) -> Figures:
        seconds, python = self.sizes.seconds, _python_with_client()
        rust = partial(self._scale, "acquire", nodes=self.sizes.nodes, duration=_duration(seconds))

        def from_python(tasks: int) -> Figures:
            script = [
                python,
                PYTHON_CLIENT / "benchmarks/acquire.py",
                f"--tasks={tasks}",
                f"--seconds={seconds}",
            ]
            return rust(["sh", "-c", 'exec "$@" "$ALLOT_BROKER"', "sh", *script])

        return self._in_turns(
            stream=lambda: self._allot("stream"),
            rust=lambda: rust(tasks=RUST_TASKS),
            unary_one=lambda: self._allot("unary", 1),
            python_one=lambda: from_python(1),
            unary_many=lambda: self._allot("unary", PYTHON_TASKS),
            python_many=lambda: from_python(PYTHON_TASKS),
        )

    def interfaces(self) -> Figures:
        queue = {"waiting": FEW_WAITING, "jobs": self.sizes.pending_jobs}
        installed = commands.install(self.allot, self.data_dir)
        timer = [_python_with_client(), "-m", "driver.interfaces", installed, *queue.values()]
        counts = [SMALL_CLUSTER, self.sizes.many_nodes]
        return queue | {
            "clusters": [{"nodes": it} | self._scale("acquire", timer, nodes=it) for it in counts]
        }

    def queue(self) -> Figures:
        def side(queue: str, waiting: int) -> Callable[[], Figures]:
            flags = {"nodes": self.sizes.nodes, "queue": queue, "waiting": waiting}
            return partial(self._bench, self._load("stream", None) | flags)

        # The plain run is in the middle, near each that is compared with it.
        return self._in_turns(
            served_few=side("served", FEW_WAITING),
            served_many=side("served", self.sizes.waiting),
            plain=lambda: self._allot("stream"),
            blocked_few=side("blocked", FEW_WAITING),
            blocked_many=side("blocked", self.sizes.waiting),
        )

    def stalls(self) -> Figures:
        taken = [self._scale("stalls", scale=scale) for scale in self.sizes.stall_scales]
        return taken[0] | {"runs": [run for figures in taken for run in figures["runs"]]}

    def etcd(self) -> Figures:
        sizes, program = self.sizes, self.peers.program("etcd")
        return self._scale("etcd", etcd=program, rounds=sizes.rounds, duration=_duration(sizes.seconds))

    def waits(self) -> Figures:
        if self.swf is None:
            raise Failure("it needs --swf DIR")
        return {
            log.name.partition(".swf")[0]: {policy: self._replay(log, policy) for policy in QUEUE_POLICIES}
            for log in logs_in(self.swf)
        }

    def slurm(self) -> Figures:
        def run(clients: int) -> Figures:
            return slurm.measure(self.peers, self.data_dir, clients, self.sizes.seconds / 2)

        clients = max(SLURM_CLIENTS, key=lambda clients: float(run(clients)["cycles_per_second"]))
        return {"clients": clients} | self._in_turns(many=lambda: run(clients), one=lambda: run(1))

    def jobs(self) -> Figures:
        sizes, data_dir = self.sizes, self.data_dir
        steps = {"slots": SLOTS, "tasks": sizes.tasks, "samples": sizes.single_tasks}
        # Allotment is in the middle, near each that is compared with it.
        taken = self._in_turns(
            xargs=self._xargs,
            allot=lambda: self._scale("tasks", **steps, pause=_duration(IDLE_SECONDS)),
            hyperqueue=lambda: hyperqueue.measure(data_dir, **steps, pause_seconds=IDLE_SECONDS),
        )
        # Its daemon sets a task's groups, which no other user may do.
        if os.getuid() == 0:
            taken["slurm"] = [slurm.measure_tasks(self.peers, data_dir, SLOTS, sizes.slurm_tasks)]
        taken |= self._in_turns(
            submission=lambda: self._scale("array-submission", tasks=sizes.array),
            chains=lambda: self._scale("chains", nodes=sizes.some_nodes, length=sizes.chain_length),
        )
        return taken | {"slots": SLOTS, "memory": self._scale("array-memory", tasks=sizes.array)}

    def slurm_commands(self) -> Figures:
        sizes, take = self.sizes, partial(commands.measure, self.peers, self.allot, self.data_dir)
        submissions = take("submissions", sizes.rounds, SLOTS, sizes.submissions, sizes.short_tasks)
        return submissions | take("listings", sizes.rounds, sizes.listed_jobs)

    def autoscale(self) -> Figures:
        return autoscale.measure(self.allot, self.data_dir, self.sizes.replay_speed)

    def constraints(self) -> Figures:
        counts = [self.sizes.nodes, self.sizes.some_nodes, self.sizes.many_nodes]
        return {"clusters": [self._scale("sizes", nodes=nodes) for nodes in counts]}

    def large(self) -> Figures:
        count = self.sizes.allocations
        return self._scale("large", nodes=self.sizes.many_nodes, allocations=count, cycles=3 * count)

    def tails(self) -> Figures:
        def at_half_the_peak() -> Figures:
            rate = round(self._allot("stream")["cycles_per_second"] / 2)
            duration = _duration(TAILS_SECONDS)
            return self._scale("tails", nodes=self.sizes.nodes, rate=rate, duration=duration)

        return self._in_turns(rounds=at_half_the_peak)

    def agents(self) -> Figures:
        return self._scale("agents", count=self.sizes.agents)

    def overload(self) -> Figures:
        return self._scale(
            "overload", warm_up=self.sizes.warm_up_cycles, duration=_duration(OVERLOAD_SECONDS)
        )

    def sampling(self) -> Figures:
        duration = _duration(self.sizes.sampling_seconds)
        return self._scale("sampling", allocations=self.sizes.sampled, duration=duration)

    def packing(self) -> Figures:
        if self.openb is None:
            raise Failure("it needs --openb DIR")
        lists = sorted(self.openb.glob(f"{POD_LIST_PREFIX}*.csv"))
        if not lists:
            raise Failure(f"{self.openb} has no {POD_LIST_PREFIX}*.csv")
        nodes = self.openb / NODE_LIST
        return {
            pods.stem.removeprefix(POD_LIST_PREFIX): {
                policy: self._simulate(nodes, pods, policy) for policy in POLICIES
            }
            for pods in lists
        }

    def soak(self) -> Figures:
        return self._scale("soak", duration=_duration(self.sizes.soak_seconds))

    def _in_turns(self, **sides: Callable[[], Figures]) -> Figures:
        """Each side's figures, round by round. A change in the machine's speed reaches all sides."""
        rounds = [{name: side() for name, side in sides.items()} for _ in range(self.sizes.rounds)]
        return {name: [taken[name] for taken in rounds] for name in sides}

    def _allot(self, mode: str, concurrency: int | None = None, nodes: int | None = None) -> Figures:
        return self._bench(self._load(mode, concurrency) | {"nodes": nodes or self.sizes.nodes})

    def _bench(self, flags: Mapping[str, object], *switches: str) -> Figures:
        flags = {"duration": _duration(self.sizes.seconds), **flags}
        return figures([self.allot, "bench", "--json", *switches, *self._flags(flags)])

    def _floor(self, mode: str, concurrency: int | None = None) -> Figures:
        return figures([self.measure, "floor", *self._flags(self._load(mode, concurrency))])

    def _load(self, mode: str, concurrency: int | None) -> dict[str, object]:
        duration = _duration(self.sizes.seconds)
        return {"mode": mode, "concurrency": concurrency or IN_FLIGHT[mode], "duration": duration}

    def _redis(self, connections: int, pipeline: int, seconds: float, scripts: str = "hashes") -> Figures:
        flags = {
            "scripts": scripts,
            "redis-server": self.peers.program("redis-server"),
            "connections": connections,
            "pipeline": pipeline,
            "duration": _duration(seconds),
        }
        return figures([self.measure, "redis", *self._flags(flags)], self.peers.environment())

    def _xargs(self) -> Figures:
        tasks, lines = self.sizes.tasks, self.data_dir / "lines"
        lines.write_text("task\n" * tasks)
        start = time.perf_counter()
        output(["xargs", f"--arg-file={lines}", "--max-args=1", f"--max-procs={SLOTS}", "/bin/true"])
        return {"tasks": tasks, "tasks_per_second": tasks / (time.perf_counter() - start)}

    def _scale(self, name: str, client: Sequence[object] = (), /, **flags: object) -> Figures:
        command = [self.measure, name, *self._flags({"allot": self.allot, **flags}), "--", *client]
        return figures(command, timeout=PATIENCE_SECONDS + (self.sizes.soak_seconds if name == "soak" else 0))

    def _simulate(self, nodes: Path, pods: Path, policy: str) -> Figures:
        flags = [f"--nodes={nodes}", f"--pods={pods}", f"--policy={policy}", f"--seeds={self.sizes.seeds}"]
        printed = output([self.allot, "simulate", "openb", "--json", *flags])
        speed = re.search(r"(\d+) placements/s", printed.stderr)
        if speed is None:
            raise Failure(f"`allot simulate` did not say its speed: {printed.stderr}")
        # Seeds share the cores, and a broker places on one.
        cores = min(self.sizes.seeds, len(os.sched_getaffinity(0)))
        return {**json.loads(printed.stdout), "placements_per_second": int(speed[1]) / cores}

    def _replay(self, log: Path, policy: str) -> Figures:
        flags = [f"--policy={policy}", f"--assume-walltime={ASSUMED_WALLTIME}"]
        started = time.monotonic()
        replayed = figures([self.allot, "simulate", "swf", log, "--json", *flags])
        return {**replayed, "seconds": time.monotonic() - started}

    def _flags(self, flags: Mapping[str, object]) -> list[str]:
        flags = {**flags, "data_dir": self.data_dir}
        return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]


def logs_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.swf"), *folder.glob("*.swf.gz")])


@cache
def _python_with_client() -> str:
    """The client is installed anew for each run, since it is what is measured."""
    output([sys.executable, "-m", "pip", "install", "--disable-pip-version-check", PYTHON_CLIENT])
    return sys.executable


def _duration(seconds: float) -> str:
    return f"{round(1000 * seconds)}ms"


SECTIONS: dict[str, Callable[[Bench], Figures]] = {
    "stream": Bench.stream,
    "unary": Bench.unary,
    "latency": Bench.latency,
    "tls": Bench.tls,
    "acquire": Bench.acquire,
    "interfaces": Bench.interfaces,
    "queue": Bench.queue,
    "stalls": Bench.stalls,
    "waits": Bench.waits,
    "etcd": Bench.etcd,
    "slurm": Bench.slurm,
    "jobs": Bench.jobs,
    "slurm-commands": Bench.slurm_commands,
    "autoscale": Bench.autoscale,
    "sizes": Bench.constraints,
    "large": Bench.large,
    "tails": Bench.tails,
    "agents": Bench.agents,
    "overload": Bench.overload,
    "sampling": Bench.sampling,
    "packing": Bench.packing,
    "soak": Bench.soak,
}
