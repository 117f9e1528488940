//! The latest usage of every allocation that is sampled, node by node.
//!
//! Nothing here follows events, so an allocation without rules costs the writer nothing. An ended one
//! gets no more samples, and is swept away with the other stale ones.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use allotment_api::{FromInternal, millis, pb};
use allotment_ledger::{Allocation, AllocationId};
use allotment_profiler::is_idle;
use allotment_resources::{Name, Sample};
use dashmap::DashMap;

use super::accounts::Unrecorded;
use super::idle::Warning;
use super::{Share, Source};

/// About 400 MB. Further allocations show no usage, and are not revoked for idleness.
const MAX_METERS: usize = 1_000_000;
/// A reading outlasts two missed messages, as a node outlasts two missed beats.
const PERIODS_FRESH: u32 = 3;
/// Any less, and the delays of a healthy machine would pass for missing samples.
const LEAST_FRESH: Duration = Duration::from_secs(2);
/// A launcher is told no period, and may push in batches.
const PUSHED_FRESH: Duration = Duration::from_secs(60);

pub(super) struct Meters {
    pub by_number: DashMap<u64, Meter>,
    /// For how long an agent's sample counts.
    pub fresh: Duration,
    pub unrecorded: Unrecorded,
    report_period: Duration,
    sample_period: Duration,
}

pub(super) struct Meter {
    pub id: AllocationId,
    pub revision: u64,
    pub warning: Warning,
    /// How many nodes the allocation is on.
    nodes: usize,
    /// Sorted by node.
    readings: Vec<Reading>,
}

/// Its times are those of arrival, so that no sampler's clock can revoke anything.
struct Reading {
    node: Name,
    source: Source,
    used: pb::Used,
    at: Instant,
    fresh_until: Instant,
    idle_since: Option<Instant>,
}

impl Meters {
    pub fn new(report_period: Duration, sample_period: Duration) -> Self {
        Self {
            by_number: DashMap::new(),
            fresh: (report_period * PERIODS_FRESH).max(LEAST_FRESH),
            unrecorded: Unrecorded::default(),
            report_period,
            sample_period,
        }
    }

    /// False if the samples do not count, since a launcher's stand in for the agent's.
    pub fn read(&self, share: &Share, source: Source, samples: &[Sample], now: Instant) -> bool {
        let (Some(latest), allocation) = (samples.last(), &*share.allocation) else { return false };
        if !self.by_number.contains_key(&allocation.id.number) && self.by_number.len() >= MAX_METERS {
            return true;
        }
        let idle = samples.iter().all(|sample| is_idle(sample, &share.placements) == Some(true));
        let mut meter = self.by_number.entry(allocation.id.number).or_insert_with(|| Meter::new(allocation));
        if allocation.revision() > meter.revision {
            meter.resize(allocation);
        }
        let place = meter.readings.binary_search_by(|reading| reading.node.cmp(&share.node));
        let last = place.ok().map(|at| &meter.readings[at]).filter(|last| last.fresh_until > now);
        let is_pushed = last.is_some_and(|last| last.source == Source::Launcher);
        if (source == Source::Agent && is_pushed) || allocation.revision() < meter.revision {
            return source == Source::Launcher || !is_pushed;
        }
        let fresh = if source == Source::Launcher { self.fresh.max(PUSHED_FRESH) } else { self.fresh };
        // Samples stand for the time since the last ones. The first stand for one period each, within the grant.
        let span = last.map(|last| now - last.at).unwrap_or_else(|| {
            let is_slow = source == Source::Agent && allocation.details.rules.is_empty();
            let age = Duration::from_millis(super::unix_ms().abs_diff(allocation.granted_unix_ms));
            age.min(if is_slow { self.report_period } else { self.sample_period } * samples.len() as u32)
        });
        self.unrecorded.add(&allocation.terms, samples, span);
        let reading = Reading {
            node: share.node.clone(),
            source,
            used: usage(latest),
            at: now,
            fresh_until: now + fresh,
            idle_since: idle.then(|| last.and_then(|last| last.idle_since).unwrap_or(now)),
        };
        match place {
            Ok(at) => meter.readings[at] = reading,
            Err(at) => meter.readings.insert(at, reading),
        }
        true
    }

