//! The node's report: what the operator set, over what the machine shows, kept current.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use allotment_api::{Invalid, check, int, pb};
use allotment_resources::limits::MAX_CPU_MILLIS;
use allotment_resources::text::{format_bandwidth, format_millis, format_size, printable};
use tokio::sync::watch;

use crate::detect::{self, Link, Scratch, Topology};
use crate::gpu::{Gpus, Offer};
use crate::{Error, Options, spawn};

/// Limits change rarely, and looking reads some dozens of small files.
const DETECTION_PERIOD: Duration = Duration::from_secs(10);

/// Free space never stands still, and each change in a report costs the broker an event. So one part in this
/// many is not offered, and the offer stands while it is free and within two such parts of all that is.
const SCRATCH_MARGIN: u64 = 20;

const GIB: f64 = (1u64 << 30) as f64;

/// The part of a report that can change while the agent runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
struct Reading {
    cpu_millis: u64,
    topology: Option<Topology>,
    memory_bytes: u64,
    scratch_bytes: u64,
    link: Option<Link>,
}

impl Reading {
    /// Looks only at what no flag has set, so that a flag also gets round a detection that fails.
    fn take(options: &Options) -> Result<Self, Error> {
        let scratch = match (options.scratch_bytes, &options.scratch_dir) {
            (Some(_), _) => Scratch::default(),
            (None, Some(dir)) => detect::scratch(dir)?,
            // A tmpfs that nobody chose for scratch is worth more as memory.
            (None, None) => Some(detect::scratch(&std::env::temp_dir())?)
                .filter(|scratch| scratch.memory_bytes == 0)
                .unwrap_or_default(),
        };
        let memory = || detect::memory_bytes().map(|bytes| bytes.saturating_sub(scratch.memory_bytes));
        let needs_link = options.address.is_none() || options.bandwidth_mbps.is_none();
        Ok(Self {
            cpu_millis: options.cpu_millis.map_or_else(detect::cpu_millis, Ok)?,
            topology: detect::topology(),
            memory_bytes: options.memory_bytes.map_or_else(memory, Ok)?,
            scratch_bytes: scratch.free_bytes,
            link: needs_link.then(detect::default_link).flatten(),
        })
    }

    /// What to offer after `last`. A machine whose route is away keeps its address.
    fn after(mut self, last: Self) -> Self {
        let (free, margin) = (self.scratch_bytes, self.scratch_bytes / SCRATCH_MARGIN);
        let stands = (free - 2 * margin..=free).contains(&last.scratch_bytes);
        self.scratch_bytes = if stands { last.scratch_bytes } else { free - margin };
        self.link = self.link.or(last.link.map(|link| Link { mbps: 0, ..link }));
        self
    }

    fn write(self, options: &Options, report: &mut pb::NodeCapacity) {
        let Self { cpu_millis, topology, memory_bytes, scratch_bytes, link } = self;
        report.cpu_cores = (cpu_millis.min(MAX_CPU_MILLIS) / 1000) as i32;
        report.cpu_millis = Some(int(cpu_millis));
        report.memory_gb = memory_bytes as f64 / GIB;
        report.scratch_bytes = int(options.scratch_bytes.unwrap_or(scratch_bytes));
        report.scratch_is_free = options.scratch_bytes.is_none();
        let counts =
            topology.map(|it| [("cpu.cores", it.cores), ("cpu.threads_per_core", it.threads_per_core)]);
        let found = counts.into_iter().flatten().map(|(key, count)| (key.to_owned(), count.to_string()));
        relabel(report, "cpu.", found, &options.labels);
        let mbps = options.bandwidth_mbps.or(link.map(|link| link.mbps));
        report.network_bandwidth_gbps = mbps.unwrap_or(0) as f64 / 1000.0;
        let address = options.address.clone().or(link.map(|link| link.address.to_string()));
        report.address = address.unwrap_or_else(detect::host_name);
    }
}

#[derive(Debug)]
pub struct Reporter {
    pub options: Options,
    reading: Reading,
    pub gpus: Gpus,
    pub report: pb::NodeCapacity,
}

