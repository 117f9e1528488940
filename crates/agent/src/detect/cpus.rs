//! The CPUs on which work can run. A CPU is a hardware thread, as Linux counts them.

use std::collections::BTreeSet;
use std::fs;

const CPUS: &str = "/sys/devices/system/cpu";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Topology {
    pub cores: usize,
    /// The most that any of them has.
    pub threads_per_core: usize,
}

/// Those of this process's affinity, which has no offline ones. The kernel moves no work to an isolated CPU,
/// so those count only if the agent was pinned to nothing else.
pub fn usable() -> Option<BTreeSet<usize>> {
    let allowed = affinity().or_else(|| read_list("online"))?;
    let balanced = &allowed - &read_list("isolated").unwrap_or_default();
    Some(if balanced.is_empty() { allowed } else { balanced })
}

/// Of the physical cores under the usable CPUs.
pub fn topology() -> Option<Topology> {
    let siblings = |cpu| read_list(&format!("cpu{cpu}/topology/thread_siblings_list"));
    let cores = usable()?.into_iter().map(siblings).collect::<Option<BTreeSet<_>>>()?;
    Some(Topology { cores: cores.len(), threads_per_core: cores.iter().map(BTreeSet::len).max()? })
}

/// Reads a list such as `0-3,8`. An empty one is `None`.
pub fn parse_list(list: &str) -> Option<BTreeSet<usize>> {
    let range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<u16>().ok()?..=last.parse().ok()?)
    };
    let ranges: Vec<_> = list.trim().split(',').map(range).collect::<Option<_>>()?;
    Some(ranges.into_iter().flatten().map(usize::from).collect())
}

fn read_list(file: &str) -> Option<BTreeSet<usize>> {
    parse_list(&fs::read_to_string(format!("{CPUS}/{file}")).ok()?)
}

/// `None` on a machine with more CPUs than the set can hold.
fn affinity() -> Option<BTreeSet<usize>> {
    // By the process's id, because `taskset -p` changes only the main thread.
    let allowed = rustix::thread::sched_getaffinity(Some(rustix::process::getpid())).ok()?;
    Some((0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect())
}
