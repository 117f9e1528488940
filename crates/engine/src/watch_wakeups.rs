//! Wakes a watcher of some nodes or allocations only for the events that concern them.
//!
//! Every running job may watch its own allocation. If each looked at every event, watching would cost
//! jobs times events. Its inbox holds those events too, as far as there is room: watchers that fall behind the ring would
//! each decode the whole journal for a few of them, and never catch up.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allotment_ledger::{Change, Event};
use allotment_resources::Name;
use foldhash::HashMap;
use tokio::sync::Notify;

use crate::feed::Run;

/// For a watcher that is not reading: the most spans, and the most that have their event. Past them, the last span
/// grows over the events between.
const MAX_SPANS: usize = 256;
const MAX_HELD: usize = 16_384;
/// Of the events in all inboxes together.
const MAX_HELD_WEIGHT: usize = 64 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Node(Name),
    Allocation(u64),
}

/// One event, which counts towards the weight of all that are held.
struct Held(Run, Arc<AtomicUsize>);

impl Drop for Held {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0[0].weight(), Relaxed);
    }
}

type Span = (RangeInclusive<u64>, Option<Held>);

#[derive(Default)]
struct Inbox {
    /// The events that concern the watcher, oldest first.
    spans: Mutex<VecDeque<Span>>,
    woken: Notify,
}

type Inboxes = HashMap<Subject, Vec<Arc<Inbox>>>;

#[derive(Default)]
pub(crate) struct WatchWakeups(Arc<Mutex<Inboxes>>, Arc<AtomicUsize>);

/// One watcher's, until it is dropped.
pub struct Wakeup {
    inboxes: Arc<Mutex<Inboxes>>,
    subjects: Vec<Subject>,
    inbox: Arc<Inbox>,
    /// The events that the watcher has yet to look at.
    span: Span,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl WatchWakeups {
    /// `last_seq` gives the last event that is published. The watcher must look at all up to it.
    pub fn set(&self, subjects: Vec<Subject>, last_seq: impl FnOnce() -> u64) -> Wakeup {
        let (mut inboxes, inbox) = (lock(&self.0), Arc::<Inbox>::default());
        subjects.iter().for_each(|subject| inboxes.entry(subject.clone()).or_default().push(inbox.clone()));
        Wakeup { inboxes: self.0.clone(), subjects, inbox, span: (0..=last_seq(), None) }
    }

    /// Wakes the watchers of `events`, and has them published before another watcher can be added.
    pub fn wake(&self, events: &[Event], publish: impl FnOnce()) {
        let inboxes = lock(&self.0);
        for event in events.iter().take_while(|_| !inboxes.is_empty()) {
            let hold = || {
                let has_room = self.1.load(Relaxed) < MAX_HELD_WEIGHT;
                has_room.then(|| {
                    self.1.fetch_add(event.weight(), Relaxed);
                    Held(Arc::new(vec![event.clone()]), self.1.clone())
                })
            };
            let ring = |subject| {
                inboxes
                    .get(&subject)
                    .into_iter()
                    .flatten()
                    .for_each(|inbox| inbox.ring(event.seq..=event.seq, hold))
            };
            match &event.change {
                Change::Allocation(_, allocation) | Change::Judged(_, allocation) => {
                    ring(Subject::Allocation(allocation.id.number));
                    let nodes = allocation
                        .placements
                        .iter()
                        .chain(allocation.companions())
                        .map(|placement| &placement.node);
                    nodes.chain(allocation.vacated()).for_each(|node| ring(Subject::Node(node.clone())));
                }
                Change::Node(_, node) => ring(Subject::Node(node.name().clone())),
                Change::Booking(_, booking) => {
                    booking.nodes().for_each(|node| ring(Subject::Node(node.clone())))
                }
                Change::PoolSet(..) | Change::PoolRemoved(..) | Change::MassSilence(_) | Change::Job(_) => {}
                Change::Queued(_) | Change::Dequeued(..) | Change::Quota(..) | Change::Used(..) => {}
            }
        }
        publish();
    }

    /// Like `ring`, for events that are not at hand.
    pub fn wake_all(&self, span: RangeInclusive<u64>, publish: impl FnOnce()) {
        let inboxes = lock(&self.0);
        inboxes
            .values()
            .flatten()
            .filter(|_| !span.is_empty())
            .for_each(|inbox| inbox.ring(span.clone(), || None));
        publish();
    }
}

impl Inbox {
    fn ring(&self, events: RangeInclusive<u64>, hold: impl FnOnce() -> Option<Held>) {
        let mut spans = lock(&self.spans);
        let (count, is_known) = (spans.len(), spans.back().is_some_and(|last| last.0.end() >= events.end()));
        let held = (count < MAX_HELD && !is_known).then(hold).flatten();
        match spans.back_mut() {
            Some(_) if is_known => {}
            Some((last, None))
                if held.is_none() && (count >= MAX_SPANS || *events.start() <= last.end() + 1) =>
            {
                *last = *last.start()..=*events.end()
            }
            Some(_) => spans.push_back((events, held)),
            None => {
                spans.push_back((events, held));
                self.woken.notify_one();
            }
        }
    }
}

impl Wakeup {
    /// The next events, from `next` on, among which some may concern the watcher. If there are none,
    /// no event that was published before this call does.
    pub fn span(&mut self, next: u64) -> Option<RangeInclusive<u64>> {
        while *self.span.0.end() < next {
            let mut spans = lock(&self.inbox.spans);
            self.span.1 = None;
            if spans.is_empty() {
                spans.shrink_to(MAX_SPANS);
            }
            self.span = spans.pop_front()?;
        }
        Some(next.max(*self.span.0.start())..=*self.span.0.end())
    }

    /// The one event of the last [`span`](Self::span), if that is at hand.
    pub fn held(&self) -> Option<Run> {
        self.span.1.as_ref().map(|held| held.0.clone())
    }

    pub async fn woken(&self) {
        self.inbox.woken.notified().await;
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        let mut inboxes = lock(&self.inboxes);
        for subject in &self.subjects {
            if let Some(of_subject) = inboxes.get_mut(subject) {
                of_subject.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
                if of_subject.is_empty() {
                    inboxes.remove(subject);
                }
            }
        }
    }
}
