//! What a group of processes used between two passes.
//!
//! A child's totals pass to the process that reaps it. That is how children that no pass saw are counted,
//! and why what was counted of a child while it lived must be taken off again.

use std::sync::Arc;
use std::time::Duration;

/// What ties a process to an allocation.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Claim {
    Id(Arc<str>),
    Mark(u64),
}

/// The totals that a parent inherits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts {
    pub cpu_ns: u64,
    pub read: u64,
    pub written: u64,
}

impl Counts {
    pub fn plus(self, other: Self) -> Self {
        self.each(other, u64::saturating_add)
    }

    pub fn minus(self, other: Self) -> Self {
        self.each(other, u64::saturating_sub)
    }

    fn each(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            cpu_ns: combine(self.cpu_ns, other.cpu_ns),
            read: combine(self.read, other.read),
            written: combine(self.written, other.written),
        }
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct ProcessTotals {
    /// Of the processes that are there, without their children.
    pub own_cpu: Duration,
    /// Their reaped children's CPU time, and storage, of which the kernel keeps one count for both.
    pub gained: Counts,
    /// What had been counted of the children that are gone.
    pub owed: Counts,
    pub processes: u32,
    pub memory_bytes: u64,
    pub waits_for_disk: bool,
    /// The storage counts of some process may not be read.
    pub storage_hidden: bool,
    /// Some process is the client of a container engine.
    pub starts_containers: bool,
}

impl ProcessTotals {
    /// Takes `arrears` and then what is owed off the gains, and returns the next pass's arrears.
    ///
    /// A child may go just after its parent was read, so a debt lasts for one more pass. It lasts no longer,
    /// because a parent that ignores SIGCHLD inherits nothing.
    pub fn settle(&mut self, arrears: Counts) -> Counts {
        let gained = self.gained.minus(arrears);
        self.gained = gained.minus(self.owed);
        std::mem::take(&mut self.owed).minus(gained)
    }

    pub fn add(&mut self, other: &Self) {
        self.own_cpu += other.own_cpu;
        self.gained = self.gained.plus(other.gained);
        self.processes += other.processes;
        self.memory_bytes += other.memory_bytes;
        self.waits_for_disk |= other.waits_for_disk;
        self.storage_hidden |= other.storage_hidden;
        self.starts_containers |= other.starts_containers;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What is counted in each pass, given its gains and debts.
    fn counted<const N: usize>(passes: [(u64, u64); N]) -> [u64; N] {
        let mut arrears = Counts::default();
        passes.map(|(gained, owed)| {
            let [gained, owed] = [gained, owed].map(|cpu_ns| Counts { cpu_ns, ..Counts::default() });
            let mut tally = ProcessTotals { gained, owed, ..ProcessTotals::default() };
            arrears = tally.settle(arrears);
            tally.gained.cpu_ns
        })
    }

    #[test]
    fn a_reaped_child_counts_once_whenever_its_parent_is_read() {
        assert_eq!(counted([(105, 100), (7, 0)]), [5, 7]);
        assert_eq!(counted([(0, 100), (105, 0), (7, 0)]), [0, 5, 7]);
    }

    #[test]
    fn a_debt_that_nobody_inherits_lapses() {
        assert_eq!(counted([(0, 100), (0, 0), (7, 0)]), [0, 0, 7]);
    }
}
