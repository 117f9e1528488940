//! The broker's side of a run: how long the grant is good for, news of it, and adding it back.

use std::{
    collections::HashSet,
    convert::Infallible,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use allotment_client::{
    Client, Filter, Update, Watch,
    pb::{self, AlertKind, EndReason, EventType, RenewalStatus, RuleStatus, event::Subject},
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Notify, mpsc::UnboundedSender},
    time::sleep,
};

use crate::{Error, Moment};

/// Two renewals can then fail before the lease does.
const RENEWALS_PER_LEASE: u32 = 3;
/// A grant that took longer than this to come has its clocks read again, or they would run short.
const PROMPT: Duration = Duration::from_secs(1);
/// After an answer that is an error, such as a broker with too many watches.
const PAUSE: Duration = Duration::from_millis(500);
/// How long an add-back is tried when an agent would make up for it, and when only the lease's end would.
const HELD_PATIENCE: Duration = Duration::from_secs(2);
const LEASED_PATIENCE: Duration = Duration::from_secs(10);
/// Added when the add-back waits for verdicts. A hung evaluator takes 15 s, and the client's tries double.
const JUDGING_PATIENCE: Duration = Duration::from_secs(20);

const WALLTIME_OVER: &str = "its walltime is over";
const REVOKED: &str = "it is revoked";
const ENDED: &str = "it has ended";

/// An allocation, and until when work may run in it.
#[derive(Debug, Clone)]
pub struct Grant {
    client: Client,
    allocation: pb::Allocation,
    owned: bool,
    /// Whether it is owned, and has a placement on another machine.
    pub(crate) reaches_elsewhere: bool,
    lease: Option<Lease>,
    walltime_ends: Option<Moment>,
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

pub enum News {
    Renewed(Option<Lease>),
    /// The walltime is longer, and ends then.
    Extended(Option<Moment>),
    Stop(String),
    Alert(String),
}

/// All that it takes to add a grant back, from any process.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct AddBack {
    brokers: String,
    id: String,
    held: bool,
    has_companions: bool,
}

fn duration(ms: i64) -> Duration {
    Duration::from_millis(ms.try_into().unwrap_or(0))
}

impl Grant {
    /// One that this process asked for at `sent`, and adds back. `node` is this machine's.
    pub fn owned(client: Client, allocation: pb::Allocation, sent: Moment, node: Option<&str>) -> Self {
        let reaches_elsewhere = allocation.placements.iter().any(|placement| Some(&*placement.node) != node);
        let lease = allocation.ttl_ms.map(|ms| Lease { sent, period: duration(ms) });
        let walltime_ends = allocation.walltime_ms.map(|ms| sent + duration(ms));
        Self {
            client,
            allocation,
            owned: true,
            reaches_elsewhere,
            lease,
            walltime_ends,
            told: Arc::default(),
        }
    }

    /// Someone else's. Its lease is renewed all the same, since only a renewal proves that it lasts.
    pub fn joined(client: Client, allocation: pb::Allocation) -> Self {
        Self {
            client,
            allocation,
            owned: false,
            reaches_elsewhere: false,
            lease: None,
            walltime_ends: None,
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
        let sent = Moment::now();
        let renewal = self.client.renew(&self.allocation.id, None).await?;
        self.lease = lease_of(&renewal, sent);
        self.walltime_ends = renewal.walltime_left_ms.map(|ms| sent + duration(ms));
        let id = self.allocation.id.clone();
        Ok(refusal(&renewal).map_or(Ok(()), |reason| Err(Error::Over { id, reason })))
    }

    pub(crate) fn deadline(&self) -> Option<Moment> {
        self.lease.map(|lease| lease.sent + lease.period).into_iter().chain(self.walltime_ends).min()
    }

    pub(crate) fn why_overdue(&self) -> &'static str {
        if self.walltime_ends.is_some_and(Moment::has_passed) {
            WALLTIME_OVER
        } else {
            "its lease could not be renewed in time"
        }
    }

    /// From SIGTERM to SIGKILL. The other half of the notice is for the processes to go.
    pub(crate) fn grace(&self) -> Duration {
        duration(self.allocation.notice_ms) / 2
    }

    pub(crate) fn renewed(&mut self, lease: Option<Lease>) {
        self.lease = lease;
    }

    pub(crate) fn extended(&mut self, walltime_ends: Option<Moment>) {
        self.walltime_ends = walltime_ends;
    }

    pub(crate) fn add_back(&self) -> Option<AddBack> {
        self.owned.then(|| AddBack {
            brokers: self.client.brokers().to_string(),
            id: self.allocation.id.clone(),
            held: self.allocation.holder.is_some(),
            has_companions: !self.allocation.companions.is_empty(),
        })
    }

    /// Renews and watches until it is dropped.
    pub(crate) async fn follow(self, news: UnboundedSender<News>) -> Infallible {
        let tell = |item| drop(news.send(item));
        let extended = Notify::new();
        tokio::join!(self.renew(&tell), self.watch(&tell, &extended), self.extend(&tell, &extended));
        std::future::pending().await
    }

    async fn renew(&self, tell: &impl Fn(News)) {
        let mut lease = self.lease;
        while let Some(current) = lease {
            current.renewal_due().arrival().await;
            let sent = Moment::now();
            let Ok(renewal) = self.client.renew(&self.allocation.id, None).await else {
                sleep(PAUSE).await;
                continue;
            };
            if let Some(reason) = refusal(&renewal) {
                return tell(News::Stop(reason.to_owned()));
            }
            lease = lease_of(&renewal, sent);
            tell(News::Renewed(lease));
        }
    }

