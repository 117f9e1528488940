//! The alerts, the scrape configuration and the Grafana dashboard, on a real Prometheus.

use std::process::Command;

use allotment_tests::*;
use serde_json::Value;

use super::{adapted, passes, path, read};
use crate::metrics::get;

struct Prometheus {
    port: Port,
    _process: Process,
}

impl Prometheus {
    /// With the sample configuration, aimed at `target`.
    async fn start(sandbox: &Sandbox, target: &str) -> Self {
        let changes = [("head.example.org:7411", target), ("15s", "1s")];
        sandbox.write("prometheus.yml", adapted("prometheus/prometheus.yml", &changes));
        sandbox.write("alerts.yml", read("prometheus/alerts.yml"));
        let (port, mut command) = (Port::reserve(), Command::new("prometheus"));
        command.args(["--config.file=prometheus.yml", "--storage.tsdb.path=series", "--web.listen-address"]);
        let mut process = Process::spawn(command.arg(port.address()).current_dir(sandbox.path("")));
        process.says("ready to receive web requests").await;
        Self { port, _process: process }
    }

    /// The values of a query's series.
    async fn query(&self, query: &str) -> Vec<f64> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        let (status, body) =
            get(&self.port.address(), &format!("/api/v1/query?query={encoded}")).await.unwrap();
        assert_eq!(status, 200, "{query}: {body}");
        let answer: Value = serde_json::from_str(&body).unwrap();
        let series = answer["data"]["result"].as_array().unwrap();
        series.iter().map(|it| it["value"][1].as_str().unwrap().parse().unwrap()).collect()
    }
}

#[tokio::test]
async fn each_alert_fires_when_it_should() {
    passes(Command::new("promtool").args(["test", "rules"]).arg(path("prometheus/alerts.test.yml"))).await;
    let (alerts, tests) = (read("prometheus/alerts.yml"), read("prometheus/alerts.test.yml"));
    for name in alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.contains(&format!("alertname: {name}\n")), "{name} has no test");
    }
}

#[tokio::test]
async fn prometheus_scrapes_a_secured_broker_and_every_query_finds_its_series() {
    let mut broker = Broker::stopped_plain("--config keys/allot.toml");
    let made = broker.sandbox.run("init --json --dir keys --host 127.0.0.1").await.exits(0).json();
    broker.boot().await;
    let token = made["tokens"]["operator"].as_str().unwrap();
    let variables = [("ALLOT_BROKER", broker.address()), ("ALLOT_TOKEN", token)];
    let spawn = |args: &str| Process::spawn(broker.sandbox.command(args).envs(variables));
    let run = async |args: &str| spawn(args).finish().await.exits(0).stdout;
    broker.sandbox.write("allot.token", run("token create prometheus --role viewer").await);
    std::fs::copy(broker.sandbox.path("keys/ca.crt"), broker.sandbox.path("allot-ca.crt")).unwrap();
    let prometheus = Prometheus::start(&broker.sandbox, broker.address()).await;

    let _agent = spawn("agent --name n1 --cpus 4 --no-nvml --gpus 2 --gpu-model T4 --resource fpga=1");
    run("pool set matlab 3").await;
    eventually("the node", async || run("nodes").await.contains("n1").then_some(())).await;
    let holder = spawn("run --cpus 2 --gpus 1 --profile -- /bin/sleep 120");
    assert_eq!(get(broker.address(), "/metrics").await.unwrap().0, 401);

    let dashboard: Value = serde_json::from_str(&read("grafana/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter().filter(|panel| panel["type"] != "row");
    for target in panels.flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let query = target["expr"].as_str().unwrap();
        let query = query.replace("$instance", broker.address()).replace("$__rate_interval", "1m");
        eventually(&query, async || prometheus.query(&query).await.pop()).await;
    }
    // An alert finds nothing while all is well, so each of its metrics is asked for alone.
    let alerts = read("prometheus/alerts.yml");
    let expressions = alerts.lines().filter_map(|line| line.trim().strip_prefix("expr: "));
    let selectors = expressions.flat_map(|expression| expression.split([' ', '(', ')', '[']));
    for selector in
        selectors.filter(|word| ["allot_", "process_", "up{"].iter().any(|it| word.starts_with(it)))
    {
        assert!(!prometheus.query(selector).await.is_empty(), "the broker has no {selector}");
    }
    assert_eq!(prometheus.query(r#"allot_granted{resource="cpu"}"#).await, [2.0]);
    assert_eq!(prometheus.query(r#"allot_calls_refused_total{reason="unauthenticated"}"#).await, [1.0]);
    let days = prometheus.query("(allot_certificate_expiry_timestamp_seconds - time()) / 86400").await;
    assert!((820.0..825.0).contains(&days[0]), "{days:?}");
    holder.terminate().await;
}
