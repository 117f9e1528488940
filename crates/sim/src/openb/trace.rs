//! The trace's two lists, as the messages that agents and launchers would send.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use allotment_api::{check, pb};
use allotment_input::FileError;
use allotment_ledger::NodeReport;
use allotment_resources::{GpuMillis, ResourceRequest, limits};

use crate::table::{Layout, Row, RowWarning, for_each_row};

const NODES: Layout =
    Layout { what: "node list", required: &["sn", "cpu_milli", "memory_mib", "gpu"], optional: "model" };
const PODS: Layout = Layout {
    what: "pod list",
    required: &["name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"],
    optional: "gpu_spec",
};

/// The largest cluster that the broker is measured with.
const MAX_NODES: usize = 100_000;
/// Ten for each of those nodes. Each takes some hundred bytes, of which its row shows none.
const MAX_GPUS: usize = 1_000_000;
/// Less than 2 GiB of requests in memory.
const MAX_PODS: usize = 1_000_000;
const MAX_MIB: u64 = limits::MAX_BYTES >> 20;
const CARD: u64 = GpuMillis::CARD.0;
/// What R, pandas, databases and people write for a text that is missing.
const MISSING: [&str; 7] = ["NA", "N/A", "nan", "null", "none", "\\N", "-"];

/// A node list and a pod list. The ledger's forms are checked from the very messages that a live
/// broker is sent, so both ways to replay see the same input.
pub struct Trace {
    pub(super) nodes: Vec<pb::NodeCapacity>,
    pub(super) reports: Vec<NodeReport>,
    pub(super) pods: Vec<Pod>,
    warnings: Vec<String>,
}

pub(super) struct Pod {
    pub message: pb::ResourceRequest,
    pub request: ResourceRequest,
    pub gpu_millis: u64,
}

impl Trace {
    /// Reads both lists. At least one node has a GPU, and at least one pod asks for one.
    pub fn read(nodes: &Path, pods: &Path) -> Result<Self, FileError> {
        let mut warnings = Vec::new();
        let (messages, reports) = read_nodes(nodes, &mut warnings)?.into_iter().unzip::<_, _, Vec<_>, _>();
        let list = read_pods(pods, &messages, &mut warnings)?;
        let trace = Self { nodes: messages, reports, pods: list, warnings };
        if trace.gpus() == 0 {
            return Err(FileError::new(nodes, "lists no node with a GPU, so there is nothing to pack"));
        }
        if trace.pods.iter().all(|pod| pod.gpu_millis == 0) {
            return Err(FileError::new(pods, "lists no pod that asks for a GPU, so no load can be reached"));
        }
        Ok(trace)
    }

    pub fn nodes(&self) -> usize {
        self.nodes.len()
    }

    pub fn gpus(&self) -> u64 {
        self.nodes.iter().map(|node| node.gpus.len() as u64).sum()
    }

    pub fn pods(&self) -> usize {
        self.pods.len()
    }

