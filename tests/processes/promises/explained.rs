//! Explained: a rejection says whether waiting can help, what fails where, and what comes close.

use allotment_tests::pb::RejectionKind::{Never, NotNow};
use allotment_tests::*;

/// How many nodes fail the constraint, what it needs, and the best on offer.
#[track_caller]
fn constraint(rejection: &pb::Rejection, name: &str) -> (i64, i64, i64) {
    let found = rejection.constraints.iter().find(|constraint| constraint.name == name);
    let found = found.unwrap_or_else(|| panic!("no `{name}` in {rejection:#?}"));
    (found.nodes_failing, found.need, found.best)
}

fn lacks(shortfalls: &[pb::Shortfall]) -> Vec<(&str, i64, i64)> {
    shortfalls.iter().map(|short| (short.name.as_str(), short.need, short.offered)).collect()
}

#[tokio::test]
async fn never_counts_each_constraint_alone_and_names_a_near_miss() {
    let broker = Broker::start("").await;
    broker
        .report([node("tiny", 1), node("close", 8), pb::NodeCapacity { memory_gb: 64.0, ..node("roomy", 2) }])
        .await;
    // Judged against empty nodes, this makes no difference.
    broker.grant(cores(5)).await;

    let rejection = broker.rejection(pb::ResourceRequest { memory_bytes: 33 * GIB, ..cores(8) }).await;
    assert_eq!((rejection.kind(), rejection.nodes), (Never, 3));
    assert_eq!(constraint(&rejection, "cpu"), (2, 8000, 8000));
    assert_eq!(constraint(&rejection, "memory"), (2, 33 * GIB, 64 * GIB));
    let near_miss = rejection.near_miss.unwrap();
    assert_eq!(
        (&*near_miss.node, lacks(&near_miss.shortfalls)),
        ("close", vec![("memory", 33 * GIB, 32 * GIB)])
    );
    assert!(["memory", "close"].iter().all(|word| rejection.message.contains(word)), "{}", rejection.message);
}

#[tokio::test]
async fn not_now_is_for_nodes_that_are_busy_drained_or_leaving() {
    let broker = Broker::start("").await;
    assert_eq!(broker.rejection(cores(1)).await.kind(), Never);
    let mut agent = broker.report([node("busy", 4), node("drained", 8), node("leaving", 16)]).await;
    broker.drain("drained").await;
    agent.send(pb::HeartbeatRequest { leaving: vec!["leaving".into()], ..Default::default() }).await.unwrap();
    broker.grant(cores(3)).await;

    let rejection = broker.rejection(cores(2)).await;
    assert_eq!(rejection.kind(), NotNow);
    for name in ["cpu", "undrained", "ready"] {
        assert_eq!(constraint(&rejection, name).0, 1, "{name}");
    }
    assert!(rejection.near_miss.is_some());
    assert_eq!(broker.rejection(cores(16)).await.kind(), NotNow);
    assert_eq!(broker.rejection(cores(17)).await.kind(), Never);
}

#[tokio::test]
async fn fractions_that_fit_a_node_but_no_card_are_rejected_saying_so() {
    let broker = Broker::start("").await;
    broker
        .report([pb::NodeCapacity { gpus: gpus(2), gpu_sharing: Some(time_sharing(4)), ..node("a", 8) }])
        .await;
    broker.grant(card_fraction(600)).await;
    broker.grant(card_fraction(600)).await;

    let rejection = broker.rejection(card_fraction(700)).await;
    assert_eq!((rejection.kind(), constraint(&rejection, "gpu_millis")), (NotNow, (1, 700, 400)));
    assert!(rejection.message.contains("card"), "{}", rejection.message);
}

#[tokio::test]
async fn a_short_pool_is_named() {
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    broker.set_pool("licence", 3).await;
    let asking = |pool, count: i64| pb::ResourceRequest { pools: entry(pool, count), ..cores(1) };
    broker.grant(asking("licence", 2)).await;

    for (pool, need, kind, offered) in
        [("licence", 2, NotNow, 1), ("licence", 4, Never, 3), ("absent", 1, Never, 0)]
    {
        let rejection = broker.rejection(asking(pool, need)).await;
        assert_eq!((rejection.kind(), lacks(&rejection.pools)), (kind, vec![(pool, need, offered)]));
        assert_eq!(rejection.near_miss, None);
        assert!(rejection.message.contains(pool), "{}", rejection.message);
    }
}

#[tokio::test]
async fn the_words_count_no_node_that_is_ruled_out_and_no_selector_that_nobody_wrote() {
    let broker = Broker::start("").await;
    let with_cards = |name, count, zone| pb::NodeCapacity {
        gpus: gpus(count),
        labels: entry("zone", zone),
        ..node(name, 8)
    };
    broker
        .report([with_cards("gpu-01", 1, "a"), with_cards("gpu-02", 1, "a"), with_cards("spare", 8, "b")])
        .await;
    for node in ["gpu-01", "gpu-02"] {
        broker.run(&format!("request --gpus 1 --node {node}")).await.exits(0);
    }
    let says = async |line: &str, code, words: &str| {
        let Output { stdout, stderr, .. } = broker.run(line).await.exits(code);
        let said = stdout + &stderr;
        assert!(said.contains(words), "`{line}` said: {said}");
        assert!(
            !said.contains("offer: 8") && (line.contains("--select") || !said.contains("selector")),
            "{said}"
        );
    };
    says("request --gpus 1 --node gpu-01", 3, "now: node gpu-01 has 0 free of the 1 whole GPU needed\n")
        .await;
    says("request --gpus 2 --node gpu-01", 4, "on its node, even when that is empty: node gpu-01 has 1 of")
        .await;
    says(
        "request --gpus 1 --node gpu-01 --node gpu-02",
        3,
        "all 2 named nodes have less than 1 whole GPU free",
    )
    .await;
    says("request --gpus 1 --select zone=a", 3, "all 2 remaining nodes have less than 1 whole GPU free")
        .await;
    says("request --select zone=b --node gpu-01", 4, "node gpu-01 does not match the selector").await;
    says("request --processes 9 --node gpu-01", 4, "room for only 8 of the 9 processes").await;
    says("request --processes 2 --within rack", 4, "all 3 nodes lack the label rack").await;

    for typed in ["gpu-1", "GPU-01", "gup-01", "gpu-01.example.org"] {
        says(
            &format!("request --node {typed}"),
            4,
            &format!("{typed:?} is unknown (did you mean gpu-01?)\n"),
        )
        .await;
    }
    says("request --node elsewhere", 4, "node \"elsewhere\" is unknown (`allot nodes` lists").await;
    says(
        "request --gpus 1 --node gpu-01 --node sprae",
        3,
        "is unknown (did you mean spare?); node gpu-01 has",
    )
    .await;

    broker.drain("spare").await;
    says("request --gpus 1", 3, "1 of 3 nodes is drained; all 2 remaining nodes have less than").await;
}

#[tokio::test]
async fn mig_instances_that_a_request_cannot_take_are_mentioned() {
    let broker = Broker::start("").await;
    let instances =
        gpus(2).into_iter().map(|card| pb::GpuDevice { id: format!("MIG-{}", card.index), ..card });
    broker.report([pb::NodeCapacity { gpus: instances.collect(), ..node("a", 8) }]).await;
    let message = broker.rejection(cards(2)).await.message;
    assert!(message.contains("only one MIG instance"), "{message}");
}
