//! The order among one tenant's users: what is due goes first, and otherwise the lowest score.
//!
//! It shows only in who is served, so a grant is compared with the waiting requests that could have had its place. The
//! auditor learns no habits, so under `short` it compares the scores only of one user, or of one who has had nothing.

use std::collections::BTreeMap;

use allotment_ledger::*;
use allotment_resources::{Amount, Name, Need};

use super::super::clocks::ms;
use super::tenants::holds;
use super::{Command, QueueAuditor};

const KINDS: [Resource; 3] = [Resource::Amount(Amount::Cpu), Resource::Amount(Amount::Memory), Resource::Gpu];
/// Figures that are nearer than by this factor count as a tie, which either may win.
const CLEARLY: f64 = 1.05;

#[derive(Default)]
pub(super) struct Shares {
    /// What each user has held lately, by tenant and user.
    recent: BTreeMap<(Name, Name), [f64; 3]>,
    /// Of the allocations that have ended: the sum of their lengths in milliseconds, and that of the squares.
    lengths: (f64, f64),
    last_step_ms: u64,
    /// The ledger brings the order up to date once a second. Since it surely has, with no time passing: the least and
    /// the greatest wait that has made a request due.
    due_after: Option<(f64, f64)>,
    /// By tenant, unless its last request from the queue was surely not due.
    served_due: BTreeMap<Name, ServedDue>,
}

struct ServedDue {
    user: Name,
    /// The number of the event, if it surely went as a due request.
    seq: Option<u64>,
}

impl QueueAuditor {
    /// Before the books follow the command.
    pub(super) fn follow_time_in_shares(&mut self, command: &Command) {
        match *command {
            Command::Advance { to, .. } => {
                let step = to.0 - self.books.now;
                let kept = 0.5_f64.powf(step as f64 / ms(self.books.settings.share_half_life) as f64);
                self.shares.recent.values_mut().flatten().for_each(|recent| *recent *= kept);
                for live in self.books.live.values() {
                    let recent =
                        self.shares.recent.entry((live.tenant.clone(), live.user.clone())).or_default();
                    for (recent, kind) in recent.iter_mut().zip(&KINDS) {
                        *recent += holds(live, kind) as f64 * (1.0 - kept);
                    }
                }
                (self.shares.last_step_ms, self.shares.due_after) = (step, None);
            }
            Command::TickQueue if std::mem::take(&mut self.shares.last_step_ms) >= 1000 => {
                self.shares.due_after = Some((self.due_after(), self.due_after()));
            }
            Command::Restart { .. } => self.lose_track(),
            _ => {}
        }
    }

    pub(super) fn follow_in_shares(&mut self, change: &Change) {
        match change {
            Change::Allocation(AllocationChange::Ended(_), it) => {
                let length = (self.books.now - it.granted_at.0) as f64;
                self.shares.lengths.0 += length;
                self.shares.lengths.1 += length * length;
                let now = self.due_after();
                self.shares.due_after =
                    self.shares.due_after.map(|(least, most)| (least.min(now), most.max(now)));
            }
            Change::Node(..) | Change::PoolSet(..) | Change::Booking(..) => self.lose_track(),
            _ => {}
        }
    }

    /// The cluster's size has changed, or a tenant's line may have been empty for a moment.
    fn lose_track(&mut self) {
        self.shares.due_after = None;
        self.shares.served_due.values_mut().for_each(|served| served.seq = None);
    }

    fn due_after(&self) -> f64 {
        let ((lengths, squares), patience) =
            (self.shares.lengths, ms(self.books.settings.queue_patience) as f64);
        if lengths > 0.0 { (4.0 * squares / lengths).clamp(2000.0, patience) } else { patience }
    }

    /// `None` if the auditor cannot tell.
    fn is_due_by_age(&self, waiting: &Waiting) -> Option<bool> {
        let ((least, most), age) = (self.shares.due_after?, (self.books.now - waiting.queued_at.0) as f64);
        (age > most * CLEARLY || age * CLEARLY < least).then_some(age > most)
    }

    fn share(&self, tenant: &Name, user: &Name) -> f64 {
        let recent = self.shares.recent.get(&(tenant.clone(), user.clone())).copied().unwrap_or_default();
        let shares = KINDS.iter().zip(recent).map(|(kind, recent)| {
            let own = self.books.live.values().filter(|it| (&it.tenant, &it.user) == (tenant, user));
            let nodes = self.books.nodes.values().map(|node| match kind {
                Resource::Amount(amount) => node.record.capacity.amounts[*amount],
                _ => 1000 * node.record.capacity.gpus.len() as u64,
            });
            let (held, capacity) = (own.map(|it| holds(it, kind)).sum::<u64>(), nodes.sum::<u64>());
            if capacity > 0 { (held as f64).midpoint(recent) / capacity as f64 } else { 0.0 }
        });
        shares.fold(0.0, f64::max)
    }

