//! Runs the operator's commands, each for a limited time.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::process::Stdio;

use allotment_input::short;
use allotment_resources::text::format_duration;
use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};

use crate::config::{GroupConfig, group_of};

/// The names of 100,000 machines take less.
const MAX_LISTING_MIB: u64 = 8;
/// A command such as `sbatch` would hand the operator's own to the machine.
const CREDENTIALS: [&str; 4] = ["ALLOT_TOKEN", "ALLOT_TOKEN_FILE", "ALLOT_TLS_CERT", "ALLOT_TLS_KEY"];

/// The commands of one group.
pub(crate) struct Shell {
    pub group: GroupConfig,
    pub brokers: String,
    /// Of all groups, since several may share one `list`.
    pub names: Vec<String>,
}

/// Kills all that a command has started, unless it has ended by itself.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self
            .0
            .id()
            .and_then(|id| Pid::from_raw(id as i32))
            .map(|pid| kill_process_group(pid, Signal::KILL));
    }
}

impl Running {
    async fn succeeds(&mut self) -> anyhow::Result<()> {
        let status = self.0.wait().await?;
        ensure!(status.success(), "it ended with {status}");
        Ok(())
    }
}

/// Most flags stay bare, so that `$ALLOT_AGENT_FLAGS` works without `eval`.
fn quoted(flag: &str) -> Result<Cow<'_, str>, shlex::QuoteError> {
    let is_plain = flag.chars().all(|it| it.is_ascii_alphanumeric() || "-_=./:,+@".contains(it));
    if is_plain { Ok(flag.into()) } else { shlex::try_quote(flag) }
}

impl Shell {
    /// Values reach it only as variables, so that none is read as a part of the command.
    fn command(&self, line: &str) -> Command {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", line]).stdin(Stdio::null()).process_group(0);
        command.env("ALLOT_GROUP", &self.group.name).env("ALLOT_BROKER", &self.brokers);
        CREDENTIALS.into_iter().for_each(|name| _ = command.env_remove(name));
        command
    }

    async fn in_time<T>(
        &self,
        name: &str,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        let limit = self.group.times.command_timeout;
        let late =
            || format!("it was killed after {}; mend it, or raise command_timeout", format_duration(limit));
        let done = tokio::time::timeout(limit, work).await.ok().with_context(late);
        done.flatten()
            .with_context(|| format!("the command `{name}` of group {} has failed", self.group.name))
    }

    /// What it prints goes to the log. No pipe is read, since an agent that it leaves running would keep that open.
    async fn for_machine(&self, name: &str, line: &str, machine: &str) -> anyhow::Result<()> {
        let own = format!("--name={machine}");
        let flags = [&own].into_iter().chain(&self.group.template.flags).map(|flag| quoted(flag));
        let flags = flags.collect::<Result<Vec<_>, _>>()?.join(" ");
        let mut command = self.command(line);
        command.env("ALLOT_MACHINE", machine).env("ALLOT_AGENT_FLAGS", flags).stdout(std::io::stderr());
        self.in_time(name, async { Running(command.spawn()?).succeeds().await }).await
    }

    pub async fn start(&self, machine: &str) -> anyhow::Result<()> {
        self.for_machine("start", &self.group.start, machine).await
    }

    pub async fn stop(&self, machine: &str) -> anyhow::Result<()> {
        self.for_machine("stop", &self.group.stop, machine).await
    }

    /// The group's machines.
    pub async fn list(&self) -> anyhow::Result<BTreeSet<String>> {
        let list = async {
            let (mut running, mut bytes) =
                (Running(self.command(&self.group.list).stdout(Stdio::piped()).spawn()?), Vec::new());
            let output = running.0.stdout.take().context("it has no output")?;
            output.take(MAX_LISTING_MIB << 20).read_to_end(&mut bytes).await?;
            ensure!((bytes.len() as u64) < MAX_LISTING_MIB << 20, "it printed over {MAX_LISTING_MIB} MiB");
            running.succeeds().await?;
            let mut own = BTreeSet::new();
            for word in String::from_utf8_lossy(&bytes).split_whitespace() {
                match group_of(word) {
                    Some(group) if group == self.group.name => _ = own.insert(word.to_owned()),
                    Some(group) if self.names.iter().any(|it| it == group) => {}
                    _ => bail!(
                        "it printed \"{}\"; have it print only names such as {}-17",
                        short(word),
                        self.group.name
                    ),
                }
            }
            Ok(own)
        };
        self.in_time("list", list).await
    }
}
