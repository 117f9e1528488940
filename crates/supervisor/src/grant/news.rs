//! Follows a grant while its command runs: renews it, and watches for what the wrapper must act on.

use std::{convert::Infallible, time::Duration};

use allotment_client::{
    Filter, Update, Watch,
    pb::{self, AlertKind, EndReason, EventType, event::Subject},
};
use tokio::{
    sync::{Notify, mpsc::UnboundedSender},
    time::sleep,
};

use super::{Cause, Grant, Lease, Renewal};
use crate::Moment;

/// After an answer that is an error, such as a broker with too many watches.
const PAUSE: Duration = Duration::from_millis(500);

pub enum News {
    Renewed(Option<Lease>),
    /// The walltime is longer, and ends then.
    Extended(Option<Moment>),
    /// With the words for the user.
    Stop(Cause, String),
    Alert(String),
}

impl From<Cause> for News {
    fn from(cause: Cause) -> Self {
        Self::Stop(cause, cause.words().to_owned())
    }
}

impl Grant {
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
            match self.renew_once().await {
                Ok(Renewal { refused: Some(cause), .. }) => return tell(cause.into()),
                Ok(renewal) => {
                    lease = renewal.lease;
                    tell(News::Renewed(lease));
                }
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    /// An event has the whole walltime, and only a renewal tells what is left of it.
    async fn extend(&self, tell: &impl Fn(News), extended: &Notify) {
        loop {
            extended.notified().await;
            match self.renew_once().await {
                Ok(Renewal { refused: Some(cause), .. }) => return tell(cause.into()),
                Ok(renewal) => tell(News::Extended(renewal.walltime_ends)),
                Err(_) => {
                    sleep(PAUSE).await;
                    extended.notify_one();
                }
            }
        }
    }

    /// A watch that cannot resume starts again from a snapshot.
    async fn watch(&self, tell: &impl Fn(News), extended: &Notify) {
        let watch = Watch::new().snapshot(true).filter(Filter::new().allocation_id(&self.allocation.id));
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
                        Err(stop) => return tell(stop),
                    }
                }
            }
            sleep(PAUSE).await;
        }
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
fn standing(update: Update) -> Result<Option<pb::Allocation>, News> {
    let allocation = match update {
        Update::Snapshot(mut snapshot) => snapshot.allocations.pop().ok_or(Cause::Ended)?,
        Update::Event(event) if event.r#type() == EventType::Ended => {
            let words = match event.end_reason() {
                EndReason::Released => "it has been released",
                EndReason::LeaseExpired => "its lease has run out",
                EndReason::WalltimeOver => Cause::Walltime.words(),
                EndReason::Revoked => "it has been revoked",
                EndReason::Preempted => "it has been preempted",
                EndReason::Forced => "it has been ended by force",
                EndReason::NodeRemoved => "one of its nodes has been removed",
                _ => "it has ended",
            };
            return Err(News::Stop(Cause::Ended, words.to_owned()));
        }
        Update::Event(pb::Event { subject: Some(Subject::Allocation(allocation)), .. }) => allocation,
        _ => return Ok(None),
    };
    match allocation.revoke_reason.as_str() {
        _ if !allocation.revoked => Ok(Some(allocation)),
        "" => Err(Cause::Revoked.into()),
        reason => Err(News::Stop(Cause::Revoked, format!("{} ({reason})", Cause::Revoked.words()))),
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
        _ => format!("something is wrong with the node {node}"),
    }
}
