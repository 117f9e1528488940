//! Makes a keeper its job's user, with nothing of the agent's left.

use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::fchown;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{self, Uid};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// The usual soft limit. The agent raises its own, and programs that use `select` break above this.
const OPEN_FILES: u64 = 1024;

pub struct User {
    pub name: String,
    pub home: PathBuf,
    pub shell: PathBuf,
    /// Where its logs go. The user has no path to it.
    pub logs: Arc<OwnedFd>,
}

/// Whatever the agent was started with.
pub fn forget_agent() {
    _ = unistd::setsid();
    Signal::iterator()
        .filter(|&it| it != Signal::SIGPIPE)
        .for_each(|it| _ = crate::sys::set_ignored(it, false));
    _ = SigSet::empty().thread_set_mask();
    let files = getrlimit(Resource::Nofile);
    _ = setrlimit(Resource::Nofile, Rlimit { current: files.current.min(Some(OPEN_FILES)), ..files });
    _ = rustix::thread::disable_transparent_huge_pages(false);
    _ = rustix::process::setpriority_process(None, 0);
    _ = fs::write("/proc/self/oom_score_adj", "0");
}

impl User {
    /// An agent without root asks only for its own user.
    pub fn assume(name: &str, logs: &Path, may_be_root: bool) -> anyhow::Result<Self> {
        let own = Uid::effective();
        let entry = if own.is_root() { unistd::User::from_name(name) } else { unistd::User::from_uid(own) };
        let entry = entry.with_context(|| format!("cannot look up the user {name:?}"))?;
        let open = || fs::create_dir_all(logs).and_then(|()| File::open(logs));
        let dir = open().context("cannot make a directory for logs on the node")?;
        if own.is_root() {
            let entry = entry.as_ref().with_context(|| format!("there is no user {name:?} on the node"))?;
            ensure!(
                may_be_root || !entry.uid.is_root(),
                "the node runs no jobs as root: {name:?} has the uid 0"
            );
            let switch = || -> anyhow::Result<()> {
                fchown(&dir, Some(entry.uid.as_raw()), None)?;
                unistd::initgroups(&CString::new(name)?, entry.gid)?;
                unistd::setgid(entry.gid)?;
                Ok(unistd::setuid(entry.uid)?)
            };
            // Root in a user namespace may be unable to set its own groups.
            switch()
                .or_else(|error| if entry.uid == own { Ok(()) } else { Err(error) })
                .with_context(|| format!("cannot become the user {name:?}"))?;
        }
        // Its descriptors are in the agent's directory, and the user's other processes must not reach them.
        nix::sys::prctl::set_dumpable(false)?;
        let (home, shell) =
            entry.map_or_else(|| ("/".into(), PathBuf::new()), |entry| (entry.dir, entry.shell));
        let shell = if shell.as_os_str().is_empty() { "/bin/sh".into() } else { shell };
        Ok(Self { name: name.to_owned(), home, shell, logs: Arc::new(dir.into()) })
    }
}
