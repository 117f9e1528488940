//! *Kept*: an acknowledged job, and then its outcome, survives any crash of the broker, an agent or the submitter.

use allotment_tests::*;

use crate::jobs::{HOLD, Site, gone, history, states};

#[tokio::test]
async fn a_task_that_ends_while_its_broker_and_its_agent_are_dead_has_its_outcome_and_its_log() {
    let mut site = Site::start("", &["a"]).await;
    site.submit("", &format!("echo before; {HOLD}; echo after; exit 3")).await;
    site.submit("--after-failure 1", "true").await;
    let [keeper, _] = site.started("1_0.1").await;
    let follower = site.spawn("logs --follow 1", "");
    eventually("the first line", async || (follower.stdout() == "before\n").then_some(())).await;
    site.kill_agent("a");
    site.broker.kill();
    site.release();
    gone(keeper).await;
    site.broker.boot().await;
    site.start_agent("a").await;
    site.run("wait 2").await.exits(0);
    let job = site.job(1).await;
    assert_eq!((history(&job), &job["tasks"][0]["exit_code"]), (vec!["failed"], &3.into()));
    assert_eq!(follower.finish().await.exits(0).stdout, "before\nafter\n");
}

#[tokio::test]
async fn a_new_agent_adopts_a_running_task_and_can_stop_it() {
    let mut site = Site::start("", &["a"]).await;
    site.submit("--array 0-1", HOLD).await;
    let [_, shell] = site.started("1_0.1").await;
    site.started("1_1.1").await;
    site.kill_agent("a");
    site.run("cancel 1_0").await.exits(0);
    site.start_agent("a").await;
    gone(shell).await;
    site.release();
    let job = site.ended(1).await;
    assert_eq!((states(&job), &job["tasks"][1]["attempts"]), (vec!["cancelled", "succeeded"], &1.into()));
}

#[tokio::test]
async fn jobs_come_back_whole_from_a_snapshot_and_a_key_gives_the_same_job() {
    let mut site = Site::start("--keep-events 1", &["a"]).await;
    let submit = async |site: &Site| {
        site.submit("--key sweep --array 0-140:2 --retries 1", "[ $ALLOT_TASK_INDEX != 4 ]").await
    };
    let id = submit(&site).await;
    let before = site.ended(id).await;
    site.broker.kill_and_boot().await;
    assert_eq!((submit(&site).await, site.job(id).await), (id, before));
    site.run("submit --key sweep -- false").await.exits(1).complains(&["a different job"]);
}
