//! Conserved: available = capacity − live grants, and no grant takes it below zero.

use std::collections::BTreeSet;

use allotment_tests::*;
use futures_util::future::join_all;

#[tokio::test]
async fn one_of_many_racing_clients_gets_the_last_core() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.grant(cores(3)).await;
    let clients: Vec<_> = (0..32).map(|_| broker.another()).collect();

    for _ in 0..10 {
        let answers = join_all(clients.iter().map(|client| client.request(cores(1)))).await;
        let winners: Vec<_> =
            answers.into_iter().filter_map(|answer| answer.unwrap().decision().ok()).collect();
        assert_eq!(winners.len(), 1);
        assert_eq!(broker.audit().await.allocations.len(), 2);

        // They race to release it too, which must not make more than the one core.
        let releases = join_all(clients.iter().map(|client| client.release(&winners[0].id))).await;
        assert_eq!(
            releases.into_iter().filter(|release| !release.as_ref().unwrap().already_ended).count(),
            1
        );
    }
    assert_eq!(broker.audit().await.allocations.len(), 1);
}

#[tokio::test]
async fn racing_processes_share_out_exactly_what_there_is() {
    let broker = Broker::start("").await;
    broker.report([node("a", 2), node("b", 1)]).await;

    let outputs = join_all((0..12).map(|_| broker.run("request --cpus 1"))).await;
    let exited = |code| outputs.iter().filter(|output| output.code == Some(code)).count();
    assert_eq!((exited(0), exited(3)), (3, 9), "{outputs:#?}");
    assert_eq!(broker.audit().await.allocations.len(), 3);
}

#[tokio::test]
async fn every_kind_of_resource_is_taken_and_returned_exactly() {
    let broker = Broker::start("").await;
    let capacity = pb::NodeCapacity {
        scratch_bytes: 100 * GIB,
        network_bandwidth_gbps: 2.5,
        gpus: gpus(2),
        gpu_sharing: Some(time_sharing(8)),
        resources: entry("fpga", 3),
        ..node("a", 4)
    };
    broker.report([capacity]).await;
    broker.set_pool("licence", 7).await;
    let empty = broker.audit().await;

    let request = pb::ResourceRequest {
        cpu_millis: Some(333),
        memory_bytes: GIB + 1,
        scratch_bytes: 7,
        bandwidth_mbps: 833,
        resources: entry("fpga", 1),
        pools: entry("licence", 2),
        ..card_fraction(333)
    };
    let held = Pipeline::open(&broker).await.grant_all(vec![request; 3]).await;
    let busy = broker.audit().await;
    let left = busy.nodes["a"].available.as_ref().unwrap();
    assert_eq!(
        (left.cpu_millis, left.memory_bytes, left.scratch_bytes, left.bandwidth_mbps, left.gpu_millis),
        (3001, 13 * GIB - 3, 100 * GIB - 21, 1, 1001)
    );
    assert_eq!(busy.pools["licence"].available, 1);

    for allocation in held {
        broker.release(&allocation.id).await.unwrap();
        broker.audit().await;
    }
    assert_eq!(broker.audit().await, empty);
}

#[tokio::test]
async fn releases_pay_off_a_deficit_first() {
    let broker = Broker::start("").await;
    let mut agent = broker.report([node("a", 8)]).await;
    let held = Pipeline::open(&broker).await.grant_all(vec![cores(2); 4]).await;
    agent.beat([node("a", 5)]).await.unwrap();

    for (allocation, deficit) in held.iter().zip([3000, 1000]) {
        assert_eq!(broker.audit().await.nodes["a"].deficit.as_ref().unwrap().cpu_millis, deficit);
        assert_eq!(broker.rejection(cores(1)).await.kind(), pb::RejectionKind::NotNow);
        broker.release(&allocation.id).await.unwrap();
    }
    broker.grant(cores(1)).await;
    broker.rejection(cores(1)).await;
}

#[tokio::test]
async fn a_node_that_loses_cards_alerts_their_holders_and_still_grants_cpus() {
    let broker = Broker::start("").await;
    let with_cards = |count| [pb::NodeCapacity { gpus: gpus(count), ..node("a", 16) }];
    let mut agent = broker.report(with_cards(8)).await;
    Pipeline::open(&broker).await.grant_all(vec![cards(1); 8]).await;

    agent.beat(with_cards(6)).await.unwrap();
    for held in broker.audit().await.allocations.values() {
        let card = &held.placements[0].gpus[0];
        let alerts: Vec<_> = held.alerts.iter().map(|alert| (alert.kind(), &alert.gpu_id)).collect();
        let expected = Vec::from_iter((card.index >= 6).then_some((pb::AlertKind::GpuMissing, &card.id)));
        assert_eq!(alerts, expected);
    }
    broker.rejection(cards(1)).await;
    broker.grant(cores(1)).await;

    // The cards come back as they left: taken.
    agent.beat(with_cards(8)).await.unwrap();
    assert!(broker.audit().await.allocations.values().all(|held| held.alerts.is_empty()));
    broker.rejection(cards(1)).await;
}

#[tokio::test]
async fn an_unhealthy_card_sits_out_and_two_cards_are_never_the_same_one() {
    let broker = Broker::start("").await;
    let healthy = pb::NodeCapacity { gpus: gpus(3), gpu_sharing: Some(time_sharing(8)), ..node("a", 8) };
    let mut ailing = healthy.clone();
    ailing.gpus[1].unhealthy = true;
    let indices =
        |held: pb::Allocation| BTreeSet::from_iter(held.placements[0].gpus.iter().map(|card| card.index));

    let mut agent = broker.report([ailing]).await;
    assert_eq!(indices(broker.grant(cards(2)).await), [0, 2].into());
    broker.rejection(card_fraction(1)).await;

    agent.beat([healthy]).await.unwrap();
    assert_eq!(indices(broker.grant(cards(1)).await), [1].into());
}
