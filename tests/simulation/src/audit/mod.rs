//! The auditor. It reads the API's messages alone, and shares no logic with the ledger.
//!
//! Calls overlap, so an answer need only be true of some moment between its call and itself.

mod accounts;
mod answers;
mod booked;
mod books;
mod clock;
mod events;
mod jobs;
mod room;
mod timeline;

use std::collections::BTreeMap;
use std::fmt;

use accounts::Accounts;
use booked::Booked;
use books::Books;
use jobs::Jobs;
use timeline::Timeline;

use crate::{History, Rules};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Violation {
    pub promise: &'static str,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} is broken: {}", self.promise, self.what)
    }
}

/// How often each kind of thing was judged, which shows that a run was not idle.
pub type Coverage = BTreeMap<String, u64>;

fn count(coverage: &mut Coverage, kind: &str) {
    *coverage.entry(kind.to_owned()).or_default() += 1;
}

type Verdict = Result<(), Violation>;

macro_rules! require {
    ($promise:literal, $holds:expr, $($what:tt)+) => {
        if !$holds {
            return Err($crate::Violation { promise: $promise, what: format!($($what)+) });
        }
    };
}
use require;

/// The history must have every event, up to a moment after the last answer. By then every job must have ended.
pub fn audit(history: &History, rules: &Rules) -> Result<Coverage, Violation> {
    if let Some(first) = history.violations.first() {
        return Err(first.clone());
    }
    let (timeline, mut books, mut coverage) = (Timeline::of(history)?, Books::default(), Coverage::new());
    let mut claims = answers::Claims::of(history, &timeline, &mut coverage);
    let (mut accounts, mut booked, mut jobs) = (Accounts::default(), Booked::default(), Jobs::default());
    claims.judge(&books, &accounts, &jobs, rules)?;
    for (event, moment) in history.events().zip(clock::moments(history)) {
        timeline.justify(event, rules)?;
        accounts.apply(event, moment, &books)?;
        books.apply(event)?;
        jobs.apply(event, &books, &timeline, &mut coverage)?;
        booked.judge((event, moment), &books, &timeline, &mut coverage)?;
        booked.look_for_delays(moment, &books, rules)?;
        require!("Bounded", books.live.len() <= rules.max_allocations, "too many allocations at {event:?}");
        require!("Bounded", books.waiting.len() <= rules.max_waiting, "too many wait at {event:?}");
        claims.judge(&books, &accounts, &jobs, rules)?;
        count(&mut coverage, &events::kind(event));
    }
    accounts::compare_answers(history)?;
    jobs.compare(&history.runs)?;
    Ok(coverage)
}
