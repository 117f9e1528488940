//! Wakes a watcher of some nodes or allocations only for the events that concern them.
//!
//! Every running job may watch its own allocation. If each looked at every event, watching would cost
//! jobs times events.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use allotment_ledger::{Change, Event};
use allotment_resources::Name;
use foldhash::HashMap;
use tokio::sync::Notify;

/// For a watcher that is not reading. Past it, the last span grows over the events between.
const MAX_SPANS: usize = 256;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Subject {
    Node(Name),
    Allocation(u64),
}

#[derive(Default)]
struct Inbox {
    /// The events that concern the watcher, oldest first.
    spans: Mutex<VecDeque<RangeInclusive<u64>>>,
    woken: Notify,
}

type Inboxes = HashMap<Subject, Vec<Arc<Inbox>>>;

#[derive(Default)]
pub(crate) struct WatchWakeups(Arc<Mutex<Inboxes>>);

/// One watcher's, until it is dropped.
pub struct Wakeup {
    inboxes: Arc<Mutex<Inboxes>>,
    subjects: Vec<Subject>,
    inbox: Arc<Inbox>,
    /// The events that the watcher has yet to look at.
    span: RangeInclusive<u64>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl WatchWakeups {
    /// `last_seq` gives the last event that is published. The watcher must look at all up to it.
    pub fn set(&self, subjects: Vec<Subject>, last_seq: impl FnOnce() -> u64) -> Wakeup {
        let (mut inboxes, inbox) = (lock(&self.0), Arc::<Inbox>::default());
        subjects.iter().for_each(|subject| inboxes.entry(subject.clone()).or_default().push(inbox.clone()));
        Wakeup { inboxes: self.0.clone(), subjects, inbox, span: 0..=last_seq() }
    }

    /// Wakes the watchers of `events`, and has them published before another watcher can be added.
    pub fn wake(&self, events: &[Event], publish: impl FnOnce()) {
        let inboxes = lock(&self.0);
        for event in events.iter().take_while(|_| !inboxes.is_empty()) {
            let ring = |subject| {
                inboxes
                    .get(&subject)
                    .into_iter()
                    .flatten()
                    .for_each(|inbox| inbox.ring(event.seq..=event.seq))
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
                Change::PoolSet(..) | Change::PoolRemoved(..) | Change::MassSilence(_) => {}
                Change::Queued(_) | Change::Dequeued(..) | Change::Quota(..) | Change::Used(..) => {}
            }
        }
        publish();
    }

    /// Like `ring`, for events that are not at hand.
    pub fn wake_all(&self, span: RangeInclusive<u64>, publish: impl FnOnce()) {
        let inboxes = lock(&self.0);
        inboxes.values().flatten().filter(|_| !span.is_empty()).for_each(|inbox| inbox.ring(span.clone()));
        publish();
    }
}

impl Inbox {
    fn ring(&self, events: RangeInclusive<u64>) {
        let mut spans = lock(&self.spans);
        let full = spans.len() == MAX_SPANS;
        match spans.back_mut() {
            Some(last) if full || *events.start() <= last.end() + 1 => *last = *last.start()..=*events.end(),
            Some(_) => spans.push_back(events),
            None => {
                spans.push_back(events);
                self.woken.notify_one();
            }
        }
    }
}

impl Wakeup {
    /// The next events, from `next` on, among which some may concern the watcher. If there are none,
    /// no event that was published before this call does.
    pub fn span(&mut self, next: u64) -> Option<RangeInclusive<u64>> {
        while *self.span.end() < next {
            self.span = lock(&self.inbox.spans).pop_front()?;
        }
        Some(next.max(*self.span.start())..=*self.span.end())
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
