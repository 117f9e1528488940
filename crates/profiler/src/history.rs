//! An allocation's usage over its whole life, in bounded memory: totals, and points to plot.

use std::time::Duration;

use crate::grant::Grant;
use crate::reading::{Reading, Use};
use crate::report::{Point, Series, UsageSummary};

/// About one for every second pixel of a plot. When there are this many, neighbours merge.
const MAX_POINTS: usize = 256;
/// A longer step between two samples is a clock that jumped, and counts as one period.
const MAX_STEP_MS: u64 = 7 * 24 * 3600 * 1000;
/// Leading bits that tell amounts apart for a percentile, which is then at most 1/32 too high.
const PRECISION: u32 = 6;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
    Gpu,
    GpuMemory,
    Read,
    Written,
}

impl Resource {
    pub const ALL: [Self; 6] =
        [Self::Cpu, Self::Memory, Self::Gpu, Self::GpuMemory, Self::Read, Self::Written];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu_millis",
            Self::Memory => "memory_bytes",
            Self::Gpu => "gpu_millis",
            Self::GpuMemory => "gpu_memory_bytes",
            Self::Read => "read_bytes_per_second",
            Self::Written => "write_bytes_per_second",
        }
    }

    fn used(self, reading: &Reading) -> Option<Use> {
        match self {
            Self::Cpu => reading.cpu,
            Self::Memory => reading.memory,
            Self::Gpu => reading.gpu,
            Self::GpuMemory => reading.gpu_memory,
            Self::Read => reading.read,
            Self::Written => reading.written,
        }
    }

    fn granted(self, grant: &Grant) -> u64 {
        match self {
            Self::Cpu => grant.cpu,
            Self::Memory => grant.memory,
            Self::Gpu => grant.gpu(),
            Self::GpuMemory => grant.gpu_memory(),
            Self::Read | Self::Written => 0,
        }
    }
}

#[derive(Debug, Default)]
pub struct History {
    pub period_ms: u64,
    pub samples: u64,
    /// Those that lack a node.
    pub partial_samples: u64,
    /// From the start of the first sample to the end of the last. It only grows, whatever clocks do.
    pub elapsed_ms: u64,
    last_unix_ms: Option<i64>,
    /// Samples to a point.
    stride: u64,
    /// When each full point ends.
    ends: Vec<u64>,
    tracks: [Track; Resource::ALL.len()],
}

#[derive(Debug, Default)]
struct Track {
    all: RunningStats,
    /// The samples of the point that is not yet full.
    open: RunningStats,
    /// How many amounts fell in each bucket, in order. Few are ever used.
    buckets: Vec<(u16, u32)>,
    /// In step with `ends`, or empty while nothing is measured.
    cells: Vec<Cell>,
}

#[derive(Debug, Clone, Copy, Default)]
struct RunningStats {
    count: u64,
    sum: u128,
    peak: u64,
    granted: u64,
}

/// Floats take half the room, and a plot needs no more digits. NaN is for not measured, which `max` skips.
#[derive(Debug, Clone, Copy)]
struct Cell {
    mean: f32,
    peak: f32,
    granted: f32,
}

impl RunningStats {
    fn add(&mut self, amount: Use) {
        self.count += 1;
        self.sum += u128::from(amount.used);
        self.peak = self.peak.max(amount.used);
        self.granted = self.granted.max(amount.granted);
    }

    fn mean(&self) -> Option<u64> {
        self.sum.checked_div(self.count.into()).map(|mean| mean as u64)
    }

    fn cell(&self) -> Cell {
        let cell = |mean| Cell { mean: mean as f32, peak: self.peak as f32, granted: self.granted as f32 };
        self.mean().map_or(Cell::NONE, cell)
    }
}

impl Cell {
    const NONE: Self = Self { mean: f32::NAN, peak: f32::NAN, granted: f32::NAN };

    fn merge(a: Self, b: Self) -> Self {
        let mean =
            if a.mean.is_nan() || b.mean.is_nan() { a.mean.max(b.mean) } else { a.mean.midpoint(b.mean) };
        Self { mean, peak: a.peak.max(b.peak), granted: a.granted.max(b.granted) }
    }
}

