//! What each allocation uses of this node, and who uses a card without a grant.
//!
//! A thread samples, and a task speaks to the broker. Neither waits for the other, and the heartbeats
//! wait for neither.

mod cards;
mod confined;
mod gpus;
mod intruders;
mod link;
mod meter;
mod orders;
mod proc;
mod sampler;
mod table;
mod totals;

use std::sync::Arc;

use allotment_api::pb;
use allotment_client::Channel;
use allotment_supervisor::Machine;
use tokio::sync::{mpsc, watch};
use tokio_util::task::AbortOnDropHandle;

use self::link::Link;
use self::sampler::Sampler;
use crate::confine::Confinement;
use crate::evaluators::Evaluators;
use crate::gpu::Driver;
use crate::{Error, spawn};

/// Half a minute of samples at the default period. Past that, a slow broker loses the newest.
const QUEUED_BATCHES: usize = 64;

/// What the operator says about sampling.
#[derive(Debug, Clone, Default)]
pub struct SamplingOptions {
    pub off: bool,
    /// The names of programs that may use a card without a grant, beside the usual ones.
    pub gpu_daemons: Vec<String>,
}

/// Sampling and the evaluators, which end when this is dropped.
pub struct Profiling(Option<AbortOnDropHandle<()>>);

impl Profiling {
    /// Intruders are written into `report`.
    pub fn start(
        options: SamplingOptions,
        machine: &Machine,
        driver: Driver,
        report: watch::Sender<pb::NodeCapacity>,
        evaluators: Evaluators,
        connections: watch::Receiver<Option<Channel>>,
        confinement: Option<Arc<Confinement>>,
    ) -> Result<Self, Error> {
        let pb::NodeCapacity { name: node, agent, evaluator_images, .. } = report.borrow().clone();
        let (orders, heeded) = watch::channel(None);
        let (taken, batches) = mpsc::channel(QUEUED_BATCHES);
        let sampler = if options.off {
            None
        } else if Machine::this().pid_namespace == 0 {
            tracing::warn!("/proc does not show this agent's pid namespace, so no usage is sampled");
            None
        } else {
            let sampler = Sampler::new(&node, machine, driver, options.gpu_daemons, report, confinement);
            Some(spawn("sampler", move || sampler.run(&heeded, &taken))?)
        };
        if sampler.is_none() && evaluator_images.is_empty() {
            return Ok(Self(None));
        }
        let instance = agent.unwrap_or_default().instance;
        let link = Link { node, instance, orders, sampler, batches, evaluators };
        Ok(Self(Some(AbortOnDropHandle::new(tokio::spawn(link.run(connections))))))
    }

    /// Returns once the evaluators have been killed.
    pub async fn stop(self) {
        if let Some(task) = self.0 {
            task.abort();
            _ = task.await;
        }
    }
}
