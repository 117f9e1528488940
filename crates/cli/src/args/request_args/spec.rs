//! The flags that describe a request, which are also the keys of a request file.

use std::{collections::BTreeMap, time::Duration};

use allotment_client::pb::ProfilerRuleConfiguration;
use allotment_resources::{
    Scaled,
    text::{TextError, parse_bandwidth, parse_cpus, parse_gpus, parse_size},
};

use super::rules;
use crate::args::flags;

const AMOUNTS: &str = "Amounts (in a gang, for each process)";
const GANG: &str = "Gangs";
const PLACE: &str = "Choice of node";
pub const TERMS: &str = "Terms";

// `allow_hyphen_values` lets `-1G` reach its parser, which names the fault better than "unknown flag".
#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
pub struct Spec {
    /// Cores, such as 4, 0.5 or 500m; or a range, such as 2-8, to get as many as are free [default: 1]
    #[arg(long, value_name = "N", value_parser = cpus, allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub cpus: Option<Cpus>,

    /// Memory, such as 512MiB or 16G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub memory: Option<u64>,

    /// Scratch disk, such as 100G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub scratch: Option<u64>,

    /// Network bandwidth, such as 500Mbps or 10Gbps
    #[arg(long, value_name = "RATE", value_parser = parse_bandwidth)]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub bandwidth: Option<u64>,

    /// Whole GPUs, such as 2; or a fraction of one shared card, such as 0.25
    #[arg(long, value_name = "N", value_parser = gpus, allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub gpus: Option<Gpus>,

    /// This many of one shared card's shares
    #[arg(long, value_name = "N", value_parser = flags::small_positive, conflicts_with_all = ["gpus", "gpu_memory"])]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub gpu_shares: Option<u32>,

    /// With whole --gpus, the least memory of each card; alone, this much of one shared card
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub gpu_memory: Option<u64>,

