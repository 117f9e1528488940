//! One evaluator from its start to its verdict, in bounded time and memory whatever it does.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use allotment_api::pb::{self, RuleStatus};
use allotment_resources::text::{format_duration, printable};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, sleep_until, timeout};

use super::group::Group;
use super::{Mapping, Outbox, protocol};
use crate::confine::Confinement;

const MIB: usize = 1 << 20;
/// For each of the two streams, over an evaluator's life: some thousand verdicts, or tracebacks.
const MAX_OUTPUT: usize = MIB;
/// Hours of samples, so only an evaluator that will never catch up is this far behind.
const MAX_UNREAD: usize = 8 * MIB;
/// Bytes from the end of standard error, and of an evaluator's own message beside them. With the cause they
/// fit a verdict's message.
const TAIL: usize = 400;
/// For the pipes to close once the group is gone. Only a process that has left the group keeps them open.
const LAST_OUTPUT: Duration = Duration::from_millis(500);
/// A page of a pipe.
const CHUNK: usize = 4096;

pub struct Input {
    pub lines: String,
    pub last: bool,
}

pub struct Session {
    pub mapping: Mapping,
    /// Where its directory is made.
    pub scratch: PathBuf,
    pub confinement: Option<Arc<Confinement>>,
    pub timeout: Duration,
    pub opening: String,
    pub outbox: Arc<Outbox>,
    pub slot: OwnedSemaphorePermit,
}

/// Each goes on from "the evaluator".
#[derive(Debug, thiserror::Error)]
enum Fault {
    #[error("failed, with {0}")]
    Crashed(ExitStatus),
    #[error("exited without a verdict")]
    Silent,
    #[error("{0}")]
    Nonsense(String),
    #[error("did not read its input for {}", format_duration(*.0))]
    Deaf(Duration),
    #[error("fell {} MiB behind its input", MAX_UNREAD / MIB)]
    Behind,
    #[error("did not exit within {} of the end of its input", format_duration(*.0))]
    Hung(Duration),
    #[error("wrote more than {} MiB to {}", MAX_OUTPUT / MIB, .0)]
    Flood(&'static str),
    #[error("could not be followed: {0}")]
    System(#[from] io::Error),
    #[error("is no longer wanted")]
    Unlisted,
}

impl Session {
    pub async fn run(self, inputs: mpsc::UnboundedReceiver<Input>) {
        let verdict = match make_scratch(&self.scratch) {
            Ok(directory) => {
                let verdict = self.evaluate(&directory, inputs).await;
                let _ = tokio::task::spawn_blocking(move || remove_scratch(&directory)).await;
                verdict
            }
            Err(error) => protocol::error(&format!("cannot make the evaluator's scratch directory: {error}")),
        };
        drop(self.slot);
        self.outbox.post(verdict, true);
    }

    async fn evaluate(&self, directory: &Path, inputs: mpsc::UnboundedReceiver<Input>) -> pb::Verdict {
        let Self { mapping, outbox, .. } = self;
        let warn = |message: &str| {
            tracing::warn!(allocation = outbox.allocation_id, image = mapping.image, "{message}");
        };
        let mut group = match Group::start(mapping, directory, self.confinement.as_ref()).await {
            Ok(group) => group,
            Err(error) => {
                let message = format!("cannot start the evaluator {:?}: {error}", mapping.program);
                warn(&message);
                return protocol::error(&message);
            }
        };
        let mut output = Output::of(&mut group.leader, outbox);
        let exit = self.converse(&mut group.leader, inputs, &mut output).await;
        group.end().await;
        let outcome = match exit {
            Ok(status) => {
                let rest = timeout(LAST_OUTPUT, output.read_to_end()).await.unwrap_or(Ok(()));
                if status.success() {
                    rest.and_then(|()| output.end_line())
                } else {
                    Err(Fault::Crashed(status))
                }
            }
            Err(fault) => Err(fault),
        };
        let fault = match (outcome, &output.said) {
            (Ok(()), Some(verdict)) => return verdict.clone(),
            (Ok(()), None) => Fault::Silent,
            (Err(fault), _) => fault,
        };
        let verdict = output.verdict_after(&fault);
        if !matches!(fault, Fault::Unlisted) {
            warn(&verdict.message);
        }
        verdict
    }

    /// Until the evaluator exits, or must be ended.
    async fn converse(
        &self,
        leader: &mut Child,
        mut inputs: mpsc::UnboundedReceiver<Input>,
        output: &mut Output<'_>,
    ) -> Result<ExitStatus, Fault> {
        let mut stdin = leader.stdin.take();
        let mut unread = VecDeque::from(self.opening.clone().into_bytes());
        let (mut read_by, mut exit_by) = (Instant::now() + self.timeout, None);
        loop {
            if unread.is_empty() && exit_by.is_some() {
                stdin = None;
            }
            tokio::select! {
                input = inputs.recv() => {
                    let Input { lines, last } = input.ok_or(Fault::Unlisted)?;
                    if unread.is_empty() {
                        read_by = Instant::now() + self.timeout;
                    }
                    if unread.len() + lines.len() > MAX_UNREAD {
                        return Err(Fault::Behind);
                    }
                    if stdin.is_some() {
                        unread.extend(lines.as_bytes());
                    }
                    if last {
                        exit_by.get_or_insert(Instant::now() + self.timeout);
                    }
                }
                written = write(&mut stdin, unread.as_slices().0), if !unread.is_empty() => {
                    read_by = Instant::now() + self.timeout;
                    match written {
                        Ok(count) => drop(unread.drain(..count)),
                        // It has closed its input, as one that has seen enough may.
                        Err(_) => (stdin, unread) = (None, VecDeque::new()),
                    }
                }
                read = output.read_some(), if output.is_open() => read?,
                status = leader.wait() => return Ok(status?),
                () = sleep_until(read_by), if !unread.is_empty() => return Err(Fault::Deaf(self.timeout)),
                () = sleep_until(exit_by.unwrap_or(read_by)), if exit_by.is_some() => {
                    return Err(Fault::Hung(self.timeout));
                }
            }
        }
    }
}

async fn write(stdin: &mut Option<ChildStdin>, bytes: &[u8]) -> io::Result<usize> {
    stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write(bytes).await
}

/// What an evaluator has written.
struct Output<'a> {
    stdout: Stream<ChildStdout>,
    stderr: Stream<ChildStderr>,
    line: Vec<u8>,
    tail: Vec<u8>,
    said: Option<pb::Verdict>,
    outbox: &'a Outbox,
}

impl<'a> Output<'a> {
    fn of(leader: &mut Child, outbox: &'a Outbox) -> Self {
        Self {
            stdout: Stream { name: "standard output", pipe: leader.stdout.take(), bytes: 0 },
            stderr: Stream { name: "standard error", pipe: leader.stderr.take(), bytes: 0 },
            line: Vec::new(),
            tail: Vec::new(),
            said: None,
            outbox,
        }
    }

