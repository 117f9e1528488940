//! Makes the pending deliveries, a few at a time, and tries one that failed again with growing pauses.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use allotment_ledger::AllocationId;
use allotment_resources::text::format_duration;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep_until};

use super::record::{Delivery, Destination};
use super::{FILES, Reports, local};

/// Keeps up with some tens of reports a second to a distant server, and holds few of them in memory.
const CONCURRENCY: usize = 4;
/// The pause doubles from a second to the longest, which spares a server that is down a full backlog's calls.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(1))
    .with_max_delay(LONGEST_PAUSE)
    .without_max_times();
const LONGEST_PAUSE: Duration = Duration::from_secs(5 * 60);
/// Time for an operator to see an outage or a wrong key, and to mend it.
const RETRY_FOR: Duration = Duration::from_secs(24 * 3600);

struct Job {
    id: AllocationId,
    /// Among the report's deliveries.
    index: usize,
    pauses: ExponentialBackoff,
}

#[derive(Default)]
pub struct Schedule {
    /// By when each is due; the rest of the key only tells them apart.
    jobs: Mutex<BTreeMap<(Instant, u64, usize), Job>>,
    added: Notify,
}

impl Schedule {
    pub fn add(&self, id: AllocationId, index: usize) {
        self.insert(Instant::now(), Job { id, index, pauses: PAUSES.build() });
    }

    fn insert(&self, due: Instant, job: Job) {
        self.jobs.lock().insert((due, job.id.number, job.index), job);
        self.added.notify_one();
    }

    /// Cancel-safe.
    async fn next(&self) -> Job {
        loop {
            let due = match self.jobs.lock().first_entry() {
                Some(first) if first.key().0 <= Instant::now() => return first.remove(),
                first => first.map_or(Instant::now() + LONGEST_PAUSE, |first| first.key().0),
            };
            tokio::select! {
                () = sleep_until(due) => {}
                () = self.added.notified() => {}
            }
        }
    }
}

impl Reports {
    /// Makes the pending deliveries, those from before a restart too.
    pub async fn run(&self) -> Infallible {
        let mut running = FuturesUnordered::new();
        loop {
            tokio::select! {
                job = self.schedule.next(), if running.len() < CONCURRENCY => running.push(work(self, job)),
                Some(()) = running.next() => {}
            }
        }
    }
}

enum Failure {
    /// Any answer of the server, since a refusal too can be mended there or by a restart with other keys.
    Passing(String),
    Final(String),
}

async fn work(reports: &Reports, mut job: Job) {
    let Job { id, index, .. } = job;
    // A pending record is in memory.
    let Some(record) = reports.archive.record(id) else { return };
    let delivery = &record.deliveries[index];
    let outcome = match attempt(reports, id, delivery).await {
        Ok(()) => Ok(()),
        Err(Failure::Passing(error)) if record.stored.elapsed().unwrap_or_default() < RETRY_FOR => {
            if delivery.error.is_empty() {
                tracing::warn!(%id, "will try again to deliver a report to {:?}: {error}", delivery.place.to_string());
            }
            reports.archive.note_failure(id, index, error);
            let pause = job.pauses.next().unwrap_or(LONGEST_PAUSE);
            return reports.schedule.insert(Instant::now() + pause, job);
        }
        Err(Failure::Passing(error)) => Err(format!("gave up after {}: {error}", format_duration(RETRY_FOR))),
        Err(Failure::Final(error)) => Err(error),
    };
    let settle = reports.change(move |archive| {
        // Read again, because another of its deliveries may have settled meanwhile.
        if let Some(mut record) = archive.record(id) {
            record.deliveries[index].settle(id, outcome);
            archive.update(id, record);
        }
    });
    settle.await;
}

async fn attempt(reports: &Reports, id: AllocationId, delivery: &Delivery) -> Result<(), Failure> {
    let (archive, rules) = (reports.archive.clone(), delivery.rules.clone());
    let read = spawn_blocking(move || Ok(archive.report(id)?.only(&rules)));
    let report = read.await.unwrap_or_else(|error| Err(std::io::Error::from(error))).map_err(|error| {
        let lost = error.kind() == std::io::ErrorKind::NotFound;
        let error = format!("the broker cannot read its copy of the report: {error}");
        if lost { Failure::Final(error) } else { Failure::Passing(error) }
    })?;
    match delivery.place.clone() {
        Destination::Local { root, directory } => {
            let write =
                reports.change(move |archive| local::write(&root, &directory, &report, &archive.made));
            let written = write.await.ok_or_else(|| Failure::Passing("the broker is stopping".to_owned()))?;
            written.map_err(|error| match local::may_pass(&error) {
                true => Failure::Passing(error.to_string()),
                false => Failure::Final(error.to_string()),
            })
        }
        Destination::S3(url) => {
            // The operator may have taken the prefix away since the grant.
            let target =
                reports.s3.target(&url).map_err(|problem| Failure::Final(format!("the path {problem}")))?;
            for file in &FILES {
                target.put(file, (file.render)(&report)).await.map_err(Failure::Passing)?;
            }
            Ok(())
        }
    }
}
