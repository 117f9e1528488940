//! A copy of the ledger, for `allot restore`: a frozen view, encoded on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use allotment_api::{Failure, pb};
use allotment_engine::Engine;
use allotment_journal::backup::Header;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};

use super::{MESSAGE_WEIGHT, Outlet};
use crate::status::unavailable;

/// Each keeps an old state in memory. Two let an operator take one beside a scheduled one.
const MAX_BACKUPS: usize = 2;
/// A reader that takes no message for this long has stalled.
const PATIENCE: Duration = Duration::from_secs(30);
/// Bounds a reader that trickles. A gigabyte needs 2.4 Mbit/s to be in time.
const LONGEST: Duration = Duration::from_secs(3600);

/// The process's, like the memory that they protect.
static SLOTS: Semaphore = Semaphore::const_new(MAX_BACKUPS);

pub(super) async fn run(engine: Arc<Engine>, outlet: Outlet<pb::BackupResponse>) -> Result<(), Status> {
    let slot = SLOTS.try_acquire().map_err(|_| {
        let message = format!("{MAX_BACKUPS} backups are being taken, the most allowed; wait for one to end");
        Failure::new(Code::ResourceExhausted, pb::ErrorReason::LimitReached, message)
    })?;
    let view = engine.view().await.map_err(unavailable)?;
    let header = Header {
        ledger_id: view.id,
        epoch: engine.feed.head().epoch,
        seq: view.seq,
        time_ms: view.now.0,
        unix_ms: crate::unix_ms(),
    };
    let (sender, records) = mpsc::channel(1);
    // It lets go of the view and the slot as soon as nobody takes its records.
    let encoding = tokio::task::spawn_blocking(move || {
        let _slot = slot;
        _ = header.pack(view.snapshot()).try_for_each(|record| sender.blocking_send(record));
    });
    forward(records, &outlet, PATIENCE).await?;
    encoding.await.map_err(|_| Status::internal("the backup could not be encoded; see the broker's log"))?;
    tracing::info!(seq = header.seq, "a backup is sent");
    Ok(())
}

async fn forward(
    mut records: mpsc::Receiver<Vec<u8>>,
    outlet: &Outlet<pb::BackupResponse>,
    patience: Duration,
) -> Result<(), Status> {
    let deadline = Instant::now() + LONGEST;
    while let Some(record) = records.recv().await {
        for data in record.chunks(MESSAGE_WEIGHT) {
            let sending = outlet.send(pb::BackupResponse { data: data.to_vec() });
            let stalled = |_| Status::deadline_exceeded("the backup was not read in time; take it again");
            timeout_at(deadline.min(Instant::now() + patience), sending).await.map_err(stalled)??;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_stalled_reader_ends_the_encoding() {
        let ((encoder, records), (outlet, _unread)) = (mpsc::channel(2), mpsc::channel(1));
        encoder.send(vec![1]).await.unwrap();
        encoder.send(vec![2]).await.unwrap();
        let stalled = forward(records, &Outlet(outlet), Duration::from_millis(10)).await.unwrap_err();
        assert_eq!((stalled.code(), encoder.is_closed()), (Code::DeadlineExceeded, true));
    }
}