    /// What was read in a way that the lists' author may not expect.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

fn within_limit(row: &Row, count: usize, most: usize, what: &str) -> Result<(), FileError> {
    if count > most {
        return Err(row.error(format!("more than {most} {what}, the limit; replay a part of the list")));
    }
    Ok(())
}

fn read_nodes(
    path: &Path,
    warnings: &mut Vec<String>,
) -> Result<Vec<(pb::NodeCapacity, NodeReport)>, FileError> {
    let (mut nodes, mut lines, mut gpus) = (Vec::new(), HashMap::new(), 0);
    let left_out = for_each_row(path, &NODES, &PODS, |row| {
        within_limit(row, nodes.len() + 1, MAX_NODES, "nodes")?;
        let node = node(row)?;
        gpus += node.gpus.len();
        within_limit(row, gpus, MAX_GPUS, "GPUs")?;
        if let Some(first) = lines.insert(node.name.clone(), row.line) {
            return Err(row.refuse("sn", &format!("is also on line {first}; each node needs its own name")));
        }
        let report = check::node(&node).map_err(|invalid| row.error(invalid.to_string()))?;
        nodes.push((node, report));
        Ok(())
    })?;
    warnings.extend(left_out);
    Ok(nodes)
}

fn node(row: &Row) -> Result<pb::NodeCapacity, FileError> {
    let required =
        |column, max| row.number(column, max)?.ok_or_else(|| row.refuse(column, "is empty; give a number"));
    let model = row.text("model")?;
    let card = |index: i32| pb::GpuDevice {
        id: index.to_string(),
        index,
        model: model.to_owned(),
        ..Default::default()
    };
    let cards = row.number("gpu", limits::MAX_GPUS as u64)?.unwrap_or(0);
    // The trace caps no card's clients, and no card has room for more than this many.
    let sharing = pb::GpuSharingConfig {
        gpu_sharing_strategy: pb::GpuSharingStrategy::TimeSharing.into(),
        max_shared_clients_per_gpu: limits::MAX_CLIENTS_PER_GPU as i32,
    };
    Ok(pb::NodeCapacity {
        name: name(row, "sn")?,
        cpu_millis: Some(required("cpu_milli", limits::MAX_CPU_MILLIS)? as i64),
        memory_gb: required("memory_mib", MAX_MIB)? as f64 / 1024.0,
        gpus: (0..cards as i32).map(card).collect(),
        gpu_sharing: (cards > 0).then_some(sharing),
        ..Default::default()
    })
}

fn name(row: &Row, column: &str) -> Result<String, FileError> {
    match row.text(column)? {
        "" => Err(row.refuse(column, "is empty; every row needs a name")),
        name if ["total", "totals", "sum", "grand total"]
            .iter()
            .any(|sum| name.eq_ignore_ascii_case(sum)) =>
        {
            Err(row.refuse(column, "looks like a row of sums; remove it, or rename it"))
        }
        name => Ok(name.to_owned()),
    }
}

fn read_pods(
    path: &Path,
    nodes: &[pb::NodeCapacity],
    warnings: &mut Vec<String>,
) -> Result<Vec<Pod>, FileError> {
    let models: HashSet<String> =
        nodes.iter().filter_map(|node| Some(node.gpus.first()?.model.to_ascii_lowercase())).collect();
    let (mut pods, mut empty, mut unknown) = (Vec::new(), RowWarning::default(), RowWarning::default());
    let left_out = for_each_row(path, &PODS, &NODES, |row| {
        within_limit(row, pods.len() + 1, MAX_PODS, "pods")?;
        let pod = pod(row, &mut empty)?;
        if let Some(pb::GpuRequest { models: asked, .. }) = &pod.message.gpu
            && !asked.is_empty()
            && !asked.iter().any(|model| models.contains(&model.to_ascii_lowercase()))
        {
            let problem = "is no node's model, so the pod fits nowhere; write models as in T4|V100";
            unknown.add(|| row.refuse("gpu_spec", problem));
        }
        pods.push(pod);
        Ok(())
    })?;
    warnings.extend(left_out.into_iter().chain(empty.warning()).chain(unknown.warning()));
    Ok(pods)
}

/// An empty amount is none, as in Kubernetes.
fn pod(row: &Row, empty: &mut RowWarning) -> Result<Pod, FileError> {
    let name = name(row, "name")?;
    let gpu = gpu(row)?;
    let gpu_millis = gpu.as_ref().map_or(0, |gpu| gpu.count as u64 * CARD + gpu.millis as u64);
    let (cpu, memory) =
        (row.number("cpu_milli", limits::MAX_CPU_MILLIS)?, row.number("memory_mib", MAX_MIB)?);
    if cpu.is_none() || memory.is_none() {
        empty.add(|| row.error("an empty cpu_milli or memory_mib is read as 0".to_owned()));
    }
    let message = pb::ResourceRequest {
        cpu_millis: Some(cpu.unwrap_or(0) as i64),
        memory_bytes: (memory.unwrap_or(0) << 20) as i64,
        gpu,
        tags: [("pod".to_owned(), name)].into(),
        ..Default::default()
    };
    let request = check::request(&message).map_err(|invalid| row.error(invalid.to_string()))?;
    Ok(Pod { message, request, gpu_millis })
}

fn gpu(row: &Row) -> Result<Option<pb::GpuRequest>, FileError> {
    let cards = row.number("num_gpu", limits::MAX_GPUS as u64)?.unwrap_or(0);
    let (count, millis) = match (cards, row.number("gpu_milli", CARD)?) {
        (0, None | Some(0)) => return Ok(None),
        (1.., None | Some(CARD)) => (cards as i32, 0),
        (1, Some(millis @ 1..)) => (0, millis as i32),
        _ => {
            let rule = "whole cards take 1000, a fraction takes one card, and no card takes 0";
            return Err(row.refuse("gpu_milli", &format!("does not go with num_gpu {cards}: {rule}")));
        }
    };
    let models =
        row.text("gpu_spec")?.split(['|', ',', ';']).map(str::trim).filter(|model| {
            !model.is_empty() && !MISSING.iter().any(|mark| model.eq_ignore_ascii_case(mark))
        });
    Ok(Some(pb::GpuRequest {
        count,
        millis,
        models: models.map(str::to_owned).collect(),
        ..Default::default()
    }))
}
