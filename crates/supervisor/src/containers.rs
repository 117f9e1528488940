//! Containers, which are children of their engine and not of the command, and so are found by a label.

use std::{
    ffi::{OsStr, OsString},
    io::{self, Seek},
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use allotment_client::pb::ContainerRuntime;
use nix::sys::signal::SigSet;
use serde::{Deserialize, Serialize};

use crate::{Moment, sys};

/// Its value is the allocation's id.
pub const ALLOCATION_LABEL: &str = "allot.allocation";

/// A busy engine takes seconds to list its containers.
const PATIENCE: Duration = Duration::from_secs(10);
/// Short beside the tens of milliseconds that a runtime's client takes to start.
const POLL: Duration = Duration::from_millis(5);

/// The runtime's client, as it is found on the PATH.
pub fn runtime_program(runtime: ContainerRuntime) -> Option<&'static str> {
    match runtime {
        ContainerRuntime::Docker => Some("docker"),
        ContainerRuntime::Podman => Some("podman"),
        _ => None,
    }
}

#[derive(Debug, Clone, thiserror::Error, Serialize, Deserialize)]
#[error("`{call}` failed: {cause}")]
pub struct ContainerError {
    call: String,
    cause: String,
    /// The error's number, if the program could not be started.
    pub not_started: Option<i32>,
}

pub(crate) enum Found {
    Nothing,
    Running,
    /// They run, and the runtime could not signal them.
    Refused(ContainerError),
}

impl Found {
    pub fn any(&self) -> bool {
        !matches!(self, Self::Nothing)
    }

    pub fn refusal(self) -> Option<String> {
        if let Self::Refused(error) = self { Some(format!("cannot stop a container: {error}")) } else { None }
    }
}

/// The running containers that have one label. Each call blocks, for at most ten seconds a step.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Containers {
    program: OsString,
    label: String,
}

impl Containers {
    pub fn new(program: impl Into<OsString>, label: &str, value: &str) -> Self {
        Self { program: program.into(), label: format!("{label}={value}") }
    }

    /// Their ids. It gives up at `by`, if that comes first.
    pub fn list(&self, by: Option<Moment>) -> Result<Vec<String>, ContainerError> {
        let filter = format!("label={}", self.label);
        let listed = call_runtime(&self.program, &["ps", "--quiet", "--filter", &filter], by)?;
        Ok(listed.split_whitespace().map(str::to_owned).collect())
    }

    pub(crate) fn find(&self, by: Option<Moment>) -> Result<Found, ContainerError> {
        Ok(if self.list(by)?.is_empty() { Found::Nothing } else { Found::Running })
    }

    /// Sends a signal, such as `TERM`, to each.
    pub(crate) fn signal(&self, signal: &str, by: Option<Moment>) -> Result<Found, ContainerError> {
        let ids = self.list(by)?;
        if ids.is_empty() {
            return Ok(Found::Nothing);
        }
        let words = ["kill", "--signal", signal].into_iter().chain(ids.iter().map(String::as_str));
        Ok(match call_runtime(&self.program, &words.collect::<Vec<_>>(), by) {
            // It also fails for one that has ended meanwhile.
            Err(error) if self.list(by)? == ids => Found::Refused(error),
            _ => Found::Running,
        })
    }
}

/// Gives what the runtime's client printed. It blocks for at most ten seconds, and not past `by`.
pub fn call_runtime(
    program: &OsStr,
    arguments: &[&str],
    by: Option<Moment>,
) -> Result<String, ContainerError> {
    let limit = Moment::now() + PATIENCE;
    output(program, arguments, by.map_or(limit, |by| by.min(limit))).map_err(|error| ContainerError {
        call: format!("{} {}", program.display(), arguments[0]),
        cause: error.to_string(),
        not_started: error.raw_os_error(),
    })
}

/// Into files, because a daemon that the client leaves behind would hold a pipe open.
fn output(program: &OsStr, arguments: &[&str], by: Moment) -> io::Result<String> {
    let file = || tempfile::tempfile().map_err(io::Error::other);
    let (mut stdout, mut stderr) = (file()?, file()?);
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
    sys::prepare(&mut command, sys::Birth { mask: Some(SigSet::empty()), ..sys::Birth::default() });
    let mut child = command.spawn()?;
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if by.has_passed() {
            child.kill()?;
            child.wait()?;
            return Err(io::ErrorKind::TimedOut.into());
        }
        thread::sleep(POLL);
    };
    let said = if status.success() { &mut stdout } else { &mut stderr };
    said.rewind()?;
    let said = io::read_to_string(said)?;
    if status.success() { Ok(said) } else { Err(io::Error::other(format!("{} ({status})", said.trim()))) }
}
