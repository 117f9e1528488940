//! Three brokers and three members of etcd, each on a machine of its own. Agents and clients are on the switch.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use allotment_client::{Brokers, Credentials};
use allotment_simulation::Ms;
use allotment_tests::*;
use tokio::time::timeout;

use super::load::{FLAGS, Load, now, pause};
use super::{isolated, kills, rounds, shell};

const SWITCH: &str = "192.0.2.1";
const MEMBERS: &str = "192.0.2.20-192.0.2.22";
/// Past the lease, and past a leader's patience with etcd.
const OUTAGE: std::ops::Range<u64> = 3000..6000;

/// A network namespace, which lasts as long as its process.
struct Machine {
    keeper: Process,
    address: String,
}

impl Machine {
    async fn boot(host: usize) -> Self {
        let mut keeper =
            Process::spawn(Command::new("unshare").args(["--net", "sh", "-c", "echo booted; exec sleep 1d"]));
        keeper.says("booted").await;
        let (pid, address) = (keeper.id(), format!("192.0.2.{host}"));
        shell(&format!(
            "ip link add to{host} type veth peer name eth0 netns {pid}; ip link set to{host} master lan up"
        ));
        let machine = Self { keeper, address };
        machine.shell(&format!(
            "ip addr add {}/24 dev eth0; ip link set eth0 up; ip link set lo up",
            machine.address
        ));
        machine
    }

    fn enter(&self) -> Vec<String> {
        ["nsenter", "--net", "--target", &self.keeper.id().to_string()].map(String::from).into()
    }

    fn shell(&self, script: &str) {
        shell(&format!("{} sh -ec '{script}'", self.enter().join(" ")));
    }

    /// Drops what comes from `others`, what goes to them, or both.
    fn cut(&self, others: &str, (inward, outward): (bool, bool)) {
        self.shell("nft add table ip cut");
        for (_, hook, field) in
            [(inward, "input", "saddr"), (outward, "output", "daddr")].iter().filter(|it| it.0)
        {
            self.shell(&format!(
                "nft add chain ip cut {hook} \"{{ type filter hook {hook} priority 0; }}\"; nft add rule ip cut {hook} ip {field} {others} drop"
            ));
        }
    }

    fn heal(&self) {
        self.shell("nft delete table ip cut");
    }
}

struct Cluster {
    /// The brokers', and then the members'.
    machines: Vec<Machine>,
    etcd: Etcd,
    brokers: Vec<Option<Process>>,
    operator: Credentials,
    sandbox: Sandbox,
}

impl Cluster {
    async fn start() -> (Self, Load) {
        shell(&format!("ip link add lan type bridge; ip addr add {SWITCH}/24 dev lan; ip link set lan up"));
        let machines = futures_util::future::join_all([10, 11, 12, 20, 21, 22].map(Machine::boot)).await;
        let place = |it: &Machine| (it.enter(), [2379, 2380].map(|port| format!("{}:{port}", it.address)));
        let etcd = Etcd::launch(&machines[3..].iter().map(place).collect::<Vec<_>>(), "");
        etcd.is_ready().await;
        let hosts: String = machines[..3].iter().map(|it| format!(" --host {}", it.address)).collect();
        let sandbox = Sandbox::default();
        let made = sandbox.run(&format!("init --dir pki --json{hosts}")).await.exits(0).json();
        let token = |role: &str| made["tokens"][role].as_str().unwrap().to_owned();
        let operator = Credentials::new().token(&token("operator")).unwrap();
        let mut cluster = Self { machines, etcd, brokers: vec![None, None, None], operator, sandbox };
        (0..3).for_each(|at| cluster.serve(at));
        // On a broker's socket, the submitter is known by its Unix user.
        let sockets = [0, 1, 2].map(|at| format!("unix:{}", cluster.socket(at).display())).join(",");
        let load = Load::start(cluster.operated(), sockets.parse().unwrap(), Some(token("join")));
        load.progress().await;
        (cluster, load)
    }

    fn address(&self, at: usize) -> String {
        format!("{}:7411", self.machines[at].address)
    }

    fn operated(&self) -> Brokers {
        let addresses = [0, 1, 2].map(|at| self.address(at)).join(",");
        addresses.parse::<Brokers>().unwrap().with_credentials(self.operator.clone())
    }

    fn socket(&self, at: usize) -> PathBuf {
        self.sandbox.path(&format!("{at}.socket"))
    }

