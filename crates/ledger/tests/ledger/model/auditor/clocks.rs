//! *Leased* and *Calm*: when a lease runs out, and when a silent node takes its next step.

use std::time::Duration;

use allotment_ledger::*;
use allotment_resources::Terms;

use super::{Answer, Auditor, Command, Seen};

pub(super) fn ms(duration: Duration) -> u64 {
    duration.as_millis() as u64
}

impl Auditor {
    /// Follows what no event tells: time, heartbeats and renewals.
    pub(super) fn note_promises(&mut self, command: &Command, answer: &Answer) {
        let is_ready = |node: &Seen| node.record.state == NodeState::Ready;
        match (command, answer) {
            (Command::Advance { to, .. }, _) => self.now = to.0,
            (Command::Resume | Command::Restart { .. }, _) => self.resumed = self.now,
            (Command::Beat(names), _) => names.iter().for_each(|name| self.hear(name)),
            (Command::Report(report), Answer::Done) => self.hear(&report.capacity.name),
            (Command::Leave(name), _) if self.nodes.get(name).is_some_and(is_ready) => self.hear(name),
            (Command::Renew(id, _), Answer::Renewal(Renewal::Renewed { ttl, .. })) => self.promise(*id, *ttl),
            (
                Command::Request { dry_run: false, .. },
                Answer::Decision(
                    Decision::Granted(allocation) | Decision::Repeated(allocation, Renewal::Renewed { .. }),
                ),
            ) => self.promise(allocation.id, allocation.ttl),
            _ => {}
        }
    }

    fn hear(&mut self, name: &str) {
        if let Some(node) = self.nodes.get_mut(name) {
            node.heard = self.now;
        }
    }

    /// A later, shorter renewal takes back nothing that was promised.
    pub(super) fn promise(&mut self, id: AllocationId, ttl: Option<Duration>) {
        let promised = self.promised.entry(id.number).or_default();
        *promised = (*promised).max(self.now + ttl.map_or(0, ms));
    }

    /// A grace takes the place of the first half of the broker's notice.
    pub(super) fn notice(&self, terms: &Terms) -> u64 {
        let usual = ms(self.settings.notice);
        terms.grace.map_or(usual, |grace| ms(grace) + usual / 2)
    }

    pub(super) fn lease_end(&self, allocation: &Allocation) -> Option<u64> {
        let fresh = self.resumed + ms(allocation.ttl?);
        Some(self.promised[&allocation.id.number].max(fresh) + self.notice(allocation))
    }

    pub(super) fn walltime_end(&self, allocation: &Allocation) -> Option<u64> {
        Some(allocation.granted_at.0 + ms(allocation.walltime?) + self.notice(allocation))
    }

    pub(super) fn most_are_silent(&self) -> bool {
        let lasting = || {
            self.nodes.values().filter(|node| {
                !node.record.ephemeral && !node.record.stopped && node.record.state != NodeState::Lost
            })
        };
        let silent = lasting().filter(|node| node.record.state != NodeState::Ready).count();
        silent >= 5 && silent > lasting().count() / 2
    }

    /// Whether `wait` has passed since `from`, all of it with a broker that could hear most nodes.
    fn has_waited(&self, from: u64, wait: Duration) -> bool {
        !self.mass_silence && self.now >= from.max(self.resumed).max(self.mass_silence_ended) + ms(wait)
    }

    pub(super) fn is_due_suspect(&self, node: &Seen) -> bool {
        node.record.state == NodeState::Ready
            && self.now >= node.heard.max(self.resumed) + ms(self.settings.suspect_after)
    }

    pub(super) fn is_due_lost(&self, node: &Seen) -> bool {
        node.record.state == NodeState::Suspect && self.has_waited(node.heard, self.settings.lost_after)
    }

    /// An ephemeral node that has been lost for long enough to be removed.
    pub(super) fn is_gone(&self, node: &Seen) -> bool {
        node.record.ephemeral
            && node.record.state == NodeState::Lost
            && self.has_waited(node.in_state_since, self.settings.remove_ephemeral_after)
    }

    /// After a tick, nothing that is due is left undone.
    pub(super) fn assert_nothing_is_overdue(&self) {
        for live in self.live.values() {
            let mut ends = self.lease_end(live).into_iter().chain(self.walltime_end(live));
            assert!(ends.all(|end| end > self.now), "Leased: {live:?} should have ended");
        }
        for (name, node) in &self.nodes {
            assert!(!self.is_due_suspect(node), "{name} should be suspect");
            // A node is suspect for at least a heartbeat period, in which a mass silence can show.
            let was_suspect_a_while = self.now >= node.in_state_since + ms(self.settings.suspect_after) / 3;
            assert!(!(self.is_due_lost(node) && was_suspect_a_while), "{name} should be lost");
            let holders = node.grants.keys().map(|number| &self.live[number]);
            let mut working = holders.filter(|live| super::work_nodes(live).any(|node| node == name));
            let all_revoked = working.all(|live| live.details.revoked.is_some());
            assert!(!self.is_gone(node) || all_revoked, "the holders on {name} should be told to stop");
        }
    }
}
