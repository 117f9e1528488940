//! What a group's machines have, as their agents will report it.

use std::collections::BTreeMap;

use allotment_client::pb::{self, GpuSharingStrategy};
use allotment_client::{ANY_USER, ROOT_LABEL, USER_LABEL};
use allotment_input::{Document, Entry, FileError, Value};
use allotment_resources::limits::{MAX_CLIENTS_PER_GPU, MAX_COUNT, MAX_GPUS};
use allotment_resources::text::{format_millis, parse_bandwidth, parse_cpus, parse_size};

use crate::config::{Table, above_zero, whole};

const GIB: f64 = (1u64 << 30) as f64;
/// By which the broker knows that a node runs every user's jobs, and root's.
const JOB_LABELS: [(&str, &str); 2] = [(USER_LABEL, ANY_USER), (ROOT_LABEL, "yes")];

#[derive(Clone)]
pub(crate) struct Template {
    pub node: pb::NodeCapacity,
    /// Those with which `allot agent` reports just that.
    pub flags: Vec<String>,
    /// The file's, of which `node` lacks those that a machine has lacked.
    labels: BTreeMap<String, String>,
    has_learnt: bool,
}

fn signed(amount: u64) -> i64 {
    amount.try_into().unwrap_or(i64::MAX)
}

fn pairs<T>(
    table: &mut Table,
    key: &'static str,
    value: impl Fn(&Entry) -> Result<T, FileError>,
) -> Result<BTreeMap<String, T>, FileError> {
    let entries = table.entry(key)?.map(|entry| table.file.table(entry)).transpose()?;
    entries
        .into_iter()
        .flatten()
        .map(|entry| Ok((table.file.key(entry)?.to_owned(), value(entry)?)))
        .collect()
}

