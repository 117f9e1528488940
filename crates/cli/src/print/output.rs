//! Writing results to standard output and all else to standard error, with no panic on a closed pipe.

use std::{
    fmt::Display,
    io::{self, BufWriter, StdoutLock, Write},
    os::fd::AsFd,
    sync::atomic::{AtomicBool, Ordering},
};

use allotment_resources::text::printable;
use serde::Serialize;
use tokio::{io::Interest, net::unix::pipe};

/// Nobody reads the results any more, which ends the program quietly.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct ClosedPipe;

static WAS_CLOSED: AtomicBool = AtomicBool::new(false);

// Rust opens /dev/null in place of a closed descriptor before `main`, so only a constructor can tell.
// SAFETY: the loader calls it once, and F_GETFD changes nothing and takes any number.
#[allow(unsafe_code)]
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_CLOSED: extern "C" fn() = {
    extern "C" fn note() {
        use nix::libc::{F_GETFD, STDOUT_FILENO, fcntl};
        WAS_CLOSED.store(unsafe { fcntl(STDOUT_FILENO, F_GETFD) } < 0, Ordering::Relaxed);
    }
    note
};

/// Whether the program was started with no standard output, as by `>&-`. Printing then seems to work.
pub fn was_closed() -> bool {
    WAS_CLOSED.load(Ordering::Relaxed)
}

/// Prints a result and a line break, and flushes.
pub fn print_line(text: impl Display) -> anyhow::Result<()> {
    print_with(|out| writeln!(out, "{text}"))
}

/// Prints a part of a command's own output, and flushes.
pub fn print_bytes(bytes: &[u8]) -> anyhow::Result<()> {
    print_with(|out| out.write_all(bytes))
}

/// Prints a result as one line of JSON, and flushes.
pub fn print_json(value: &impl Serialize) -> anyhow::Result<()> {
    print_with(|out| {
        serde_json::to_writer(&mut *out, value).map_err(io::Error::from).and_then(|()| out.write_all(b"\n"))
    })
}

fn print_with(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        Err(error) => Err(anyhow::Error::new(error).context("cannot write to standard output")),
    }
}

/// For a command that has work left or an exit status to give, whether or not anyone reads.
pub fn even_if_closed(printed: anyhow::Result<()>) -> anyhow::Result<()> {
    printed.or_else(|error| if error.is::<ClosedPipe>() { Ok(()) } else { Err(error) })
}

/// Resolves when the reader of standard output has gone, so that `allot watch | head` ends on a quiet cluster.
pub async fn closed() {
    // The checked constructor would make standard output non-blocking, and this end is never written to.
    if let Ok(stdout) =
        io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked)
        && stdout.ready(Interest::ERROR).await.is_ok()
    {
        return;
    }
    // A file cannot be polled, and has no reader to lose.
    std::future::pending().await
}

/// A [`note`] that names the program, as beside a command's own output. It may hold any text.
pub fn tell(text: &str) {
    note(format_args!("allot: {}", printable(text)));
}

/// Prints a line to standard error, in one write so that a log record cannot split it.
pub fn note(text: impl Display) {
    // There is nowhere left to report a failure.
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}
