"""Each target, what was measured for it, and whether that meets it."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from .process import Figures
from .results import Missing, Results, column

# The share of the GPUs that FGD grants, from the result files of hkust-adsl/kubernetes-scheduler-simulator
# (Weng et al., "Beware of Fragmentation", USENIX ATC 2023).
FGD = {"default": 95.39, "cpu250": 93.41, "gpushare100": 86.90, "gpuspec33": 94.55, "multigpu50": 97.18}
# The mean bounded slowdown of EASY backfilling on this log, from Gaussier et al., "Improving Backfilling by
# using Machine Learning to Predict Running Times", SC 2015.
KTH, KTH_EASY = "KTH-SP2", 92.6
SLOWDOWN, LONGEST = "mean_bounded_slowdown", "max_wait_seconds"
# A level that snapshots and trimming make uneven still varies by less than this.
LEVEL = 1.1
CYCLES, P50 = "cycles_per_second", "grant_p50_ms"
TASKS, ONE_TASK = "tasks_per_second", "one_task_p50_ms"
# The requests whose cost is shown at each size of cluster.
KINDS = {
    "plain": "Plain",
    "selector": "Selector",
    "gpu_model": "GPU model",
    "gang": "Gang",
    "gang_within_rack": "Gang within a rack",
}
INTERFACES = {"command": "Command", "python": "Python", "http": "HTTP"}
STALL_CASES = {
    "sets": "Waiting sets",
    "listing": "Listing waiting gangs",
    "selectors": "Long selectors",
    "preemption": "Mass preemption",
    "one-node": "One crowded node",
    "bookings": "Many bookings",
}


class Verdict(NamedTuple):
    measured: str
    is_met: bool


Judge = Callable[[Results], Verdict]


def _ratio(above: Sequence[float], below: Sequence[float], is_met: Callable[[float], bool]) -> Verdict:
    ratios = [top / bottom for top, bottom in zip(above, below, strict=True)]
    median = statistics.median(ratios)
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if len(ratios) > 1 else ""
    return Verdict(f"{median:.2f} times{spread}", is_met(median))


def _sides(section: str, above: str, below: str, key: str, is_met: Callable[[float], bool]) -> Judge:
    return lambda r: _ratio(column(r[section][above], key), column(r[section][below], key), is_met)


def _beside_plain(side: str, least: float, results: Results) -> Verdict:
    if "plain" not in results["queue"]:
        raise Missing("not measured")
    return _sides("queue", side, "plain", CYCLES, lambda ratio: ratio >= least)(results)


def stall_ratio(run: Figures) -> float:
    return float(run["p99_ms"] / run["quiet_p99_ms"])


def _stalled_renewals(results: Results) -> Verdict:
    runs = results["stalls"]["runs"]
    if stalled := sum(run["stalled"] is not None for run in runs):
        return Verdict(f"{stalled} of {len(runs)} runs stalled", False)
    worst = max(map(stall_ratio, runs))
    return Verdict(f"{worst:,.2f} times, the worst of {len(runs)} runs", worst <= 5)


def _queue_listing(results: Results) -> Verdict:
    times = [run.get("all_pages_ms") for run in results["stalls"]["runs"] if run["case"] == "listing"]
    if None in times:
        return Verdict("stalled", False)
    return Verdict(f"{max(times) / 1000:.2f} s", max(times) <= 1000)


def _rejection(results: Results) -> Verdict:
    large = results["large"]
    return _ratio([large["rejection_p50_ms"]], [large[P50]], lambda ratio: ratio <= 2)


def _rejection_beside_small(results: Results) -> Verdict:
    grant = results.median("latency", "allot", P50)
    return _ratio([results["large"]["rejection_p50_ms"]], [grant], lambda ratio: ratio <= 2)


def _tail(key: str, results: Results) -> Verdict:
    rounds = results["tails"]["rounds"]
    quiet = column(rounds, "quiet_p99_ms")
    # Other work on the machine would raise the baseline, and so make the target easy.
    if max(quiet) > 2 * min(quiet):
        raise Missing("the quiet rounds disagree")
    return _ratio(column(rounds, key), quiet, lambda ratio: ratio <= 2)


def _resident(results: Results) -> Verdict:
    steady, peak = results["large"]["resident_bytes"], results["large"]["peak_resident_bytes"]
    return Verdict(f"{steady / 1e6:,.0f} MB; {peak / 1e6:,.0f} MB at the peak", steady <= 500e6)


def _restart(results: Results) -> Verdict:
    seconds = results["large"]["restart_seconds"]
    return Verdict(f"{seconds:.1f} s", seconds <= 0.7)


def _reconnect(results: Results) -> Verdict:
    agents = results["agents"]
    words = "{lost} lost, {suspect} suspect; all back in {reconnect_seconds:.1f} s"
    return Verdict(words.format(**agents), agents["lost"] == 0)


def _steady(results: Results) -> Verdict:
    percent = results["agents"]["steady_core_percent"]
    return Verdict(f"{percent:.1f}%", percent <= 20)


def _sampling(results: Results) -> Verdict:
    sampling = results["sampling"]
    words = "{core_percent:.1f}%; {unsampled_core_percent:.1f}% with `--no-sampling`"
    return Verdict(words.format(**sampling), sampling["core_percent"] < 2)


def _growth(early: float, late: float) -> Verdict:
    return Verdict(f"{early / 1e6:,.0f} MB, then {late / 1e6:,.0f} MB", late <= LEVEL * early)


def _soak(key: str, results: Results) -> Verdict:
    samples = column(results["soak"]["samples"], key)
    third = len(samples) // 3
    if third == 0:
        raise Missing("too few samples")
    return _growth(max(samples[third:-third]), max(samples[-third:]))


def _overload_memory(results: Results) -> Verdict:
    return _growth(results["overload"]["resident_bytes_early"], results["overload"]["resident_bytes_late"])


def _overload_liveness(results: Results) -> Verdict:
    overload = results["overload"]
    words = (
        "{nodes_suspect} suspect, {leases_expired} expired; "
        "p99 {heartbeat_p99_ms:.1f} ms and {renewal_p99_ms:.1f} ms"
    )
    return Verdict(words.format(**overload), overload["nodes_suspect"] == overload["leases_expired"] == 0)


def _leads(packing: Figures, policy: str) -> list[float]:
    """Points above FGD, on each list that it has a figure for."""
    leads = [packing[name][policy]["gpu_allocation_percent"] - FGD[name] for name in FGD if name in packing]
    if not leads:
        raise Missing("no list with a figure for FGD")
    return leads


def _worst_list(policy: str, margin: float, results: Results) -> Verdict:
    worst = min(_leads(results["packing"], policy))
    return Verdict(f"{worst:+.2f} points", worst > -margin)


def _mean_list(results: Results) -> Verdict:
    mean = statistics.mean(_leads(results["packing"], "tight"))
    return Verdict(f"{mean:+.2f} points", mean > 0)


def _tight_speed(results: Results) -> Verdict:
    slowest = min(policies["tight"]["placements_per_second"] for policies in results["packing"].values())
    return Verdict(f"{slowest:,.0f}", slowest >= 5000)


def _kth(results: Results) -> Figures:
    """The archive's file names go on with a year and a version."""
    logs: list[Figures] = [runs for name, runs in results["waits"].items() if name.startswith(KTH)]
    if not logs:
        raise Missing(f"no log of {KTH}")
    return logs[0]


