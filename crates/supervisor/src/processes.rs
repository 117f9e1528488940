//! Processes as /proc shows them.

use std::{collections::HashMap, ffi::OsStr, time::Duration};

use nix::{time::ClockId, unistd};
use procfs::process::{Stat, all_processes};
use rustix::process::{Pid, Signal, getpid, kill_process};

/// One process, and not a later one that got its id.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Process {
    pid: i32,
    started: u64,
}

impl Process {
    pub(crate) fn of(stat: &Stat) -> Self {
        Self { pid: stat.pid, started: stat.starttime }
    }

    pub(crate) fn open(self) -> Option<procfs::process::Process> {
        let process = procfs::process::Process::new(self.pid).ok()?;
        process.stat().is_ok_and(|stat| Self::of(&stat) == self && runs(&stat)).then_some(process)
    }

    /// That of whichever process has its id.
    pub fn cpu_time(self) -> Option<Duration> {
        CpuClock::of(self.pid)?.read()
    }

    /// With SIGCONT, since a stopped process handles no signal.
    pub fn terminate(self) {
        self.signal(Signal::TERM);
        self.signal(Signal::CONT);
    }

    pub fn kill(self) {
        self.signal(Signal::KILL);
    }

    fn signal(self, signal: Signal) {
        if let (Some(_), Some(pid)) = (self.open(), Pid::from_raw(self.pid)) {
            // One that may not be signalled is waited for.
            let _ = kill_process(pid, signal);
        }
    }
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
    let mut children = HashMap::<i32, Vec<Process>>::new();
    for stat in all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok()) {
        children.entry(stat.ppid).or_default().push(Process::of(&stat));
    }
    let (mut found, mut parents) = (Vec::new(), vec![getpid().as_raw_pid()]);
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).into_iter().flatten().filter(|child| !spared.contains(child)) {
            found.push(child);
            parents.push(child.pid);
        }
    }
    found
}

/// Whether any other process that this user may inspect has `name=value` in its environment.
pub(crate) fn any_with_variable(name: &str, value: &str) -> bool {
    let own = getpid().as_raw_pid();
    let others = all_processes().into_iter().flatten().flatten().filter(|process| process.pid != own);
    let mut environments = others.filter_map(|process| process.environ().ok());
    environments.any(|variables| variables.get(OsStr::new(name)).is_some_and(|found| found == value))
}
