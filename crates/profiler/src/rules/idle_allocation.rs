//! IdleAllocation: the allocation does next to nothing, sample after sample.
//!
//! With GPUs only the cards count, since a busy CPU does not excuse them. Without, the CPU and I/O do.

use std::collections::BTreeMap;

use allotment_resources::{Millicores, ResourceAllocated, Sample};

use super::{Context, Outcome, Rule, Spec};
use crate::grant::{Card, Grant, total};
use crate::parameters::{Kind, Parameter, Values};
use crate::reading::Reading;
use crate::words::{count, millis, span};

/// Above what a sleeping process's timers and polls take.
const CPU_THRESHOLD: Parameter = Parameter::percent("cpu_threshold", 5.0);
/// NVML counts in whole percents, and an idle card often shows one.
const GPU_THRESHOLD: Parameter = Parameter::percent("gpu_threshold", 2.0);
/// Above a chatty log, and below any copying.
const IO_PER_SECOND: Parameter =
    Parameter { name: "io_per_second", kind: Kind::Size, default: 100.0 * 1024.0 };
/// A minute at the default period.
const PATIENCE: Parameter = Parameter::patience(120.0);
/// In thousandths of the period. A process that waits this long for a disk is slow, not idle.
const BUSY_IO_WAIT: u16 = 100;

pub const SPEC: Spec = Spec {
    name: "IdleAllocation",
    parameters: &[CPU_THRESHOLD, GPU_THRESHOLD, IO_PER_SECOND, PATIENCE],
    start: |values| {
        let (limits, patience) = (Limits::new(values), values.whole(PATIENCE));
        Box::new(IdleAllocation { limits, patience, ..Default::default() })
    },
};

#[derive(Debug, Default)]
struct Limits {
    cpu: f64,
    gpu: f64,
    io: u64,
}

impl Limits {
    fn new(values: &Values) -> Self {
        Self {
            cpu: values.get(CPU_THRESHOLD),
            gpu: values.get(GPU_THRESHOLD),
            io: values.whole(IO_PER_SECOND),
        }
    }

    fn is_busy(&self, card: &Card, busy: u64) -> bool {
        busy > 0 && card.percent_busy(busy) >= self.gpu
    }

    /// The CPU's limit is a part of one core at most, so that one thread at work is never idle.
    fn is_working(
        &self,
        grant: &Grant,
        cpu: Option<u64>,
        io: [Option<u64>; 2],
        io_wait: Option<u16>,
    ) -> bool {
        let core = Millicores::CORE.0;
        let base = if grant.cpu == 0 { core } else { grant.cpu.min(core) };
        cpu.is_some_and(|cpu| cpu > 0 && 100.0 * cpu as f64 >= self.cpu * base as f64)
            || total(io.into_iter().flatten()) > self.io
            || io_wait >= Some(BUSY_IO_WAIT)
    }
}

/// Work that is seen anywhere settles it. Idleness must be seen everywhere.
fn decide(is_working: bool, is_whole: bool) -> Option<bool> {
    (is_working || is_whole).then_some(!is_working)
}

/// Whether a sample of the whole allocation is idle, by IdleAllocation's defaults. `None` if what
/// matters was not measured.
pub fn is_idle(sample: &Sample, placements: &[ResourceAllocated]) -> Option<bool> {
    let (grant, limits) = (Grant::new(placements), Limits::new(&Values::default()));
    if grant.cards.is_empty() {
        let io = [sample.read, sample.written].map(|bytes| bytes.map(|bytes| bytes.0));
        let is_working = limits.is_working(&grant, sample.cpu.map(|cpu| cpu.0), io, sample.io_wait);
        return decide(is_working, sample.cpu.is_some());
    }
    // Nodes may use the same ids, so each card is struck off once.
    let mut unseen: BTreeMap<&str, Vec<&Card>> = BTreeMap::new();
    for card in &grant.cards {
        unseen.entry(card.id.as_str()).or_default().push(card);
    }
    let mut is_working = false;
    for gpu in &sample.gpus {
        if let (Some(busy), Some(cards)) = (gpu.busy, unseen.get_mut(gpu.id.as_str())) {
            is_working |= cards.pop().is_some_and(|card| limits.is_busy(card, busy.0));
        }
    }
    decide(is_working, unseen.values().all(Vec::is_empty))
}

#[derive(Debug, Default)]
struct IdleAllocation {
    limits: Limits,
    patience: u64,
    seen: u64,
    idle: u64,
    last_ms: u64,
    current: Stretch,
    longest: Stretch,
}

#[derive(Debug, Clone, Copy, Default)]
struct Stretch {
    samples: u64,
    ms: u64,
}

impl IdleAllocation {
    fn is_idle(&self, reading: &Reading, grant: &Grant) -> Option<bool> {
        if grant.cards.is_empty() {
            let io = [reading.read, reading.written].map(|io| io.map(|io| io.used));
            let is_working =
                self.limits.is_working(grant, reading.cpu.map(|cpu| cpu.used), io, reading.io_wait);
            return decide(is_working, reading.cpu.is_some_and(|cpu| cpu.whole));
        }
        let mut measured =
            reading.cards.iter().filter_map(|used| Some((&grant.cards[used.card], used.busy?)));
        let is_working = measured.any(|(card, busy)| self.limits.is_busy(card, busy));
        decide(is_working, reading.gpu.is_some_and(|gpu| gpu.whole))
    }
}

impl Rule for IdleAllocation {
    /// A sample that shows neither work nor idleness does not count, and does not end a stretch.
    fn observe(&mut self, reading: &Reading, Context { grant, history }: Context) -> bool {
        let step = history.elapsed_ms - std::mem::replace(&mut self.last_ms, history.elapsed_ms);
        let Some(is_idle) = self.is_idle(reading, grant) else { return false };
        self.seen += 1;
        if !is_idle {
            self.current = Stretch::default();
            return false;
        }
        self.idle += 1;
        self.current = Stretch { samples: self.current.samples + 1, ms: self.current.ms + step };
        if self.current.samples > self.longest.samples {
            self.longest = self.current;
        }
        self.longest.samples >= self.patience
    }

    fn judge(&self, context: Context) -> Outcome {
        let grant = context.grant;
        if self.seen < self.patience {
            let what = match grant.cards.len() {
                0 => format!("CPU use{}", context.everywhere()),
                1 => "GPU use".to_owned(),
                _ => "the use of every GPU".to_owned(),
            };
            return context.shortfall(&what, self.seen, self.patience);
        }
        if self.longest.samples < self.patience {
            return Outcome::Fine(format!(
                "It was at work in {} of {}, and never idle for {} in a row.",
                self.seen - self.idle,
                count(self.seen, "sample"),
                self.patience,
            ));
        }
        let (held, advice) = if grant.cards.is_empty() {
            (
                if grant.cpu == 0 { "its grant".to_owned() } else { millis(grant.cpu, "CPU") },
                "Release it while it has nothing to do, or check whether the work is stuck.",
            )
        } else {
            (
                millis(grant.gpu(), "GPU"),
                "Release it while it has no work for a GPU, or check that the program finds its cards.",
            )
        };
        Outcome::Found {
            message: format!(
                "It held {held} idle for {} ({} in a row).",
                span(self.longest.ms),
                count(self.longest.samples, "sample"),
            ),
            advice: advice.to_owned(),
        }
    }
}
