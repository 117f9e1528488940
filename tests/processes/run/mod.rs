//! `allot run` and `allot env`.
//!
//! Commands are shell scripts that talk to the test through files. Those that wait do so only while the
//! file `hold` exists, so they end with their sandbox whatever becomes of the test.

mod containers;
mod credentials;
mod endings;
mod grace;
mod holding;
mod nested;
mod transparent;
mod tree;
mod variables;
mod waiting;

use std::{fs, ops::Deref, os::unix::fs::MetadataExt, process::Command};

use allotment_tests::pb::{EndReason, EventType, NodeState};
use allotment_tests::*;
use rustix::process::{Pid, kill_process};

/// `hold` waits for the test; `hold_as NAME` first writes its process id to the file NAME.
const PRELUDE: &str = r#"
hold() { while [ -e hold ]; do sleep 0.05; done; }
say() { echo "$2" > "$1.tmp" && mv "$1.tmp" "$1"; }
hold_as() { say "$1" $$; hold; }
"#;
/// Short heartbeats, so that the agent soon hears of a holder.
const FLAGS: &str = "--suspect-after 3s --lost-after 4s";
const AGENT: &str = "agent --name a --state-dir state --cpus 2 --memory 8G --gpus 0 --address 127.0.0.1";

/// A broker and, unless it is `bare`, a real agent with two CPUs.
struct Site {
    agent: Option<Process>,
    broker: Broker,
}

impl Site {
    async fn bare(flags: &str) -> Self {
        let site = Self { agent: None, broker: Broker::start(flags).await };
        fs::create_dir(site.sandbox.path("bin")).unwrap();
        site.sandbox.write("hold", "");
        site.sandbox.write("lib", PRELUDE);
        site
    }

    async fn start(notice: &str) -> Self {
        let mut site = Self::bare(&format!("{FLAGS} --notice {notice}")).await;
        site.start_agent("").await;
        site
    }

    async fn start_agent(&mut self, flags: &str) {
        let mut agent = Process::spawn(&mut self.allot(&format!("{AGENT} {flags}")));
        agent.says("reporting a").await;
        self.node_becomes("a", NodeState::Ready).await;
        self.agent = Some(agent);
    }

    /// Stand-ins come first on its PATH, and `$ALLOT` is the program.
    fn with_environment(&self, mut command: Command) -> Command {
        command.env("PATH", format!("{}:/usr/bin:/bin", self.sandbox.path("bin").display()));
        command.env("ALLOT_BROKER", self.address()).env("ALLOT", self.sandbox.command("").get_program());
        command
    }

    fn allot(&self, args: &str) -> Command {
        self.with_environment(self.sandbox.command(args))
    }

    /// A program other than `allot`, in the same surroundings.
    fn program(&self, words: &[&str]) -> Command {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(self.sandbox.path("")).env_clear();
        command.env("HOME", self.sandbox.path("home")).env("TMPDIR", self.sandbox.path(""));
        self.with_environment(command)
    }

    async fn shell(&self, script: &str) -> Output {
        Process::spawn(&mut self.program(&["bash", "-c", &format!(". ./lib; {script}")])).finish().await
    }

    fn wrapping(&self, flags: &str, script: &str) -> Command {
        let mut command = self.allot(&format!("run {flags} -- sh -c"));
        command.arg(format!(". ./lib; {script}"));
        command
    }

    fn launch(&self, flags: &str, script: &str) -> Process {
        Process::spawn(&mut self.wrapping(flags, script))
    }

    /// What a command has written with `say`.
    async fn hear(&self, name: &str) -> String {
        let read = async || fs::read_to_string(self.sandbox.path(name)).ok();
        eventually(&format!("the file `{name}`"), read).await.trim().to_owned()
    }

    async fn pid(&self, name: &str) -> Pid {
        Pid::from_raw(self.hear(name).await.parse().unwrap()).unwrap()
    }

    fn has(&self, name: &str) -> bool {
        self.sandbox.path(name).exists()
    }

    fn let_go(&self) {
        fs::remove_file(self.sandbox.path("hold")).unwrap();
    }

    /// Without their usage, which changes with every sample.
    async fn live(&self) -> Vec<pb::Allocation> {
        let listed = self.allocation_pages(Default::default()).await.concat();
        listed.into_iter().map(|allocation| pb::Allocation { used: None, ..allocation }).collect()
    }

    async fn only(&self) -> pb::Allocation {
        let [only] = self.live().await.try_into().unwrap();
        only
    }

    /// Waits for the first allocation to end.
    async fn ending(&self) -> EndReason {
        self.follow(1).await.until(EventType::Ended).await.end_reason()
    }

    async fn empties(&self) {
        eventually("an empty ledger", async || self.live().await.is_empty().then_some(())).await;
    }
}

impl Deref for Site {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

/// As `ps` shows it.
fn state(pid: Pid) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid())).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

fn is_alive(pid: Pid) -> bool {
    !matches!(state(pid), None | Some('Z' | 'X'))
}

async fn dies(pid: Pid) {
    eventually("a process to end", async || (!is_alive(pid)).then_some(())).await;
}

async fn stops(pid: Pid) {
    eventually("a process to stop", async || (state(pid) == Some('T')).then_some(())).await;
}

/// Kills a wrapper and its keeper so that neither can act on the other's death.
async fn kill_both(site: &Site, mut wrapper: Process, keeper: Pid) {
    let pid = site.pid("wrapper").await;
    wrapper.signal(Signal::STOP);
    stops(pid).await;
    kill_process(keeper, Signal::KILL).unwrap();
    dies(keeper).await;
    drop(wrapper);
}

/// The same with the witness first, so that only an agent is left.
async fn kill_all(site: &Site, wrapper: Process) {
    let (pid, keeper) = (wrapper.id(), site.pid("keeper").await);
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    for child in children.split_whitespace().filter_map(|id| Pid::from_raw(id.parse().ok()?)) {
        if child != keeper {
            kill_process(child, Signal::KILL).unwrap();
        }
    }
    kill_both(site, wrapper, keeper).await;
}

/// The files that runs have made for their commands.
fn temporary_files(site: &Site) -> usize {
    let names = fs::read_dir(site.sandbox.path("")).unwrap().map(|entry| entry.unwrap().file_name());
    names.filter(|name| name.to_string_lossy().starts_with("allot-")).count()
}

/// A node whose agent, as it says, runs beside the tests, with these cards in PCI order.
fn node_with_cards(cards: &[(&str, i32)]) -> pb::NodeCapacity {
    let agent = pb::AgentIdentity {
        id: "1".into(),
        boot_id: fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim().to_owned(),
        pid_namespace: fs::metadata("/proc/self/ns/pid").unwrap().ino(),
        ..Default::default()
    };
    let card = |&(id, index): &(&str, i32)| pb::GpuDevice { id: id.into(), index, ..Default::default() };
    pb::NodeCapacity {
        agent: Some(agent),
        gpus: cards.iter().map(card).collect(),
        labels: [("gpu.order".into(), "pci".into())].into(),
        ..node("g", 4)
    }
}

/// Has a command tell the ids of its supervisors.
const SUPERVISORS: &str = "say keeper $PPID; say wrapper $(cut -d' ' -f4 /proc/$PPID/stat)";
