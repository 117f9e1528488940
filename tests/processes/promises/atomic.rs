//! Atomic: a request gets all of its parts or nothing.

use allotment_tests::*;
use futures_util::future::join_all;

fn licensed(cpus: i64, licences: i64) -> pb::ResourceRequest {
    pb::ResourceRequest { pools: entry("licence", licences), ..cores(cpus) }
}

#[tokio::test]
async fn a_request_that_lacks_one_part_takes_none() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("a", 4) }]).await;
    broker.set_pool("licence", 2).await;
    broker.set_pool("seat", 0).await;
    broker.grant(licensed(2, 1)).await;
    let (before, seq) = (broker.audit().await, broker.status().await.seq);

    for request in [
        licensed(3, 1),
        licensed(1, 2),
        pb::ResourceRequest { pools: entry("licence", 1), ..cards(2) },
        pb::ResourceRequest { memory_bytes: 17 * GIB, ..cards(1) },
        pb::ResourceRequest { pools: [("licence".into(), 1), ("seat".into(), 1)].into(), ..cores(1) },
    ] {
        broker.rejection(request).await;
        assert_eq!(broker.audit().await, before);
    }
    assert_eq!(broker.status().await.seq, seq);
    broker.grant(licensed(2, 1)).await;
}

#[tokio::test]
async fn racing_requests_never_split_a_node_from_its_pool() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.set_pool("licence", 4).await;

    // Two of one shape do not fit together, and one of each takes everything.
    let clients: Vec<_> = (0..16).map(|_| broker.another()).collect();
    let shapes = [licensed(3, 1), licensed(1, 3)].into_iter().cycle();
    let answers = join_all(clients.iter().zip(shapes).map(|(client, request)| client.request(request))).await;
    let granted = answers.into_iter().filter_map(|answer| answer.unwrap().decision().ok());
    let mut parts: Vec<_> =
        granted.map(|held| (held.placements[0].cpu_millis, held.pools["licence"])).collect();
    parts.sort();
    assert_eq!(parts, [(1000, 3), (3000, 1)]);
    assert_eq!(broker.audit().await.allocations.len(), 2);
}

#[tokio::test]
async fn a_dry_run_takes_nothing() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.set_pool("licence", 1).await;
    let seq = broker.status().await.seq;

    let request = pb::ResourceRequest { key: "k".into(), ..licensed(4, 1) };
    let dry_run = pb::RequestResourcesRequest { request: Some(request.clone()), dry_run: true, wait: None };
    let answer = broker.launcher().request_resources(dry_run).await.unwrap().into_inner().granted();
    assert_eq!((answer.id.as_str(), answer.fencing_token, answer.placements[0].cpu_millis), ("", 0, 4000));
    assert_eq!(broker.status().await.seq, seq);
    assert_eq!(broker.grant(request).await.placements, answer.placements);
}
