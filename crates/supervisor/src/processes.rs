//! Processes as /proc shows them.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use nix::{time::ClockId, unistd};
use procfs::process::{Stat, all_processes};
use rustix::{
    io::Errno,
    process::{Pid, Signal, getpid, kill_process},
};
use serde::{Deserialize, Serialize};

use crate::{Moment, keeper};

/// Podman's own processes, which remove a container when it has ended and so are killed later than the work.
const RUNTIME_PROGRAMS: [&str; 4] = ["conmon", "podman", "crun", "runc"];
const RUNTIME_GRACE: Duration = Duration::from_secs(3);

/// One process, and not a later one that got its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pid: i32,
    started: u64,
}

impl Process {
    pub(crate) fn of(stat: &Stat) -> Self {
        Self { pid: stat.pid, started: stat.starttime }
    }

    pub(crate) fn with_id(pid: u32) -> Option<Self> {
        Some(Self::of(&procfs::process::Process::new(pid.try_into().ok()?).ok()?.stat().ok()?))
    }

    pub(crate) fn id(self) -> Option<Pid> {
        Pid::from_raw(self.pid)
    }

    pub(crate) fn open(self) -> Option<procfs::process::Process> {
        let process = procfs::process::Process::new(self.pid).ok()?;
        process.stat().is_ok_and(|stat| Self::of(&stat) == self && runs(&stat)).then_some(process)
    }

    /// That of whichever process has its id.
    pub fn cpu_time(self) -> Option<Duration> {
        CpuClock::of(self.pid)?.read()
    }

    fn name(self) -> Option<String> {
        Some(self.open()?.stat().ok()?.comm)
    }

    pub fn is_keeper(self) -> bool {
        self.name().is_some_and(|name| name.as_bytes() == keeper::SHORT_NAME.to_bytes())
    }

    /// `123 (sleep)`, unless it has ended.
    pub(crate) fn describe(self) -> Option<String> {
        Some(format!("{} ({})", self.pid, self.name()?))
    }

    /// Says why, if it may not be signalled.
    fn signal(self, signal: Signal) -> Option<String> {
        self.open()?;
        let error = kill_process(self.id()?, signal).err().filter(|&error| error != Errno::SRCH)?;
        Some(format!("cannot stop process {}: {error}", self.describe()?))
    }
}

/// With SIGCONT, since a stopped process handles no signal. It gives the first refusal.
pub(crate) fn terminate(processes: &[Process]) -> Option<String> {
    let terminate = |process: &Process| process.signal(Signal::TERM).or(process.signal(Signal::CONT));
    processes.iter().map(terminate).fold(None, Option::or)
}

/// For processes whose time was up at `since`. It gives the first refusal.
pub(crate) fn kill(processes: &[Process], since: Moment) -> Option<String> {
    let is_due = |process: &&Process| {
        (since + RUNTIME_GRACE).has_passed()
            || process.name().is_some_and(|name| !RUNTIME_PROGRAMS.contains(&name.as_str()))
    };
    processes.iter().filter(is_due).map(|process| process.signal(Signal::KILL)).fold(None, Option::or)
}

/// The CPU time of all of a process's threads. Any user may read it, at a tenth of the cost of a file, and
/// while it stands still the process has done nothing.
#[derive(Debug, Clone, Copy)]
pub struct CpuClock(ClockId);

impl CpuClock {
    pub fn of(pid: i32) -> Option<Self> {
        ClockId::pid_cpu_clock_id(unistd::Pid::from_raw(pid)).ok().map(Self)
    }

    pub fn read(self) -> Option<Duration> {
        self.0.now().ok().map(Duration::from)
    }
}

/// A process whose first thread has exited shows as a zombie while its other threads run.
pub fn runs(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1
}

/// This process's descendants, parents first and zombies too, without `spared` and theirs.
pub(crate) fn descendants(spared: &[Process]) -> Vec<Process> {
    below(vec![getpid().as_raw_pid()], spared)
}

/// Those of `roots` and of their descendants that still run, each once.
pub(crate) fn with_descendants(roots: &[Process]) -> Vec<Process> {
    let mut seen = HashSet::new();
    let mut is_new = |process: &Process| seen.insert(*process) && process.open().is_some();
    let mut found: Vec<_> = roots.iter().copied().filter(&mut is_new).collect();
    if !found.is_empty() {
        found.extend(below(found.iter().map(|root| root.pid).collect(), &[]).into_iter().filter(is_new));
    }
    found
}

fn below(mut parents: Vec<i32>, spared: &[Process]) -> Vec<Process> {
    let mut children = HashMap::<i32, Vec<Process>>::new();
    for stat in all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(Process::of(&stat));
    }
    let mut found = Vec::new();
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).into_iter().flatten().filter(|child| !spared.contains(child)) {
            found.push(child);
            parents.push(child.pid);
        }
    }
    found
}
