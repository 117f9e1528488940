import pytest

FAILING = """
import os, submitit
executor = submitit.AutoExecutor(folder="logs", cluster="slurm")
job = executor.submit(lambda: {})
print(type(job.exception()).__name__, job.exception())
"""


def test_an_array_returns_each_result(lab):
    assert lab.python("sweep.py") == "[1, 4, 9, 16, 25, 36]\n"
    lab.wait_until_idle()
    assert sorted(lab.jobs("JobID,State")) == [(f"1_{index}", "COMPLETED") for index in range(6)]


def test_a_job_checkpoints_at_its_time_limit_and_goes_on_under_the_same_id(lab):
    assert lab.python("train.py") == "45 steps in 2 runs\n"
    lab.wait_until_idle()
    assert lab.jobs("JobID,State") == [("1", "COMPLETED")]
    # The second run has added to the log of the first.
    log = (lab.work / "logs/1_0_log.out").read_text()
    assert log.index("this job is timed-out") < log.index("Requeued job 1") < log.index("Job completed")


@pytest.mark.parametrize(
    ("code", "error", "words", "status"),
    [
        ("1 / 0", "FailedJobError", "ZeroDivisionError", "1:0"),
        # It leaves no result, so submitit learns of the end only from sacct.
        ("os._exit(7)", "UncompletedJobError", "(state: FAILED)", "7:0"),
    ],
    ids=["exception", "crash"],
)
def test_a_failure_reaches_the_caller(lab, code, error, words, status):
    output = lab.python("fail.py", FAILING.format(code))
    assert output.startswith(error) and words in output
    lab.wait_until_idle()
    assert lab.jobs("State,ExitCode") == [("FAILED", status)]
