//! `/metrics` and the health checks, as promtool and probes see them.

use std::collections::BTreeMap;
use std::process::Command;

use allotment_tests::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

/// The status and the body, without TLS and without credentials.
pub async fn get(address: &str, path: &str) -> Option<(u16, String)> {
    let mut socket = TcpStream::connect(address).await.ok()?;
    socket.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.ok()?;
    let mut response = String::new();
    soon(path, socket.read_to_string(&mut response)).await.ok()?;
    let (head, body) = response.split_once("\r\n\r\n")?;
    Some((head.split(' ').nth(1)?.parse().ok()?, body.to_owned()))
}

/// The id of a request for one core, which must have to wait.
pub async fn enqueue(broker: &Broker, tenant: &str, timeout_ms: Option<i64>) -> String {
    let key = format!("{tenant} {timeout_ms:?}");
    let request = Some(pb::ResourceRequest { key, tenant: tenant.into(), ..cores(1) });
    let wait = Some(pb::Wait { timeout_ms, for_nodes: false });
    let call = pb::RequestResourcesRequest { request, dry_run: false, wait };
    match broker.launcher().request_resources(call).await.unwrap().into_inner().result {
        Some(pb::request_resources_response::Result::Waiting(waiting)) => waiting.id,
        other => panic!("it does not wait: {other:?}"),
    }
}

struct Scrape {
    text: String,
    /// By name and labels, as written.
    series: BTreeMap<String, f64>,
}

impl Scrape {
    async fn of(broker: &Broker) -> Self {
        let (status, text) = broker.get("/metrics").await;
        assert_eq!(status, 200, "{text}");
        let mut series = BTreeMap::new();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let (name, value) = line.rsplit_once(' ').unwrap();
            assert_eq!(series.insert(name.to_owned(), value.parse().unwrap()), None, "{name} comes twice");
        }
        Self { text, series }
    }

    #[track_caller]
    fn has(&self, expected: &[(&str, f64)]) -> &Self {
        for (name, value) in expected {
            assert_eq!(self.series.get(*name), Some(value), "{name} in:\n{}", self.text);
        }
        self
    }

    fn named(&self, prefix: &str) -> Vec<&str> {
        self.series.keys().map(String::as_str).filter(|name| name.starts_with(prefix)).collect()
    }

    async fn passes_promtool(&self, sandbox: &Sandbox) {
        sandbox.write("metrics.txt", &self.text);
        let mut check = Command::new("sh");
        check.args(["-c", "promtool check metrics < metrics.txt"]).current_dir(sandbox.path(""));
        Process::spawn(&mut check).finish().await.exits(0);
    }
}

