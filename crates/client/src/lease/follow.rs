//! Learns from the broker's events what becomes of the allocations in a book.
//!
//! A watch names its allocations when it opens. Each batch of new guards opens one, and takes over the
//! watches that are no larger, so n guards have about log n watches and join each a few times at most.

use std::{collections::HashSet, sync::Arc, time::Instant};

use tokio::{task::JoinHandle, time::sleep};

use super::{
    book::Book,
    keeper::{GATHER, PAUSE_AFTER_ERROR},
    state::State,
};
use crate::{
    Client, Error, Filter, Update, Watch,
    pb::{EventType, Judgement, event::Subject},
};

/// The most ids that the API takes in one filter.
const IDS_PER_WATCH: usize = 10_000;

/// The allocations of one watch.
struct Cohort {
    ids: Vec<String>,
    task: JoinHandle<()>,
}

impl Drop for Cohort {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(super) async fn follow(client: &Client, book: &Arc<Book>) {
    let mut cohorts: Vec<Cohort> = Vec::new();
    loop {
        book.wake_follower.notified().await;
        // Most leases of a busy launcher are gone again by then, and need no watch.
        let (woken, mut unwatched) = (Some(Instant::now()), HashSet::new());
        sleep(GATHER).await;
        book.for_each(|state| unwatched.extend((state.since <= woken).then(|| state.allocation.id.clone())));
        cohorts.retain_mut(|cohort| {
            cohort.ids.retain(|id| unwatched.remove(id));
            !cohort.ids.is_empty()
        });
        let mut ids: Vec<_> = unwatched.into_iter().collect();
        while let Some(mut small) =
            cohorts.pop_if(|last| last.ids.len() <= ids.len() && last.ids.len() < IDS_PER_WATCH)
        {
            ids.append(&mut small.ids);
        }
        for ids in ids.chunks(IDS_PER_WATCH) {
            let task = tokio::spawn(keep_watching(client.clone(), book.clone(), ids.to_vec()));
            cohorts.push(Cohort { ids: ids.to_vec(), task });
        }
    }
}

/// A watch that cannot resume exactly starts again from a snapshot.
async fn keep_watching(client: Client, book: Arc<Book>, ids: Vec<String>) {
    while let Err(error) = watch(&client, &book, &ids).await {
        tracing::debug!(%error, "the watch of the leases starts again");
        sleep(PAUSE_AFTER_ERROR).await;
    }
}

async fn watch(client: &Client, book: &Book, ids: &[String]) -> Result<(), Error> {
    let filter = ids.iter().fold(Filter::new(), Filter::allocation_id);
    let mut watcher = client.watch(Watch::new().snapshot(true).filter(filter)).await?;
    while let Some(update) = watcher.next().await? {
        let now = Instant::now();
        let ended = |state: &mut State| state.ended(now);
        match update {
            Update::Snapshot(snapshot) => {
                let mut missing: HashSet<_> = ids.iter().collect();
                for allocation in snapshot.allocations {
                    missing.remove(&allocation.id);
                    book.modify(&allocation.id.clone(), |state| state.update(allocation, now));
                }
                missing.into_iter().for_each(|id| book.modify(id, ended));
            }
            Update::Event(event) => match (event.r#type(), event.subject) {
                (EventType::Ended, Some(Subject::Allocation(allocation))) => {
                    book.modify(&allocation.id, ended)
                }
                (_, Some(Subject::Allocation(allocation))) => {
                    book.modify(&allocation.id.clone(), |state| state.update(allocation, now));
                }
                (_, Some(Subject::Judgement(Judgement { allocation_id, verdict: Some(verdict), .. }))) => {
                    book.modify(&allocation_id, |state| state.judged(verdict));
                }
                _ => {}
            },
        }
    }
    Ok(())
}
