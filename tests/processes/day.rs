//! A day of two users who are no operators, on two nodes and with a queue that is never empty, on each set-up.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use allotment_tests::pb::{EndReason, EventType};
use allotment_tests::*;

/// Their uids, which are also their names.
const ANN: u32 = 54_321;
const BOB: u32 = 54_322;
/// The notice is so long that what a test waits for must come from a release.
const FLAGS: &str = "--suspect-after 5s --lost-after 1h --sample-period 100ms --notice 1h";
/// It tells its allocation, and works until the file `hold` is gone. Asked to stop, it takes a moment and exits
/// with 0, as a training that saves its state does.
const WORK: &str = "trap 'sleep 0.3; rm busy; exit 0' TERM; touch busy; echo working on $ALLOT_ALLOCATION; \
                    while [ -e hold ]; do sleep 0.05; done; rm busy";
/// It fails if it starts while that work still runs.
const FOLLOWER: &str = "test ! -e busy";

#[derive(Clone, Copy, PartialEq)]
enum SetUp {
    Plain,
    Socket,
    Token,
    Certificate,
    /// With tokens, and a standby whose address comes first.
    Etcd,
}

struct Cluster {
    set_up: SetUp,
    /// What its users and agents are told.
    address: String,
    operator: Rpc,
    _agents: Vec<Process>,
    broker: Broker,
    _standby: Option<(Broker, Etcd)>,
}

impl Cluster {
    async fn start(set_up: SetUp) -> Self {
        let (broker, standby) = match set_up {
            SetUp::Plain => (Broker::plain(FLAGS).await, None),
            SetUp::Socket => (Broker::plain(&format!("{FLAGS} --socket socket")).await, None),
            SetUp::Token | SetUp::Certificate => (Broker::start(FLAGS).await, None),
            SetUp::Etcd => {
                let etcd = Etcd::start("", "").await;
                let leader = etcd.broker(FLAGS).await;
                leader.role_becomes(pb::BrokerRole::Leader).await;
                (leader, Some((etcd.broker(FLAGS).await, etcd)))
            }
        };
        let (mut address, mut operator) = (broker.address().to_owned(), broker.another());
        if set_up == SetUp::Socket {
            address = format!("unix:{}", broker.sandbox.path("socket").display());
            operator = Rpc::connect(&address);
        } else if let Some((standby, _)) = &standby {
            address = format!("{},{address}", standby.address());
        }
        let agent = |name| {
            let flags = format!("--name {name} --cpus 2 --memory 8G --no-nvml --address 127.0.0.1");
            broker.sandbox.spawn(&format!("agent {flags} --broker {address}"))
        };
        let agents = vec![agent("a"), agent("b")];
        fs::create_dir(broker.sandbox.path("tmp")).unwrap();
        fs::set_permissions(broker.sandbox.path("tmp"), Permissions::from_mode(0o1777)).unwrap();
        let cluster = Self { set_up, address, operator, _agents: agents, broker, _standby: standby };
        for (node, user) in [("a", ANN), ("b", BOB)] {
            cluster.operator.node_becomes(node, pb::NodeState::Ready).await;
            cluster.admit(user).await;
        }
        cluster
    }

    /// Gives a user a credential, where the set-up has any.
    async fn admit(&self, user: u32) {
        let rights = format!("u{user} --role launcher --tenant lab --user {user}");
        match self.set_up {
            SetUp::Plain | SetUp::Socket => {}
            SetUp::Token | SetUp::Etcd => {
                let token = self.broker.run(&format!("token create {rights}")).await.exits(0).stdout;
                self.run(user, &format!("login {token}")).await.exits(0);
            }
            SetUp::Certificate => {
                let mut create = self.command(user, &format!("cert create {rights} --out keys-{user}"));
                Process::spawn(create.env("ALLOT_TOKEN", shared_token("operator"))).finish().await.exits(0);
            }
        }
    }

    fn command(&self, user: u32, args: &str) -> Command {
        let sandbox = &self.broker.sandbox;
        let mut command = sandbox.command_as(user, args);
        command.env("PATH", "/usr/bin:/bin").env("TMPDIR", sandbox.path("tmp"));
        if self.set_up == SetUp::Certificate {
            command.env("ALLOT_CLIENT_CONFIG", sandbox.path(&format!("keys-{user}/client.toml")));
        }
        command.env("ALLOT_BROKER", &self.address);
        command
    }

    async fn run(&self, user: u32, args: &str) -> Output {
        Process::spawn(&mut self.command(user, args)).finish().await
    }

    fn launch(&self, user: u32, flags: &str, script: &str) -> Process {
        Process::spawn(self.command(user, &format!("run {flags} -- sh -c")).arg(script))
    }

    /// Ann's, with the id of its allocation.
    async fn work(&self, flags: &str) -> (Process, String) {
        self.broker.sandbox.write("hold", "");
        let mut run = self.launch(ANN, flags, WORK);
        let id = run.says("working on").await.trim().rsplit(' ').next().unwrap().to_owned();
        (run, id)
    }

    fn finish_work(&self) {
        fs::remove_file(self.broker.sandbox.path("hold")).unwrap();
    }

    /// Bob's, once it stands in the queue behind Ann's allocation.
    async fn follower(&self, flags: &str) -> Process {
        let run = self.launch(BOB, &format!("{flags} --wait"), FOLLOWER);
        self.operator.comes_to(2, 2).await;
        run
    }

    /// Of the day's allocations, only the operator's licence is live, with Bob's request waiting for it.
    async fn assert_idle(&self) {
        let status = self.operator.status().await;
        assert_eq!((status.allocations, status.waiting), (1, 1));
    }

