//! From Slurm's counts of nodes, tasks and CPUs to the amounts of a request.
//!
//! Where an option counts for each node, the request is a gang of one process on each, which holds all of that node's tasks.

use allotment_client::{Gang, Job, Request, pb};
use anyhow::{Context, bail, ensure};

use crate::tell;
use crate::text::options::Options;
use crate::text::{hostlist, values};

/// What the options say, before any is worked out from the others.
#[derive(Default)]
pub struct Counts {
    /// The least and the most.
    pub nodes: Option<(u32, u32)>,
    pub node_list: Vec<String>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    tasks_per_gpu: Option<u32>,
    pub cpus_per_task: Option<u32>,
    pub cpus_per_gpu: Option<u32>,
    least_cpus: Option<u32>,
    pub gpus: Option<u32>,
    pub gpus_per_node: Option<u32>,
    pub gpus_per_task: Option<u32>,
    gpu_model: Option<String>,
    resources: Vec<values::Gres>,
    /// In bytes, as are the next three.
    memory: Option<u64>,
    memory_per_cpu: Option<u64>,
    memory_per_gpu: Option<u64>,
    scratch: Option<u64>,
    is_exclusive: bool,
    overcommits: bool,
    spreads: bool,
}

#[derive(Clone, Copy)]
pub struct Shape {
    /// `None` leaves that to the broker, with a process for each task.
    pub nodes: Option<u32>,
    pub tasks: u32,
}

impl Counts {
    pub fn of(options: &Options) -> anyhow::Result<Self> {
        let node_count = |text: &str| {
            let (least, most) = text.split_once('-').unwrap_or((text, text));
            Some((least.parse().ok()?, most.parse().ok()?))
                .filter(|&(least, most)| 0 < least && least <= most)
        };
        let mut counts = Self {
            nodes: options.read("nodes", node_count)?,
            node_list: node_names(options, if options.has("nodefile") { "nodefile" } else { "nodelist" })?,
            tasks: options.count("ntasks")?,
            tasks_per_node: options.count("ntasks-per-node")?,
            tasks_per_gpu: options.count("ntasks-per-gpu")?,
            cpus_per_task: options.count("cpus-per-task")?,
            cpus_per_gpu: options.count("cpus-per-gpu")?,
            least_cpus: options.count("mincpus")?,
            memory: options.read("mem", values::size)?,
            memory_per_cpu: options.read("mem-per-cpu", values::size)?,
            memory_per_gpu: options.read("mem-per-gpu", values::size)?,
            scratch: options.read("tmp", values::size)?,
            is_exclusive: options.has("exclusive"),
            overcommits: options.has("overcommit"),
            spreads: options.has("spread-job"),
            ..Self::default()
        };
        let (mut gpus_per_node, mut gpus_per_task) =
            (options.read("gpus-per-node", values::gpus)?, options.read("gpus-per-task", values::gpus)?);
        for gres in options.read("gres", values::gres)?.unwrap_or_default() {
            match (&*gres.name, &gres.model) {
                ("gpu", _) if gpus_per_node.as_ref().is_none_or(|it| *it == gres) => {
                    gpus_per_node = Some(gres)
                }
                ("gpu", _) => bail!(
                    "Allotment cannot honour two kinds of GPU in --gres and --gpus-per-node; ask for one"
                ),
                (name, Some(model)) => bail!(
                    "Invalid generic resource (gres) specification: only GPUs have types, and {name} has no {model}"
                ),
                _ => counts.resources.push(gres),
            }
        }
        for tres in options.read("tres-per-task", values::gres)?.unwrap_or_default() {
            match &*tres.name {
                "gpu" => gpus_per_task = Some(tres),
                "cpu" => counts.cpus_per_task = Some(tres.count.try_into().unwrap_or(u32::MAX).max(1)),
                other => bail!("Allotment cannot honour {other} in --tres-per-task; ask for it with --gres"),
            }
        }
        let all = [options.read("gpus", values::gpus)?, gpus_per_node, gpus_per_task];
        counts.gpu_model = all.iter().flatten().find_map(|it| it.model.clone());
        [counts.gpus, counts.gpus_per_node, counts.gpus_per_task] =
            all.map(|it| it.map(|it| it.count.try_into().unwrap_or(u32::MAX)).filter(|&count| count > 0));
        counts.check(options).map(|()| counts)
    }

    fn check(&self, options: &Options) -> anyhow::Result<()> {
        ensure!(
            [self.memory, self.memory_per_cpu, self.memory_per_gpu].iter().flatten().count() <= 1,
            "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive."
        );
        ensure!(
            self.cpus_per_gpu.is_none() || self.cpus_per_task.is_none(),
            "--cpus-per-gpu is mutually exclusive with --cpus-per-task"
        );
        if let Some(kind) = options.get("exclusive").filter(|it| !["", "exclusive"].contains(it)) {
            bail!("Allotment cannot honour --exclusive={kind}; --exclusive alone takes whole nodes");
        }
        Ok(())
    }

