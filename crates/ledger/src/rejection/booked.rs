//! Rejections that have to do with a booking.

use std::fmt;
use std::time::Duration;

use allotment_resources::Name;
use allotment_resources::text::{format_duration, format_time, printable};

/// As many as a person reads in a message.
const NODES_NAMED: usize = 4;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Booked {
    pub name: Name,
    pub cause: BookedCause,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum BookedCause {
    /// It has what another request would take. `starts_in` is zero once it has started.
    InTheWay {
        starts_in: Duration,
        ends_in: Option<Duration>,
        longest_walltime: Option<Duration>,
        /// The node, if it is a scheduled drain.
        drained: Option<Name>,
    },
    /// These are for a request that names it.
    NotStarted {
        starts_in: Duration,
    },
    Full {
        warning: Option<Name>,
    },
    TooSmall {
        nodes: Vec<Name>,
    },
    TooShort {
        length: Duration,
    },
    /// It cannot be made.
    NoRoom {
        earliest_unix_ms: Option<i64>,
    },
}

/// Whole seconds are enough for a person.
fn about(time: Duration) -> String {
    format_duration(Duration::from_secs(time.as_millis().div_ceil(1000) as u64))
}

impl fmt::Display for Booked {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(&self.name);
        match &self.cause {
            BookedCause::InTheWay { starts_in, ends_in, longest_walltime, drained } => {
                let kept = format_args!("what the request needs is kept for the booking {name}, which");
                match (drained.as_deref().map(printable), *starts_in, ends_in) {
                    (Some(node), Duration::ZERO, _) => write!(f, "node {node} is drained"),
                    (Some(node), ..) => write!(f, "node {node} is to be drained in {}", about(*starts_in)),
                    (None, Duration::ZERO, Some(ends_in)) => write!(f, "{kept} ends in {}", about(*ends_in)),
                    (None, ..) => write!(f, "{kept} starts in {}", about(*starts_in)),
                }?;
                longest_walltime.iter().try_for_each(|&longest| {
                    write!(f, "; the longest walltime that would fit is {}", format_duration(longest))
                })
            }
            BookedCause::NotStarted { starts_in } => {
                write!(f, "the booking {name} starts in {}", about(*starts_in))
            }
            BookedCause::Full { warning } => {
                write!(f, "the request does not fit in what is left of the booking {name}")?;
                warning.iter().try_for_each(|warning| write!(f, ", where {}", printable(warning)))
            }
            BookedCause::TooSmall { nodes } => {
                write!(f, "the request cannot fit in the booking {name}")?;
                let named: Vec<_> = nodes.iter().take(NODES_NAMED).map(|node| printable(node)).collect();
                let more = if nodes.len() > NODES_NAMED { " and more" } else { "" };
                if !named.is_empty() {
                    write!(f, ", which is on {}{more}", named.join(", "))?;
                }
                f.write_str("; `allot bookings` shows what it has")
            }
            BookedCause::TooShort { length } => {
                write!(f, "the booking {name} lasts only {}; ask for a walltime of at most that", about(*length))
            }
            BookedCause::NoRoom { earliest_unix_ms: Some(earliest) } => write!(
                f,
                "the booking does not fit at that time; the earliest start that would do is {}",
                format_time(*earliest)
            ),
            BookedCause::NoRoom { earliest_unix_ms: None } => f.write_str(
                "the booking does not fit at that time, and no later one is sure: what it needs is held by work \
                 without a walltime, or is on nodes that are silent or drained",
            ),
        }
    }
}
