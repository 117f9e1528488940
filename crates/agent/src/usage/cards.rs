//! Whose use a card's load is, and who has no right to it. Pure.

use allotment_api::pb;

use crate::gpu::{Client, Load};

const WHOLE: i32 = 1000;

/// What is known of a process on a card.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Who {
    /// The work of the allocation that has this place in the list.
    Grant(usize),
    Daemon,
    /// The work of no allocation in the list.
    Stranger,
    /// Its environment is closed to the agent.
    Opaque,
    /// The agent sees no process with its id.
    Unseen,
}

/// What one allocation uses of one card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Share {
    pub busy: Option<u32>,
    pub memory_bytes: Option<u64>,
}

pub struct Card<'a> {
    pub load: Load,
    pub clients: Vec<(Client, Who)>,
    pub holders: &'a [(usize, pb::GpuAllocated)],
    pub under_mps: bool,
}

impl Card<'_> {
    pub fn is_granted_whole(&self) -> bool {
        self.holders.iter().any(|(_, gpu)| gpu.millis >= WHOLE)
    }

    /// One for each holder, and one for each other allocation that uses it.
    pub fn shares(&self) -> Vec<(usize, Share)> {
        let users = self.clients.iter().filter_map(|(_, who)| match who {
            Who::Grant(grant) => Some(*grant),
            _ => None,
        });
        let mut grants: Vec<_> = self.holders.iter().map(|(grant, _)| *grant).chain(users).collect();
        grants.sort_unstable();
        grants.dedup();
        grants.into_iter().map(|grant| (grant, self.share(grant))).collect()
    }

    fn share(&self, grant: usize) -> Share {
        if self.holders.iter().any(|(holder, gpu)| *holder == grant && gpu.millis >= WHOLE) {
            return Share { busy: self.load.busy, memory_bytes: self.load.memory_bytes };
        }
        let own =
            || self.clients.iter().filter(|(_, who)| *who == Who::Grant(grant)).map(|(client, _)| client);
        // Any of these may be its work, started without the variable.
        let has_doubtful = || self.clients.iter().any(|(_, who)| !matches!(who, Who::Grant(_) | Who::Daemon));
        if own().next().is_none() && (self.load.clients.is_none() || has_doubtful() || self.under_mps) {
            return Share { busy: self.load.busy.filter(|busy| *busy == 0), memory_bytes: None };
        }
        let busy = own().map(|client| client.busy).sum::<Option<u32>>().map(|busy| busy.min(WHOLE as u32));
        Share {
            // Under MPS the driver puts all of the time down to one process.
            busy: busy.filter(|_| !self.under_mps || self.load.busy == Some(0)),
            memory_bytes: own().map(|client| client.memory_bytes).sum(),
        }
    }

    /// The processes that use it without a grant, as far as this list of holders goes. One that could be a
    /// holder's or a daemon gets the benefit of the doubt. `same_pids` is whether NVML's ids are surely the agent's.
    pub fn suspects(&self, same_pids: bool) -> Vec<u32> {
        let is_free = self.holders.is_empty();
        let is_suspect = |(client, who): &&(Client, Who)| match who {
            Who::Grant(grant) => !self.holders.iter().any(|(holder, _)| holder == grant),
            Who::Daemon => false,
            Who::Stranger => is_free || (same_pids && !self.is_granted_whole()),
            Who::Opaque => is_free,
            // Otherwise it may be a display server, or the MPS server.
            Who::Unseen => is_free && client.computes && !self.under_mps,
        };
        self.clients.iter().filter(is_suspect).map(|(client, _)| client.pid).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Who::*;
    use super::*;

    /// Held by the grants 0, 1 and so on. The processes are 1, 2 and so on, and use 100 and 10 times that.
    fn with_card<T>(held: &[i32], users: &[Who], under_mps: bool, look: impl Fn(&Card) -> T) -> T {
        let client = |pid| Client {
            pid,
            computes: true,
            busy: Some(100 * pid),
            memory_bytes: Some((10 * pid).into()),
        };
        let clients: Vec<_> = (1..).map(client).zip(users.iter().copied()).collect();
        let listed = Some(clients.iter().map(|(client, _)| *client).collect());
        let load = Load { busy: Some(900), memory_bytes: Some(99), clients: listed };
        let gpus = held.iter().map(|&millis| pb::GpuAllocated { millis, ..Default::default() });
        look(&Card { load, clients, holders: &Vec::from_iter(gpus.enumerate()), under_mps })
    }

    fn shares(held: &[i32], users: &[Who], under_mps: bool) -> Vec<(Option<u32>, Option<u64>)> {
        let shares = with_card(held, users, under_mps, |card| card.shares());
        shares.iter().map(|(_, share)| (share.busy, share.memory_bytes)).collect()
    }

    #[test]
    fn a_whole_card_is_its_holders_and_a_shared_one_goes_by_process() {
        assert_eq!(
            shares(&[1000], &[Unseen, Grant(5)], false),
            [(Some(900), Some(99)), (Some(200), Some(20))]
        );
        let users = [Grant(0), Daemon, Grant(0)];
        assert_eq!(shares(&[500, 500], &users, false), [(Some(400), Some(40)), (Some(0), Some(0))]);
    }

    #[test]
    fn a_share_that_cannot_be_told_is_unset() {
        assert_eq!(shares(&[500], &[Unseen], false), [(None, None)]);
        assert_eq!(shares(&[500], &[Opaque], false), [(None, None)]);
        assert_eq!(shares(&[500], &[Stranger], false), [(None, None)]);
        assert_eq!(shares(&[500, 500], &[Grant(0), Daemon], true), [(None, Some(10)), (None, None)]);
    }

    #[test]
    fn nobody_is_accused_who_could_be_a_holder_or_a_daemon() {
        let users = [Grant(0), Grant(7), Daemon, Stranger, Opaque, Unseen];
        for (held, same_pids, under_mps, accused) in [
            (&[][..], true, false, &[1, 2, 4, 5, 6][..]),
            (&[], false, true, &[1, 2, 4, 5]),
            (&[250], true, false, &[2, 4]),
            (&[250], false, false, &[2]),
            (&[1000], true, false, &[2]),
        ] {
            assert_eq!(
                with_card(held, &users, under_mps, |card| card.suspects(same_pids)),
                accused,
                "{held:?}"
            );
        }
    }
}
