//! Nobody delays the first in line, nobody waits in vain, and no victim could be spared.
//!
//! These checks go by no shares and no habits, so they know only who may be first. A promise must then hold for
//! one of those. Bookings override reservations, so little is checked here while there are any.

use std::sync::Arc;

use allotment_ledger::*;
use allotment_resources::{Amount, NameMap, Need, ResourceRequest};

use super::QueueAuditor;

/// Whether the ledger's search for it is exact, and the auditor's too.
pub(super) fn is_plain(request: &ResourceRequest) -> bool {
    request.rules.is_empty() && request.need.demands().count() <= 1
}

fn yields(victim: &Allocation, to: &ResourceRequest) -> bool {
    let (preemptible, borrowed, priority) = (victim.preemptible, victim.details.borrowed, victim.priority);
    ((preemptible || borrowed) && priority < to.priority) || (borrowed && victim.tenant != to.tenant)
}

impl QueueAuditor {
    /// Whether it fits once the allocations that are `gone` have ended.
    fn fits_without(&mut self, request: &ResourceRequest, gone: impl Fn(&Allocation) -> bool) -> bool {
        self.without(gone, |auditor| auditor.books.fits(request, RejectionKind::NotNow))
    }

    /// Within its quota too.
    fn starts_without(&mut self, request: &ResourceRequest, gone: impl Fn(&Allocation) -> bool) -> bool {
        self.fits_without(request, &gone)
            && self.without(gone, |it| it.is_within_quota(request) != Some(false))
    }

    fn without(&mut self, gone: impl Fn(&Allocation) -> bool, ask: impl FnOnce(&mut Self) -> bool) -> bool {
        let books = &mut self.books;
        let grants: Vec<_> = books.nodes.values().map(|node| node.grants.clone()).collect();
        let live = books.live.clone();
        books.live.retain(|_, it| !gone(it));
        books
            .nodes
            .values_mut()
            .for_each(|node| node.grants.retain(|number, _| books.live.contains_key(number)));
        let (answer, books) = (ask(self), &mut self.books);
        books.nodes.values_mut().zip(grants).for_each(|(node, grants)| node.grants = grants);
        books.live = live;
        answer
    }

    fn fits_at(&mut self, request: &ResourceRequest, time: u64) -> bool {
        self.fits_without(request, |it| {
            it.walltime.is_some_and(|walltime| (it.granted_at + walltime).0 + it.notice_ms <= time)
        })
    }

    /// The earliest that walltimes promise, unless that is beyond the horizon.
    fn start_of(&mut self, request: &ResourceRequest) -> Option<u64> {
        let ends = self.books.live.values().filter_map(|it| self.books.walltime_end(it));
        let mut times: Vec<_> = ends.chain([0]).map(|end| end.max(self.books.now)).collect();
        times.sort_unstable();
        let Settings { queue_patience, notice, .. } = self.books.settings;
        let horizon = (Time(self.books.now) + queue_patience + notice).0;
        times.into_iter().find(|&time| time <= horizon && self.fits_at(request, time))
    }

    /// What is reserved for it: only its pools, if they are free later than its nodes.
    fn reserved_for(&mut self, request: &ResourceRequest) -> ResourceRequest {
        let of_nodes = self.start_of(&ResourceRequest { pools: NameMap::default(), ..request.clone() });
        let waits_for_pools = of_nodes.is_some() && of_nodes != self.start_of(request);
        ResourceRequest {
            need: if waits_for_pools { Need::NoNode } else { request.need.clone() },
            ..request.clone()
        }
    }

    /// Those that may be first in line. `None` if the auditor cannot tell that much.
    fn firsts(&mut self) -> Option<Vec<Arc<Waiting>>> {
        if !self.bookings.is_empty() {
            return None;
        }
        let mut all: Vec<_> =
            self.waiting.values().filter(|it| it.request.booking.is_empty()).cloned().collect();
        all.sort_by_key(|it| -it.request.priority);
        let mut firsts = Vec::<Arc<Waiting>>::new();
        for waiting in &all {
            let request = &waiting.request;
            if firsts.first().is_some_and(|first| first.request.priority > request.priority) {
                break;
            }
            let goes_by_arrival = self.books.settings.queue_policy != QueuePolicy::Short;
            if (goes_by_arrival
                && firsts.iter().any(|first| {
                    (&first.request.tenant, &first.request.user) == (&request.tenant, &request.user)
                }))
                || !self.fits_without(request, |_| true)
                || self.is_within_quota(request) == Some(false)
            {
                continue;
            }
            // Its quota may be kept for another.
            let is_rival = |it: &Arc<Waiting>| {
                it.request.tenant == request.tenant
                    && it.request.priority >= request.priority
                    && self.is_within_quota(&it.request) != Some(true)
            };
            if !is_plain(request) || all.iter().any(is_rival) {
                return None;
            }
            firsts.push(waiting.clone());
        }
        Some(firsts).filter(|firsts| !firsts.is_empty())
    }

    fn has_revoked(&self) -> bool {
        self.books.live.values().any(|it| it.details.revoked.is_some())
    }

