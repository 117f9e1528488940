//! Waiting: the rules of the queue, of quotas and of accounts. There is no notice, unless a test sets one.

mod accounts;
mod backfill;
mod booking_edges;
mod bookings;
mod depth;
mod drains;
mod idleness;
mod listing;
mod order;
mod preemption;
mod prompt;
mod quotas;
mod starvation;
mod users;
mod waiting;

use std::collections::BTreeMap;

use super::gpus::{cards, fraction, gpu_node, gpus};
use super::*;
use RejectionKind::{Never, NotNow};

const GIB: u64 = 1 << 30;
const HOUR: u64 = 3600;

/// A ledger with helpers that play the broker, and clients who wait.
struct Hall {
    ledger: Ledger,
    settings: Settings,
    journal: Vec<Event>,
    /// The wall clock less ledger time.
    offset_ms: i64,
    /// The requests whose clients are there, and collect at once.
    attended: Vec<WaitingId>,
    /// The second at which each was granted, by number.
    starts: BTreeMap<u64, u64>,
    keys: u64,
}

fn usual() -> Settings {
    // Long silences spare the ticks of hours that pass.
    let (suspect_after, lost_after) = (secs(HOUR), secs(2 * HOUR));
    Settings {
        notice: secs(0),
        queue_policy: QueuePolicy::Easy,
        suspect_after,
        lost_after,
        ..Settings::default()
    }
}

fn under(queue_policy: QueuePolicy) -> Settings {
    Settings { queue_policy, ..usual() }
}

impl Hall {
    fn new(nodes: impl IntoIterator<Item = NodeCapacity>) -> Self {
        Self::with(usual(), nodes)
    }

    fn with(settings: Settings, nodes: impl IntoIterator<Item = NodeCapacity>) -> Self {
        let Rig { ledger, settings, .. } = Rig::with(settings, nodes);
        let (journal, attended, starts) = Default::default();
        Self { ledger, settings, journal, offset_ms: 0, attended, starts, keys: 0 }
    }

    /// Ends a call, as the broker does.
    fn turn(&mut self) {
        self.settle();
        for event in self.ledger.take_events() {
            if let Change::Allocation(AllocationChange::Granted, allocation) = &event.change
                && let Some(waited) = allocation.details.waited
            {
                self.starts.insert(waited.id.number(), event.time.0 / 1000);
                if self.attended.contains(&waited.id) {
                    self.attended.retain(|&id| id != waited.id);
                    self.ledger.renew(allocation.id, None);
                }
            }
            self.journal.push(event);
        }
        self.journal.extend(self.ledger.take_events());
    }

    fn tick(&mut self) {
        let now = self.now();
        self.ledger.tick(|_| Some(now));
        self.ledger.tick_queue(|number| self.attended.iter().any(|id| id.number() == number).then_some(now));
        self.turn();
    }

    /// Lets time pass, waking the ledger whenever it asks to be woken. Every lease is renewed that can be.
    fn wait(&mut self, seconds: u64) {
        let end = self.now() + secs(seconds);
        self.turn();
        loop {
            let next = self.next_tick().map_or(end, |next| next.clamp(self.now(), end));
            self.ledger.advance(next, self.offset_ms + next.0 as i64);
            let view = self.view();
            view.allocations().filter(|it| !it.is_uncollected()).for_each(|it| _ = self.renew(it.id, None));
            self.tick();
            if self.next_tick().is_none_or(|next| next > end) && next == end {
                return;
            }
        }
    }

    fn ask(&mut self, request: ResourceRequest) -> Decision {
        let decision = self.request(&request, &RequestKey::default(), false).unwrap();
        self.turn();
        decision
    }

    #[track_caller]
    fn grant(&mut self, request: ResourceRequest) -> AllocationId {
        match self.ask(request) {
            Decision::Granted(allocation) => allocation.id,
            other => panic!("not granted: {other:?}"),
        }
    }

    #[track_caller]
    fn reject(&mut self, request: ResourceRequest) -> Rejection {
        rejection(self.ask(request))
    }

    /// The waiting request for whose sake this one is rejected.
    #[track_caller]
    fn behind(&mut self, request: ResourceRequest) -> WaitingId {
        let rejection = self.reject(request);
        rejection.behind.unwrap_or_else(|| panic!("{rejection}")).id
    }

