//! The ledger's promises: a seeded model test, and an example for each rule at the edges.

mod keyed;
mod model;
mod rules;
