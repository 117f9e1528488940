//! Audits a ledger in which requests wait. Any command may then end in grants and revocations, so it judges
//! each event by the books as the events before it have left them.

mod bookings;
mod shares;
mod tenants;
mod turns;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use allotment_ledger::*;
use allotment_resources::{Amount, Name, Need, ResourceAllocated, ResourceRequest};

use super::clocks::ms;
use super::{Answer, Auditor, Command};
use crate::keyed::Keyed;
use crate::model::command::is_attended;

#[derive(Default)]
pub struct QueueAuditor {
    pub books: Auditor,
    pub waiting: BTreeMap<u64, Arc<Waiting>>,
    /// When each one's client last called.
    heard: BTreeMap<u64, u64>,
    quotas: BTreeMap<Name, Quota>,
    /// By tenant and user.
    accounts: BTreeMap<(Name, Name), tenants::Account>,
    shares: shares::Shares,
    pub bookings: BTreeMap<Name, bookings::Booked>,
    /// What nodes showed for the scheduled drains that are over.
    past_drains: BTreeSet<Name>,
    unix_ms: i64,
    pub judged: BTreeSet<&'static str>,
}

impl QueueAuditor {
    pub fn new(settings: Settings) -> Self {
        Self { books: Auditor::new(settings), ..Self::default() }
    }

    pub fn audit(&mut self, command: &Command, answer: &Answer, events: &[Event]) {
        self.follow_clocks_for_bookings(command);
        self.follow_time_in_shares(command);
        self.follow_tenants(command);
        self.books.note_promises(command, answer);
        if let Command::Cancel(id) = command {
            self.check_cancel(*id, answer);
        }
        let reason = |event: &Event| match &event.change {
            Change::Allocation(AllocationChange::Revoked, victim) => victim.details.revoked.clone(),
            _ => None,
        };
        for run in events.chunk_by(|a, b| reason(a).is_some() && reason(a) == reason(b)) {
            let preempts = reason(&run[0]).filter(|reason| reason.starts_with("preempted for the waiting"));
            preempts.iter().for_each(|reason| self.check_victims(reason, run));
            for event in run {
                self.books.seq += 1;
                assert_eq!((event.seq, event.time.0), (self.books.seq, self.books.now), "Gapless");
                assert!(
                    preempts.is_some() || self.accepts(command, &event.change),
                    "nothing calls for {event:?}"
                );
                self.follow_in_bookings(&event.change);
                self.follow_in_shares(&event.change);
                self.books.follow(&event.change);
            }
        }
        self.check_answer_about_booking(command, answer);
        match answer {
            Answer::Decision(Decision::Waiting(waiting, _)) => {
                assert_eq!(self.waiting.get(&waiting.id.number()), Some(waiting));
                self.heard.insert(waiting.id.number(), self.books.now);
            }
            Answer::Decision(Decision::Rejected(rejection)) => self.check_rejection(command, rejection),
            Answer::Decision(Decision::Granted(it) | Decision::Repeated(it, Renewal::Renewed { .. }))
                if matches!(command, Command::Wait(..) | Command::Collect(_)) =>
            {
                assert!(!self.books.live[&it.id.number].is_uncollected());
                self.books.promise(it.id, it.ttl);
            }
            _ => {}
        }
        if matches!(command, Command::TickQueue) {
            for waiting in self.waiting.values() {
                let due =
                    [DequeueReason::TimedOut, DequeueReason::Abandoned].map(|why| self.is_due(waiting, why));
                assert_eq!(due, [false; 2], "{waiting:?} should have left");
            }
            self.check_nothing_could_start();
            self.check_bookings_are_kept();
        }
    }

    pub fn inspect(&mut self, view: &View) {
        self.books.inspect(view);
        assert!(
            view.waiting_after(0).eq(self.waiting.values()),
            "Gapless: the queue is not that of the events"
        );
        assert!(
            view.bookings_after(Name::default())
                .map(|it| &**it)
                .eq(self.bookings.values().map(|it| &it.booking)),
            "Gapless: the bookings are not those of the events"
        );
        self.inspect_accounts(view);
    }

    fn note_if(&mut self, met: bool, name: &'static str) {
        self.judged.extend(met.then_some(name));
    }

