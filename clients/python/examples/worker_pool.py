"""Runs tasks as fast as the cluster has room for them. Usage: worker_pool.py [TASKS]"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from allotment import Client


def work(client: Client, number: int) -> str:
    tags = {"launcher": "worker-pool"}
    # While the cluster is full, the request waits in the broker's queue.
    with client.acquire(cpus=1, memory="256M", walltime="10m", tags=tags, wait=True) as lease:
        placement = lease.allocation.placements[0]
        # A real launcher starts this at `placement.address`, through ssh or a worker of its own.
        command = [sys.executable, "-c", f"print({number} ** 2)"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            lease.on_news(lambda news: process.kill())
            output, _ = process.communicate()
        if process.returncode != 0:
            return f"task {number} failed on {placement.node}: {lease.wait(0) or process.returncode}"
        return f"task {number} gave {output.strip()} on {placement.node}"


def main() -> None:
    tasks = int(sys.argv[1]) if len(sys.argv) > 1 else 8
    with Client() as client, ThreadPoolExecutor(max_workers=16) as pool:
        for line in pool.map(lambda number: work(client, number), range(tasks)):
            print(line)


if __name__ == "__main__":
    main()
