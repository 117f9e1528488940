//! Wakes the calls that wait for a job, when it has ended or, if it is interactive, started.

use std::collections::HashMap;
use std::sync::Arc;

use allotment_ledger::{Change, Event, JobChange, JobId};
use parking_lot::Mutex;
use tokio::sync::watch;

#[derive(Default)]
pub(crate) struct JobWaiters(Mutex<HashMap<JobId, watch::Sender<()>>>);

pub(crate) struct Changes {
    waiters: Arc<JobWaiters>,
    id: JobId,
    receiver: watch::Receiver<()>,
}

impl JobWaiters {
    pub(crate) fn subscribe(self: &Arc<Self>, id: JobId) -> Changes {
        Changes { waiters: self.clone(), id, receiver: self.0.lock().entry(id).or_default().subscribe() }
    }

    /// With events that are committed.
    pub fn follow(&self, events: &[Event]) {
        let waiters = self.0.lock();
        for event in events.iter().take_while(|_| !waiters.is_empty()) {
            let Change::Job(job) = &event.change else { continue };
            let is_news = match &job.change {
                JobChange::Started(live) => live.index == 0,
                change => matches!(change, JobChange::Ended(_)),
            };
            waiters.get(&job.terms.job).filter(|_| is_news).inspect(|it| it.send_replace(()));
        }
    }
}

impl Changes {
    pub async fn next(&mut self) {
        _ = self.receiver.changed().await;
    }
}

impl Drop for Changes {
    fn drop(&mut self) {
        let mut waiters = self.waiters.0.lock();
        if waiters.get(&self.id).is_some_and(|it| it.receiver_count() == 1) {
            waiters.remove(&self.id);
        }
    }
}
