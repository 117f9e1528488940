//! *Single*: an attempt starts at most once, and a task never has two live attempts.

use allotment_tests::*;

use crate::jobs::{HOLD, Site, history, is_alive, send};

const QUICK: &str = "--suspect-after 1s --lost-after 1s --notice 1s";
/// So many that one silent node is no mass silence.
const NODES: &[&str] = &["a --cpus 1", "b --cpus 1", "c --cpus 1"];

#[tokio::test]
async fn a_task_on_a_lost_node_does_not_run_again_until_an_operator_says_so() {
    let mut site = Site::start(QUICK, NODES).await;
    site.submit("--prefer a --retries 5", HOLD).await;
    let [_, first] = site.started("1_0.1").await;
    site.kill_agent("a");
    site.node_is("a", "lost").await;
    site.spawn("submit --follow", "true").finish().await.exits(0);
    assert_eq!((history(&site.job(1).await), site.has("started-1_0.2")), (vec!["running"], false));

    site.broker.run("remove a --force").await.exits(0);
    site.started("1_0.2").await;
    site.start_agent("a").await;
    crate::jobs::gone(first).await;
    site.release();
    assert_eq!(history(&site.ended(1).await), ["node_failed", "succeeded"]);
}

#[tokio::test]
async fn a_node_that_is_out_of_touch_stops_a_leased_task_before_it_runs_elsewhere() {
    let mut site = Site::start(QUICK, NODES).await;
    site.submit("--prefer a --ttl 3s", HOLD).await;
    let [_, first] = site.started("1_0.1").await;
    site.agent("a").signal(Signal::STOP);
    site.started("1_0.2").await;
    assert!(!is_alive(first));
    site.agent("a").signal(Signal::CONT);
    // The second outlasts its lease, which its node renews.
    site.spawn("submit --follow", "sleep 4").finish().await.exits(0);
    site.release();
    assert_eq!(history(&site.ended(1).await), ["node_failed", "succeeded"]);
}

#[tokio::test]
async fn what_a_killed_keeper_leaves_is_gone_before_the_next_attempt() {
    let site = Site::start("", &["a"]).await;
    site.submit("", &format!("trap '' TERM; {HOLD}")).await;
    let [keeper, first] = site.started("1_0.1").await;
    send(keeper, Signal::KILL);
    site.started("1_0.2").await;
    assert!(!is_alive(first));
}

#[tokio::test]
async fn a_restored_ledger_starts_nothing_that_may_have_run_since_its_backup() {
    let mut site = Site::start("", &["a --cpus 1"]).await;
    site.submit("--array 0-1", &format!("echo >>runs; {HOLD}")).await;
    site.started("1_0.1").await;
    site.broker.run("backup copy").await.exits(0);
    site.release();
    site.run("wait 1").await.exits(0);
    site.broker.kill();
    std::fs::remove_dir_all(site.broker.data_dir()).unwrap();
    site.broker.sandbox.run("restore copy --data-dir data").await.exits(0).complains(&["with 1 node and"]);
    site.broker.boot().await;
    site.token = site.token(&format!("again --role launcher --user {}", crate::jobs::me())).await;
    site.broker.run("undrain --restored").await.exits(0);
    eventually("the agent's word", async || (history(&site.job(1).await) == ["node_failed"]).then_some(()))
        .await;
    site.spawn("submit --follow", "true").finish().await.exits(0);
    assert_eq!((&site.job(1).await["waits_for"], &*site.file("runs").await), (&"hold".into(), "\n\n"));
}

#[tokio::test]
async fn a_node_that_runs_a_job_from_after_the_backup_stays_drained() {
    let mut site = Site::start("", &["a"]).await;
    site.broker.run("backup copy").await.exits(0);
    site.submit("", HOLD).await;
    let [_, command] = site.started("1_0.1").await;
    site.broker.kill();
    std::fs::remove_dir_all(site.broker.data_dir()).unwrap();
    site.broker.sandbox.run("restore copy --data-dir data").await.exits(0);
    site.broker.boot().await;
    let is_told = async || site.broker.run("nodes a").await.stdout.contains("this ledger does not know");
    eventually("the agent's word", async || is_told().await.then_some(())).await;
    site.broker.run("undrain --restored").await;
    assert!(is_told().await && is_alive(command));
}
