//! Tells a signal to the wrapper from one to its whole process group.
//!
//! The command has had the second kind already, from the terminal or from `kill %1`, and must not get it
//! twice. Nothing in a signal says which kind it is. So the witness sits in the group with every signal
//! blocked, and is asked whether it has this one pending. Linux signals a group's newest member first, so
//! the witness has it before the wrapper does.
//!
//! It also outlives the wrapper and the keeper, and stops the work if both of them are killed.

use std::{
    env, fs,
    io::{self, Read, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use nix::sys::{
    prctl::set_name,
    signal::{SigSet, Signal},
};

use serde::{Deserialize, Serialize};

use crate::{Census, Containers, Mark, Process, Sweep, Work, link::THIS_PROGRAM, signals, sys};

/// Unlike the wrapper's, so that `pkill allot` is not taken for a signal to the group.
pub const NAME: &str = "(signal witness)";

/// It answers at once unless someone has stopped it.
const PATIENCE: Duration = Duration::from_secs(2);

/// Between looks at the keeper and at the work, once the wrapper has died.
const POLL: Duration = Duration::from_millis(100);
/// Holds its [`Duty`]. An argument would be in every `ps`, where `pkill -f allot` would match it.
const DUTY_VARIABLE: &str = "ALLOT_WITNESS";

#[derive(Serialize, Deserialize)]
struct Duty {
    keeper: Option<Process>,
    mark: Option<Mark>,
    containers: Option<Containers>,
    grace: Duration,
    temporary: Vec<PathBuf>,
}

pub struct Witness {
    child: Child,
    socket: UnixStream,
}

impl Witness {
    pub fn start(keeper: &Child, work: &Work, grace: Duration) -> io::Result<Self> {
        let (containers, temporary) = (work.containers.clone(), work.temporary.clone());
        let duty =
            Duty { keeper: Process::with_id(keeper.id()), mark: work.mark, containers, grace, temporary };
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut command = Command::new(THIS_PROGRAM);
        command.arg0(NAME).stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null());
        command.env(DUTY_VARIABLE, serde_json::to_string(&duty)?);
        // It may have been stopped with its group.
        let (mask, on_parent_death) = (Some(SigSet::all()), Some(Signal::SIGCONT));
        sys::prepare(&mut command, sys::Birth { mask, on_parent_death, ..sys::Birth::default() });
        Ok(Self { child: command.spawn()?, socket })
    }

    pub fn process(&self) -> Option<Process> {
        Process::with_id(self.child.id())
    }

    /// After an error its answers are out of step, so ask no more.
    pub fn heard(&mut self, signal: Signal) -> io::Result<bool> {
        let mut byte = [signal as u8];
        self.socket.write_all(&byte)?;
        self.socket.read_exact(&mut byte)?;
        Ok(byte != [0])
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

pub fn main() -> io::Result<()> {
    set_name(c"signal-witness")?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    sys::let_go_of_descriptors()?;
    let duty: Duty = serde_json::from_str(&env::var(DUTY_VARIABLE).map_err(io::Error::other)?)?;
    duty.mark.map(Mark::announce);
    while answer(&mut socket).is_ok() {}
    while duty.keeper.and_then(Process::open).is_some() {
        thread::sleep(POLL);
    }
    // The keeper has removed them, unless it was killed.
    duty.temporary.iter().for_each(|path| drop(fs::remove_file(path)));
    let Some(mark) = duty.mark else { return Ok(()) };
    let mut sweep = Sweep::new(mark, duty.containers, duty.grace);
    loop {
        let remains = sweep.step(&Census::take_twice()?);
        if !remains.any {
            return Ok(());
        }
        if remains.refusal.is_some() {
            mark.ask_for_help();
        }
        thread::sleep(POLL);
    }
}

fn answer(socket: &mut UnixStream) -> io::Result<()> {
    let mut byte = [0];
    socket.read_exact(&mut byte)?;
    let pending = signals::take(&signals::reader([Signal::try_from(i32::from(byte[0]))?])?)?;
    socket.write_all(&[pending.is_some().into()])
}