    /// Whether that is sure. Of two with the same score, the older goes first.
    fn scores_lower(&self, it: &Waiting, than: &Waiting) -> bool {
        let [share, other] = [it, than].map(|it| self.share(&it.request.tenant, &it.request.user));
        let (is_older, is_same_user) =
            (it.id.number() < than.id.number(), it.request.user == than.request.user);
        let length = |it: &Waiting| it.request.walltime.unwrap_or(self.books.settings.queue_patience);
        match self.books.settings.queue_policy {
            QueuePolicy::Short if is_same_user => {
                length(it) < length(than)
                    || (length(it) == length(than) && is_older && it.request.need == than.request.need)
            }
            QueuePolicy::Short => share == 0.0 && other > 0.0,
            _ if is_same_user || share.max(other) == 0.0 => is_older,
            _ => share * CLEARLY < other,
        }
    }

    /// Whether, after a due request, the one with the lowest score has its turn. `None` if the auditor cannot tell.
    fn is_between_due(&self, tenant: &Name) -> Option<bool> {
        let Some(served) = self.shares.served_due.get(tenant) else { return Some(false) };
        let (line, its) = (
            self.waiting.values().filter(|it| it.request.tenant == *tenant),
            self.share(tenant, &served.user),
        );
        let share = |it: &Waiting| self.share(tenant, &it.request.user);
        if line.clone().all(|it| it.request.user == served.user || share(it) > its * CLEARLY) {
            return Some(false);
        }
        let could_fit =
            |it: &Waiting| it.request.rules.is_empty() && self.books.fits(&it.request, RejectionKind::NotNow);
        let is_first = |it: &Waiting| {
            line.clone().all(|other| {
                other.id == it.id
                    || other.request.priority < it.request.priority
                    || (other.request.priority == it.request.priority && self.scores_lower(it, other))
            })
        };
        let has_stood = line.clone().any(|it| Some(it.id.number()) < served.seq && could_fit(it));
        (has_stood && line.clone().any(|it| is_first(it) && could_fit(it) && share(it) * CLEARLY < its))
            .then_some(true)
    }

    /// The rule by which `it` surely goes before `other`.
    fn goes_before(&self, it: &Waiting, other: &Waiting) -> Option<&'static str> {
        let (by_score, is_due) = (self.scores_lower(it, other), self.is_due_by_age(it));
        let by_age = is_due == Some(true) && it.id.number() < other.id.number();
        match self.is_between_due(&it.request.tenant) {
            Some(false) if by_age && !by_score => Some("turn-when-due"),
            _ if !by_score => None,
            Some(true) if self.is_due_by_age(other) == Some(true) && !by_age => Some("turn-between-due"),
            _ if !by_age && self.is_due_by_age(other) != Some(false) => None,
            _ if it.id.number() < other.id.number() => Some("turn-by-arrival"),
            _ if it.request.user == other.request.user => Some("turn-by-walltime"),
            _ => Some("turn-by-share"),
        }
    }

    /// Before the request has left the queue.
    pub(super) fn check_order_of_users(&mut self, grant: &Allocation) {
        let Some(served) = grant.details.waited.map(|it| self.waiting[&it.id.number()].clone()) else {
            return;
        };
        let (request, tenant) = (&served.request, &grant.tenant);
        let is_judged = self.shares.due_after.is_some()
            && self.bookings.is_empty()
            && !self.has_limits(tenant)
            && matches!(request.need, Need::Node(_));
        let rivals = self.waiting.values().filter(|it| {
            let its = &it.request;
            is_judged
                && it.id != served.id
                && (&its.need, &its.pools, &its.rules) == (&request.need, &request.pools, &request.rules)
                && (&its.tenant, its.priority, &its.booking) == (tenant, request.priority, &request.booking)
                && self.is_within_quota(its) == Some(true)
        });
        let mut rules = Vec::new();
        for rival in rivals {
            // A shorter one may backfill where a longer one cannot.
            let is_no_longer = rival.request.walltime.is_some() && rival.request.walltime <= request.walltime;
            let rule = self.goes_before(rival, &served).filter(|_| is_no_longer);
            assert!(rule.is_none(), "{served:?} passes {rival:?}, against {rule:?}");
            rules.extend(self.goes_before(&served, rival));
        }
        self.judged.extend(rules);
        let (is_due, is_between) = (self.is_due_by_age(&served), self.is_between_due(tenant));
        self.shares.served_due.remove(tenant);
        if is_due != Some(false) && is_between != Some(true) || self.shares.due_after.is_none() {
            let seq = (is_due == Some(true) && is_between == Some(false)).then_some(self.books.seq);
            self.shares.served_due.insert(tenant.clone(), ServedDue { user: grant.user.clone(), seq });
        }
    }
}
