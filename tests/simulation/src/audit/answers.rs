//! Whether each answer was true of some state between its call and itself.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use allotment_api::pb::{
    self, ErrorReason, RejectionKind, RenewalStatus, request_resources_response::Result as Decision,
};

use super::accounts::Accounts;
use super::booked::admits;
use super::books::Books;
use super::jobs::Jobs;
use super::timeline::Timeline;
use super::{Coverage, Verdict, Violation, count};
use crate::booker::KEY_TAG;
use crate::history::Exchange;
use crate::{Answer, Call, History, Ms, Rules};

struct Claim<'a> {
    exchange: &'a Exchange,
    answer: &'a Answer,
    answered: Ms,
    window: RangeInclusive<u64>,
}

pub(super) struct Claims<'a> {
    /// The one whose window opens first is last.
    later: Vec<Claim<'a>>,
    open: Vec<Claim<'a>>,
}

impl<'a> Claims<'a> {
    pub fn of(history: &'a History, timeline: &Timeline, coverage: &mut Coverage) -> Self {
        let mut later = Vec::new();
        for exchange in &history.exchanges {
            let kind = exchange.answer.as_ref().map_or("unanswered", |(answered, answer)| {
                let window = timeline.window(exchange.sent, *answered);
                later.push(Claim { exchange, answer, answered: *answered, window });
                kind(answer)
            });
            count(coverage, kind);
        }
        later.sort_by_key(|claim| Reverse(*claim.window.start()));
        Self { later, open: Vec::new() }
    }

    /// Call it for every state, in order.
    pub fn judge(&mut self, books: &Books, accounts: &Accounts, jobs: &Jobs, rules: &Rules) -> Verdict {
        while let Some(claim) = self.later.pop_if(|claim| *claim.window.start() <= books.seq) {
            self.open.push(claim);
        }
        for claim in std::mem::take(&mut self.open) {
            if let Answer::Listed(listed) = claim.answer
                && listed.seq == books.seq
            {
                books.compare(listed)?;
            }
            let verdict = match (&claim.exchange.call, claim.answer) {
                (Call::Usage { by_user }, Answer::Usage(records)) => {
                    ("Usage", accounts.bear_out(records, *by_user, claim.answered))
                }
                (call, answer) if call.is_about_jobs() => ("Kept", jobs.bear_out(call, answer)),
                (call, answer) => check(call, answer, books, rules),
            };
            match verdict {
                (_, true) => {}
                _ if books.seq < *claim.window.end() => self.open.push(claim),
                (promise, false) => {
                    let what =
                        format!("no state after events {:?} bears out {:?}", claim.window, claim.exchange);
                    return Err(Violation { promise, what });
                }
            }
        }
        Ok(())
    }
}

fn kind(answer: &Answer) -> &'static str {
    match answer {
        Answer::Decided(response) => match &response.result {
            Some(Decision::Rejection(why)) if !why.booking.is_empty() => "answered with a booking in the way",
            Some(Decision::Rejection(why)) if why.quota.iter().any(|it| it.name.starts_with("per_user.")) => {
                "answered with a user's limit"
            }
            Some(Decision::Rejection(why)) if why.kind() == RejectionKind::Never => "answered never",
            Some(Decision::Rejection(_)) => "answered not now",
            _ if response.repeated => "answered again",
            _ => "answered otherwise",
        },
        Answer::Refused(ErrorReason::AlreadyEnded) => "answered already ended",
        Answer::Refused(ErrorReason::LimitReached) => "answered limit reached",
        Answer::Refused(ErrorReason::NameTaken) => "answered name taken",
        Answer::Refused(ErrorReason::PermissionDenied) => "answered booked for another",
        Answer::Booked(response) if response.repeated => "answered booked again",
        Answer::Booked(response)
            if matches!(response.result, Some(pb::book_response::Result::Rejection(_))) =>
        {
            "answered not booked"
        }
        Answer::Refused(ErrorReason::KeyConflict) => "answered key in use",
        Answer::Job(_, tasks) if !tasks.is_empty() => "answered with tasks",
        Answer::Usage(_) => "answered with usage",
        Answer::Listed(_) => "answered with a listing",
        _ => "answered otherwise",
    }
}

