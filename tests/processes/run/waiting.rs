//! `allot run` in the queue, under preemption, and with a walltime that grows.

use std::time::Duration;

use super::*;

#[tokio::test]
async fn twenty_commands_share_two_cpus() {
    let site = Site::start("2s").await;
    let script = "echo + >> log; hold; sleep 0.05; echo - >> log";
    let runs: Vec<_> = (0..20).map(|_| site.launch("--wait", script)).collect();
    site.comes_to(2, 18).await;
    site.let_go();
    for run in runs {
        run.finish().await.exits(0);
    }
    let log = fs::read_to_string(site.sandbox.path("log")).unwrap();
    let running = log.lines().scan(0, |running, line| {
        *running += if line == "+" { 1 } else { -1 };
        Some(*running)
    });
    assert_eq!((log.lines().count(), running.max()), (40, Some(2)));
    site.comes_to(0, 0).await;
}

#[tokio::test]
async fn it_waits_for_this_machine_and_a_signal_or_a_timeout_runs_nothing() {
    let site = Site::start("2s").await;
    let _far = FakeAgent::start(&site, [node("far", 8)]).await;
    site.grant(pb::ResourceRequest { selector: "name=a".into(), ..cores(2) }).await;
    site.launch("", "say ran 1").finish().await.exits(3).complains(&["Add --wait"]);
    site.launch("--wait=300ms", "say ran 1").finish().await.exits(3).complains(&["after waiting"]);
    site.launch("--wait --cpus 3", "say ran 1").finish().await.exits(4);
    site.launch("--wait --allocation x", "say ran 1").finish().await.exits(2);

    let mut run = site.launch("--wait", "say ran 1");
    run.says("waiting as").await;
    assert_eq!(run.terminate().await.complains(&["is cancelled"]).code, None);
    assert_eq!((site.queue().await.len(), site.live().await.len(), site.has("ran")), (0, 1, false));
}

#[tokio::test]
async fn a_preemptible_command_is_stopped_before_an_urgent_one_starts() {
    let site = Site::start("20s").await;
    let script = "trap 'sleep 0.3; say saved 1; exit 9' TERM; hold_as low";
    let low = site.launch("--cpus 2 --preemptible", script);
    site.hear("low").await;
    assert_eq!(site.only().await.ttl_ms, Some(60_000));
    // Neither an equal nor one that does not wait preempts.
    site.launch("--wait=300ms", "true").finish().await.exits(3);
    site.launch("--priority 5", "true").finish().await.exits(3);
    assert!(!site.only().await.revoked);

    site.launch("--priority 5 --wait", "test -e saved").finish().await.exits(0);
    low.finish().await.exits(9).complains(&["preempted for the waiting request"]);
}

#[tokio::test]
async fn a_borrowing_command_gives_way_to_a_tenant_within_its_quota() {
    let site = Site::start("20s").await;
    site.run("quota set guest --cpus 1 --borrow").await.exits(0);
    site.launch("--tenant guest --cpus 2", "true").finish().await.exits(4).complains(&["could borrow"]);
    let guest = site.launch("--tenant guest --cpus 2 --ttl 60s", "hold_as guest");
    let pid = site.pid("guest").await;
    site.run("allocations").await.exits(0).prints(&["borrowed"]);
    site.launch("--wait", &format!("! kill -0 {}", pid.as_raw_pid())).finish().await.exits(0);
    guest.finish().await.complains(&["is borrowed", "preempted"]);
}

#[tokio::test]
async fn a_command_without_a_lease_outlives_its_first_walltime_once_that_is_extended() {
    let site = Site::start("2s").await;
    let run = site.launch("--walltime 4s", "hold_as command");
    site.hear("command").await;
    let held = site.only().await;
    assert_eq!(held.ttl_ms, None);
    site.run(&format!("resize {} --walltime 1h", held.id)).await.exits(0).prints(&["1h"]);
    tokio::time::sleep(Duration::from_secs(5)).await;
    site.let_go();
    assert_eq!(run.finish().await.exits(0).stderr, "");
}
