//! `allot up --demo`: a throwaway broker, filled with a made-up cluster.

use std::time::Duration;

use allotment_broker::{Config, S3Settings};
use allotment_client::Brokers;
use allotment_sim::demo::{Demo, TICK};
use anyhow::Context;
use tracing::level_filters::LevelFilter;

use super::{serve, up::reachable};
use crate::{
    exit::bad_input,
    print::{hint, output, table},
    process::{logging, signals, systemd},
};

/// So that a visitor soon sees the silent node as such.
const SUSPECT_AFTER: Duration = Duration::from_secs(6);
/// These three keep the directory and the memory small, however long it runs.
const KEEP_EVENTS: u64 = 100_000;
const KEEP_REPORTS: u64 = 500;
const KEEP_JOBS: u64 = 1000;

pub async fn run(config: Config) -> anyhow::Result<()> {
    // A line for each made-up node and job would push the greeting off the screen.
    logging::init_at(LevelFilter::ERROR, config.log_format);
    let access = &config.access;
    let is_secured = access.authenticates() || access.tls_cert.is_some() || access.socket.is_some();
    if is_secured || config.report_root.is_some() || config.s3 != S3Settings::default() {
        return Err(bad_input(
            "--demo must not pass for a real broker, so it takes no certificate, credentials, socket, \
             report root or S3 setting; drop those flags",
        ));
    }
    // Before the directory, so that no signal leaves it behind.
    let (shutdown, mut hangups) = (signals::shutdown()?, signals::Hangups::catch()?);
    let dir = tempfile::TempDir::with_prefix("allot-demo-")
        .context("cannot make a temporary directory; check TMPDIR")?;
    let config = Config {
        demo: true,
        data_dir: Some(dir.path().to_owned()),
        suspect_after: config.suspect_after.min(SUSPECT_AFTER),
        sample_period: TICK,
        keep_events: config.keep_events.min(KEEP_EVENTS),
        keep_reports: config.keep_reports.min(KEEP_REPORTS),
        keep_jobs: config.keep_jobs.min(KEEP_JOBS),
        ..config
    };
    let broker = serve::start(&config).await?;
    logging::announce(config.log_format, broker.local_addr());
    let address = reachable(broker.local_addr());
    let load = async {
        let demo = Demo::start(&address.into()).await?;
        systemd::ready();
        greet(&address.into(), &format!("http://{address}/"));
        demo.run().await
    };
    // The load stops first, so that it does not take the broker's end for a failure.
    let until_stopped = async {
        tokio::select! {
            // There is nothing to reload, so SIGHUP ends it, as do the other signals.
            _ = hangups.next(&shutdown) => Ok(()),
            failed = load => failed.map(|never| match never {}),
        }
    };
    serve::run_beside(broker, &shutdown, until_stopped).await?.context("the demo's load has stopped")
}

fn greet(brokers: &Brokers, dashboard: &str) {
    let step = |purpose, arguments| (purpose, hint::command(arguments, brokers));
    let steps = [
        step("  Watch it in a terminal", "top"),
        step("  List its jobs", "jobs"),
        step("  Ask for a made-up GPU", "request --gpus 1 --ttl 1m"),
    ];
    // The demo runs whether or not anyone reads this.
    let _ = output::print_line(format_args!(
        "\nThis is a demo. Its nodes, jobs and usage are simulated, and nothing runs on them.\n\
         The dashboard is at {dashboard}\n\nIn another terminal:\n{}\n\nCtrl-C stops it, and deletes its ledger.",
        table::fields(&steps),
    ));
}
