//! The autoscaler: starts machines for what waits, and stops idle ones.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! It keeps nothing that it needs after a restart. The operator's `list` command says which machines exist, and the ledger
//! says which were asked for.
//!
//! | Module | Its job |
//! |---|---|
//! | `config`, `template` | The operator's file |
//! | `shell` | Runs the operator's commands |
//! | `records` | What is kept in the ledger: the lock, and a record of each machine |
//! | `machine` | What to do next with one machine. No I/O. |
//! | `group` | Does that for the machines of one group |
//! | `scaler` | The round: look, tend each group, and ask the broker what to start |

mod config;
mod group;
mod machine;
mod records;
mod scaler;
mod shell;
mod template;

pub use config::Config;
pub use scaler::{Intent, dry_run, run};
