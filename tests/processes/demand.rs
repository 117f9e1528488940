//! What waits for nodes, and the broker's plan of machines for it.

use std::collections::BTreeMap;

use allotment_tests::*;
use serde_json::json;

use crate::jobs::{HOLD, Site};

async fn enqueue(broker: &Broker, key: &str, request: pb::ResourceRequest) {
    let wait = Some(pb::Wait { timeout_ms: None, for_nodes: true });
    let call = pb::RequestResourcesRequest { wait, ..waiting_call(key, request) };
    waits(broker.launcher().request_resources(call).await.unwrap().into_inner());
}

#[tokio::test]
async fn demand_has_whole_shapes_and_leaves_out_what_more_nodes_would_not_help() {
    let site = Site::start("--wait-grace 1h", &["n1 --cpus 2"]).await;
    let broker = &site.broker;
    let first = site.submit("--cpus 2", HOLD).await;
    site.started("1_0.1").await;
    site.submit("--cpus 2 --array 0-99999", "true").await;
    site.submit("--cpus 1 --array 0-99%3", "true").await;
    for flags in [&*format!("--after {first}"), "--hold", "--begin +1h"] {
        site.submit(&format!("--cpus 1.5 {flags}"), "true").await;
    }
    broker.set_pool("licence", 1).await;
    broker.run("quota set small --cpus 3").await.exits(0);
    let gpu = pb::GpuRequest { count: 1, models: vec!["H100".into()], ..Default::default() };
    for key in ["a", "b"] {
        enqueue(
            broker,
            key,
            pb::ResourceRequest { gpu: Some(gpu.clone()), selector: "zone=a".into(), ..cores(4) },
        )
        .await;
    }
    for key in ["c", "d", "e"] {
        enqueue(broker, key, pb::ResourceRequest { tenant: "small".into(), ..cores(3) }).await;
    }
    for key in ["f", "g"] {
        enqueue(broker, key, pb::ResourceRequest { pools: entry("licence", 1), ..cores(5) }).await;
    }

    let demand = broker.run("demand --json").await.exits(0).json();
    let rows = demand.as_array().unwrap();
    let counts =
        rows.iter().map(|it| (it["amounts"]["cpu_millis"].as_i64().unwrap(), it["count"].as_i64().unwrap()));
    assert_eq!(Vec::from_iter(counts), [(2000, 100_000), (1000, 3), (4000, 2), (3000, 1), (5000, 1)]);
    assert_eq!((&rows[2]["gpu_models"], &rows[2]["selector"]), (&json!(["H100"]), &json!("zone=a")));
    for listing in ["demand", "queue"] {
        broker.run(listing).await.exits(0).prints(&["H100", "zone=a"]);
    }
    let (_, metrics) = broker.get("/metrics").await;
    let shown =
        |count| metrics.lines().any(|line| line.starts_with("allot_demand{") && line.ends_with(count));
    assert!(shown(" 100000.0") && shown(" 3.0"), "{metrics}");
}

fn group(template: pb::NodeCapacity, cost: f64, max_new: u32) -> pb::MachineGroup {
    pb::MachineGroup { template: Some(template), cost, max_new, machines: Vec::new(), usable: true }
}

/// The machines to start, and how many requests get no place.
async fn plan(broker: &Broker, groups: &[pb::MachineGroup]) -> (Vec<(String, u32)>, i64) {
    let plan = broker
        .operator()
        .plan_machines(pb::PlanMachinesRequest { groups: groups.to_vec(), will_start: false })
        .await;
    let (demand, mut all) = (plan.unwrap().into_inner().demand, BTreeMap::new());
    for (group, count) in demand.iter().flat_map(|it| &it.start) {
        *all.entry(group.clone()).or_default() += count;
    }
    (all.into_iter().collect(), demand.iter().map(|it| it.unserved).sum())
}

