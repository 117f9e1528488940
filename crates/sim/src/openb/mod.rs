//! Replays Alibaba's `cluster-trace-gpu-v2023`, known as openb, to see how well GPUs are packed.
//!
//! Each pod is offered once, in order, and nothing leaves. The figure is the share of the GPUs that
//! ends up granted. The share of pods placed goes with it, because refusing pods that fit would raise it.

mod arrivals;
mod live;
mod replay;
mod trace;

pub use arrivals::{Arrivals, Load, LoadError};
pub use live::replay_live;
pub use replay::replay_seeds;
pub use trace::Trace;

use allotment_resources::GpuMillis;

/// How one seed ended.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Outcome {
    pub seed: u64,
    pub pods_offered: u64,
    pub pods_placed: u64,
    pub gpu_millis_granted: u64,
    gpu_millis_capacity: u64,
}

impl Outcome {
    fn before(arrivals: &Arrivals) -> Self {
        Self {
            seed: arrivals.seed,
            pods_offered: arrivals.count() as u64,
            pods_placed: 0,
            gpu_millis_granted: 0,
            gpu_millis_capacity: arrivals.trace.gpus() * GpuMillis::CARD.0,
        }
    }

    fn place(&mut self, gpu_millis: u64) {
        self.pods_placed += 1;
        self.gpu_millis_granted += gpu_millis;
    }

    pub fn gpu_allocation_percent(&self) -> f64 {
        100.0 * self.gpu_millis_granted as f64 / self.gpu_millis_capacity as f64
    }

    pub fn placed_percent(&self) -> f64 {
        100.0 * self.pods_placed as f64 / self.pods_offered as f64
    }
}
