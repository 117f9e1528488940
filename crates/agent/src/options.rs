//! What the operator says about the node.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{ConfineOptions, EvaluatorOptions, GpuOptions, JobOptions, SamplingOptions};

/// An amount that is `None` is detected.
#[derive(Debug, Clone, Default)]
pub struct Options {
    /// Defaults to the host name at the agent's first start.
    pub name: Option<String>,
    pub state_dir: PathBuf,
    pub ephemeral: bool,
    /// The broker is started for this agent, so it refuses to offer what another agent of the machine does.
    pub has_own_broker: bool,
    pub address: Option<String>,
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub scratch_bytes: Option<u64>,
    /// Where scratch is measured and made. Defaults to the temporary directory.
    pub scratch_dir: Option<PathBuf>,
    pub bandwidth_mbps: Option<u64>,
    /// Defaults to 1.0, the reference node.
    pub performance: Option<f64>,
    pub images: Vec<String>,
    pub labels: BTreeMap<String, String>,
    pub resources: BTreeMap<String, u64>,
    pub gpus: GpuOptions,
    pub sampling: SamplingOptions,
    pub confine: ConfineOptions,
    pub jobs: JobOptions,
    pub evaluators: EvaluatorOptions,
}