    fn is_open(&self) -> bool {
        self.stdout.pipe.is_some() || self.stderr.pipe.is_some()
    }

    /// Cancel-safe.
    async fn read_some(&mut self) -> Result<(), Fault> {
        tokio::select! {
            // What it has logged is then known when its output turns out to be bad.
            biased;
            chunk = self.stderr.read() => {
                self.tail.extend(chunk?);
                self.tail.drain(..self.tail.len().saturating_sub(TAIL));
            }
            chunk = self.stdout.read() => {
                for piece in chunk?.split_inclusive(|&byte| byte == b'\n') {
                    self.line.extend(piece);
                    if piece.ends_with(b"\n") {
                        self.end_line()?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn read_to_end(&mut self) -> Result<(), Fault> {
        while self.is_open() {
            self.read_some().await?;
        }
        Ok(())
    }

    /// The last verdict stands, except that IssuesFound is final. Only its first text is posted before the exit,
    /// since each becomes an event in the ledger.
    fn end_line(&mut self) -> Result<(), Fault> {
        let line = std::mem::take(&mut self.line);
        let Some(verdict) = protocol::verdict(&line).map_err(Fault::Nonsense)? else { return Ok(()) };
        let found = |verdict: &pb::Verdict| verdict.status() == RuleStatus::IssuesFound;
        match (self.said.as_ref().is_some_and(found), found(&verdict)) {
            (true, false) => return Ok(()),
            (false, true) => self.outbox.post(verdict.clone(), false),
            _ => {}
        }
        self.said = Some(verdict);
        Ok(())
    }

    /// An Error, unless it had found issues: the broker has those for final. What it said of either is kept.
    fn verdict_after(self, fault: &Fault) -> pb::Verdict {
        let mut message = format!("the evaluator {fault}");
        let tail = String::from_utf8_lossy(&self.tail);
        let tail = printable(tail.trim());
        if !tail.is_empty() {
            let tail = &tail[tail.ceil_char_boundary(tail.len().saturating_sub(TAIL))..];
            message += &format!("; its standard error ends: {tail}");
        }
        match self.said {
            Some(said) if matches!(said.status(), RuleStatus::IssuesFound | RuleStatus::Error) => {
                let message = format!("{} (then {message})", protocol::cut(&said.message, TAIL));
                pb::Verdict { message: protocol::text(&message), ..said }
            }
            _ => protocol::error(&message),
        }
    }
}

struct Stream<Pipe> {
    name: &'static str,
    /// Until its end.
    pipe: Option<Pipe>,
    bytes: usize,
}

impl<Pipe: AsyncRead + Unpin> Stream<Pipe> {
    /// Empty at the end, and never ready after that. Cancel-safe.
    async fn read(&mut self) -> Result<Vec<u8>, Fault> {
        let Some(pipe) = &mut self.pipe else { return std::future::pending().await };
        let mut chunk = Vec::with_capacity(CHUNK);
        if pipe.read_buf(&mut chunk).await? == 0 {
            self.pipe = None;
        }
        self.bytes += chunk.len();
        if self.bytes > MAX_OUTPUT { Err(Fault::Flood(self.name)) } else { Ok(chunk) }
    }
}

/// With a random name, and for the agent's user alone.
fn make_scratch(parent: &Path) -> io::Result<PathBuf> {
    use std::os::unix::fs::PermissionsExt;
    fs::create_dir_all(parent)?;
    let private = fs::Permissions::from_mode(0o700);
    Ok(tempfile::Builder::new().prefix("scratch-").permissions(private).tempdir_in(parent)?.keep())
}

pub fn remove_scratch(directory: &Path) {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("cannot remove the evaluators' scratch in {directory:?}: {error}");
        }
        _ => {}
    }
}
