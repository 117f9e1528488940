//! `allot agent`: reports this machine to a broker.

use std::path::PathBuf;
use std::time::Duration;

use allotment_agent::{
    Agent, Confine, ConfineOptions, EvaluatorOptions, GpuOptions, JobOptions, Mapping, Options, RunJobs,
    SamplingOptions,
};
use allotment_api::pb;
use allotment_broker::LogFormat;
use allotment_resources::limits::{MAX_CLIENTS_PER_GPU, MAX_GPUS};
use allotment_resources::text::{parse_bandwidth, parse_cpus, parse_size};
use clap::{ValueEnum, value_parser};
use tokio::sync::watch;

use super::join::NodeCredential;
use crate::args::connect::Flags;
use crate::args::flags::{counted, distinct, pair, period, text};
use crate::exit::bad_input;
use crate::process::signals::{self, Hangups};
use crate::process::systemd;

#[derive(clap::Args)]
#[command(
    after_help = "With --json, the log is JSON. SIGHUP reads the credentials again, for the next connection.

Examples:
  allot agent --broker head:7411 --join TOKEN
  allot agent --run-jobs                              # as root, for every user
  allot agent --cpus 30 --memory 120G --label rack=r7 --resource fpga=2
  allot agent --gpus 4 --gpu-model A100 --gpu-memory 80G
  allot agent --gpu-sharing time-sharing --max-clients-per-gpu 8 --share-gpu 0=off
  allot agent --share-gpu 3=mps:4
  allot agent --ephemeral --scratch-dir /mnt/local    # a cloud VM"
)]
pub struct Args {
    #[command(flatten, next_help_heading = "This machine")]
    node: NodeArgs,
    #[command(flatten)]
    confine: ConfineArgs,
    /// Get the node a certificate with this join token, unless it has one that the broker accepts. Prefer
    /// the variable, which `ps` does not show
    #[arg(long, env = "ALLOT_JOIN_TOKEN", hide_env_values = true, value_name = "TOKEN", conflicts_with_all = ["token_file", "tls_cert"])]
    join: Option<String>,
    #[command(flatten)]
    client: Flags,
}