    pub fn numbers(&self) -> Vec<u64> {
        let mut numbers = Vec::from_iter(self.by_number.iter().map(|meter| *meter.key()));
        numbers.sort_unstable();
        numbers
    }

    pub fn used(&self, number: u64, now: Instant) -> Option<pb::Used> {
        let meter = self.by_number.get(&number)?;
        let sum = meter.fresh(now).map(|reading| reading.used).reduce(|sum, more| pb::Used {
            cpu_millis: add(sum.cpu_millis, more.cpu_millis),
            memory_bytes: add(sum.memory_bytes, more.memory_bytes),
            gpu_millis: add(sum.gpu_millis, more.gpu_millis),
            gpu_memory_bytes: add(sum.gpu_memory_bytes, more.gpu_memory_bytes),
            read_bytes_per_second: add(sum.read_bytes_per_second, more.read_bytes_per_second),
            write_bytes_per_second: add(sum.write_bytes_per_second, more.write_bytes_per_second),
            idle_ms: 0,
        })?;
        // Never 0, which means that it works.
        let idle_ms = meter.idle(now).map_or(0, |idle| millis(now - *idle.start()).max(1));
        Some(pb::Used { idle_ms, ..sum })
    }

    /// For an allocation that has the alert from before the ledger was last built.
    pub fn note_old_warning(&self, allocation: &Allocation) {
        let mut meter = self.by_number.entry(allocation.id.number).or_insert_with(|| Meter::new(allocation));
        meter.warning = Warning::Old;
    }
}

impl Meter {
    fn new(allocation: &Allocation) -> Self {
        let nodes = nodes(allocation).len();
        Self {
            id: allocation.id,
            revision: allocation.revision(),
            warning: Warning::None,
            nodes,
            readings: Vec::with_capacity(nodes),
        }
    }

    /// What is idle depends on what is granted, so the count starts again.
    fn resize(&mut self, allocation: &Allocation) {
        let nodes = nodes(allocation);
        self.readings.retain(|reading| nodes.contains(&reading.node));
        self.readings.iter_mut().for_each(|reading| reading.idle_since = None);
        (self.revision, self.nodes) = (allocation.revision(), nodes.len());
    }

    fn fresh(&self, now: Instant) -> impl Iterator<Item = &Reading> {
        self.readings.iter().filter(move |reading| reading.fresh_until > now)
    }

    pub fn is_stale(&self, now: Instant) -> bool {
        self.fresh(now).next().is_none()
    }

    /// The time for which samples show every one of its nodes idle, if they all still are. It is empty
    /// until each has been heard since the last of them fell idle.
    pub fn idle(&self, now: Instant) -> Option<RangeInclusive<Instant>> {
        let spans = self.fresh(now).filter_map(|reading| Some((1, reading.idle_since?, reading.at)));
        let (nodes, since, until) = spans.reduce(|a, b| (a.0 + b.0, a.1.max(b.1), a.2.min(b.2)))?;
        (self.nodes == nodes).then_some(since..=until)
    }
}

fn nodes(allocation: &Allocation) -> HashSet<&Name> {
    allocation.placements.iter().map(|placement| &placement.node).collect()
}

fn add(a: Option<i64>, b: Option<i64>) -> Option<i64> {
    a.into_iter().chain(b).reduce(i64::saturating_add)
}

fn usage(sample: &Sample) -> pb::Used {
    let sample = pb::Sample::from_internal(sample);
    pb::Used {
        cpu_millis: sample.cpu_millis,
        memory_bytes: sample.memory_bytes,
        gpu_millis: sample.gpus.iter().map(|gpu| gpu.millis.map(i64::from)).fold(None, add),
        gpu_memory_bytes: sample.gpus.iter().map(|gpu| gpu.memory_bytes).fold(None, add),
        read_bytes_per_second: sample.read_bytes_per_second,
        write_bytes_per_second: sample.write_bytes_per_second,
        idle_ms: 0,
    }
}
