//! The bench's own account of what it holds, which decides its next call.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use allotment_api::pb::{self, operation::Call};
use allotment_resources::Name;
use hdrhistogram::Histogram;
use rand::RngExt;

use super::workload::Workload;
use crate::live::{Answer, Grant};

/// Busy enough that placement has to search, with room for most requests.
const FILL_PERCENT: i64 = 70;

const DRAWN_AHEAD: usize = 8;

/// Sums that the broker keeps too.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub cpu_millis: i64,
    pub memory_bytes: i64,
    pub scratch_bytes: i64,
    pub bandwidth_mbps: i64,
    pub gpu_millis: i64,
}

impl Totals {
    pub fn of(amounts: Option<&pb::Amounts>) -> Self {
        amounts.map_or_else(Self::default, |amounts| Self {
            cpu_millis: amounts.cpu_millis,
            memory_bytes: amounts.memory_bytes,
            scratch_bytes: amounts.scratch_bytes,
            bandwidth_mbps: amounts.bandwidth_mbps,
            gpu_millis: amounts.gpu_millis,
        })
    }

    fn asked(request: &pb::ResourceRequest) -> Self {
        let gpu_millis = request.gpu.as_ref().map_or(0, |gpu| 1000 * gpu.count + gpu.millis).into();
        // A range mostly gets its top.
        let cpu_millis = request.cpu_millis().max(request.max_cpu_millis());
        Self { cpu_millis, gpu_millis, ..Self::default() }
    }

    fn granted(allocation: &Grant) -> Self {
        let mut totals = Self::default();
        for placement in &allocation.placements {
            totals.cpu_millis += placement.cpu_millis;
            totals.memory_bytes += placement.memory_bytes;
            totals.scratch_bytes += placement.scratch_bytes;
            totals.bandwidth_mbps += placement.bandwidth_mbps;
            totals.gpu_millis += placement.gpus.iter().map(|gpu| i64::from(gpu.millis)).sum::<i64>();
        }
        totals
    }

    pub(super) fn add(&mut self, sign: i64, other: Self) {
        self.cpu_millis += sign * other.cpu_millis;
        self.memory_bytes += sign * other.memory_bytes;
        self.scratch_bytes += sign * other.scratch_bytes;
        self.bandwidth_mbps += sign * other.bandwidth_mbps;
        self.gpu_millis += sign * other.gpu_millis;
    }
}

/// The answers of one phase.
pub struct AnswerCounts {
    pub granted: u64,
    pub released: u64,
    pub rejected: u64,
    pub grant_micros: Histogram<u64>,
    /// If set, it gets when each granted request was due, and how long it took.
    pub timeline: Option<Vec<(Instant, Duration)>>,
}

impl Default for AnswerCounts {
    fn default() -> Self {
        let grant_micros = Histogram::new(3).expect("three significant digits are supported");
        Self { granted: 0, released: 0, rejected: 0, grant_micros, timeline: None }
    }
}

impl AnswerCounts {
    pub(super) fn note_latency(&mut self, latency: Duration) {
        self.grant_micros.record(latency.as_micros() as u64).expect("the histogram grows to fit");
    }
}

pub struct Books {
    pub workload: Workload,
    pub capacity: Totals,
    /// What the broker holds for the bench once it has decided every call sent so far, if it grants them all.
    pub held: Totals,
    /// The grants whose release has not been sent.
    pub live: Vec<(Name, Totals)>,
    /// The places in `live` of the next releases, drawn early so that they can be prefetched.
    draws: VecDeque<usize>,
    /// By tag: when each request in flight was due, and what it added to `held`.
    asked: Vec<(Instant, Totals)>,
    free_tags: Vec<usize>,
    pub in_flight: usize,
    pub tally: AnswerCounts,
}

impl Books {
    pub fn new(workload: Workload, capacity: Totals) -> Self {
        Self {
            workload,
            capacity,
            held: Totals::default(),
            live: Vec::new(),
            draws: (0..DRAWN_AHEAD).collect(),
            asked: Vec::new(),
            free_tags: Vec::new(),
            in_flight: 0,
            tally: AnswerCounts::default(),
        }
    }

    pub fn is_filled(&self) -> bool {
        100 * self.held.cpu_millis >= FILL_PERCENT * self.capacity.cpu_millis
    }

    /// A new request, whose latency counts from `due`.
    pub fn request(&mut self, due: Instant) -> pb::Operation {
        self.request_with(100 * self.held.gpu_millis < FILL_PERCENT * self.capacity.gpu_millis, due)
    }

    /// The same, however full the cards are.
    pub fn request_with(&mut self, wants_gpus: bool, due: Instant) -> pb::Operation {
        let request = self.workload.request(wants_gpus);
        let entry = (due, Totals::asked(&request));
        self.held.add(1, entry.1);
        let tag = self.free_tags.pop().unwrap_or_else(|| {
            self.asked.push(entry);
            self.asked.len() - 1
        });
        self.asked[tag] = entry;
        self.in_flight += 1;
        let call = pb::RequestResourcesRequest { request: Some(request), ..Default::default() };
        pb::Operation { tag: tag as u64, call: Some(Call::Request(call)) }
    }

    /// The release of a random grant, unless all are in flight.
    pub fn release(&mut self) -> Option<pb::Operation> {
        if self.live.is_empty() {
            return None;
        }
        let later = self.workload.rng.random_range(0..self.live.len());
        allotment_ledger::prefetch(&self.live[later]);
        self.draws.push_back(later);
        let at = self.draws.pop_front()? % self.live.len();
        let (id, totals) = self.live.swap_remove(at);
        self.held.add(-1, totals);
        self.in_flight += 1;
        Some(pb::Operation {
            tag: 0,
            call: Some(Call::Release(pb::ReleaseRequest {
                id: id.as_str().to_owned(),
                ..Default::default()
            })),
        })
    }

    pub fn record(&mut self, tag: u64, answer: Answer, now: Instant) {
        self.in_flight -= 1;
        match answer {
            Answer::Released => self.tally.released += 1,
            Answer::Rejected => {
                self.settle(tag);
                self.tally.rejected += 1;
            }
            Answer::Granted(allocation) => {
                let due = self.settle(tag);
                let waited = now.saturating_duration_since(due);
                if let Some(timeline) = &mut self.tally.timeline {
                    timeline.push((due, waited));
                }
                self.tally.note_latency(waited);
                self.hold(allocation);
            }
        }
    }

    pub(super) fn hold(&mut self, allocation: Grant) {
        let totals = Totals::granted(&allocation);
        self.tally.granted += 1;
        self.held.add(1, totals);
        self.live.push((allocation.id.into(), totals));
    }

    /// Takes back a request's estimate, and says when it was due.
    fn settle(&mut self, tag: u64) -> Instant {
        let (due, asked) = self.asked[tag as usize];
        self.free_tags.push(tag as usize);
        self.held.add(-1, asked);
        due
    }
}
