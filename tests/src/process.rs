//! A child process, and what it wrote.

use std::{
    fs,
    process::{Child, Command, Stdio},
    thread,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::eventually;

/// Enough of a log to see why a test failed.
const LINES_SHOWN: usize = 40;

/// Its output goes to files, so it never blocks on a pipe. Dropping it is `kill -9`.
pub struct Process {
    child: Child,
    command: String,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let stdout = NamedTempFile::new().unwrap();
        Self::start(command.stdin(Stdio::null()).stdout(stdout.reopen().unwrap()), stdout)
    }

    /// With this as all of its standard input.
    pub fn spawn_with_input(command: &mut Command, input: &[u8]) -> Self {
        let (stdin, stdout) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        fs::write(&stdin, input).unwrap();
        Self::start(command.stdin(stdin.reopen().unwrap()).stdout(stdout.reopen().unwrap()), stdout)
    }

    /// As if its reader, such as `head`, had already exited.
    pub fn spawn_into_closed_pipe(command: &mut Command) -> Self {
        let (_, writer) = std::io::pipe().unwrap();
        Self::start(command.stdin(Stdio::null()).stdout(writer), NamedTempFile::new().unwrap())
    }

    fn start(command: &mut Command, stdout: NamedTempFile) -> Self {
        let stderr = NamedTempFile::new().unwrap();
        let child = command.stderr(stderr.reopen().unwrap()).spawn().unwrap();
        let args: Vec<_> = command.get_args().map(|arg| arg.to_string_lossy()).collect();
        let program = std::path::Path::new(command.get_program()).file_name().unwrap().display();
        Self { child, command: format!("{program} {}", args.join(" ")), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn stdout(&self) -> String {
        read(&self.stdout)
    }

    pub fn stderr(&self) -> String {
        read(&self.stderr)
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn signal(&mut self, signal: Signal) {
        // Once the child is reaped, its id may be another process's.
        assert!(self.is_running(), "`{}` has exited", self.command);
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits for a whole line, on either stream, that contains `text`.
    pub async fn says(&mut self, text: &str) -> String {
        eventually(&format!("`{}` to say `{text}`", self.command), async || {
            let running = self.is_running();
            let found = [self.stdout(), self.stderr()].iter().find_map(|output| {
                output
                    .split_inclusive('\n')
                    .find(|line| line.ends_with('\n') && line.contains(text))
                    .map(String::from)
            });
            assert!(running || found.is_some(), "`{}` exited without saying `{text}`", self.command);
            found
        })
        .await
    }

    /// Waits for a broker to be ready, and gives its address.
    pub async fn listening(&mut self) -> String {
        let line = self.says("listening on ").await;
        let (_, rest) = line.split_once("listening on ").unwrap();
        rest.chars().take_while(|c| c.is_ascii_digit() || ".:".contains(*c)).collect()
    }

    pub async fn finish(mut self) -> Output {
        let what = format!("`{}` to exit", self.command);
        let status = eventually(&what, async || self.child.try_wait().unwrap()).await;
        Output {
            command: self.command.clone(),
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    pub async fn terminate(mut self) -> Output {
        self.signal(Signal::TERM);
        self.finish().await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only for a child that is gone already.
        _ = self.child.kill();
        _ = self.child.wait();
        if thread::panicking() {
            let output = self.stdout() + &self.stderr();
            let lines: Vec<_> = output.lines().collect();
            eprintln!(
                "--- {}\n{}",
                self.command,
                lines[lines.len().saturating_sub(LINES_SHOWN)..].join("\n")
            );
        }
    }
}

fn read(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}

/// What a finished process left.
#[derive(Debug)]
pub struct Output {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{self:#?}");
        self
    }

    /// Standard output has each of `texts`.
    #[track_caller]
    pub fn prints(self, texts: &[&str]) -> Self {
        for text in texts {
            assert!(self.stdout.contains(text), "no `{text}` on standard output: {self:#?}");
        }
        self
    }

    /// Standard error has each of `texts`.
    #[track_caller]
    pub fn complains(self, texts: &[&str]) -> Self {
        for text in texts {
            assert!(self.stderr.contains(text), "no `{text}` on standard error: {self:#?}");
        }
        self
    }

    /// Standard output, which is one JSON value and nothing else.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Standard output, which is one JSON value to a line.
    pub fn json_lines(&self) -> Vec<Value> {
        let parse = |line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {self:#?}"));
        self.stdout.lines().map(parse).collect()
    }
}
