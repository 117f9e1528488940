//! The whole state as a run of records, and back.

use std::sync::Arc;

use allotment_resources::{Count, Name};
use serde::{Deserialize, Serialize};

use super::tenants::Books;
use super::{Account, KeyUse, Pace, RecentBatch, Restore, State, prefetch};
use crate::records::{Accounting, KeyDigest, Packed, Page};
use crate::{
    Allocation, Booking, JobId, JobSpec, JobStatus, LiveAttempt, NodeRecord, Quota, ReplayError, Time, View,
    Waiting,
};

/// About a tenth of a stored piece.
const KEYS_PER_RECORD: usize = 256;
/// In records, which another thread has decoded.
const PREFETCH_AHEAD: usize = 8;

/// Those that are skipped here are many, and have a stored form of their own.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Record {
    Head {
        seq: u64,
        now: Time,
        granted: u64,
        mass_silence: bool,
    },
    Restore(Restore),
    Pool(Name, Count),
    DrainedPool(Name),
    Clocks {
        offset_ms: i64,
        pace: Pace,
    },
    Quota(Name, Arc<Quota>),
    Account(Box<Account>),
    UserAccount(Box<Account>),
    Node(Arc<NodeRecord>),
    #[serde(skip)]
    Allocation(Arc<Allocation>),
    #[serde(skip)]
    Packed(Packed),
    RecentKeys(Arc<RecentBatch>),
    /// Of one tenant.
    #[serde(skip)]
    EndedKeys(Name, Vec<(KeyDigest, KeyUse)>),
    Waiting(Arc<Waiting>),
    #[serde(skip)]
    EndedProfiled(Arc<Allocation>),
    Booking(Arc<Booking>),
    Job(Arc<JobSpec>, Box<JobStatus>),
    Tasks(JobId, Page),
    LiveAttempt(Arc<LiveAttempt>),
    /// The last id that was given, whose job may be forgotten.
    LastJob(JobId),
}

impl View {
    /// It lets go of what it has given, the allocations early, since the ledger ends them meanwhile.
    pub(crate) fn into_records(self) -> impl Iterator<Item = Record> {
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
            users,
            bookings,
            jobs,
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
            .chain(users.accounts.into_values().map(|account| Record::UserAccount(account.into())))
            // In the order of the table, which is the order in which placement tries them.
            .chain(nodes.by_id.into_values().map(|node| Record::Node(node.record)))
            .chain(allocations.into_records())
            .chain(keys.recent.into_iter().map(Record::RecentKeys))
            .chain(keys.ended.0.into_values().flat_map(|queue| {
                let (tenant, mut queue) = (queue.tenant, queue.entries.into_iter().peekable());
                std::iter::from_fn(move || {
                    queue.peek()?;
                    Some(Record::EndedKeys(tenant.clone(), queue.by_ref().take(KEYS_PER_RECORD).collect()))
                })
            }))
            .chain(waiting.into_iter().map(|(_, waiting)| Record::Waiting(waiting)))
            .chain(profiled)
            .chain(bookings.into_iter().map(|(_, booking)| Record::Booking(booking)))
            .chain(jobs.into_records())
    }
}

impl State {
    /// Takes the records of one snapshot, in order, into a new state.
    pub(crate) fn restore(&mut self, records: Vec<Record>) -> Result<(), ReplayError> {
        let mut records = records.into_iter();
        while let Some(record) = records.next() {
            if let Some(Record::Allocation(ahead)) = records.as_slice().get(PREFETCH_AHEAD) {
                prefetch(&**ahead);
            }
            match record {
                Record::Head { seq, now, granted, mass_silence } => {
                    (self.seq, self.now, self.granted, self.mass_silence) = (seq, now, granted, mass_silence);
                }
                Record::Restore(restore) => Arc::make_mut(&mut self.lineage).push(restore),
                Record::Pool(name, capacity) => self.pools.set(&name, capacity),
                Record::DrainedPool(name) => self.pools.drain(name),
                Record::Clocks { offset_ms, pace } => {
                    (self.tenants.books.calendar.offset_ms, self.waitlist.pace) = (offset_ms, pace)
                }
                Record::Quota(tenant, quota) => self.tenants.set_quota(&tenant, Some(&quota)),
                Record::Account(account) => _ = self.tenants.put(without_holdings(*account)),
                Record::UserAccount(account) => {
                    let orphan = || ReplayError::Decode("a user's account has no tenant".to_owned());
                    self.tenants.put_user(without_holdings(*account)).ok_or_else(orphan)?;
                }
                Record::Node(record) => self.nodes.put(&record),
                Record::Allocation(allocation) => self.admit(&allocation, Accounting::Restore)?,
                Record::Packed(packed) => self.admit(&packed.unpack(), Accounting::Restore)?,
                Record::RecentKeys(batch) => self.keys.restore_recent(batch),
                Record::EndedKeys(tenant, keys) => {
                    keys.into_iter().for_each(|entry| self.keys.push_ended(&tenant, entry, self.now));
                }
                Record::Waiting(waiting) => self.waitlist.insert(&waiting),
                Record::EndedProfiled(ended) => self.ended_profiled.push(ended),
                Record::Booking(booking) => _ = self.bookings.insert(booking.name.clone(), booking),
                Record::Job(spec, status) => self.jobs.insert(&spec, Some(*status), &mut self.environments),
                Record::Tasks(job, tasks) => self.jobs.restore_tasks(job, &tasks)?,
                Record::LiveAttempt(live) => self.jobs.insert_attempt(live),
                Record::LastJob(id) => self.jobs.note_id(id),
            }
        }
        Ok(())
    }
}

/// The allocations follow. Only a record that was never encoded still has holdings.
fn without_holdings(mut account: Account) -> Account {
    (account.held, account.borrowed) = Default::default();
    account
}
