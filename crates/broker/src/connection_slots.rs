//! Counts open connections, in all and from each peer.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::access::{AccessSettings, may_log};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Who {
    Address(IpAddr),
    User(u32),
}

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(ip) => ip.fmt(f),
            Self::User(uid) => write!(f, "uid {uid}"),
        }
    }
}

#[derive(Default)]
struct Counts {
    open: u64,
    refused: u64,
    by_peer: HashMap<Who, u64>,
}

#[derive(Default, Clone)]
pub(crate) struct ConnectionSlots(Arc<Mutex<Counts>>);

/// One connection's, until it is dropped.
pub(crate) struct ConnectionSlot(ConnectionSlots, Who);

impl ConnectionSlots {
    pub fn take(&self, who: Who, settings: &AccessSettings) -> Option<ConnectionSlot> {
        let mut counts = self.0.lock();
        let limit = if counts.open >= settings.max_connections {
            "max_connections"
        } else if counts.by_peer.get(&who).is_some_and(|&open| open >= settings.max_connections_per_peer) {
            "max_connections_per_peer"
        } else {
            counts.open += 1;
            *counts.by_peer.entry(who).or_default() += 1;
            return Some(ConnectionSlot(self.clone(), who));
        };
        counts.refused += 1;
        if may_log() {
            tracing::warn!(from = %who, "a connection is refused, since `{limit}` are open");
        }
        None
    }

    pub fn open(&self) -> u64 {
        self.0.lock().open
    }

    /// Since the broker started.
    pub fn refused(&self) -> u64 {
        self.0.lock().refused
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let mut counts = self.0.0.lock();
        counts.open -= 1;
        match counts.by_peer.get_mut(&self.1) {
            Some(open) if *open > 1 => *open -= 1,
            _ => _ = counts.by_peer.remove(&self.1),
        }
    }
}