    fn accepts(&mut self, command: &Command, change: &Change) -> bool {
        let (now, books) = (self.books.now, &self.books);
        match change {
            Change::Queued(waiting) => {
                let Command::Wait(request, wait) = command else { return false };
                self.assert_is_new(request);
                self.waiting.insert(waiting.id.number(), waiting.clone());
                self.heard.insert(waiting.id.number(), now);
                (&waiting.request, &waiting.key, waiting.wait)
                    == (&self.completed(request), &request.request_key(), *wait)
            }
            Change::Dequeued(why, waiting) => {
                let (is_due, name) = match why {
                    DequeueReason::BookingEnded => (self.has_lost_booking(waiting), "BookingEnded"),
                    DequeueReason::Cancelled => {
                        (matches!(command, Command::Cancel(id) if *id == waiting.id), "Cancelled")
                    }
                    DequeueReason::TimedOut => (self.is_due(waiting, *why), "TimedOut"),
                    DequeueReason::Abandoned => (self.is_due(waiting, *why), "Abandoned"),
                };
                self.judged.insert(name);
                is_due && self.waiting.remove(&waiting.id.number()).is_some()
            }
            Change::Booking(change, new) => self.accepts_booking(command, *change, new),
            Change::Node(how, new) => {
                self.books.is_called_for(command, change) || self.is_for_scheduled_drain(*how, new)
            }
            Change::Quota(..) => matches!(command, Command::SetQuota(..)),
            Change::Used(..) => matches!(command, Command::Use(..) | Command::TickQueue),
            Change::Allocation(AllocationChange::Granted, allocation) => {
                let (mut request, key) = match (allocation.details.waited, command) {
                    (Some(waited), _) => {
                        self.judged.insert("granted-from-queue");
                        let waiting = self.waiting.get(&waited.id.number()).expect("Once: it does not wait");
                        (self.completed(&waiting.request), waiting.key.clone())
                    }
                    (None, Command::Request { request, dry_run: false } | Command::Wait(request, _)) => {
                        self.assert_is_new(request);
                        (self.completed(request), request.request_key())
                    }
                    _ => return false,
                };
                if !request.booking.is_empty() {
                    self.check_new_member(&request, allocation);
                    request.terms_mut().walltime = allocation.walltime;
                }
                self.check_grant(&request, &key, allocation);
                self.check_beside_bookings(None, allocation);
                self.check_order_of_users(allocation);
                self.check_quota(None, allocation);
                self.check_turn(None, allocation);
                allocation.details.waited.map(|waited| self.waiting.remove(&waited.id.number()));
                self.accounts
                    .entry(tenants::owner(&allocation.tenant, &allocation.user))
                    .or_default()
                    .grants += 1;
                true
            }
            Change::Allocation(AllocationChange::Resized, new) => {
                let old = books.live[&new.id.number].clone();
                self.check_beside_bookings(Some(&old), new);
                self.check_quota(Some(&old), new);
                self.check_turn(Some(&old), new);
                matches!(command, Command::Resize(id, resize) if *id == new.id && new.walltime == resize.walltime.or(old.walltime))
            }
            Change::Allocation(AllocationChange::Collected, new) => {
                let is_call = matches!(command, Command::Wait(..) | Command::Collect(_) | Command::Renew(..));
                is_call && books.live[&new.id.number].is_uncollected() && !new.is_uncollected()
            }
            Change::Allocation(AllocationChange::Ended(EndReason::NotCollected), it) => {
                let is_late = now >= it.granted_at.0.max(books.resumed) + ms(books.settings.wait_grace);
                self.judged.insert("NotCollected");
                it.is_uncollected() && is_late
            }
            Change::Allocation(AllocationChange::Ended(EndReason::Cancelled), it) => {
                it.is_uncollected()
                    && matches!(command, Command::Cancel(id) if it.details.waited.unwrap().id == *id)
            }
            Change::Allocation(AllocationChange::Revoked, it) if it.details.preempted_for.is_some() => {
                self.yields_to_booking(it)
            }
            Change::Allocation(AllocationChange::Ended(EndReason::Preempted), it)
                if matches!(command, Command::TickQueue) =>
            {
                it.is_uncollected() && self.yields_to_booking(it)
            }
            _ => books.is_called_for(command, change),
        }
    }

