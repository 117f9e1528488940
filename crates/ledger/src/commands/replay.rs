//! Builds a ledger from what is stored.

use crate::state::State;
use crate::{DecodedBatch, DecodedPiece, Ledger, ReplayError, Settings, View};

/// Takes the pieces of a snapshot, and then the events after it. It builds each index and sets each timer only
/// once, at its end.
pub struct Replay {
    state: State,
    settings: Settings,
}

impl Replay {
    pub fn new(id: u64, settings: Settings) -> Self {
        let mut state = State::new(id, &settings);
        state.defer_indexes();
        Self { state, settings }
    }

    pub fn restore(&mut self, piece: DecodedPiece) -> Result<(), ReplayError> {
        self.state.restore(piece.records)?;
        if piece.is_format_1 {
            self.state.note_format_1();
        }
        Ok(())
    }

    /// Passes over the events before `from`, since a snapshot may stand in the middle of a batch.
    pub fn apply(&mut self, batch: &DecodedBatch, from: u64) -> Result<(), ReplayError> {
        let steps = &batch.steps[batch.steps.partition_point(|step| step.seq() < from)..];
        if batch.is_format_1 {
            return self.state.replay(steps).map(|()| self.state.note_format_1());
        }
        self.state.leave_format_1();
        self.state.replay(steps)
    }

    pub fn finish(mut self) -> Result<Ledger, ReplayError> {
        self.state.leave_format_1();
        Ledger::around(self.state, self.settings)
    }
}

impl View {
    /// A ledger that goes on from here by itself.
    pub(super) fn into_ledger(self, settings: Settings) -> Result<Ledger, ReplayError> {
        let mut replay = Replay::new(self.id, settings);
        replay.state.restore(self.into_records().collect())?;
        replay.finish()
    }
}