    /// The old process, if there is one, gets `kill -9`.
    fn serve(&mut self, at: usize) {
        self.brokers[at] = None;
        let (enter, listen, etcd) = (self.machines[at].enter(), self.address(at), self.etcd.urls());
        let flags = format!(
            "serve --listen {listen} --config pki/allot.toml --etcd {etcd} --etcd-lease 2s {FLAGS} --data-dir"
        );
        let mut command = Command::new(&enter[0]);
        command
            .current_dir(self.sandbox.path(""))
            .args(&enter[1..])
            .arg(binary())
            .args(flags.split(' '))
            .arg(self.sandbox.path(&at.to_string()))
            .arg("--socket")
            .arg(self.socket(at));
        self.brokers[at] = Some(Process::spawn(&mut command));
    }

    fn broker(&mut self, at: usize) -> &mut Process {
        self.brokers[at].as_mut().unwrap()
    }

    /// With a moment at which it still led, so that any other has taken over since.
    async fn leader(&self) -> (usize, Ms) {
        eventually("a leader", async || {
            for (at, broker) in self.operated().each().enumerate() {
                let (asked, mut operator) = (now(), Rpc::over(broker).operator());
                let status = operator.get_status(pb::GetStatusRequest { leader_only: true });
                if let Ok(Ok(_)) = timeout(Duration::from_secs(1), status).await {
                    return Some((at, asked));
                }
            }
            None
        })
        .await
    }

    async fn finish(mut self, load: Load, faults: &str) {
        load.finish(faults).await;
        assert!((0..3).all(|at| self.broker(at).is_running()), "a broker has exited");
    }
}

#[test]
fn kills_lose_nothing() {
    isolated("cluster::kills_lose_nothing", async {
        let (mut cluster, mut load) = Cluster::start().await;
        for round in 0..kills() {
            pause(0..600).await;
            let (leader, led_at) = cluster.leader().await;
            match round % 4 {
                0 | 2 => {
                    cluster.serve(leader);
                    load.history().note_outage(now(), led_at);
                }
                1 => {
                    cluster.serve((leader + 1) % 3);
                    load.kill_an_agent();
                    // Beside a standby's death, a handover.
                    cluster.broker(leader).says("listening on").await;
                    cluster.brokers[leader].take().unwrap().terminate().await.exits(0);
                    load.history().note_outage(now(), led_at);
                    cluster.serve(leader);
                }
                _ => {
                    let member = &mut cluster.etcd.members[rand::random_range(0..3)];
                    member.kill();
                    load.progress().await;
                    member.start();
                }
            }
            load.progress().await;
        }
        cluster.finish(load, &format!("{} kills of leaders, standbys and members of etcd", kills())).await;
    });
}

#[test]
fn pauses_and_the_loss_of_the_quorum_lose_nothing() {
    isolated("cluster::pauses_and_the_loss_of_the_quorum_lose_nothing", async {
        let (mut cluster, load) = Cluster::start().await;
        for _ in 0..rounds() {
            let (leader, led_at) = cluster.leader().await;
            cluster.broker(leader).signal(Signal::STOP);
            // A signal takes a moment to stop every thread.
            load.history().note_outage(now() + 100, led_at);
            pause(200..201).await;
            // Only another leader can make any.
            load.progress().await;
            pause(0..1500).await;
            cluster.broker(leader).signal(Signal::CONT);
            load.progress().await;

            let spared = rand::random_range(0..3);
            let others = [1, 2].map(|step| (spared + step) % 3);
            others.iter().for_each(|&at| cluster.etcd.members[at].kill());
            let lost = now();
            pause(OUTAGE).await;
            assert!(load.last_grant_was_sent() <= lost, "a grant was answered without a quorum");
            // By then its commit has hung for long enough to count as a pause.
            load.history().note_outage(lost + 2000, now());
            others.iter().for_each(|&at| cluster.etcd.members[at].start());
            load.progress().await;
        }
        cluster.finish(load, &format!("{} each of paused leaders and lost quorums", rounds())).await;
    });
}

#[test]
fn partitions_lose_nothing() {
    isolated("cluster::partitions_lose_nothing", async {
        let (cluster, load) = Cluster::start().await;
        let ways = [(true, false), (false, true), (true, true)];
        for round in 0..3 * rounds() {
            let (leader, led_at) = cluster.leader().await;
            // Over nine rounds, each kind of cut goes each way.
            let (kind, way) = (round % 3, ways[(round + round / 3) % 3]);
            let machine = &cluster.machines[if kind == 1 { rand::random_range(3..6) } else { leader }];
            machine.cut(if kind == 2 { SWITCH } else { MEMBERS }, way);
            if kind == 0 {
                // What it decides a second later is committed only after a pause, if at all.
                load.history().note_outage(now() + 1000, led_at);
            }
            pause(OUTAGE).await;
            // A leader that only the clients cannot reach keeps the lead.
            if kind != 2 {
                load.progress().await;
            }
            machine.heal();
            load.progress().await;
        }
        cluster.finish(load, &format!("{} partitions", 3 * rounds())).await;
    });
}
