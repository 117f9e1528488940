//! Judges the promises by what clients and watchers saw.
//!
//! [`Launcher`]s and [`Submitter`]s make calls, a [`History`] records them, and [`audit`] finds what is broken. [`simulate`] does that
//! with the real engine in a simulated world, and `tests/processes/faults` with real processes.

mod audit;
mod booker;
mod history;
mod launcher;
mod submitter;
mod world;

pub use audit::{Coverage, Violation, audit};
pub use history::{Answer, Call, History, Ms, Rules, Run};
pub use launcher::{Launcher, NODES, node_name};
pub use submitter::{SECRET, Submitter, clear_the_way};
pub use world::simulate;

pub type Dice = rand_chacha::ChaCha8Rng;
