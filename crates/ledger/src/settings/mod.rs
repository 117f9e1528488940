//! What an operator can tune, and the limits that are fixed.

mod policies;

use std::time::Duration;

pub use policies::{Policy, QueuePolicy, UnknownPolicy, UnknownQueuePolicy};

/// Ten times the largest cluster that is measured.
pub const MAX_NODES: usize = 1_000_000;
/// Of one allocation, which must fit one message.
pub const MAX_PLACEMENTS: usize = 4096;
/// They are listed in one message.
pub const MAX_POOLS: usize = 4096;
/// Enough to drain each of as many nodes, or for a month of hourly slots on a dozen cards.
pub const MAX_BOOKINGS: usize = 20_000;
/// Of one node or pool. A grant there costs a look at each.
pub const MAX_BOOKINGS_OF_ONE: usize = 2000;
/// Across the cluster. Each name has an index of its own, as long as the list of nodes.
pub const MAX_RESOURCE_NAMES: usize = 256;
/// Of those that hold something, of those that have a quota, and of the idle ones that keep an account.
pub const MAX_TENANTS: usize = 100_000;
/// Of those that hold nothing and keep an account, in all tenants together.
pub const MAX_IDLE_USERS: usize = 100_000;

/// None of these is stored, so each may differ from one start to the next.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Settings {
    /// Silence after which a node gets no new grants. Too short, and a busy network idles nodes.
    pub suspect_after: Duration,
    /// Silence after which a node's holders are alerted, and another machine may take its name.
    pub lost_after: Duration,
    /// How long an ephemeral node stays lost before it is removed.
    pub remove_ephemeral_after: Duration,
    /// The time that a holder has to stop, after its lease or walltime runs out.
    pub notice: Duration,
    /// The longest grace that a request may ask for. Whoever preempts it waits that long.
    pub max_grace: Duration,
    /// How many keys of ended allocations are remembered for longer than a client retries.
    pub keep_keys: u64,
    /// How many more may be remembered for just that long. Each takes about 25 bytes of memory.
    pub max_recent_keys: u64,
    /// How many ended allocations that have rules are remembered, with their verdicts.
    pub keep_reports: u64,
    /// Live ones. Each takes 200 to 600 bytes of memory.
    pub max_allocations: u64,
    pub policy: Policy,
    pub queue_policy: QueuePolicy,
    /// The most that later requests of a tenant go first, and that shares keep a tenant's first request back. Work
    /// without a walltime is taken to last no longer.
    pub queue_patience: Duration,
    /// How long a waiting request outlasts its client, and a grant waits to be collected.
    pub wait_grace: Duration,
    /// Each takes about a kilobyte of memory.
    pub max_waiting: u64,
    /// After this long, past usage counts half in a tenant's fair share. It is not zero.
    pub share_half_life: Duration,
    /// Of those that have not ended. An array is one. Each takes about two kilobytes of memory, and its script.
    pub max_jobs: u64,
    /// How many ended jobs are remembered, and for how long.
    pub keep_jobs: u64,
    pub keep_jobs_for: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            suspect_after: Duration::from_secs(15),
            lost_after: Duration::from_secs(120),
            remove_ephemeral_after: Duration::from_secs(600),
            notice: Duration::from_secs(10),
            max_grace: Duration::from_secs(300),
            keep_keys: 1_000_000,
            max_recent_keys: 40_000_000,
            keep_reports: 10_000,
            max_allocations: 10_000_000,
            policy: Policy::default(),
            queue_policy: QueuePolicy::default(),
            queue_patience: Duration::from_secs(48 * 3600),
            wait_grace: Duration::from_secs(15),
            max_waiting: 250_000,
            share_half_life: Duration::from_secs(24 * 3600),
            max_jobs: 1_000_000,
            keep_jobs: 200_000,
            keep_jobs_for: Duration::from_secs(30 * 24 * 3600),
        }
    }
}

impl Settings {
    /// A node can miss two beats and stay ready.
    pub fn heartbeat_period(&self) -> Duration {
        self.suspect_after / 3
    }

    /// How long interactive work outlasts its client. More is lost with it than with a place in the queue.
    pub fn session_grace(&self) -> Duration {
        self.wait_grace * 2
    }
}
