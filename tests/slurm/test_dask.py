from lab import recipe

# Goes on inside the recipe's `with`.
SCALING_DOWN = """
    import subprocess, time, psutil

    def listening():
        return {it.laddr.ip for it in psutil.Process().net_connections() if it.status == "LISTEN"}

    assert listening().union(*client.run(listening).values()) == {"127.0.0.1"}

    def jobs():
        return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()

    def workers():
        return list(client.run(lambda: __import__("os").environ["SLURM_JOB_ID"]).values())

    assert sorted(workers()) == sorted(jobs()) == ["1", "2", "3"]
    cluster.scale(jobs=1)
    while len(jobs()) > 1:
        time.sleep(0.2)
    assert workers() == jobs() != []
    print(client.submit(sum, [1, 2]).result())
"""


def test_a_cluster_scales_up_and_down(lab):
    # The dashboards of the scheduler and of each worker would listen on every interface.
    lab.env["DASK_JOBQUEUE__SLURM__SCHEDULER_OPTIONS"] = '{"dashboard_address": "127.0.0.1:0"}'
    lab.env["DASK_JOBQUEUE__SLURM__WORKER_EXTRA_ARGS"] = '["--dashboard-address", "127.0.0.1:0"]'
    assert lab.python("squares.py", recipe("squares.py") + SCALING_DOWN) == "328350\n3\n"
    lab.wait_until_idle()
    jobs = lab.jobs("State,AllocCPUS")
    # A worker that is told to close may exit before its job is cancelled.
    assert len(jobs) == 3 and set(jobs) <= {("CANCELLED", "2"), ("COMPLETED", "2")}