#[tokio::test]
async fn the_plan_takes_the_cheapest_machines_that_serve_and_counts_those_that_boot() {
    let broker = Broker::start("--wait-grace 1h").await;
    for key in 0..9 {
        enqueue(&broker, &key.to_string(), cores(2)).await;
    }
    enqueue(&broker, "elsewhere", pb::ResourceRequest { selector: "arch=arm64".into(), ..cores(1) }).await;
    let seq = broker.status().await.seq;
    let mut groups =
        [group(node("tiny", 1), 0.1, 99), group(node("small", 2), 1.0, 99), group(node("big", 8), 3.0, 99)];
    let start =
        |pairs: &[(&str, u32)]| Vec::from_iter(pairs.iter().map(|&(name, count)| (name.to_owned(), count)));
    assert_eq!(plan(&broker, &groups).await, (start(&[("big", 2), ("small", 1)]), 1));
    groups[2].machines = vec!["big-1".into(), "big-2".into()];
    assert_eq!(plan(&broker, &groups).await, (start(&[("small", 1)]), 1));
    (groups[1].max_new, groups[2].max_new) = (0, 0);
    assert_eq!(plan(&broker, &groups).await, (start(&[]), 2));
    assert_eq!(broker.status().await.seq, seq);
}

#[tokio::test]
async fn a_gang_gets_all_of_its_machines_or_none() {
    let broker = Broker::start("--wait-grace 1h").await;
    let _gang = broker.spawn("request --wait-for-nodes --cpus 4 --processes 5");
    broker.comes_to(0, 1).await;
    assert_eq!(plan(&broker, &[group(node("m", 8), 1.0, 2)]).await, (vec![], 1));
    assert_eq!(plan(&broker, &[group(node("m", 8), 1.0, 9)]).await, (vec![("m".into(), 3)], 0));
}

#[tokio::test]
async fn a_new_machine_goes_to_the_work_that_no_other_kind_could_serve() {
    let broker = Broker::start("--wait-grace 1h").await;
    let with_gpus = pb::NodeCapacity { gpus: gpus(2), ..node("gpu", 2) };
    let groups = vec![group(node("cpu", 2), 1.0, 9), group(with_gpus.clone(), 9.0, 9)];
    broker.operator().plan_machines(pb::PlanMachinesRequest { groups, will_start: true }).await.unwrap();
    for key in 0..42 {
        broker.enqueue(&key.to_string(), if key < 40 { cores(1) } else { cards(1) }).await;
    }
    broker.report([with_gpus]).await;
    broker.comes_to(2, 40).await;
    assert_eq!(broker.node("gpu").await.unwrap().available.unwrap().gpu_millis, 0);
}

#[tokio::test]
async fn only_what_an_expected_machine_could_serve_waits_on_an_empty_cluster() {
    let broker = Broker::start("--wait-grace 1h").await;
    broker.set_pool("licence", 1).await;
    let groups =
        vec![group(node("m", 8), 1.0, 0), pb::MachineGroup { usable: false, ..group(node("x", 64), 1.0, 0) }];
    let may_wait = async |request: pb::ResourceRequest| {
        let key = format!("{:?}", (request.cpu_millis, request.pools.len(), request.gpu.is_some()));
        let answer = broker.launcher().request_resources(waiting_call(&key, request)).await.unwrap();
        matches!(answer.into_inner().result, Some(pb::request_resources_response::Result::Waiting(_)))
    };
    for will_start in [false, true] {
        broker
            .operator()
            .plan_machines(pb::PlanMachinesRequest { groups: groups.clone(), will_start })
            .await
            .unwrap();
        assert_eq!(may_wait(cores(8)).await, will_start);
    }
    assert!(!may_wait(cores(9)).await && !may_wait(cards(1)).await);
    assert!(!may_wait(pb::ResourceRequest { pools: entry("licence", 2), ..cores(1) }).await);
    assert_eq!(broker.rejection(cores(1)).await.kind(), pb::RejectionKind::Never);
}
