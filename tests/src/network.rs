//! Machines in network namespaces of their own.

use std::process::Command;

use crate::{Output, Process, Sandbox};

/// `ip` is in a directory that an ordinary user's PATH lacks.
const PATH: &str = "/usr/sbin:/sbin:/usr/bin:/bin";
pub const HEAD: &str = "192.0.2.1";

/// It has a network, a host name, a disk and an `/etc` of its own. They all end with `keeper`, at the latest by themselves.
pub struct Machine {
    keeper: Process,
    pub sandbox: Sandbox,
    /// It has a user namespace, whose only user is root.
    is_mapped: bool,
}

impl Machine {
    async fn boot(mut unshare: Command, is_mapped: bool) -> Self {
        let sandbox = Sandbox::default();
        let script = "mount -t tmpfs tmpfs /etc && ip link set lo up && echo booted && exec sleep 600";
        let mut keeper =
            Process::spawn(unshare.args(["--net", "--mount", "--uts", "sh", "-c", script]).env("PATH", PATH));
        keeper.says("booted").await;
        Self { keeper, sandbox, is_mapped }
    }

    /// Under root, it and its neighbours have other users too.
    pub async fn head() -> Self {
        let (mut unshare, is_mapped) = (Command::new("unshare"), !rustix::process::geteuid().is_root());
        unshare.args(is_mapped.then_some("--map-root-user"));
        let head = Self::boot(unshare, is_mapped).await;
        head.shell(&format!(
            "ip link add lan type bridge && ip addr add {HEAD}/24 dev lan && ip link set lan up"
        ))
        .await;
        head
    }

    /// Another machine on the head's network, at `192.0.2.HOST`.
    pub async fn neighbour(&self, host: u8) -> Self {
        let mut unshare = self.enter();
        unshare.arg("unshare");
        let other = Self::boot(unshare, self.is_mapped).await;
        let pid = other.keeper.id();
        self.shell(&format!(
            "ip link add to{host} type veth peer name eth0 netns {pid} && ip link set to{host} master lan up"
        ))
        .await;
        // The machines share /tmp, where Open MPI's daemons overwrite each other's files unless the host names differ.
        other.shell(&format!("hostname host{host}")).await;
        other.shell(&format!("ip addr add 192.0.2.{host}/24 dev eth0 && ip link set eth0 up")).await;
        other
    }

    pub fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--user", "--preserve-credentials"].iter().filter(|_| self.is_mapped));
        command.args(["--net", "--mount", "--uts", "--target", &self.keeper.id().to_string()]);
        command.arg(format!("--wd={}", self.sandbox.path("").display()));
        command.env_clear().env("PATH", PATH).env("HOME", self.sandbox.path("home"));
        // Cgroups are made only in the test VM.
        command.env("ALLOT_CONFINE", "off");
        command
    }

    pub async fn shell(&self, script: &str) -> Output {
        Process::spawn(self.enter().args(["sh", "-c", script])).finish().await.exits(0)
    }

    pub fn command(&self, args: &str) -> Command {
        let mut command = self.enter();
        command.arg(self.sandbox.command("").get_program()).args(args.split_whitespace());
        command
    }

    pub fn spawn(&self, args: &str) -> Process {
        Process::spawn(&mut self.command(args))
    }

    pub async fn run(&self, args: &str) -> Output {
        self.spawn(args).finish().await
    }
}
