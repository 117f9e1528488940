//! What the wrapper and the keeper say to each other: lines of JSON on a socket, whose end is the other's death.

use std::{
    ffi::OsString,
    io::{self, BufRead, BufReader, Write},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::net::UnixStream,
    },
    path::PathBuf,
    time::Duration,
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    Connection, ContainerError, Containers, Mark,
    confinement::Confinement,
    grant::{Cause, Deadline, Release},
    signals::Changes,
};

/// The very file that is running, even if an upgrade has replaced it, so both ends speak alike.
pub const THIS_PROGRAM: &str = "/proc/self/exe";

/// What to run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Work {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    /// To set or, with no value, to remove.
    pub variables: Vec<(String, Option<String>)>,
    pub containers: Option<Containers>,
    pub mark: Option<Mark>,
    /// Whatever outlives the command is to be stopped, not waited for.
    pub stop_leftovers: bool,
    /// Files that the other supervisors remove if the wrapper dies.
    pub temporary: Vec<PathBuf>,
    /// A descriptor that the keeper inherits and holds, so that its locks last while the work does.
    pub locks: Option<std::os::fd::RawFd>,
    pub confinement: Option<Confinement>,
    pub warning: Option<Warning>,
}

/// A signal for the command, this long before it is stopped at its walltime or by preemption.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub ahead: Duration,
}

/// The keeper's first message.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub work: Work,
    pub signals: Changes,
    pub deadline: Option<Deadline>,
    /// From SIGTERM to SIGKILL.
    pub grace: Duration,
    pub release: Option<Release>,
    pub connection: Connection,
}

/// From the wrapper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    Deadline(Option<Deadline>),
    Signal {
        number: i32,
        /// It went to the wrapper's whole process group.
        to_group: bool,
        /// Whatever outlives the command is to be stopped, not waited for.
        cancels: bool,
    },
    Stop(Cause),
    /// The wrapper has seen to the release.
    Dismissed,
}

/// From the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// With the error's number.
    NotStarted(i32),
    Started(i32),
    /// The command's wait status: it has stopped, continued or ended.
    Changed(i32),
    Overdue(Cause),
    /// Something may not be signalled, for this reason.
    Refused(String),
    /// No process is left, and no container unless those could not be listed. With why the work was cut off.
    Over(Result<(), ContainerError>, Option<Cause>),
}

pub struct Link {
    socket: BufReader<UnixStream>,
    partial: Vec<u8>,
}

impl Link {
    pub fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), partial: Vec::new() }
    }

    /// After the plan, neither side waits for the other, which may be stopped.
    pub fn stop_blocking(&self) -> io::Result<()> {
        self.socket.get_ref().set_nonblocking(true)
    }

    /// A failure is not reported, because the reading side learns of the other's death.
    pub fn send(&self, message: &impl Serialize) {
        if let Ok(mut line) = serde_json::to_vec(message) {
            line.push(b'\n');
            let _ = self.socket.get_ref().write_all(&line);
        }
    }

    /// `None` if nothing has come yet, and an error once the other side is gone.
    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        match self.socket.read_until(b'\n', &mut self.partial) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            read => read.and_then(|_| Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.partial))?))),
        }
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.get_ref().as_fd()
    }
}
