"""Measures how many leases a second one client takes and releases, and prints that as JSON."""

import argparse
import asyncio
import json
import time

from allotment import AsyncClient, Client, pb

# In seconds. The first calls connect and start threads, and do not count.
WARM_UP = 0.3


def blocking(client: Client, seconds: float) -> int:
    cycles, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        with client.acquire(cpus=1, memory="1G"):
            cycles += 1
    return cycles


async def one_task(client: AsyncClient, seconds: float) -> int:
    cycles, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        async with client.acquire(cpus=1, memory="1G"):
            cycles += 1
    return cycles


async def concurrent(client: AsyncClient, tasks: int, seconds: float) -> int:
    return sum(await asyncio.gather(*(one_task(client, seconds) for _ in range(tasks))))


def measure(broker: str, tasks: int, seconds: float) -> dict[str, float]:
    loop = asyncio.new_event_loop()
    with Client(broker) as client:
        asynchronous = AsyncClient(broker)

        def run(seconds: float) -> int:
            if tasks == 1:
                return blocking(client, seconds)
            return loop.run_until_complete(concurrent(asynchronous, tasks, seconds))

        # Its own nodes have room for every task, so the broker needs no others.
        names = [f"python-bench-{nth}" for nth in range(tasks // 64 + 1)]
        with client.heartbeats(*(pb.NodeCapacity(name=name, cpu_cores=64, memory_gb=256) for name in names)):
            run(WARM_UP)
            began, cpu = time.monotonic(), time.process_time()
            cycles = run(seconds)
            spent, cpu = time.monotonic() - began, time.process_time() - cpu
        loop.run_until_complete(asynchronous.close())
        loop.close()
        for name in names:
            client.remove_node(name)
    return {"cycles_per_second": cycles / spent, "cpu_us_per_cycle": 1e6 * cpu / cycles, "tasks": tasks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("broker", help="its address; nodes are registered with it, and removed afterwards")
    parser.add_argument("--tasks", type=int, default=1, help="asyncio tasks, or 1 for the blocking client")
    parser.add_argument("--seconds", type=float, default=5, help="how long to measure")
    arguments = parser.parse_args()
    if arguments.tasks < 1 or not arguments.seconds > 0:
        parser.error("--tasks and --seconds must be above 0")
    print(json.dumps(measure(arguments.broker, arguments.tasks, arguments.seconds)))


if __name__ == "__main__":
    main()
