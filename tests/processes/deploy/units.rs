//! The systemd units. No systemd runs them here: the test plays its part.

use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

use allotment_tests::*;
use tokio::net::UnixDatagram;

use super::{adapted, passes, path};

const BINARY: &str = "/usr/local/bin/allot";
const BROKER: &str = "allot-broker.service";
const AGENT: &str = "allot-agent.service";

fn binary(sandbox: &Sandbox) -> String {
    sandbox.command("").get_program().to_str().unwrap().to_owned()
}

fn setting<'a>(unit: &'a str, key: &str) -> &'a str {
    unit.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).expect(key)
}

/// A program under a service manager, which hears its notifications.
struct Service {
    process: Process,
    manager: UnixDatagram,
}

impl Service {
    async fn start(command: &mut Command, sandbox: &Sandbox, name: &str) -> Self {
        let socket = sandbox.path(&format!("{name}.notify"));
        let manager = UnixDatagram::bind(&socket).unwrap();
        let service = Self { process: Process::spawn(command.env("NOTIFY_SOCKET", socket)), manager };
        assert_eq!(service.hear().await, "READY=1\n");
        service
    }

    async fn hear(&self) -> String {
        let mut message = [0; 4096];
        let length = soon("a notification", self.manager.recv(&mut message)).await.unwrap();
        String::from_utf8_lossy(&message[..length]).into_owned()
    }

    /// Gives the status that the program then reports.
    async fn reload(&self, unit: &str) -> String {
        let mut reload = Command::new("sh");
        passes(
            reload.args(["-c", setting(unit, "ExecReload")]).env("MAINPID", self.process.id().to_string()),
        )
        .await;
        assert!(self.hear().await.starts_with("RELOADING=1\nMONOTONIC_USEC="));
        self.hear().await.strip_prefix("READY=1\nSTATUS=").expect("it is ready again").trim().to_owned()
    }
}

#[tokio::test]
async fn systemd_accepts_the_units_and_finds_them_confined() {
    let sandbox = Sandbox::default();
    // In tenths, of ten for a service that may do anything.
    for (name, exposure) in [(BROKER, 16), (AGENT, 33)] {
        sandbox.write(name, adapted(name, &[(BINARY, &binary(&sandbox))]));
        let verified = passes(Command::new("systemd-analyze").arg("verify").arg(sandbox.path(name))).await;
        // An unknown key is only a warning.
        assert!(!verified.stderr.contains(name), "{}", verified.stderr);
        let flags = ["security", "--offline=true", &format!("--threshold={exposure}")];
        passes(Command::new("systemd-analyze").args(flags).arg(sandbox.path(name))).await;
    }
    std::fs::create_dir(sandbox.path("etc")).unwrap();
    passes(Command::new("systemd-sysusers").arg("--root").arg(sandbox.path("")).arg(path("allot.sysusers")))
        .await;
    let users = std::fs::read_to_string(sandbox.path("etc/passwd")).unwrap();
    assert!(users.starts_with(&format!("{}:", setting(&super::read(BROKER), "User"))), "{users}");
}

#[tokio::test]
async fn the_units_commands_start_a_cluster_and_notify_their_manager() {
    let (sandbox, port) = (Sandbox::default(), Port::reserve());
    let init = format!("init --json --dir keys --host 127.0.0.1 --listen {}", port.address());
    let made = sandbox.run(&init).await.exits(0).json();
    let config = std::fs::read_to_string(sandbox.path("keys/allot.toml")).unwrap();
    sandbox.write("keys/allot.toml", config + "socket = \"../run/allot.sock\"\n");
    let start = |unit: &str| {
        assert_eq!(setting(unit, "Type"), "notify");
        sandbox.command(setting(unit, "ExecStart").strip_prefix(BINARY).unwrap())
    };

    let unit = adapted(BROKER, &[("/etc/allot/broker", "keys"), ("${STATE_DIRECTORY}", "data")]);
    let broker = Service::start(&mut start(&unit), &sandbox, "broker").await;
    // Ready means that it answers, so this does not wait.
    assert_eq!(Rpc::connect(&port.address()).health().await, (200, true));
    assert_eq!(broker.reload(&unit).await, "reloaded");
    sandbox.write("keys/broker.crt", "no certificate");
    assert!(broker.reload(&unit).await.starts_with("cannot reload"));

    let unit =
        adapted(AGENT, &[("${STATE_DIRECTORY}", "state"), ("$ALLOT_AGENT_FLAGS", "--name n1 --no-nvml")]);
    let mut command = start(&unit);
    command
        .env("ALLOT_BROKER", port.address())
        .env("ALLOT_JOIN_TOKEN", made["tokens"]["join"].as_str().unwrap());
    let agent = Service::start(&mut command, &sandbox, "agent").await;
    let nodes = async || sandbox.run("nodes --json --broker unix:run/allot.sock").await.exits(0).json();
    eventually("the node", async || (nodes().await[0]["name"] == "n1").then_some(())).await;
    assert_eq!(agent.reload(&unit).await, "reloaded");
    agent.process.terminate().await.exits(0);
    broker.process.terminate().await.exits(0);
}

#[tokio::test]
async fn up_notifies_too() {
    let sandbox = Sandbox::default();
    let up = Service::start(&mut sandbox.command("up --listen 127.0.0.1:0 --no-nvml"), &sandbox, "up").await;
    assert_eq!(up.reload(&super::read(BROKER)).await, "reloaded");
}

/// Only root can give a file to another user. For anyone else, this shows that the owner's own renewal works.
#[tokio::test]
async fn a_renewed_key_stays_the_services_and_goes_to_nobody_else() {
    let sandbox = Sandbox::default();
    sandbox.run("init --dir keys --host localhost").await.exits(0);
    let key = sandbox.path("keys/broker.key");
    if rustix::process::geteuid().is_root() {
        for (name, owner) in [("keys", 65_534), ("keys/broker.key", 65_534), ("keys/broker.crt", 65_533)] {
            chown(sandbox.path(name), Some(owner), Some(owner)).unwrap();
        }
    }
    let old = key.metadata().unwrap();
    sandbox.run("init --dir keys --renew").await.exits(0);
    let new = key.metadata().unwrap();
    assert_ne!(new.ino(), old.ino());
    assert_eq!((new.uid(), new.gid(), new.mode() & 0o777), (old.uid(), old.gid(), 0o600));
    let planted = sandbox.path("keys/broker.crt").metadata().unwrap();
    assert_eq!(planted.uid(), rustix::process::geteuid().as_raw());
}
