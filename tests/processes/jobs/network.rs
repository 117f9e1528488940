//! A secured cluster of three nodes in network namespaces, with two Unix users. Their accounts are in the machines' own `/etc`.

use super::*;

const USERS: &str = "root:x:0:0::/:/bin/sh\nann:x:54001:54001::/:/bin/sh\nbob:x:54002:54002::/:/bin/sh";
const GROUPS: &str = "root:x:0:\nann:x:54001:\nbob:x:54002:\nlab:x:54100:ann";

struct Cluster {
    // These end first.
    broker: Option<Process>,
    agents: Vec<Option<Process>>,
    head: Machine,
    nodes: Vec<Machine>,
    tokens: BTreeMap<&'static str, String>,
    /// Every machine sees it, as they would a shared file system.
    shared: Sandbox,
}

impl Cluster {
    async fn start() -> Self {
        let (head, mut nodes) = (Machine::head().await, Vec::new());
        for host in 2..5 {
            let node = head.neighbour(host).await;
            node.shell(&format!("echo '{USERS}' >/etc/passwd; echo '{GROUPS}' >/etc/group")).await;
            nodes.push(node);
        }
        let made = head.run(&format!("init --dir keys --host {HEAD} --json")).await.exits(0).json();
        let tokens =
            ["operator", "join"].map(|role| (role, made["tokens"][role].as_str().unwrap().to_owned())).into();
        let mut cluster = Self {
            broker: None,
            agents: vec![None, None, None],
            head,
            nodes,
            tokens,
            shared: Sandbox::default(),
        };
        cluster.start_broker().await;
        for user in ["ann", "bob"] {
            let token = cluster
                .run("operator", &format!("token create {user} --role launcher --user {user}"), "")
                .await;
            cluster.tokens.insert(user, token.exits(0).stdout.trim().to_owned());
        }
        for at in 0..3 {
            cluster.start_agent(at).await;
        }
        cluster
    }

    async fn start_broker(&mut self) {
        self.broker = None;
        self.broker
            .insert(self.head.spawn("serve --config keys/allot.toml --data-dir data"))
            .listening()
            .await;
    }

    async fn start_agent(&mut self, at: usize) {
        self.agents[at] = None;
        let mut agent = self.nodes[at].enter();
        let flags = format!(
            "agent --broker {HEAD} --name n{at} --address 192.0.2.{} --cpus 2 --no-nvml --run-jobs",
            at + 2
        );
        agent
            .arg(self.shared.open_to_all())
            .args(flags.split(' '))
            .env("ALLOT_JOIN_TOKEN", &self.tokens["join"]);
        self.agents[at].insert(Process::spawn(&mut agent)).says("reporting").await;
    }

    fn spawn(&self, user: &str, args: &str, script: &str) -> Process {
        let mut command = self.head.command(args);
        if !script.is_empty() {
            command.arg("--chdir").arg(self.shared.path("")).args(["--", "sh", "-c", script]);
        }
        Process::spawn(
            command.env("ALLOT_BROKER", HEAD).env("ALLOT_TOKEN", &self.tokens[user]).env("HOME", "/nowhere"),
        )
    }

    async fn run(&self, user: &str, args: &str, script: &str) -> Output {
        self.spawn(user, args, script).finish().await
    }

    fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.shared.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }
}

#[tokio::test]
async fn two_users_sweeps_finish_each_task_once_through_kills_of_the_broker_an_agent_and_the_submitter() {
    const TASKS: usize = 60;
    if !can_change_user() {
        return;
    }
    let mut cluster = Cluster::start().await;
    let task = "sleep 0.1; echo $ALLOT_TASK_INDEX $(id -un) $(id -Gn | tr ' ' +) >>ran-$USER";
    let mut submitters = Vec::new();
    for (user, id) in [("ann", 1), ("bob", 3)] {
        let mut submitter = cluster.spawn(user, &format!("submit --follow --array 1-{TASKS}"), task);
        submitter.says("submitted").await;
        cluster.run(user, &format!("submit --after {id}"), "wc -l <ran-$USER").await.exits(0);
        submitters.push(submitter);
    }
    for step in 1..=4 {
        let done = async || {
            (cluster.lines("ran-ann").len() + cluster.lines("ran-bob").len() >= step * 15).then_some(())
        };
        eventually("some tasks", done).await;
        submitters.pop();
        if step % 2 == 0 { cluster.start_broker().await } else { cluster.start_agent(step / 2).await }
    }
    for (user, groups, sweep) in [("ann", "ann+lab", 1), ("bob", "bob", 3)] {
        cluster.run(user, &format!("wait {sweep} {}", sweep + 1), "").await.exits(0);
        assert_eq!(cluster.run(user, &format!("logs {}", sweep + 1), "").await.stdout, format!("{TASKS}\n"));
        let mut ran = cluster.lines(&format!("ran-{user}"));
        ran.sort_by_key(|line| line.split(' ').next().unwrap().parse::<usize>().unwrap());
        assert_eq!(ran, Vec::from_iter((1..=TASKS).map(|index| format!("{index} {user} {groups}"))));
    }
    assert_eq!(cluster.run("operator", "allocations -q", "").await.stdout, "");
}

#[tokio::test]
async fn mpirun_starts_its_remote_ranks_without_ssh() {
    if !can_change_user() {
        return;
    }
    let cluster = Cluster::start().await;
    // `mpirun` is a link through the `/etc` that the machines lack.
    let mpirun = fs::canonicalize("/usr/bin/mpirun").unwrap();
    let script = format!("{} sh -c 'echo $OMPI_COMM_WORLD_RANK $ALLOT_NODE $USER'", mpirun.display());
    let printed = cluster.run("bob", "submit --follow --processes 6", &script).await.exits(0).stdout;
    for rank in 0..6 {
        assert!(printed.contains(&format!("{rank} n{} bob\n", rank / 2)), "{printed}");
    }
}
