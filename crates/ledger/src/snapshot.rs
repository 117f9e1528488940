//! The whole state as a run of pieces, each small enough to ride along with a commit.

use std::sync::Arc;

use allotment_resources::{Count, Name};
use serde::{Deserialize, Serialize};

use crate::keys::{Batch, KeyUse};
use crate::lineage::Restore;
use crate::queue::Pace;
use crate::tenants::{Account, Books};
use crate::{
    Allocation, KeyDigest, Ledger, NodeRecord, Quota, ReplayError, Settings, Time, View, Waiting, codec,
    nodes,
};

/// A larger piece slows the commit that it joins.
const PIECE_BYTES: usize = 96 * 1024;
/// About a tenth of a piece.
const KEYS_PER_RECORD: usize = 256;

#[derive(Debug, Serialize, Deserialize)]
enum Record {
    Head {
        seq: u64,
        now: Time,
        granted: u64,
        mass_silence: bool,
    },
    Pool(Name, Count),
    DrainedPool(Name),
    Node(Arc<NodeRecord>),
    /// Format 1 does not say whose a key is.
    #[serde(rename = "k")]
    Key(KeyDigest, KeyUse),
    TenantKeys(Name, Vec<(KeyDigest, KeyUse)>),
    RecentKeys(Arc<Batch>),
    #[serde(rename = "a")]
    Allocation(Arc<Allocation>),
    EndedProfiled(Arc<Allocation>),
    Restore(Restore),
    Clocks {
        offset_ms: i64,
        pace: Pace,
    },
    Quota(Name, Arc<Quota>),
    Account(Box<Account>),
    Waiting(Arc<Waiting>),
}

/// A decoded piece. Decoding is apart from restoring so that it can run on another thread.
pub struct DecodedPiece(Vec<Record>);

impl DecodedPiece {
    pub fn decode(bytes: &[u8]) -> Result<Self, ReplayError> {
        Ok(Self(rmp_serde::from_slice(bytes)?))
    }

    /// How many nodes it has.
    pub fn nodes(&self) -> usize {
        self.0.iter().filter(|record| matches!(record, Record::Node(_))).count()
    }

    /// How many live allocations it has.
    pub fn allocations(&self) -> usize {
        self.0.iter().filter(|record| matches!(record, Record::Allocation(_))).count()
    }
}

impl View {
    /// The encoded pieces, of which there is at least one.
    ///
    /// It lets go of what it has encoded, the allocations early, since the ledger ends them meanwhile.
    pub fn snapshot(self) -> impl Iterator<Item = Vec<u8>> {
        let mut records = self.records();
        let pieces = std::iter::repeat_with(move || codec::encode(&mut records, PIECE_BYTES));
        pieces.map_while(|(count, piece)| (count > 0).then_some(piece))
    }

    /// A ledger that goes on from here by itself.
    pub(crate) fn into_ledger(self, settings: Settings) -> Result<Ledger, ReplayError> {
        let mut ledger = Ledger::new(self.id, settings);
        ledger.with_deferred_indexes(|ledger| ledger.restore(DecodedPiece(self.records().collect())))?;
        Ok(ledger)
    }

    fn records(self) -> impl Iterator<Item = Record> {
        let pools: Vec<_> = self.pools().map(|pool| Record::Pool(pool.name, pool.stock.capacity)).collect();
        let drained: Vec<_> =
            self.pools().filter(|pool| pool.drained).map(|pool| Record::DrainedPool(pool.name)).collect();
        let profiled: Vec<_> = self.ended_profiled().cloned().map(Record::EndedProfiled).collect();
        let Self {
            seq,
            now,
            granted,
            mass_silence,
            lineage,
            nodes,
            allocations,
            keys,
            waiting,
            pace,
            books,
            ..
        } = self;
        let Books { accounts, quotas, calendar, .. } = books;
        std::iter::once(Record::Head { seq, now, granted, mass_silence })
            .chain(Arc::unwrap_or_clone(lineage).into_iter().map(Record::Restore))
            .chain(pools)
            .chain(drained)
            .chain([Record::Clocks { offset_ms: calendar.offset_ms, pace }])
            .chain(quotas.into_iter().map(|(tenant, quota)| Record::Quota(tenant, quota)))
            .chain(accounts.into_values().map(|account| Record::Account(account.into())))
            // In the order of the table, which is the order in which placement tries them.
            .chain(nodes.by_id.into_values().map(|node| Record::Node(node.record)))
            .chain(allocations.into_values().map(Record::Allocation))
            .chain(keys.recent.into_iter().map(Record::RecentKeys))
            .chain(keys.ended.into_iter().flat_map(|(tenant, queue)| {
                let mut queue = queue.into_iter().peekable();
                std::iter::from_fn(move || {
                    queue.peek()?;
                    Some(Record::TenantKeys(tenant.clone(), queue.by_ref().take(KEYS_PER_RECORD).collect()))
                })
            }))
            .chain(waiting.into_iter().map(|(_, waiting)| Record::Waiting(waiting)))
            .chain(profiled)
    }
}

impl Ledger {
    /// Takes the pieces of one snapshot, in order, into a new ledger.
    pub fn restore(&mut self, piece: DecodedPiece) -> Result<(), ReplayError> {
        self.nodes.prefetch(piece.0.iter().filter_map(|record| match record {
            Record::Allocation(allocation) => Some(&**allocation),
            _ => None,
        }));
        for record in piece.0 {
            match record {
                Record::Head { seq, now, granted, mass_silence } => {
                    (self.seq, self.now, self.granted, self.silence.mass) = (seq, now, granted, mass_silence);
                }
                Record::Restore(restore) => Arc::make_mut(&mut self.lineage).push(restore),
                Record::Pool(name, capacity) => self.pools.set(&name, capacity),
                Record::DrainedPool(name) => self.pools.drain(name),
                Record::Node(record) => self.put_node(&record),
                Record::Key(digest, used) => self.keys.restore(&Name::default(), digest, used, self.now),
                Record::TenantKeys(tenant, keys) => keys
                    .into_iter()
                    .for_each(|(digest, used)| self.keys.restore(&tenant, digest, used, self.now)),
                Record::RecentKeys(batch) => self.keys.restore_recent(batch),
                Record::Allocation(allocation) => {
                    self.pools.restore(&allocation.details.pools)?;
                    self.nodes.occupy(&allocation, nodes::restore)?;
                    self.tenants.hold(&allocation, Time(0), false);
                    self.admit(&allocation)?;
                }
                Record::Clocks { offset_ms, pace } => {
                    (self.tenants.books.calendar.offset_ms, self.queue.pace) = (offset_ms, pace)
                }
                Record::Quota(tenant, quota) => self.tenants.set_quota(&tenant, Some(&quota)),
                Record::Account(mut account) => {
                    // The allocations follow. Only a record that was never encoded still has these.
                    (account.held, account.borrowed) = Default::default();
                    self.tenants.put(*account);
                }
                Record::Waiting(waiting) => self.queue.insert(&waiting, self.settings.queue_policy, self.now),
                Record::EndedProfiled(ended) => self.ended_profiled.push(ended, self.settings.keep_reports),
            }
        }
        Ok(())
    }
}
