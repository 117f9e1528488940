//! Who last spoke for each node, and when. An unchanged heartbeat stops here, and never takes a turn
//! at the ledger.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use allotment_ledger::{Change, Event, NodeChange, Time};
use allotment_resources::Name;
use dashmap::DashMap;

/// One heartbeat stream. Others can tell when it has ended.
#[derive(Default)]
pub struct Session(Arc<()>);

/// There is one only while the ledger holds the node ready, with the report that `digest` stands for.
struct Pulse {
    session: Weak<()>,
    instance: Name,
    digest: blake3::Hash,
    heard: Time,
}

impl Pulse {
    fn is_of(&self, session: &Session) -> bool {
        self.session.as_ptr() == Arc::as_ptr(&session.0)
    }
}

#[derive(Default)]
pub struct Liveness {
    pulses: DashMap<Name, Pulse>,
    /// Ledger time, as of the clock's last reading.
    now: AtomicU64,
}

impl Liveness {
    pub(crate) fn set_time(&self, now: Time) {
        self.now.store(now.0, Ordering::Relaxed);
    }

    pub(crate) fn now(&self) -> Time {
        Time(self.now.load(Ordering::Relaxed))
    }

    /// Notes a beat, if it only repeats the last report that the ledger took from this stream.
    pub fn beat(&self, node: &str, session: &Session, digest: blake3::Hash) -> bool {
        let pulse = self.pulses.get_mut(node).filter(|pulse| pulse.is_of(session) && pulse.digest == digest);
        pulse.map(|mut pulse| pulse.heard = self.now()).is_some()
    }

    /// Notes a report that the ledger took. Call it in the same turn.
    pub fn accept(&self, node: Name, session: &Session, instance: Name, digest: blake3::Hash) {
        self.pulses
            .insert(node, Pulse { session: Arc::downgrade(&session.0), instance, digest, heard: self.now() });
    }

    pub fn speaks_for(&self, node: &str, session: &Session) -> bool {
        self.pulses.get(node).is_some_and(|pulse| pulse.is_of(session))
    }

    /// Whether the agent process `instance` is the one whose beats keep the node ready.
    pub fn is_agent(&self, node: &str, instance: &Name) -> bool {
        self.pulses.get(node).is_some_and(|pulse| pulse.instance == *instance)
    }

    /// When another agent process, whose stream is still open, last spoke for the node. A stream that
    /// names no instance is a process of its own.
    pub fn rival(&self, node: &str, session: &Session, instance: Option<&Name>) -> Option<Time> {
        let pulse = self.pulses.get(node)?;
        let other =
            !pulse.is_of(session) && instance.is_none_or(|ours| ours.is_empty() || *ours != pulse.instance);
        (other && pulse.session.strong_count() > 0).then_some(pulse.heard)
    }

    pub(crate) fn last_heard(&self, node: &str) -> Option<Time> {
        self.pulses.get(node).map(|pulse| pulse.heard)
    }

    /// The next beat of a node that is no longer ready must reach the ledger.
    pub(crate) fn follow(&self, events: &[Event]) {
        for event in events {
            if let Change::Node(NodeChange::Suspect | NodeChange::Lost | NodeChange::Removed, node) =
                &event.change
            {
                self.pulses.remove(node.name());
            }
        }
    }

    pub(crate) fn clear(&self) {
        self.pulses.clear();
    }
}
