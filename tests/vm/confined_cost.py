"""Measures what confinement costs, beside `--confine off`: to start a run, to the work, and to sample.

    ALLOT_BIN=target/release/allot tests/run vm-cost

It exits with 1 if a run takes over a third longer. It needs a release build and an idle host.
"""

import statistics
import sys

from cluster import Cluster
from guest import boot, until

ROUNDS = 3
RUNS = 20
SAMPLED = 1000
WINDOW = 30
TIMED = "began=$EPOCHREALTIME; {}; echo $began $EPOCHREALTIME"
RUN = "allot run --cpus 1 --memory 200M --"
STARTS = TIMED.format(f"for _ in $(seq {RUNS}); do {RUN} true; done")
# It forks, touches memory and writes, which are what a cgroup counts.
WORK = "for _ in $(seq 10); do head -c 4M /dev/zero | tail | sha1sum >/tmp/sum; done"
# The work alone, without its start.
WORKS = f"{RUN} bash -c '{TIMED.format(WORK)}'"
FILL = f"""
    half() {{
        for _ in $(seq {SAMPLED // 2}); do
            sleep infinity </dev/null >/dev/null 2>&1 &
            allot enter $(allot request --cpus 0.001 --quiet 2>/dev/null) --pid $! >/dev/null
        done
    }}
    half & other=$!; half; wait $other
"""
AGENT_CPU = "systemctl show --value --property CPUUsageNSec allot-agent"


def main() -> None:
    times: dict[tuple[str, str], list[float]] = {}
    with boot() as guest:
        cluster = Cluster(guest)
        # In turns, so that a change in the host's load meets both.
        for mode in ["off", "on"] * ROUNDS:
            guest.root.run(f"echo ALLOT_CONFINE={mode} >>/etc/allot/agent.env; systemctl restart allot-agent")
            until("a node", lambda: cluster.alice.succeeds(f"{RUN} true"))
            for name, script, count in [("a run", STARTS, RUNS), ("its work", WORKS, 1)]:
                began, ended = map(float, cluster.alice.run(script).split())
                times.setdefault((name, mode), []).append((ended - began) / count)
        ratios = {}
        for name in ("a run", "its work"):
            off, on = (statistics.median(times[name, mode]) for mode in ("off", "on"))
            ratios[name] = on / off
            print(f"{name}: {off:.3f} s unconfined, {on:.3f} s confined: {on / off:.2f} times", flush=True)

        cluster.alice.write("fill", FILL)
        cluster.alice.start("bash -c 'bash fill; touch filled'")
        until("the allocations", lambda: cluster.alice.succeeds("sleep 5; test -e filled"), patience=3600)
        before, after = map(
            int, guest.root.run(f"sleep 10; {AGENT_CPU}; sleep {WINDOW}; {AGENT_CPU}").split()
        )
        sampled = sum(it["used"] is not None for it in cluster.allocations())
        print(
            f"the agent, with {sampled} allocations sampled: {(after - before) / 1e9 / WINDOW:.1%} of a core"
        )
    sys.exit(ratios["a run"] > 4 / 3)


if __name__ == "__main__":
    main()
