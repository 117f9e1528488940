"""The pages of jobs, beside a real agent."""

from pathlib import Path

import pytest
from pages import MARKUP, button, confirm, go, rows, says, shows
from playwright.sync_api import expect

from allotment import pb

pytestmark = pytest.mark.usefixtures("runner")

# It gives up by itself if the test has failed.
UNTIL = "until_file() { for _ in $(seq 1500); do [ -e $1 ] && break; sleep 0.02; done; }\n"


def test_a_log_grows_as_text_and_each_attempt_has_its_own(client, dashboard):
    script = rf"""{UNTIL}
        [ $ALLOT_ATTEMPT = 1 ] && {{ echo first try; exit 3; }}
        printf '\033[31mlog{MARKUP}\033[0m\r\n10%%\r50%%\r\303'
        until_file go; printf '\251 done\n'; until_file flood; seq 400000; until_file never"""
    client.submit_job(script=script, name=f"name{MARKUP}", retries=1, tags={"a": f"tag{MARKUP}"})
    go(dashboard, "jobs")
    shows(rows(dashboard, "Jobs that run or wait"), "name", "tag")
    rows(dashboard, "Jobs that run or wait").click()
    log = dashboard.locator("#log")
    expect(log).to_have_js_property("textContent", f"log{MARKUP}\n50%")
    Path("go").touch()
    expect(log).to_have_js_property("textContent", f"log{MARKUP}\né done\n")
    shows(dashboard.locator("#job"), "name", "tag")
    says(dashboard.locator("#job-facts"), "echo first try", f"log{MARKUP}")
    expect(dashboard.locator("#attempts tbody tr")).to_contain_text(["failedexit status 3", "running"])
    expect(dashboard.locator("img[src=x]")).to_have_count(0)

    Path("flood").touch()
    says(log, "399999 400000")
    assert len(log.text_content()) < 1 << 20
    dashboard.get_by_role("link", name="#1").click()
    expect(log).to_have_text("first try")
    expect(dashboard.locator("#log-state")).to_have_text("Ended")
    dashboard.go_back()
    says(log, "left out]", "400000")

    button(dashboard, "Cancel job").dblclick()
    button(dashboard, "Keep it").click()
    assert client.job(1).job.state == pb.JOB_STATE_RUNNING
    confirm(dashboard, "Cancel job")
    says(dashboard.locator("#job-title"), "cancelled")
    expect(dashboard.locator("#log-state")).to_have_text("Ended")
    go(dashboard, "history?of=allocations")
    says(rows(dashboard, "Past allocations").first, "its task of job 1 was cancelled")


def test_an_array_of_a_million_shows_its_progress_and_is_steered(client, dashboard):
    script = f"""{UNTIL}
        [ $ALLOT_TASK_INDEX$ALLOT_ATTEMPT = 31 ] && exit 1
        echo task $ALLOT_TASK_INDEX; [ $ALLOT_TASK_INDEX -lt 5 ] || until_file never"""
    job = client.submit_job(script=script, array=range(1_000_000), cpus=2).id
    go(dashboard, f"jobs/{job}")
    counts = dashboard.locator("#job-progress .chip")
    expect(counts).to_have_text(["4 succeeded", "1 failed", "2 running", "999,993 pending"])
    says(dashboard.locator("#job-progress"), "<1% 5 of 1,000,000 tasks ended")
    says(rows(dashboard, "Tasks").last, "7and the next 999,992")
    expect(dashboard.locator("#log")).to_have_text("task 0")

    button(dashboard, "Hold").click()
    expect(button(dashboard, "Resume")).to_be_enabled()
    dashboard.get_by_label("Index of a task").fill("999999")
    says(dashboard.locator("#task"), "Task 999999", "It has not started")
    confirm(dashboard, "Cancel task")
    says(dashboard.locator("#task-title"), "cancelled")
    counts.filter(has_text="failed").click()
    says(dashboard.locator("#task-title"), "Task 3 failed")
    button(dashboard, "Retry task").click()
    says(dashboard.locator("#task-title"), "Task 3 pending")
    dashboard.get_by_label("State of tasks").select_option("cancelled")
    expect(rows(dashboard, "Tasks")).to_contain_text(["999999"])
    button(dashboard, "Retry").click()
    expect(counts).to_have_text(["4 succeeded", "2 running", "999,994 pending"])
    assert client.job(job).job.held

    confirm(dashboard, "Cancel job")
    expect(counts).to_have_text(["4 succeeded", "999,996 cancelled"])
    go(dashboard, "jobs")
    says(rows(dashboard, "Jobs that have ended"), "cancelled", "4 succeeded · 999,996 cancelled")


@pytest.mark.serve("--suspect-after 2s --lost-after 3s")
def test_a_task_on_a_lost_node_does_not_look_healthy(runner, client, dashboard):
    client.submit_job(script=f"{UNTIL} echo up; until_file done")
    go(dashboard, "jobs/1")
    expect(dashboard.locator("#log")).to_have_text("up")
    runner.kill()
    says(dashboard.locator("#attempts"), "running node lost")
    Path("done").touch()


def test_the_history_of_jobs_is_searched_and_scrolled_to_its_start(client, dashboard):
    first = client.submit_job(["false"], name="Needle", tags={"commit": "abc"}).id
    for _ in range(120):
        client.cancel_job(client.submit_job(["true"], name="hay", hold=True).id)
    client.wait_for_job(first)
    client.submit_job(["true"], name="needle", hold=True)
    go(dashboard, "history")
    past = rows(dashboard, "Past jobs")
    says(past.first, "121 hay")
    dashboard.locator("#past-jobs").press("End")
    says(dashboard.locator("#history-note"), "121 in all")
    dashboard.get_by_label("Search the history").fill("NEEDLE commit=abc failed")
    expect(past).to_contain_text(["1 Needle"])
    expect(past).to_have_count(1)
    dashboard.get_by_label("Ending").select_option("cancelled")
    says(dashboard.locator("#past-jobs"), "No ended jobs found")
