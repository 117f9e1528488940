//! The command line's contract: its commands, JSON keys and exit statuses.

mod request;

use allotment_tests::*;
use serde_json::{Value, json};

/// Every key of `expected` is in `actual`, at any depth, with that value.
#[track_caller]
fn assert_includes(actual: &Value, expected: Value) {
    fn includes(actual: &Value, expected: &Value) -> bool {
        match (actual, expected) {
            (Value::Object(actual), Value::Object(expected)) => expected
                .iter()
                .all(|(key, value)| actual.get(key).is_some_and(|found| includes(found, value))),
            (Value::Array(actual), Value::Array(expected)) => {
                actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, b)| includes(a, b))
            }
            _ => actual == expected,
        }
    }
    assert!(includes(actual, &expected), "{actual:#}\ndoes not include\n{expected:#}");
}

async fn json(broker: &Broker, args: &str) -> Value {
    broker.run(&format!("{args} --json")).await.exits(0).json()
}

async fn request(broker: &Broker, flags: &str) -> String {
    json(broker, &format!("request {flags}")).await["allocation"]["id"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn up_prints_commands_that_work_and_keeps_its_grants() {
    let sandbox = Sandbox::default();
    let mut up = sandbox.spawn("up --listen 127.0.0.1:0");
    let address = up.listening().await;
    let mut hint = async |command| {
        let line = up.says(&format!("allot {command} ")).await;
        line[line.rfind("allot ").unwrap() + "allot ".len()..].to_owned()
    };
    let (request, watch, release) = (hint("request").await, hint("watch").await, hint("release").await);
    assert!([&request, &watch, &release].iter().all(|hint| hint.contains(&address)));

    let mut watch = sandbox.spawn(&watch);
    let granted = sandbox.run(&request).await.exits(0);
    let id = Rpc::connect(&address).audit().await.allocations.into_keys().next().unwrap();
    granted.prints(&[&id]);
    watch.says(&id).await;
    sandbox.run(&release.replace("ID", &id)).await.exits(0);
    watch.says("released").await;

    let kept =
        Rpc::connect(&address).grant(pb::ResourceRequest { cpu_millis: Some(1), ..Default::default() }).await;
    drop(watch);
    up.signal(Signal::INT);
    up.finish().await.exits(0);

    let mut again = sandbox.spawn("up --listen 127.0.0.1:0");
    let rpc = Rpc::connect(&again.listening().await);
    again.says("allot request ").await;
    assert_eq!(rpc.allocation(&kept.id).await, Some(kept));
    assert_eq!(rpc.status().await.nodes, 1);
}

#[tokio::test]
async fn json_has_the_promised_keys() {
    let broker = Broker::start("").await;
    broker.report([pb::NodeCapacity { gpus: gpus(1), address: "a.example".into(), ..node("a", 8) }]).await;

    let answer = json(&broker, "request --cpus 2 --memory 1.5G --gpus 1 --walltime 01:30:00").await;
    let placement = json!({
        "node": "a", "address": "a.example", "processes": 1, "cpu_millis": 2000, "memory_bytes": 3 * GIB / 2,
        "gpus": [{"id": "GPU-0", "index": 0, "millis": 1000}],
    });
    let allocation = &answer["allocation"];
    assert_includes(
        allocation,
        json!({"placements": [placement], "cost": {"cpu_hours": 0.0, "gpu_hours": 1.5}}),
    );
    assert_eq!(json(&broker, "allocations").await, json!([allocation]));
    assert_includes(
        &json(&broker, "nodes").await,
        json!([{
            "name": "a", "state": "ready",
            "capacity": {"cpu_millis": 8000, "memory_bytes": 32 * GIB},
            "available": {"cpu_millis": 6000, "memory_bytes": 61 * GIB / 2},
        }]),
    );
    assert_includes(&json(&broker, "status").await, json!({"seq": 2, "role": "leader"}));

    for (flags, code, kind) in
        [("--cpus 7", 3, "not_now"), ("--cpus 9", 4, "never"), ("--gpus 2 --dry-run", 4, "never")]
    {
        broker.run(&format!("request {flags}")).await.exits(code);
        let rejection = &broker.run(&format!("request {flags} --json")).await.exits(code).json()["rejection"];
        assert!(rejection["kind"] == kind && rejection["message"].is_string(), "{rejection}");
    }

    json(&broker, &format!("add-back {}", allocation["id"].as_str().unwrap())).await;
    assert_eq!(json(&broker, "allocations").await, json!([]));
    let events = broker.run("watch --from 2 --no-follow --json").await.exits(0).json_lines();
    assert_includes(&events.into(), json!([{"seq": 2, "type": "granted"}, {"seq": 3, "type": "ended"}]));
    broker.run("watch --from 9 --no-follow").await.exits(1);
}

#[tokio::test]
async fn every_flag_of_request_reaches_the_broker() {
    let broker = Broker::start("").await;
    let capacity = pb::NodeCapacity {
        scratch_bytes: 10 * GIB,
        network_bandwidth_gbps: 10.0,
        gpus: gpus(1),
        gpu_sharing: Some(time_sharing(6)),
        images: vec!["cuda".into()],
        labels: entry("zone", "a"),
        resources: entry("fpga", 2),
        ..node("a", 8)
    };
    broker.report([capacity]).await;
    broker.set_pool("licence", 3).await;

    let all = "request --cpus 500m --memory 512mib --scratch 2Gi --bandwidth 1Gbps --gpus 0.25 --gpu-model t4 \
               --image cuda --select zone=a --resource fpga=1 --pool licence=2 --tag job=7 --key k --ttl 90s \
               --walltime 1-12 --tenant lab --priority -3";
    let first = json(&broker, all).await;
    assert_includes(
        &first["allocation"],
        json!({
            "placements": [{
                "cpu_millis": 500, "memory_bytes": GIB / 2, "scratch_bytes": 2 * GIB, "bandwidth_mbps": 1000,
                "gpus": [{"millis": 250}], "image": "cuda", "resources": {"fpga": 1},
            }],
            "pools": {"licence": 2}, "tags": {"job": "7"}, "key": "k", "ttl_ms": 90_000,
            "walltime_ms": 36 * 3_600_000, "tenant": "lab", "priority": -3,
        }),
    );
    assert_eq!(json(&broker, all).await["allocation"], first["allocation"]);

    for (flags, placement) in [
        ("--cpus 2-16", json!({"cpu_millis": 7500})),
        ("--gpu-shares 2", json!({"cpu_millis": 1000, "gpus": [{"millis": 333, "slots": 2}]})),
        ("--gpu-memory 2G", json!({"gpus": [{"millis": 125}]})),
    ] {
        assert_includes(
            &json(&broker, &format!("request {flags} --dry-run")).await["allocation"]["placements"][0],
            placement,
        );
    }
    for flags in ["--select zone=b", "--gpus 0.25 --gpu-model A100", "--image rocm"] {
        broker.run(&format!("request {flags}")).await.exits(4);
    }
    assert_eq!(broker.audit().await.allocations.len(), 1);
}

#[tokio::test]
async fn bad_input_exits_with_2_shows_the_readings_and_asks_for_nothing() {
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    for (args, complaints) in [
        ("request --memory 100m", &["--memory", "Docker", "Kubernetes"][..]),
        ("request --memory 100", &["--memory", "unit"]),
        ("request --memory 99999999999PiB", &["--memory"]),
        ("request --walltime 4:00", &["--walltime", "4m00s", "4h00m"]),
        ("request --walltime 240", &["240s", "240m"]),
        ("request --walltime forever", &["--walltime"]),
        ("request --ttl 0", &["--ttl"]),
        ("request --cpus 0.0001", &["--cpus", "thousandth"]),
        ("request --cpus -1", &["--cpus", "negative"]),
        ("request --cpus NaN", &["--cpus"]),
        ("request --cpus 8-2", &["--cpus"]),
        ("request --gpus 1.5", &["--gpus"]),
        ("request --gpus 1 --gpu-shares 1", &["--gpu-shares"]),
        ("request --select mem>4", &["--select"]),
        ("request --pool licence", &["--pool"]),
        ("request --cpu 1", &["--cpus"]),
        ("pool set licence -1", &["-1"]),
        ("release", &["ID"]),
    ] {
        assert_eq!(broker.run(args).await.exits(2).complains(complaints).stdout, "");
    }
    assert_eq!(broker.status().await.seq, 1);
}

#[tokio::test]
async fn release_renew_and_revoke() {
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    let (first, second) = (request(&broker, "--ttl 10m").await, request(&broker, "--ttl 10m").await);

    broker.run(&format!("renew {first} {second}")).await.exits(0);
    broker.run(&format!("revoke {first} --reason upgrade")).await.exits(0);
    broker.run(&format!("renew {second} {first}")).await.exits(1).complains(&[&first, "revoked"]);
    broker.run("allocations").await.exits(0).prints(&[&first, &second, "upgrade"]);
    broker.run(&format!("revoke {first} --force")).await.exits(0);

    // An id that fails does not stop the others.
    broker.run(&format!("release no-such-id {second}")).await.exits(1).complains(&["no-such-id"]);
    assert_eq!(broker.status().await.allocations, 0);
    broker.run(&format!("release {first} {second}")).await.exits(0);
    broker.run(&format!("renew {second}")).await.exits(1);
}

#[tokio::test]
async fn drain_waits_until_the_node_is_empty_and_remove_needs_force() {
    let broker = Broker::start("").await;
    broker.report([node("a", 8)]).await;
    let id = request(&broker, "").await;

    let mut drain = broker.spawn("drain a --wait");
    drain.says("Waiting").await;
    broker.run("request").await.exits(3);
    broker.run("drain a --wait=300ms").await.exits(3);
    assert!(drain.is_running());
    broker.release(&id).await.unwrap();
    drain.finish().await.exits(0);

    broker.run("undrain a").await.exits(0);
    request(&broker, "").await;
    broker.run("remove a").await.exits(1).complains(&["force"]);
    broker.run("remove a --force").await.exits(0);
    assert_eq!(broker.audit().await, Picture::default());
    broker.run("drain absent").await.exits(1).complains(&["absent"]);
}

#[tokio::test]
async fn pools_are_set_granted_and_removed() {
    let broker = Broker::start("").await;
    broker.run("pool set licence 3").await.exits(0);
    let id = request(&broker, "--pool licence=2").await;
    broker.run("request --pool licence=2").await.exits(3);
    broker.run("request --pool licence=4").await.exits(4);

    broker.run("pool set licence 1").await.exits(0);
    let expected = json!([{"name": "licence", "capacity": 1, "available": 0, "deficit": 1}]);
    assert_includes(&json(&broker, "pool list").await, expected);
    broker.run("pool remove licence").await.exits(1);
    broker.release(&id).await.unwrap();
    broker.run("pool remove licence").await.exits(0);
    assert_eq!(broker.audit().await, Picture::default());
}

#[tokio::test]
async fn watch_follows_a_broker_across_a_restart() {
    let mut broker = Broker::start("").await;
    broker.set_pool("first", 1).await;
    let mut watch = broker.spawn("watch --from 1 --json");
    watch.says("first").await;

    broker.kill_and_boot().await;
    broker.set_pool("second", 1).await;
    watch.says("second").await;
    assert_includes(&watch.terminate().await.json_lines().into(), json!([{"seq": 1}, {"seq": 2}]));
}

#[tokio::test]
async fn an_unreachable_broker_gets_one_line_that_says_what_to_try() {
    let broker = Broker::stopped("");
    let (status, request) = tokio::join!(broker.run("status"), broker.run("request --json"));
    for output in [status, request] {
        let output = output.exits(1).complains(&[broker.address(), "allot up", "--broker"]);
        assert_eq!((output.stderr.lines().count(), output.stdout.as_str()), (1, ""), "{output:#?}");
    }
}

#[tokio::test]
async fn a_list_of_addresses_passes_over_closed_and_silent_ones() {
    let (mut silent, live) = tokio::join!(Broker::start(""), Broker::start(""));
    silent.process().signal(Signal::STOP);
    live.report([node("a", 8)]).await;
    let closed = Port::reserve();

    let list = [&closed.address(), silent.address(), live.address()].join(",");
    Process::spawn(live.sandbox.command("request").env("ALLOT_BROKER", list)).finish().await.exits(0);
    // The flag wins over the variable.
    Process::spawn(live.command("request").env("ALLOT_BROKER", closed.address())).finish().await.exits(0);
    assert_eq!(live.status().await.allocations, 2);
}
