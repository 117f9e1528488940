"""measure.py ALLOT [FLAGS]: times the page in Chromium while `allot bench FLAGS` loads its broker.

With `--waiting COUNT` in place of the flags, that many requests wait, and up to ten a second come and go.
With `--array COUNT`, an array of that many tasks runs, and the pages of jobs are timed.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import grpc
from chrome import launch
from playwright.sync_api import sync_playwright
from waiters import PATIENT, enqueue

import allotment
from allotment import pb

BINARY = sys.argv[1]
SECONDS = 20
# From each key to the frame after it, and every task that held the page up for 50 ms or more.
OBSERVE = """() => {
  Object.assign(window, { keys: [], stalls: [] });
  addEventListener("keydown", ({ timeStamp }) =>
    requestAnimationFrame(() => setTimeout(() => keys.push(performance.now() - timeStamp))));
  new PerformanceObserver((list) => stalls.push(...list.getEntries().map((task) => task.duration)))
    .observe({ type: "longtask" });
}"""


# Each address, and an element that shows that it has loaded.
CLUSTER_PAGES = {
    "allocations": "#allocation-list .row",
    "timeline": "#timeline-rows .lane",
    "history?of=allocations": "#past-allocations .row",
    "history?of=events&q=nowhere": "#history-note:has-text('in all')",
    "usage": "#account-list .row",
}
ARRAY_PAGES = {
    "jobs": "#live-jobs .row",
    "jobs/1": "#task-list .row",
    "jobs/1?task=999999": "#attempts :text('It has not started')",
    "jobs/1?state=running": "#task-list .row:first-child:has-text('running')",
}


def open_each(page, pages):
    """Milliseconds from a click on a link to the frame that shows its page."""
    figures = {}
    for address, loaded in pages.items():
        began = time.monotonic()
        page.evaluate("address => location.hash = '#/' + address", address)
        page.locator(loaded).first.wait_for(timeout=60_000)
        figures[address] = round(1000 * (time.monotonic() - began))
        page.wait_for_timeout(1000)
    return figures


def measure(page, address):
    began = time.monotonic()
    page.goto(f"http://{address}/")
    page.wait_for_function("() => /[1-9]/.test(document.getElementById('node-count').textContent)", timeout=0)
    figures = {"load_seconds": round(time.monotonic() - began, 1)}
    page.evaluate(OBSERVE)
    page.locator("#map").focus()
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        page.keyboard.press("ArrowRight")
        page.wait_for_timeout(100)
    keys, stalls = sorted(page.evaluate("keys")), page.evaluate("stalls")
    heap = "performance.memory.usedJSHeapSize"
    counts = {name: page.inner_text(f"#{name}") for name in ["node-count", "queue-count", "link"]}
    figures["heap_with_garbage_mib"] = page.evaluate(heap) >> 20
    page.request_gc()
    return figures | {
        **counts,
        "key_p50_ms": round(keys[len(keys) // 2]),
        "key_p95_ms": round(keys[len(keys) * 95 // 100]),
        "longest_task_ms": max(stalls, default=None),
        "heap_mib": page.evaluate(heap) >> 20,
    }


def wait_until_full(address):
    def allocations():
        status = subprocess.check_output([BINARY, "status", "--json", "--broker", address])
        return json.loads(status)["allocations"]

    before = 0
    while not 0 < (now := allocations()) <= before * 1.01:
        before = now
        time.sleep(3)


def fill_queue(address, count):
    client = allotment.Client(address)
    client.heartbeats(*[pb.NodeCapacity(name=f"n{at}", cpu_cores=4, memory_gb=16) for at in range(100)])
    client.pipeline([{"cpus": 4, "walltime": "1h"}] * 100)
    enqueue(address, [{"tenant": f"t{at % 20}", "walltime": "1h"} for at in range(count)])

    def churn():
        # Until the broker is stopped.
        with suppress(grpc.RpcError, allotment.Unreachable):
            while True:
                client.cancel(*enqueue(address, [{}]))
                time.sleep(0.1)

    threading.Thread(target=churn, daemon=True).start()


with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
    log = Path(directory, "log")
    serve = [BINARY, "serve", "--listen", "127.0.0.1:0", "--data-dir", f"{directory}/data"]
    Path(directory, "allot.toml").write_text(PATIENT)
    serve += ["--config", f"{directory}/allot.toml"]
    with log.open("w") as output:
        processes = [subprocess.Popen([*serve, "--suspect-after", "1m"], stderr=output)]
    try:
        while "listening on" not in log.read_text():
            assert processes[0].poll() is None, log.read_text()
            time.sleep(0.1)
        address = log.read_text().split("listening on ")[1].split()[0]
        if sys.argv[2:3] == ["--waiting"]:
            fill_queue(address, int(sys.argv[3]))
        elif sys.argv[2:3] == ["--array"]:
            flags = [
                "--run-jobs",
                "--allow-root-jobs",
                "--confine",
                "off",
                "--cpus",
                "8",
                "--broker",
                address,
            ]
            processes.append(subprocess.Popen([BINARY, "agent", "--state-dir", f"{directory}/agent", *flags]))
            array = ["--array", f"1-{sys.argv[3]}", "--wait-for-nodes", "--broker", address]
            subprocess.run([BINARY, "submit", *array, "--", "sleep", "0.2"], check=True)
        else:
            bench = [BINARY, "bench", "--broker", address, "--duration", "10m", *sys.argv[2:]]
            processes.append(subprocess.Popen(bench))
            wait_until_full(address)
        page = launch(playwright).new_page(viewport={"width": 1440, "height": 1250})
        pages = {"--waiting": {}, "--array": ARRAY_PAGES}.get("".join(sys.argv[2:3]), CLUSTER_PAGES)
        print(json.dumps(measure(page, address) | {"open_ms": open_each(page, pages)}))
    finally:
        for process in processes:
            with process:
                process.kill()
