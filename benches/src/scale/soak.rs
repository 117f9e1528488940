//! The peak rate for a long time, with samples of the broker's memory and disk.

use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};

use allotment_resources::text::parse_duration;
use anyhow::Result;
use serde_json::{Value, json};

use super::cluster::{BrokerUnderTest, Cluster};
use super::usage::Usage;

/// Enough for a plot.
const SAMPLES: u32 = 120;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    place: BrokerUnderTest,
    #[arg(long, default_value_t = 1000)]
    nodes: usize,
    #[arg(long, default_value = "10m", value_parser = parse_duration)]
    duration: Duration,
}

pub async fn run(Args { place, nodes, duration }: Args) -> Result<Value> {
    let mut cluster = Cluster::filled(place.start(None).await?, nodes, duration).await?;
    let (usage, directory) = (Usage::of(&cluster.process)?, cluster.process.directory().to_owned());
    let sample = async {
        let (start, mut samples) = (Instant::now(), Vec::new());
        for number in 0..=SAMPLES {
            tokio::time::sleep_until((start + duration * number / SAMPLES).into()).await;
            samples.push(json!({
                "seconds": start.elapsed().as_secs_f64(),
                "resident_bytes": usage.resident_bytes()?,
                "disk_bytes": disk_bytes(&directory)?,
            }));
        }
        anyhow::Ok(samples)
    };
    let (cycles_per_second, samples) = tokio::try_join!(cluster.cycle(duration, None), sample)?;
    cluster.audit().await?;
    cluster.stop().await?;
    Ok(json!({ "cycles_per_second": cycles_per_second, "samples": samples }))
}

fn disk_bytes(directory: &Path) -> Result<u64> {
    let mut bytes = 0;
    for entry in std::fs::read_dir(directory)? {
        let entry = entry?;
        bytes += match entry.metadata() {
            Ok(metadata) if metadata.is_dir() => disk_bytes(&entry.path())?,
            Ok(metadata) => metadata.len(),
            // The broker may have deleted it just now.
            Err(error) if error.kind() == ErrorKind::NotFound => 0,
            Err(error) => return Err(error.into()),
        };
    }
    Ok(bytes)
}
