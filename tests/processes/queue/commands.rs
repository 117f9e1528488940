//! `allot request --wait`, `allot queue` and `allot cancel`.

use serde_json::json;

use super::*;

#[tokio::test]
async fn the_queue_shows_places_reasons_and_starts_and_filters() {
    let broker = Broker::start("").await;
    broker.report([node("a", 4)]).await;
    broker.run("queue").await.exits(0).complains(&["No request is waiting"]);
    let held = broker.grant(pb::ResourceRequest { walltime_ms: Some(3_600_000), ..cores(3) }).await;
    broker.sandbox.write("job.toml", "gpus = 1\nwait_for_nodes = true\nwait = '1h'\nuser = 'bob'");
    let (gpu, parked) = start_waiting(&broker, "--file job.toml").await;
    let (_big, big) = start_waiting(&broker, "--cpus 4 --walltime 2h --priority 1 --user ada --wait").await;
    let (_small, small) = start_waiting(&broker, "--tag note=a\x1b[2J --wait").await;

    let queue = broker.run("queue --json").await.exits(0).json();
    let rows: Vec<_> =
        queue.as_array().unwrap().iter().map(|it| json!([it["place"], it["id"], it["reason"]])).collect();
    assert_eq!(
        rows,
        [json!([1, big, "resources"]), json!([2, small, "behind"]), json!([3, parked, "nodes"])]
    );
    let start = queue[0]["estimated_start_unix_ms"].as_i64().unwrap() - held.granted_unix_ms;
    assert!((3_600_000..3_700_000).contains(&start), "{start}");
    let words = ["ada", "4 CPUs for 2h", "STARTS", "would delay", "note=a\\u{1b}[2J"];
    broker.run("queue").await.exits(0).prints(&words);
    assert_eq!(broker.run("queue --user ada --quiet").await.stdout.trim(), big);
    assert_eq!(broker.run("queue --reason nodes --quiet").await.stdout.trim(), parked);
    broker.run("status").await.exits(0).prints(&["3, queue policy short"]);

    // Only what ends before the reservation's start may have the free CPU.
    broker.run("request --walltime 2h").await.exits(3).prints(&[&big]).complains(&["Add --wait"]);
    broker.run("request --walltime 10m").await.exits(0);
    broker.run(&format!("resize {} --walltime 2h", held.id)).await.exits(3).prints(&[&big]);
    broker.run(&format!("cancel {big} {small}")).await.exits(0);
    broker.report([pb::NodeCapacity { gpus: gpus(1), ..node("g", 1) }]).await;
    gpu.finish().await.exits(0).prints(&["card 0"]);
}

#[tokio::test]
async fn a_signal_a_timeout_or_a_cancellation_ends_the_wait() {
    let (broker, _) = full(PATIENT).await;
    for (signal, code) in [(Signal::INT, 130), (Signal::TERM, 143)] {
        let (mut request, _) = start_waiting(&broker, "--wait").await;
        request.signal(signal);
        request.finish().await.exits(code).complains(&["is cancelled"]);
        assert!(broker.queue().await.is_empty());
    }
    for flags in ["--wait=200ms", "--wait=200ms --wait-for-nodes --cpus 9"] {
        let answer = broker.run(&format!("request {flags} --json")).await.exits(3).json();
        assert_eq!(answer["rejection"]["timed_out"], true);
    }
    broker.run("request --wait --cpus 9").await.exits(4);
    broker.run("request --wait --dry-run").await.exits(3);

    let (request, id) = start_waiting(&broker, "--wait").await;
    assert_eq!(broker.run(&format!("release {id} --json")).await.exits(0).json()[0]["status"], "cancelled");
    request.finish().await.exits(1).complains(&["was cancelled"]);
    broker.comes_to(1, 0).await;
}

#[tokio::test]
async fn bad_input_names_its_cause_and_changes_nothing() {
    let (broker, holder) = full("--wait-grace 1h --max-waiting 1").await;
    broker.enqueue("k", cores(1)).await;
    broker.sandbox.write("part.toml", "[[parts]]\nwait = true");
    let seq = broker.status().await.seq;
    for (line, code, cause) in [
        ("request --wait=30", 2, "30"),
        ("request --wait=-1s", 2, "negative"),
        ("request --wait=4000d", 2, "timeout"),
        ("request --preemptible", 2, "--ttl"),
        ("request --tenant *", 2, "every tenant"),
        ("request --file part.toml", 2, "not a part"),
        ("request --wait --key k --cpus 2", 1, "different request"),
        ("request --wait", 1, "max_waiting"),
        ("cancel nonsense", 1, "is not waiting"),
        ("cancel 000000-q1", 1, "is not waiting"),
        (&format!("cancel {holder}"), 2, "allot release"),
        (&format!("resize {holder} --walltime 1h"), 2, "--walltime is for"),
        ("queue --reason mood", 2, "quota"),
        ("quota set t", 2, "nothing is to change"),
        ("quota set t --cpus -1", 2, "negative"),
        ("quota set t --memory 100", 2, "unit"),
        ("quota set t --weight NaN", 2, "invalid --weight"),
        ("quota set t --weight 0", 2, "invalid --weight"),
        ("quota set t --unset colour", 2, "max-walltime"),
        ("quota set t --default-walltime 2h --max-walltime 1h", 2, "invalid --default-walltime"),
        ("usage --from 2030-02-30", 2, "2030-01-31"),
        ("usage --from 2030-02-02 --to 2030-02-01", 2, "before --from"),
        ("usage --csv --json", 2, "cannot be used"),
    ] {
        broker.run(line).await.exits(code).complains(&[cause]);
    }
    assert_eq!(broker.status().await.seq, seq);
}
