//! Checks that the URLs of etcd lead to one cluster. On unrelated ones, two brokers could both lead.
//!
//! etcd's own ids do not tell: they are hashes of its settings, which default installations share. So a broker
//! writes a key through one member when it starts, and uses another only if it can read that write there.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tonic::Status;

use super::link::{Connection, Link};
use super::store::{Condition, Operation, Outcome, StoreError, Transaction};
use super::wire::{self, TxnRequest, TxnResponse};

/// The longest that silent members delay a start.
const PATIENCE: Duration = Duration::from_secs(2);
/// Between checks of a member that has never answered. Only the log depends on them.
const RETRY: Duration = Duration::from_secs(5);

const REMEDY: &str = "list only members of one cluster, as `etcdctl member list` shows them (a member that first \
                      ran alone, as Debian's does when it is installed, ignores ETCD_INITIAL_CLUSTER until it \
                      has a new data directory)";

pub(super) struct Cluster {
    connection: Connection,
    /// The member through which the key was written.
    first: String,
    key: String,
    value: Vec<u8>,
    /// Of that write. A copy of the cluster from before it has the value too, at an earlier revision.
    revision: i64,
    /// The URLs that have been found to be of another cluster, so that the log names each once.
    foreign: Mutex<BTreeSet<String>>,
}

impl Cluster {
    /// Writes the key with `transact`, which calls the member at `first`. It keeps a value that is there, since
    /// running brokers look for that.
    pub fn mark(
        connection: &Connection,
        first: &str,
        transact: impl Fn(&Transaction) -> Result<Outcome, StoreError>,
    ) -> Result<Self, StoreError> {
        let key = format!("{}/cluster", connection.prefix.trim_end_matches('/'));
        let put = |value: &[u8]| vec![Operation::put(key.clone(), value.into())];
        let mut value = format!("{:032x}", rand::random::<u128>()).into_bytes();
        let mut outcome = transact(&Transaction {
            conditions: vec![Condition::ChangedAt(key.clone(), 0)],
            then: put(&value),
            otherwise: vec![Operation::get(key.clone())],
        })?;
        if let Some(found) = outcome.value(0) {
            value = found.into();
            outcome = transact(&Transaction { then: put(&value), ..Transaction::default() })?;
        }
        let (connection, first, revision) = (connection.clone(), first.to_owned(), outcome.revision);
        Ok(Self { connection, first, key, value, revision, foreign: Mutex::default() })
    }

    /// Refuses the URLs if one that answers is of another cluster. The silent ones are checked when they answer.
    pub async fn check_all(self: &Arc<Self>) -> Result<(), StoreError> {
        let check = |url: &String| {
            let (cluster, url) = (Arc::clone(self), url.clone());
            tokio::spawn(async move { (timeout(PATIENCE, cluster.probe(&url)).await, url) })
        };
        let checks: Vec<_> =
            self.connection.urls.iter().filter(|url| **url != self.first).map(check).collect();
        let mut silent = Vec::new();
        for check in checks {
            match check.await.map_err(|error| StoreError::Unanswered(error.to_string()))? {
                (Ok(Ok(Some(_))), _) => {}
                (Ok(Ok(None)), url) => return Err(StoreError::Refused(format!("{url}: {}", self.refusal()))),
                (_, url) => silent.push(url),
            }
        }
        for url in silent {
            tokio::spawn(Arc::clone(self).check_later(url));
        }
        Ok(())
    }

    /// So that the log tells of a wrong member before a failover needs it.
    async fn check_later(self: Arc<Self>, url: String) {
        loop {
            sleep(RETRY).await;
            if let Ok(Ok(link)) = timeout(PATIENCE, self.probe(&url)).await {
                return self.record(&url, link.is_some());
            }
        }
    }

    /// A member of another cluster counts as one that is down.
    pub async fn connect(&self, url: &str) -> Result<Link, Status> {
        let link = self.probe(url).await?;
        self.record(url, link.is_some());
        link.ok_or_else(|| Status::unavailable(self.refusal()))
    }

    /// `None` for a member of another cluster. The read is linearizable, so one that lags is not taken for that.
    async fn probe(&self, url: &str) -> Result<Option<Link>, Status> {
        let link = self.connection.connect(url).await?;
        let read = Transaction { then: vec![Operation::get(self.key.clone())], ..Transaction::default() };
        let outcome = Outcome::from(link.call::<TxnResponse>(wire::TXN, TxnRequest::from(&read)).await?);
        let has_write =
            outcome.all(0).iter().any(|it| it.value == self.value && it.changed_at >= self.revision);
        Ok(has_write.then_some(link))
    }

    fn record(&self, url: &str, is_member: bool) {
        let mut foreign = self.foreign.lock().unwrap_or_else(PoisonError::into_inner);
        if is_member {
            foreign.remove(url);
        } else if foreign.insert(url.to_owned()) {
            tracing::error!("etcd at {url} is not used: {}", self.refusal());
        }
    }

    fn refusal(&self) -> String {
        format!(
            "it lacks the key {:?} that was written through {}, so they are not one cluster; {REMEDY}",
            self.key, self.first
        )
    }
}
