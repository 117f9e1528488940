//! The queue for people: each request's place, why it waits, and when it may start.

use std::sync::Arc;

use foldhash::HashMap;

use crate::schedule::QueuePosition;
use crate::{AllocationChange, Change, Ledger, Rejection, Settings, Time, View, Waiting, WaitingId};

/// So many are explained, at some microseconds each. The others are behind these.
const EXPLAINED: usize = 256;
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
    /// No ready, undrained node could serve it. Such requests come last.
    pub is_parked: bool,
    pub reserved_nodes: Vec<allotment_resources::Name>,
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
}

impl Ledger {
    pub fn list_queue(&mut self) -> Listing {
        self.settle();
        self.reserve();
        self.walk();
        let mut numbers = self.schedule.order.numbers();
        let in_order = numbers.len();
        numbers.extend(&self.schedule.parked);
        let list = |(at, number): (usize, u64)| {
            let (waiting, is_parked) = (self.schedule.entries[&number].waiting.clone(), at >= in_order);
            let is_explained = if is_parked { at - in_order } else { at } < EXPLAINED;
            let why = is_explained
                .then(|| self.why_not(&waiting.request, QueuePosition::Waiting(number)))
                .flatten();
            let plan = self
                .schedule
                .plans
                .in_force
                .iter()
                .take_while(|_| is_explained)
                .find(|plan| plan.waiting.id == waiting.id);
            let (reserved_nodes, start) =
                plan.map_or((Vec::new(), None), |plan| (plan.nodes.clone(), plan.start));
            Listed { waiting, why, is_parked, reserved_nodes, start }
        };
        let entries = numbers.into_iter().enumerate().map(list).collect();
        Listing {
            entries,
            seq: self.seq(),
            now: self.state.now(),
            unix_ms: self.unix_ms,
            view: Some(self.view()),
            settings: self.settings.clone(),
        }
    }
}

impl Listing {
    /// Gives a start to those that have no reservation, by running a copy of the ledger on. It is slow.
    pub fn forecast(&mut self) {
        let Some(view) = self.view.take() else { return };
        let is_timed = |allocation: Arc<crate::Allocation>| allocation.walltime.is_some();
        if self.entries.is_empty() || view.size() > FORECAST_RECORDS || !view.allocations().any(is_timed) {
            return;
        }
        let first = self.entries.iter().take(FORECAST_REQUESTS);
        let view = view.for_forecast(first.map(|entry| entry.waiting.clone()));
        let Ok(mut ledger) = view.into_ledger(self.settings.clone()) else { return };
        ledger.leases.grace_from = FOR_EVER;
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
            let timers = [ledger.leases.timers.next(), ledger.schedule.timers.next()];
            let next = ledger.has_queue_work().then_some(ledger.now()).or(timers.into_iter().flatten().min());
            match next
                .filter(|&next| next < FOR_EVER && !ledger.waitlist().is_empty() && looks < FORECAST_LOOKS)
            {
                Some(next) => ledger.advance(next, ledger.tenants().unix_ms(next)),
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
