//! The broker's side of a run: how long the grant is good for.

mod news;
mod release;

use std::{
    collections::HashSet,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use allotment_client::{
    Client, JoinStream,
    pb::{self, RenewalStatus, RuleStatus},
};
use serde::{Deserialize, Serialize};

pub use self::{news::News, release::Release};
use crate::{Error, Moment};

/// Two renewals can then fail before the lease does.
const RENEWALS_PER_LEASE: u32 = 3;
/// A grant that took longer than this to come has its clocks read again, or they would run short.
const PROMPT: Duration = Duration::from_secs(1);

/// Why work is cut off.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Walltime,
    Lease,
    Revoked,
    Ended,
    SupervisorDied,
    OutOfMemory,
}

impl Cause {
    pub fn words(self) -> &'static str {
        match self {
            Self::Walltime => "its walltime is over",
            Self::Lease => "its lease could not be renewed in time",
            Self::Revoked => "it is revoked",
            Self::Ended => "it has ended, or the broker's ledger was restored or replaced",
            // The wrapper cannot tell of its own death.
            Self::SupervisorDied => "its keeper died",
            Self::OutOfMemory => "it is out of memory",
        }
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Moment,
    pub cause: Cause,
}

/// An allocation, and until when work may run in it.
#[derive(Debug, Clone)]
pub struct Grant {
    pub(crate) client: Client,
    allocation: pb::Allocation,
    owned: bool,
    pub(crate) lease: Option<Lease>,
    pub(crate) walltime_ends: Option<Moment>,
    /// That of a run which has a walltime and no allocation of its own.
    own_walltime_ends: Option<Moment>,
    /// Why the work could not start.
    pub(crate) refused: Option<Cause>,
    /// For one that is joined: it keeps the resources from being freed under this command.
    join_stream: Option<Arc<JoinStream>>,
    /// The rules of whose findings the user has heard.
    told: Arc<Mutex<HashSet<String>>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Lease {
    /// When the last acknowledged call was sent.
    sent: Moment,
    period: Duration,
}

impl Lease {
    fn renewal_due(self) -> Moment {
        self.sent + self.period / RENEWALS_PER_LEASE
    }
}

/// What a renewal has told.
struct Renewal {
    lease: Option<Lease>,
    walltime_ends: Option<Moment>,
    refused: Option<Cause>,
}

fn duration(ms: i64) -> Duration {
    Duration::from_millis(ms.try_into().unwrap_or(0))
}

impl Grant {
    /// One that this process asked for at `sent`, and releases.
    pub fn owned(client: Client, allocation: pb::Allocation, sent: Moment) -> Self {
        let lease = allocation.ttl_ms.map(|ms| Lease { sent, period: duration(ms) });
        let walltime_ends = allocation.walltime_ms.map(|ms| sent + duration(ms));
        Self { owned: true, lease, walltime_ends, ..Self::joined(client, allocation, None) }
    }

    /// Someone else's. Its lease is renewed all the same, since only a renewal proves that it lasts.
    pub fn joined(client: Client, allocation: pb::Allocation, walltime: Option<Duration>) -> Self {
        Self {
            client,
            allocation,
            owned: false,
            lease: None,
            walltime_ends: None,
            own_walltime_ends: walltime.map(|walltime| Moment::now() + walltime),
            refused: None,
            join_stream: None,
            told: Arc::default(),
        }
    }

    pub fn allocation(&self) -> &pb::Allocation {
        &self.allocation
    }

    pub fn is_owned(&self) -> bool {
        self.owned
    }

    /// A line for each finding that has not been given before. Only the owner hears, and not each rank
    /// that has joined.
    pub fn untold(&self, verdicts: &[pb::Verdict]) -> Vec<String> {
        let mut told = self.told.lock().unwrap_or_else(PoisonError::into_inner);
        let singly = verdicts.iter().filter(|_| self.owned).flat_map(|verdict| match &verdict.parts[..] {
            [] => std::slice::from_ref(verdict),
            parts => parts,
        });
        let line = |verdict: &pb::Verdict| {
            let what = match verdict.status() {
                RuleStatus::IssuesFound => "has found an issue",
                RuleStatus::Error => "has failed",
                _ => return None,
            };
            let pb::Verdict { name, message, advice, .. } = verdict;
            let advice = if advice.is_empty() { String::new() } else { format!(" (advice: {advice})") };
            told.insert(name.clone()).then(|| format!("the rule {name} {what}: {message}{advice}"))
        };
        singly.filter_map(line).collect()
    }

    /// Makes sure that work may start, by a renewal unless the grant was asked for a moment ago, at `sent`.
    pub async fn confirm(&mut self, sent: Moment) -> Result<Result<(), Error>, allotment_client::Error> {
        let due = self.lease.is_some_and(|lease| lease.renewal_due().has_passed());
        if self.owned && !due && !(sent + PROMPT).has_passed() {
            return Ok(Ok(()));
        }
        if !self.owned {
            self.join_stream = match self.client.attend(&self.allocation.id).await {
                // The renewal tells of that.
                Err(allotment_client::Error::UnknownAllocation(_)) => None,
                join_stream => Some(Arc::new(join_stream?)),
            };
        }
        let Renewal { lease, walltime_ends, refused } = self.renew_once().await?;
        (self.lease, self.walltime_ends, self.refused) = (lease, walltime_ends, refused);
        let id = self.allocation.id.clone();
        Ok(self.refused.map_or(Ok(()), |cause| Err(Error::Over { id, reason: cause.words() })))
    }

    pub(crate) fn deadline(&self) -> Option<Deadline> {
        let lease = self.lease.map(|lease| Deadline { at: lease.sent + lease.period, cause: Cause::Lease });
        let walltime = self.walltime_over().map(|at| Deadline { at, cause: Cause::Walltime });
        walltime.into_iter().chain(lease).min_by_key(|it| it.at)
    }

    pub(crate) fn walltime_over(&self) -> Option<Moment> {
        [self.walltime_ends, self.own_walltime_ends].into_iter().flatten().min()
    }

    /// From SIGTERM to SIGKILL. The rest of the notice is for the processes to go.
    pub(crate) fn grace(&self) -> Duration {
        self.allocation.grace_ms.map_or(duration(self.allocation.notice_ms) / 2, duration)
    }

    async fn renew_once(&self) -> Result<Renewal, allotment_client::Error> {
        let sent = Moment::now();
        let renewal = self.client.renew(&self.allocation.id, None).await?;
        Ok(Renewal {
            lease: renewal.ttl_ms.map(|ms| Lease { sent, period: duration(ms) }),
            walltime_ends: renewal.walltime_left_ms.map(|ms| sent + duration(ms)),
            refused: match renewal.status() {
                RenewalStatus::Renewed => None,
                RenewalStatus::Revoked => Some(Cause::Revoked),
                RenewalStatus::WalltimeOver => Some(Cause::Walltime),
                _ => Some(Cause::Ended),
            },
        })
    }
}
