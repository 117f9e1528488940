//! Once: a key gives one allocation, and a release counts once.

use allotment_tests::{pb::ErrorReason, *};
use futures_util::future::join_all;
use tonic::Code;

#[tokio::test]
async fn requests_that_arrive_together_with_one_key_share_one_grant() {
    let broker = Broker::start("").await;
    broker.report([node("a", 64)]).await;
    let clients: Vec<_> = (0..16).map(|_| broker.another()).collect();

    for key in ["k1", "k2", "k3"] {
        let answers =
            join_all(clients.iter().map(async |client| client.request(keyed(key)).await.unwrap())).await;
        assert_eq!(answers.iter().filter(|answer| !answer.repeated).count(), 1);
        assert!(answers.iter().all(|answer| answer.result == answers[0].result));
    }
    let twins = Pipeline::open(&broker).await.grant_all([keyed("k4"), keyed("k4")]).await;
    assert_eq!(twins[0], twins[1]);
    assert_eq!(broker.audit().await.allocations.len(), 4);
}

#[tokio::test]
async fn retry_after_restart_returns_the_same_grant() {
    let mut broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    let live = broker.grant(keyed("live")).await;
    let ended = broker.grant(keyed("ended")).await;
    broker.release(&ended.id).await.unwrap();
    let seq = broker.status().await.seq;

    // A clean stop may write a snapshot, so both ways of loading are covered.
    for clean in [false, true] {
        if clean {
            broker.terminate().await.exits(0);
        } else {
            broker.kill();
        }
        broker.boot().await;
        let retry = broker.request(keyed("live")).await.unwrap();
        assert!(retry.repeated);
        assert_eq!(retry.granted(), live);
        let other_body = pb::ResourceRequest { memory_bytes: 1, ..keyed("live") };
        assert_refused(broker.request(other_body).await, Code::AlreadyExists, ErrorReason::KeyConflict);
        assert_refused(
            broker.request(keyed("ended")).await,
            Code::FailedPrecondition,
            ErrorReason::AlreadyEnded,
        );
        assert!(broker.release(&ended.id).await.unwrap().already_ended);
        assert_eq!(broker.status().await.seq, seq);
    }
}

#[tokio::test]
async fn a_key_belongs_to_its_tenant_and_a_rejection_does_not_use_it_up() {
    let broker = Broker::start("").await;
    broker.rejection(keyed("k")).await;
    broker.report([node("a", 8)]).await;

    let ours = broker.grant(keyed("k")).await;
    let theirs = broker.grant(pb::ResourceRequest { tenant: "other".into(), ..keyed("k") }).await;
    assert_ne!(ours.id, theirs.id);
}

#[tokio::test]
async fn a_late_second_release_does_not_free_the_next_holder() {
    let broker = Broker::start("").await;
    broker.report([node("a", 1)]).await;
    let first = broker.grant(cores(1)).await;
    assert!(!broker.release(&first.id).await.unwrap().already_ended);
    let second = broker.grant(cores(1)).await;

    assert!(broker.release(&first.id).await.unwrap().already_ended);
    assert_eq!(broker.allocation(&second.id).await, Some(second));
    broker.rejection(cores(1)).await;
}

#[tokio::test]
async fn an_id_from_another_ledger_ends_nothing() {
    let (ours, theirs) = tokio::join!(Broker::start(""), Broker::start(""));
    let mut ids = Vec::new();
    for broker in [&ours, &theirs] {
        broker.report([node("a", 1)]).await;
        ids.push(broker.grant(cores(1)).await.id);
    }
    assert_refused(ours.release(&ids[1]).await, Code::NotFound, ErrorReason::UnknownAllocation);
    assert_eq!(ours.renew(&ids[1], None).await.status(), pb::RenewalStatus::Unknown);
    assert!(ours.allocation(&ids[0]).await.is_some());
}

#[tokio::test]
async fn a_retry_is_never_granted_anew_however_many_keys_have_ended_since() {
    let mut broker = Broker::start("--keep-keys 3").await;
    broker.report([node("a", 8)]).await;
    let live = broker.grant(keyed("live")).await;
    let mut pipeline = Pipeline::open(&broker).await;
    for round in 0..10 {
        pipeline.cycle((0..7).map(|n| keyed(&format!("{round}-{n}")))).await;
    }

    broker.kill_and_boot().await;
    for key in ["0-0", "9-6"] {
        assert_refused(broker.request(keyed(key)).await, Code::FailedPrecondition, ErrorReason::AlreadyEnded);
    }
    assert_eq!(broker.grant(keyed("live")).await, live);
}
