//! What CPUBottleneck and IOBottleneck share: the GPUs wait while something else is at its limit.

use super::{Context, LONG_PATIENCE, Outcome, Rule};
use crate::parameters::{Parameter, Values};
use crate::reading::{Reading, Use};
use crate::words::{count, percent};

pub const THRESHOLD: Parameter = Parameter::percent("threshold", 50.0);
pub const GPU_THRESHOLD: Parameter = Parameter::percent("gpu_threshold", 10.0);

/// What the GPUs may be waiting for.
#[derive(Debug)]
pub struct Cause {
    pub name: &'static str,
    /// The level above which it is at its limit.
    pub threshold: Parameter,
    /// As a percentage.
    pub level: fn(&Reading) -> Option<f64>,
    pub advice: &'static str,
}

#[derive(Debug)]
struct Bottleneck {
    cause: &'static Cause,
    threshold: f64,
    cause_threshold: f64,
    gpu_threshold: f64,
    patience: u64,
    seen: u64,
    held_up: u64,
}

pub fn start(cause: &'static Cause, values: &Values) -> Box<dyn Rule> {
    Box::new(Bottleneck {
        cause,
        threshold: values.get(THRESHOLD),
        cause_threshold: values.get(cause.threshold),
        gpu_threshold: values.get(GPU_THRESHOLD),
        patience: values.whole(LONG_PATIENCE),
        seen: 0,
        held_up: 0,
    })
}

impl Bottleneck {
    fn share(&self) -> f64 {
        100.0 * self.held_up as f64 / self.seen as f64
    }
}

impl Rule for Bottleneck {
    fn observe(&mut self, reading: &Reading, _: Context) -> bool {
        let (Some(level), Some(gpu)) = ((self.cause.level)(reading), reading.gpu.and_then(Use::percent))
        else {
            return false;
        };
        self.seen += 1;
        self.held_up += u64::from(level > self.cause_threshold && gpu < self.gpu_threshold);
        self.seen >= self.patience && self.share() > self.threshold
    }

    fn judge(&self, context: Context) -> Outcome {
        if self.seen < self.patience {
            let what = format!("both {} and GPU use", self.cause.name);
            return context.gpu_shortfall(&what, self.seen, self.patience);
        }
        let message = format!(
            "{} was above {} while GPU use was below {} in {} of {}.",
            self.cause.name,
            percent(self.cause_threshold),
            percent(self.gpu_threshold),
            percent(self.share()),
            count(self.seen, "sample"),
        );
        if self.share() > self.threshold {
            Outcome::Found { message, advice: self.cause.advice.to_owned() }
        } else {
            Outcome::Fine(message)
        }
    }
}
