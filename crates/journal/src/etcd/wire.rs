//! The fields of etcd's v3 messages that the journal uses, by their numbers in `etcdserverpb`.
//!
//! The `etcd-client` crate would need a `protoc` on the machine that builds.

use prost::Message;

use super::store::{self, Condition, Entry, Operation, Outcome};

pub const TXN: &str = "/etcdserverpb.KV/Txn";
pub(super) const COMPACT: &str = "/etcdserverpb.KV/Compact";
pub(super) const LEASE_GRANT: &str = "/etcdserverpb.Lease/LeaseGrant";
pub(super) const LEASE_REVOKE: &str = "/etcdserverpb.Lease/LeaseRevoke";
pub(super) const LEASE_KEEP_ALIVE: &str = "/etcdserverpb.Lease/LeaseKeepAlive";
pub(super) const AUTHENTICATE: &str = "/etcdserverpb.Auth/Authenticate";

/// Of `Compare.CompareTarget`. The result to compare by is left at "equal".
const MOD_REVISION: i32 = 2;
const VALUE: i32 = 3;

/// A lease's period in seconds, a lease's id, or the revision to compact.
#[derive(Clone, Message)]
pub(super) struct Number {
    #[prost(int64, tag = "1")]
    pub number: i64,
}

#[derive(Message)]
pub(super) struct Lease {
    #[prost(int64, tag = "2")]
    pub id: i64,
    #[prost(int64, tag = "3")]
    pub seconds: i64,
}

#[derive(Clone, Message)]
#[prost(skip_debug)]
pub(super) struct Login {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(string, tag = "2")]
    pub password: String,
}

#[derive(Message)]
pub(super) struct Token {
    #[prost(string, tag = "2")]
    pub token: String,
}

#[derive(Clone, Message)]
pub struct TxnRequest {
    #[prost(message, repeated, tag = "1")]
    compare: Vec<Compare>,
    #[prost(message, repeated, tag = "2")]
    success: Vec<RequestOp>,
    #[prost(message, repeated, tag = "3")]
    failure: Vec<RequestOp>,
}

#[derive(Clone, Message)]
struct Compare {
    #[prost(int32, tag = "2")]
    target: i32,
    #[prost(string, tag = "3")]
    key: String,
    #[prost(int64, optional, tag = "6")]
    mod_revision: Option<i64>,
    #[prost(bytes = "vec", optional, tag = "7")]
    value: Option<Vec<u8>>,
}

#[derive(Clone, Message)]
struct RequestOp {
    #[prost(message, optional, tag = "1")]
    range: Option<Range>,
    #[prost(message, optional, tag = "2")]
    put: Option<Put>,
    #[prost(message, optional, tag = "3")]
    delete_range: Option<Range>,
}

#[derive(Clone, Message)]
struct Range {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(string, tag = "2")]
    range_end: String,
    /// Not for deleting.
    #[prost(int64, tag = "3")]
    limit: i64,
}

#[derive(Clone, Message)]
struct Put {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
    #[prost(int64, tag = "3")]
    lease: i64,
}

#[derive(Message)]
pub struct TxnResponse {
    #[prost(message, optional, tag = "1")]
    header: Option<Header>,
    #[prost(bool, tag = "2")]
    succeeded: bool,
    #[prost(message, repeated, tag = "3")]
    responses: Vec<ResponseOp>,
}

#[derive(Message)]
struct Header {
    #[prost(int64, tag = "3")]
    revision: i64,
}

#[derive(Message)]
struct ResponseOp {
    #[prost(message, optional, tag = "1")]
    range: Option<RangeResponse>,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    kvs: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(int64, tag = "3")]
    mod_revision: i64,
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
}

impl From<&store::Transaction> for TxnRequest {
    fn from(transaction: &store::Transaction) -> Self {
        let compare = |condition: &Condition| match condition.clone() {
            Condition::Holds(key, value) => {
                Compare { target: VALUE, key, mod_revision: None, value: Some(value) }
            }
            Condition::ChangedAt(key, revision) => {
                Compare { target: MOD_REVISION, key, mod_revision: Some(revision), value: None }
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
