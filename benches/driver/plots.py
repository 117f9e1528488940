"""The page's plots. Each function draws on an empty figure."""

from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from .results import Results, column
from .targets import CYCLES, FGD, KINDS

OURS, THEIRS = "#1f6fb2", "#9a9a9a"
# Text stays text, and equal figures give equal files.
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "allotment",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
INCHES = (8, 3.2)

Plot = Callable[[Figure, Results], None]


def save(plot: Plot, results: Results, path: Path) -> None:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=INCHES, layout="constrained")
        plot(figure, results)
        path.parent.mkdir(exist_ok=True)
        figure.savefig(path, metadata={"Date": None})


def throughput(figure: Figure, results: Results) -> None:
    few, many = (results["stream"][side][0]["nodes"] for side in ("allot", "allot_large"))
    sides = {
        "allot": f"Allotment, {few:,} nodes",
        "allot_large": f"Allotment, {many:,} nodes",
        "redis_packed": "Redis, on packed strings",
        "redis": "Redis, on hashes",
    }
    rates = [results.median("stream", side, CYCLES) for side in sides]
    axes = figure.subplots()
    bars = axes.barh(list(sides.values()), rates, color=[OURS if "allot" in s else THEIRS for s in sides])
    axes.bar_label(bars, [f"{rate:,.0f}" for rate in rates], padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.15)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.locator_params(axis="x", nbins=5)
    axes.set_xlabel("Durable cycles a second, pipelined")


def sizes(figure: Figure, results: Results) -> None:
    clusters = results["sizes"]["clusters"]
    axes = figure.subplots()
    for kind, label in KINDS.items():
        micros = [cluster["pipelined_us"][kind] for cluster in clusters]
        axes.loglog(column(clusters, "nodes"), micros, marker="o", label=label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,.0f}")
        axis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.set(xlabel="Nodes", ylabel="Microseconds for a decision")
    figure.legend(loc="outside right upper", frameon=False)


def soak(figure: Figure, results: Results) -> None:
    samples = results["soak"]["samples"]
    minutes = [seconds / 60 for seconds in column(samples, "seconds")]
    panels = {"resident_bytes": "Resident, MB", "disk_bytes": "On disk, MB"}
    for axes, (key, label) in zip(figure.subplots(ncols=2), panels.items(), strict=True):
        megabytes = [size / 1e6 for size in column(samples, key)]
        axes.plot(minutes, megabytes, color=OURS)
        axes.set(xlabel="Minutes at the peak rate", ylabel=label, ylim=(0, 1.1 * max(megabytes)))


def packing(figure: Figure, results: Results) -> None:
    lists = {name: policies for name, policies in results["packing"].items() if name in FGD}
    colours = {"best-fit": THEIRS, "pack": "#8fbce0", "tight": OURS}
    width = 1 / (len(colours) + 1)
    axes = figure.subplots()
    for place, (policy, colour) in enumerate(colours.items(), start=-1):
        leads = [policies[policy]["gpu_allocation_percent"] - FGD[name] for name, policies in lists.items()]
        axes.bar([at + place * width for at in range(len(lists))], leads, width, color=colour, label=policy)
    axes.axhline(0, color="black", linewidth=0.8)
    axes.set_xticks(range(len(lists)), list(lists))
    axes.set_ylabel("GPUs granted, points above FGD")
    figure.legend(loc="outside right upper", frameon=False)
