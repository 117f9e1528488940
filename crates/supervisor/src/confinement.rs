//! How a run and its node's agent speak of the allocation's cgroup: one call and one reply to a connection, as JSON.
//!
//! Only the command enters. Its supervisors stay outside, where neither its memory nor its forks can hurt them.

use std::{
    collections::BTreeMap,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub const LABEL_PREFIX: &str = "confine.";
pub const SOCKET_LABEL: &str = "confine.socket";
/// The only user whose work the node confines, if there is only one.
pub const USER_LABEL: &str = "confine.user";
/// The run to which processes belong that have no supervisor.
pub const ENTERED: &str = "entered";
/// Outlasts a restart of the agent, for which its unit waits 10 s.
pub const PATIENCE: Duration = Duration::from_secs(20);
/// Between calls to an agent that is not there.
pub const PAUSE: Duration = Duration::from_millis(250);

/// What a node can enforce. It has a label for each that it does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Enforced {
    Memory,
    Cpu,
    Processes,
    Pin,
    Devices,
    Scratch,
}

impl Enforced {
    pub const ALL: [Self; 6] =
        [Self::Memory, Self::Cpu, Self::Processes, Self::Pin, Self::Devices, Self::Scratch];

    pub fn word(self) -> &'static str {
        ["memory", "cpu", "processes", "pin", "devices", "scratch"][self as usize]
    }

    pub fn label(self) -> String {
        format!("{LABEL_PREFIX}{}", self.word())
    }

    pub fn is_in(self, labels: &BTreeMap<String, String>) -> bool {
        labels.contains_key(&self.label())
    }

    /// Empty for a node that enforces nothing.
    pub fn describe(labels: &BTreeMap<String, String>) -> String {
        let words: Vec<_> = Self::ALL.into_iter().filter(|it| it.is_in(labels)).map(Self::word).collect();
        words.join(", ") + &labels.get(USER_LABEL).map(|user| format!(" (for {user})")).unwrap_or_default()
    }

    pub fn selector_of_confined() -> String {
        [Self::Memory, Self::Cpu, Self::Processes].map(Self::label).join(" and ")
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Run {
    pub allocation: String,
    /// Letters and digits.
    pub name: String,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct OpenOptions {
    pub pin: bool,
    /// Its cgroup goes inside the one that the caller is in.
    pub is_inner: bool,
    /// Out of memory, only the largest process is then killed, so that Podman's monitor can clean up.
    pub has_containers: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Makes the allocation's cgroup unless it is there, and a place in it for this run. `proof` is that of the broker's
    /// pass.
    Open {
        run: Run,
        proof: Vec<u8>,
        wishes: OpenOptions,
    },
    /// Asks about the cgroup that the caller is in.
    Look,
    /// Moves the caller, or another process of its user.
    Enter {
        run: Run,
        pid: Option<i32>,
    },
    Kill {
        run: Run,
    },
    /// Kills what is left of the run, and waits for that. After the owner's, no other run is expected.
    Close {
        run: Run,
        is_owner: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Opened(Opened),
    /// With the words for the user, as the rest are.
    OutOfMemory(String),
    Unconfined(String),
    Later(String),
    Refused(String),
}

const DONE: &[u8; 6] = b"\"Done\"";

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Opened {
    /// The run's own cgroup.
    pub leaf: PathBuf,
    pub scratch: Option<PathBuf>,
    pub is_pinned: bool,
    /// The indexes of the only cards that can be opened, in order. `None` where devices are not confined.
    pub cards: Option<Vec<i32>>,
}

impl Call {
    fn line(&self) -> Vec<u8> {
        [serde_json::to_vec(self).expect("it is plain data"), vec![b'\n']].concat()
    }

    pub async fn send(&self, socket: &Path) -> io::Result<Reply> {
        let (mut socket, mut reply) = (tokio::net::UnixStream::connect(socket).await?, Vec::new());
        socket.write_all(&self.line()).await?;
        socket.read_to_end(&mut reply).await?;
        Ok(serde_json::from_slice(&reply)?)
    }
}

/// A run that an agent has opened.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    pub socket: PathBuf,
    pub run: Run,
    pub leaf: PathBuf,
}

impl Confinement {
    /// What a child calls to enter. Any failure is `ENOLINK`, which no exec gives.
    pub(crate) fn entry(&self) -> impl Fn() -> io::Result<()> + Send + Sync + use<> {
        let ask = self.blocking(&Call::Enter { run: self.run.clone(), pid: None }, PATIENCE);
        move || {
            let began = Instant::now();
            loop {
                match ask() {
                    Ok(true) => return Ok(()),
                    Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(PAUSE),
                    _ => return Err(rustix::io::Errno::NOLINK.into()),
                }
            }
        }
    }

    /// Whether the agent has done it, which it has not while it restarts.
    pub(crate) fn kill(&self) -> bool {
        self.blocking(&Call::Kill { run: self.run.clone() }, Duration::from_secs(1))().unwrap_or(false)
    }

    /// The result says whether the call was done. It makes only system calls, so it may run between fork and exec.
    fn blocking(
        &self,
        call: &Call,
        patience: Duration,
    ) -> impl Fn() -> io::Result<bool> + Send + Sync + use<> {
        let (path, line) = (self.socket.clone(), call.line());
        move || {
            let (mut socket, mut reply) = (UnixStream::connect(&path)?, [0; DONE.len()]);
            socket.set_read_timeout(Some(patience))?;
            socket.write_all(&line)?;
            socket.read_exact(&mut reply).map(|()| reply == *DONE)
        }
    }

    /// Gives the words for the user, if the run was killed for want of memory.
    pub(crate) async fn close(&self, is_owner: bool) -> Option<String> {
        match (Call::Close { run: self.run.clone(), is_owner }).send(&self.socket).await {
            Ok(Reply::OutOfMemory(words)) => Some(words),
            Ok(_) => None,
            Err(_) => has_run_out(&self.leaf).then(|| "out of memory. Ask for more with --memory".to_owned()),
        }
    }
}

/// Whether the kernel has killed some of this cgroup for want of memory.
pub fn has_run_out(cgroup: &Path) -> bool {
    let events = std::fs::read_to_string(cgroup.join("memory.events")).unwrap_or_default();
    events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
}
