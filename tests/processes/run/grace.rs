//! `--grace` and `--signal`, which give a command time to checkpoint, and runs that insist on a node that confines.

use std::time::Duration;

use tokio::time::sleep;

use super::*;

#[tokio::test]
async fn a_grace_outlasts_the_brokers_notice_and_the_resources_wait_for_it() {
    let site = Site::start("1s").await;
    let script = "trap 'say stopping; sleep 2; say saved; exit 0' TERM; hold_as command";
    let wrapper = site.launch("--cpus 2 --walltime 2s --grace 20s", script);
    site.pid("command").await;
    assert_eq!(site.only().await.notice_ms, 20_500);
    site.launch("--cpus 2 --wait", "test -e saved").finish().await.exits(0);
    wrapper.finish().await.exits(124);
    site.launch("--grace 6m", "true").finish().await.exits(2).complains(&["max_grace", "at most 5m"]);
}

#[tokio::test]
async fn a_signal_comes_before_the_walltime_and_not_at_the_start() {
    let site = Site::start("1s").await;
    let script = "trap 'say warned; exit 0' USR1; hold_as command";
    let wrapper = site.launch("--walltime 1h --signal usr1@59m56s", script);
    site.pid("command").await;
    sleep(Duration::from_secs(1)).await;
    assert!(!site.has("warned"));
    wrapper.finish().await.exits(0);
    assert!(site.has("warned"));
    site.launch("--signal USR3@1s", "true").finish().await.exits(2).complains(&["is no signal"]);
    site.launch("--signal KILL@1s", "true").finish().await.exits(2).complains(&["cannot catch"]);
    site.launch("--walltime 1m --signal USR1@5m", "true")
        .finish()
        .await
        .exits(2)
        .complains(&["shorter than"]);
}

#[tokio::test]
async fn a_preempted_command_is_warned_and_has_that_time_before_it_is_stopped() {
    let site = Site::start("1s").await;
    let script = "trap 'sleep 1; say saved' USR2; trap 'test -e saved; exit $?' TERM; hold_as command";
    let wrapper = site.launch("--cpus 2 --preemptible --signal SIGUSR2@4s", script);
    site.pid("command").await;
    site.launch("--cpus 2 --priority 5 --wait", "test -e saved").finish().await.exits(0);
    wrapper.finish().await.exits(124).complains(&["warning the command", "preempted"]);
}

#[tokio::test]
async fn a_node_that_does_not_confine_serves_no_request_that_insists() {
    let site = Site::start("1s").await;
    site.launch("--confined", "true").finish().await.exits(4);
    site.launch("--pin", "true").finish().await.exits(4);
    site.run("nodes a").await.exits(0).prints(&["nothing"]);
    let insisting = format!("{} --confine on --cgroup /not/there", AGENT.replace("name a", "name b"));
    Process::spawn(&mut site.allot(&insisting)).finish().await.exits(1).complains(&["cannot confine"]);
}