#[tokio::test]
async fn the_figures_are_the_ledgers() {
    let broker = Broker::start("").await;
    let mut cards_node = pb::NodeCapacity {
        gpus: gpus(3),
        gpu_sharing: Some(time_sharing(4)),
        network_bandwidth_gbps: 8.0,
        resources: entry("fpga", 2),
        ..node("a", 8)
    };
    cards_node.gpus[2].unhealthy = true;
    broker.report([cards_node, node("b", 4)]).await;
    broker.drain("b").await;
    broker.set_pool("matlab", 5).await;
    let lab = pb::ResourceRequest {
        tenant: "lab".into(),
        memory_bytes: GIB,
        pools: entry("matlab", 2),
        resources: entry("fpga", 1),
        ..card_fraction(250)
    };
    let held = broker.grant(lab).await;
    broker.grant(cores(2)).await;
    broker.release(&broker.grant(cores(1)).await.id).await.unwrap();
    broker.revoke(&broker.grant(cores(1)).await.id, true).await;
    for count in [6, 7, 9] {
        broker.rejection(cores(count)).await;
    }
    let samples = vec![pb::Sample { cpu_millis: Some(400), ..Default::default() }];
    let push = pb::PushSamplesRequest { id: held.id, samples, ..Default::default() };
    broker.launcher().push_samples(push).await.unwrap();

    let scrape = Scrape::of(&broker).await;
    scrape.passes_promtool(&broker.sandbox).await;
    scrape.has(&[
        (r#"allot_nodes{state="ready"}"#, 2.0),
        (r#"allot_nodes{state="lost"}"#, 0.0),
        ("allot_nodes_drained", 1.0),
        ("allot_gpus_unhealthy", 1.0),
        ("allot_allocations", 2.0),
        (r#"allot_capacity{resource="cpu"}"#, 12.0),
        (r#"allot_capacity{resource="memory"}"#, (48 * GIB) as f64),
        (r#"allot_capacity{resource="bandwidth"}"#, 1e9),
        (r#"allot_granted{resource="cpu"}"#, 3.0),
        (r#"allot_granted{resource="gpu"}"#, 0.25),
        (r#"allot_available{resource="cpu"}"#, 5.0),
        (r#"allot_available{resource="gpu"}"#, 1.75),
        (r#"allot_used{resource="cpu"}"#, 0.4),
        (r#"allot_sampled{resource="cpu"}"#, 1.0),
        (r#"allot_sampled{resource="memory"}"#, 0.0),
        (r#"allot_gpu_capacity{model="T4"}"#, 3.0),
        (r#"allot_gpu_granted{model="T4"}"#, 0.25),
        (r#"allot_pool_granted{pool="matlab"}"#, 2.0),
        (r#"allot_named_resource_capacity{name="fpga"}"#, 2.0),
        (r#"allot_tenant_allocations{tenant="default"}"#, 1.0),
        (r#"allot_tenant_granted{tenant="lab",resource="memory"}"#, GIB as f64),
        (r#"allot_events_total{type="granted"}"#, 4.0),
        (r#"allot_events_total{type="node_lost"}"#, 0.0),
        (r#"allot_allocations_ended_total{reason="released"}"#, 1.0),
        (r#"allot_allocations_ended_total{reason="forced"}"#, 1.0),
        (r#"allot_rejections_total{kind="not_now"}"#, 2.0),
        (r#"allot_rejections_total{kind="never"}"#, 1.0),
        ("allot_journal_commit_events_sum", broker.status().await.seq as f64),
    ]);
    let manual = include_str!("../../docs/operations/monitoring.md");
    for name in scrape.text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next()) {
        assert!(manual.contains(&format!("`{name}`")), "docs/operations/monitoring.md lacks {name}");
    }
}

#[tokio::test]
async fn the_queue_shows_who_waits_and_how_each_wait_ended() {
    let broker = Broker::start("").await;
    let _agent = FakeAgent::start(&broker, [node("a", 1)]).await;
    let held = broker.grant(cores(1)).await;
    enqueue(&broker, "lab", None).await;
    let id = enqueue(&broker, "ci", None).await;
    enqueue(&broker, "lab", Some(1000)).await;
    let timed_out = r#"allot_dequeues_total{reason="timed_out"}"#;
    let timeout = async || Some(Scrape::of(&broker).await).filter(|it| it.series[timed_out] == 1.0);
    eventually("the timeout", timeout).await;
    // One scrape reads the gauges before the counters, so the timeout may have come between them.
    let waiting = Scrape::of(&broker).await;
    waiting.has(&[
        ("allot_waiting", 2.0),
        (r#"allot_tenant_waiting{tenant="lab"}"#, 1.0),
        (r#"allot_tenant_waiting{tenant="default"}"#, 0.0),
        ("allot_queue_wait_seconds_count", 0.0),
    ]);
    assert!(waiting.series["allot_waiting_oldest_age_seconds"] >= 1.0);

    broker.launcher().cancel(pb::CancelRequest { id }).await.unwrap();
    broker.release(&held.id).await.unwrap();
    let served = Scrape::of(&broker).await;
    served.has(&[
        ("allot_waiting", 0.0),
        ("allot_waiting_oldest_age_seconds", 0.0),
        ("allot_queue_wait_seconds_count", 1.0),
        (r#"allot_dequeues_total{reason="cancelled"}"#, 1.0),
        (r#"allot_dequeues_total{reason="abandoned"}"#, 0.0),
        (r#"allot_events_total{type="queued"}"#, 3.0),
    ]);
    assert!(served.series["allot_queue_wait_seconds_sum"] >= 1.0);
}

#[tokio::test]
async fn silence_shows() {
    let broker = Broker::start("--suspect-after 1s --lost-after 1h").await;
    broker.report(nodes(5, 1)).await;
    let silent = async || Some(Scrape::of(&broker).await).filter(|it| it.series["allot_mass_silence"] == 1.0);
    let expected = [(r#"allot_nodes{state="suspect"}"#, 5.0), (r#"allot_available{resource="cpu"}"#, 0.0)];
    eventually("mass silence", silent).await.has(&expected);
}

#[tokio::test]
async fn users_names_stay_text_and_make_a_bounded_number_of_series() {
    let broker = Broker::start("").await;
    let name = |n| format!("{n:03} \"}} 1 \\n ü");
    let machine = |n| {
        let card = pb::GpuDevice { model: name(n), ..gpus(1).remove(0) };
        pb::NodeCapacity { gpus: vec![card], resources: entry(&name(n), 1), ..node(&name(n), 1) }
    };
    broker.report(Vec::from_iter((0..120).map(machine))).await;
    let take = async |n| {
        broker.set_pool(&name(n), 1).await;
        broker.grant(pb::ResourceRequest { tenant: name(n), ..cores(1) }).await
    };
    let held = futures_util::future::join_all((0..120).map(take)).await;
    let scrape = Scrape::of(&broker).await;
    scrape.passes_promtool(&broker.sandbox).await;
    for family in ["gpu_capacity{model", "named_resource_capacity{name", "pool_capacity{pool"] {
        let family = format!("allot_{family}=");
        assert_eq!(scrape.named(&family).len(), 101, "{family}");
        let (first, rest) = (format!(r#"{family}"000 \"}} 1 \\n ü"}}"#), format!(r#"{family}"(other)"}}"#));
        scrape.has(&[(&first, 1.0), (&rest, 20.0)]);
    }
    assert_eq!(scrape.named("allot_tenant_allocations").len(), 101);
    assert_eq!(scrape.named("allot_tenant_waiting").len(), 101);

    // Names that come and go must not pile up in Prometheus either.
    futures_util::future::try_join_all(held.iter().map(|it| broker.release(&it.id))).await.unwrap();
    take(500).await;
    let later = Scrape::of(&broker).await;
    assert_eq!(later.named("allot_tenant_allocations"), [r#"allot_tenant_allocations{tenant="(other)"}"#]);
}

#[tokio::test]
async fn a_failing_journal_shows_and_hides_what_is_not_on_disk() {
    let broker = Broker::start_with_faults("").await;
    broker.report([node("a", 2)]).await;
    broker.faults().set_disk(Disk::Full);
    broker.request(cores(1)).await.unwrap_err();
    let failing = Scrape::of(&broker).await;
    failing.has(&[
        ("allot_journal_healthy", 0.0),
        ("allot_journal_failures_total", 1.0),
        ("allot_ledger_readable", 0.0),
        (r#"allot_events_total{type="granted"}"#, 0.0),
    ]);
    assert!(failing.named("allot_nodes").is_empty());
    failing.passes_promtool(&broker.sandbox).await;

    broker.faults().set_disk(Disk::Working);
    broker.health_becomes(true).await;
    let expected = [("allot_journal_healthy", 1.0), (r#"allot_nodes{state="ready"}"#, 1.0)];
    Scrape::of(&broker).await.has(&expected).has(&[("allot_allocations", 0.0)]);
}

#[tokio::test]
async fn a_hung_journal_holds_no_scrape_up_and_fails_both_health_checks() {
    let broker = Broker::start_with_faults("").await;
    broker.report([node("a", 2)]).await;
    broker.faults().set_disk(Disk::Stalled);
    let outage = async {
        broker.faults().struck().await;
        let waiting = Scrape::of(&broker).await;
        assert!(!waiting.series.contains_key("allot_allocations"), "it shows a grant that is not on disk");
        waiting.has(&[("allot_ledger_readable", 0.0)]);
        broker.health_becomes(false).await;
        let hung = Scrape::of(&broker).await;
        hung.has(&[("allot_journal_healthy", 0.0), ("allot_journal_failures_total", 0.0)]);
        assert!(hung.series["allot_journal_commit_age_seconds"] >= 10.0);
        broker.faults().set_disk(Disk::Working);
    };
    tokio::join!(broker.grant(cores(1)), outage);
    broker.health_becomes(true).await;
    let after = Scrape::of(&broker).await;
    after.has(&[("allot_allocations", 1.0)]);
    assert!(after.series["allot_journal_commit_seconds_sum"] >= 10.0);
}

#[tokio::test]
async fn probes_need_no_credentials_and_metrics_do() {
    let broker = Broker::start_with_faults("").await;
    assert_eq!(get(broker.address(), "/metrics").await.unwrap().0, 401);
    let mut trusting = allotment_client::Settings::default();
    trusting.broker = Some(broker.address().parse().unwrap());
    trusting.tls_ca = Some(broker.sandbox.path("pki/ca.crt"));
    let mut over_tls = HealthClient::new(trusting.load().unwrap().endpoints()[0].connect_lazy());
    let mut check = async || {
        over_tls.check(tonic_health::pb::HealthCheckRequest::default()).await.unwrap().into_inner().status()
    };
    assert_eq!((broker.health().await, check().await), ((200, true), ServingStatus::Serving));

    broker.faults().set_disk(Disk::FailingSyncs);
    let _writing = broker.spawn("pool set licence 1");
    broker.health_becomes(false).await;
    assert_eq!(check().await, ServingStatus::NotServing);
}
