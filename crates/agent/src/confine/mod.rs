//! Holds work to its grant, in a cgroup for each allocation. The limits are the kernel's, so they last without the agent.

mod cgroup;
mod cores;
mod counters;
mod delegation;
mod devices;
mod limits;
pub(crate) mod scratch;
mod socket;
mod stream;
mod tree;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use allotment_api::pb;
use allotment_client::Channel;
use allotment_resources::COMPANION_CPU;
use allotment_supervisor::confinement::{Enforced, LABEL_PREFIX, SOCKET_LABEL, USER_LABEL};
use anyhow::ensure;
use backon::{BackoffBuilder, ExponentialBuilder};
use parking_lot::Mutex;
use tokio::net::UnixListener;
use tokio::sync::{RwLock, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

pub use self::cgroup::Cgroup;
pub use self::counters::Counters;
use self::delegation::Delegation;
use self::limits::Grant;
use self::scratch::Scratch;
use self::tree::Tree;
use crate::gpu::{SharedWiring, Wiring};
use crate::{Error, Options};

/// Between looks at the node's capacity and cards, and at least between measurements of scratch.
const PERIOD: Duration = Duration::from_secs(2);
/// Measuring scratch takes one part in this many of the time, at most.
const SCRATCH_TIME_PART: u32 = 50;
/// How the names of evaluators' cgroups begin. They end with their agent.
const EVALUATOR: &str = "evaluator-";

/// Whether a node is to confine.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Confine {
    /// If it can.
    Auto,
    On,
    #[default]
    Off,
}

/// What the operator says about confinement.
#[derive(Debug, Clone, Default)]
pub struct ConfineOptions {
    pub mode: Confine,
    /// A delegated one. Defaults to that of the agent's own unit.
    pub cgroup: Option<PathBuf>,
    /// Without either, it has systemd start a unit that has one.
    pub asks_systemd: bool,
}

pub struct Confinement {
    node: String,
    delegation: Delegation,
    tree: Mutex<Tree>,
    socket: PathBuf,
    listener: Mutex<Option<std::os::unix::net::UnixListener>>,
    wiring: SharedWiring,
    /// That on which a broker has accepted the node.
    pub connections: watch::Sender<Option<Channel>>,
    /// Read while the work of an allocation that has ended is being killed.
    clearing: RwLock<()>,
    scratch_used: Mutex<HashMap<PathBuf, u64>>,
}

impl std::fmt::Debug for Confinement {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.delegation.fmt(formatter)
    }
}

/// For an agent that fails before it runs.
impl Drop for Confinement {
    fn drop(&mut self) {
        self.stop();
    }
}

/// For the sampler.
pub struct Confined {
    pub cgroup: Cgroup,
    pub is_populated: bool,
    pub scratch_bytes: Option<u64>,
}

impl Confinement {
    /// `None` if the node does not confine. Otherwise `report` gets the labels that say what it enforces. It blocks.
    pub fn start(
        options: &Options,
        tag: &str,
        wiring: SharedWiring,
        report: &mut pb::NodeCapacity,
    ) -> Result<Option<Arc<Self>>, Error> {
        let start = || -> anyhow::Result<_> {
            let delegation = Delegation::claim(&options.confine, tag)?;
            let dir = std::path::absolute(options.scratch_dir.clone().unwrap_or_else(std::env::temp_dir))?;
            let tree = Tree::adopt(
                &delegation.root,
                &delegation.controllers,
                Scratch { dir, prefix: format!("allot-{tag}-") },
            )?;
            let (listener, socket) = socket::bind(tag)?;
            Ok(Self {
                node: report.name.clone(),
                delegation,
                tree: tree.into(),
                socket,
                listener: Some(listener).into(),
                wiring,
                connections: watch::Sender::new(None),
                clearing: RwLock::default(),
                scratch_used: Mutex::default(),
            })
        };
        let confinement = match (options.confine.mode, (options.confine.mode != Confine::Off).then(start)) {
            (_, None) => return Ok(None),
            (Confine::On, Some(Err(cause))) => return Err(Error::CannotConfine(format!("{cause:#}"))),
            (_, Some(Err(cause))) => {
                tracing::info!("work on this node is not held to its grant: {cause:#}");
                return Ok(None);
            }
            (_, Some(Ok(confinement))) => confinement,
        };
        report.labels.extend(confinement.follow_node(&mut confinement.tree.lock(), report));
        tracing::info!("this node enforces {}", Enforced::describe(&report.labels));
        for lacking in Enforced::ALL.into_iter().filter(|it| !it.is_in(&report.labels)) {
            tracing::info!("it does not enforce {}: {}", lacking.word(), confinement.why_not(lacking));
        }
        Ok(Some(confinement.into()))
    }

