//! The record that says where a journal in etcd stands, and whose it is.
//!
//! Every write compares it whole, and so both the epoch and the last event.

use crate::error::Fault;
use crate::frame::{Frame, Kind, Stamp, take, version_of};
use crate::{FORMAT_VERSION, Head};

const WHAT: &str = "its head";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct State {
    pub ledger_id: u64,
    pub stamp: Stamp,
    pub oldest_seq: u64,
    pub last_seq: u64,
    /// The newest complete one's event, and how many pieces it has.
    pub snapshot: Option<(u64, u32)>,
    /// The writer's lease. Without it, two brokers that claim one epoch would write the same record.
    pub lease: i64,
    /// Makes each record differ from all before it, so that a late copy of a transaction fails.
    pub writes: u64,
    /// About how many bytes have been written since the last compaction, by whichever leaders.
    pub uncompacted: u64,
    /// A restore has begun, and has not ended.
    pub is_draft: bool,
    /// The format that it is stored in. Raising it shuts out the brokers of earlier releases.
    pub version: u16,
}

impl State {
    pub fn new(ledger_id: u64) -> Self {
        let stamp = Stamp { epoch: 0, time_ms: 0 };
        Self {
            ledger_id,
            stamp,
            oldest_seq: 1,
            last_seq: 0,
            snapshot: None,
            lease: 0,
            writes: 0,
            uncompacted: 0,
            is_draft: false,
            version: FORMAT_VERSION,
        }
    }

    pub fn head(&self, untrimmed: bool) -> Head {
        let Self { ledger_id, stamp: Stamp { epoch, time_ms }, oldest_seq, last_seq, .. } = *self;
        let snapshot_seq = self.snapshot.map(|(seq, _)| seq);
        Head { ledger_id, epoch, oldest_seq, last_seq, snapshot_seq, time_ms, untrimmed }
    }

    /// The first event that no snapshot covers.
    pub fn replay_from(&self) -> u64 {
        self.snapshot.map_or(1, |(seq, _)| seq.saturating_add(1))
    }

    pub fn encode(&self) -> Vec<u8> {
        let (snapshot_seq, pieces) = self.snapshot.unwrap_or_default();
        let fields = [
            self.ledger_id,
            self.oldest_seq,
            snapshot_seq,
            self.lease as u64,
            self.writes,
            self.uncompacted,
            self.is_draft.into(),
        ];
        let payload = fields.map(u64::to_le_bytes);
        let payload = payload.as_flattened();
        Frame { kind: Kind::State, stamp: self.stamp, seq: self.last_seq, number: pieces, payload }
            .encode_as(self.version)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let Frame { kind, stamp, seq: last_seq, number: pieces, mut payload } = Frame::decode(bytes, WHAT)?;
        let fields = [(); 7].map(|()| take(&mut payload).map(u64::from_le_bytes));
        let (
            Kind::State,
            [
                Some(ledger_id),
                Some(oldest_seq),
                Some(snapshot_seq),
                Some(lease),
                Some(writes),
                Some(uncompacted),
                Some(is_draft),
            ],
        ) = (kind, fields)
        else {
            return Err(Fault::Damaged(format!("another record stands in the place of {WHAT}")));
        };
        let (snapshot, lease) = ((pieces > 0).then_some((snapshot_seq, pieces)), lease as i64);
        Ok(Self {
            ledger_id,
            stamp,
            oldest_seq,
            last_seq,
            snapshot,
            lease,
            writes,
            uncompacted,
            is_draft: is_draft > 0,
            version: version_of(bytes),
        })
    }
}
