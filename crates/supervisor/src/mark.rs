//! The mark by which an agent finds a holder's processes: a soft RLIMIT_LOCKS value.
//!
//! Linux does not enforce that limit, keeps it across fork, exec, setsid and a cleared environment, and
//! shows it to every user. Setting it needs no privilege, as a cgroup would.

use std::{collections::HashMap, io, ops::Range};

use procfs::{
    ProcResult,
    process::{LimitValue, all_processes},
};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::{
    Machine,
    locks::Namespace,
    processes::{Process, runs},
};

/// Far above any limit that is meant as one, and exact as a JSON number.
const MARKS: Range<u64> = 1 << 40..1 << 52;
/// For supervisors in a container. They announce their mark in one of the machine's namespaces, so that an agent
/// in the next container can tell that they are gone.
const ANNOUNCED: [(Namespace, Range<u64>); 2] =
    [(Namespace::User, 1 << 36..1 << 37), (Namespace::Time, 1 << 37..1 << 38)];
/// Supervisors add it to their mark when they may not signal the work, and need the agent to.
const HELP: u64 = MARKS.end;

/// Supervisors carry it, and the work carries the next number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
    /// Puts a new mark on this process. It fails under a hard limit.
    pub fn take(machine: &Machine) -> io::Result<Self> {
        let random = |range| Self(rand::random_range::<u64, _>(range) & !1);
        let mut announced = ANNOUNCED.into_iter().map(|(_, range)| random(range));
        let announced = machine.is_container().then(|| announced.find(|mark| mark.announce())).flatten();
        let mark = announced.unwrap_or_else(|| random(MARKS));
        carry(mark.0).map(|()| mark)
    }

    /// For a job's keeper, which its agent starts and so need not find.
    pub fn random() -> Self {
        Self(rand::random_range(MARKS) & !1)
    }

    fn namespace(self) -> Option<Namespace> {
        ANNOUNCED.into_iter().find(|(_, range)| range.contains(&self.0)).map(|(namespace, _)| namespace)
    }

    /// Each supervisor does it for itself. It says whether it was done.
    pub(crate) fn announce(self) -> bool {
        self.namespace().is_some_and(|namespace| namespace.announce(self.0).is_ok())
    }

    /// Whether a supervisor is alive, if that can be told from another pid namespace.
    pub fn is_announced(self) -> Option<bool> {
        self.namespace()?.is_announced(self.0).ok()
    }

    /// Has the agent stop the work, if one answers for it. The grant stands until the work has ended.
    pub(crate) fn ask_for_help(self) {
        let limit = Rlimit { current: Some(self.0 + HELP), ..getrlimit(Resource::Locks) };
        for supervisor in Census::take().iter().flat_map(|census| census.supervisors(self)) {
            // It fails for one that has just ended.
            let _ = prlimit(supervisor.id(), Resource::Locks, limit);
        }
    }

    /// What the work carries.
    pub fn on_work(self) -> u64 {
        self.0.saturating_add(1)
    }

    /// It makes only system calls, so it may run between fork and exec.
    pub(crate) fn become_work(self) -> io::Result<()> {
        carry(self.on_work())
    }

    /// That of the holder whose work this process is.
    pub fn of_work(pid: i32) -> Option<Self> {
        let value = carried(&procfs::process::Process::new(pid).ok()?).ok()??;
        ((ANNOUNCED[0].1.start..MARKS.end).contains(&value) && value % 2 == 1).then(|| Self(value - 1))
    }

    pub fn has_supervisor(self, process: Process) -> bool {
        process.open().is_some_and(|process| carried(&process).is_ok_and(|value| value == Some(self.0)))
    }
}

fn carry(value: u64) -> io::Result<()> {
    Ok(setrlimit(Resource::Locks, Rlimit { current: Some(value), ..getrlimit(Resource::Locks) })?)
}

fn carried(process: &procfs::process::Process) -> ProcResult<Option<u64>> {
    Ok(match process.limits()?.max_file_locks.soft_limit {
        LimitValue::Value(value) => Some(value),
        LimitValue::Unlimited => None,
    })
}

/// The running processes that carry a mark.
#[derive(Debug, Default)]
pub struct Census(HashMap<u64, Vec<Process>>);

impl Census {
    /// Fails if any process that exists cannot be read, since that one may be marked.
    fn take() -> io::Result<Self> {
        let mut census = Self::default();
        for process in all_processes().map_err(io::Error::other)? {
            let process = match process {
                Err(procfs::ProcError::NotFound(_)) => continue,
                process => process.map_err(io::Error::other)?,
            };
            if let Err(error) = census.count(&process)
                && std::fs::exists(format!("/proc/{}", process.pid))?
            {
                return Err(io::Error::other(error));
            }
        }
        Ok(census)
    }

    /// Twice, because one pass misses a process that forks and exits as the pass goes by.
    pub fn take_twice() -> io::Result<[Self; 2]> {
        Ok([Self::take()?, Self::take()?])
    }

    fn count(&mut self, process: &procfs::process::Process) -> ProcResult<()> {
        if let Some(value) = carried(process)? {
            let stat = process.stat()?;
            self.0.entry(value).or_default().extend(runs(&stat).then(|| Process::of(&stat)));
        }
        Ok(())
    }

    pub fn supervisors(&self, mark: Mark) -> &[Process] {
        self.0.get(&mark.0).map_or(&[], Vec::as_slice)
    }

    pub fn work(&self, mark: Mark) -> &[Process] {
        self.supervisors(Mark(mark.on_work()))
    }

    /// The supervisors that may not signal their work.
    pub fn asking_for_help(&self, mark: Mark) -> &[Process] {
        self.supervisors(Mark(mark.0.saturating_add(HELP)))
    }
}
