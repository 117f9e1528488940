//! Allocations' private directories. What is in them is their users', of any depth and changing meanwhile, so
//! coreutils measure and remove it: they follow no link and cross no mount.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{fs, io, thread};

use rustix::process::geteuid;
use rustix::thread::{CapabilitySet, configure_capability_in_ambient_set};

#[derive(Debug, Clone)]
pub struct Scratch {
    pub dir: PathBuf,
    /// Of this node's directories, and no other's.
    pub prefix: String,
}

impl Scratch {
    /// Its name is random, since anyone may be able to write beside it.
    pub fn create(&self, allocation: &str, uid: u32) -> io::Result<PathBuf> {
        let (prefix, private) = (format!("{}{allocation}-", self.prefix), fs::Permissions::from_mode(0o700));
        let made = tempfile::Builder::new().prefix(&prefix).permissions(private).tempdir_in(&self.dir)?;
        lchown(made.path(), Some(uid), None).map(|()| made.keep())
    }

    pub fn all(&self) -> Vec<PathBuf> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries
            .filter(|it| it.file_name().as_bytes().starts_with(self.prefix.as_bytes()))
            .map(|it| it.path())
            .collect()
    }
}

pub fn remove(dir: &Path) {
    let remove = || with_agents_rights(Command::new("rm").args(["-rf", "--one-file-system", "--"]).arg(dir));
    let mut done = remove();
    if dir.exists() && !geteuid().is_root() {
        // Without privilege, a directory that its user has made read-only is in the way.
        _ = Command::new("chmod").args(["-R", "u+rwx", "--"]).arg(dir).stderr(Stdio::null()).status();
        done = remove();
    }
    if dir.exists() {
        let cause =
            done.map_or_else(|error| error.to_string(), |it| String::from_utf8_lossy(&it.stderr).into());
        tracing::warn!(
            "cannot remove the scratch in {dir:?}: {:?}",
            cause.lines().next().unwrap_or_default()
        );
    }
}

/// What each takes of the disk.
pub fn measure(dirs: &[PathBuf]) -> HashMap<PathBuf, u64> {
    let mut du = Command::new("du");
    du.args(["--summarize", "--one-file-system", "--block-size=1", "--null", "--"]).args(dirs);
    // It fails for a file that has just gone, and still gives the sums.
    let printed = with_agents_rights(&mut du).map(|it| it.stdout).unwrap_or_default();
    let size = |line: &[u8]| {
        let (size, dir) = line.split_at(line.iter().position(|&byte| byte == b'\t')?);
        Some((OsStr::from_bytes(&dir[1..]).into(), str::from_utf8(size).ok()?.parse().ok()?))
    };
    printed.split(|&byte| byte == 0).filter_map(size).collect()
}

/// Capabilities pass to a child from the thread that starts it, and no other child of the agent gets any.
fn with_agents_rights(command: &mut Command) -> io::Result<Output> {
    let run = || {
        for capability in [CapabilitySet::DAC_OVERRIDE, CapabilitySet::FOWNER] {
            _ = configure_capability_in_ambient_set(capability, true);
        }
        command.stdin(Stdio::null()).output()
    };
    thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, run)?.join().expect("it does not panic"))
}
