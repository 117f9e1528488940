//! etcd as one linearizable map, behind a network that loses, delays and repeats calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use allotment_engine::Clocks;
use allotment_journal::etcd::store::{Condition, Entry, Operation, Outcome, Store, StoreError, Transaction};

use super::clock::Life;
use super::{World, lock};
use crate::Ms;

pub(super) const PREFIX: &str = "/simulated/";
/// So small that most snapshots, and some batches, take several transactions.
pub(super) const REQUEST_BYTES: usize = 2048;
const MAX_OPERATIONS: usize = 128;
const TIMEOUT: Ms = 750;

#[derive(Default)]
pub(super) struct Etcd {
    /// With each one's lease.
    keys: BTreeMap<String, (Entry, i64)>,
    /// With each one's period and end.
    leases: BTreeMap<i64, (Ms, Ms)>,
    last_lease: i64,
    revision: i64,
}

impl Etcd {
    pub fn expire_leases(&mut self, now: Ms) {
        if self.leases.extract_if(.., |_, (_, end)| *end <= now).count() > 0 {
            self.keys.retain(|_, (_, lease)| *lease == 0 || self.leases.contains_key(lease));
        }
    }

    fn transact(
        &mut self,
        Transaction { conditions, then, otherwise }: &Transaction,
    ) -> Result<Outcome, StoreError> {
        check_limits(then);
        let succeeded = conditions.iter().all(|condition| match condition {
            Condition::Holds(key, value) => {
                self.keys.get(key).is_some_and(|(entry, _)| entry.value == *value)
            }
            Condition::ChangedAt(key, at) => {
                self.keys.get(key).map_or(0, |(entry, _)| entry.changed_at) == *at
            }
        });
        let (operations, mut found) = (if succeeded { then } else { otherwise }, Vec::new());
        let is_orphan = |it: &Operation| matches!(it, Operation::Put { lease: lease @ 1.., .. } if !self.leases.contains_key(lease));
        if operations.iter().any(is_orphan) {
            return Err(StoreError::Refused("no such lease".to_owned()));
        }
        self.revision += 1;
        for operation in operations.iter().cloned() {
            match operation {
                Operation::Put { key, value, lease } => {
                    self.keys.insert(key.clone(), (Entry { key, value, changed_at: self.revision }, lease));
                }
                Operation::Delete(keys) => self.keys.extract_if(keys, |_, _| true).for_each(drop),
                Operation::Get { keys, limit } => {
                    let entries = self.keys.range(keys).map(|(_, (entry, _))| entry.clone());
                    found.push(entries.take(if limit == 0 { usize::MAX } else { limit as usize }).collect());
                }
            }
        }
        Ok(Outcome { succeeded, revision: self.revision, found })
    }
}

fn check_limits(operations: &[Operation]) {
    let mut bytes = 0;
    for operation in operations {
        let keys = match operation {
            Operation::Put { key, value, .. } => {
                bytes += value.len();
                let is_deleted = |it: &Operation| matches!(it, Operation::Delete(keys) if keys.contains(key));
                assert!(!operations.iter().any(is_deleted), "etcd refuses to put and delete {key} at once");
                [key, key]
            }
            Operation::Delete(keys) | Operation::Get { keys, .. } => [&keys.start, &keys.end],
        };
        assert!(keys.iter().all(|key| key.starts_with(PREFIX)), "{keys:?} are outside the prefix");
    }
    assert!(
        operations.len() <= MAX_OPERATIONS && bytes <= REQUEST_BYTES * 3 / 2,
        "the transaction is too large"
    );
}

/// One broker's connection.
pub(super) struct Link {
    pub etcd: Arc<Mutex<Etcd>>,
    pub life: Arc<Life>,
}

impl Link {
    fn call<T>(
        &self,
        act: impl Fn(&mut Etcd, Ms) -> Result<T, StoreError> + 'static,
    ) -> Result<T, StoreError> {
        let etcd = self.etcd.clone();
        let arrive = move |now| {
            let etcd = &mut *lock(&etcd);
            etcd.expire_leases(now);
            act(etcd, now)
        };
        let Some(world) = World::current() else { return arrive(self.life.time.ms()) };
        let (machine, dead) =
            (&world.machines[self.life.machine], || StoreError::Refused("the broker is dead".to_owned()));
        if !self.life.goes_on() {
            return Err(dead());
        }
        if !machine.reaches_storage() || world.mishap(300, "a call to etcd lost") {
        } else if world.mishap(300, "a call to etcd late") {
            world.after(world.between(1..5000), move |world| _ = arrive(world.now()));
        } else {
            // It is on its way, whatever becomes of the broker.
            world.run_until(world.now() + world.between(0..3));
            let answer = arrive(world.now());
            if machine.hears_storage() && !world.mishap(300, "an answer of etcd lost") {
                return if self.life.wait(world.between(1..5)) { answer } else { Err(dead()) };
            }
        }
        Err(if self.life.wait(TIMEOUT) { StoreError::Unanswered("no answer".to_owned()) } else { dead() })
    }
}

impl Store for Link {
    fn transact(&self, transaction: &Transaction) -> Result<Outcome, StoreError> {
        let transaction = transaction.clone();
        self.call(move |etcd, _| etcd.transact(&transaction))
    }

    fn grant_lease(&self, period: Duration) -> Result<i64, StoreError> {
        let period = period.as_millis() as Ms;
        self.call(move |etcd, now| {
            etcd.last_lease += 1;
            etcd.leases.insert(etcd.last_lease, (period, now + period));
            Ok(etcd.last_lease)
        })
    }

    fn renew_lease(&self, lease: i64) -> Result<bool, StoreError> {
        self.call(move |etcd, now| {
            Ok(etcd.leases.get_mut(&lease).map(|(period, end)| *end = now + *period).is_some())
        })
    }

    fn revoke_lease(&self, lease: i64) -> Result<(), StoreError> {
        self.call(move |etcd, now| {
            etcd.leases.entry(lease).and_modify(|(_, end)| *end = now);
            Ok(())
        })
    }

    /// The map keeps no old revisions.
    fn compact(&self, _: i64) -> Result<(), StoreError> {
        self.call(|_, _| Ok(()))
    }

    fn now(&self) -> Instant {
        self.life.now()
    }
}
