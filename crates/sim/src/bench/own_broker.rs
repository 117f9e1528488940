//! A broker in a process of its own, which never outlives the bench.

use std::path::{Path, PathBuf};
use std::{io, process::Stdio};

use allotment_access::Setup;
use allotment_client::{Brokers, Credentials};
use allotment_resources::text::printable;
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

/// Why the bench's own broker did not start.
#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    #[error("cannot make a directory in {}: {cause}; choose another with --data-dir", printable(&.parent.to_string_lossy()))]
    Directory { parent: PathBuf, cause: io::Error },
    #[error("cannot set up TLS: {0}")]
    Tls(String),
    #[error("cannot start a broker: {0}")]
    Process(io::Error),
    #[error("the broker stopped before it listened: {}", printable(.0))]
    Exited(String),
}

const ANY_PORT: &str = "127.0.0.1:0";
/// Inside the directory of a broker that has TLS.
const SECRETS: &str = "access";

/// `allot serve` with the default configuration but for its flags, on a temporary directory.
pub struct OwnBroker {
    child: Child,
    pub brokers: Brokers,
    program: PathBuf,
    flags: Flags,
    directory: TempDir,
}

/// For `allot serve`.
pub type Flags = &'static [&'static str];

/// A filter in the form of `RUST_LOG`, and where the lines go that follow the broker's start.
pub type Log<'a> = (&'a str, mpsc::UnboundedSender<String>);

impl OwnBroker {
    /// Runs `program serve`, with its data in a new directory inside `parent`. Call it on a thread that
    /// lasts as long as the broker should: Linux ends the child with the thread that started it.
    pub async fn start(program: &Path, parent: &Path, flags: Flags) -> Result<Self, SpawnError> {
        Self::start_in(directory_in(parent)?, program, flags, None).await
    }

    /// As `allot init` sets one up. Its caller has an operator's token.
    pub async fn start_secured(program: &Path, parent: &Path, flags: Flags) -> Result<Self, SpawnError> {
        let directory = directory_in(parent)?;
        let failed = |error: &dyn std::error::Error| SpawnError::Tls(error.to_string());
        let setup = Setup::create(&directory.path().join(SECRETS), &["127.0.0.1".to_owned()], ANY_PORT);
        let token = setup.map_err(|error| failed(&error))?.operator_token;
        let credentials = Credentials::new().token(&token).map_err(|error| failed(&error))?;
        let broker = Self::start_in(directory, program, flags, None).await?;
        Ok(Self { brokers: broker.brokers.with_credentials(credentials), ..broker })
    }

    pub async fn start_with_log(
        program: &Path,
        parent: &Path,
        log: Option<Log<'_>>,
    ) -> Result<Self, SpawnError> {
        Self::start_in(directory_in(parent)?, program, &[], log).await
    }

    async fn start_in(
        directory: TempDir,
        program: &Path,
        flags: Flags,
        log: Option<Log<'_>>,
    ) -> Result<Self, SpawnError> {
        let (child, brokers) = serve(program, flags, ANY_PORT, directory.path(), log).await?;
        Ok(Self { child, brokers, program: program.to_owned(), flags, directory })
    }

    /// Ends the process with SIGKILL, and starts another on the same directory and port.
    pub async fn crash_and_restart(&mut self) -> Result<(), SpawnError> {
        self.child.kill().await.map_err(SpawnError::Process)?;
        self.child =
            serve(&self.program, self.flags, &self.brokers.to_string(), self.directory.path(), None).await?.0;
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.id()
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Whether its journal is in memory, where a sync costs nothing and the figures flatter.
    pub fn is_in_memory(&self) -> bool {
        is_in_memory(self.directory.path())
    }

    /// The system's temporary directory, or `/var/tmp` where only that is on a disk.
    pub fn default_parent() -> PathBuf {
        let (usual, lasting) = (std::env::temp_dir(), Path::new("/var/tmp"));
        if is_in_memory(&usual) && lasting.is_dir() && !is_in_memory(lasting) {
            lasting.into()
        } else {
            usual
        }
    }

    pub(super) fn resident_bytes(&self) -> Option<u64> {
        let (pid, mut system) = (Pid::from_u32(self.child.id()?), System::new().ok()?);
        let memory = ProcessRefreshKind::nothing().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, memory);
        system.process(pid).map(sysinfo::Process::memory)
    }

    /// Ends the process, then removes its directory.
    pub async fn stop(mut self) -> io::Result<()> {
        self.child.kill().await?;
        self.directory.close()
    }
}

fn directory_in(parent: &Path) -> Result<TempDir, SpawnError> {
    std::fs::create_dir_all(parent)
        .and_then(|()| TempDir::with_prefix_in("allot-bench-", parent))
        .map_err(|cause| SpawnError::Directory { parent: parent.to_owned(), cause })
}

/// Returns once the broker listens.
async fn serve(
    program: &Path,
    flags: Flags,
    listen: &str,
    directory: &Path,
    log: Option<Log<'_>>,
) -> Result<(Child, Brokers), SpawnError> {
    let mut command = Command::new(program);
    command.args(["serve", "--listen", listen, "--data-dir"]).arg(directory).args(flags);
    if let Some(config) = Some(Setup::config_in(&directory.join(SECRETS))).filter(|config| config.exists()) {
        command.arg("--config").arg(config);
    }
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"ALLOT_") || name == "RUST_LOG" {
            command.env_remove(name);
        }
    }
    let (filter, reader) = log.unzip();
    command.envs(filter.map(|filter| ("RUST_LOG", filter)));
    // In a group of its own it does not get the terminal's Ctrl-C, so the bench ends it in order.
    command.process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    #[cfg(target_os = "linux")]
    end_with_parent(&mut command);
    let mut child = command.spawn().map_err(SpawnError::Process)?;

    let mut lines = BufReader::new(child.stderr.take().expect("it is piped")).lines();
    let mut last = String::new();
    while let Some(line) = lines.next_line().await.map_err(SpawnError::Process)? {
        let address = line.split_once("listening on ").and_then(|(_, rest)| rest.split_whitespace().next());
        if let Some(brokers) = address.and_then(|address| address.parse().ok()) {
            // Even with no reader, since a full pipe would stall the broker.
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    if let Some(reader) = &reader {
                        let _ = reader.send(line);
                    }
                }
            });
            return Ok((child, brokers));
        }
        last = line;
    }
    Err(SpawnError::Exited(last))
}

/// Has the kernel kill the child when the bench dies, even of SIGKILL.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn end_with_parent(command: &mut Command) {
    use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};
    let bench = getpid();
    let ask = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // The bench may have died before the line above.
        if getppid() == Some(bench) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec, `ask` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(ask) };
}

fn is_in_memory(path: &Path) -> bool {
    /// Linux's numbers for tmpfs and ramfs, from statfs(2).
    const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];
    rustix::fs::statfs(path).is_ok_and(|filesystem| IN_MEMORY.contains(&(filesystem.f_type as u32)))
}
