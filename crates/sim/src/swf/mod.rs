//! Replays a log in the Standard Workload Format through the ledger's queue, to see how long jobs wait.
//!
//! The protocol is that of Gaussier et al., "Improving Backfilling by using Machine Learning to Predict
//! Running Times", SC 2015: one tenant, one priority, no notice, and one node with all of the processors.

mod figures;
mod jobs;
mod plot;
mod records;
mod replay;

pub use figures::{Figures, SizeClass, Waits};
pub use jobs::{Assumed, Dropped, Log, Reading};
pub use plot::plot;
pub use records::MAX_PROCESSORS;
pub use replay::replay;