    fn offer(&mut self, request: impl Into<Keyed>, wait: Wait) -> Decision {
        self.keys += 1;
        let mut request: Keyed = request.into();
        if request.key.is_empty() {
            request.key = format!("k{}", self.keys).into();
        }
        let decision = self.request_or_wait(&request, &request.request_key(), wait).unwrap();
        if let Decision::Waiting(waiting, _) = &decision {
            self.attended.push(waiting.id);
        }
        self.turn();
        decision
    }

    #[track_caller]
    fn queue_on(&mut self, request: impl Into<Keyed>, wait: Wait) -> WaitingId {
        match self.offer(request, wait) {
            Decision::Waiting(waiting, _) => waiting.id,
            other => panic!("it does not wait: {other:?}"),
        }
    }

    #[track_caller]
    fn queue(&mut self, request: impl Into<Keyed>) -> WaitingId {
        self.queue_on(request, Wait::default())
    }

    fn leave(&mut self, id: WaitingId) {
        self.attended.retain(|&other| other != id);
    }

    fn end(&mut self, id: AllocationId) {
        assert_eq!(self.release(id), Ok(Released::Now));
        self.turn();
    }

    /// The allocation of a request that waited.
    #[track_caller]
    fn grant_of(&self, id: WaitingId) -> AllocationId {
        self.granted_to(id).expect("it has a live grant").id
    }

    fn start(&self, id: WaitingId) -> Option<u64> {
        self.starts.get(&id.number()).copied()
    }

    fn list_queue(&mut self) -> Listing {
        let mut listing = self.queue_snapshot().into_listing();
        while self.explain(&mut listing) {}
        listing
    }

    fn order(&mut self) -> Vec<WaitingId> {
        self.list_queue().entries.iter().map(|entry| entry.waiting.id).collect()
    }

    fn change(&mut self, id: AllocationId, resize: Resize) -> Decision {
        let revision = self.allocation(id).unwrap().revision();
        let decision = self.resize(id, &Resize { revision, ..resize }).unwrap();
        self.turn();
        decision
    }

    fn limit(&mut self, tenant: &str, quota: Quota) {
        self.set_quota(&tenant.into(), quota).unwrap();
        self.turn();
    }

    fn revoked(&self) -> Vec<AllocationId> {
        let revoked = |event: &Event| match &event.change {
            Change::Allocation(AllocationChange::Revoked, allocation) => Some(allocation.id),
            _ => None,
        };
        self.journal.iter().filter_map(revoked).collect()
    }

    /// Comes back from a snapshot, or from every event.
    fn restart(&mut self, from_snapshot: bool) {
        self.turn();
        let mut ledger = if from_snapshot {
            restored(self.view(), &self.settings)
        } else {
            let mut replay = Replay::new(self.id(), self.settings.clone());
            replay
                .apply(&DecodedBatch::decode(&encode_some_events(&self.journal, usize::MAX).1).unwrap(), 1)
                .unwrap();
            replay.finish().unwrap()
        };
        ledger.advance(self.now(), self.offset_ms + self.now().0 as i64);
        ledger.resume();
        ledger.cross_check();
        self.ledger = ledger;
    }
}

impl Deref for Hall {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl DerefMut for Hall {
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }
}

#[track_caller]
fn rejection(decision: Decision) -> Rejection {
    match decision {
        Decision::Rejected(rejection) => *rejection,
        other => panic!("not rejected: {other:?}"),
    }
}

fn counted(name: &str, count: u64) -> NameMap<Count> {
    [(name.into(), Count(count))].into_iter().collect()
}

fn licences(count: u64) -> ResourceRequest {
    ResourceRequest { pools: counted("licence", count), ..ResourceRequest::default() }
}

fn at_most(resource: Resource, most: u64) -> Quota {
    Quota { limits: [(resource, most)].into(), ..Quota::default() }
}

fn cores_at_most(cores: u64) -> Quota {
    at_most(Resource::Amount(Cpu), cores * 1000)
}

fn lending(cores: u64) -> Quota {
    Quota { borrow: Some(true), ..cores_at_most(cores) }
}

fn to_cores(cores: u64) -> Resize {
    let change = with_cores(cores);
    Resize { placements: vec![change], ..Resize::default() }
}

fn to_last(seconds: u64) -> Resize {
    Resize { walltime: Some(secs(seconds)), ..Resize::default() }
}

fn is_granted(decision: Decision) -> bool {
    matches!(decision, Decision::Granted(_))
}