    /// In the order in which to try them. Without `--nodes`, a job goes on the fewest nodes that could hold it.
    pub fn shapes(&self) -> anyhow::Result<Box<dyn Iterator<Item = Shape> + '_>> {
        let by_gpus = self.gpus.zip(self.tasks_per_gpu).map(|(gpus, each)| gpus.saturating_mul(each));
        let tasks = self.tasks.or(by_gpus).or_else(|| Some(self.gpus?.div_ceil(self.gpus_per_task?)));
        let listed = self.node_list.len() as u32;
        let is_per_node =
            [self.tasks_per_node, self.least_cpus, self.gpus, self.gpus_per_node].iter().any(Option::is_some)
                || [self.memory, self.scratch].iter().any(|it| it.is_some_and(|bytes| bytes > 0))
                || self.nodes.is_some()
                || self.is_exclusive
                || self.overcommits
                || listed > 0
                || !self.resources.is_empty();
        if let Some(tasks @ 2..) = tasks.filter(|_| !is_per_node) {
            return Ok(Box::new([Shape { nodes: None, tasks }].into_iter()));
        }
        let implied = tasks
            .zip(self.tasks_per_node)
            .or(self.gpus.zip(self.gpus_per_node))
            .map(|(all, each)| all.div_ceil(each));
        let (mut least, mut most) = match (self.nodes, listed, implied) {
            (Some(range), ..) => range,
            (None, 0, Some(nodes)) => (nodes, nodes),
            (None, 0, None) => (1, tasks.or(self.gpus).unwrap_or(1)),
            (None, ..) => (listed, listed),
        };
        if let Some(tasks) = tasks.filter(|&tasks| tasks < most) {
            if tasks < least {
                tell(&format!(
                    "Warning: can't run {tasks} processes on {least} nodes, setting nnodes to {tasks}"
                ));
            }
            (least, most) = (least.min(tasks), tasks);
        }
        ensure!(
            listed == 0 || least <= listed,
            "Allotment cannot honour a --nodelist of fewer nodes than --nodes; list them all"
        );
        least = least.max(implied.unwrap_or(0));
        ensure!(
            least <= most,
            "Requested node configuration is not available: that takes {least} nodes, and --nodes allows {most}"
        );
        // A node's share is the same on all.
        let is_even =
            |nodes: &u32| self.gpus.is_none_or(|gpus| self.gpus_per_node.is_some() || gpus % nodes == 0);
        let mut counts = (least..=most.min(least.saturating_add(4096))).filter(is_even).peekable();
        counts
            .peek()
            .context("Allotment cannot honour --gpus that do not divide by --nodes; use --gpus-per-node")?;
        let per_node = self
            .tasks_per_node
            .or_else(|| Some(self.gpus_per_node?.saturating_mul(self.tasks_per_gpu?)))
            .unwrap_or(1);
        Ok(Box::new(counts.map(move |nodes| Shape {
            nodes: Some(nodes),
            tasks: tasks.unwrap_or(nodes.saturating_mul(per_node)),
        })))
    }

    pub fn names_tasks(&self) -> bool {
        self.tasks.or(self.tasks_per_node).or(self.tasks_per_gpu).is_some()
    }

    pub fn apply(&self, Shape { nodes, tasks }: Shape, mut request: Request) -> anyhow::Result<Request> {
        let processes = nodes.unwrap_or(tasks);
        let own_tasks = tasks.div_ceil(processes);
        let of_tasks = self.gpus_per_task.map(|each| each.saturating_mul(own_tasks));
        let gpus = self.gpus_per_node.or(self.gpus.map(|all| all / processes)).max(of_tasks).unwrap_or(0);
        ensure!(
            gpus > 0
                || (self.cpus_per_gpu.is_none()
                    && self.memory_per_gpu.is_none()
                    && self.tasks_per_gpu.is_none()),
            "Invalid generic resource (gres) specification: an option counts for each GPU, and none asks for one; add --gpus"
        );
        let of_tasks =
            if self.overcommits { 1 } else { own_tasks }.saturating_mul(self.cpus_per_task.unwrap_or(1));
        let cpus = of_tasks
            .max(self.cpus_per_gpu.unwrap_or(0).saturating_mul(gpus))
            .max(self.least_cpus.unwrap_or(0));
        // Where none is named, the tenant may have a number for each GPU.
        if cpus > 1 || self.cpus_per_task.or(self.cpus_per_gpu).is_some() {
            request = request.cpus(cpus);
        }
        if gpus > 0 {
            request = self.gpu_model.iter().fold(request.gpus(gpus), Request::gpu_model);
        }
        let times = |each: Option<u64>, count: u32| each.map(|bytes| bytes.saturating_mul(count.into()));
        let memory = self.memory.or(times(self.memory_per_cpu, cpus)).or(times(self.memory_per_gpu, gpus));
        request = request
            .memory_bytes(memory.unwrap_or(0))
            .scratch_bytes(self.scratch.unwrap_or(0))
            .exclusive(self.is_exclusive);
        request = self.resources.iter().fold(request, |request, it| request.resource(&it.name, it.count));
        let gang = match nodes {
            Some(1) => return Ok(request),
            Some(_) => Gang::new().processes_per_node(1),
            None => Gang::new().layout(if self.spreads { pb::Layout::Spread } else { pb::Layout::Pack }),
        };
        Ok(request.job(Job::new().processes(processes.into())).gang(gang))
    }
}

/// A value with a slash names a file of them.
pub fn node_names(options: &Options, option: &str) -> anyhow::Result<Vec<String>> {
    let text = match options.get(option).unwrap_or_default() {
        path if path.contains('/') || option == "nodefile" => {
            String::from_utf8_lossy(&super::read(path)?).trim_start_matches('\u{feff}').to_owned()
        }
        list => list.to_owned(),
    };
    let lists = text.lines().map(|line| line.split('#').next().unwrap_or_default());
    Ok(itertools::Itertools::unique(hostlist::expand(&Vec::from_iter(lists).join(","))?.into_iter())
        .collect())
}
