def test_a_script_runs_a_step_on_both_nodes(lab):
    lab.write("hello.sh")
    assert lab.run("sbatch", "--wait", "hello.sh") == "Submitted batch job 1\n"
    lines = (lab.work / "logs/hello-1.out").read_text().splitlines()
    assert sorted(lines) == ["task 0 on n1", "task 1 on n1", "task 2 on n2", "task 3 on n2"]
    assert lab.jobs("JobName,State,NodeList,Account") == [("hello", "COMPLETED", "n[1-2]", "lab")]