def _easy(results: Results) -> Verdict:
    slowdown = _kth(results)["easy"][SLOWDOWN]
    return Verdict(f"{slowdown:.1f}", abs(slowdown / KTH_EASY - 1) <= 0.03)


def _over_easy(key: str, results: Results) -> dict[str, float]:
    """Assumed walltimes give the run times away, so a log that needs them is no evidence."""
    ratios = {
        name: runs["short"][key] / runs["easy"][key]
        for name, runs in results["waits"].items()
        if runs["easy"][key] > 0 and not is_mostly_assumed(runs["easy"])
    }
    if not ratios:
        raise Missing("no log with requested times and waits")
    return ratios


def _mean_slowdown(results: Results) -> Verdict:
    ratios = _over_easy(SLOWDOWN, results)
    mean = statistics.geometric_mean(ratios.values())
    return Verdict(f"{mean:.2f} times, the geometric mean of {len(ratios)}", mean <= 0.4)


def _beside_easy(key: str, most: float, results: Results) -> Verdict:
    ratios = _over_easy(key, results)
    worst = max(ratios, key=ratios.__getitem__)
    others = f", the worst of {len(ratios)} logs" if len(ratios) > 1 else ""
    return Verdict(f"{ratios[worst]:.2f} times on {worst}{others}", ratios[worst] <= most)


def is_mostly_assumed(replay: Figures) -> bool:
    return bool(2 * replay["assumed_walltimes"] > replay["jobs"])


def _replay_time(results: Results) -> Verdict:
    seconds = max(replay["seconds"] for replay in _kth(results).values())
    return Verdict(f"{seconds:.2f} s", seconds <= 3)