impl Track {
    fn add(&mut self, amount: Use) {
        self.all.add(amount);
        self.open.add(amount);
        let shift = (u64::BITS - amount.used.leading_zeros()).saturating_sub(PRECISION);
        let bucket = (shift << PRECISION) as u16 | (amount.used >> shift) as u16;
        match self.buckets.binary_search_by_key(&bucket, |entry| entry.0) {
            Ok(at) => self.buckets[at].1 = self.buckets[at].1.saturating_add(1),
            Err(at) => self.buckets.insert(at, (bucket, 1)),
        }
    }

    fn p95(&self) -> u64 {
        let mut left = self.all.count - self.all.count / 20;
        let found = self.buckets.iter().find(|(_, count)| {
            left = left.saturating_sub((*count).into());
            left == 0
        });
        let top = |bucket: u16| ((u64::from(bucket % (1 << PRECISION)) + 1) << (bucket >> PRECISION)) - 1;
        found.map_or(u64::MAX, |&(bucket, _)| top(bucket)).min(self.all.peak)
    }
}

fn halve<T: Copy>(items: &mut Vec<T>, merge: impl Fn(T, T) -> T) {
    let pairs = items.len() / 2;
    for at in 0..pairs {
        items[at] = merge(items[2 * at], items[2 * at + 1]);
    }
    items.truncate(pairs);
}

impl History {
    pub fn new(period: Duration) -> Self {
        let period_ms = period.as_millis().clamp(1, MAX_STEP_MS.into()) as u64;
        Self { period_ms, stride: 1, ..Self::default() }
    }

    pub fn push(&mut self, reading: &Reading, grant: &Grant) {
        let now = reading.sample.unix_ms;
        let step = self.last_unix_ms.replace(now).and_then(|last| u64::try_from(now.checked_sub(last)?).ok());
        let step = step.filter(|step| (1..=MAX_STEP_MS).contains(step)).unwrap_or(self.period_ms);
        self.elapsed_ms = self.elapsed_ms.saturating_add(step);
        self.samples += 1;
        self.partial_samples += u64::from(reading.nodes.len() < grant.nodes.len());
        for (resource, track) in Resource::ALL.into_iter().zip(&mut self.tracks) {
            if let Some(amount) = resource.used(reading) {
                track.add(amount);
            }
        }
        if self.samples.is_multiple_of(self.stride) {
            self.close_point();
        }
    }

    fn close_point(&mut self) {
        for track in self.tracks.iter_mut().filter(|track| track.all.count > 0) {
            track.cells.resize(self.ends.len(), Cell::NONE);
            track.cells.push(std::mem::take(&mut track.open).cell());
        }
        self.ends.push(self.elapsed_ms);
        if self.ends.len() == MAX_POINTS {
            halve(&mut self.ends, |_, later| later);
            self.tracks.iter_mut().for_each(|track| halve(&mut track.cells, Cell::merge));
            self.stride *= 2;
        }
    }

    /// How many samples measured it.
    pub fn measured(&self, resource: Resource) -> u64 {
        self.tracks[resource as usize].all.count
    }

    pub fn summary(&self, resource: Resource, grant: &Grant) -> Option<UsageSummary> {
        let track = &self.tracks[resource as usize];
        Some(UsageSummary {
            mean: track.all.mean()?,
            name: resource.name().to_owned(),
            granted: resource.granted(grant),
            p95: track.p95(),
            peak: track.all.peak,
        })
    }

    pub fn series(&self, resource: Resource) -> Option<Series> {
        let track = &self.tracks[resource as usize];
        let full = self.ends.iter().copied().zip(track.cells.iter().copied());
        let cells =
            full.chain([(self.elapsed_ms, track.open.cell())]).filter(|(_, cell)| !cell.mean.is_nan());
        let point = |(elapsed_ms, cell): (u64, Cell)| Point {
            elapsed_ms,
            mean: (cell.mean as u64).min(track.all.peak),
            peak: (cell.peak as u64).min(track.all.peak),
            granted: cell.granted as u64,
        };
        (track.all.count > 0)
            .then(|| Series { name: resource.name().to_owned(), points: cells.map(point).collect() })
    }
}
