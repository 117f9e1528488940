//! Warning and revoking an allocation that stays idle.

use std::time::{Duration, Instant};

use allotment_tests::pb::EventType::{Alerted, Revoked};
use tokio::time::sleep;

use super::broker::{one_node, story};
use super::*;

const FLAGS: &str = "--revoke-idle-after 1500ms --idle-warning 1s";
const AFTER: Duration = Duration::from_millis(1500);
const WARNING_MS: i64 = 1000;

fn is_warned(allocation: &pb::Allocation) -> bool {
    allocation.alerts.iter().any(|alert| alert.kind() == pb::AlertKind::Idle)
}

/// Pushes samples of this much CPU until the allocation is as `wanted`.
async fn use_until(
    rpc: &Rpc,
    id: &str,
    cpu_millis: i64,
    wanted: fn(&pb::Allocation) -> bool,
) -> pb::Allocation {
    eventually("the allocation to change", async || {
        push(rpc, id, vec![using(cpu_millis)]).await;
        rpc.allocation(id).await.filter(wanted)
    })
    .await
}

#[tokio::test]
async fn work_clears_the_warning_and_a_revocation_comes_only_after_a_whole_one() {
    let broker = one_node(FLAGS).await;
    let id = broker.grant(cores(2)).await.id;
    let warned = use_until(&broker, &id, 0, is_warned).await;
    assert!(warned.used.unwrap().idle_ms >= 500 && !warned.revoked);
    let working = use_until(&broker, &id, 1900, |allocation| !is_warned(allocation)).await;
    assert_eq!((working.used.unwrap().idle_ms, working.revoked), (0, false));

    let fell_idle = Instant::now();
    let revoked = use_until(&broker, &id, 0, |allocation| allocation.revoked).await;
    assert!(fell_idle.elapsed() >= AFTER && revoked.revoke_reason.contains("idle"), "{revoked:?}");
    let events = broker.history(1).await.unwrap();
    let [.., warning, revocation] = &events[..] else { panic!("{events:?}") };
    assert_eq!((warning.r#type(), revocation.r#type()), (Alerted, Revoked));
    assert!(revocation.unix_ms - warning.unix_ms >= WARNING_MS);
}

#[tokio::test]
async fn missing_samples_revoke_nothing_and_neither_does_a_broker_that_has_not_opted_in() {
    let (broker, lenient) = (Broker::start(FLAGS).await, one_node("").await);
    broker.report([node("a", 8), node("b", 8)]).await;
    let parts = vec![cores(5), cores(5)];
    let half_heard = broker.grant(pb::ResourceRequest { parts, ..Default::default() }).await.id;
    let (gone_quiet, unmeasured) = (broker.grant(cores(1)).await.id, broker.grant(cores(1)).await.id);
    let left_alone = lenient.grant(cores(1)).await.id;
    use_until(&broker, &gone_quiet, 0, is_warned).await;

    let began = Instant::now();
    eventually("twice the time to pass", async || {
        push_on(&broker, &half_heard, "a", vec![using(0)]).await.unwrap();
        push(&broker, &unmeasured, vec![pb::Sample::default()]).await;
        push(&lenient, &left_alone, vec![using(0)]).await;
        (began.elapsed() > 2 * AFTER).then_some(())
    })
    .await;
    assert_eq!(story(&broker, &gone_quiet).await, ["Granted", "Alerted"]);
    for (rpc, id) in [(&broker, half_heard), (&broker, unmeasured), (&lenient, left_alone)] {
        assert_eq!(story(rpc, &id).await, ["Granted"]);
    }
}

#[tokio::test]
async fn a_restart_or_a_pause_starts_the_count_again() {
    for restart in [true, false] {
        let mut broker = one_node(FLAGS).await;
        let id = broker.grant(cores(2)).await.id;
        use_until(&broker, &id, 0, is_warned).await;
        broker.process().signal(Signal::STOP);
        sleep(AFTER).await;
        let back = Instant::now();
        if restart {
            broker.kill_and_boot().await;
        } else {
            broker.process().signal(Signal::CONT);
        }
        use_until(&broker, &id, 0, |allocation| allocation.revoked).await;
        assert!(back.elapsed() >= AFTER, "restart: {restart}");
    }
}

#[tokio::test]
async fn a_warning_does_not_outlive_the_setting() {
    let mut broker = one_node(FLAGS).await;
    let id = broker.grant(cores(2)).await.id;
    use_until(&broker, &id, 0, is_warned).await;
    broker.flags = broker.flags.replace(FLAGS, "");
    broker.kill_and_boot().await;
    eventually("the alert to clear", async || broker.allocation(&id).await.filter(|it| !is_warned(it))).await;
}
