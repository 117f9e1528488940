//! Releasing a part of an allocation, and growing it: atomic, safe to repeat, and durable.

use allotment_tests::*;
use futures_util::future::join_all;
use serde_json::json;

use crate::gangs::{by_node, granted, unequal_cluster};

/// The start of a command that resizes a new allocation.
async fn resizing(broker: &Broker, flags: &str) -> String {
    format!("resize {}", granted(broker, &format!("request {flags}")).await["id"].as_str().unwrap())
}

#[tokio::test]
async fn what_is_released_can_be_granted_and_growth_takes_what_is_free() {
    let broker = unequal_cluster().await;
    broker.set_pool("licence", 3).await;
    let empty = broker.audit().await;
    let resize = resizing(&broker, "--node a --cpus 8 --memory 4G --pool licence=3").await;
    broker.run("request --node a").await.exits(3);

    let shrunk = granted(&broker, &format!("{resize} --cpus 2.5 --pool licence=1")).await;
    assert_eq!(
        (by_node(&shrunk, "cpu_millis"), by_node(&shrunk, "memory_bytes")),
        ("a=2500".into(), format!("a={}", 4 * GIB))
    );
    assert_eq!((&shrunk["revision"], &shrunk["pools"]), (&json!(1), &json!({"licence": 1})));
    let other = resizing(&broker, "--node a --cpus 5 --pool licence=2").await;
    broker.run(&format!("{resize} --cpus 3")).await.exits(0).prints(&["revision 2"]);
    assert_eq!(broker.audit().await.nodes["a"].available.as_ref().unwrap().cpu_millis, 0);

    for command in [resize, other] {
        broker.run(&command.replace("resize", "release")).await.exits(0);
    }
    assert_eq!(broker.audit().await, empty);
}

#[tokio::test]
async fn refused_growth_changes_nothing() {
    let broker = unequal_cluster().await;
    broker.set_pool("licence", 1).await;
    let resize =
        resizing(&broker, "--processes 4 --processes-per-node 2 --node a --node b --memory 1G").await;
    granted(&broker, "request --node b --cpus 2").await;
    let before = broker.audit().await;
    for (flags, code) in [
        ("--node a --node b --cpus 3 --memory 1M --pool licence=1", 3),
        ("--node b --cpus 5", 4),
        ("--release-node a --pool licence=2", 4),
    ] {
        let answer = broker.run(&format!("{resize} {flags} --json")).await.exits(code).json();
        assert_eq!(answer["rejection"]["kind"], if code == 3 { "not_now" } else { "never" });
    }
    assert_eq!(broker.audit().await, before);

    broker.drain("a").await;
    broker.run(&format!("{resize} --node a --cpus 3")).await.exits(3);
    broker.run(&format!("{resize} --node a --cpus 1")).await.exits(0);
    broker.run(&resize.replace("resize", "revoke")).await.exits(0);
    broker.run(&format!("{resize} --pool licence=1")).await.exits(1).complains(&["revoked"]);
    broker.run(&format!("{resize} --release-node a")).await.exits(0);
}

#[tokio::test]
async fn a_gang_scales_drops_a_node_and_gains_a_part() {
    let broker = unequal_cluster().await;
    let resize = resizing(&broker, "--processes 7 --threads-per-process 2").await;
    let scaled = granted(&broker, &format!("{resize} --node a --processes 1")).await;
    assert_eq!(by_node(&scaled, "cpu_millis"), "a=2000 c=6000");
    assert_eq!(by_node(&granted(&broker, &format!("{resize} --release-node c")).await, "processes"), "a=1");

    broker.sandbox.write("more.toml", "processes = 10\nnode = ['a', 'b']");
    assert_eq!(
        by_node(&granted(&broker, &format!("{resize} --add more.toml")).await, "processes"),
        "a=1 a=6 b=4"
    );
    broker.run(&format!("{resize} --add more.toml")).await.exits(3);
    broker.run(&format!("{resize} --release-node a")).await.exits(2).complains(&["part"]);
    assert_eq!(
        by_node(&granted(&broker, &format!("{resize} --release-node a --part 1")).await, "processes"),
        "a=1 b=4"
    );
    broker.audit().await;
}

