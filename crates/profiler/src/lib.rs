//! Rules over usage, and their reports.
//!
//! Internal to Allotment: any release may change it. Use the `allotment` binary or `allotment-client`.
//!
//! Nothing here does I/O or reads a clock. A [`Profile`] gathers the samples of an
//! allocation's nodes into readings, which its rules judge and its history keeps for the [`Report`].

mod configuration;
mod gather;
mod grant;
mod history;
mod judge;
mod parameters;
mod profile;
mod reading;
mod report;
mod rules;
mod window;
mod words;

pub use configuration::{RuleError, check_builtin, normalized, parse_rule};
pub use profile::Profile;
pub use report::{Report, Subject, UsageSummary};
pub use rules::idle_allocation::is_idle;