    /// A counted resource of the node, such as fpga=1; repeatable
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted, help_heading = AMOUNTS)]
    pub resource: Vec<(String, u64)>,

    /// A count from a cluster-wide pool, such as matlab=2; repeatable. Pools alone take no node
    #[arg(long, value_name = "NAME=N", value_parser = flags::counted, help_heading = AMOUNTS)]
    pub pool: Vec<(String, u64)>,

    /// Take the GPUs that this process of yours is using without a grant
    #[arg(long, value_name = "PID", value_parser = flags::small_positive)]
    #[arg(allow_hyphen_values = true, help_heading = AMOUNTS)]
    pub claim: Option<u32>,

    /// Take the whole of an empty node; the amounts are then the least it must have
    #[arg(long, help_heading = AMOUNTS)]
    pub exclusive: bool,

    /// Ask for this many whole processes, on one node or many. The amounts are then those of each process
    #[arg(long, value_name = "N", value_parser = processes, allow_hyphen_values = true, help_heading = GANG)]
    pub processes: Option<Scaled<u64>>,

    /// Threads of each process; each takes a CPU [default: 1]
    #[arg(long, value_name = "N", value_parser = flags::positive)]
    #[arg(allow_hyphen_values = true, help_heading = GANG)]
    pub threads_per_process: Option<u64>,

    /// Whole GPUs for each process
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true, help_heading = GANG)]
    pub gpus_per_process: Option<u64>,

    /// Memory for each thread, unless --gpus-per-process is given
    #[arg(long, value_name = "SIZE", value_parser = mebibytes, allow_hyphen_values = true, help_heading = GANG)]
    pub memory_per_cpu: Option<u64>,

    /// Memory for each GPU
    #[arg(long, value_name = "SIZE", value_parser = mebibytes, allow_hyphen_values = true, help_heading = GANG)]
    pub memory_per_gpu: Option<u64>,

    /// Spread the processes evenly over the nodes [default: pack them on few]
    #[arg(long, help_heading = GANG)]
    pub spread: bool,

    /// Put this many processes on each node, and the remainder on one more
    #[arg(long, value_name = "N", value_parser = flags::small_positive)]
    #[arg(allow_hyphen_values = true, help_heading = GANG)]
    pub processes_per_node: Option<u32>,

    /// Keep to nodes that have one value of this label, such as rack
    #[arg(long, value_name = "LABEL", value_parser = flags::text, help_heading = GANG)]
    pub within: Option<String>,

    /// What a file's per_directory amounts multiply by [default: 1]
    #[arg(long, value_name = "N", value_parser = flags::positive)]
    #[arg(allow_hyphen_values = true, help_heading = GANG)]
    pub directories: Option<u64>,

    /// Only nodes whose labels match, such as 'zone=a and not spot'; repeat for all of several
    #[arg(long, value_name = "SELECTOR", value_parser = flags::selector, help_heading = PLACE)]
    pub select: Vec<String>,

    /// Only this node; repeat for any of several
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = PLACE)]
    pub node: Vec<String>,

    /// Only nodes that hold work to its memory, its share of the CPUs and a number of processes
    #[arg(long, help_heading = PLACE)]
    pub confined: bool,

    /// Try this node first, and then any other; repeatable, in order
    #[arg(long, value_name = "NODE", value_parser = flags::text, help_heading = PLACE)]
    pub prefer: Vec<String>,

    /// Only GPUs of this model, or of any in a list such as A100,H100
    #[arg(long, value_name = "MODEL", value_parser = flags::text, value_delimiter = ',', help_heading = PLACE)]
    pub gpu_model: Vec<String>,

    /// Only nodes that list this image
    #[arg(long, value_parser = flags::text, help_heading = PLACE)]
    pub image: Option<String>,

    /// Only nodes at least this fast, where 1.0 is the reference node
    #[arg(long, value_name = "X", value_parser = performance, allow_hyphen_values = true, help_heading = PLACE)]
    pub min_performance: Option<f64>,

    /// Take a lease, which ends unless it is renewed within this time, such as 60s
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    pub ttl: Option<Duration>,

    /// End the grant after this long, such as 1h30m or 2-12:00:00
    #[arg(long, value_name = "DURATION", value_parser = walltime)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    pub walltime: Option<Scaled<Duration>>,

    /// Make the command safe to repeat: the same key gives the same allocation
    #[arg(long, value_parser = flags::text, help_heading = TERMS)]
    pub key: Option<String>,

    /// A tag for listings and watches to filter on; repeatable
    #[arg(long, value_name = "K=V", value_parser = flags::pair, help_heading = TERMS)]
    pub tag: Vec<(String, String)>,

    /// Whose request this is [default: default]
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = TERMS)]
    pub tenant: Option<String>,

    /// Who asks [default: your login name]
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = TERMS)]
    pub user: Option<String>,

    /// The higher goes first in the queue [default: 0]
    #[arg(long, value_name = "N", allow_hyphen_values = true, help_heading = TERMS)]
    pub priority: Option<i32>,

    /// If it cannot start now, wait in the queue: for as long as it takes, or as in --wait=10m
    #[arg(long, value_name = "DURATION", value_parser = wait, num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", help_heading = TERMS)]
    pub wait: Option<Wait>,

    /// Wait, even if no registered node could serve it
    #[arg(long, help_heading = TERMS)]
    pub wait_for_nodes: bool,

    /// Let it be stopped, with notice, for a waiting request of a higher priority. It needs a lease
    #[arg(long, help_heading = TERMS)]
    pub preemptible: bool,

    /// Take from this booking, and end with it at the latest
    #[arg(long, value_name = "NAME", value_parser = flags::text, help_heading = TERMS)]
    pub booking: Option<String>,

    /// Give the work this long from SIGTERM to SIGKILL when it is stopped, within the broker's limit [default: 5s]
    #[arg(long, value_name = "DURATION", value_parser = flags::period)]
    #[arg(allow_hyphen_values = true, help_heading = TERMS)]
    pub grace: Option<Duration>,

    /// A built-in rule to judge the usage, such as OverRequested or IdleAllocation:patience=600; repeatable
    #[arg(long, value_name = "NAME[:K=V,…]", value_parser = rules::builtin, help_heading = TERMS)]
    pub rule: Vec<ProfilerRuleConfiguration>,

    #[arg(skip)]
    pub profiler_rules: Vec<ProfilerRuleConfiguration>,

    #[arg(skip)]
    pub parts: Vec<Spec>,

    /// By field: the file, line and key of each value that no flag gave.
    #[arg(skip)]
    pub origins: BTreeMap<String, String>,
}

