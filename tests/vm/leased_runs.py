"""Times fifty runs of 2 s on a lease, thirteen at a time, on a secured cluster and on a plain broker.

    ALLOT_BIN=target/release/allot tests/run vm-runs

It exits with 1 if the secured cluster takes over a fifth longer, or if the runs leave anything behind.
It needs a release build and an idle host: under emulation, a debug build's runs time out.
"""

import statistics
import sys

from cluster import Cluster
from guest import User, boot, until

ROUNDS = 3
OFFER = "--cpus 13"
PLAIN = "127.0.0.1:7412"
# Three more than fit, so that some wait. All fifty at once would starve the emulated processors.
RUNS = """
    began=$EPOCHREALTIME
    seq 50 | xargs --max-procs 16 -I % allot run --cpus 1 --ttl 60s --wait -- sleep 2
    echo $began $EPOCHREALTIME
"""
LEFT_BEHIND = """
    allot allocations --quiet
    pgrep --list-full --euid $UID 'allot|sleep' || true
    find /tmp /var/tmp /dev/shm $XDG_RUNTIME_DIR -user $UID -name '*allot*' 2>/dev/null || true
"""


def measure(user: User, setup: str) -> float:
    """In seconds, by the machine's own clock."""
    until("a node", lambda: user.succeeds(f"{setup}\nallot run --cpus 13 --ttl 60s -- true"))
    began, ended = map(float, user.run(setup + RUNS).split())
    if left := user.run(setup + LEFT_BEHIND):
        sys.exit(f"the runs left this behind:\n{left}")
    return ended - began


def main() -> None:
    times: dict[str, list[float]] = {"secured": [], "plain": []}
    with boot() as guest:
        cluster = Cluster(guest)
        guest.root.run(f"""
            echo ALLOT_AGENT_FLAGS={OFFER} >>/etc/allot/agent.env && systemctl stop allot-agent
            systemd-run --unit plain-broker allot serve --listen {PLAIN} --data-dir /var/lib/plain
        """)
        plain_agent = f"allot agent --broker {PLAIN} --state-dir /var/lib/plain-agent {OFFER}"
        # In turns, so that a change in the host's load meets both.
        for _ in range(ROUNDS):
            guest.root.run("systemctl start allot-agent")
            times["secured"].append(measure(cluster.alice, ""))
            guest.root.run(f"systemctl stop allot-agent && systemd-run --unit plain-agent {plain_agent}")
            times["plain"].append(measure(cluster.bob, f"export ALLOT_BROKER={PLAIN}"))
            guest.root.run("systemctl stop plain-agent")
    for name, seconds in times.items():
        print(f"{name}: median {statistics.median(seconds):.1f} s of", *(f"{it:.1f}" for it in seconds))
    ratio = statistics.median(times["secured"]) / statistics.median(times["plain"])
    print(f"secured / plain: {ratio:.2f}, with nothing left behind")
    sys.exit(ratio > 1.2)


if __name__ == "__main__":
    main()