    async fn ending(&self, id: &str) -> EndReason {
        let is_its = |event: &pb::Event| match &event.subject {
            Some(pb::event::Subject::Allocation(it)) => it.id == id && event.r#type() == EventType::Ended,
            _ => false,
        };
        self.operator.history(1).await.unwrap().into_iter().find(is_its).expect("it has ended").end_reason()
    }

    /// The users' processes, which all inherit their TMPDIR.
    fn processes(&self) -> usize {
        let variable = format!("TMPDIR={}\0", self.broker.sandbox.path("tmp").display());
        let environment = |entry: fs::DirEntry| fs::read_to_string(entry.path().join("environ")).ok();
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .filter_map(environment)
            .filter(|it| it.contains(&variable))
            .count()
    }
}

async fn run(cluster: &Cluster) {
    for flags in ["--node a", "--node b --ttl 1h", "--any-node --processes 4"] {
        let output = cluster.launch(ANN, flags, "echo done; exit 7").finish().await.exits(7);
        assert_eq!((&*output.stdout, &*output.stderr), ("done\n", ""), "{flags}");
        cluster.assert_idle().await;
    }
}

async fn wait(cluster: &Cluster) {
    let (ann, id) = cluster.work("--any-node --processes 4").await;
    let bob = cluster.follower("--node b").await;
    cluster.run(BOB, &format!("release {id}")).await.exits(1).complains(&["belongs to user"]);
    cluster.run(BOB, &format!("revoke {id}")).await.exits(1).complains(&["for operators"]);
    cluster.finish_work();
    ann.finish().await.exits(0);
    bob.finish().await.exits(0);
    assert_eq!(cluster.ending(&id).await, EndReason::Released);
}

async fn preempt(cluster: &Cluster) {
    let (ann, id) = cluster.work("--node a --cpus 2 --preemptible").await;
    cluster.launch(BOB, "--node a --cpus 2 --priority 10 --wait", FOLLOWER).finish().await.exits(0);
    assert_ne!(ann.finish().await.complains(&["preempt"]).code, Some(0));
    assert_eq!(cluster.ending(&id).await, EndReason::Preempted);
}

async fn resize(cluster: &Cluster) {
    let id = cluster.run(ANN, "request --node b --cpus 2 --ttl 1h --quiet").await.exits(0).stdout;
    let bob = cluster.follower("--node b --cpus 1").await;
    cluster.run(ANN, &format!("resize {id} --cpus 1")).await.exits(0);
    bob.finish().await.exits(0);
    for args in [format!("resize {id} --cpus 2"), format!("renew {id}"), format!("release {id}")] {
        cluster.run(ANN, &args).await.exits(0);
    }
}

async fn profile(cluster: &Cluster) {
    let (ann, id) = cluster.work("--node b --cpus 2 --memory 4G --profile").await;
    let report = async || cluster.run(ANN, &format!("report {id} --json")).await.exits(0).json();
    eventually("samples", async || (report().await["samples"].as_u64()? > 2).then_some(())).await;
    cluster.finish_work();
    ann.finish().await.exits(0).complains(&["has ended, with", "PEAK", "4 GiB"]);
    assert_eq!(report().await["ended"], true);
}

/// From another terminal.
async fn release(cluster: &Cluster) {
    let (ann, id) = cluster.work("--node a --cpus 2").await;
    let bob = cluster.follower("--node a --cpus 2").await;
    cluster.run(ANN, &format!("release {id}")).await.exits(0);
    bob.finish().await.exits(0);
    assert_ne!(ann.finish().await.code, Some(0));
}

async fn kill_the_wrapper(cluster: &Cluster) {
    for flags in ["--node a --cpus 2", "--node a --cpus 2 --ttl 1h"] {
        let (ann, _) = cluster.work(flags).await;
        let bob = cluster.follower("--node a --cpus 2").await;
        drop(ann);
        bob.finish().await.exits(0);
    }
}

async fn day(set_up: SetUp) {
    if !can_change_user() {
        return;
    }
    let cluster = &Cluster::start(set_up).await;
    let operator = &cluster.operator;
    operator.set_pool("licence", 1).await;
    let licence =
        operator.grant(pb::ResourceRequest { pools: entry("licence", 1), ..Default::default() }).await;
    let patient = cluster.launch(BOB, "--pool licence=1 --wait", "true");
    operator.comes_to(1, 1).await;

    run(cluster).await;
    wait(cluster).await;
    preempt(cluster).await;
    resize(cluster).await;
    profile(cluster).await;
    release(cluster).await;
    kill_the_wrapper(cluster).await;

    cluster.assert_idle().await;
    assert!(cluster.processes() > 0);
    operator.release(&licence.id).await.unwrap();
    patient.finish().await.exits(0);
    let left = operator.audit().await;
    assert_eq!((left.allocations.len(), operator.queue().await.len()), (0, 0));
    eventually("the users' last process to end", async || (cluster.processes() == 0).then_some(())).await;
    let files = Vec::from_iter(fs::read_dir(cluster.broker.sandbox.path("tmp")).unwrap());
    assert!(files.is_empty(), "{files:?}");
}

#[tokio::test]
async fn on_a_plain_broker() {
    day(SetUp::Plain).await;
}

#[tokio::test]
async fn on_a_socket() {
    day(SetUp::Socket).await;
}

#[tokio::test]
async fn with_tokens() {
    day(SetUp::Token).await;
}

#[tokio::test]
async fn with_certificates() {
    day(SetUp::Certificate).await;
}

#[tokio::test]
async fn on_etcd() {
    day(SetUp::Etcd).await;
}
