//! The dashboard's routes, and `allot up --demo`. The page itself is tested in `tests/browser`.

use std::collections::BTreeSet;

use allotment_tests::{Broker, FakeAgent, Sandbox, eventually, gpus, node, pb, soon};
use reqwest::Method;
use serde_json::json;

use crate::http::{call, post};

#[tokio::test]
async fn every_file_is_served_under_a_policy_that_allows_nothing_foreign() {
    let broker = Broker::start("").await;
    let files = allotment_broker::paths().filter(|path| *path == "/" || path.starts_with("/dashboard/"));
    let files: Vec<_> = files.collect();
    assert!(files.contains(&"/") && files.contains(&"/dashboard/main.js"));
    for path in files {
        let response = soon(path, broker.http(Method::GET, path).send()).await.unwrap();
        let header = |name| response.headers()[name].to_str().unwrap();
        let policy = header("content-security-policy");
        assert!(policy.starts_with("default-src 'none';") && policy.contains("frame-ancestors"), "{path}");
        assert!(!policy.contains("unsafe") || policy.contains("sandbox"), "{path}: {policy}");
        assert_eq!(header("x-content-type-options"), "nosniff");
        assert!(response.status() == 200 && !response.text().await.unwrap().is_empty(), "{path}");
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
        let request = &call(&broker, "LauncherService/ParseRequest", form).await["request"];
        let shown =
            call(&broker, "LauncherService/RequestResources", json!({"request": request, "dryRun": true}))
                .await;
        let typed = broker.run(&format!("request --dry-run --json {flags}")).await.json();
        assert!(shown["allocation"].is_object() || shown["rejection"].is_object());
        for (name, typed_name) in [("cpuMillis", "cpu_millis"), ("memoryBytes", "memory_bytes")] {
            let amount =
                shown["allocation"]["placements"][0][name].as_str().map_or(0, |it| it.parse().unwrap());
            assert_eq!(
                amount,
                typed["allocation"]["placements"][0][typed_name].as_u64().unwrap_or(0),
                "{flags}"
            );
        }
        assert_eq!(shown["rejection"]["message"], typed["rejection"]["message"], "{flags}");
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
        (json!({"processes": "0"}), "\"processes is 0"),
        (json!({"processes": "2", "gpus": "0.5"}), "\"gpus is a part of a card"),
        (json!({"cpus": "8-2"}), "\"cpus may be a range only"),
        (json!({"cpus": "0"}), "\"cpus must be over 0"),
        (json!({"select": "a and"}), "\"select "),
    ] {
        let (status, text) = post(&broker, "LauncherService/ParseRequest", form).await;
        assert!(status == 400 && text.contains(complaint), "{status} {text}");
    }
}

#[tokio::test]
async fn the_demo_is_marked_and_busy_and_leaves_nothing_behind() {
    let (rpc, sandbox) = (Broker::stopped_plain(""), Sandbox::default());
    let mut demo = sandbox.spawn(&format!("up --demo --listen {} --suspect-after 2s", rpc.address()));
    demo.listening().await;
    let is_on_disk = || std::fs::read_dir(sandbox.path("")).unwrap().count() > 0;
    assert!(is_on_disk());
    assert!(rpc.status().await.demo);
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
        let history = rpc.operator().get_history(pb::GetHistoryRequest::default()).await.unwrap();
        let last = history.into_inner().points.pop()?;
        let [used, granted, capacity] = [last.used?, last.granted?, last.capacity?].map(|it| it.gpu_millis);
        (0 < used? && used < granted && granted < capacity).then_some(())
    })
    .await;

    rpc.run("jobs").await.exits(0).prints(&["train-llm", "align-reads", "lr-sweep", "publish-dataset"]);
    rpc.run("bookings").await.exits(0).prints(&["ml-course", "overnight-run", "drain:demo-cpu-03"]);
    // A visitor's job is simulated too. Its name picks a program that fails soon.
    let command = format!("--broker {} -- touch {}", rpc.address(), rpc.data_dir().display());
    let failed = rpc.sandbox.run(&format!("submit --follow --name export-model {command}")).await;
    failed.exits(1).prints(&["This log is simulated", "FileNotFoundError"]);
    rpc.sandbox.run(&format!("exec {command}")).await.exits(125).complains(&["this is a demo"]);
    assert!(!rpc.data_dir().exists());
    rpc.run("unbook ml-course").await.exits(0);
    rpc.run("cancel 1").await.exits(0);
    rpc.run("logs --follow 1").await.exits(0).prints(&["This log is simulated", "Terminated"]);

    let ended = demo.terminate().await.exits(0).prints(&["simulated", &format!("http://{}/", rpc.address())]);
    assert!(!ended.stderr.contains("demo-cpu"), "{}", ended.stderr);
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
