//! CPUBottleneck: the GPUs wait while the granted CPUs are all at work.

use super::bottleneck::{self, Cause, GPU_THRESHOLD, THRESHOLD};
use super::{LONG_PATIENCE, Spec};
use crate::parameters::Parameter;

const CPU: Cause = Cause {
    name: "CPU use",
    threshold: Parameter::percent("cpu_threshold", 90.0),
    level: |reading| reading.cpu?.percent(),
    advice: "Ask for more CPUs for each GPU and run more loader workers, or prepare the data ahead of time \
             or on the GPU.",
};

pub const SPEC: Spec = Spec {
    name: "CPUBottleneck",
    parameters: &[THRESHOLD, CPU.threshold, GPU_THRESHOLD, LONG_PATIENCE],
    start: |values| bottleneck::start(&CPU, values),
};
