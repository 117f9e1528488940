//! The promises, a module to each. *Prompt* counts steps, and so is among the ledger's tests.

mod atomic;
mod booked;
mod bounded;
mod calm;
mod cards;
mod complete;
mod conserved;
mod durable;
mod endings;
mod explained;
mod gapless;
mod kept;
mod leased;
mod once;
mod own;
mod single;
mod supervised;
