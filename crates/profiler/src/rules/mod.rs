//! The built-in rules. A new one is a file here and an entry in [`ALL`].

mod batch_size;
mod bottleneck;
mod cpu_bottleneck;
mod gpu_memory_increase;
pub mod idle_allocation;
mod io_bottleneck;
mod load_balancing;
mod low_gpu_utilization;
mod over_requested;
mod over_use;
mod overall_system_usage;
pub mod profiler_report;

use std::fmt::Debug;

use crate::grant::Grant;
use crate::history::History;
use crate::parameters::{Parameter, Values};
use crate::reading::Reading;
use crate::words::count;

/// All but ProfilerReport, which runs them in this order: the plainest waste first.
pub const ALL: [&Spec; 10] = [
    &idle_allocation::SPEC,
    &over_requested::SPEC,
    &over_use::SPEC,
    &low_gpu_utilization::SPEC,
    &cpu_bottleneck::SPEC,
    &io_bottleneck::SPEC,
    &gpu_memory_increase::SPEC,
    &load_balancing::SPEC,
    &batch_size::SPEC,
    &overall_system_usage::SPEC,
];

/// SageMaker's, for the rules that come from there. Their other defaults are SageMaker's too.
const LONG_PATIENCE: Parameter = Parameter::patience(1000.0);

#[derive(Debug)]
pub struct Spec {
    pub name: &'static str,
    pub parameters: &'static [Parameter],
    pub start: fn(&Values) -> Box<dyn Rule>,
}

pub trait Rule: Debug + Send + Sync {
    /// Whether `judge` would find an issue that need not wait for the end.
    fn observe(&mut self, reading: &Reading, context: Context) -> bool;

    /// What the readings so far show.
    fn judge(&self, context: Context) -> Outcome;

    /// Whether `outcome` speaks of the allocation's whole life, so that a long gap in the samples voids it.
    fn needs_whole_life(&self, _outcome: &Outcome) -> bool {
        false
    }

    /// The grant was resized, and `origins` has the old position of each card.
    fn follow(&mut self, _origins: &[Option<usize>]) {}
}

#[derive(Debug, Clone, Copy)]
pub struct Context<'a> {
    pub grant: &'a Grant,
    /// It includes the reading that is being observed.
    pub history: &'a History,
}

#[derive(Debug)]
pub enum Outcome {
    Found { message: String, advice: String },
    Fine(String),
    TooFew(String),
    Unmeasured(String),
    NotApplicable(String),
}

impl Outcome {
    pub fn is_found(&self) -> bool {
        matches!(self, Self::Found { .. })
    }
}

impl Context<'_> {
    /// Why a rule cannot judge with `have` samples that measure `what`.
    fn shortfall(self, what: &str, have: u64, patience: u64) -> Outcome {
        let (all, needs) = (self.history.samples, count(patience, "sample"));
        if self.grant.nodes.is_empty() {
            Outcome::NotApplicable("The allocation holds nothing on any node.".to_owned())
        } else if all == 0 {
            Outcome::TooFew(format!("Too few samples: none arrived, and its patience is {needs}."))
        } else if have == 0 {
            Outcome::Unmeasured(format!("No sample measured {what}."))
        } else if have < all {
            Outcome::TooFew(format!(
                "Too few samples: {have} of {all} measured {what}, and its patience is {needs}."
            ))
        } else {
            Outcome::TooFew(format!("Too few samples: it got {have}, and its patience is {needs}."))
        }
    }

    /// The same, for a rule about GPUs.
    fn gpu_shortfall(self, what: &str, have: u64, patience: u64) -> Outcome {
        if self.grant.cards.is_empty() {
            return Outcome::NotApplicable("No GPU is granted.".to_owned());
        }
        self.shortfall(what, have, patience)
    }

    /// ` on every node`, for a rule that needs them all.
    fn everywhere(self) -> &'static str {
        if self.grant.nodes.len() > 1 { " on every node" } else { "" }
    }
}
