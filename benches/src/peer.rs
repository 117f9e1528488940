//! What the generators for the floor and for Redis share: a server's process, and the count of answers.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use hdrhistogram::Histogram;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

/// Starts a server, and waits until it prints `ready`. Returns the rest of that line too.
pub async fn start(command: &mut Command, ready: &str) -> anyhow::Result<(Child, String)> {
    let program = command.as_std().get_program().display().to_string();
    command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().with_context(|| format!("cannot start {program}"))?;
    let mut log = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    let mut last = String::new();
    while let Some(line) = log.next_line().await? {
        if let Some((_, rest)) = line.split_once(ready) {
            // A full pipe would stall the server.
            tokio::spawn(async move { tokio::io::copy(&mut log.into_inner(), &mut tokio::io::sink()).await });
            return Ok((child, rest.to_owned()));
        }
        last = line;
    }
    bail!("{program} stopped before it listened: {last}")
}

/// The answers of one measurement.
pub struct PeerAnswers {
    start: Instant,
    duration: Duration,
    grant_micros: Histogram<u64>,
    released: u64,
}

impl PeerAnswers {
    pub fn start(duration: Duration) -> Self {
        let grant_micros = Histogram::new(3).expect("three significant digits are supported");
        Self { start: Instant::now(), duration, grant_micros, released: 0 }
    }

    pub fn has_time(&self) -> bool {
        self.start.elapsed() < self.duration
    }

    pub fn granted(&mut self, count: usize, sent: Instant) {
        let micros = sent.elapsed().as_micros() as u64;
        self.grant_micros.record_n(micros, count as u64).expect("the histogram grows to fit");
    }

    pub fn released(&mut self, count: usize) {
        self.released += count as u64;
    }

    /// With the keys of `allot bench`. Call it as soon as the last answer is in.
    pub fn figures(&self) -> Value {
        let cycles = self.grant_micros.len().min(self.released);
        let millis = |quantile| self.grant_micros.value_at_quantile(quantile) as f64 / 1000.0;
        json!({
            "cycles": cycles,
            "cycles_per_second": cycles as f64 / self.start.elapsed().as_secs_f64(),
            "grant_p50_ms": millis(0.5),
            "grant_p99_ms": millis(0.99),
        })
    }
}
