//! Wakes the calls that wait for a job, when it has ended or, if it is interactive, started.

use std::collections::HashMap;
use std::sync::Arc;

use allotment_ledger::{Change, Event, JobChange, JobId};
use parking_lot::Mutex;
use tokio::sync::watch;

/// With how many wait. A receiver outlives its `drop`, so the sender's own count would be too high.
#[derive(Default)]
pub(crate) struct JobWaiters(Mutex<HashMap<JobId, (usize, watch::Sender<()>)>>);

pub(crate) struct Changes {
    waiters: Arc<JobWaiters>,
    id: JobId,
    receiver: watch::Receiver<()>,
}

impl JobWaiters {
    pub(crate) fn subscribe(self: &Arc<Self>, id: JobId) -> Changes {
        let mut waiters = self.0.lock();
        let (count, sender) = waiters.entry(id).or_default();
        *count += 1;
        Changes { waiters: self.clone(), id, receiver: sender.subscribe() }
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
            waiters.get(&job.terms.job).filter(|_| is_news).inspect(|it| it.1.send_replace(()));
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
        waiters.entry(self.id).and_modify(|(count, _)| *count -= 1);
        if waiters.get(&self.id).is_some_and(|(count, _)| *count == 0) {
            waiters.remove(&self.id);
        }
    }
}

#[test]
fn waiters_that_end_together_leave_nothing() {
    let waiters = Arc::<JobWaiters>::default();
    let both = [waiters.subscribe(1), waiters.subscribe(1)];
    let _not_yet_dropped = both[0].receiver.clone();
    drop(both);
    assert!(waiters.0.lock().is_empty());
}
