//! *Gapless*: what a journal would hold, and two ledgers that know nothing else.

use allotment_ledger::*;

use super::LEDGER_ID;

pub struct Store {
    settings: Settings,
    batches: Vec<Vec<u8>>,
    events: Vec<Event>,
    /// The newest snapshot, and the number of the last event that it includes.
    snapshot: (Vec<Vec<u8>>, u64),
    from_events: Ledger,
    from_snapshot: Ledger,
}

impl Store {
    pub fn new(settings: Settings) -> Self {
        let [from_events, from_snapshot] = [(); 2].map(|()| Ledger::new(LEDGER_ID, settings.clone()));
        Self {
            settings,
            batches: Vec::new(),
            events: Vec::new(),
            snapshot: (Vec::new(), 0),
            from_events,
            from_snapshot,
        }
    }

    pub fn append(&mut self, events: &[Event]) {
        let batch = encode_some_events(events, usize::MAX).1;
        let decoded = decode_events(&batch).unwrap();
        assert_eq!(decoded, events, "Gapless: events change in storage");
        self.from_events.follow(&decoded).unwrap();
        self.from_snapshot.follow(&decoded).unwrap();
        self.batches.push(batch);
        self.events.extend(decoded);
    }

    pub fn snapshot(&mut self, ledger: &Ledger) {
        self.snapshot = (ledger.view().snapshot().collect(), ledger.seq());
        self.from_snapshot = self.recover(true, ledger.now());
    }

    /// The ledger of a broker that starts on this store.
    pub fn recover(&self, from_snapshot: bool, now: Time) -> Ledger {
        let mut ledger = self.replay(from_snapshot, &self.batches);
        ledger.advance(now, 0);
        ledger
    }

    fn replay(&self, from_snapshot: bool, batches: &[Vec<u8>]) -> Ledger {
        let mut replay = Replay::new(LEDGER_ID, self.settings.clone());
        let (pieces, included) =
            if from_snapshot { (&self.snapshot.0[..], self.snapshot.1) } else { (&[][..], 0) };
        for piece in pieces {
            replay.restore(DecodedPiece::decode(piece).unwrap()).unwrap();
        }
        for batch in batches {
            replay.apply(&DecodedBatch::decode(batch).unwrap(), included + 1).unwrap();
        }
        replay.finish().unwrap()
    }

    /// A broker's batches span commands, and are cut by size. Each must stand alone, and a replay, which
    /// reads no more of an ending than its id, must still come to the same state.
    pub fn assert_replays_at_any_cut(&self, live: &Ledger) {
        for enough in [0, 300, 5000, usize::MAX] {
            let (mut rest, mut batches) = (&self.events[..], Vec::new());
            while !rest.is_empty() {
                let (count, batch) = encode_some_events(rest, enough);
                let encoded = rest.split_off(..count).unwrap();
                assert!(
                    decode_events(&batch).unwrap() == encoded,
                    "Gapless: a cut at {enough} bytes changes events"
                );
                batches.push(batch);
            }
            for from_snapshot in [false, true] {
                let replayed = self.replay(from_snapshot, &batches);
                assert!(
                    replayed.view() == live.view(),
                    "Gapless: batches of {enough} bytes do not make the ledger"
                );
                replayed.cross_check();
            }
        }
    }

    pub fn assert_equals(&self, live: &Ledger) {
        assert_eq!(self.from_events.view(), live.view(), "Gapless: the events do not make the ledger");
        assert_eq!(self.from_snapshot.view(), live.view(), "Gapless: a snapshot and later events do not");
    }
}