#[tokio::test]
async fn a_named_card_is_released_and_the_other_stays() {
    let broker = unequal_cluster().await;
    let resize = resizing(&broker, "--gpus 2").await;
    let cards = async |flags: &str| {
        let allocation = granted(&broker, flags).await;
        allocation["placements"][0]["gpus"]
            .as_array()
            .unwrap()
            .iter()
            .map(|gpu| gpu["id"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(cards(&format!("{resize} --release-gpu GPU-0")).await, ["GPU-1"]);
    assert_eq!(cards("request --gpus 1 --dry-run").await, ["GPU-0"]);
    assert_eq!(cards(&format!("{resize} --gpus 2")).await.len(), 2);
    assert!(cards(&format!("{resize} --gpus 0")).await.is_empty());
    broker.audit().await;
}

#[tokio::test]
async fn a_retry_resizes_once_also_across_a_kill_and_an_old_revision_is_refused() {
    let mut broker = unequal_cluster().await;
    broker.sandbox.write("more.toml", "cpus = 2");
    let resize = resizing(&broker, "--cpus 1").await;
    let grow = format!("{resize} --add more.toml --revision 0 --json");
    let answers: Vec<_> = join_all((0..3).map(|_| broker.run(&grow)))
        .await
        .into_iter()
        .map(|output| output.exits(0).json())
        .collect();
    assert_eq!(answers.iter().filter(|answer| answer["repeated"] == false).count(), 1);
    assert_eq!(answers[0]["allocation"]["placements"].as_array().unwrap().len(), 2);

    let before = broker.audit().await;
    broker.kill_and_boot().await;
    let again = broker.run(&grow).await.exits(0).json();
    assert_eq!(again, json!({"allocation": answers[0]["allocation"], "repeated": true}));
    broker.sandbox.write("more.toml", "cpus = 3");
    broker.run(&grow).await.exits(1).complains(&["revision"]);
    assert_eq!(broker.audit().await.allocations, before.allocations);
    broker.run("watch --from 1 --no-follow --type resized").await.exits(0).prints(&["3 CPUs"]);
}

#[tokio::test]
async fn a_change_that_makes_no_sense_is_bad_input() {
    let broker = unequal_cluster().await;
    let resize = resizing(&broker, "--processes 2 --spread --node a --node b").await;
    broker.sandbox.write("terms.toml", "ttl = '1m'");
    let before = broker.audit().await;
    for (flags, said) in [
        ("", "nothing is to change"),
        ("--node a", "need an amount"),
        ("--cpus 1", "no --node"),
        ("--node a --cpus 1 --release-node d", "--release-node d matches no placement"),
        ("--node c --cpus 1", "--node c matches no placement"),
        ("--node a --node a --cpus 1", "--node a names a placement twice"),
        ("--node a --cpus -1", "negative"),
        ("--node a --processes 0", "at least 1"),
        ("--node a --release-gpu GPU-9", "--release-gpu names a card"),
        ("--release-node a --release-node b", "release"),
        ("--add terms.toml", "line 1"),
        ("--add terms.toml --cpus 1", "cannot be used with"),
    ] {
        broker.run(&format!("{resize} {flags}")).await.exits(2).complains(&[said]);
    }
    broker.run("resize 000000-99 --cpus 1").await.exits(1);
    assert_eq!(broker.audit().await, before);
}

#[tokio::test]
async fn a_watcher_of_one_node_hears_a_resize_leave_it_and_nothing_after_that() {
    let broker = unequal_cluster().await;
    let filter = Some(pb::Filter { nodes: vec!["a".into()], ..Default::default() });
    let mut watcher = broker.watch(pb::WatchRequest { filter, ..Default::default() }).await.unwrap();
    let resize = resizing(&broker, "--processes 2 --spread --node a --node b").await;
    for change in ["--release-node a", "--cpus 2"] {
        broker.run(&format!("{resize} {change}")).await.exits(0);
    }
    broker.drain("a").await;
    for expected in [pb::EventType::Granted, pb::EventType::Resized, pb::EventType::NodeDrained] {
        assert_eq!(watcher.event().await.r#type(), expected);
    }
}