impl Reporter {
    pub fn new(options: Options) -> Result<Self, Error> {
        let gpus = Gpus::start(options.gpus.clone())?;
        let mut report = pb::NodeCapacity {
            name: options.name.clone().unwrap_or_else(detect::host_name),
            ephemeral: options.ephemeral,
            relative_performance: options.performance.unwrap_or(1.0),
            images: options.images.clone(),
            evaluator_images: options.evaluators.mappings.iter().map(|mapped| mapped.image.clone()).collect(),
            resources: options.resources.iter().map(|(name, count)| (name.clone(), int(*count))).collect(),
            gpu_sharing: options.gpus.sharing,
            ..Default::default()
        };
        write_gpus(&mut report, gpus.offer(), &options.labels);
        let mut reporter = Self { reading: Reading::default(), options, gpus, report };
        reporter.update(Reading::take(&reporter.options)?);
        check::node(&reporter.report).map_err(blame_flag)?;
        if reporter.report.scratch_is_free && reporter.report.scratch_bytes == 0 {
            tracing::info!(
                "no scratch is offered, since its directory is full or in memory; see --scratch-dir"
            );
        }
        Ok(reporter)
    }

    /// Detects again and again, until the receiver is dropped. The machine and its GPUs each have a thread,
    /// which nothing waits for, so a hung file system or driver stops neither the heartbeats nor the exit.
    pub fn keep_current(
        self,
    ) -> Result<(watch::Sender<pb::NodeCapacity>, watch::Receiver<pb::NodeCapacity>), Error> {
        let Self { options, reading, gpus, report } = self;
        let (sender, receiver) = watch::channel(report);
        if let Some(interval) = gpus.interval() {
            let (sender, labels) = (sender.clone(), options.labels.clone());
            spawn("gpus", move || follow_gpus(gpus, interval, &labels, &sender))?;
        }
        let kept = sender.clone();
        spawn("detection", move || follow_machine(reading, &options, &sender))?;
        Ok((kept, receiver))
    }

    fn update(&mut self, reading: Reading) {
        self.reading = reading.after(self.reading);
        self.reading.write(&self.options, &mut self.report);
    }
}

fn follow_machine(mut last: Reading, options: &Options, sender: &watch::Sender<pb::NodeCapacity>) {
    let mut failing = false;
    while !sender.is_closed() {
        thread::sleep(DETECTION_PERIOD);
        let reading = Reading::take(options);
        match &reading {
            Ok(reading) => {
                last = reading.after(last);
                publish(sender, |report| last.write(options, report));
            }
            Err(error) if !failing => tracing::warn!("the node's last report stands: {error}"),
            Err(_) => {}
        }
        failing = reading.is_err();
    }
}

fn follow_gpus(
    mut gpus: Gpus,
    interval: Duration,
    labels: &BTreeMap<String, String>,
    sender: &watch::Sender<pb::NodeCapacity>,
) {
    while !sender.is_closed() {
        thread::sleep(interval);
        gpus.refresh();
        publish(sender, |report| write_gpus(report, gpus.offer(), labels));
    }
}

/// Applies `change`, and wakes the heartbeat if that made a difference.
fn publish(sender: &watch::Sender<pb::NodeCapacity>, change: impl FnOnce(&mut pb::NodeCapacity)) {
    let changed = sender.send_if_modified(|report| {
        let before = report.clone();
        change(report);
        *report != before
    });
    if changed {
        let line = describe(&sender.borrow());
        tracing::info!("this machine has changed: {line}");
    }
}

fn write_gpus(report: &mut pb::NodeCapacity, offer: &Offer, labels: &BTreeMap<String, String>) {
    report.gpu_available = !offer.devices.is_empty();
    // Intruders are the sampler's to say.
    for last in std::mem::replace(&mut report.gpus, offer.devices.clone()) {
        if let Some(device) = report.gpus.iter_mut().find(|device| device.id == last.id) {
            device.intruders = last.intruders;
        }
    }
    relabel(report, "gpu.", offer.labels.clone(), labels);
}

/// Replaces the labels that begin with `prefix`. The operator's go over those that were `found`.
pub fn relabel(
    report: &mut pb::NodeCapacity,
    prefix: &str,
    found: impl IntoIterator<Item = (String, String)>,
    operators: &BTreeMap<String, String>,
) {
    report.labels.retain(|key, _| !key.starts_with(prefix));
    report.labels.extend(found.into_iter().chain(operators.clone()));
}

/// The check speaks of fields, and the operator typed flags.
fn blame_flag(invalid: Invalid) -> Error {
    let steps: Vec<_> = invalid.field.split(['.', '[']).collect();
    let flag = match steps[..] {
        ["name"] => "--name",
        ["address"] => "--address",
        ["cpu_millis"] => "--cpus",
        ["memory_gb"] => "--memory",
        ["scratch_bytes"] => "--scratch",
        ["network_bandwidth_gbps"] => "--bandwidth",
        ["relative_performance"] => "--performance",
        ["images", ..] => "--image",
        ["evaluator_images", ..] => "--evaluator",
        ["labels", ..] => "--label",
        ["resources", ..] => "--resource",
        ["gpus", _, "model"] => "--gpu-model",
        ["gpus", _, "memory_bytes"] => "--gpu-memory",
        ["gpus", _, "id"] => "CUDA_VISIBLE_DEVICES",
        _ => return Error::Invalid(invalid.to_string()),
    };
    Error::Invalid(format!("{invalid} (from {flag})"))
}