    fn is_due(&self, waiting: &Waiting, why: DequeueReason) -> bool {
        let (books, number) = (&self.books, waiting.id.number());
        if why == DequeueReason::TimedOut {
            return waiting
                .wait
                .timeout
                .is_some_and(|timeout| books.now >= waiting.queued_at.0 + ms(timeout));
        }
        !is_attended(number)
            && books.now >= self.heard[&number].max(books.resumed) + ms(books.settings.wait_grace)
    }

    fn assert_is_new(&self, request: &Keyed) {
        assert!(!self.books.with_key(request).is_some_and(|(.., is_owed)| is_owed), "Once: its key was used");
        let mut keys = self.waiting.values().map(|it| &*it.key);
        assert!(request.key.is_empty() || keys.all(|key| *key != request.key), "Once: its key is in use");
    }

    fn check_cancel(&mut self, id: WaitingId, answer: &Answer) {
        let grant =
            self.books.live.values().find(|it| it.details.waited.is_some_and(|waited| waited.id == id));
        let expected = match grant {
            Some(grant) if !grant.is_uncollected() => Answer::Cancelled(Cancelled::TooLate(grant.id)),
            None if !self.waiting.contains_key(&id.number()) => {
                Answer::Failed(Error::NotWaiting(id.to_string().into()))
            }
            _ => Answer::Cancelled(Cancelled::Now),
        };
        assert_eq!(*answer, expected);
        self.note_if(matches!(answer, Answer::Cancelled(Cancelled::TooLate(_))), "too-late");
    }

    /// *Atomic*. Where it goes is judged in the model without a queue, as reservations narrow the choice.
    fn check_grant(&self, request: &ResourceRequest, key: &RequestKey, it: &Allocation) {
        assert!(self.books.fits(request, RejectionKind::NotNow), "Conserved: {it:?} does not fit");
        self.books.check_companions(request, it);
        assert_eq!((&it.key, &it.terms, &it.details.pools), (key, &request.terms, &request.pools));
        check_amounts(&request.need, &it.placements);
    }

    /// *Complete* and *Explained*: what fits is rejected only for a quota, a booking or a request that it names.
    fn check_rejection(&mut self, command: &Command, rejection: &Rejection) {
        let (Command::Request { request, .. } | Command::Wait(request, _)) = command else { return };
        self.note_if(rejection.behind.is_some(), "behind");
        self.note_if(rejection.quota.is_some(), "over-quota");
        let mut excesses = rejection.quota.iter().flat_map(|quota| &quota.excesses);
        self.note_if(
            excesses.any(|it| matches!(it, Excess::Amount { user: Some(_), .. })),
            "over-user-limit",
        );
        if let Some(ahead) = rejection.behind {
            assert!(self.waiting[&ahead.id.number()].request.priority >= request.priority, "{rejection}");
        } else if rejection.quota.is_some() {
            assert!(self.quotas.contains_key(&request.tenant), "{rejection}");
        } else if let Some(booked) = &rejection.booked {
            assert!(self.bookings.contains_key(&booked.name), "{rejection}");
            self.note_if(matches!(booked.cause, BookedCause::InTheWay { .. }), "kept-out");
        } else if turns::is_plain(request) {
            assert!(!self.books.fits(request, rejection.kind), "Complete: {rejection}");
        }
        assert!(
            matches!(command, Command::Request { .. }) || rejection.kind == RejectionKind::Never,
            "it should wait"
        );
    }
}

fn check_amounts(need: &Need, placements: &[ResourceAllocated]) {
    for (part, (demand, processes)) in need.demands().enumerate() {
        let own = placements.iter().filter(|placed| placed.part as usize == part);
        let (count, cpu) =
            own.fold((0, 0), |sum, it| (sum.0 + u64::from(it.processes), sum.1 + it.amounts[Amount::Cpu]));
        let least = demand.amounts[Amount::Cpu];
        let most = if demand.exclusive { u64::MAX } else { (least + demand.more_cpu) * processes };
        assert!(count == processes && (least * processes..=most).contains(&cpu), "Atomic: {placements:?}");
    }
}
