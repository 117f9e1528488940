//! Reads what the head vouches for. Each read takes the head along, so the two are of one moment.

use super::space::{self, Space};
use super::state::State;
use super::store::{Operation, Outcome};
use crate::error::Fault;
use crate::frame::Frame;
use crate::{Batch, Error, Reader, SnapshotPiece};

/// etcd limits an answer by keys, and not by bytes. So a read spans as many events as would usually fill it.
const USUAL_EVENT_BYTES: usize = 64;
/// Parts in one answer: 64 MiB if every event is huge, and enough that small batches take few reads.
const MAX_PARTS: i64 = 256;

impl Space {
    /// With what `get` finds at place 0.
    fn read_with_head(&self, get: Operation) -> Result<(State, Outcome), Error> {
        let outcome = self.read([get, Operation::get(self.head())])?;
        Ok((self.state_in(outcome.value(1))?, outcome))
    }

    pub(super) fn state_in(&self, head: Option<&[u8]>) -> Result<State, Error> {
        let head = head.ok_or_else(|| self.unusable("has been deleted; `allot restore` a backup"))?;
        State::decode(head).map_err(|fault| self.faulty(fault))
    }

    fn missing(&self, what: std::fmt::Arguments<'_>) -> Error {
        self.faulty(Fault::Damaged(format!("{what} is missing")))
    }
}

impl Reader for Space {
    fn batches(&self, seq: u64, max_bytes: usize) -> Result<Vec<Batch>, Error> {
        let (mut span, mut limit) = ((max_bytes / USUAL_EVENT_BYTES).max(1) as u64, MAX_PARTS);
        loop {
            let seqs = seq..seq.saturating_add(span);
            let (state, outcome) =
                self.read_with_head(Operation::Get { keys: self.batches(seqs.clone()), limit })?;
            if seq < state.oldest_seq {
                return Err(Error::Gone { oldest_seq: state.oldest_seq });
            }
            let (mut batches, mut next, mut bytes) = (Vec::new(), seq, 0);
            for record in space::join(outcome.all(0)).map_while(|record| record) {
                // What lies beyond the head is staged, and may never count.
                if next > state.last_seq || (bytes >= max_bytes && !batches.is_empty()) {
                    break;
                }
                let batch = Frame::decode_any_batch(&record).and_then(Frame::to_batch);
                let batch = batch.map_err(|fault| self.faulty(fault))?;
                if batch.first_seq > next {
                    return Err(self.missing(format_args!("event {next}")));
                }
                (next, bytes) = (batch.first_seq + u64::from(batch.count), bytes + batch.payload.len());
                batches.push(batch);
            }
            if !batches.is_empty() || seq > state.last_seq {
                return Ok(batches);
            } else if outcome.all(0).len() as i64 >= limit {
                limit *= 4;
            } else if seqs.end <= state.last_seq {
                span = span.saturating_mul(4);
            } else {
                return Err(self.missing(format_args!("event {seq}")));
            }
        }
    }

    fn snapshot_piece(&self, seq: u64, index: u32) -> Result<SnapshotPiece, Error> {
        let (state, outcome) = self.read_with_head(space::parts(&self.piece(seq, index)))?;
        if state.snapshot.is_none_or(|(newest, pieces)| newest != seq || index >= pieces) {
            return Err(Error::NoSnapshot { seq, index });
        }
        let record = space::join(outcome.all(0)).next().flatten();
        let record = record.ok_or_else(|| self.missing(format_args!("piece {index} of its snapshot")))?;
        Frame::decode_piece(&record, seq, index).map(Frame::to_piece).map_err(|fault| self.faulty(fault))
    }
}
