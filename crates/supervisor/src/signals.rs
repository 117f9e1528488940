//! The wrapper's signals. It blocks them and reads them from a descriptor, and installs no handler, so the
//! command inherits the dispositions that it would have had.

use std::{
    io,
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::{ExitCode, ExitStatus},
};

use nix::sys::{
    prctl::set_dumpable,
    signal::{SigSet, SigmaskHow, Signal, Signal::*, raise},
    signalfd::{SfdFlags, SignalFd},
};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;

use crate::sys;

/// What the command gets in the wrapper's place. Any other signal has its usual effect on the wrapper.
pub const FORWARDED: [Signal; 10] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGCONT];

/// How shells report a death by signal: this plus its number.
const SIGNALLED: i32 = 128;
/// As `timeout` exits.
const CUT_OFF: i32 = 124;

pub fn reader(signals: impl IntoIterator<Item = Signal>) -> io::Result<SignalFd> {
    Ok(SignalFd::with_flags(&SigSet::from_iter(signals), SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// The next pending signal, and who sent it.
pub fn take(reader: &SignalFd) -> io::Result<Option<(Signal, u32)>> {
    let Some(info) = reader.read_signal()? else { return Ok(None) };
    Ok(Some((Signal::try_from(info.ssi_signo.cast_signed())?, info.ssi_pid)))
}

/// What the supervisors changed for themselves, to be undone for the command.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Changes {
    pub blocked: Vec<i32>,
    pub were_ignored: Vec<i32>,
}

pub fn named(numbers: &[i32]) -> impl Iterator<Item = Signal> {
    numbers.iter().filter_map(|&number| Signal::try_from(number).ok())
}

pub struct Signals {
    reader: SignalFd,
    readiness: AsyncFd<OwnedFd>,
    /// A bit for each that was ignored or blocked from the start, as SIGHUP is under `nohup`.
    muted: u64,
    pub changes: Changes,
}

impl Signals {
    /// Threads inherit the mask, so call it before there are any.
    pub fn take_over() -> io::Result<Self> {
        let status =
            procfs::process::Process::myself().and_then(|me| me.status()).map_err(io::Error::other)?;
        let taken = || FORWARDED.into_iter().chain([SIGCHLD]);
        let before = SigSet::from_iter(taken()).thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // With SIGCHLD ignored, children leave no status.
        let ignored = [(SIGPIPE, sys::pipe_was_ignored()), (SIGCHLD, sys::set_ignored(SIGCHLD, false)?)];
        let changes = Changes {
            blocked: taken().filter(|&signal| !before.contains(signal)).map(|signal| signal as i32).collect(),
            were_ignored: ignored.iter().filter(|(_, was)| *was).map(|&(signal, _)| signal as i32).collect(),
        };
        let reader = reader(taken())?;
        Ok(Self {
            readiness: sys::readiness(&reader)?,
            reader,
            muted: status.sigign | status.sigblk,
            changes,
        })
    }

    /// It is cancel safe.
    pub async fn next(&self) -> (Signal, u32) {
        loop {
            // Neither fails for a signalfd on a live runtime.
            let Ok(mut ready) = self.readiness.readable().await else { return std::future::pending().await };
            match take(&self.reader) {
                Ok(Some(received)) => return received,
                Ok(None) | Err(_) => ready.clear_ready(),
            }
        }
    }

    /// Whether it would end a program that has no handler for it.
    pub fn is_fatal(&self, signal: Signal) -> bool {
        !matches!(signal, SIGCHLD | SIGWINCH | SIGTSTP | SIGCONT)
            && self.muted >> (signal as i32 - 1) & 1 == 0
    }

    /// Whether it asks for the whole job to end.
    pub fn cancels(&self, signal: Signal) -> bool {
        matches!(signal, SIGHUP | SIGINT | SIGQUIT | SIGTERM) && self.is_fatal(signal)
    }
}

/// Lets a blocked signal have its effect on this process.
pub fn suffer(signal: Signal) {
    let set = SigSet::from(signal);
    // These fail only for a signal that does not exist.
    let _ = raise(signal).and_then(|()| set.thread_unblock()).and_then(|()| set.thread_block());
}

/// How the wrapper is to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exit(ExitStatus);

impl Exit {
    pub(crate) fn by(signal: Signal) -> Self {
        Self(ExitStatus::from_raw(signal as i32))
    }

    /// Work that was cut off is never a success.
    pub(crate) fn of(status: ExitStatus, cut_off: bool) -> Self {
        Self(if cut_off && status.success() { ExitStatus::from_raw(CUT_OFF << 8) } else { status })
    }

    /// Gives the status to exit with, or dies of the signal, which is how a shell knows to end its loop.
    pub fn imitate(self) -> ExitCode {
        if let Some(signal) = self.0.signal().and_then(|number| Signal::try_from(number).ok()) {
            // The wrapper's core would replace the command's. SIGKILL has no disposition to set.
            let _ = (set_dumpable(false), sys::set_ignored(signal, false));
            suffer(signal);
        }
        let code = self.0.code().unwrap_or_else(|| SIGNALLED + self.0.signal().unwrap_or(0));
        ExitCode::from(u8::try_from(code).unwrap_or(u8::MAX))
    }
}
