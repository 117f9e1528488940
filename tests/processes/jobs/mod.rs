//! Jobs, on a secured broker and real agents. Their three promises are among the `promises`.

mod arrays;
mod endings;
mod gangs;
mod interactive;
mod network;
mod slurm;
mod submitting;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use allotment_tests::*;
use serde_json::Value;

/// Runs until the test calls [`Site::release`], or is over. It first makes the file `started-JOB_INDEX.ATTEMPT`, with
/// its keeper's id and its own.
pub const HOLD: &str = r#"name=started-${ALLOT_JOB}_$ALLOT_TASK_INDEX.$ALLOT_ATTEMPT
    echo $PPID $$ >$name.new; mv $name.new $name; while [ -e hold ]; do sleep 0.02; done"#;

pub struct Site {
    pub broker: Broker,
    /// A launcher's, for the user who runs the tests.
    pub token: String,
    agents: BTreeMap<String, (String, Option<Process>)>,
}

pub fn me() -> String {
    let name = Command::new("id").arg("-un").output().unwrap().stdout;
    String::from_utf8(name).unwrap().trim().to_owned()
}

impl Site {
    /// Each node is its name and its agent's flags.
    pub async fn start(flags: &str, nodes: &[&str]) -> Self {
        let broker = Broker::start(flags).await;
        broker.sandbox.write("hold", "");
        let mut site = Self { broker, token: String::new(), agents: BTreeMap::new() };
        site.token = site.token(&format!("me --role launcher --user {}", me())).await;
        for node in nodes {
            let (name, flags) = node.split_once(' ').unwrap_or((node, "--cpus 2"));
            site.agents.insert(name.to_owned(), (flags.to_owned(), None));
            site.start_agent(name).await;
        }
        site
    }

    pub async fn token(&self, args: &str) -> String {
        self.broker.run(&format!("token create {args}")).await.exits(0).stdout.trim().to_owned()
    }

    pub async fn start_agent(&mut self, name: &str) {
        let (flags, agent) = self.agents.get_mut(name).unwrap();
        let usual = "--run-jobs --allow-root-jobs --no-nvml --address 127.0.0.1 --state-dir state";
        let args = format!("agent --name {name} {usual} {flags}");
        agent.insert(self.broker.spawn(&args)).says("reporting").await;
    }

    pub fn agent(&mut self, name: &str) -> &mut Process {
        self.agents.get_mut(name).unwrap().1.as_mut().unwrap()
    }

    pub fn kill_agent(&mut self, name: &str) {
        self.agents.get_mut(name).unwrap().1 = None;
    }

    /// With a script for `sh` as its command, unless that is empty.
    pub fn command(&self, args: &str, script: &str) -> Command {
        let mut command = self.broker.sandbox.command(args);
        let own_dir = binary().parent().unwrap().display().to_string();
        command.env("ALLOT_TOKEN", &self.token).env("ALLOT_BROKER", self.broker.address());
        command.env("PATH", format!("{own_dir}:/usr/bin:/bin"));
        command.args(["--", "sh", "-c", script].iter().filter(|_| !script.is_empty()));
        command
    }

    pub fn spawn(&self, args: &str, script: &str) -> Process {
        Process::spawn(&mut self.command(args, script))
    }

    pub async fn run(&self, args: &str) -> Output {
        self.spawn(args, "").finish().await
    }

    pub async fn run_with(&self, token: &str, args: &str) -> Output {
        Process::spawn(self.command(args, "").env("ALLOT_TOKEN", token)).finish().await
    }

    pub async fn submit(&self, flags: &str, script: &str) -> u32 {
        self.spawn(&format!("submit {flags}"), script).finish().await.exits(0).stdout.trim().parse().unwrap()
    }

    pub async fn job(&self, id: u32) -> Value {
        self.run(&format!("jobs {id} --json")).await.exits(0).json()
    }

    pub async fn ended(&self, id: u32) -> Value {
        self.run(&format!("wait {id}")).await;
        self.job(id).await
    }

    pub async fn logs(&self, target: impl std::fmt::Display) -> String {
        self.run(&format!("logs {target}")).await.exits(0).stdout
    }

    /// Once it has a whole line.
    pub async fn file(&self, name: &str) -> String {
        let read =
            async || fs::read_to_string(self.broker.sandbox.path(name)).ok().filter(|it| it.ends_with('\n'));
        eventually(name, read).await
    }

    pub fn has(&self, name: &str) -> bool {
        self.broker.sandbox.path(name).exists()
    }

    /// The ids of the keeper and of the shell of an attempt that runs [`HOLD`], such as `1_0.1`.
    pub async fn started(&self, attempt: &str) -> [i32; 2] {
        let ids: Vec<_> = self
            .file(&format!("started-{attempt}"))
            .await
            .split_whitespace()
            .map(|it| it.parse().unwrap())
            .collect();
        ids.try_into().unwrap()
    }

    pub fn release(&self) {
        fs::remove_file(self.broker.sandbox.path("hold")).unwrap();
    }

    pub async fn node_is(&self, name: &str, state: &str) {
        let probe = async || {
            (self.run(&format!("nodes {name} --json")).await.json()["node"]["state"] == state).then_some(())
        };
        eventually(state, probe).await;
    }
}

pub fn states(job: &Value) -> Vec<&str> {
    job["tasks"].as_array().unwrap().iter().map(|task| task["state"].as_str().unwrap()).collect()
}

/// Those of the attempts of a job's first task.
pub fn history(job: &Value) -> Vec<&str> {
    let attempts = job["tasks"][0]["history"].as_array().unwrap();
    attempts.iter().map(|it| it["ending"]["state"].as_str().unwrap_or("running")).collect()
}

pub fn is_alive(pid: i32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub async fn gone(pid: i32) {
    eventually("a process to end", async || (!is_alive(pid)).then_some(())).await;
}

pub fn send(pid: i32, signal: Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), signal).unwrap();
}
