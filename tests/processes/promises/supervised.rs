//! Leased, for work under a supervisor: it stops before its resources return, and its ending names the cause.

use allotment_tests::pb::{EndReason, ErrorReason, EventType};
use allotment_tests::*;
use tonic::Code;

fn supervised() -> pb::ResourceRequest {
    pb::ResourceRequest { supervised: true, ..leased(600_000) }
}

async fn finish(broker: &Rpc, id: &str, reason: EndReason) -> Result<pb::ReleaseResponse, tonic::Status> {
    let call = pb::ReleaseRequest { id: id.into(), end_reason: reason.into() };
    Ok(broker.launcher().release(call).await?.into_inner())
}

#[tokio::test]
async fn a_third_partys_release_frees_nothing_until_the_work_has_stopped() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(supervised()).await;
    broker.kill_and_boot().await;
    let mut watcher = broker.follow(0).await;

    let release = broker.spawn(&format!("release {}", held.id));
    watcher.until(EventType::Revoked).await;
    assert!(broker.release(&held.id).await.unwrap().stopping);
    assert!(broker.allocation(&held.id).await.unwrap().revoke_reason.starts_with("released by "));
    broker.rejection(cores(1)).await;

    assert!(!finish(&broker, &held.id, EndReason::Revoked).await.unwrap().stopping);
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::Revoked);
    release.finish().await.exits(0).prints(&["Stopped the command"]);
    broker.grant(cores(1)).await;
}

#[tokio::test]
async fn only_force_frees_running_work_at_once() {
    let broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(supervised()).await;
    let mut watcher = broker.follow(0).await;
    let made_up = finish(&broker, &held.id, EndReason::NodeRemoved).await;
    assert_refused(made_up, Code::InvalidArgument, ErrorReason::InvalidField);

    broker.run(&format!("release --force {}", held.id)).await.exits(0);
    assert_eq!(watcher.event().await.end_reason(), EndReason::Forced);
}

#[tokio::test]
async fn the_ending_of_work_that_was_cut_off_names_the_cause() {
    let broker = Broker::start("--notice 1h").await;
    broker.report([node("a", 1)]).await;
    let mut watcher = broker.follow(0).await;

    let timed = broker.grant(pb::ResourceRequest { walltime_ms: Some(1), ..cores(1) }).await;
    let is_over = async || broker.renew(&timed.id, None).await.status() == pb::RenewalStatus::WalltimeOver;
    eventually("the walltime", async || is_over().await.then_some(())).await;
    broker.release(&timed.id).await.unwrap();
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::WalltimeOver);

    let victim = broker.grant(pb::ResourceRequest { preemptible: true, ..supervised() }).await;
    broker.enqueue("urgent", pb::ResourceRequest { priority: 1, ..cores(1) }).await;
    watcher.until(EventType::Revoked).await;
    finish(&broker, &victim.id, EndReason::Revoked).await.unwrap();
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::Preempted);
}

#[tokio::test]
async fn mine_is_ones_own_grants_and_waiting_requests_and_nobody_elses() {
    let broker = Secured::start("").await;
    let operator = broker.as_operator();
    operator.report([node("a", 3)]).await;
    let ada = broker.token("ada --role launcher --tenant lab --user ada").await;
    let theirs = pb::ResourceRequest { tenant: "lab".into(), user: "bob".into(), ..cores(1) };
    let theirs = operator.grant(theirs).await;
    let as_ada = broker.with_token(&ada);
    as_ada.grant(cores(1)).await;
    as_ada.grant(cores(1)).await;
    as_ada.enqueue("later", cores(1)).await;

    let released = broker.run_with(&ada, "release --mine --json").await.exits(0).json();
    let statuses: Vec<_> = released.as_array().unwrap().iter().map(|it| &it["status"]).collect();
    assert_eq!(statuses, ["cancelled", "released", "released"]);
    operator.comes_to(1, 0).await;
    assert!(operator.allocation(&theirs.id).await.is_some());
    broker.run_with(&ada, "release --mine").await.exits(0).complains(&["no allocations"]);

    // These tokens name no user, and all three callers have one login name.
    let bob = broker.token("bob --role launcher --tenant lab").await;
    let cy = broker.token("cy --role launcher --tenant lab").await;
    for token in [&bob, &cy] {
        broker.run_with(token, "request").await.exits(0);
    }
    broker.operate("release --mine").await.exits(0).complains(&["no allocations"]);
    broker.run_with(&bob, "release --mine").await.exits(0).prints(&["Released"]);
    broker.run_with(&cy, "release --mine").await.exits(0).prints(&["Released"]);
    operator.comes_to(1, 0).await;
}