fn strategy(text: &str) -> Result<(GpuSharingStrategy, &'static str), &'static str> {
    match &*text.to_lowercase().replace(['_', ' '], "-") {
        "time-sharing" => Ok((GpuSharingStrategy::TimeSharing, "time-sharing")),
        "mps" => Ok((GpuSharingStrategy::Mps, "mps")),
        _ => Err("expected time-sharing or mps"),
    }
}

impl Template {
    /// Its keys are the agent's flags.
    pub fn read(file: &Document, entry: &Entry, group: &str) -> Result<Self, FileError> {
        let mut table = Table::of(file, entry)?;
        let (cpus, memory) = (table.parsed("cpus", parse_cpus)?, table.parsed("memory", parse_size)?);
        let (scratch, bandwidth) =
            (table.parsed("scratch", parse_size)?, table.parsed("bandwidth", parse_bandwidth)?);
        let (gpus, model) = (table.parsed("gpus", whole(MAX_GPUS as u64))?, table.text("gpu_model")?);
        let (gpu_memory, performance) =
            (table.parsed("gpu_memory", parse_size)?, table.parsed("performance", above_zero)?);
        let sharing = table.parsed("gpu_sharing", strategy)?;
        let clients = table.parsed("max_clients_per_gpu", whole(MAX_CLIENTS_PER_GPU))?;
        let labels = pairs(&mut table, "labels", |it| file.text(it).map(str::to_owned))?;
        let count = |it: &Entry| {
            let text = file.number(it)?;
            whole(MAX_COUNT)(&text).map(signed).map_err(|cause| file.refuse(it, &text, cause))
        };
        let resources = pairs(&mut table, "resources", count)?;
        let images = match table.entry("images")? {
            Some(Entry { value: Value::List(all), .. }) => all.iter().collect(),
            one => Vec::from_iter(one),
        };
        let images =
            images.into_iter().map(|it| file.text(it).map(str::to_owned)).collect::<Result<Vec<_>, _>>()?;
        let runs_jobs = table.switch("run_jobs")?.unwrap_or(true);
        let runs_roots = table.switch("allow_root_jobs")?.unwrap_or(false);
        table.finish()?;
        let cpus = cpus
            .filter(|&it| it > 0)
            .ok_or_else(|| file.error(entry, "needs `cpus`, the number that a machine offers"))?;
        if sharing.is_some() != clients.is_some() {
            return Err(file.error(entry, "needs both gpu_sharing and max_clients_per_gpu, or neither"));
        }
        if gpus.unwrap_or(0) == 0 && (model.is_some() || gpu_memory.is_some() || sharing.is_some()) {
            return Err(file.error(entry, "describes GPUs and has none; set `gpus`"));
        }

        let given = [
            ("cpus", Some(format_millis(cpus))),
            ("memory", memory.map(|bytes| format!("{bytes}B"))),
            ("scratch", scratch.map(|bytes| format!("{bytes}B"))),
            ("bandwidth", bandwidth.map(|mbps| format!("{mbps}Mbps"))),
            ("performance", performance.map(|it| it.to_string())),
            ("gpus", gpus.map(|it| it.to_string())),
            ("gpu-model", model.clone()),
            ("gpu-memory", gpu_memory.map(|bytes| format!("{bytes}B"))),
            ("gpu-sharing", sharing.map(|it| it.1.to_owned())),
            ("max-clients-per-gpu", clients.map(|it| it.to_string())),
        ];
        let mut flags = Vec::from_iter(
            given.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?))),
        );
        flags.extend(labels.iter().map(|(key, value)| format!("--label={key}={value}")));
        flags.extend(resources.iter().map(|(name, count)| format!("--resource={name}={count}")));
        flags.extend(images.iter().map(|image| format!("--image={image}")));
        let switches = [("--run-jobs", runs_jobs), ("--allow-root-jobs", runs_roots), ("--ephemeral", true)];
        flags.extend(switches.into_iter().filter(|it| it.1).map(|it| it.0.to_owned()));

        let mut card = pb::GpuDevice::default();
        (card.model, card.memory_bytes) = (model.unwrap_or_default(), signed(gpu_memory.unwrap_or(0)));
        if let Some(((strategy, _), clients)) = sharing.zip(clients) {
            let config = card.sharing.insert(Default::default());
            (config.gpu_sharing_strategy, config.max_shared_clients_per_gpu) =
                (strategy.into(), clients as i32);
        }
        let (mut node, mut amounts) = (pb::Node::default(), pb::Amounts::default());
        [amounts.cpu_millis, amounts.memory_bytes, amounts.scratch_bytes, amounts.bandwidth_mbps] =
            [Some(cpus), memory, scratch, bandwidth].map(|amount| signed(amount.unwrap_or(0)));
        amounts.resources = resources;
        (node.capacity, node.images, node.labels) = (Some(amounts), images, labels);
        (node.gpus, node.relative_performance) =
            (vec![card; gpus.unwrap_or(0) as usize], performance.unwrap_or(1.0));
        let of_jobs = JOB_LABELS.into_iter().zip([runs_jobs, runs_roots]).filter(|it| it.1);
        node.labels.extend(of_jobs.map(|((key, value), _)| (key.to_owned(), value.to_owned())));
        Ok(Self { node: report(group, &node), flags, labels: node.labels, has_learnt: false })
    }

    /// Takes on what a machine really has, or else the group would go on starting machines for work that they cannot
    /// take. It says what the machine lacks, if it is the first to lack that.
    pub fn learn(&mut self, node: &pb::Node) -> Option<String> {
        let (said, real) = (&self.node, report(&self.node.name, node));
        let same_card = |(said, real): (&pb::GpuDevice, &pb::GpuDevice)| {
            (said.model.is_empty() || said.model.eq_ignore_ascii_case(&real.model))
                && said.memory_bytes <= real.memory_bytes
                && (said.sharing.is_none() || said.sharing == real.sharing)
        };
        let is_short = [
            ("CPUs", real.cpu_millis < said.cpu_millis),
            ("memory", real.memory_gb < said.memory_gb),
            ("scratch", real.scratch_bytes < said.scratch_bytes),
            ("bandwidth", real.network_bandwidth_gbps < said.network_bandwidth_gbps),
            ("performance", real.relative_performance < said.relative_performance),
            ("GPUs", real.gpus.len() < said.gpus.len() || !said.gpus.iter().zip(&real.gpus).all(same_card)),
            ("images", !said.images.iter().all(|image| real.images.contains(image))),
            ("resources", said.resources.iter().any(|(name, count)| real.resources.get(name) < Some(count))),
        ];
        let labels = self.labels.iter().filter(|&(key, value)| {
            said.labels.get(key) == Some(value) && real.labels.get(key) != Some(value)
        });
        let mut lacks = Vec::from_iter(is_short.into_iter().filter(|it| it.1).map(|it| it.0.to_owned()));
        lacks.extend(labels.map(|(key, value)| match (&**key, &**value) {
            label if label == JOB_LABELS[0] => {
                "jobs of all users, which only an agent of root runs".to_owned()
            }
            _ => format!("the label {key}={value}"),
        }));
        // Never more than the file says, since the next machine may not have that.
        let node = &mut self.node;
        (node.cpu_millis, node.memory_gb) =
            (node.cpu_millis.min(real.cpu_millis), node.memory_gb.min(real.memory_gb));
        node.scratch_bytes = node.scratch_bytes.min(real.scratch_bytes);
        node.network_bandwidth_gbps = node.network_bandwidth_gbps.min(real.network_bandwidth_gbps);
        node.relative_performance = node.relative_performance.min(real.relative_performance);
        node.images.retain(|image| real.images.contains(image));
        node.resources
            .iter_mut()
            .for_each(|(name, count)| *count = real.resources.get(name).map_or(0, |it| *it.min(count)));
        if lacks.iter().any(|it| it == "GPUs") {
            node.gpus = real.gpus;
        }
        // A label of its own may keep work off it too, as `not spot` does. One that varies says nothing.
        if std::mem::replace(&mut self.has_learnt, true) {
            node.labels.retain(|key, value| real.labels.get(key) == Some(value));
        } else {
            node.labels = real.labels;
        }
        (!lacks.is_empty()).then(|| lacks.join(", "))
    }
}

/// What a new, healthy machine like this node would report.
fn report(group: &str, node: &pb::Node) -> pb::NodeCapacity {
    let (mut report, amounts) = (pb::NodeCapacity::default(), node.capacity.clone().unwrap_or_default());
    (report.name, report.cpu_millis) = (group.to_owned(), Some(amounts.cpu_millis));
    (report.memory_gb, report.scratch_bytes) = (amounts.memory_bytes as f64 / GIB, amounts.scratch_bytes);
    (report.network_bandwidth_gbps, report.resources) =
        (amounts.bandwidth_mbps as f64 / 1000.0, amounts.resources);
    (report.images, report.labels) = (node.images.clone(), node.labels.clone());
    (report.gpus, report.relative_performance) = (node.gpus.clone(), node.relative_performance);
    for (index, card) in (0..).zip(&mut report.gpus) {
        (card.id, card.index, card.unhealthy) = (index.to_string(), index, false);
        (card.links, card.intruders) = Default::default();
    }
    report
}
