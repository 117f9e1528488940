//! Pages of past events, newest first.

use std::ops::Range;

use allotment_api::pb::{self, EventType};
use allotment_api::{FromInternal, Invalid, check, event_type};
use allotment_engine::{Engine, ReadError};
use allotment_journal::Error::Gone;
use allotment_ledger::Event;
use allotment_resources::limits::MAX_ENTRIES;
use tonic::Status;

use super::search::Search;
use super::watch::unreadable;
use super::{MESSAGE_WEIGHT, Services, ledger_id, pages};
use crate::access::Caller;
use crate::status::unavailable;

/// The journal is read forwards, in spans that go further back. The first few are short, since most pages end there.
const SPANS: [u64; 5] = [512, 2048, 8192, 16_384, 32_768];

/// Empty for all.
pub(super) struct EventTypes(Vec<EventType>);

impl EventTypes {
    pub fn new(numbers: &[i32]) -> Result<Self, Invalid> {
        check::at_most("types", numbers.len(), MAX_ENTRIES)?;
        let types: Vec<_> = numbers.iter().map(|&it| check::known("types", it)).collect::<Result<_, _>>()?;
        if types.contains(&EventType::Unspecified) {
            return Err(Invalid::new("types", "holds the unspecified type; leave it empty for all"));
        }
        Ok(Self(types))
    }

    pub fn include(&self, event: &Event) -> bool {
        self.0.is_empty() || self.0.contains(&event_type(&event.change))
    }
}

/// Oldest first. Events that are deleted meanwhile are left out.
fn read(engine: &Engine, span: Range<u64>, passes: impl Fn(&Event) -> bool) -> Result<Vec<Event>, Status> {
    let (mut next, mut passed) = (span.start, Vec::new());
    while next < span.end {
        let run = match engine.feed.blocking_read(next) {
            Err(ReadError::Journal(Gone { oldest_seq })) if oldest_seq > next => {
                next = oldest_seq;
                continue;
            }
            run => run.map_err(|error| unreadable(error, next))?,
        };
        let last = run.last().filter(|last| last.seq >= next);
        let last = last.ok_or_else(|| Status::data_loss(format!("the journal lacks event {next}")))?;
        passed.extend(run.iter().filter(|it| (next..span.end).contains(&it.seq) && passes(it)).cloned());
        next = last.seq + 1;
    }
    Ok(passed)
}

impl Services {
    pub(super) async fn past_events(
        &self,
        caller: &Caller,
        call: pb::ListEventsRequest,
    ) -> Result<pb::ListEventsResponse, Status> {
        let (size, reached) = (pages::size(call.page_size)?, pages::number::<u64>(&call.page_token)?);
        let (filter, types) = (caller.filter(call.filter.as_ref())?, EventTypes::new(&call.types)?);
        let (search, engine) = (Search::new(&call.search)?, self.engine.clone());
        // Or a deposed leader would pass its old events off as the newest.
        engine.confirm().map_err(unavailable)?.durable().await.map_err(unavailable)?;
        let page = move || {
            let head = engine.feed.head();
            // The page has all that passes from this event on.
            let mut reached = reached.unwrap_or(u64::MAX).min(head.last_seq + 1);
            let (mut events, mut weight) = (Vec::new(), 0);
            'page: for length in SPANS {
                let from = reached.saturating_sub(length).max(head.oldest_seq);
                let passes = |event: &Event| types.include(event) && filter.passes(&event.change);
                for event in read(&engine, from..reached, passes)?.iter().rev() {
                    let shown = pb::Event::from_internal(event);
                    if search.finds_event(&shown) {
                        events.push(shown);
                        weight += event.weight();
                    }
                    if events.len() >= size || weight >= MESSAGE_WEIGHT {
                        reached = event.seq;
                        break 'page;
                    }
                }
                reached = from;
            }
            Ok(pb::ListEventsResponse {
                events,
                next_page_token: if reached > head.oldest_seq { reached.to_string() } else { String::new() },
                ledger_id: ledger_id(&engine),
                oldest_seq: head.oldest_seq,
            })
        };
        self.threads.read(page).await?
    }
}
