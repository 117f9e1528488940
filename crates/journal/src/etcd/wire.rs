//! The paths of etcd's methods, and the conversions to and from the messages of `proto/etcd.proto`.

use super::store::{self, Condition, Entry, Operation, Outcome};
use pb::{Compare, KeyValue, Put, Range, RequestOp, compare::Target};
pub(super) use pb::{Lease, Login, Number, Token};
pub use pb::{TxnRequest, TxnResponse};

mod pb {
    tonic::include_proto!("etcd");
}

pub const TXN: &str = "/etcdserverpb.KV/Txn";
pub(super) const COMPACT: &str = "/etcdserverpb.KV/Compact";
pub(super) const LEASE_GRANT: &str = "/etcdserverpb.Lease/LeaseGrant";
pub(super) const LEASE_REVOKE: &str = "/etcdserverpb.Lease/LeaseRevoke";
pub(super) const LEASE_KEEP_ALIVE: &str = "/etcdserverpb.Lease/LeaseKeepAlive";
pub(super) const AUTHENTICATE: &str = "/etcdserverpb.Auth/Authenticate";

impl From<&store::Transaction> for TxnRequest {
    fn from(transaction: &store::Transaction) -> Self {
        let compare = |condition: &Condition| match condition.clone() {
            Condition::Holds(key, value) => {
                Compare { target: Target::Value.into(), key, mod_revision: None, value: Some(value) }
            }
            Condition::ChangedAt(key, revision) => {
                Compare { target: Target::Mod.into(), key, mod_revision: Some(revision), value: None }
            }
        };
        let range = |keys: std::ops::Range<String>, limit| {
            Some(Range { key: keys.start, range_end: keys.end, limit })
        };
        let operation = |operation: &Operation| match operation.clone() {
            Operation::Put { key, value, lease } => {
                RequestOp { put: Some(Put { key, value, lease }), ..RequestOp::default() }
            }
            Operation::Delete(keys) => RequestOp { delete_range: range(keys, 0), ..RequestOp::default() },
            Operation::Get { keys, limit } => RequestOp { range: range(keys, limit), ..RequestOp::default() },
        };
        Self {
            compare: transaction.conditions.iter().map(compare).collect(),
            success: transaction.then.iter().map(operation).collect(),
            failure: transaction.otherwise.iter().map(operation).collect(),
        }
    }
}

impl From<TxnResponse> for Outcome {
    fn from(TxnResponse { header, succeeded, responses }: TxnResponse) -> Self {
        let entry = |KeyValue { key, mod_revision, value }| Entry {
            key: String::from_utf8_lossy(&key).into(),
            value,
            changed_at: mod_revision,
        };
        let ranges = responses.into_iter().filter_map(|response| response.range);
        let found = ranges.map(|range| range.kvs.into_iter().map(entry).collect()).collect();
        Self { succeeded, revision: header.unwrap_or_default().revision, found }
    }
}
