//! One commit. What does not fit one transaction is staged, and counts once the last moves the head.

use super::state::State;
use super::store::{Condition, Operation, Transaction};
use super::{EtcdJournal, space};
use crate::frame::Frame;
use crate::{Commit, Error, FORMAT_VERSION};

/// Of etcd's 128 to a transaction. The rest are for the head and for deleting.
const MAX_PUTS: usize = 120;
/// Parts to a full transaction, so that little of one is left empty.
const PARTS_PER_REQUEST: usize = 4;
/// That one commit deletes, beyond as many as it adds. Each may be a key, and etcd stalls while it deletes.
const TRIM_EVENTS: u64 = 4096;

impl EtcdJournal {
    pub(super) fn check(&self, commit: &Commit<'_>) -> Result<(), Error> {
        // A snapshot's keys go by its event, so it cannot be written twice.
        let earliest = self.state.snapshot.map_or(0, |_| self.state.replay_from());
        commit.check(self.state.last_seq, earliest, self.unfinished)
    }

    pub(super) fn write(&mut self, commit: &Commit<'_>) -> Result<(), Error> {
        if commit.snapshot.is_some_and(|piece| piece.index == 0) && self.unfinished.take().is_some() {
            let abandoned = self.space.snapshots(self.state.replay_from()..u64::MAX);
            self.move_head(self.state, vec![Operation::Delete(abandoned)], None)?;
        }
        let (space, old, part) = (&self.space, self.state, self.options.request_bytes / PARTS_PER_REQUEST);
        let (mut new, mut puts, mut deletes) = (old, Vec::new(), Vec::new());
        new.stamp.time_ms = old.stamp.time_ms.max(commit.time_ms);
        for batch in commit.batches {
            new.last_seq += u64::from(batch.count);
            puts.extend(space::cut(&space.batch(new.last_seq), &Frame::encode_batch(batch, new.stamp), part));
        }
        if let Some(piece) = commit.snapshot {
            let record = Frame::of_piece(piece, new.stamp).encode();
            puts.extend(space::cut(&space.piece(piece.seq, piece.index), &record, part));
            self.unfinished = (!piece.last).then_some((piece.seq, piece.index + 1));
            if piece.last {
                new.snapshot = Some((piece.seq, piece.index + 1));
                deletes.extend(old.snapshot.map(|_| Operation::Delete(space.snapshots(0..piece.seq))));
            }
        }
        let wanted = commit.keep_from.min(new.replay_from());
        // etcd refuses a transaction that deletes a key which it also puts.
        let most = (old.oldest_seq + new.last_seq - old.last_seq + TRIM_EVENTS).min(old.last_seq + 1);
        new.oldest_seq = wanted.min(most).max(old.oldest_seq);
        if new.oldest_seq > old.oldest_seq {
            deletes.push(Operation::Delete(space.batches(old.oldest_seq..new.oldest_seq)));
        }
        self.untrimmed = new.oldest_seq < wanted;

        let (mut changes, mut size) = (Vec::new(), 0);
        for put in puts {
            if changes.len() == MAX_PUTS || size + put.bytes() > self.options.request_bytes {
                self.send(std::mem::take(&mut changes), None, None)?;
                size = 0;
            }
            size += put.bytes();
            changes.push(put);
        }
        changes.append(&mut deletes);
        self.move_head(new, changes, None)
    }

    pub(super) fn move_head(
        &mut self,
        new: State,
        mut changes: Vec<Operation>,
        also: Option<Condition>,
    ) -> Result<(), Error> {
        let uncompacted = self.term.as_ref().map_or(0, |term| term.uncompacted);
        let new = State { writes: self.state.writes + 1, uncompacted, version: FORMAT_VERSION, ..new };
        changes.push(Operation::put(self.space.head(), new.encode()));
        self.send(changes, also, Some(new)).map(|()| self.state = new)
    }

    /// Makes the changes, if the head is as this writer knows it. `moves_to` is the head that they put.
    fn send(
        &mut self,
        then: Vec<Operation>,
        also: Option<Condition>,
        moves_to: Option<State>,
    ) -> Result<(), Error> {
        let head = self.space.head();
        let conditions =
            [Condition::Holds(head.clone(), self.state.encode())].into_iter().chain(also).collect();
        // An attempt that went unanswered may arrive at any time, so not finding it would prove nothing. The same
        // transaction is sent again: at most one copy moves the head, and the others read it.
        let outcome =
            self.space.transact(&Transaction { conditions, then, otherwise: vec![Operation::get(head)] })?;
        if !outcome.succeeded && moves_to.is_none_or(|new| outcome.value(0) != Some(&new.encode())) {
            return Err(Error::Deposed);
        }
        Ok(())
    }
}