// A hyphen is let through to the amounts' parsers, which say what is wrong with a negative one.
#[derive(clap::Args)]
pub struct NodeArgs {
    /// The node's name, unique in the cluster [default: the host name, as it was at the agent's first start]
    #[arg(long)]
    name: Option<String>,
    /// Where the node's identity is kept. Agents with different names may share it [default:
    /// ~/.local/state/allotment/agent]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Have the node removed when its agent stops, or when it has been lost for a while
    #[arg(long)]
    ephemeral: bool,
    /// Run jobs: every user's if the agent is root, and otherwise its own user's [default: none; `up` runs its own user's]
    #[arg(long)]
    run_jobs: bool,
    /// Also run root's jobs
    #[arg(long)]
    allow_root_jobs: bool,
    /// How much the logs of jobs may take together, under --state-dir [default: 4G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    keep_logs: Option<u64>,
    /// Where launchers reach the node [default: the address of the default route's interface, or else
    /// the host name]
    #[arg(long, value_name = "HOST", value_parser = text)]
    address: Option<String>,
    /// CPUs to offer, such as 16 or 0.5. A CPU is a hardware thread [default: those that the affinity and the
    /// cgroup allow, less isolated ones]
    #[arg(long, value_name = "N", value_parser = parse_cpus, allow_hyphen_values = true)]
    cpus: Option<u64>,
    /// Memory to offer, such as 64G [default: the host's, less huge pages and a part for the system, within
    /// the cgroup's limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// Scratch space to offer, such as 500G [default: about 95% of the free space under --scratch-dir]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    scratch: Option<u64>,
    /// Where scratch is measured and, on a node that confines, made. The size of a tmpfs comes off the memory
    /// [default: the temporary directory, unless that is a tmpfs]
    #[arg(long, value_name = "DIR")]
    scratch_dir: Option<PathBuf>,
    /// Bandwidth to offer, such as 10Gbps [default: the speed of the hardware under the default route, or
    /// else 0]
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth, allow_hyphen_values = true)]
    bandwidth: Option<u64>,
    /// Speed beside the reference node; higher is faster [default: 1.0]
    #[arg(long, value_name = "X", value_parser = performance, allow_hyphen_values = true)]
    performance: Option<f64>,
    /// An image that requests may ask for. Repeat it for more
    #[arg(long)]
    image: Vec<String>,
    /// A label that requests may select on. Repeat it for more
    #[arg(long, value_name = "K=V", value_parser = pair)]
    label: Vec<(String, String)>,
    /// A named counted resource, such as fpga=2. Repeat it for more
    #[arg(long, value_name = "NAME=N", value_parser = counted)]
    resource: Vec<(String, u64)>,
    /// Offer GPUs 0 to N-1. Where CUDA_VISIBLE_DEVICES is set, exactly its devices are offered, unless N is 0
    /// [default: all that NVML finds]
    #[arg(long, value_name = "N", allow_hyphen_values = true, value_parser = cards)]
    gpus: Option<u16>,
    /// The GPUs' model, such as A100 [default: the short form of each one's product name]
    #[arg(long, value_name = "MODEL", value_parser = text)]
    gpu_model: Option<String>,
    /// The memory of each GPU, such as 80G [default: what NVML says; where it is unknown, no request for
    /// GPU memory is granted]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    gpu_memory: Option<u64>,
    /// Let each GPU be granted in parts
    #[arg(long, value_name = "HOW", ignore_case = true, requires = "max_clients_per_gpu")]
    gpu_sharing: Option<Sharing>,
    /// How many holders may share one GPU, up to 1000
    #[arg(long, value_name = "N", requires = "gpu_sharing", allow_hyphen_values = true, value_parser = value_parser!(i32).range(1..=MAX_CLIENTS_PER_GPU as i64))]
    max_clients_per_gpu: Option<i32>,
    /// Share one GPU, named by index or UUID, in its own way: 0=mps:4, 1=time-sharing:8 or GPU-5f2c=off.
    /// Repeat it for more
    #[arg(long, value_name = "GPU=HOW:N", value_parser = card_sharing)]
    share_gpu: Vec<(String, pb::GpuSharingConfig)>,
    /// A device file of one GPU, for where NVML does not tell: 0=/dev/dri/renderD128. Repeat it for more [default:
    /// NVIDIA's]
    #[arg(long, value_name = "GPU=PATH", value_parser = pair)]
    gpu_device: Vec<(String, String)>,
    /// NVIDIA's management library [default: libnvidia-ml.so.1, wherever the loader finds it]
    #[arg(long, value_name = "PATH", value_parser = library)]
    nvml_library: Option<PathBuf>,
    /// Detect no GPUs, and offer only those of --gpus or CUDA_VISIBLE_DEVICES
    #[arg(long, conflicts_with = "nvml_library")]
    no_nvml: bool,
    /// The time between probes of the GPUs [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    gpu_probe_period: Option<Duration>,
    /// How long a GPU may take to answer a probe before it counts as unhealthy [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    gpu_probe_timeout: Option<Duration>,
    /// A program that may use a GPU without a grant, beside display servers and NVIDIA's daemons. Repeat it
    /// for more
    #[arg(long, value_name = "NAME", value_parser = program, conflicts_with = "no_sampling")]
    gpu_ignore_process: Vec<String>,
    /// Measure no allocation's usage, and look for no process that uses a GPU without a grant
    #[arg(long)]
    no_sampling: bool,
    /// Run COMMAND for custom profiler rules that name IMAGE. Repeat it for more
    #[arg(long, value_name = "IMAGE=COMMAND")]
    evaluator: Vec<Mapping>,
    /// How long an evaluator may take to read or to exit before it counts as hung, up to 12s [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = period)]
    evaluator_timeout: Option<Duration>,
}

