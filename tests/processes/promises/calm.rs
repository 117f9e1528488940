//! Calm: the broker's own troubles expire nothing.

use std::time::{Duration, Instant};

use allotment_tests::pb::{EventType, NodeState};
use allotment_tests::*;
use tokio::time::sleep;

const FLAGS: &str = "--suspect-after 2s --lost-after 2500ms --notice 500ms";
const LEASE_MS: i64 = 2000;
/// How long the flags above give a lease or a silent node.
const GRACE: Duration = Duration::from_millis(2500);
/// Longer than `GRACE`.
const OUTAGE: Duration = Duration::from_secs(3);

/// Grants a lease that nobody renews, on a node that falls silent, and lets a part of their time pass,
/// so that a fresh grace period differs from a clock that only stood still. Gives the next event's number.
async fn start_the_clocks(broker: &Broker) -> u64 {
    broker.report([node("a", 2)]).await;
    broker.grant(leased(LEASE_MS)).await;
    sleep(GRACE / 5).await;
    broker.status().await.seq + 1
}

/// Both run out in the end, and neither before it has had all of its time since `recovered`.
async fn assert_full_grace(broker: &Broker, from_seq: u64, recovered: Instant) {
    let mut watcher = broker.follow(from_seq).await;
    let mut awaited = vec![EventType::Ended, EventType::NodeLost];
    while !awaited.is_empty() {
        let event = watcher.event().await.r#type();
        if awaited.contains(&event) {
            assert!(recovered.elapsed() >= GRACE, "{event:?} after only {:?}", recovered.elapsed());
            awaited.retain(|other| *other != event);
        }
    }
}

#[tokio::test]
async fn a_long_downtime_expires_nothing() {
    let mut broker = Broker::start(FLAGS).await;
    let from_seq = start_the_clocks(&broker).await;
    broker.kill();
    sleep(OUTAGE).await;
    let recovered = Instant::now();
    broker.boot().await;
    assert_full_grace(&broker, from_seq, recovered).await;
}

#[tokio::test]
async fn a_pause_expires_nothing() {
    let mut broker = Broker::start(FLAGS).await;
    let from_seq = start_the_clocks(&broker).await;
    broker.process().signal(Signal::STOP);
    sleep(OUTAGE).await;
    let recovered = Instant::now();
    broker.process().signal(Signal::CONT);
    assert_full_grace(&broker, from_seq, recovered).await;
    broker.process().says("the broker was paused for").await;
}

#[tokio::test]
async fn a_full_disk_expires_nothing() {
    expires_nothing(Disk::Full).await;
}

#[tokio::test]
async fn a_stalled_disk_expires_nothing() {
    expires_nothing(Disk::Stalled).await.process().says("a write to the journal has taken").await;
}

async fn expires_nothing(fault: Disk) -> Broker {
    let broker = Broker::start_with_faults(FLAGS).await;
    let from_seq = start_the_clocks(&broker).await;
    broker.faults().set_disk(fault);
    let mut operator = broker.operator();
    let write = operator.set_pool(pb::SetPoolRequest { name: "licence".into(), capacity: 1 });
    let outage = async {
        broker.faults().struck().await;
        sleep(OUTAGE).await;
        let recovered = Instant::now();
        broker.faults().set_disk(Disk::Working);
        recovered
    };
    let (_, recovered) = tokio::join!(write, outage);
    broker.health_becomes(true).await;
    assert_full_grace(&broker, from_seq, recovered).await;
    broker
}

#[tokio::test]
async fn a_step_of_the_wall_clock_neither_shortens_nor_lengthens_anything() {
    let step = async |days: i8| {
        let broker = Broker::start_with_faults(FLAGS).await;
        let began = Instant::now();
        broker.report([node("a", 3)]).await;
        broker.grant(leased(LEASE_MS)).await;
        let an_hour = broker.grant(pb::ResourceRequest { walltime_ms: Some(3_600_000), ..cores(1) }).await;

        broker.faults().set_clock(days);
        assert_full_grace(&broker, 1, began).await;
        let left = broker.renew(&an_hour.id, None).await.walltime_left_ms.unwrap();
        assert!((3_000_000..3_600_000).contains(&left), "{left} ms left");

        // The broker did see the step.
        let stamp = broker.history(1).await.unwrap().last().unwrap().unix_ms;
        assert_eq!(((stamp - an_hour.granted_unix_ms) as f64 / 86_400_000.0).round(), f64::from(days));
    };
    tokio::join!(step(30), step(-30));
}

#[tokio::test]
async fn a_walltime_stands_still_while_the_broker_is_down() {
    let mut broker = Broker::start_with_faults("").await;
    broker.report([node("a", 1)]).await;
    let held = broker.grant(pb::ResourceRequest { walltime_ms: Some(3_600_000), ..cores(1) }).await;

    broker.kill();
    broker.faults().set_clock(7);
    broker.boot().await;
    assert!(broker.renew(&held.id, None).await.walltime_left_ms.unwrap() > 3_000_000);
}

#[tokio::test]
async fn mass_silence_loses_no_node_and_is_announced() {
    let broker = Broker::start("--suspect-after 1500ms --lost-after 2s").await;
    let cluster = nodes(8, 1);
    let mut watcher = broker.follow(0).await;
    let _heard = FakeAgent::start(&broker, &cluster[..3]).await;
    broker.report(&cluster[3..]).await;

    watcher.until(EventType::MassSilenceBegan).await;
    sleep(Duration::from_millis(1500)).await;
    let status = broker.status().await;
    assert_eq!((status.mass_silence, status.nodes_suspect, status.nodes_lost), (true, 5, 0));

    // Half is not most, so the four that stay silent are lost after all.
    let _returned = FakeAgent::start(&broker, &cluster[3..4]).await;
    watcher.until(EventType::MassSilenceEnded).await;
    for node in &cluster[4..] {
        broker.node_becomes(&node.name, NodeState::Lost).await;
    }
    assert!(!broker.status().await.mass_silence);
}

#[tokio::test]
async fn ephemeral_nodes_make_no_mass_silence_and_are_removed() {
    let broker = Broker::start("--suspect-after 500ms --lost-after 1s --remove-ephemeral-after 500ms").await;
    let ephemeral = nodes(6, 1).into_iter().map(|node| pb::NodeCapacity { ephemeral: true, ..node });
    broker.report(Vec::from_iter(ephemeral)).await;

    eventually("the nodes to go", async || (broker.status().await.nodes == 0).then_some(())).await;
    let history = broker.history(1).await.unwrap();
    assert!(history.iter().all(|event| event.r#type() != EventType::MassSilenceBegan));
}
