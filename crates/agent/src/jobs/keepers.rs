//! The keepers' processes and files: starting one, reusing it, hearing how its command ended, and finding that out when
//! it has died.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_api::pb::{self, JobState, Stop};
use allotment_supervisor::jobs::{KEEPER_NAME, KeeperFile, Note, ending, files_left_by, messages};
use allotment_supervisor::{Census, Mark, Moment, Sweep};
use futures_util::{FutureExt, Sink, SinkExt, StreamExt, stream::BoxStream};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::mpsc::UnboundedReceiver;

use crate::confine::scratch;

/// How long a keeper takes new tasks. It has the groups that its user had when it started.
const LIFETIME: Duration = Duration::from_secs(60);
/// After its command's grace, a keeper that has not answered is taken to be stuck or stopped.
const SLACK: Duration = Duration::from_secs(4);
const SWEEP_EVERY: Duration = Duration::from_millis(50);

type Connection = (Box<dyn Sink<Note, Error = io::Error> + Unpin + Send>, BoxStream<'static, pb::Ending>);

struct Dir {
    path: PathBuf,
    /// A socket's path has at most 107 bytes, so it is named through this.
    handle: File,
}

impl Dir {
    fn socket(&self, name: &str) -> String {
        format!("/proc/self/fd/{}/{name}.socket", self.handle.as_raw_fd())
    }
}

pub struct Keepers {
    dir: Arc<Dir>,
    logs: PathBuf,
    boot_id: String,
    allows_root: bool,
    /// By user.
    idle: Mutex<HashMap<String, Vec<KeeperHandle>>>,
}

/// Dropping it leaves the process and its files to a later agent.
pub struct KeeperHandle {
    dir: Arc<Dir>,
    name: String,
    file: File,
    pub record: KeeperFile,
    /// `None` if it is gone.
    connection: Option<Connection>,
    /// Unless it is adopted, its user and when it started.
    origin: Option<(String, Instant)>,
    is_of_this_boot: bool,
}

/// A step's keeper is found by it.
fn step_name(allocation_id: &str, step: u64) -> String {
    format!("{}-{step:016x}", allocation_id.replace(|it: char| !it.is_ascii_alphanumeric(), "-"))
}

fn connect(path: &str) -> io::Result<tokio::net::UnixStream> {
    let socket = UnixStream::connect(path)?;
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

fn connection(path: &str) -> io::Result<Connection> {
    connect(path).map(messages).map(|(sink, stream)| -> Connection { (Box::new(sink), stream.boxed()) })
}

impl Keepers {
    pub fn open(path: PathBuf, logs: PathBuf, boot_id: String, allows_root: bool) -> io::Result<Self> {
        Ok(Self {
            dir: Arc::new(Dir { handle: File::open(&path)?, path }),
            logs,
            boot_id,
            allows_root,
            idle: Mutex::default(),
        })
    }

    /// Those that an earlier agent has started, alive or not.
    pub fn left(&self) -> io::Result<Vec<KeeperHandle>> {
        let mut left = Vec::new();
        for entry in fs::read_dir(&self.dir.path)? {
            let path = entry?.path();
            let Some(name) = path.file_name().and_then(|it| it.to_str()).filter(|it| !it.contains('.'))
            else {
                continue;
            };
            let file = File::open(&path)?;
            let record = KeeperFile::read(&file).unwrap_or_default().0;
            let keeper = KeeperHandle {
                is_of_this_boot: record.boot_id == self.boot_id,
                connection: connection(&self.dir.socket(name)).ok(),
                dir: self.dir.clone(),
                name: name.to_owned(),
                origin: None,
                file,
                record,
            };
            if keeper.record.allocation_id.is_empty() { keeper.retire() } else { left.push(keeper) }
        }
        Ok(left)
    }

    /// One for the user's command in an allocation, or for a `step` there, whose file says so.
    pub fn take(&self, user: &str, allocation_id: &str, step: u64, log: &str) -> io::Result<KeeperHandle> {
        let mut keeper = loop {
            let Some(mut idle) = self.idle.lock().get_mut(user).filter(|_| step == 0).and_then(Vec::pop)
            else {
                let name = if step == 0 {
                    format!("{:016x}", rand::random::<u64>())
                } else {
                    step_name(allocation_id, step)
                };
                break self.spawn(user, name)?;
            };
            if idle.is_fit() {
                break idle;
            }
            idle.retire();
        };
        (keeper.record.allocation_id, keeper.record.step, keeper.record.log) =
            (allocation_id.to_owned(), step, log.to_owned());
        match keeper.record.write(&keeper.file) {
            Ok(()) => Ok(keeper),
            Err(error) => {
                keeper.retire();
                Err(error)
            }
        }
    }

    fn spawn(&self, user: &str, name: String) -> io::Result<KeeperHandle> {
        let file = File::options().read(true).write(true).create_new(true).open(self.dir.path.join(&name))?;
        let record =
            KeeperFile { boot_id: self.boot_id.clone(), mark: Mark::random().0, ..KeeperFile::default() };
        let (dir, origin, socket) =
            (self.dir.clone(), Some((user.to_owned(), Instant::now())), self.dir.socket(&name));
        let mut keeper =
            KeeperHandle { dir, name, file, record, connection: None, origin, is_of_this_boot: true };
        let mut start = || {
            let mut command = tokio::process::Command::new("/proc/self/exe");
            command.arg0(KEEPER_NAME).args([user, &keeper.record.mark.to_string()]).arg(self.logs.join(user));
            command
                .args(self.allows_root.then_some("root"))
                .env_clear()
                .current_dir("/")
                .stderr(Stdio::null());
            command.stdin(OwnedFd::from(UnixListener::bind(&socket)?)).stdout(keeper.file.try_clone()?);
            keeper.connection = Some(connection(&socket)?);
            keeper.record.pid = command.spawn()?.id().unwrap_or_default().cast_signed();
            io::Result::Ok(())
        };
        match start() {
            Ok(()) => Ok(keeper),
            Err(error) => {
                keeper.retire();
                Err(error)
            }
        }
    }

    /// Once the broker has its command's ending on disk. One whose command never ran may be at fault itself.
    pub fn give_back(&self, keeper: KeeperHandle, has_run: bool) {
        match keeper.origin.as_ref().filter(|_| has_run && keeper.connection.is_some()) {
            Some((user, _)) => self.idle.lock().entry(user.clone()).or_default().push(keeper),
            None => keeper.retire(),
        }
    }

    pub async fn retire_idle(&self) {
        loop {
            tokio::time::sleep(LIFETIME / 4).await;
            self.idle.lock().retain(|_, idle| {
                idle.extract_if(.., |keeper| !keeper.is_fit()).for_each(KeeperHandle::retire);
                !idle.is_empty()
            });
        }
    }

    pub fn has_step(&self, allocation_id: &str, step: u64) -> bool {
        self.dir.path.join(step_name(allocation_id, step)).exists()
    }

    /// A connection for the frames of a step's client.
    pub async fn relay_to(&self, allocation_id: &str, step: u64) -> io::Result<tokio::net::UnixStream> {
        let mut socket =
            tokio::net::UnixStream::connect(self.dir.socket(&step_name(allocation_id, step))).await?;
        allotment_supervisor::jobs::begin_relay(&mut socket).await.map(|()| socket)
    }
}

impl KeeperHandle {
    fn is_fit(&mut self) -> bool {
        let is_young = self.origin.as_ref().is_some_and(|(_, since)| since.elapsed() < LIFETIME);
        is_young
            && self.connection.as_mut().is_some_and(|(_, endings)| endings.next().now_or_never().is_none())
    }

    /// For an ending that cannot reach the broker's disk now.
    pub fn sync(&self) {
        let (file, dir) = (self.file.try_clone(), self.dir.clone());
        tokio::task::spawn_blocking(move || {
            file.and_then(|file| file.sync_data()).and_then(|()| dir.handle.sync_all())
        });
    }

    pub fn is_alive(&self) -> bool {
        self.connection.is_some()
    }

    /// Of one that has not been told to start, and then ends.
    pub fn let_go(&mut self) {
        self.connection = None;
    }

    /// The process, which has nothing to run, ends when it finds its connection closed.
    pub fn retire(self) {
        _ = fs::remove_file(self.dir.socket(&self.name));
        _ = fs::remove_file(self.dir.path.join(&self.name));
    }

    /// The same for a step's, whose client may have yet to fetch the last of its output.
    pub async fn retire_when_gone(mut self) {
        if let Some((_, endings)) = &mut self.connection {
            endings.next().await;
        }
        self.retire();
    }

    /// Passes notes on, from `first`, until the command and all of its descendants have ended.
    pub async fn ending(&mut self, mut first: Note, mut notes: UnboundedReceiver<Note>) -> pb::Ending {
        first.start.iter_mut().for_each(|start| start.mark = self.record.mark);
        let (mut next, mut deadlines, mut kill_at) = (Some(first), pb::order::Deadlines::default(), None);
        let mut stopped_at = None;
        while let Some((sink, endings)) = &mut self.connection {
            if let Some(note) = next.take() {
                deadlines = note.deadlines.unwrap_or(deadlines);
                if matches!(deadlines.stop(), Stop::Now | Stop::Gone) {
                    stopped_at.get_or_insert(Moment::now());
                }
                let ends = [deadlines.walltime_end_ms, deadlines.lease_end_ms]
                    .into_iter()
                    .flatten()
                    .map(Moment::from_ms);
                let grace = Duration::from_millis(deadlines.grace_ms.unsigned_abs());
                kill_at = ends.chain(stopped_at).min().map(|at| at + grace + SLACK);
                // If that fails, the next read does too. One that is stopped reads nothing, and is killed below.
                _ = tokio::time::timeout(SLACK, sink.send(note)).await;
            }
            tokio::select! {
                biased;
                ending = endings.next() => match ending {
                    Some(ending) => return ending,
                    None => self.connection = None,
                },
                Some(note) = notes.recv() => next = Some(note),
                () = async { kill_at.expect("it is set").arrival().await }, if kill_at.is_some() => {
                    // Its connection is open, so the id is still its own.
                    Pid::from_raw(self.record.pid).inspect(|&pid| _ = kill_process(pid, Signal::KILL));
                    kill_at = None;
                }
            }
        }
        if let Some((_, Some(ending))) = KeeperFile::read(&self.file) {
            return ending;
        }
        let (mark, is_of_this_boot) = (Mark(self.record.mark), self.is_of_this_boot);
        let clear = move || {
            is_of_this_boot.then(|| kill_all(mark));
            files_left_by(mark).for_each(|dir| scratch::remove(&dir));
        };
        _ = tokio::task::spawn_blocking(clear).await;
        if !is_of_this_boot {
            return ending(JobState::NodeFailed, "its node rebooted");
        }
        let is_late = deadlines.walltime_end_ms.is_some_and(|at| Moment::from_ms(at).has_passed());
        match stopped_at {
            _ if is_late => ending(JobState::TimedOut, "its walltime ran out"),
            Some(_) => ending(JobState::Cancelled, ""),
            None => ending(JobState::NodeFailed, "its keeper was killed, so how it ended is not known"),
        }
    }
}

/// What a dead keeper has left. It blocks until all of that is gone.
fn kill_all(mark: Mark) {
    let mut sweep = Sweep::new(mark, None, Duration::ZERO);
    while !Census::take_twice().is_ok_and(|census| !sweep.step(&census).any) {
        std::thread::sleep(SWEEP_EVERY);
    }
}
