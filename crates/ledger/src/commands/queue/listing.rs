//! The queue for people: each request's place, why it waits, and when it may start.

use std::sync::Arc;
use std::time::Duration;

use allotment_resources::Name;
use foldhash::HashMap;

use crate::schedule::{Place, QueuePosition, Ranking, SLICE};
use crate::{AllocationChange, Change, Ledger, Rejection, Settings, Time, View, Waiting, WaitingId};

/// So many are explained. The others are behind these.
const EXPLAINED: usize = 256;
/// Beside its searches.
const STEPS_TO_EXPLAIN: usize = 200;
/// A forecast copies the ledger and runs it on, which past these sizes would take seconds.
const FORECAST_RECORDS: usize = 200_000;
const FORECAST_REQUESTS: usize = 1000;
/// Each step looks at every request that still waits. This is enough to start the most, one at a time.
const FORECAST_LOOKS: usize = 600_000;
const FORECAST_STEPS: usize = 20_000;
/// In a forecast, every lease is renewed and every client stays until then.
const FOR_EVER: Time = Time(u64::MAX / 2);

pub struct Listed {
    pub waiting: Arc<Waiting>,
    /// `None` for one far back, and for one that is about to be granted.
    pub why: Option<Box<Rejection>>,
    /// No ready, undrained node could serve it beside the bookings, or it waits for one. Such requests come last.
    pub is_parked: bool,
    pub reserved_nodes: Vec<Name>,
    /// If everything runs for its whole walltime, and nothing else arrives.
    pub start: Option<Time>,
}

/// Every waiting request, in order.
pub struct Listing {
    pub entries: Vec<Listed>,
    /// The moment that it is of.
    pub seq: u64,
    pub now: Time,
    pub unix_ms: i64,
    /// Until the forecast, as it keeps old state in memory.
    view: Option<View>,
    settings: Settings,
    /// The positions of those that have yet to be explained, the last first.
    unexplained: Vec<usize>,
}

/// What a listing needs of the ledger. The rest of the work holds nobody up.
pub struct QueueSnapshot {
    places: Vec<Place>,
    parked: Vec<u64>,
    reserved: HashMap<u64, (Vec<Name>, Option<Time>)>,
    due_after: Duration,
    unix_ms: i64,
    view: View,
    settings: Settings,
}

impl Ledger {
    pub fn queue_snapshot(&mut self) -> QueueSnapshot {
        self.settle();
        self.reserve();
        self.walk();
        let plans = self.schedule.plans.in_force.iter().filter(|plan| plan.is_active());
        QueueSnapshot {
            places: self.schedule.order.places(),
            parked: self.schedule.parked.iter().copied().collect(),
            reserved: plans
                .map(|it| (it.waiting.id.number(), (it.nodes().cloned().collect(), it.start)))
                .collect(),
            due_after: Ranking {
                state: &self.state,
                settings: &self.settings,
                habits: &self.schedule.habits,
            }
            .due_after(),
            unix_ms: self.unix_ms,
            view: self.view(),
            settings: self.settings.clone(),
        }
    }

    /// Those on which room is being kept for a waiting request.
    pub fn reserved_nodes(&self) -> Vec<Name> {
        let plans = self.schedule.plans.in_force.iter().filter(|plan| plan.is_active());
        plans.flat_map(|plan| plan.nodes().cloned()).collect()
    }

    /// Says why the next few of a listing wait, and whether more are left.
    pub fn explain(&mut self, listing: &mut Listing) -> bool {
        self.settle();
        let limit = self.schedule.budget.spent() + SLICE;
        while self.schedule.budget.spent() < limit
            && let Some(Listed { waiting, why, .. }) =
                listing.unexplained.pop().map(|at| &mut listing.entries[at])
        {
            self.schedule.budget.spend(STEPS_TO_EXPLAIN);
            if self.waitlist().get(waiting.id).is_some() {
                *why = self.why_not(&waiting.request, QueuePosition::Waiting(waiting.id.number()));
            }
        }
        !listing.unexplained.is_empty()
    }
}

