//! What a job's processes are told of it.

use allotment_client::pb;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::request::Plan;
use super::shape::Shape;
use crate::text::options::Options;
use crate::text::{hostlist, values};
use crate::{CLUSTER, DEFAULT_PARTITION};

/// Begins the tags in which a job keeps Slurm's words for its options.
pub const TAG: &str = "slurm.";
/// Has the context as JSON, since Snakemake removes Slurm's own variables before it calls `srun`.
pub const VARIABLE: &str = "ALLOT_SLURM";

pub type Variables = Vec<(String, String)>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub seconds: u64,
    /// Or else for the steps.
    pub is_for_script: bool,
}

/// A node's name, and its CPUs, tasks and GPUs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Node(pub String, pub u32, pub u32, pub u32);

/// A job that has been submitted with it may start under a later release, so its fields only grow.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Context {
    pub name: String,
    /// If the options name their number.
    pub tasks: Option<u32>,
    /// Each process of its request is one task.
    pub is_by_task: bool,
    pub cpus_per_task: Option<u32>,
    pub gpus_per_task: Option<u32>,
    pub warning: Option<Warning>,
    pub appends: bool,
    // The rest is known once it runs.
    pub job: u32,
    pub index: Option<u32>,
    pub id: u32,
    pub allocation: String,
    pub nodes: Vec<Node>,
    /// The file in which its steps take turns.
    pub slots: String,
    /// Those that follow from its options.
    pub variables: Variables,
}

pub fn named(pairs: impl IntoIterator<Item = (&'static str, Option<String>)>) -> Variables {
    let each = |(names, value): (&str, Option<String>)| {
        Vec::from_iter(names.split(' ').filter_map(|name| Some((format!("SLURM_{name}"), value.clone()?))))
    };
    pairs.into_iter().flat_map(each).collect()
}

pub fn text(value: impl ToString) -> Option<String> {
    Some(value.to_string())
}

impl Context {
    pub(super) fn planned(options: &Options, plan: &Plan, shape: Shape) -> Self {
        let counts = &plan.counts;
        let given = |name| options.get(name).map(str::to_owned);
        let mib = |name| options.get(name).and_then(values::size).map(|bytes| (bytes >> 20).to_string());
        let tasks = Some(shape.tasks).filter(|_| counts.names_tasks());
        let variables = named([
            ("CLUSTER_NAME", text(CLUSTER)),
            ("CPUS_PER_GPU", given("cpus-per-gpu")),
            ("CPUS_PER_TASK", counts.cpus_per_task.and_then(text)),
            ("EXPORT_ENV", given("export").filter(|it| !it.eq_ignore_ascii_case("all"))),
            ("GPUS", given("gpus")),
            ("GPUS_PER_NODE", given("gpus-per-node")),
            ("GPUS_PER_TASK", given("gpus-per-task")),
            ("JOB_ACCOUNT", given("account")),
            ("JOB_DEPENDENCY", given("dependency")),
            ("JOB_NAME", text(&plan.name)),
            ("JOB_PARTITION", text(options.list("partition").first().unwrap_or(&DEFAULT_PARTITION))),
            ("JOB_QOS", text("normal")),
            ("JOB_RESERVATION", given("reservation")),
            ("MEM_PER_CPU", mib("mem-per-cpu")),
            ("MEM_PER_GPU", mib("mem-per-gpu")),
            ("MEM_PER_NODE", mib("mem")),
            ("NTASKS NPROCS", tasks.and_then(text)),
            ("NTASKS_PER_GPU", given("ntasks-per-gpu")),
            ("NTASKS_PER_NODE", given("ntasks-per-node")),
            ("OVERCOMMIT", given("overcommit").and(text(1))),
            ("SUBMIT_DIR", std::env::current_dir().ok().and_then(|it| text(it.display()))),
            ("SUBMIT_HOST", nix::unistd::gethostname().ok().and_then(|it| text(it.display()))),
        ]);
        Self {
            name: plan.name.clone(),
            tasks,
            is_by_task: shape.nodes.is_none(),
            cpus_per_task: counts.cpus_per_task,
            gpus_per_task: counts.gpus_per_task,
            warning: plan.warning,
            appends: options.get("open-mode").is_some_and(|it| it.starts_with(['a', 'A'])),
            variables,
            ..Self::default()
        }
    }

    /// Of the job that this process is in.
    pub fn enclosing() -> Option<Self> {
        let context: Self = serde_json::from_str(&std::env::var(VARIABLE).ok()?).ok()?;
        // A job of `allot submit` may have inherited it.
        std::env::var("ALLOT_JOB").ok().is_none_or(|job| job == context.job.to_string()).then_some(context)
    }

    /// It gets these nodes, each with the processes of its request in place of tasks.
    pub fn place(&mut self, mut nodes: Vec<Node>) {
        let count = nodes.len() as u32;
        for (at, Node(_, cpus, tasks, _)) in (0..).zip(&mut nodes) {
            *cpus = 1.max(*cpus);
            *tasks = match self.tasks {
                _ if self.is_by_task => *tasks,
                Some(all) => all / count + u32::from(at < all % count),
                None => 1.max(*cpus / self.cpus_per_task.unwrap_or(1)),
            };
        }
        self.nodes = nodes;
    }

    pub fn place_in(&mut self, allocation: &pb::Allocation) {
        let by_node = allocation.placements.iter().into_group_map_by(|it| &it.node);
        let node = |name: &String| {
            let sum = |amount: fn(&pb::ResourceAllocated) -> i64| {
                by_node[name].iter().copied().map(amount).sum::<i64>() as u32
            };
            Node(
                name.clone(),
                sum(|it| it.cpu_millis / 1000),
                sum(|it| it.processes.max(1).into()),
                sum(|it| it.gpus.len() as i64),
            )
        };
        self.place(allocation.placements.iter().map(|it| &it.node).unique().map(node).collect());
        self.allocation.clone_from(&allocation.id);
    }

    /// All that a script or the shell of `salloc` gets.
    pub fn take_variables(&mut self) -> Variables {
        let nodes = &self.nodes;
        let mut all = named([
            ("JOB_ID JOBID", text(self.id)),
            ("JOB_NODELIST NODELIST", text(hostlist::compress(nodes.iter().map(|it| &*it.0)))),
            ("JOB_NUM_NODES NNODES", text(nodes.len())),
            ("JOB_CPUS_PER_NODE", text(values::counts(nodes.iter().map(|it| it.1)))),
            ("TASKS_PER_NODE", text(values::counts(nodes.iter().map(|it| it.2)))),
            ("NODE_ALIASES", text("(null)")),
            ("ARRAY_JOB_ID", self.index.and(text(self.job))),
            ("ARRAY_TASK_ID", self.index.and_then(text)),
        ]);
        all.append(&mut self.variables);
        all.push((VARIABLE.to_owned(), self.to_json()));
        all
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("it has no maps")
    }
}
