//! Gangs and sets: whole processes over unequal nodes, all or nothing.

use std::collections::BTreeSet;

use allotment_tests::*;
use futures_util::future::join_all;
use serde_json::{Value, json};

/// `a` and `b` in one rack with 8 and 4 cores, `c` and `d` in another with 6 and 2. `c` has two GPUs.
pub async fn unequal_cluster() -> Broker {
    let broker = Broker::start("").await;
    let racked = |name, cores, rack| pb::NodeCapacity { labels: entry("rack", rack), ..node(name, cores) };
    let c = pb::NodeCapacity { gpus: gpus(2), ..racked("c", 6, "r2") };
    broker.report([racked("a", 8, "r1"), racked("b", 4, "r1"), c, racked("d", 2, "r2")]).await;
    broker
}

pub async fn granted(broker: &Broker, args: &str) -> Value {
    broker.run(&format!("{args} --json")).await.exits(0).json()["allocation"].take()
}

/// One field of each placement, as `a=2 b=1`, by node.
pub fn by_node(allocation: &Value, field: &str) -> String {
    let placements = allocation["placements"].as_array().unwrap().iter();
    let mut each: Vec<_> =
        placements.map(|at| format!("{}={}", at["node"].as_str().unwrap(), at[field])).collect();
    each.sort();
    each.join(" ")
}

async fn layout(broker: &Broker, flags: &str) -> String {
    by_node(&granted(broker, &format!("request --dry-run {flags}")).await, "processes")
}

async fn rejection(broker: &Broker, flags: &str, code: i32) -> Value {
    broker.run(&format!("request --json {flags}")).await.exits(code).json()["rejection"].take()
}

#[tokio::test]
async fn of_gangs_that_each_want_the_whole_cluster_one_gets_it_all() {
    let broker = unequal_cluster().await;
    let outputs =
        join_all((0..4).map(|_| broker.run("request --processes 10 --threads-per-process 2"))).await;
    let mut codes: Vec<_> = outputs.iter().map(|output| output.code.unwrap()).collect();
    codes.sort_unstable();
    assert_eq!(codes, [0, 3, 3, 3]);
    let picture = broker.audit().await;
    assert_eq!(picture.allocations.len(), 1);
    assert!(picture.nodes.values().all(|node| node.available.as_ref().unwrap().cpu_millis == 0));
}

#[tokio::test]
async fn unequal_nodes_are_packed_spread_or_filled_by_the_number() {
    let broker = unequal_cluster().await;
    assert_eq!(layout(&broker, "--processes 7").await, "a=7");
    assert_eq!(layout(&broker, "--processes 7 --threads-per-process 2").await, "a=4 c=3");
    assert_eq!(layout(&broker, "--processes 5 --threads-per-process 3").await, "a=2 b=1 c=2");
    assert_eq!(layout(&broker, "--processes 8 --spread").await, "a=2 b=2 c=2 d=2");
    assert_eq!(layout(&broker, "--processes 14 --spread").await, "a=4 b=4 c=4 d=2");
    assert_eq!(layout(&broker, "--processes 20 --spread").await, "a=8 b=4 c=6 d=2");
    assert_eq!(layout(&broker, "--processes 14 --processes-per-node 4").await, "a=4 b=4 c=4 d=2");
    rejection(&broker, "--processes 15 --processes-per-node 4", 4).await;
}

#[tokio::test]
async fn a_gang_stays_within_one_rack() {
    let broker = unequal_cluster().await;
    assert_eq!(layout(&broker, "--processes 12 --within rack").await, "a=8 b=4");
    rejection(&broker, "--processes 13 --within rack", 4).await;
    rejection(&broker, "--processes 2 --within row", 4).await;
    granted(&broker, "request --node a --cpus 5").await;
    assert_eq!(layout(&broker, "--processes 8 --within rack").await, "c=6 d=2");
    rejection(&broker, "--processes 9 --within rack", 3).await;
}

#[tokio::test]
async fn amounts_are_those_of_each_process_and_cost_counts_gpus_alone() {
    let broker = unequal_cluster().await;
    let cpus = "request --dry-run --processes 3 --node a --walltime 2h";
    let job = granted(&broker, &format!("{cpus} --threads-per-process 2 --memory-per-cpu 1G")).await;
    assert_eq!(by_node(&job, "memory_bytes"), format!("a={}", 6 * GIB));
    assert_eq!(job["cost"], json!({"cpu_hours": 12.0, "gpu_hours": 0.0}));
    let job = granted(&broker, &format!("{cpus} --cpus 0.5 --memory 1G")).await;
    assert_eq!(
        (by_node(&job, "cpu_millis"), by_node(&job, "memory_bytes")),
        ("a=1500".into(), format!("a={}", 3 * GIB))
    );

    let cards = "request --dry-run --processes 2 --gpus-per-process 1 --memory-per-cpu 1G --walltime 30m";
    let job = granted(&broker, &format!("{cards} --memory-per-gpu 4G")).await;
    assert_eq!(by_node(&job, "memory_bytes"), format!("c={}", 8 * GIB));
    assert_eq!(job["cost"], json!({"cpu_hours": 0.0, "gpu_hours": 1.0}));
    broker.run(cards).await.exits(0).complains(&["--memory-per-cpu does not apply"]);
    assert_eq!(granted(&broker, "request --processes 2").await["walltime_ms"], Value::Null);
}