def _failover(side: str, most: float, results: Results) -> Verdict:
    times = column(results["etcd"][side], "seconds")
    words = f"{statistics.median(times):.2f} s; {max(times):.2f} s at the worst of {len(times)}"
    return Verdict(words, max(times) <= most)


def _array_submission(results: Results) -> Verdict:
    rounds = results["jobs"]["submission"]
    return _ratio(column(rounds, "array_p50_ms"), column(rounds, "single_p50_ms"), lambda ratio: ratio <= 2)


def _task_memory(results: Results) -> Verdict:
    each = results["jobs"]["memory"]["bytes_per_task"]
    # The broker keeps every task, so something else has shrunk, and hides what they cost.
    if each <= 0:
        raise Missing("the memory did not settle")
    return Verdict(f"{each:,.0f} bytes", each <= 100)


def _chains(results: Results) -> Verdict:
    rate = results.median("jobs", "chains", TASKS)
    return Verdict(f"{rate:,.0f}", rate >= 20_000)


def _beside_slurm(command: str, least: float, results: Results) -> Verdict:
    ours, theirs = f"allot_{command}", f"slurm_{command}"
    if ours not in results["slurm-commands"]:
        raise Missing("not measured")
    return _sides("slurm-commands", theirs, ours, "seconds", lambda ratio: ratio >= least)(results)


def _slowest_call(results: Results) -> Verdict:
    rows = [row for row in results["interfaces"]["clusters"][-1]["rows"] if not row["grows"]]
    times = [(row[way].get("ms"), row["call"]) for row in rows for way in INTERFACES if way in row]
    if unanswered := sum(ms is None for ms, _ in times):
        return Verdict(f"{unanswered} of {len(times)} calls failed or were cut off", False)
    ms, call = max(times)
    return Verdict(f"{ms:,.0f} ms, for `{call}`", ms <= 100)


def _machine_hours(results: Results) -> Verdict:
    scaled, fixed = ([results["autoscale"][fleet]["machine_hours"]] for fleet in ("scaled", "fixed"))
    return _ratio(scaled, fixed, lambda ratio: ratio < 1)


