//! Arrays, dependencies and retries.

use super::*;

#[tokio::test]
async fn each_line_is_a_task_and_the_cap_holds() {
    let site = Site::start("", &["a --cpus 8"]).await;
    site.broker.sandbox.write("lines", "\u{feff}a b\r\n\r\n$(c)\r\n-d\r\n");
    let id = site
        .submit("--each-line lines --array %2", &format!("printf '%s\\n' \"$ALLOT_TASK_LINE\"; {HOLD}"))
        .await;
    site.started("1_1.1").await;
    let job = site.job(id).await;
    assert_eq!(
        (states(&job), &job["waits_for"]),
        (vec!["running", "running", "pending"], &"max_running".into())
    );
    site.run("jobs").await.prints(&["1 pending, 2 running", "may run only 2 at once"]);
    site.release();
    site.run("wait 1").await.exits(0);
    assert_eq!(site.logs(id).await, "a b\n$(c)\n-d\n");
}

#[tokio::test]
async fn dependents_start_or_are_cancelled_by_how_the_other_job_ends() {
    let site = Site::start("", &["a"]).await;
    site.submit("--hold --array 0-2", "[ $ALLOT_TASK_INDEX != 1 ] || [ -e mended ]").await;
    for flags in [
        "--after 1",
        "--after-any 1",
        "--after-failure 1",
        "--after-each 1 --array 0-3",
        "--after 2",
        "--after-failure 3",
    ] {
        site.submit(flags, "true").await;
    }
    site.run("resume 1").await.exits(0);
    site.run("wait 1 2 3 4 5 6 7").await.exits(1).prints(&["2 cancelled: it waited for job 1 to succeed"]);
    let all = site.run("jobs --json").await.json();
    let all: Vec<_> = all.as_array().unwrap().iter().map(|job| job["state"].as_str().unwrap()).collect();
    assert_eq!(all, ["failed", "cancelled", "succeeded", "succeeded", "cancelled", "cancelled", "cancelled"]);
    assert_eq!(states(&site.job(5).await), ["succeeded", "cancelled", "succeeded", "cancelled"]);

    site.broker.sandbox.write("mended", "");
    site.run("retry 1 2 5 6").await.exits(0).prints(&["Retrying 1: 1 task"]);
    site.run("wait 1 2 5 6").await.exits(0);
    let attempts: Vec<_> =
        site.job(1).await["tasks"].as_array().unwrap().iter().map(|it| it["attempts"].clone()).collect();
    assert_eq!(attempts, [1, 2, 1]);
}

#[tokio::test]
async fn a_task_of_the_next_stage_does_not_wait_for_the_rest_of_the_first() {
    let site = Site::start("", &["a"]).await;
    site.submit("--array 0-1", &format!("[ $ALLOT_TASK_INDEX = 1 ] && exit; {HOLD}")).await;
    site.submit("--array 0-1 --after-each 1", "true").await;
    site.run("wait 2_1").await.exits(0);
    assert_eq!(states(&site.job(2).await), ["pending", "succeeded"]);
}

#[tokio::test]
async fn retries_are_counted_and_each_attempt_has_its_log() {
    let site = Site::start("", &["a"]).await;
    let followed = site
        .spawn("submit --follow --retries 2", "echo try $ALLOT_ATTEMPT; exit $ALLOT_ATTEMPT")
        .finish()
        .await;
    assert_eq!(followed.exits(1).stdout.lines().last(), Some("try 3"));
    let job = site.job(1).await;
    assert_eq!((history(&job), &job["tasks"][0]["exit_code"]), (vec!["failed"; 3], &3.into()));
    assert_eq!(site.logs("1 --attempt 2").await, "try 2\n");
    site.run("retry 1").await.exits(0);
    assert_eq!(history(&site.ended(1).await).len(), 6);
}

#[tokio::test]
async fn ten_million_tasks_take_a_few_places_and_another_users_job_gets_the_next_turn() {
    let site = Site::start("", &["a --cpus 1"]).await;
    site.submit("--array 1-10000000", HOLD).await;
    site.started("1_1.1").await;
    assert_eq!(site.run("queue -q").await.stdout.lines().count(), 4);
    let mut other = site.broker.spawn("request --wait --user other");
    other.says("waiting").await;
    site.run("cancel 1_1 1_2").await.exits(0);
    other.finish().await.exits(0);
    site.run("cancel 1").await.exits(0).prints(&["9999998 tasks"]);
    site.run("wait 1").await.exits(1).prints(&["10000000 cancelled"]);
    assert_eq!(site.run("queue -q").await.stdout, "");
}

#[tokio::test]
async fn a_node_on_which_no_task_can_start_is_drained_before_it_swallows_the_array() {
    let site = Site::start("", &["good --cpus 1", "broken --cpus 1"]).await;
    site.broker.sandbox.write("out-broken", "not a directory");
    let id = site.submit("--array 0-99 --output out-%N/%a", HOLD).await;
    eventually("failures", async || (site.job(id).await["counts"]["failed"] == 5).then_some(())).await;
    site.release();
    assert_eq!(site.ended(id).await["counts"]["succeeded"], 95);
    site.run("nodes broken").await.prints(&["drained", "fail to start here: cannot open the output file"]);
}

#[tokio::test]
async fn a_command_that_fails_everywhere_drains_no_node() {
    let site = Site::start("", &["a", "b"]).await;
    let id = site.submit("--array 0-39 --chdir /no/such", "true").await;
    assert_eq!(site.ended(id).await["counts"]["failed"], 40);
    assert_eq!(site.run("bookings --json").await.stdout, "[]\n");
}
