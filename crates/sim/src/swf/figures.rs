//! What a replay comes to: waits and slowdowns, of all jobs and by size.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Serialize;

use super::Log;
use super::jobs::Job;

/// A shorter job counts as this long, or those that fail at once would decide the mean. It is the usual bound.
const SLOWDOWN_BOUND: Duration = Duration::from_secs(10);

/// Of some jobs, and at least one.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Waits {
    pub jobs: usize,
    pub mean_bounded_slowdown: f64,
    pub mean_wait_seconds: f64,
    pub median_wait_seconds: f64,
    pub p95_wait_seconds: f64,
    pub max_wait_seconds: f64,
}

/// The jobs of more processors than one power of two, and at most the next.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct SizeClass {
    pub min_processors: u64,
    pub max_processors: u64,
    #[serde(flatten)]
    pub waits: Waits,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Figures {
    #[serde(flatten)]
    pub all: Waits,
    /// From the first arrival to the last ending.
    pub utilization_percent: f64,
    /// The classes that have jobs, smallest first.
    pub by_size: Vec<SizeClass>,
}

impl Waits {
    fn of(mut jobs: Vec<(&Job, Duration)>) -> Self {
        jobs.sort_by_key(|&(_, wait)| wait);
        let mean = |of: fn(&(&Job, Duration)) -> f64| jobs.iter().map(of).sum::<f64>() / jobs.len() as f64;
        let percentile = |percent: usize| jobs[(percent * jobs.len()).div_ceil(100) - 1].1.as_secs_f64();
        Self {
            jobs: jobs.len(),
            mean_bounded_slowdown: mean(|&(job, wait)| {
                (wait + job.run).div_duration_f64(job.run.max(SLOWDOWN_BOUND)).max(1.0)
            }),
            mean_wait_seconds: mean(|(_, wait)| wait.as_secs_f64()),
            median_wait_seconds: percentile(50),
            p95_wait_seconds: percentile(95),
            max_wait_seconds: percentile(100),
        }
    }
}

impl SizeClass {
    /// Such as `2` or `5–8`.
    pub fn label(&self) -> String {
        match (self.min_processors, self.max_processors) {
            (least, most) if least == most => most.to_string(),
            (least, most) => format!("{least}–{most}"),
        }
    }
}

impl Figures {
    /// `waits` go with the log's jobs.
    pub(super) fn of(log: &Log, waits: &[Duration]) -> Self {
        let jobs = || log.jobs.iter().zip(waits.iter().copied());
        let mut classes = BTreeMap::<u64, Vec<_>>::new();
        jobs().for_each(|it| classes.entry(it.0.processors.next_power_of_two()).or_default().push(it));
        let class = |(top, jobs): (u64, _)| SizeClass {
            min_processors: top / 2 + 1,
            max_processors: top.min(log.processors),
            waits: Waits::of(jobs),
        };
        let work: f64 = log.jobs.iter().map(|job| job.processors as f64 * job.run.as_secs_f64()).sum();
        let end = jobs().map(|(job, wait)| job.submit + wait + job.run).max().unwrap_or_default();
        let span = (end - log.jobs[0].submit).as_secs_f64();
        Self {
            all: Waits::of(jobs().collect()),
            utilization_percent: 100.0 * work / (log.processors as f64 * span),
            by_size: classes.into_iter().map(class).collect(),
        }
    }
}
