//! Leased: resources return only by release, by a lease or walltime and its notice, or by force.

use std::time::{Duration, Instant};

use allotment_tests::pb::{EndReason, EventType, NodeState, RenewalStatus};
use allotment_tests::*;
use tokio::time::sleep;

#[tokio::test]
async fn a_lease_runs_from_the_grant_and_ends_after_its_notice() {
    let broker = Broker::start("--notice 1s").await;
    broker.report([node("a", 2)]).await;
    broker.grant(cores(1)).await;
    let before = broker.audit().await;
    let mut watcher = broker.follow(0).await;

    let asked = Instant::now();
    let held = broker.grant(leased(500)).await;
    assert_eq!((held.ttl_ms, held.notice_ms), (Some(500), 1000));
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::LeaseExpired);
    assert!(asked.elapsed() >= Duration::from_millis(1500));
    assert_eq!(broker.audit().await, before);
    assert_eq!(broker.renew(&held.id, None).await.status(), RenewalStatus::Unknown);
}

#[tokio::test]
async fn renewals_keep_a_lease_and_write_nothing() {
    let broker = Broker::start("--notice 100ms").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(leased(2000)).await;
    let (granted, seq) = (Instant::now(), broker.status().await.seq);

    while granted.elapsed() < Duration::from_secs(3) {
        assert_eq!(broker.renew(&held.id, None).await.status(), RenewalStatus::Renewed);
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(broker.status().await.seq, seq);
}

#[tokio::test]
async fn a_lengthened_lease_keeps_its_period_across_a_restart() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(leased(60_000)).await;
    broker.renew(&held.id, Some(3_600_000)).await;

    broker.kill_and_boot().await;
    assert_eq!(broker.renew(&held.id, None).await.ttl_ms, Some(3_600_000));
}

#[tokio::test]
async fn a_walltime_ends_a_grant_whatever_its_renewals() {
    let broker = Broker::start("--notice 700ms").await;
    broker.report([node("a", 1)]).await;
    let mut watcher = broker.follow(0).await;

    let asked = Instant::now();
    let held = broker.grant(pb::ResourceRequest { walltime_ms: Some(500), ..leased(60_000) }).await;
    let unknown =
        async || (broker.renew(&held.id, None).await.status() == RenewalStatus::Unknown).then_some(());
    eventually("the grant to end", unknown).await;
    assert!(asked.elapsed() >= Duration::from_millis(1200));
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::WalltimeOver);
}

#[tokio::test]
async fn revoking_tells_the_holder_and_frees_nothing() {
    let mut broker = Broker::start("--notice 100ms").await;
    broker.report([node("a", 2)]).await;
    let unleased = broker.grant(cores(1)).await;
    assert!(broker.revoke(&unleased.id, false).await.allocation.unwrap().revoked);
    broker.kill_and_boot().await;
    let mut watcher = broker.follow(0).await;

    // The one with a lease ends when that runs out, which is also time enough for the other to go wrong.
    let asked = Instant::now();
    let on_lease = broker.grant(leased(1500)).await;
    broker.revoke(&on_lease.id, false).await;
    let unknown = async || match broker.renew(&on_lease.id, None).await.status() {
        RenewalStatus::Revoked => None,
        status => Some(status),
    };
    assert_eq!(eventually("the lease to run out", unknown).await, RenewalStatus::Unknown);
    assert!(asked.elapsed() >= Duration::from_millis(1600));
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::LeaseExpired);

    assert_eq!(broker.renew(&unleased.id, None).await.status(), RenewalStatus::Revoked);
    assert_eq!(broker.allocation(&unleased.id).await.unwrap().revoke_reason, "maintenance");
    broker.rejection(cores(2)).await;

    assert_eq!(broker.revoke(&unleased.id, true).await.allocation, None);
    assert_eq!(watcher.until(EventType::Ended).await.end_reason(), EndReason::Forced);
    broker.grant(cores(2)).await;
}

#[tokio::test]
async fn a_silent_agent_is_suspect_then_lost_and_its_grants_stand() {
    let broker = Broker::start("--suspect-after 1500ms --lost-after 2500ms").await;
    let agent = FakeAgent::start(&broker, [node("a", 2)]).await;
    let held = broker.grant(cores(1)).await;
    let mut watcher = broker.follow(0).await;

    drop(agent);
    let last_beat = Instant::now();
    let _still_connected = broker.report([node("a", 2)]).await;
    assert_eq!(watcher.event().await.r#type(), EventType::NodeSuspect);
    assert!(last_beat.elapsed() >= Duration::from_millis(1500));
    assert_eq!(broker.rejection(cores(1)).await.kind(), pb::RejectionKind::NotNow);

    assert_eq!(watcher.event().await.r#type(), EventType::NodeLost);
    assert!(last_beat.elapsed() >= Duration::from_millis(2500));
    assert_eq!(watcher.event().await.r#type(), EventType::Alerted);
    let alerts = broker.allocation(&held.id).await.unwrap().alerts;
    assert_eq!(
        Vec::from_iter(alerts.iter().map(|alert| (alert.kind(), &*alert.node))),
        [(pb::AlertKind::NodeLost, "a")]
    );

    let _agent = FakeAgent::start(&broker, [node("a", 2)]).await;
    assert_eq!(broker.node("a").await.unwrap().state(), NodeState::Ready);
    assert_eq!(broker.allocation(&held.id).await, Some(held));
    broker.grant(cores(1)).await;
    broker.rejection(cores(1)).await;
}