    /// Of a grant, or of a resize from `old`.
    pub(super) fn check_turn(&mut self, old: Option<&Arc<Allocation>>, new: &Arc<Allocation>) {
        let Some(firsts) = self.firsts() else { return };
        let is_first = firsts.iter().any(|first| new.details.waited.is_some_and(|it| it.id == first.id));
        if is_first || (!new.details.borrowed && new.priority > firsts[0].request.priority) {
            return;
        }
        let is_strict = self.books.settings.queue_policy == QueuePolicy::Fifo;
        assert!(!is_strict || old.is_some(), "{new:?} passes {firsts:?}");
        // The start then rests on leases.
        if self.has_revoked() {
            return;
        }
        let starts: Vec<_> = firsts.iter().map(|first| self.start_of(&first.request)).collect();
        let reserved: Vec<_> = firsts.iter().map(|first| self.reserved_for(&first.request)).collect();
        let last_number = self.books.last_number;
        self.books.follow_allocation(AllocationChange::Resized, new);
        let is_kept = firsts.iter().zip(&reserved).zip(&starts).any(|((first, reserved), start)| {
            self.is_within_quota(&first.request) == Some(true)
                && start.is_none_or(|start| self.fits_at(reserved, start))
        });
        assert!(is_kept, "{new:?} delays {firsts:?}, which would have started at {starts:?}");
        self.books.last_number = last_number;
        let is_sure = starts.iter().all(Option::is_some);
        self.note_if(is_sure && old.is_none(), "backfilled");
        self.note_if(is_sure && old.is_some_and(|old| old.walltime < new.walltime), "extended-beside-first");
        let cpu = |it: &Allocation| it.placements.iter().map(|it| it.amounts[Amount::Cpu]).sum::<u64>();
        self.note_if(is_sure && old.is_some_and(|old| cpu(old) < cpu(new)), "grew-beside-first");
    }

    pub(super) fn check_nothing_could_start(&mut self) {
        let Some(firsts) = self.firsts() else { return };
        let (now, notice) = (Time(self.books.now), self.books.settings.notice);
        assert!(
            firsts.iter().any(|it| !self.fits_without(&it.request, |_| false)),
            "Complete: {firsts:?} could start"
        );
        self.judged.insert("first-waits");
        let ([first], false) = (&firsts[..], self.has_revoked()) else { return };
        let start = self.start_of(&first.request);
        if start.is_none_or(|start| start > (now + notice).0) {
            assert!(
                !self.fits_without(&first.request, |it| yields(it, &first.request)),
                "{first:?} could preempt"
            );
            self.judged.insert("no-victims");
        }
        let Some(start) = start.filter(|_| self.books.settings.queue_policy != QueuePolicy::Fifo) else {
            return;
        };
        for other in self.waiting.clone().into_values().filter(|other| other.id != first.id) {
            let request = &other.request;
            // A third may have a reservation of its own.
            let may_be_between = |it: &Arc<Waiting>| {
                ![first.id, other.id].contains(&it.id) && it.request.priority >= request.priority
            };
            if !self.waiting.values().any(may_be_between)
                && request
                    .walltime
                    .is_some_and(|walltime| (now + walltime).0 + self.books.notice(request) <= start)
                && is_plain(request)
                && !self.has_limits(&request.tenant)
                && self.is_within_quota(request) == Some(true)
            {
                assert!(
                    !self.fits_without(request, |_| false),
                    "Complete: {other:?} could go before {first:?}"
                );
                self.judged.insert("others-wait");
            }
        }
    }

    /// `run` is the events of those that are revoked for this reason.
    pub(super) fn check_victims(&mut self, reason: &str, run: &[Event]) {
        let waiting = self
            .waiting
            .values()
            .find(|it| reason.ends_with(&it.id.to_string()))
            .expect("it names a request")
            .clone();
        let request = &waiting.request;
        let victims = run.iter().map(|event| {
            let Change::Allocation(_, victim) = &event.change else { unreachable!() };
            let old = &self.books.live[&victim.id.number];
            assert!(
                old.details.revoked.is_none() && yields(old, request),
                "{old:?} need not yield to {waiting:?}"
            );
            let revoked =
                old.with(|it| (it.revoked, it.preempted_for) = (Some(reason.into()), Some(waiting.id)));
            assert_eq!(**victim, revoked, "Leased");
            victim.id
        });
        let victims: Vec<_> = victims.collect();

        let is_enough =
            self.starts_without(request, |it| victims.contains(&it.id) || it.details.revoked.is_some());
        assert!(is_enough, "{waiting:?} would still not fit, or be over its quota");
        // Otherwise it may have to leave room for another.
        let is_first =
            self.waiting.values().all(|it| it.id == waiting.id || it.request.priority < request.priority);
        if is_first && is_plain(request) && self.bookings.is_empty() {
            for spared in &victims {
                let fits = self.starts_without(request, |it| it.id != *spared && victims.contains(&it.id));
                assert!(!fits, "{spared} could be spared by {waiting:?}");
            }
            self.judged.insert("preempted");
            self.note_if(victims.len() > 1, "several-victims");
        }
    }
}
