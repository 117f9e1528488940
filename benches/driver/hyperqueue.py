"""One measurement of HyperQueue, in the steps that src/scale/jobs/tasks.rs takes with Allotment."""

import json
import os
import statistics
import sys
import time
from importlib.metadata import version
from pathlib import Path

from . import namespaces
from .fifo import Fifo
from .process import Figures


def measure(data_dir: Path, slots: int, tasks: int, samples: int, pause_seconds: float) -> Figures:
    taken = namespaces.measure(__name__, data_dir, [slots, tasks, samples, pause_seconds])
    return taken | {"version": version("hyperqueue")}


def _inside(directory: Path, slots: int, tasks: int, samples: int, pause_seconds: float) -> Figures:
    # Only this process needs the library, and the driver's other sections work without it.
    from hyperqueue import Job
    from hyperqueue.cluster import LocalCluster, WorkerConfig

    namespaces.set_up(directory)
    fifo = Fifo(directory / "fifo")
    # By default it makes two files for each task, which would slow it.
    no_output = {"stdout": None, "stderr": None}
    with LocalCluster(str(directory / "server"), WorkerConfig(cores=slots)) as cluster:
        client, submitted = cluster.client(), []

        def seconds_until_written(true_tasks: int) -> float:
            job = Job()
            before = [job.program(["/bin/true"], **no_output) for _ in range(true_tasks)]
            job.program(fifo.writer, deps=before, **no_output)
            time.sleep(pause_seconds)
            start = time.perf_counter()
            submitted.append(client.submit(job))
            fifo.wait()
            return time.perf_counter() - start

        # The first only warms the cluster up.
        _, *singles = (seconds_until_written(0) for _ in range(1 + samples))
        elapsed = seconds_until_written(tasks)
        # It raises if a task has failed.
        client.wait_for_jobs(submitted)
    return {
        "tasks": tasks,
        "tasks_per_second": tasks / elapsed,
        "one_task_p50_ms": 1000 * statistics.median_low(singles),
    }


if __name__ == "__main__":
    slots, tasks, samples = map(int, sys.argv[2:5])
    # HyperQueue's server prints to standard output, which is for the figures alone.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as printed:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        json.dump(_inside(Path(sys.argv[1]), slots, tasks, samples, float(sys.argv[5])), printed)
