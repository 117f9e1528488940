//! Builds the ledger from the journal: the newest snapshot, then the events after it.
//!
//! Any fault is an error: a ledger that skipped a record would double-book.

use std::sync::mpsc::sync_channel;
use std::time::Instant;

use allotment_journal::{Batch, Error, Head, Journal, Reader};
use allotment_ledger::{
    DecodedBatch, DecodedPiece, Ledger, Replay, ReplayError, Settings, decode_events, is_format_1,
};
use tokio::sync::Mutex;

use crate::Core;

const READ_BYTES: usize = 1 << 20;
/// Enough that reading and decoding stay ahead of applying.
const DECODED_AHEAD: usize = 8;

enum Part {
    Piece(DecodedPiece),
    Events(DecodedBatch),
}

type Decoded = Result<Part, ReplayError>;

pub(crate) fn load(journal: &dyn Journal, settings: &Settings) -> Result<Ledger, Error> {
    let (head, reader, began) = (journal.head(), journal.reader()?, Instant::now());
    let (mut replay, from) =
        (Replay::new(head.ledger_id, settings.clone()), head.snapshot_seq.unwrap_or(0) + 1);
    std::thread::scope(|scope| {
        let (sender, decoded) = sync_channel(DECODED_AHEAD);
        let reading = scope.spawn(move || read_all(&*reader, &head, |part| sender.send(part).is_ok()));
        let applied = decoded.into_iter().try_for_each(|part: Decoded| match part? {
            Part::Piece(piece) => replay.restore(piece),
            Part::Events(batch) => replay.apply(&batch, from),
        });
        applied.map_err(|cause| journal.damaged(cause.to_string()))?;
        reading.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;
    let ledger = replay.finish().map_err(|cause| journal.damaged(cause.to_string()))?;
    if head.last_seq > 0 {
        tracing::info!(
            seq = head.last_seq,
            took_ms = began.elapsed().as_millis() as u64,
            "restored the ledger"
        );
    }
    Ok(ledger)
}

/// Applies what has been committed since, up to the journal's head. It holds the lock only to apply.
pub(crate) fn catch_up(journal: &dyn Journal, core: &Mutex<Core>) -> Result<(), Error> {
    let (next, last, mut applied) = (core.blocking_lock().ledger.seq() + 1, journal.head().last_seq, Ok(()));
    read_events(&*journal.reader()?, next, last, |batch| {
        applied = decode_events(&batch.payload).and_then(|events| {
            let follow = if is_format_1(&batch.payload) { Ledger::follow_format_1 } else { Ledger::follow };
            follow(
                &mut core.blocking_lock().ledger,
                &events[events.partition_point(|event| event.seq < next)..],
            )
        });
        applied.is_ok()
    })?;
    let seq = core.blocking_lock().ledger.seq();
    let gap = (seq != last).then_some(ReplayError::OutOfOrder { expected: seq + 1, found: last + 1 });
    applied.err().or(gap).map_or(Ok(()), |cause| Err(journal.damaged(cause.to_string())))
}

/// These two stop early, with no error, when `accept` says no.
fn read_all(reader: &dyn Reader, head: &Head, mut accept: impl FnMut(Decoded) -> bool) -> Result<(), Error> {
    if let Some(seq) = head.snapshot_seq {
        for index in 0.. {
            let piece = reader.snapshot_piece(seq, index)?;
            if !accept(DecodedPiece::decode(&piece.payload).map(Part::Piece)) || piece.last {
                break;
            }
        }
    }
    let decode = |batch: &Batch| accept(DecodedBatch::decode(&batch.payload).map(Part::Events));
    read_events(reader, head.snapshot_seq.unwrap_or(0) + 1, head.last_seq, decode)
}

fn read_events(
    reader: &dyn Reader,
    mut next: u64,
    last: u64,
    mut accept: impl FnMut(&Batch) -> bool,
) -> Result<(), Error> {
    while next <= last {
        let batches = reader.batches(next, READ_BYTES)?;
        if batches.is_empty() {
            break;
        }
        for batch in batches.into_iter().take_while(|batch| batch.first_seq <= last) {
            if !accept(&batch) {
                return Ok(());
            }
            next = batch.first_seq + u64::from(batch.count);
        }
    }
    Ok(())
}
