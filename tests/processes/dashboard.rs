//! The dashboard's routes, and `allot up --demo`. The page itself is tested in `tests/browser`.

use std::collections::BTreeSet;

use allotment_tests::{Broker, FakeAgent, Pipeline, Sandbox, cores, eventually, gpus, node, pb, soon};
use reqwest::{Method, Response};
use serde_json::{Value, json};

use crate::metrics::enqueue;

const JSON: &str = "application/json";

/// A POST if there is a body, which comes with its type.
async fn send(broker: &Broker, path: &str, body: Option<(&str, String)>) -> Response {
    let request = match body {
        Some((kind, body)) => broker.http(Method::POST, path).header("content-type", kind).body(body),
        None => broker.http(Method::GET, path),
    };
    soon(path, request.send()).await.unwrap()
}

async fn read(response: Response) -> (u16, String) {
    (response.status().as_u16(), soon("a body", response.text()).await.unwrap())
}

async fn get(broker: &Broker, path: &str) -> Value {
    parsed(broker.get(path).await)
}

async fn post(broker: &Broker, path: &str, body: Value) -> (u16, String) {
    read(send(broker, path, Some((JSON, body.to_string()))).await).await
}

fn parsed((status, text): (u16, String)) -> Value {
    assert_eq!(status, 200, "{text}");
    serde_json::from_str(&text).unwrap()
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn every_file_is_served_under_a_policy_that_allows_nothing_foreign() {
    let broker = Broker::start("").await;
    let files = allotment_broker::paths().filter(|path| *path == "/" || path.starts_with("/dashboard/"));
    let files: Vec<_> = files.collect();
    assert!(files.contains(&"/") && files.contains(&"/dashboard/main.js"));
    for path in files {
        let response = send(&broker, path, None).await;
        let header = |name| response.headers()[name].to_str().unwrap();
        let policy = header("content-security-policy");
        assert!(policy.starts_with("default-src 'none';") && policy.contains("frame-ancestors"), "{path}");
        assert!(!policy.contains("unsafe") || policy.contains("sandbox"), "{path}: {policy}");
        assert_eq!(header("x-content-type-options"), "nosniff");
        let (status, text) = read(response).await;
        assert!(status == 200 && !text.is_empty(), "{path}");
    }
}

#[tokio::test]
async fn the_form_reads_amounts_as_the_command_line_does_and_takes_nothing() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [pb::NodeCapacity { gpus: gpus(2), ..node("n1", 8) }]).await;
    let seq = broker.status().await.seq;
    for (form, flags) in [
        (json!({"cpus": "500m", "memory": "1.5 g", "gpus": "1"}), "--cpus 500m --memory 1.5g --gpus 1"),
        (json!({"cpus": "2-16", "memory": ""}), "--cpus 2-16"),
        (json!({"cpus": "3", "processes": "2"}), "--cpus 3 --processes 2"),
        (json!({"gpus": "3", "select": "zone=a"}), "--gpus 3 --select zone=a"),
    ] {
        let (shown, typed) = (
            parsed(post(&broker, "/api/fit", form).await),
            broker.run(&format!("request --dry-run --json {flags}")).await.json(),
        );
        assert!(shown["allocation"].is_object() || shown["rejection"].is_object());
        assert_eq!(shown["allocation"]["placements"], typed["allocation"]["placements"], "{flags}");
        assert_eq!(shown["rejection"], typed["rejection"], "{flags}");
    }
    assert_eq!(broker.status().await.seq, seq);
    for (form, complaint) in [
        (json!({"memory": "100m"}), "memory is invalid: it could mean"),
        (json!({"cpus": "-1"}), "cpus is invalid: it cannot be negative"),
        (json!({"gpus": "1.5"}), "gpus must be whole"),
        (json!({"gpus": "9999999"}), "gpus is too large"),
        (json!({"gpu_model": "H100"}), "gpu_model needs an amount"),
        (json!({"walltime": "4:00"}), "walltime is invalid: it could mean"),
        (json!({"priority": "high"}), "priority is invalid"),
        (json!({"processes": "many"}), "processes is invalid"),
        (json!({"select": "zone=("}), "selector"),
    ] {
        let (status, text) = post(&broker, "/api/fit", form).await;
        assert!(status == 400 && text.contains(complaint), "{status} {text}");
    }
}

#[tokio::test]
async fn only_a_small_post_of_json_changes_anything() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 8)]).await;
    let drain = json!({"node": "n1"});
    assert_eq!(send(&broker, "/api/drain?node=n1", None).await.status(), 405);
    assert_eq!(send(&broker, "/api/drain", Some(("text/plain", drain.to_string()))).await.status(), 415);
    let padded = |bytes: usize| json!({"node": "n1", "reason": "x".repeat(bytes - 25)});
    assert_eq!(post(&broker, "/api/drain", padded(64 << 10)).await.0, 400);
    let (status, text) = post(&broker, "/api/drain", padded((64 << 10) + 1)).await;
    assert!(status == 413 && text.contains("65536 bytes"), "{status}: {text}");
    assert_eq!(post(&broker, "/api/drain", json!({"node": "n1", "resaon": ""})).await.0, 422);
    assert_eq!(post(&broker, "/api/drain", json!({"node": "n2"})).await.0, 404);
    assert!(!broker.node("n1").await.unwrap().drained);
    assert_eq!(parsed(post(&broker, "/api/drain", drain).await)["drained"], true);
    assert!(broker.node("n1").await.unwrap().drained);
}