TARGETS: list[tuple[str, str, Judge]] = [
    (
        "Cycles/s on the stream, 1,000 nodes",
        "≥ 5 times Redis on hashes, and no less than 4",
        _sides("stream", "allot", "redis", CYCLES, lambda ratio: ratio >= 5),
    ),
    (
        "The same",
        "≥ 3 times Redis on packed strings",
        _sides("stream", "allot", "redis_packed", CYCLES, lambda ratio: ratio >= 3),
    ),
    (
        "Cycles/s by unary calls",
        "≥ 0.9 times the unary floor",
        _sides("unary", "allot", "floor", CYCLES, lambda ratio: ratio >= 0.9),
    ),
    (
        "One client, p50 of a grant",
        "≤ 1.25 times the floor",
        _sides("latency", "allot", "floor", P50, lambda ratio: ratio <= 1.25),
    ),
    (
        "Cycles/s with 100,000 nodes",
        "≥ 0.6 times that with 1,000",
        _sides("stream", "allot_large", "allot", CYCLES, lambda ratio: ratio >= 0.6),
    ),
    (
        "Cycles/s when no two requests are alike",
        "≥ 0.6 times the usual rate",
        _sides("stream", "allot_unlike", "allot", CYCLES, lambda ratio: ratio >= 0.6),
    ),
    (
        "Cycles/s with TLS and a token",
        "≥ 0.7 times that without",
        _sides("tls", "tls", "plain", CYCLES, lambda ratio: ratio >= 0.7),
    ),
    (
        "Cycles/s by Rust's `acquire`, from 1,000 tasks",
        "≥ 0.5 times the stream",
        _sides("acquire", "rust", "stream", CYCLES, lambda ratio: ratio >= 0.5),
    ),
    (
        "Cycles/s by Python's `acquire`, one at a time",
        "≥ 0.7 times unary calls, one at a time",
        _sides("acquire", "python_one", "unary_one", CYCLES, lambda ratio: ratio >= 0.7),
    ),
    (
        "The same, from 200 tasks",
        "≥ 0.3 times 200 unary calls in flight",
        _sides("acquire", "python_many", "unary_many", CYCLES, lambda ratio: ratio >= 0.3),
    ),
    ("The slowest everyday call on 100,000 nodes, but for full listings", "≤ 100 ms", _slowest_call),
    (
        "Cycles/s through a queue of 100",
        "≥ 0.4 times that with none",
        partial(_beside_plain, "served_few", 0.4),
    ),
    (
        "The same, of 100,000",
        "≥ 0.4 times that with none",
        partial(_beside_plain, "served_many", 0.4),
    ),
    (
        "Cycles/s past 100 blocked requests",
        "≥ 0.8 times that with none",
        partial(_beside_plain, "blocked_few", 0.8),
    ),
    (
        "The same, past 100,000",
        "≥ 0.8 times that with none",
        partial(_beside_plain, "blocked_many", 0.8),
    ),
    ("p99 of a renewal beside a costly queue", "≤ 5 times the quiet p99", _stalled_renewals),
    ("Listing all of a queue of gangs", "≤ 1 s", _queue_listing),
    ("`easy` on KTH-SP2, mean bounded slowdown", f"within 3% of the published {KTH_EASY}", _easy),
    ("`short`, mean bounded slowdown", "≤ 0.4 times that of `easy`", _mean_slowdown),
    ("The same", "≤ 0.6 times on every log", partial(_beside_easy, SLOWDOWN, 0.6)),
    ("`short`, longest wait", "≤ 1.5 times that of `easy`", partial(_beside_easy, LONGEST, 1.5)),
    ("Replaying KTH-SP2, slowest policy", "≤ 3 s", _replay_time),
    (
        "Cycles/s on three members of etcd",
        "≥ 10 times a transaction for each call",
        _sides("etcd", "allot", "transactions", CYCLES, lambda ratio: ratio >= 10),
    ),
    ("A grant after `kill -9` of the leader", "≤ 5 s", partial(_failover, "kill", 5)),
    ("A grant after a clean stop of the leader", "≤ 1 s", partial(_failover, "stop", 1)),
    (
        "Tasks of `/bin/true` a second, on two slots",
        "≥ 2 times HyperQueue",
        _sides("jobs", "allot", "hyperqueue", TASKS, lambda ratio: ratio >= 2),
    ),
    (
        "From submit until one task has run, idle",
        "no slower than HyperQueue",
        _sides("jobs", "allot", "hyperqueue", ONE_TASK, lambda ratio: ratio <= 1),
    ),
    ("Submitting an array of 1,000,000", "≤ 2 times one task", _array_submission),
    ("The broker's memory for each ended task", "≤ 100 bytes", _task_memory),
    ("Tasks/s of 100,000 jobs in chains, on 10,000 nodes", "≥ 20,000", _chains),
    ("The speed of `sbatch` in a shell loop", "≥ that of Slurm", partial(_beside_slurm, "sbatch", 1)),
    ("The speed of an array of short tasks", "≥ 20 times Slurm", partial(_beside_slurm, "array", 20)),
    ("The speed of `squeue` over 10,000 jobs", "≥ that of Slurm", partial(_beside_slurm, "squeue", 1)),
    ("The speed of `sacct` over 10,000 jobs", "≥ that of Slurm", partial(_beside_slurm, "sacct", 1)),
    (
        "Machine-hours of bursts under `allot autoscale`",
        "fewer than a fleet fixed at the peak",
        _machine_hours,
    ),
    ("An explained rejection, 100,000 full nodes", "≤ 2 times a grant on that cluster", _rejection),
    ("The same", "≤ 2 times a grant on 1,000 nodes", _rejection_beside_small),
    ("p99 at half the peak, during a snapshot", "≤ 2 times the quiet p99", partial(_tail, "snapshot_p99_ms")),
    ("The same, during a full listing", "≤ 2 times the quiet p99", partial(_tail, "listing_p99_ms")),
    ("The same, with 100 watchers", "≤ 2 times the quiet p99", partial(_tail, "watchers_p99_ms")),
    ("100,000 nodes and 1,000,000 allocations", "≤ 500 MB resident", _resident),
    ("The same, after `kill -9`", "serving in ≤ 0.7 s", _restart),
    ("10,000 agents reconnect at once", "none lost", _reconnect),
    ("The same, once steady", "≤ 20% of a core", _steady),
    ("Ten minutes at the peak: memory", "levels off", partial(_soak, "resident_bytes")),
    ("Ten minutes at the peak: disk", "levels off", partial(_soak, "disk_bytes")),
    ("Overload: memory", "does not grow", _overload_memory),
    ("Overload: heartbeats and renewals", "get through", _overload_liveness),
    ("An agent that samples 100 allocations", "< 2% of a core", _sampling),
    ("`pack` against FGD, worst list", "within 0.5 points", partial(_worst_list, "pack", 0.5)),
    ("`tight` against FGD, mean of the lists", "ahead", _mean_list),
    ("`tight` against FGD, worst list", "within 0.3 points", partial(_worst_list, "tight", 0.3)),
    ("`tight`, placements/s on its slowest list", "≥ 5,000", _tight_speed),
]
