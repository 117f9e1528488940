//! Starting the broker: its configuration file, its flags and its logs.

use std::path::Path;

use allotment_broker::Config;
use allotment_tests::*;
use serde_json::Value;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/allot.toml");
const SERVE: &str = "serve --listen 127.0.0.1:0 --config allot.toml";

#[tokio::test]
async fn the_sample_file_has_every_key_at_its_default() {
    assert_eq!(format!("{:?}", Config::load(Path::new(SAMPLE)).unwrap()), format!("{:?}", Config::default()));
    assert!(Config::default().listen.starts_with("127.0.0.1:"));

    // Each key but the secrets has a flag, so the flags say which keys there are.
    let sample = std::fs::read_to_string(SAMPLE).unwrap();
    let help = Sandbox::default().run("serve --help").await.exits(0).stdout;
    let flags = help.lines().filter_map(|line| line.trim_start().strip_prefix("--")?.split(' ').next());
    let mut flags: Vec<_> =
        flags.filter(|flag| *flag != "config").map(|flag| flag.replace('-', "_")).collect();
    let mut keys: Vec<_> =
        sample.lines().filter_map(|line| Some(line.trim_start_matches("# ").split_once(" = ")?.0)).collect();
    keys.retain(|key| !["s3_secret_access_key", "etcd_password"].contains(key));
    flags.sort();
    keys.sort();
    assert_eq!(keys, flags);
}

#[tokio::test]
async fn a_file_with_a_bom_and_crlf_is_read_and_flags_win_over_it() {
    let sandbox = Sandbox::default();
    sandbox.write("allot.toml", "\u{feff}policy = \"spread\"\r\n\r\nnotice = \"3s\"\r\nsuspect_after = \"30s\"\r\ndata_dir = \"kept\"\r\n");
    let mut serve = sandbox.spawn(&format!("{SERVE} --notice 7s"));
    let rpc = Rpc::connect(&serve.listening().await);

    assert_eq!(rpc.status().await.policy, "spread");
    assert_eq!(Heartbeats::open(&rpc).await.beat([node("a", 1)]).await.unwrap().period_ms, 10_000);
    assert_eq!(rpc.grant(leased(60_000)).await.notice_ms, 7000);
    assert!(sandbox.path("kept").is_dir());
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_and_nothing_starts() {
    let sandbox = Sandbox::default();
    let serve = format!("{SERVE} --data-dir data");
    sandbox.run(&serve).await.exits(2).complains(&["allot.toml"]);
    for (text, complaints) in [
        ("suspect_afer = '5s'", &["suspect_afer", "suspect_after"][..]),
        ("notice = 10", &["notice"]),
        ("lost_after = '4:00'", &["lost_after", "4m00s", "4h00m"]),
        ("keep_keys = -1", &["keep_keys"]),
        ("policy = 'tightest'", &["tightest", "best-fit"]),
        ("suspect_after = '0s'", &["suspect"]),
        ("suspect_after = '5m'\nlost_after = '1m'", &["suspect", "lost"]),
        ("notice = '1s'\nnotice = '2s'", &["allot.toml", "notice"]),
    ] {
        sandbox.write("allot.toml", text);
        sandbox.run(&serve).await.exits(2).complains(complaints);
    }
    assert!(!sandbox.path("data").exists());
}

#[tokio::test]
async fn a_port_that_is_taken_is_named() {
    let first = Broker::start("").await;
    let second = first.sandbox.run(&format!("serve --listen {} --data-dir other", first.address())).await;
    second.exits(1).complains(&[first.address(), "in use"]);
}

#[tokio::test]
async fn json_logs_are_one_object_to_a_line() {
    let mut broker = Broker::start("--log-format json").await;
    broker.report([node("a", 1)]).await;
    let output = broker.terminate().await.exits(0);

    assert_eq!(output.stdout, "");
    for line in output.stderr.lines() {
        let record: Value = serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"));
        assert!(record["level"].is_string() && record["timestamp"].is_string(), "{line}");
    }
}
