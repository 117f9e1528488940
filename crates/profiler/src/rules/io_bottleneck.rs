//! IOBottleneck: the GPUs wait while the processes wait for a disk.

use super::bottleneck::{self, Cause, GPU_THRESHOLD, THRESHOLD};
use super::{LONG_PATIENCE, Spec};
use crate::parameters::Parameter;

const IO: Cause = Cause {
    name: "I/O wait",
    threshold: Parameter::percent("io_threshold", 50.0),
    level: |reading| reading.io_wait.map(|millis| f64::from(millis) / 10.0),
    advice: "Read ahead, pack small files into large ones, or copy the data to local scratch first.",
};

pub const SPEC: Spec = Spec {
    name: "IOBottleneck",
    parameters: &[THRESHOLD, IO.threshold, GPU_THRESHOLD, LONG_PATIENCE],
    start: |values| bottleneck::start(&IO, values),
};