    fn why_not(&self, lacking: Enforced) -> &'static str {
        match lacking {
            Enforced::Devices if self.tree.lock().wiring.is_some() => {
                "a GPU's device file is not known; give --gpu-device"
            }
            Enforced::Devices => "device rules take root, or CAP_BPF and CAP_NET_ADMIN",
            Enforced::Pin => {
                "pinning takes the cpuset controller, which systemd gives only to system services"
            }
            _ => "that controller is not delegated to it",
        }
    }

    /// Takes on the node's capacity and cards, and gives its labels.
    fn follow_node(&self, tree: &mut Tree, report: &pb::NodeCapacity) -> BTreeMap<String, String> {
        let offered = (report.cpu_millis().unsigned_abs(), (report.memory_gb * f64::from(1 << 30)) as u64);
        let wiring = tree.wiring.as_ref().map(|_| self.wiring.lock().clone());
        if ((tree.node.cpu_millis, tree.node.memory), &tree.wiring) != (offered, &wiring) {
            ((tree.node.cpu_millis, tree.node.memory), tree.wiring) = (offered, wiring);
            tree.apply().unwrap_or_else(|error| tracing::warn!("cannot set a limit: {error}"));
        }
        let has = |controller| self.delegation.controllers.contains(&controller);
        let enforced = Enforced::ALL.into_iter().filter(|it| match it {
            Enforced::Memory | Enforced::Scratch => true,
            Enforced::Cpu => has("cpu"),
            Enforced::Processes => has("pids"),
            Enforced::Pin => tree.can_pin(),
            Enforced::Devices => tree.wiring.as_ref().is_some_and(Wiring::is_known),
        });
        let user = (!self.delegation.is_privileged)
            .then(|| (USER_LABEL.to_owned(), allotment_client::LOGIN.clone()));
        let socket = (SOCKET_LABEL.to_owned(), self.socket.display().to_string());
        enforced.map(|it| (it.label(), "yes".to_owned())).chain(user).chain([socket]).collect()
    }

    /// Until it is dropped.
    pub async fn run(self: Arc<Self>, report: watch::Sender<pb::NodeCapacity>) {
        let listener = self.listener.lock().take().map(UnixListener::from_std);
        let listener = listener.expect("it runs once").expect("a listener can be polled");
        let this = self.clone();
        let adopt = move |tree: &mut Tree| {
            for (id, member) in &tree.members {
                if id.starts_with(EVALUATOR) {
                    drop(EvaluatorCgroup { confinement: this.clone(), id: id.clone() });
                } else if let Err(error) = stream::follow(&this, member, None) {
                    tracing::error!("cannot follow {id}: {error}");
                }
            }
            // A reboot ends the cgroups, and leaves their scratch.
            let is_kept = |dir: &PathBuf| {
                tree.members.values().any(|it| it.record.scratch.values().any(|it| it == dir))
            };
            tree.scratch.all().into_iter().filter(|dir| !is_kept(dir)).collect()
        };
        let left = self.with_tree(adopt).await;
        tokio::join!(
            socket::serve(self.clone(), listener),
            remove_scratch(left),
            self.keep_current(report),
            self.measure_scratch()
        );
    }

    async fn keep_current(self: &Arc<Self>, report: watch::Sender<pb::NodeCapacity>) {
        let (mut reports, mut last) = (report.subscribe(), None);
        while reports.changed().await.is_ok() {
            let (this, latest) = (self.clone(), reports.borrow_and_update().clone());
            let labels = self.with_tree(move |tree| this.follow_node(tree, &latest)).await;
            if last.replace(labels.clone()).as_ref() != Some(&labels) {
                report.send_modify(|report| {
                    crate::report::relabel(report, LABEL_PREFIX, labels, &BTreeMap::new())
                });
            }
        }
    }

    async fn measure_scratch(self: &Arc<Self>) {
        loop {
            let all = |tree: &mut Tree| {
                Vec::from_iter(tree.members.values().flat_map(|it| it.record.scratch.values().cloned()))
            };
            let (dirs, began) = (self.with_tree(all).await, Instant::now());
            let measure = move || if dirs.is_empty() { HashMap::new() } else { scratch::measure(&dirs) };
            *self.scratch_used.lock() = spawn_blocking(measure).await.unwrap_or_default();
            sleep(PERIOD.max(began.elapsed() * SCRATCH_TIME_PART)).await;
        }
    }

    /// For an agent that stops. Work that is left stays confined, and the next agent adopts it.
    pub fn stop(&self) {
        _ = std::fs::remove_file(&self.socket);
        if self.tree.lock().members.keys().all(|id| id.starts_with(EVALUATOR)) {
            self.delegation.give_up();
        }
    }

    /// Away from the thread that sends the heartbeats.
    async fn with_tree<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Tree) -> T + Send + 'static,
    ) -> T {
        let this = self.clone();
        match spawn_blocking(move || work(&mut this.tree.lock())).await.map_err(|it| it.try_into_panic()) {
            Ok(done) => done,
            Err(Ok(panic)) => std::panic::resume_unwind(panic),
            // The agent is exiting.
            Err(Err(_)) => std::future::pending().await,
        }
    }

    /// Moves a process, which must be of `user` if that is given.
    async fn attach(self: &Arc<Self>, pid: i32, user: Option<u32>, leaf: Cgroup) -> anyhow::Result<()> {
        let this = self.clone();
        let attach = move || {
            let owner = procfs::process::Process::new(pid).and_then(|it| it.status()).map(|it| it.ruid).ok();
            ensure!(
                owner.is_some() && user.is_none_or(|it| it == 0 || Some(it) == owner),
                "you have no process {pid}"
            );
            this.delegation.attach(pid, &leaf)?;
            let has_memory = this.tree.lock().around(&leaf).any(|it| it.record.grant.memory > 0);
            // If the whole machine runs out, work with no grant goes first. No work inherits a protection.
            _ = std::fs::write(format!("/proc/{pid}/oom_score_adj"), if has_memory { "0" } else { "1000" });
            Ok(())
        };
        spawn_blocking(attach).await?
    }

    /// Kills what is left of an allocation that has ended, and removes its cgroup and its scratch.
    pub async fn clear(self: &Arc<Self>, id: &str) {
        let clearing = self.clearing.read().await;
        let scratch = loop {
            let (id, same) = (id.to_owned(), id.to_owned());
            let Some(cgroup) = self.with_tree(move |tree| Some(tree.members.get(&id)?.cgroup.clone())).await
            else {
                return;
            };
            cgroup.kill();
            await_empty(&cgroup).await;
            match self.with_tree(move |tree| tree.remove(&same)).await {
                Ok(scratch) => break scratch,
                // A process has entered meanwhile.
                Err(error) if error.kind() == std::io::ErrorKind::ResourceBusy => sleep(PERIOD / 20).await,
                Err(error) => return tracing::error!("cannot remove a cgroup: {error}"),
            }
        };
        drop(clearing);
        remove_scratch(scratch).await;
    }

    /// Moves a custom evaluator into a cgroup with its companion's share.
    pub async fn confine_evaluator(self: &Arc<Self>, pid: i32) -> anyhow::Result<EvaluatorCgroup> {
        let id = format!("{EVALUATOR}{:016x}", rand::random::<u64>());
        let cgroup = EvaluatorCgroup { confinement: self.clone(), id: id.clone() };
        let add = move |tree: &mut Tree| {
            let leaf = tree
                .add(&id, Grant { cpu_millis: COMPANION_CPU, ..Grant::default() }, None)?
                .leaf(0, "evaluator");
            tree.apply().and_then(|()| leaf.create()).map(|()| leaf)
        };
        self.attach(pid, None, self.with_tree(add).await?).await.map(|()| cgroup)
    }

    /// By allocation. It blocks.
    pub fn confined(&self) -> HashMap<String, Confined> {
        let (tree, used) = (self.tree.lock(), self.scratch_used.lock());
        let of = |(id, member): (&String, &tree::Member)| {
            let sizes = member.record.scratch.values().filter_map(|dir| used.get(dir).copied());
            (
                id.clone(),
                Confined {
                    cgroup: member.cgroup.clone(),
                    is_populated: member.is_populated.load(Relaxed),
                    scratch_bytes: sizes.reduce(u64::saturating_add),
                },
            )
        };
        tree.members.iter().filter(|(id, _)| !id.starts_with(EVALUATOR)).map(of).collect()
    }

    /// Those whose cgroups hold the process, the innermost first. It blocks.
    pub fn allocations_of(&self, pid: i32) -> Vec<String> {
        let cgroup = Cgroup::of_process(pid).ok();
        cgroup
            .iter()
            .flat_map(|it| Vec::from_iter(self.tree.lock().around(it).map(|it| it.cgroup.name().to_owned())))
            .collect()
    }
}

/// Dropping it kills whatever is in it.
pub struct EvaluatorCgroup {
    confinement: Arc<Confinement>,
    id: String,
}

impl Drop for EvaluatorCgroup {
    fn drop(&mut self) {
        let (confinement, id) = (self.confinement.clone(), std::mem::take(&mut self.id));
        tokio::spawn(async move { confinement.clear(&id).await });
    }
}

/// However long that takes: a process that is stuck in the kernel still holds its resources.
async fn await_empty(cgroup: &Cgroup) {
    let pauses =
        ExponentialBuilder::new().with_min_delay(Duration::from_millis(1)).with_max_delay(PERIOD / 10);
    for pause in pauses.without_max_times().build().take_while(|_| cgroup.is_populated()) {
        sleep(pause).await;
    }
}

async fn remove_scratch(dirs: Vec<PathBuf>) {
    if !dirs.is_empty() {
        _ = spawn_blocking(move || dirs.iter().for_each(|dir| scratch::remove(dir))).await;
    }
}