impl QueueSnapshot {
    /// With no reasons, and with starts only for the reservations.
    pub fn into_listing(self) -> Listing {
        let Self { mut places, parked, mut reserved, due_after, unix_ms, view, settings } = self;
        let all: HashMap<_, _> = view.waiting_after(0).map(|it| (it.id.number(), it)).collect();
        let due = places.iter_mut().filter(|place| all[&place.key.number].queued_at + due_after <= view.now);
        due.for_each(Place::make_due);
        places.sort_unstable();
        let numbers =
            places.iter().map(|place| (place.key.number, false)).chain(parked.iter().map(|&it| (it, true)));
        let list = |(number, is_parked)| {
            let (reserved_nodes, start) = reserved.remove(&number).unwrap_or_default();
            Listed { waiting: all[&number].clone(), why: None, is_parked, reserved_nodes, start }
        };
        let entries: Vec<_> = numbers.map(list).collect();
        let first = (0..places.len()).take(EXPLAINED).chain((places.len()..entries.len()).take(EXPLAINED));
        let mut unexplained: Vec<_> = first.collect();
        unexplained.reverse();
        Listing { entries, seq: view.seq, now: view.now, unix_ms, view: Some(view), settings, unexplained }
    }
}

impl Listing {
    /// Gives a start to those that have no reservation, by running a copy of the ledger on. It is slow, and stops early
    /// with what it has when it is no longer `wanted`.
    pub fn forecast(&mut self, is_wanted: impl Fn() -> bool) {
        let Some(view) = self.view.take() else { return };
        let is_timed = |allocation: Arc<crate::Allocation>| allocation.walltime.is_some();
        let has_ends =
            || view.bookings_after(Name::default()).next().is_some() || view.allocations().any(is_timed);
        if self.entries.is_empty() || view.size() > FORECAST_RECORDS || !has_ends() {
            return;
        }
        let first = self.entries.iter().take(FORECAST_REQUESTS);
        let view = view.for_forecast(first.map(|entry| entry.waiting.clone()));
        let Ok(mut ledger) = view.into_ledger(self.settings.clone()) else { return };
        ledger.leases.grace_from = FOR_EVER;
        let unix_ms = |time: Time| self.unix_ms.saturating_add(self.now.until(time).as_millis() as i64);
        ledger.advance(self.now, self.unix_ms);
        let (mut starts, mut looks) = (HashMap::default(), 0);
        for _ in 0..FORECAST_STEPS {
            while ledger.check_next_lease() {}
            ledger.tick_queue(|_| None);
            for event in ledger.take_events() {
                if let Change::Allocation(AllocationChange::Granted, allocation) = event.change {
                    starts.extend(allocation.details.waited.map(|waited| (waited.id, event.time)));
                }
            }
            looks += ledger.waitlist().len();
            let timers =
                [ledger.leases.timers.next(), ledger.schedule.timers.next(), ledger.next_start_or_end()];
            let next = ledger.queue_rest().map(|_| ledger.now()).or(timers.into_iter().flatten().min());
            match next.filter(|&next| {
                next < FOR_EVER && !ledger.waitlist().is_empty() && looks < FORECAST_LOOKS && is_wanted()
            }) {
                Some(next) => ledger.advance(next, unix_ms(next)),
                None => break,
            }
        }
        self.fill(&starts);
    }

    /// In place of a forecast of its own.
    pub fn reuse_forecast(&mut self, earlier: &Self) {
        self.view = None;
        let first = earlier.entries.iter().take(FORECAST_REQUESTS);
        self.fill(&first.filter_map(|entry| Some((entry.waiting.id, entry.start?))).collect());
    }

    fn fill(&mut self, starts: &HashMap<WaitingId, Time>) {
        for entry in &mut self.entries {
            entry.start = entry.start.or(starts.get(&entry.waiting.id).copied());
        }
    }
}
