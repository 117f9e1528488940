//! A temporary directory that stands for one machine's disk and home.

use std::{
    fs::{self, Permissions},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use crate::{Output, Process, binary::ALLOT, shared_token};

/// Commands start in it, so tests name its files by relative paths.
pub struct Sandbox {
    dir: TempDir,
    join_token: Option<&'static str>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self { dir: TempDir::with_prefix("allot-test-").unwrap(), join_token: None }
    }
}

impl Sandbox {
    /// Its user is logged in to default brokers as their operator, and its agents join them with a token.
    pub fn logged_in() -> Self {
        let sandbox = Self { join_token: Some(shared_token("join")), ..Self::default() };
        fs::create_dir_all(sandbox.path("home/.config/allotment")).unwrap();
        sandbox
            .write("home/.config/allotment/client.toml", format!("token = '{}'", shared_token("operator")));
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// `allot` with these space-separated arguments, and nothing of the caller's environment.
    pub fn command(&self, args: &str) -> Command {
        self.command_of(&ALLOT, args)
    }

    /// As another user, who needs no account, and has a home of its own. It opens the sandbox to everyone.
    pub fn command_as(&self, uid: u32, args: &str) -> Command {
        let mut command = self.command_of(&self.open_to_all(), args);
        command.uid(uid).gid(uid).env("HOME", self.path(&format!("home-{uid}")));
        command
    }

    /// Gives the path of an `allot` that every user can run, since the build may lie where they cannot look.
    pub fn open_to_all(&self) -> PathBuf {
        let program = self.path("allot");
        fs::set_permissions(self.dir.path(), Permissions::from_mode(0o1777)).unwrap();
        if !program.exists() && fs::hard_link(&*ALLOT, &program).is_err() {
            // A file that this process writes could be open in another test's child, and then would not run.
            assert!(Command::new("cp").arg(&*ALLOT).arg(&program).status().unwrap().success());
        }
        program
    }

    fn command_of(&self, program: &Path, args: &str) -> Command {
        let mut command = Command::new(program);
        command.args(args.split_whitespace()).current_dir(self.dir.path()).env_clear();
        // Cgroups are made only in the test VM.
        command.env("ALLOT_CONFINE", "off");
        command.env("HOME", self.path("home")).env("TMPDIR", self.dir.path());
        if let Some(token) = self.join_token.filter(|_| args.split_whitespace().next() == Some("agent")) {
            command.env("ALLOT_JOIN_TOKEN", token);
        }
        command
    }

    pub fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args))
    }

    pub async fn run(&self, args: &str) -> Output {
        self.spawn(args).finish().await
    }
}

/// Only root can. Otherwise it says that the test is passed over.
pub fn can_change_user() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        eprintln!("not run: only root can act as other users");
    }
    is_root
}

/// Every file below `dir`, sorted.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}
