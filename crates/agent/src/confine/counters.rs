//! An allocation's usage, from its cgroup's own counters.

use std::path::Path;
use std::time::{Duration, Instant};

use allotment_api::{int, pb};

use super::cgroup::Cgroup;

/// Work that sleeps can still lose memory to the kernel.
const REREAD: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default)]
struct Reading {
    cpu_us: Option<u64>,
    /// Bytes read and written.
    storage: Option<[u64; 2]>,
    waited_us: Option<u64>,
    memory: Option<u64>,
    processes: usize,
}

#[derive(Debug)]
pub struct Counters {
    cgroup: Cgroup,
    last: Reading,
    sampled: Instant,
    read_whole: Instant,
}

impl Counters {
    pub fn new(cgroup: Cgroup, now: Instant) -> Self {
        Self { last: read(&cgroup), cgroup, sampled: now, read_whole: now }
    }

    /// Since the last time. Work that has not run has changed nothing, so one file tells all.
    pub fn fill(&mut self, sample: &mut pb::Sample, now: Instant) {
        let (before, span) = (self.last, now - std::mem::replace(&mut self.sampled, now));
        if now - self.read_whole >= REREAD || cpu_us(&self.cgroup) != before.cpu_us {
            (self.last, self.read_whole) = (read(&self.cgroup), now);
        }
        let rate = |count: fn(&Reading) -> Option<u64>, unit: f64| {
            let gained = count(&self.last)?.saturating_sub(count(&before)?);
            Some((gained as f64 / unit / span.as_secs_f64()).round() as i64)
        };
        sample.cpu_millis = rate(|it| it.cpu_us, 1000.0);
        sample.read_bytes_per_second = rate(|it| Some(it.storage?[0]), 1.0);
        sample.write_bytes_per_second = rate(|it| Some(it.storage?[1]), 1.0);
        sample.io_wait_permille = rate(|it| it.waited_us, 1000.0).map(|it| it.min(1000) as i32);
        sample.memory_bytes = self.last.memory.map(int);
        sample.processes = self.last.processes.try_into().ok();
    }
}

fn cpu_us(cgroup: &Cgroup) -> Option<u64> {
    cgroup.field("cpu.stat", "usage_usec")
}

fn read(cgroup: &Cgroup) -> Reading {
    // What goes to a volume or an array is counted again at the disks beneath it.
    let is_disk = |line: &&str| {
        let device = line.split(' ').next().unwrap_or_default();
        !Path::new(&format!("/sys/dev/block/{device}/slaves"))
            .read_dir()
            .is_ok_and(|mut it| it.next().is_some())
    };
    let storage = cgroup.read("io.stat").ok().map(|stat| {
        let disks: Vec<_> = stat.lines().filter(is_disk).collect();
        ["rbytes=", "wbytes="].map(|key| disks.iter().filter_map(|line| value(line, key)).sum())
    });
    Reading {
        cpu_us: cpu_us(cgroup),
        storage,
        // Its first line is of the time in which some process waited.
        waited_us: cgroup.read("io.pressure").ok().and_then(|text| value(&text, "total=")),
        memory: cgroup.memory_in_use(),
        processes: cgroup.processes().len(),
    }
}

fn value(text: &str, key: &str) -> Option<u64> {
    text.split_whitespace().find_map(|word| word.strip_prefix(key)?.parse().ok())
}
