//! Cards that fail, hang, vanish and return.

use allotment_tests::pb::{AlertKind, EventType, NodeState};

use super::*;

#[tokio::test]
async fn a_failed_card_keeps_its_description_spares_the_others_and_returns() {
    let rig = Rig::new("card 0 fabric=1; card 1 fabric=1").await;
    let mut agent = rig.agent("").await;
    let sound = rig.gpus("a").await;
    let held = rig.broker.grant(cards(1)).await;
    assert_eq!(granted(&held), [uuid(0)]);

    for (fault, cause) in [
        ("lost=1", "fell off the bus"),
        ("error=16", "requires a reset"),
        ("error=28", "the error 28"),
        ("ecc=1", "uncorrected ECC"),
        ("retiring=1", "retire a page"),
        ("remapping=1", "reset to remap a row"),
        ("unmappable=1", "failed to remap"),
        ("recovery=2", "asks for a reset"),
        ("xid=79", "Xid 79"),
    ] {
        rig.set(&format!("card 0 fabric=1 {fault}; card 1 fabric=1"));
        let failed = rig.shows(&[0, 1], &[0]).await.remove(0);
        assert_eq!((&failed.model, failed.memory_bytes), (&sound[0].model, 80 * GIB), "{fault}");
        agent.says(cause).await;
        assert_eq!(rig.alerts(&held).await, [(AlertKind::GpuUnhealthy, uuid(0))]);
        let other = rig.broker.grant(cards(1)).await;
        rig.broker.release(&other.id).await.unwrap();

        rig.set("card 0 fabric=1; card 1 fabric=1");
        eventually("the card's return", async || (rig.gpus("a").await == sound).then_some(())).await;
        assert_eq!(rig.alerts(&held).await, []);
    }
}

#[tokio::test]
async fn a_card_that_is_failing_at_the_start_is_granted_only_once_it_works() {
    let rig = Rig::new("card 0 lost=1; card 1 error=999; card 2").await;
    let mut agent = rig.agent("").await;
    agent.says("GPU 0 cannot be identified").await;
    rig.shows(&[1, 2], &[1]).await;
    assert_eq!(granted(&rig.broker.grant(cards(1)).await), [uuid(2)]);
    rig.broker.rejection(cards(1)).await;

    rig.set(&plain_cards(0..3));
    assert!(rig.shows(&[0, 1, 2], &[]).await.iter().all(|gpu| gpu.model == "A100"));
    rig.broker.grant(cards(2)).await;
}

#[tokio::test]
async fn an_xid_that_the_driver_cannot_name_is_critical() {
    let rig = Rig::new("card 0 xid=999; card 1").await;
    let _agent = rig.agent("").await;
    rig.shows(&[0, 1], &[0]).await;
}

#[tokio::test]
async fn unsupported_checks_and_faulty_programs_change_nothing() {
    let rig = Rig::new(
        "card 0 plain=1; card 1 xid=13; card 2 xid=31; card 3 xid=43; card 4 xid=45; card 5 xid=39; \
         card 6 xid=83; card 7 xid=121; card 8 error=26; card 9 xid=162; card 10 xid=163",
    )
    .await;
    let agent = rig.agent("").await;
    rig.probed().await;
    rig.shows(&Vec::from_iter(0..11), &[]).await;
    let events = rig.broker.history(1).await.unwrap();
    assert_eq!(Vec::from_iter(events.iter().map(pb::Event::r#type)), [EventType::NodeJoined]);
    assert!(!agent.stderr().contains("WARN"), "{}", agent.stderr());
}

#[tokio::test]
async fn a_fully_granted_node_goes_from_eight_cards_to_six() {
    let rig = Rig::new(&plain_cards(0..8)).await;
    let _agent = rig.agent("").await;
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(rig.broker.grant(cards(1)).await);
    }

    rig.set(&plain_cards([0, 1, 3, 4, 6, 7]));
    rig.shows(&[0, 1, 3, 4, 6, 7], &[]).await;
    rig.broker.rejection(cards(1)).await;
    rig.broker.grant(cores(1)).await;
    let mut alerts = Vec::new();
    for allocation in &held {
        alerts.extend(rig.alerts(allocation).await);
        rig.broker.release(&allocation.id).await.unwrap();
    }
    assert_eq!(alerts, [2, 5].map(|card| (AlertKind::GpuMissing, uuid(card))));
    assert_eq!(rig.broker.node("a").await.unwrap().available.unwrap().gpu_millis, 6000);
    rig.broker.audit().await;
}

#[tokio::test]
async fn a_card_that_hangs_stops_neither_the_others_nor_the_heartbeats_nor_the_exit() {
    let rig = Rig::new("card 0; card 1").await;
    // Longer than the broker waits for a heartbeat.
    let mut agent = rig.agent("--gpu-probe-timeout 4s").await;
    rig.set("card 0 hang=1; card 1");
    rig.shows(&[0, 1], &[0]).await;
    agent.says("does not answer").await;
    assert_eq!(rig.broker.node("a").await.unwrap().state(), NodeState::Ready);
    assert_eq!(granted(&rig.broker.grant(cards(1)).await), [uuid(1)]);

    rig.set("card 0 hang=1; card 1 ecc=1");
    rig.shows(&[0, 1], &[0, 1]).await;
    rig.set("card 0; card 1 hang=1");
    rig.shows(&[0, 1], &[1]).await;
    agent.terminate().await.exits(0);
}

#[tokio::test]
async fn a_driver_that_hangs_or_fails_leaves_the_rest_of_the_node_usable() {
    let rig = Rig::new("driver hang=1; card 0").await;
    let mut agent = rig.agent("--gpu-probe-timeout 1s").await;
    agent.says("NVML does not answer").await;
    rig.broker.grant(cores(1)).await;

    for trouble in ["count=999", "hang=1"] {
        rig.set("card 0");
        rig.shows(&[0], &[]).await;
        rig.set(&format!("driver {trouble}; card 0"));
        rig.shows(&[0], &[0]).await;
        rig.broker.grant(cores(1)).await;
    }
    agent.terminate().await.exits(0);
}
