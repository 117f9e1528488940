//! A temporary directory that stands for one machine's disk and home.

use std::{
    fs,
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
        let mut command = Command::new(&*ALLOT);
        command.args(args.split_whitespace()).current_dir(self.dir.path()).env_clear();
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

/// Every file below `dir`, sorted.
pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}
