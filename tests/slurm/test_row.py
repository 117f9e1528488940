def status(lab):
    """How many directories are completed, submitted, eligible and waiting."""
    [line] = [line for line in lab.run("row", "show", "status").splitlines() if line.startswith("greet")]
    return [int(count) for count in line.split()[1:5]]


def test_directories_are_submitted_once_and_completed(lab):
    lab.write("~/.config/row/clusters.toml")
    lab.write("workflow.toml")
    for name in "abc":
        (lab.work / "workspace" / name).mkdir(parents=True)
    assert status(lab) == [0, 0, 3, 0]

    # Job 1 takes both nodes, so that row's jobs wait while the test looks at them.
    lab.run("sbatch", "--nodes=2", "--exclusive", "--time=5", "--wrap", "sleep 300")
    for _ in range(2):
        lab.run("row", "submit", "--yes")
        assert status(lab) == [0, 3, 0, 0]
    # row finds out from squeue that a job is gone, and submits its directory again.
    lab.run("scancel", "3")
    assert status(lab) == [0, 2, 1, 0]
    lab.run("row", "submit", "--yes")

    lab.run("scancel", "1")
    lab.wait_until_idle()
    assert status(lab) == [3, 0, 0, 0]
    assert lab.jobs("State,AllocCPUS,Timelimit", "--jobs=2,4,5") == [("COMPLETED", "2", "00:10:00")] * 3
    assert [(lab.work / "workspace" / name / "out").read_text() for name in "abc"] == ["a\n", "b\n", "c\n"]