    /// An event has the whole walltime, and only a renewal tells what is left of it.
    async fn extend(&self, tell: &impl Fn(News), extended: &Notify) {
        loop {
            extended.notified().await;
            let sent = Moment::now();
            match self.client.renew(&self.allocation.id, None).await {
                Ok(renewal) => match refusal(&renewal) {
                    Some(reason) => return tell(News::Stop(reason.to_owned())),
                    None => tell(News::Extended(renewal.walltime_left_ms.map(|ms| sent + duration(ms)))),
                },
                Err(_) => {
                    sleep(PAUSE).await;
                    extended.notify_one();
                }
            }
        }
    }

    /// A watch that cannot resume starts again from a snapshot.
    async fn watch(&self, tell: &impl Fn(News), extended: &Notify) {
        let watch = Watch::new().snapshot(true).filter(Filter::new().allocation(&self.allocation.id));
        let (mut known, mut walltime) = (Vec::new(), self.allocation.walltime_ms);
        loop {
            if let Ok(mut watcher) = self.client.watch(watch.clone()).await {
                while let Ok(Some(update)) = watcher.next().await {
                    self.untold(verdicts(&update)).into_iter().for_each(|finding| tell(News::Alert(finding)));
                    match standing(update) {
                        Ok(Some(pb::Allocation { alerts, walltime_ms, .. })) => {
                            if std::mem::replace(&mut walltime, walltime_ms) < walltime_ms {
                                extended.notify_one();
                            }
                            let new = alerts.iter().filter(|&alert| !known.contains(alert));
                            new.for_each(|alert| tell(News::Alert(describe(alert))));
                            known = alerts;
                        }
                        Ok(None) => {}
                        Err(reason) => return tell(News::Stop(reason)),
                    }
                }
            }
            sleep(PAUSE).await;
        }
    }
}

impl AddBack {
    pub async fn send(&self) -> Result<(), String> {
        let patience = if self.held { HELD_PATIENCE } else { LEASED_PATIENCE };
        let patience = patience + if self.has_companions { JUDGING_PATIENCE } else { Duration::ZERO };
        let brokers = self.brokers.parse().map_err(|error| format!("{error}"))?;
        let client = Client::builder(brokers).timeout(patience).first_contact_timeout(patience).build();
        match client.release(&self.id).await {
            Ok(_) | Err(allotment_client::Error::UnknownAllocation(_)) => Ok(()),
            Err(error) => Err(error.to_string()),
        }
    }

    /// What to tell the user when it is not done.
    pub fn excuse(&self, cause: &str) -> String {
        let then = if self.held { "the node's agent will add it back" } else { "its lease will run out" };
        format!("{} is not added back ({cause}); {then}", self.id)
    }
}

fn lease_of(renewal: &pb::Renewal, sent: Moment) -> Option<Lease> {
    renewal.ttl_ms.map(|ms| Lease { sent, period: duration(ms) })
}

fn refusal(renewal: &pb::Renewal) -> Option<&'static str> {
    match renewal.status() {
        RenewalStatus::Renewed => None,
        RenewalStatus::Revoked => Some(REVOKED),
        RenewalStatus::WalltimeOver => Some(WALLTIME_OVER),
        RenewalStatus::Unknown | RenewalStatus::Unspecified => Some(ENDED),
    }
}

fn verdicts(update: &Update) -> &[pb::Verdict] {
    match update {
        Update::Snapshot(snapshot) => snapshot.allocations.first().map_or(&[], |it| &it.verdicts),
        Update::Event(pb::Event { subject: Some(Subject::Judgement(it)), .. }) => it.verdict.as_slice(),
        _ => &[],
    }
}

/// The allocation, if the update has it, or why its work must stop.
fn standing(update: Update) -> Result<Option<pb::Allocation>, String> {
    let allocation = match update {
        Update::Snapshot(mut snapshot) => snapshot.allocations.pop().ok_or(ENDED)?,
        Update::Event(event) if event.r#type() == EventType::Ended => {
            return Err(match event.end_reason() {
                EndReason::Released => "it has been added back",
                EndReason::LeaseExpired => "its lease has run out",
                EndReason::WalltimeOver => WALLTIME_OVER,
                EndReason::Forced => "it has been ended by force",
                EndReason::NodeRemoved => "one of its nodes has been removed",
                _ => ENDED,
            }
            .to_owned());
        }
        Update::Event(pb::Event { subject: Some(Subject::Allocation(allocation)), .. }) => allocation,
        _ => return Ok(None),
    };
    match allocation.revoke_reason.as_str() {
        _ if !allocation.revoked => Ok(Some(allocation)),
        "" => Err(REVOKED.to_owned()),
        reason => Err(format!("{REVOKED} ({reason})")),
    }
}

fn describe(alert: &pb::Alert) -> String {
    let pb::Alert { node, gpu_id, .. } = alert;
    match alert.kind() {
        AlertKind::NodeLost => format!("the node {node} is lost"),
        AlertKind::NodeRebooted => format!("the node {node} has rebooted"),
        AlertKind::GpuMissing => format!("the GPU {gpu_id} of {node} is missing"),
        AlertKind::GpuUnhealthy => format!("the GPU {gpu_id} of {node} is unhealthy"),
        AlertKind::Idle => "it is idle, and will be revoked unless it gets to work".to_owned(),
        AlertKind::Unspecified => format!("something is wrong with the node {node}"),
    }
}
