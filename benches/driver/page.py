"""Writes the tables and plots between the markers of the page."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from . import plots
from .process import Failure, Figures
from .results import Missing, Results
from .targets import (
    CYCLES,
    FGD,
    INTERFACES,
    KINDS,
    LONGEST,
    ONE_TASK,
    P50,
    SLOWDOWN,
    STALL_CASES,
    TARGETS,
    TASKS,
    is_mostly_assumed,
    stall_ratio,
)

BEGIN, END = "<!-- benches/run writes from here -->", "<!-- to here -->"
PLOTS = "performance"
# What only some cases of `stalls` measure, or only unless they stall.
STALL_FIGURES = {
    "first_page_ms": "first page in {first_page_ms:,.0f} ms",
    "all_pages_ms": "all in {all_pages_ms:,.0f} ms",
    "dropped_cpu_ms": "{dropped_cpu_ms:,.0f} ms of CPU in the second after a drop (else {usual_cpu_ms:,.0f})",
    "refusal_ms": "the earliest start for a rack in {refusal_ms:,.0f} ms",
    "releases_per_second": "{releases_per_second:,.0f} releases/s",
    "cycles_per_second": "{cycles_per_second:,.0f} cycles/s, from {plain_cycles_per_second:,.0f}",
}


def write(results: Results, template: Path, page: Path) -> None:
    before, _, rest = template.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise Failure(f"{template} lacks the markers {BEGIN} and {END}")
    blocks = [results.provenance()]
    for title, table, plot in PARTS:
        blocks.append(f"### {title}")
        try:
            blocks.append(table(results))
        except Missing as missing:
            blocks.append(f"{str(missing).capitalize()}.")
        if plot is not None:
            name = f"{PLOTS}/{plot.__name__}.svg"
            try:
                plots.save(plot, results, page.parent / name)
                blocks.append(f"![{title}]({name})")
            except Missing:
                (page.parent / name).unlink(missing_ok=True)
    page.write_text("\n\n".join([before + BEGIN, *blocks, END + after]), encoding="utf-8")


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = ("| " + " | ".join(row) + " |" for row in [header, *rows])
    return "\n".join([head, "|---" * len(header) + "|", *body])


def targets(results: Results) -> str:
    rows = []
    for measure, target, judge in TARGETS:
        try:
            measured, is_met = judge(results)
            rows.append([measure, target, measured, "met" if is_met else "**missed**"])
        except Missing as missing:
            rows.append([measure, target, "", f"**{missing}**"])
    return _table(["Measure", "Target", "Measured", "Result"], rows)


def _peers(results: Results) -> str:
    def cell(section: str, words: Callable[[], str]) -> str:
        try:
            return words().format(**results[section])
        except Missing as missing:
            return str(missing)

    def rate(section: str, side: str, note: str = "") -> str:
        return cell(section, lambda: f"{results.median(section, side, CYCLES):,.0f}{note}")

    def p50(section: str, side: str) -> str:
        return cell(section, lambda: f"{results.median(section, side, P50):.2f} ms")

    redis = rate("stream", "redis", " ({redis_connections} connections, {redis_pipeline} deep)")
    rows = [
        ["Allotment", rate("stream", "allot"), rate("unary", "allot"), p50("latency", "allot"), "yes"],
        ["Allotment, 100,000 nodes", rate("stream", "allot_large"), "", "", "yes"],
        ["Allotment, no two requests alike", rate("stream", "allot_unlike"), "", "", "yes"],
        ["Allotment, on three members of etcd", rate("etcd", "allot"), "", "", "yes"],
        ["The floor", rate("stream", "floor"), rate("unary", "floor"), p50("latency", "floor"), "yes"],
        ["Redis and Lua, on hashes", redis, "", p50("latency", "redis"), "yes"],
        ["Redis and Lua, on packed strings", rate("stream", "redis_packed"), "", "", "yes"],
        ["etcd, a transaction for each call", "", rate("etcd", "transactions"), "", "yes"],
        ["Slurm", "", rate("slurm", "many", " ({clients} clients)"), p50("slurm", "one"), "no"],
    ]
    return _table(["System", "Cycles/s, pipelined", "Cycles/s, unary", "One client, p50", "Synced"], rows)


def _tasks(results: Results) -> str:
    jobs = results["jobs"]

    def rate(side: str) -> str:
        if side not in jobs:
            return "not measured"
        tasks = results.median("jobs", side, TASKS)
        return f"{tasks:,.0f}" if tasks >= 10 else f"{tasks:.1f}"

    def one_task(side: str) -> str:
        return f"{results.median('jobs', side, ONE_TASK):.2f} ms"

    rows = [
        ["Allotment", rate("allot"), one_task("allot"), "yes"],
        [f"`xargs -P{jobs['slots']}`, which only starts processes", rate("xargs"), "", "no"],
        [f"HyperQueue {jobs['hyperqueue'][0]['version']}", rate("hyperqueue"), one_task("hyperqueue"), "no"],
        ["Slurm", rate("slurm"), "", "no"],
    ]
    return _table(["System", "Tasks of `/bin/true` a second", "One task from submit, p50", "Synced"], rows)


def _many_tasks(results: Results) -> str:
    jobs, median = results["jobs"], partial(results.median, "jobs")
    memory, chains = jobs["memory"], jobs["chains"][0]
    first, second = (memory[f"{which}_resident_bytes"] / 1e6 for which in ("first", "second"))
    array = f"an array of {memory['tasks']:,}"
    rows = [
        ["Submitting one task, p50", f"{median('submission', 'single_p50_ms'):.2f} ms"],
        [f"Submitting {array}, p50", f"{median('submission', 'array_p50_ms'):.2f} ms"],
        ["The same, held so that no task starts", f"{median('submission', 'held_array_p50_ms'):.2f} ms"],
        [f"Running {array}", f"{memory[TASKS]:,.0f} tasks/s"],
        ["Resident memory after one such array, and after two", f"{first:,.0f} MB, then {second:,.0f} MB"],
        [
            f"{chains['jobs']:,} jobs in chains on {chains['nodes']:,} nodes, from first submit to last end",
            f"{median('chains', TASKS):,.0f} tasks/s",
        ],
        ["The same, only submitting them", f"{median('chains', 'submitted_per_second'):,.0f} jobs/s"],
        ["The same, only running them", f"{median('chains', 'ended_per_second'):,.0f} tasks/s"],
    ]
    return _table(["Measure", "Measured"], rows)


def _slurm_commands(results: Results) -> str:
    taken = results["slurm-commands"]
    labels = {
        "sbatch": "{submissions:,} calls of `sbatch` from a shell loop",
        "array": "An array of {tasks:,} short tasks on {slots} slots",
        "squeue": "`squeue` over {jobs:,} pending jobs",
        "sacct": "`sacct` over {jobs:,} cancelled jobs",
    }

    def cell(side: str) -> str:
        if side not in taken:
            return "not measured"
        return f"{1000 * results.median('slurm-commands', side, 'seconds'):,.0f} ms"

    rows = [[label.format(**taken), cell(f"allot_{it}"), cell(f"slurm_{it}")] for it, label in labels.items()]
    return _table(["Measure", "Allotment", "Slurm"], rows)


def _acquire(results: Results) -> str:
    pairs = [
        ("Rust's `Client`, from 1,000 tasks", "rust", "The stream", "stream"),
        ("Python's `Client`, one at a time", "python_one", "Unary, one in flight", "unary_one"),
        ("Python's `AsyncClient`, from 200 tasks", "python_many", "Unary, 200 in flight", "unary_many"),
    ]

    def rate(side: str) -> str:
        return f"{results.median('acquire', side, CYCLES):,.0f}"

    rows = [[client, rate(ours), bench, rate(theirs)] for client, ours, bench, theirs in pairs]
    return _table(["Client", "Cycles/s", "`allot bench` beside it", "Cycles/s"], rows)


def _interfaces(results: Results) -> str:
    taken = results["interfaces"]
    clusters = taken["clusters"]

    def cell(time: Figures) -> str:
        if "ms" in time:
            return f"{time['ms']:,.{1 if time['ms'] < 10 else 0}f}"
        return "**failed**" if "error" in time else f"**over {1000 * time['over_seconds']:,}**"

    rows = [
        [
            f"`{rows[0]['call']}`",
            *("; ".join(cell(it[way]) for it in rows if way in it) for way in INTERFACES),
        ]
        for rows in zip(*(cluster["rows"] for cluster in clusters), strict=True)
    ]
    sizes = "; then on ".join(
        "{nodes:,} nodes with {allocations:,} allocations".format(**it) for it in clusters
    )
    legend = (
        f"Milliseconds on {sizes}.\nOn each, {taken['waiting']:,} requests and {taken['jobs']:,} jobs wait."
    )
    return f"{legend}\n\n" + _table(["Call", *INTERFACES.values()], rows)


def _autoscale(results: Results) -> str:
    taken = results["autoscale"]
    rows = [
        [
            label,
            f"{taken[fleet]['machine_hours']:.1f}",
            *(f"{taken[fleet][f'{it}_wait_seconds']:,.0f} s" for it in ("mean", "median", "max")),
        ]
        for fleet, label in [("scaled", "Under `allot autoscale`"), ("fixed", "Fixed at its peak")]
    ]
    legend = (
        "{jobs} jobs, for which the scaler's peak is {peak[cpu]} CPU and {peak[gpu]} GPU machines.\n"
        "Times are those of the replay, which runs {speed} times as fast as the clock."
    ).format(**taken, **taken["scaled"])
    return f"{legend}\n\n" + _table(
        ["Fleet", "Machine-hours", "Mean wait", "Median wait", "Longest wait"], rows
    )


def _sizes(results: Results) -> str:
    clusters = results["sizes"]["clusters"]
    rows = [
        [
            label,
            *(f"{c['p50_ms'][kind]:.2f} ms; {c['pipelined_us'][kind]:.1f} µs" for c in clusters),
        ]
        for kind, label in KINDS.items()
    ]
    legend = "One client's p50 of a grant; then the time for each of many pipelined dry runs, with no sync."
    return f"{legend}\n\n" + _table(["Request", *(f"{c['nodes']:,} nodes" for c in clusters)], rows)


def _tails(results: Results) -> str:
    cases = {"quiet": "Quiet", "snapshot": "A snapshot", "listing": "A listing", "watchers": "100 watchers"}
    p99s = [f"{results.median('tails', 'rounds', f'{case}_p99_ms'):.1f} ms" for case in cases]
    rate = results.median("tails", "rounds", "rate")
    restarts = results.median("tails", "rounds", "watcher_restarts")
    header = ["Cycles/s offered", *cases.values(), "Restarts of the watcher of everything"]
    return _table(header, [[f"{rate:,.0f}", *p99s, f"{restarts:.0f}"]])


def _soak(results: Results) -> str:
    return f"{results['soak'][CYCLES]:,.0f} cycles a second."


def _packing(results: Results) -> str:
    packing = results["packing"]
    policies = list(next(iter(packing.values())))
    words = "{gpu_allocation_percent:.2f} ({placed_percent:.1f})"
    rows = [
        [name, f"{FGD[name]:.2f}" if name in FGD else "", *(words.format(**runs[p]) for p in policies)]
        for name, runs in packing.items()
    ]
    slowest = (min(runs[p]["placements_per_second"] for runs in packing.values()) for p in policies)
    rows.append(["Placements/s on a core, slowest list", "", *(f"{rate:,.0f}" for rate in slowest)])
    legend = "The percentage of the GPUs that is granted and, in brackets, of the pods that are placed."
    return f"{legend}\n\n" + _table(["Pod list", "FGD (published)", *(f"`{p}`" for p in policies)], rows)


def _queue(results: Results) -> str:
    rows: list[list[str]] = []
    for side, rounds in results["queue"].items():
        rate = results.median("queue", side, CYCLES)
        if side == "plain":
            rows.insert(0, ["Empty", "0", f"{rate:,.0f}", "0%"])
            continue
        queues = [taken["queue"] for taken in rounds]
        waiting = statistics.median(queue["mean_waiting"] for queue in queues)
        started = sum(queue["started"] for queue in queues) / sum(taken["cycles"] for taken in rounds)
        rows.append([queues[0]["service"].capitalize(), f"{waiting:,.0f}", f"{rate:,.0f}", f"{started:.0%}"])
    return _table(["The queue is", "Mean length", "Cycles/s", "Grants that had waited"], rows)


def _stalls(results: Results) -> str:
    stalls = results["stalls"]

    def row(run: Figures) -> list[str]:
        notes = [words.format(**run) for key, words in STALL_FIGURES.items() if key in run]
        if "gang_started" in run:
            notes.append("the gang starts" if run["gang_started"] else "**the gang has not started**")
        if run["stalled"]:
            notes.append(f"**{run['stalled']}: over {stalls['deadline_seconds']} s**")
        # The renewals of a broker that was killed would have waited longer.
        least = "≥ " if run["stalled"] else ""
        return [
            STALL_CASES[run["case"]],
            str(run["scale"]),
            f"{run['quiet_p99_ms']:,.2f} ms",
            f"{least}{run['p99_ms']:,.2f} ms ({stall_ratio(run):,.1f} times)",
            f"{least}{run['max_ms']:,.1f} ms",
            "; ".join(notes),
        ]

    runs = sorted(stalls["runs"], key=lambda run: list(STALL_CASES).index(run["case"]))
    return _table(["Case", "Scale", "Quiet p99", "p99", "Longest", "Other figures"], map(row, runs))


def _waits(results: Results) -> str:
    rows = [
        [
            name + (" (walltimes assumed)" if is_mostly_assumed(replay) else ""),
            f"`{policy}`",
            f"{replay[SLOWDOWN]:,.1f}",
            f"{replay['mean_wait_seconds']:,.0f} s",
            f"{replay[LONGEST]:,.0f} s",
        ]
        for name, runs in results["waits"].items()
        for policy, replay in runs.items()
    ]
    return _table(["Log", "Policy", "Mean bounded slowdown", "Mean wait", "Longest wait"], rows)


PARTS: list[tuple[str, Callable[[Results], str], plots.Plot | None]] = [
    ("Beside the peers", _peers, plots.throughput),
    ("Targets", targets, None),
    ("Leases through a client library", _acquire, None),
    ("Everyday calls", _interfaces, None),
    ("Jobs on two slots", _tasks, None),
    ("Jobs on made-up nodes", _many_tasks, None),
    ("Slurm's commands", _slurm_commands, None),
    ("Autoscaling", _autoscale, None),
    ("Constraints and cluster size", _sizes, plots.sizes),
    ("p99 of a grant at half the peak", _tails, None),
    ("Ten minutes at the peak", _soak, plots.soak),
    ("With requests waiting", _queue, None),
    ("Renewals beside a costly queue", _stalls, None),
    ("Waits on real logs", _waits, None),
    ("GPU packing", _packing, plots.packing),
]
