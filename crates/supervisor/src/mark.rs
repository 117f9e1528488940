//! The mark by which an agent finds a holder's processes: a soft RLIMIT_LOCKS value.
//!
//! Linux does not enforce that limit, keeps it across fork, exec, setsid and a cleared environment, and
//! shows it to every user. Setting it needs no privilege, as a cgroup would.

use std::{collections::HashMap, io};

use procfs::{
    ProcResult,
    process::{LimitValue, all_processes},
};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

use crate::processes::{Process, runs};

/// Far above any limit that is meant as one, and exact as a JSON number.
const MARKS: std::ops::Range<u64> = 1 << 40..1 << 52;

/// Supervisors carry it, and the work carries the next number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
    /// Puts a new mark on this process. It fails under a hard limit.
    pub fn take() -> io::Result<Self> {
        let mark = rand::random_range(MARKS) & !1;
        carry(mark).map(|()| Self(mark))
    }

    /// It makes only system calls, so it may run between fork and exec.
    pub(crate) fn become_work(self) -> io::Result<()> {
        carry(self.0 + 1)
    }

    /// That of the holder whose work this process is.
    pub fn of_work(pid: i32) -> Option<Self> {
        let value = carried(&procfs::process::Process::new(pid).ok()?).ok()??;
        (MARKS.contains(&value) && value % 2 == 1).then(|| Self(value - 1))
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
    pub fn take() -> io::Result<Self> {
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
        self.supervisors(Mark(mark.0.saturating_add(1)))
    }
}