/// Apart from [`NodeArgs`], with which `up --demo` does not go, since a variable may set these.
#[derive(clap::Args)]
pub struct ConfineArgs {
    /// Hold work to its grant, in a cgroup for each allocation
    #[arg(long, env = "ALLOT_CONFINE", value_name = "WHEN", ignore_case = true, default_value = "auto")]
    confine: When,
    /// The delegated cgroup to do that in, such as /sys/fs/cgroup/allot-work.service [default: that of the agent's unit, if it
    /// has Delegate=yes; `up` otherwise asks systemd for one]
    #[arg(long, env = "ALLOT_CGROUP", value_name = "DIR")]
    cgroup: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum When {
    /// If the agent has a delegated cgroup
    Auto,
    /// Refuse to start without one
    On,
    /// Never
    Off,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Sharing {
    /// Holders take turns. Nothing isolates their memory or their faults
    #[value(alias = "time_sharing")]
    TimeSharing,
    /// NVIDIA's Multi-Process Service limits each holder's threads and memory
    Mps,
}

impl Sharing {
    fn among(self, clients: i32) -> pb::GpuSharingConfig {
        let strategy = match self {
            Self::TimeSharing => pb::GpuSharingStrategy::TimeSharing,
            Self::Mps => pb::GpuSharingStrategy::Mps,
        };
        pb::GpuSharingConfig { gpu_sharing_strategy: strategy.into(), max_shared_clients_per_gpu: clients }
    }
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    crate::process::logging::init(if args.client.json { LogFormat::Json } else { LogFormat::Text });
    let mut agent = prepare(args.node, args.confine, false)?;
    let (shutdown, mut hangups) = (signals::shutdown()?, Hangups::catch()?);
    let credential = NodeCredential::new(args.client.settings(), &agent);
    let (latest, brokers) = watch::channel(credential.brokers()?);
    agent.announce(&brokers.borrow());
    // A broker that is down is no reason for the machine's boot to wait.
    systemd::ready();
    if let Some(token) = args.join.as_deref().filter(|token| !token.is_empty()) {
        let Some(joined) = shutdown.run_until_cancelled(credential.join(token)).await else {
            return Ok(());
        };
        joined?;
        latest.send_replace(credential.brokers()?);
    }
    let stopping = shutdown.clone();
    tokio::spawn(async move {
        while hangups.next(&stopping).await.is_some() {
            systemd::reloading(async {
                credential.brokers().map(|brokers| latest.send_replace(brokers)).map(|_| Vec::new())
            })
            .await;
        }
    });
    agent.run(brokers, shutdown).await.map_err(failure)
}

/// Detects the machine and claims the node's identity.
pub fn prepare(args: NodeArgs, confine: ConfineArgs, has_own_broker: bool) -> anyhow::Result<Agent> {
    let sharing = args.gpu_sharing.zip(args.max_clients_per_gpu).map(|(how, clients)| how.among(clients));
    distinct("--share-gpu", args.share_gpu.clone())?;
    let options = Options {
        name: args.name,
        state_dir: args.state_dir.map_or_else(crate::process::dirs::state_dir, Ok)?,
        ephemeral: args.ephemeral,
        has_own_broker,
        address: args.address,
        cpu_millis: args.cpus,
        memory_bytes: args.memory,
        scratch_bytes: args.scratch,
        scratch_dir: args.scratch_dir,
        bandwidth_mbps: args.bandwidth,
        performance: args.performance,
        images: args.image,
        labels: distinct("--label", args.label)?,
        resources: distinct("--resource", args.resource)?,
        gpus: GpuOptions {
            count: args.gpus,
            visible: std::env::var_os("CUDA_VISIBLE_DEVICES").map(|list| list.to_string_lossy().into_owned()),
            model: args.gpu_model,
            memory_bytes: args.gpu_memory,
            sharing,
            card_sharing: args.share_gpu,
            files: args.gpu_device.into_iter().map(|(gpu, path)| (gpu, path.into())).collect(),
            nvml_library: args.nvml_library,
            no_nvml: args.no_nvml,
            probe_period: args.gpu_probe_period,
            probe_timeout: args.gpu_probe_timeout,
        },
        confine: ConfineOptions {
            mode: match confine.confine {
                When::Auto => Confine::Auto,
                When::On => Confine::On,
                When::Off => Confine::Off,
            },
            cgroup: confine.cgroup,
            asks_systemd: has_own_broker,
        },
        jobs: JobOptions {
            run: match (args.run_jobs, has_own_broker || args.allow_root_jobs) {
                (true, _) => RunJobs::All,
                (_, true) => RunJobs::OwnUsers,
                _ => RunJobs::None,
            },
            allows_root: args.allow_root_jobs,
            log_bytes: args.keep_logs,
        },
        sampling: SamplingOptions { off: args.no_sampling, gpu_daemons: args.gpu_ignore_process },
        evaluators: EvaluatorOptions { mappings: args.evaluator, timeout: args.evaluator_timeout },
    };
    Agent::new(options).map_err(failure)
}

fn failure(error: allotment_agent::Error) -> anyhow::Error {
    if error.is_bad_input() { bad_input(error) } else { error.into() }
}

fn performance(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or("expected a number above 0, such as 1.5")
}

fn card_sharing(text: &str) -> Result<(String, pb::GpuSharingConfig), String> {
    let config = |how: &str| match how.split_once(':') {
        None => how.eq_ignore_ascii_case("off").then(pb::GpuSharingConfig::default),
        Some((how, clients)) => {
            let clients =
                clients.trim().parse().ok().filter(|n| (1..=MAX_CLIENTS_PER_GPU as i32).contains(n));
            Some(Sharing::from_str(how.trim(), true).ok()?.among(clients?))
        }
    };
    let parsed =
        text.split_once('=').and_then(|(gpu, how)| Some((gpu.trim().to_owned(), config(how.trim())?)));
    parsed.ok_or_else(|| {
        format!("expected GPU=mps:N, GPU=time-sharing:N or GPU=off, with 1 to {MAX_CLIENTS_PER_GPU} clients")
    })
}

/// Absolute, because the loader would search for a bare name instead of opening it.
fn library(text: &str) -> Result<PathBuf, &'static str> {
    let path = std::path::absolute(text).ok().filter(|path| path.is_file());
    path.ok_or("there is no such file; give the path of libnvidia-ml.so.1")
}

fn program(text: &str) -> Result<String, &'static str> {
    let name = Some(text.trim()).filter(|name| !name.is_empty() && !name.contains('/'));
    name.map(str::to_owned).ok_or("expected a program's name without its directory, such as Xorg")
}

fn cards(text: &str) -> Result<u16, String> {
    let count = text.trim().parse().ok().filter(|count| usize::from(*count) <= MAX_GPUS);
    count.ok_or_else(|| {
        format!("expected 0 to {MAX_GPUS} whole cards; --gpu-sharing lets them be granted in parts")
    })
}
