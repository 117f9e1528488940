//! What each tenant and each of its users holds and has held, beside their limits and the usage that was shown.

use std::collections::BTreeMap;

use allotment_api::pb::{self, EventType, event::Subject};

use super::books::Books;
use super::clock::Moment;
use super::events::ROUNDING;
use super::{Verdict, require};
use crate::{Answer, Call, History, Ms};

/// Of thousandths of a core or a card, times milliseconds.
const PER_HOUR: f64 = 1000.0 * 3_600_000.0;

/// A tenant and a user, who is empty for the whole tenant.
type Owner = (String, String);

fn owners(held: &pb::Allocation) -> [Owner; 2] {
    [String::new(), held.user.clone()].map(|user| (held.tenant.clone(), user))
}

/// Thousandths of cores and of cards, and allocations.
fn size(held: &pb::Allocation) -> [i64; 3] {
    let cards = held.placements.iter().flat_map(|it| &it.gpus);
    [held.placements.iter().map(|it| it.cpu_millis).sum(), cards.map(|it| i64::from(it.millis)).sum(), 1]
}

/// Cores and cards times milliseconds, and grants.
fn shown(record: &pb::UsageRecord) -> [i64; 3] {
    let [cpu, gpu] = [record.cpu_hours_granted, record.gpu_hours_granted].map(|it| (it * PER_HOUR).round());
    [cpu as i64, gpu as i64, record.grants]
}

#[derive(Default)]
struct Account {
    /// These two are as [`size`]. The second leaves out what is borrowed.
    held: [i64; 3],
    own: [i64; 3],
    /// Events do not show how much of an outage counts, so usage is known within these bounds. They are as [`shown`].
    least: [i64; 3],
    most: [i64; 3],
}

#[derive(Default)]
pub(super) struct Accounts {
    accounts: BTreeMap<Owner, Account>,
    counted_to: Ms,
}

impl Accounts {
    /// `books` has yet to apply the event.
    pub fn apply(&mut self, event: &pb::Event, moment: Moment, books: &Books) -> Verdict {
        self.counted_to = moment.now;
        for account in self.accounts.values_mut() {
            for at in 0..2 {
                account.least[at] += account.held[at] * moment.served();
                account.most[at] += account.held[at] * moment.gap;
            }
        }
        let Some(Subject::Allocation(held)) = &event.subject else { return Ok(()) };
        let old = books.live.get(&held.id).map(size).unwrap_or_default();
        let new = if event.r#type() == EventType::Ended { [0; 3] } else { size(held) };
        let quota = books.quotas.get(&held.tenant).and_then(|it| it.quota.clone()).unwrap_or_default();
        let user = quota.per_user.unwrap_or_default();
        let is_booked = event.r#type() == EventType::Granted && !held.booking.is_empty();
        let limits = [
            // A tenant's limits do not keep it from what it has booked.
            [quota.cpu_millis, quota.gpu_millis, quota.allocations].map(|it| it.filter(|_| !is_booked)),
            [user.cpu_millis, user.gpu_millis, user.allocations],
        ];
        for (owner, limits) in owners(held).into_iter().zip(limits) {
            let account = self.accounts.entry(owner.clone()).or_default();
            for at in 0..3 {
                let more = new[at] - old[at];
                account.held[at] += more;
                account.own[at] += if held.borrowed { 0 } else { more };
                let is_within =
                    more <= 0 || held.borrowed || limits[at].is_none_or(|it| account.own[at] <= it);
                require!(
                    "Quotas",
                    is_within,
                    "{event:?} takes {owner:?} to {:?}, past {limits:?}",
                    account.own
                );
                let (least, most) = if at < 2 {
                    (-more.abs() * ROUNDING, more.abs() * ROUNDING)
                } else {
                    (more.max(0), more.max(0))
                };
                account.least[at] += least;
                account.most[at] += most;
            }
        }
        Ok(())
    }

    /// Whether usage could be as in the records, by the time of the answer.
    pub fn bear_out(&self, records: &[pb::UsageRecord], by_user: bool, answered: Ms) -> bool {
        let since = (answered - self.counted_to).max(0);
        let is_true = |record: &pb::UsageRecord| {
            self.accounts.get(&(record.tenant.clone(), record.user.clone())).is_some_and(|it| {
                let most = |at: usize| it.most[at] + if at < 2 { it.held[at] * since } else { 0 };
                (0..3).all(|at| (it.least[at]..=most(at)).contains(&shown(record)[at]))
            })
        };
        let is_asked_for = |user: &String| user.is_empty() != by_user;
        records.iter().all(is_true)
            && records.iter().filter(|it| is_asked_for(&it.user)).count()
                == self.accounts.keys().filter(|(_, user)| is_asked_for(user)).count()
    }
}

/// Users' records sum to their tenant's, and no record shrinks, whatever crashes between two answers.
pub(super) fn compare_answers(history: &History) -> Verdict {
    let mut answers: Vec<(Ms, Ms, &[pb::UsageRecord])> = Vec::new();
    for exchange in &history.exchanges {
        if let (Call::Usage { .. }, Some((answered, Answer::Usage(records)))) =
            (&exchange.call, &exchange.answer)
        {
            answers.push((exchange.sent, *answered, records));
        }
    }
    answers.sort_by_key(|(_, answered, _)| *answered);
    for &(sent, _, records) in &answers {
        let earlier = &answers[..answers.partition_point(|(_, answered, _)| *answered < sent)];
        for record in records {
            let of_tenant = |it: &&pb::UsageRecord| it.tenant == record.tenant;
            let users = records.iter().filter(of_tenant).filter(|it| !it.user.is_empty()).map(shown);
            let sum = users.reduce(|sum, it| [0, 1, 2].map(|at| sum[at] + it[at]));
            let adds_up = !record.user.is_empty() || sum.is_none_or(|sum| sum == shown(record));
            require!("Usage", adds_up, "the users do not sum to their tenant in {records:?}");
            let before =
                earlier.iter().rev().flat_map(|it| it.2).filter(of_tenant).find(|it| it.user == record.user);
            let has_grown =
                before.is_none_or(|before| (0..3).all(|at| shown(before)[at] <= shown(record)[at]));
            require!("Usage", has_grown, "{before:?} was shown, and later {record:?}");
        }
    }
    Ok(())
}