/// In thousandths of a core.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cpus {
    Exactly(u64),
    Range(u64, u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gpus {
    None,
    Cards(u32),
    Thousandths(u32),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Wait {
    No,
    /// With its timeout.
    Yes(Option<Duration>),
}

impl Spec {
    /// Takes from `other` whatever this does not set. Named counts and tags are taken name by name.
    pub fn fill(&mut self, mut other: Self) {
        macro_rules! fill {
            ($($field:ident),*; $($pairs:ident),*) => {
                $(if is_unset(&self.$field) && !is_unset(&other.$field) {
                    self.$field = other.$field;
                    self.origins.extend(other.origins.remove_entry(stringify!($field)));
                })*
                $(if self.$pairs.is_empty() {
                    self.origins.extend(other.origins.remove_entry(stringify!($pairs)));
                }
                other.$pairs.retain(|(name, _)| self.$pairs.iter().all(|(ours, _)| ours != name));
                self.$pairs.append(&mut other.$pairs);)*
            };
        }
        fill!(
            cpus, memory, scratch, bandwidth, gpus, gpu_shares, gpu_memory, claim, exclusive, processes,
            threads_per_process, gpus_per_process, memory_per_cpu, memory_per_gpu, spread, processes_per_node,
            within, directories, select, node, prefer, gpu_model, image, min_performance, ttl, walltime, key,
            tenant, user, priority, wait, wait_for_nodes, preemptible, booking, grace, confined, rule, profiler_rules, parts;
            resource, pool, tag
        );
    }

    /// Like [`fill`](Self::fill), but a value also wins over another way of saying the same thing.
    pub fn win_over(&mut self, mut other: Self) {
        if self.cpus.is_some() || self.threads_per_process.is_some() {
            (other.cpus, other.threads_per_process) = (None, None);
        }
        if self.gpus.is_some() || self.gpu_shares.is_some() || self.gpus_per_process.is_some() {
            (other.gpus, other.gpu_shares, other.gpus_per_process) = (None, None, None);
        }
        if self.gpus == Some(Gpus::None) || self.gpus_per_process == Some(0) {
            (other.gpu_memory, other.memory_per_gpu, other.gpu_model) = (None, None, Vec::new());
        }
        if self.memory.is_some() {
            (other.memory_per_cpu, other.memory_per_gpu) = (None, None);
        }
        if self.memory_per_cpu.is_some() || self.memory_per_gpu.is_some() {
            other.memory = None;
        }
        if self.spread || self.processes_per_node.is_some() {
            (other.spread, other.processes_per_node) = (false, None);
        }
        other.wait_for_nodes &= self.wait != Some(Wait::No);
        self.fill(other);
    }

    /// Unsets those of [`NOT_OF_BOOKINGS`](super::NOT_OF_BOOKINGS), and says which were set.
    pub fn take_terms(&mut self) -> [bool; super::NOT_OF_BOOKINGS.len()] {
        macro_rules! take {
            ($($field:ident),*) => { [$(!is_unset(&std::mem::take(&mut self.$field))),*] };
        }
        self.profiler_rules.clear();
        take!(claim, ttl, walltime, priority, wait, wait_for_nodes, preemptible, rule, booking, grace)
    }

    /// What the user calls a field: its flag, or its place in a file.
    pub fn name(&self, field: &str) -> String {
        self.origins.get(field).cloned().unwrap_or_else(|| format!("--{}", field.replace('_', "-")))
    }
}

fn is_unset<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn cpus(text: &str) -> anyhow::Result<Cpus> {
    let Some((least, most)) = text.split_once('-').filter(|(least, _)| !least.trim().is_empty()) else {
        return Ok(Cpus::Exactly(parse_cpus(text)?));
    };
    let (least, most) = (parse_cpus(least)?, parse_cpus(most)?);
    anyhow::ensure!(least <= most, "a range goes from the least to the most, such as 2-8");
    Ok(Cpus::Range(least, most))
}

fn gpus(text: &str) -> anyhow::Result<Gpus> {
    let millis = u32::try_from(parse_gpus(text)?).map_err(|_| anyhow::anyhow!("it is too large"))?;
    match (millis / 1000, millis % 1000) {
        (0, 0) => Ok(Gpus::None),
        (0, part) => Ok(Gpus::Thousandths(part)),
        (cards, 0) => Ok(Gpus::Cards(cards)),
        _ => anyhow::bail!("a fraction sits on one card, so ask for less than 1 or for a whole number"),
    }
}

fn processes(text: &str) -> Result<Scaled<u64>, &'static str> {
    flags::positive(text).map(Scaled::PerSubmission)
}

fn walltime(text: &str) -> Result<Scaled<Duration>, String> {
    flags::period(text).map(Scaled::PerSubmission)
}

/// A file has `wait = true`, over which `--wait=false` wins.
fn wait(text: &str) -> Result<Wait, String> {
    match text.trim().to_lowercase().as_str() {
        "true" | "yes" => Ok(Wait::Yes(None)),
        "false" | "no" => Ok(Wait::No),
        _ => flags::period(text).map(|timeout| Wait::Yes(Some(timeout))),
    }
}

/// A job counts memory in MiB, so a size rounds up to one.
fn mebibytes(text: &str) -> Result<u64, TextError> {
    Ok(parse_size(text)?.div_ceil(1 << 20))
}

fn performance(text: &str) -> Result<f64, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(number) if number < 0.0 => Err("it cannot be negative"),
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err("expected a number such as 1.5"),
    }
}
