//! The one race that the simulation hardly ever meets.

use std::sync::Arc;
use std::time::Duration;

use allotment_engine::{Engine, Follower, Permit, SystemClocks, Unavailable};
use allotment_journal::{Batch, Commit, Error, Head, Journal, Reader, Seed, SnapshotPiece};
use allotment_ledger::{Event, Settings, View};
use allotment_resources::Count;
use futures_util::FutureExt;

/// Another broker takes over just after each of its commits.
struct Usurped;

impl Journal for Usurped {
    fn head(&self) -> Head {
        Head {
            ledger_id: 1,
            epoch: 1,
            oldest_seq: 1,
            last_seq: 0,
            snapshot_seq: None,
            time_ms: 0,
            untrimmed: false,
        }
    }

    fn commit(&mut self, _: &Commit<'_>) -> Result<(), Error> {
        Ok(())
    }

    fn confirm(&mut self) -> Result<(), Error> {
        Err(Error::Deposed)
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn seed(&mut self, _: Seed<'_>) -> Result<(), Error> {
        unreachable!()
    }

    fn recover(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn reader(&self) -> Result<Box<dyn Reader>, Error> {
        Ok(Box::new(Self))
    }

    fn damaged(&self, _: String) -> Error {
        unreachable!()
    }
}

impl Reader for Usurped {
    fn batches(&self, _: u64, _: usize) -> Result<Vec<Batch>, Error> {
        unreachable!()
    }

    fn snapshot_piece(&self, _: u64, _: u32) -> Result<SnapshotPiece, Error> {
        unreachable!()
    }
}

impl Follower for Usurped {
    fn lead(&self, _: &View) -> Result<(), Error> {
        Ok(())
    }

    fn follow(&self, _: &[Event], _: usize, _: Duration) {}
}

#[test]
fn a_commit_that_began_before_a_call_does_not_vouch_for_it() {
    let (engine, mut writer) =
        Engine::new(Box::new(Usurped), Settings::default(), 10, Arc::new(SystemClocks)).unwrap();
    writer.start(&Usurped).unwrap();
    let writing = engine.decide(Permit::default(), |ledger| _ = ledger.set_pool(&"licence".into(), Count(1)));
    let ((), written) = writing.now_or_never().unwrap().unwrap();
    let round = writer.begin(Duration::ZERO).unwrap();
    let ((), read) = engine.decide(Permit::default(), |_| ()).now_or_never().unwrap().unwrap();
    writer.finish(round, &Usurped);
    assert_eq!(written.durable().now_or_never(), Some(Ok(())));

    let round = writer.begin(Duration::ZERO).unwrap();
    writer.finish(round, &Usurped);
    assert_eq!(read.durable().now_or_never(), Some(Err(Unavailable::NotLeading)));
}
