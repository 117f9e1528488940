//! Whether each answer was true of some state between its call and itself.

use std::cmp::Reverse;
use std::ops::RangeInclusive;

use allotment_api::pb::{
    self, ErrorReason, RejectionKind, RenewalStatus, request_resources_response::Result as Decision,
};

use super::books::Books;
use super::timeline::Timeline;
use super::{Coverage, Verdict, Violation};
use crate::history::Exchange;
use crate::{Answer, Call, History, Rules};

struct Claim<'a> {
    exchange: &'a Exchange,
    answer: &'a Answer,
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
                later.push(Claim { exchange, answer, window: timeline.window(exchange.sent, *answered) });
                kind(answer)
            });
            *coverage.entry(kind.to_owned()).or_default() += 1;
        }
        later.sort_by_key(|claim| Reverse(*claim.window.start()));
        Self { later, open: Vec::new() }
    }

    /// Call it for every state, in order.
    pub fn judge(&mut self, books: &Books, rules: &Rules) -> Verdict {
        while let Some(claim) = self.later.pop_if(|claim| *claim.window.start() <= books.seq) {
            self.open.push(claim);
        }
        for claim in std::mem::take(&mut self.open) {
            if let Answer::Listed(listed) = claim.answer
                && listed.seq == books.seq
            {
                books.compare(listed)?;
            }
            match check(&claim.exchange.call, claim.answer, books, rules) {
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
            Some(Decision::Rejection(why)) if why.kind() == RejectionKind::Never => "answered never",
            Some(Decision::Rejection(_)) => "answered not now",
            _ if response.repeated => "answered again",
            _ => "answered otherwise",
        },
        Answer::Refused(ErrorReason::AlreadyEnded) => "answered already ended",
        Answer::Refused(ErrorReason::LimitReached) => "answered limit reached",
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
        (Call::Ask(_), Answer::Refused(reason)) => {
            let earlier = request.and_then(|request| books.keys.get(&request.key));
            match reason {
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

fn rejection(request: &pb::ResourceRequest, why: &pb::Rejection, books: &Books) -> (&'static str, bool) {
    if books.keys.contains_key(&request.key) {
        ("Once", false)
    } else if !why.quota.is_empty() {
        ("Complete", books.quotas.contains_key(&request.tenant))
    } else if !why.behind.is_empty() {
        ("Complete", books.waiting.contains_key(&why.behind))
    } else if books.fits(request, false) {
        ("Complete", false)
    } else {
        (
            "Explained",
            !why.message.is_empty() && books.fits(request, true) == (why.kind() == RejectionKind::NotNow),
        )
    }
}
