//! The ledger's promises: a seeded model test, and an example for each rule at the edges.

mod keyed;
mod model;
mod rules;

/// Of the planner, in one turn: some milliseconds.
const MOST_STEPS: u64 = 150_000;