#[tokio::test]
async fn a_gang_that_lacks_one_process_takes_nothing_and_is_told_how_many_fit() {
    let broker = unequal_cluster().await;
    broker.set_pool("licence", 1).await;
    broker.grant(cores(1)).await;
    let before = broker.audit().await;
    let busy = rejection(&broker, "--processes 20 --pool licence=1", 3).await;
    assert_eq!((&busy["processes"]["need"], &busy["processes"]["offered"]), (&json!(20), &json!(19)));
    let never = rejection(&broker, "--processes 21", 4).await;
    assert_eq!((&never["kind"], &never["processes"]["offered"]), (&json!("never"), &json!(20)));
    // The cluster has the cores, but no node has them for one process.
    rejection(&broker, "--processes 2 --threads-per-process 9", 4).await;
    rejection(&broker, "--processes 2 --pool licence=2", 4).await;
    broker.run("request --processes 20").await.exits(3).prints(&["19 of the 20 processes"]);
    assert_eq!(broker.audit().await, before);
}

fn driver_and(workers: u32) -> String {
    format!(
        "walltime = '1h'\npool.licence = 1\n\
         [[parts]]\ncpus = 2\ngpus = 1\n\
         [[parts]]\nprocesses = {workers}\nthreads_per_process = 2\n"
    )
}

#[tokio::test]
async fn a_driver_and_its_workers_are_one_allocation_or_none() {
    let mut broker = unequal_cluster().await;
    broker.set_pool("licence", 1).await;
    let empty = broker.audit().await;
    broker.sandbox.write("set.toml", driver_and(10));
    assert_eq!(rejection(&broker, "--file set.toml", 4).await["part"], Value::Null);
    broker.sandbox.write("set.toml", driver_and(11));
    assert_eq!(rejection(&broker, "--file set.toml", 4).await["part"], 1);
    assert_eq!(broker.audit().await, empty);

    broker.sandbox.write("set.toml", driver_and(9));
    let set = granted(&broker, "request --file set.toml --key set").await;
    assert_eq!(by_node(&set, "processes"), "a=4 b=2 c=1 c=2 d=1");
    assert_eq!((&set["placements"][0]["node"], &set["placements"][0]["part"]), (&json!("c"), &json!(0)));
    let id = set["id"].as_str().unwrap();
    broker.kill_and_boot().await;
    assert_eq!(granted(&broker, "request --file set.toml --key set").await, set);
    broker.run(&format!("release {id}")).await.exits(0);
    assert_eq!(broker.audit().await, empty);
}

#[tokio::test]
async fn a_set_stays_within_one_rack() {
    let broker = unequal_cluster().await;
    broker.set_pool("licence", 1).await;
    broker.sandbox.write("set.toml", driver_and(3));
    assert_eq!(layout(&broker, "--file set.toml --within rack").await, "c=1 c=2 d=1");
    broker.sandbox.write("set.toml", driver_and(4));
    rejection(&broker, "--file set.toml --within rack", 4).await;
}

#[tokio::test]
async fn a_gang_is_shown_with_a_line_for_each_node_its_totals_and_its_cost() {
    let broker = unequal_cluster().await;
    let words = |text: &str| -> BTreeSet<String> {
        text.lines()
            .map(|line| line.split_whitespace().filter(|&cell| cell != "-").collect::<Vec<_>>().join(" "))
            .collect()
    };
    let shown = broker.run("request --processes 7 --threads-per-process 2 --walltime 2h").await.exits(0);
    let listed = broker.run("allocations").await.exits(0);
    for output in [&shown, &listed] {
        let lines = words(&output.stdout);
        assert!(lines.contains("a 4 8") && lines.contains("c 3 6"), "{lines:#?}");
    }
    shown.prints(&["7 processes on 2 nodes: 14 CPUs", "28 CPU-hours"]);
    listed.prints(&["2 nodes", "28 CPU-hours"]);
}

#[tokio::test]
async fn the_key_of_a_revoked_allocation_is_no_grant() {
    let broker = unequal_cluster().await;
    let first = granted(&broker, "request --key k").await;
    broker.revoke(first["id"].as_str().unwrap(), false).await;
    assert_eq!(broker.run("request --key k --quiet").await.exits(1).complains(&["revoked"]).stdout, "");
}