/// One line on what a report offers.
pub fn describe(report: &pb::NodeCapacity) -> String {
    format!(
        "CPUs {}, memory {}, scratch {}, GPUs {}, bandwidth {}, address {}",
        format_millis(report.cpu_millis().unsigned_abs()),
        format_size((report.memory_gb * GIB) as u64),
        format_size(report.scratch_bytes.unsigned_abs()),
        report.gpus.len(),
        format_bandwidth((report.network_bandwidth_gbps * 1000.0).round() as u64),
        printable(&report.address),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::GpuOptions;

    #[test]
    fn an_unchanged_machine_gives_the_same_report() {
        let [first, second] = [(); 2].map(|()| Reporter::new(Options::default()).unwrap().report);
        let cpus = thread::available_parallelism().unwrap().get() as i64;
        assert!((1..(cpus + 1) * 1000).contains(&first.cpu_millis()), "{first:?}");
        assert!(first.memory_gb > 0.0 && !first.address.is_empty(), "{first:?}");
        // Scratch may drift between two first readings.
        assert_eq!(pb::NodeCapacity { scratch_bytes: first.scratch_bytes, ..second }, first);
    }

    #[test]
    fn flags_override_exactly() {
        let options = Options {
            cpu_millis: Some(2500),
            memory_bytes: Some((3 << 40) + 1),
            scratch_bytes: Some(0),
            scratch_dir: Some("/not/there".into()),
            bandwidth_mbps: Some(2500),
            address: Some("n1.example".into()),
            gpus: GpuOptions { count: Some(0), ..Default::default() },
            ..Default::default()
        };
        let report = Reporter::new(options.clone()).unwrap().report;
        assert_eq!((report.cpu_cores, (report.memory_gb * GIB) as u64), (2, (3 << 40) + 1));
        let line = "CPUs 2.5, memory 3 TiB, scratch 0, GPUs 0, bandwidth 2.5 Gbps, address n1.example";
        assert_eq!(describe(&report), line);
        assert!(matches!(
            Reporter::new(Options { scratch_bytes: None, ..options }),
            Err(Error::Scratch { .. })
        ));
    }

    #[test]
    fn a_value_past_its_limit_is_traced_to_its_flag() {
        let gpus = GpuOptions { count: Some(1), memory_bytes: Some(u64::MAX), ..Default::default() };
        for (options, flag) in [
            (Options { name: Some(String::new()), ..Default::default() }, "--name"),
            (Options { cpu_millis: Some(u64::MAX), ..Default::default() }, "--cpus"),
            (Options { memory_bytes: Some(u64::MAX), ..Default::default() }, "--memory"),
            (Options { resources: [("a.b".into(), u64::MAX)].into(), ..Default::default() }, "--resource"),
            (Options { gpus, ..Default::default() }, "--gpu-memory"),
        ] {
            let error = Reporter::new(options).unwrap_err();
            assert!(
                error.is_bad_input() && error.to_string().ends_with(&format!("(from {flag})")),
                "{error}"
            );
        }
    }

    #[test]
    fn a_changed_limit_is_reported_and_noise_is_not() {
        let link = Some(Link { address: [192, 0, 2, 9].into(), mbps: 1000 });
        let reading =
            Reading { cpu_millis: 4000, topology: None, memory_bytes: 8 << 30, scratch_bytes: 1000, link };
        let gpus = GpuOptions { count: Some(0), ..Default::default() };
        let mut reporter = Reporter::new(Options { gpus, ..Default::default() }).unwrap();
        reporter.update(reading);
        let steady = reporter.report.clone();
        for scratch_bytes in [950, 1040] {
            reporter.update(Reading { scratch_bytes, ..reading });
            assert_eq!(reporter.report, steady);
        }
        reporter.update(Reading { cpu_millis: 500, scratch_bytes: 940, link: None, ..reading });
        let line = "CPUs 0.5, memory 8 GiB, scratch 893 B, GPUs 0, bandwidth 0, address 192.0.2.9";
        assert_eq!(describe(&reporter.report), line);
    }
}
