//! All of the crate's unsafe code: signal dispositions, the time between fork and exec, reaping, and descriptors.

#![allow(unsafe_code)]

use std::{
    fs::File,
    io,
    os::{
        fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd},
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use nix::{
    libc,
    sys::{
        prctl::set_pdeathsig,
        signal::{SigHandler, SigSet, Signal, signal},
    },
    unistd::{dup2_stdin, dup2_stdout},
};
use rustix::io::{FdFlags, fcntl_getfd, fcntl_setfd};
use tokio::io::{Interest, unix::AsyncFd};

use crate::{Mark, confinement::Confinement};

static PIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

// Rust ignores SIGPIPE before `main`, so only a constructor can see what was inherited.
// SAFETY: the loader calls it once, and it uses nothing of the standard library's runtime.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_PIPE: extern "C" fn() = {
    extern "C" fn note() {
        PIPE_WAS_IGNORED.store(set_ignored(Signal::SIGPIPE, true).unwrap_or(false), Ordering::Relaxed);
    }
    note
};

pub fn pipe_was_ignored() -> bool {
    PIPE_WAS_IGNORED.load(Ordering::Relaxed)
}

/// Ignores a signal, or gives it its default action, and says whether it was ignored before.
pub fn set_ignored(which: Signal, ignored: bool) -> io::Result<bool> {
    let handler = if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither disposition runs any code, and the earlier handler is never called.
    Ok(matches!(unsafe { signal(which, handler) }?, SigHandler::SigIgn))
}

/// What a child sets up before it executes its program.
#[derive(Default)]
pub struct Birth {
    pub mask: Option<SigSet>,
    pub ignored: Vec<Signal>,
    pub work_of: Option<Mark>,
    pub on_parent_death: Option<Signal>,
    pub confinement: Option<Confinement>,
    /// It leads a session, whose terminal is its standard input.
    pub takes_terminal: bool,
}

/// Even an empty `birth` matters: it keeps the child from `posix_spawn`, which leaves two signals ignored.
pub fn prepare(command: &mut Command, birth: Birth) {
    let enter = birth.confinement.as_ref().map(Confinement::entry);
    let set_up = move || {
        enter.iter().try_for_each(|enter| enter())?;
        for &which in &birth.ignored {
            set_ignored(which, true)?;
        }
        if birth.takes_terminal {
            rustix::process::setsid()?;
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        birth.work_of.map_or(Ok(()), Mark::become_work)?;
        set_pdeathsig(birth.on_parent_death)?;
        Ok(birth.mask.map_or(Ok(()), |mask| mask.thread_set_mask())?)
    };
    // SAFETY: `set_up` makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(set_up) };
}

/// What children that have been reaped have used, with their own.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    /// Of the largest.
    pub peak_memory_bytes: i64,
}

/// The next child that has ended, stopped or continued, if one has. It fails if there are no children.
pub fn wait_for_any(usage: &mut Usage) -> io::Result<Option<(i32, ExitStatus)>> {
    // SAFETY: it is plain numbers.
    let (mut status, mut used) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
    // SAFETY: both pointers are to locals of the right types. No safe wrapper gives one child's usage.
    let pid = unsafe {
        libc::wait4(-1, &mut status, libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED, &mut used)
    };
    let status = ExitStatus::from_raw(status);
    if nix::errno::Errno::result(pid)? > 0 && crate::tree::has_ended(status) {
        let time = |it: libc::timeval| Duration::new(it.tv_sec as u64, it.tv_usec as u32 * 1000);
        usage.cpu += time(used.ru_utime) + time(used.ru_stime);
        usage.peak_memory_bytes = usage.peak_memory_bytes.max((used.ru_maxrss) << 10);
    }
    Ok((pid > 0).then_some((pid, status)))
}

/// Says when `source` can be read.
pub fn readiness(source: impl AsFd) -> io::Result<AsyncFd<OwnedFd>> {
    let copy = source.as_fd().try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?)
}

/// Says when a file of the kernel's has changed.
pub fn urgent_readiness(file: File) -> io::Result<AsyncFd<File>> {
    // SAFETY: a `File` keeps its one descriptor open for as long as it lives.
    Ok(unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }?)
}

/// Takes a descriptor that came through exec. Those that this program opens are all close-on-exec, so
/// nothing in it owns one that is not; and this one is from here on, so it is taken once.
pub fn inherited(fd: RawFd) -> Option<OwnedFd> {
    if fd <= 2 {
        return None;
    }
    // SAFETY: the borrow ends with two calls that fail harmlessly on a closed descriptor.
    let borrowed = unsafe { BorrowedFd::borrow_raw(fd) };
    if fcntl_getfd(borrowed).ok()?.contains(FdFlags::CLOEXEC) {
        return None;
    }
    fcntl_setfd(borrowed, FdFlags::CLOEXEC).ok()?;
    // SAFETY: it is open, and has no other owner, as said above.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Closes this process's copies of all that is meant for the command, but for standard error. A copy
/// would keep an end of file or a SIGPIPE from whoever is at the other end of a pipe.
pub fn let_go_of_descriptors() -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    let open: Vec<_> = std::fs::read_dir("/proc/self/fd")?.collect::<Result<_, _>>()?;
    open.iter().filter_map(|entry| inherited(entry.file_name().to_str()?.parse().ok()?)).for_each(drop);
    Ok(())
}