#[tokio::test]
async fn a_stream_resumes_only_where_it_can_and_says_when_the_broker_stops() {
    let mut broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 8)]).await;
    let id = broker.grant(cores(1)).await.id;
    for (query, status) in [("from_seq=99", 410), ("from_seq=1&ledger_id=other", 409), ("from_seq=x", 400)] {
        assert_eq!(send(&broker, &format!("/api/events?{query}"), None).await.status(), status, "{query}");
    }
    let (_, text) = read(send(&broker, "/api/events?from_seq=2&no_follow=true", None).await).await;
    let update = lines(&text).pop().unwrap();
    assert_eq!((&update["next_seq"], &update["events"][0]["actor"]), (&json!(3), &json!("token:operator")));
    assert_eq!(update["events"][0]["allocation"]["id"], id);

    let open = send(&broker, "/api/events", None).await;
    broker.terminate().await.exits(0);
    let last = lines(&read(open).await.1).pop().unwrap();
    assert_eq!((&last["type"], &last["status"]), (&json!("error"), &json!(503)));
}

#[tokio::test]
async fn a_reader_that_is_far_behind_is_sent_to_a_snapshot() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 1000)]).await;
    let mut pipeline = Pipeline::open(&broker).await;
    for _ in 0..11 {
        pipeline.cycle(vec![cores(1); 1000]).await;
    }
    let (_, text) = read(send(&broker, "/api/events?from_seq=1", None).await).await;
    assert_eq!(lines(&text).pop().unwrap(), json!({"type": "flood"}));
}

#[tokio::test]
async fn a_long_queue_is_counted_and_only_its_head_is_sent() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("n1", 1)]).await;
    broker.grant(cores(1)).await;
    let ids =
        futures_util::future::join_all((0..250).map(|n| enqueue(&broker, "lab", Some(3_600_000 + n)))).await;
    let head = get(&broker, "/api/queue").await;
    assert_eq!((&head["waiting"], head["requests"].as_array().unwrap().len()), (&json!(250), 200));
    assert_eq!(head["requests"][0]["reserved_nodes"], json!(["n1"]));
    let (_, snapshot) = read(send(&broker, "/api/events?no_follow=true", None).await).await;
    assert!(snapshot.contains("n1") && !ids.iter().any(|id| snapshot.contains(id)));

    for already_left in [false, true] {
        let answer = parsed(post(&broker, "/api/cancel", json!({"id": ids[0]})).await);
        assert_eq!(answer["already_left"], already_left);
    }
    assert_eq!(broker.status().await.waiting, 249);
}

#[tokio::test]
async fn the_demo_is_marked_and_busy_and_leaves_nothing_behind() {
    let (rpc, sandbox) = (Broker::stopped_plain(""), Sandbox::default());
    let mut demo = sandbox.spawn(&format!("up --demo --listen {} --suspect-after 2s", rpc.address()));
    demo.listening().await;
    let is_on_disk = || std::fs::read_dir(sandbox.path("")).unwrap().count() > 0;
    assert!(is_on_disk());
    assert_eq!(get(&rpc, "/api/caller").await["demo"], true);
    rpc.node_pages(Default::default())
        .await
        .concat()
        .iter()
        .for_each(|node| assert!(node.name.starts_with("demo-")));

    let (mut watcher, mut seen) = (rpc.follow(1).await, BTreeSet::new());
    use pb::EventType::{Collected, Ended, Granted, Judged, NodeDrained, NodeSuspect, Queued, QuotaSet};
    while !seen
        .is_superset(&[Granted, Ended, Judged, NodeDrained, NodeSuspect, QuotaSet, Queued, Collected].into())
    {
        seen.insert(watcher.event().await.r#type());
    }
    eventually("usage in the history", async || {
        let points = get(&rpc, "/api/history").await;
        let last = points.as_array()?.last()?;
        let gpus = |of: &str| last[of]["gpu_millis"].as_u64();
        (0 < gpus("used")? && gpus("used") < gpus("granted") && gpus("granted") < gpus("capacity"))
            .then_some(())
    })
    .await;

    demo.terminate().await.exits(0).prints(&["simulated", &format!("http://{}/", rpc.address())]);
    assert!(!is_on_disk(), "{:?}", allotment_tests::files_under(&sandbox.path("")));
}

#[tokio::test]
async fn the_demo_takes_no_setting_of_a_real_broker() {
    let sandbox = Sandbox::default();
    for flag in ["--data-dir", "--socket", "--credentials", "--report-root"] {
        sandbox
            .run(&format!("up --demo --listen 127.0.0.1:0 {flag} real"))
            .await
            .exits(2)
            .complains(&["--demo"]);
        assert!(!sandbox.path("real").exists());
    }
}