/// The promise that the answer rests on, and whether this state bears it out.
fn check(call: &Call, answer: &Answer, books: &Books, rules: &Rules) -> (&'static str, bool) {
    let is_live = |shown: &pb::Allocation| books.live.get(&shown.id) == Some(shown);
    let request = if let Call::Ask(ask) = call { ask.request.as_ref() } else { None };
    let is_ours = |key: &String| request.is_none_or(|request| request.key == *key);
    match (call, answer) {
        (Call::Book(book), answer) => ("Booked", booking(book, answer, books)),
        (Call::Unbook(name), Answer::Done | Answer::Refused(ErrorReason::UnknownBooking)) => {
            ("Booked", !books.bookings.contains_key(name))
        }
        (Call::ScheduleDrain(drain), answer) => ("Booked", scheduled_drain(drain, answer, books)),
        (_, Answer::Decided(response)) => match (&response.result, request) {
            (Some(Decision::Allocation(held)), _) => ("Durable", is_live(held) && is_ours(&held.key)),
            (Some(Decision::Waiting(it)), _) => {
                ("Durable", books.waiting.contains_key(&it.id) && is_ours(&it.key))
            }
            (Some(Decision::Rejection(why)), Some(request)) if !why.timed_out => {
                rejection(request, why, books)
            }
            (Some(Decision::Rejection(why)), _) => ("Explained", why.timed_out),
            (None, _) => ("Explained", false),
        },
        (_, Answer::Renewed(renewal)) => {
            let is_true = match (renewal.status(), books.live.get(&renewal.id)) {
                (RenewalStatus::Unknown, _) => books.ended.contains(&renewal.id),
                (status, live) => live.is_some_and(|live| live.revoked == (status == RenewalStatus::Revoked)),
            };
            ("Leased", is_true)
        }
        (_, Answer::Resized(response)) => match &response.result {
            Some(pb::resize_response::Result::Allocation(held)) => ("Durable", is_live(held)),
            _ => ("Explained", response.result.is_some()),
        },
        (_, Answer::Listed(listed)) => ("Durable", listed.seq == books.seq),
        (Call::Release(id) | Call::Revoke { id, force: true }, answer) => {
            ("Durable", *answer == Answer::Done && books.ended.contains(id))
        }
        (Call::Cancel(id), Answer::Done) => ("Durable", !books.waiting.contains_key(id)),
        (Call::Drain { node, drained }, Answer::Done) => {
            ("Durable", books.nodes.get(node).is_some_and(|node| node.drained == *drained))
        }
        (Call::SetPool(pool), Answer::Done) => {
            ("Durable", books.pools.get(&pool.name) == Some(&pool.capacity))
        }
        (Call::Beat(node), Answer::Done) => {
            ("Durable", books.nodes.get(&node.name).is_some_and(|it| it.state() == pb::NodeState::Ready))
        }
        // A machine that has rebooted must wait until its earlier self is missed.
        (Call::Beat(node), Answer::Refused(_)) => ("Durable", books.nodes.contains_key(&node.name)),
        (Call::Ask(_), Answer::Refused(reason)) => {
            let request = request.expect("launchers set it");
            let (earlier, booking) = (books.keys.get(&request.key), books.bookings.get(&request.booking));
            match reason {
                ErrorReason::UnknownBooking => ("Booked", !request.booking.is_empty() && booking.is_none()),
                ErrorReason::PermissionDenied => {
                    ("Booked", booking.is_some_and(|it| !admits(it, &request.tenant, &request.user)))
                }
                ErrorReason::AlreadyEnded => ("Once", earlier.is_some_and(|id| books.ended.contains(id))),
                _ => {
                    let is_full =
                        books.live.len() >= rules.max_allocations || books.waiting.len() >= rules.max_waiting;
                    ("Bounded", *reason == ErrorReason::LimitReached && earlier.is_none() && is_full)
                }
            }
        }
        (Call::Collect(id), Answer::Refused(_)) => ("Durable", !books.waiting.contains_key(id)),
        (Call::Revoke { id, .. }, Answer::Done) => {
            ("Durable", books.live.get(id).map_or(books.ended.contains(id), |live| live.revoked))
        }
        (Call::Resize(resize), Answer::Refused(reason)) => {
            let is_true = match (reason, books.live.get(&resize.id)) {
                (_, None) => books.ended.contains(&resize.id),
                (ErrorReason::StaleRevision, Some(live)) => live.revision != resize.revision,
                (ErrorReason::Revoked, Some(live)) => live.revoked,
                _ => false,
            };
            ("Durable", is_true)
        }
        (Call::Drain { node, .. }, Answer::Refused(_)) => ("Durable", !books.nodes.contains_key(node)),
        (Call::SetQuota(set), Answer::Done) => ("Durable", books.quotas.contains_key(&set.tenant)),
        // Nothing else is ever refused.
        _ => ("Explained", false),
    }
}

/// While a booking lasts, a call with its key gets it again, and any other call for its name is refused.
fn booking(call: &pb::BookRequest, answer: &Answer, books: &Books) -> bool {
    let (known, key) = (books.bookings.get(&call.name), call.request.as_ref().map(|it| &it.key));
    let is_ours = known.is_some_and(|it| it.tags.get(KEY_TAG) == key);
    match answer {
        Answer::Booked(response) => match &response.result {
            Some(pb::book_response::Result::Booking(shown)) => is_ours && known == Some(shown),
            Some(pb::book_response::Result::Rejection(why)) => known.is_none() && !why.message.is_empty(),
            None => false,
        },
        Answer::Refused(ErrorReason::NameTaken) => known.is_some() && !is_ours,
        // Its start has passed.
        Answer::Refused(ErrorReason::InvalidField) => known.is_none() && call.from_unix_ms.is_some(),
        _ => false,
    }
}

fn scheduled_drain(call: &pb::ScheduleDrainRequest, answer: &Answer, books: &Books) -> bool {
    match answer {
        Answer::Booked(response) => {
            matches!(&response.result, Some(pb::book_response::Result::Booking(shown))
            if books.bookings.get(&shown.name) == Some(shown) && shown.placements[0].node == call.node)
        }
        Answer::Refused(ErrorReason::UnknownNode) => !books.nodes.contains_key(&call.node),
        // Its start has passed.
        answer => *answer == Answer::Refused(ErrorReason::InvalidField) && call.from_unix_ms.is_some(),
    }
}

fn rejection(request: &pb::ResourceRequest, why: &pb::Rejection, books: &Books) -> (&'static str, bool) {
    if books.keys.contains_key(&request.key) {
        ("Once", false)
    } else if !why.quota.is_empty() {
        ("Complete", books.quotas.contains_key(&request.tenant))
    } else if !why.behind.is_empty() {
        ("Complete", books.waiting.contains_key(&why.behind))
    } else if !why.booking.is_empty() {
        ("Complete", books.bookings.contains_key(&why.booking))
    } else if books.fits(request, false) {
        ("Complete", false)
    } else {
        (
            "Explained",
            !why.message.is_empty() && books.fits(request, true) == (why.kind() == RejectionKind::NotNow),
        )
    }
}
