import pytest
from lab import TENANT

COMMAND = ["snakemake", "--profile", "allotment"]


@pytest.fixture
def workflow(lab):
    lab.write("Snakefile")
    lab.write("allotment/config.yaml")
    lab.write("a.txt", "one\ntwo\n")
    return lab.work


def test_a_workflow_with_a_failing_rule_is_resumed(lab, workflow):
    # grep fails where it finds no line.
    lab.write("b.txt", "")
    first = lab.attempt(*COMMAND, "--keep-going")
    assert first.returncode == 1 and "SLURM status is: 'FAILED'" in first.stderr, first.stderr
    assert sorted(lab.jobs("State")) == [("COMPLETED",), ("FAILED",)]
    assert [path.name for path in workflow.glob("*.count")] == ["a.count"]

    lab.write("b.txt", "one\ntwo\nthree\n")
    lab.run(*COMMAND)
    assert [(workflow / f"{name}.count").read_text() for name in "ab"] == ["2\n", "3\n"]
    # Only the job that had failed has run again.
    assert sorted(lab.jobs("State")) == [("COMPLETED",), ("COMPLETED",), ("FAILED",)]


def test_a_workflow_names_its_account_and_partition(lab, workflow):
    resources = ["count:slurm_account=" + TENANT, "count:slurm_partition=cpu"]
    lab.run(*COMMAND, "a.count", "--set-resources", *resources)
    assert (workflow / "a.count").read_text() == "2\n"
    assert lab.jobs("State,Account,Partition,Timelimit") == [("COMPLETED", TENANT, "cpu", "00:10:00")]
