//! Slurm's commands, as a translation to jobs. It uses only the public client, and decides nothing about what runs when.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! | Module | Its job |
//! |---|---|
//! | `text` | Slurm's spellings: options, times, sizes, node lists, file patterns and tables |
//! | `launch` | `sbatch`, `salloc` and `srun`, and what prepares their processes on a node |
//! | `look` | `squeue`, `sacct`, `sinfo` and the accounts |
//! | `scancel`, `scontrol` | Changes to jobs and nodes |

mod launch;
mod look;
mod scancel;
mod scontrol;
#[doc(hidden)]
pub mod text;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;
use std::sync::OnceLock;

use allotment_client::{Client, Error};
use anyhow::{Context, bail};
// These and `text` are public for `fuzz`.
#[doc(hidden)]
pub use launch::{Plan, sbatch::directives};
pub use launch::{Step, Steps};

pub const COMMANDS: [&str; 10] =
    ["sbatch", "srun", "salloc", "squeue", "sacct", "scancel", "sinfo", "scontrol", "sacctmgr", "sshare"];
/// The release whose manual pages these commands follow. Clients choose their options by it.
const SLURM_VERSION: &str = "22.05.8";
const CLUSTER: &str = "allotment";
/// Has every node that runs jobs. The others are the values of the label `partition`.
const DEFAULT_PARTITION: &str = "all";
const UNREACHABLE: &str = "Unable to contact slurm controller (connect failure)";

static NAME: OnceLock<&str> = OnceLock::new();

/// Ends the command with these very words, if any, and this status.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Exit(String, u8);

/// Runs the command by whose name this program was called, if that is one of Slurm's.
pub fn main(steps: &impl Steps) -> Option<ExitCode> {
    let mut words = std::env::args_os();
    let (program, words) = (words.next()?, Vec::from_iter(words));
    if let Some(result) = launch::shim::run(&words) {
        return Some(finish(result));
    }
    let name =
        COMMANDS.into_iter().find(|name| Path::new(&program).file_name().is_some_and(|it| it == *name))?;
    NAME.get_or_init(|| name);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    Some(finish(runtime.context("cannot start the runtime").and_then(|runtime| {
        let result = runtime.block_on(run(name, words, steps));
        runtime.shutdown_background();
        result
    })))
}

async fn run(name: &str, words: Vec<OsString>, steps: &impl Steps) -> anyhow::Result<u8> {
    match name {
        "sbatch" => launch::sbatch::run(words).await,
        "srun" => launch::srun::run(words, steps).await,
        "salloc" => launch::salloc::run(words).await,
        "scancel" => scancel::run(words).await,
        "scontrol" => scontrol::run(words).await,
        "squeue" => look::squeue::run(words).await.map(|()| 0),
        "sacct" => look::sacct::run(words).await.map(|()| 0),
        "sinfo" => look::sinfo::run(words).await.map(|()| 0),
        _ => look::accounts::run(words).await.map(|()| 0),
    }
}

fn finish(result: anyhow::Result<u8>) -> ExitCode {
    ExitCode::from(result.unwrap_or_else(|error| match error.downcast::<Exit>() {
        Ok(Exit(words, status)) => {
            words.lines().for_each(say);
            status
        }
        Err(error) => {
            format!("{error:#}").lines().for_each(|line| tell(&format!("error: {line}")));
            1
        }
    }))
}

fn name() -> &'static str {
    NAME.get().unwrap_or(&"slurmstepd")
}

/// On standard error, after the command's name.
fn tell(line: &str) {
    say(&format!("{}: {line}", name()));
}

fn say(line: &str) {
    _ = std::io::stderr().write_all(format!("{}\n", text::table::printable(line)).as_bytes());
}

fn print(text: &str) -> anyhow::Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(text.as_bytes()).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Err(Exit(String::new(), 0).into()),
        result => result.context("cannot write the output"),
    }
}

fn client() -> anyhow::Result<Client> {
    Ok(Client::from_env()?)
}

/// In Slurm's words where clients go by those, and then in ours.
fn explain(error: &Error) -> String {
    match error {
        Error::Unreachable { .. } => format!("{UNREACHABLE}\n{error}"),
        Error::UnknownJob(_) => "Invalid job id specified".to_owned(),
        Error::PermissionDenied(_) | Error::Unauthenticated(_) => {
            format!("Access/permission denied\n{error}")
        }
        _ => error.to_string(),
    }
}

/// As a listing fails, which a client must not take for an empty one.
fn load_failure(call: &'static str) -> impl Fn(Error) -> anyhow::Error {
    move |error| Exit(format!("{call} error: {}", explain(&error)), 1).into()
}

/// Links each command to this program. It replaces only links to an `allot`.
pub fn install(dir: &Path) -> anyhow::Result<()> {
    let program = std::env::current_exe().context("cannot tell where this program is")?;
    let is_ours = |target: &Path| target == program || target.file_name().is_some_and(|it| it == "allot");
    let paths = COMMANDS.map(|name| dir.join(name));
    let is_foreign = |path: &&std::path::PathBuf| {
        path.symlink_metadata().is_ok() && !path.read_link().is_ok_and(|target| is_ours(&target))
    };
    if let Some(path) = paths.iter().find(is_foreign) {
        bail!("{path:?} is another program; remove it, or name another folder");
    }
    let link = || {
        std::fs::create_dir_all(dir)?;
        paths.iter().try_for_each(|path| {
            _ = std::fs::remove_file(path);
            std::os::unix::fs::symlink(&program, path)
        })
    };
    link().with_context(|| format!("cannot make links in {dir:?}; name a folder that you may write to"))
}
