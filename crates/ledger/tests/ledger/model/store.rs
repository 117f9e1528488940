//! *Gapless*: what a journal would hold, and two ledgers that know nothing else.

use allotment_ledger::*;

use super::LEDGER_ID;

pub struct Store {
    settings: Settings,
    batches: Vec<Vec<u8>>,
    /// The newest snapshot, and how many batches it includes.
    snapshot: (Vec<Vec<u8>>, usize),
    from_events: Ledger,
    from_snapshot: Ledger,
}

impl Store {
    pub fn new(settings: Settings) -> Self {
        let [from_events, from_snapshot] = [(); 2].map(|()| Ledger::new(LEDGER_ID, settings.clone()));
        Self { settings, batches: Vec::new(), snapshot: (Vec::new(), 0), from_events, from_snapshot }
    }

    pub fn append(&mut self, events: &[Event]) {
        let batch = encode_some_events(events, usize::MAX).1;
        let decoded = decode_events(&batch).unwrap();
        assert_eq!(decoded, events, "Gapless: events change in storage");
        for event in &decoded {
            self.from_events.apply(event).unwrap();
            self.from_snapshot.apply(event).unwrap();
        }
        self.batches.push(batch);
    }

    pub fn snapshot(&mut self, ledger: &Ledger) {
        self.snapshot = (ledger.view().snapshot().collect(), self.batches.len());
        self.from_snapshot = self.recover(true, ledger.now());
    }

    /// The ledger of a broker that starts on this store.
    pub fn recover(&self, from_snapshot: bool, now: Time) -> Ledger {
        let mut ledger = Ledger::new(LEDGER_ID, self.settings.clone());
        let (pieces, included) =
            if from_snapshot { (&self.snapshot.0[..], self.snapshot.1) } else { (&[][..], 0) };
        ledger.with_deferred_indexes(|ledger| {
            for piece in pieces {
                ledger.restore(DecodedPiece::decode(piece).unwrap()).unwrap();
            }
            for batch in &self.batches[included..] {
                ledger.replay(&decode_events(batch).unwrap()).unwrap();
            }
        });
        ledger.advance(now, 0);
        ledger
    }

    pub fn assert_equals(&self, live: &Ledger) {
        assert_eq!(self.from_events.view(), live.view(), "Gapless: the events do not make the ledger");
        assert_eq!(self.from_snapshot.view(), live.view(), "Gapless: a snapshot and later events do not");
    }
}
