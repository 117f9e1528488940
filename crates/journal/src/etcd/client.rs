//! Calls a real etcd, one member at a time, and moves to the next when that one does not answer.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use prost::Message;
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tonic::{Code, Status};

use super::cluster::Cluster;
use super::failure::judge;
use super::link::{Connection, Link};
use super::store::{Outcome, Store, StoreError, Transaction};
use super::wire::{self, Lease, Number, TxnRequest, TxnResponse};

/// A healthy member answers in milliseconds. It doubles with each round of silence, for a slow disk's sake.
const FIRST_PATIENCE: Duration = Duration::from_millis(750);
const MAX_DOUBLINGS: u32 = 3;
/// After every member has failed.
const PAUSE: Duration = Duration::from_millis(50);

/// Its calls block. It has a thread of its own, so that a busy broker does not delay them.
pub struct Client {
    connection: Connection,
    /// Set before the first call, if there are several URLs.
    cluster: Mutex<Option<Arc<Cluster>>>,
    route: Mutex<Route>,
    runtime: Handle,
    _alive: oneshot::Sender<()>,
}

#[derive(Clone, Default)]
struct Route {
    /// How many times it has moved on, which also gives the member.
    turn: usize,
    /// Since the last answer.
    misses: usize,
    link: Option<Link>,
}

impl Client {
    /// It connects at its first call.
    pub fn new(connection: Connection) -> std::io::Result<Self> {
        let (runtime, (alive, dropped)) =
            (Builder::new_current_thread().enable_all().build()?, oneshot::channel());
        let (cluster, route) = Default::default();
        let client = Self { connection, cluster, route, runtime: runtime.handle().clone(), _alive: alive };
        std::thread::Builder::new().name("etcd".into()).spawn(move || runtime.block_on(dropped))?;
        Ok(client)
    }

    fn route(&self) -> MutexGuard<'_, Route> {
        self.route.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The cluster of the first member that answers. It fails if another URL leads to a different one.
    fn cluster(&self) -> Result<Option<Arc<Cluster>>, StoreError> {
        let mut known = self.cluster.lock().unwrap_or_else(PoisonError::into_inner);
        if known.is_none() && self.connection.urls.len() > 1 {
            let url = &self.connection.urls[self.route().turn % self.connection.urls.len()];
            let cluster = Arc::new(Cluster::mark(&self.connection, url, |transaction| {
                let response = self.attempt::<TxnResponse>(None, wire::TXN, TxnRequest::from(transaction));
                response.map(Into::into).map_err(|(_, error)| error)
            })?);
            self.runtime.block_on(cluster.check_all())?;
            *known = Some(cluster);
        }
        Ok(known.clone())
    }

    fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: impl Message + 'static,
    ) -> Result<A, (Code, StoreError)> {
        let cluster = self.cluster().map_err(|error| (Code::Unknown, error))?;
        self.attempt(cluster.as_deref(), path, message)
    }

    fn attempt<A: Message + Default + 'static>(
        &self,
        cluster: Option<&Cluster>,
        path: &'static str,
        message: impl Message + 'static,
    ) -> Result<A, (Code, StoreError)> {
        let (Route { turn, misses, link }, members) = (self.route().clone(), self.connection.urls.len());
        let url = &self.connection.urls[turn % members];
        let owes_login =
            self.connection.login.is_some() && link.as_ref().is_some_and(|it| it.token.is_none());
        let attempt = async {
            let link = match (link, cluster) {
                (Some(link), _) => link,
                (None, Some(cluster)) => cluster.connect(url).await?,
                (None, None) => self.connection.connect(url).await?,
            };
            Ok((link.call(path, message).await?, link))
        };
        let patience = FIRST_PATIENCE * 2_u32.pow(MAX_DOUBLINGS.min((misses / members) as u32));
        let result = self.runtime.block_on(async { tokio::time::timeout(patience, attempt).await });
        let mut route = self.route();
        let status = match result.unwrap_or_else(|_| Err(Status::deadline_exceeded("it does not answer"))) {
            Ok((answer, link)) => {
                if route.turn == turn {
                    *route = Route { turn, misses: 0, link: Some(link) };
                }
                return Ok(answer);
            }
            Err(status) => status,
        };
        let code = status.code();
        let error = match judge(url, path, status) {
            // Authentication may have been turned on since, and the next connection logs in.
            StoreError::Refused(cause)
                if owes_login && matches!(code, Code::InvalidArgument | Code::PermissionDenied) =>
            {
                StoreError::Unanswered(cause)
            }
            error => error,
        };
        // Of the calls that fail together only the first moves on, so that no member is skipped.
        if matches!(error, StoreError::Unanswered(_)) && route.turn == turn {
            *route = Route { turn: turn.wrapping_add(1), misses: misses + 1, link: None };
            drop(route);
            if (misses + 1).is_multiple_of(members) {
                std::thread::sleep(PAUSE);
            }
        }
        Err((code, error))
    }

    /// For a call whose failure with this code is as good as its success.
    fn settle(&self, path: &'static str, number: i64, harmless: Code) -> Result<(), StoreError> {
        self.call(path, Number { number })
            .or_else(|(code, error)| if code == harmless { Ok(()) } else { Err(error) })
    }
}

impl Store for Client {
    fn transact(&self, transaction: &Transaction) -> Result<Outcome, StoreError> {
        let response = self.call::<TxnResponse>(wire::TXN, TxnRequest::from(transaction));
        response.map(Into::into).map_err(|(_, error)| error)
    }

    fn grant_lease(&self, period: Duration) -> Result<i64, StoreError> {
        let number = period.as_secs_f64().ceil() as i64;
        self.call(wire::LEASE_GRANT, Number { number }).map(|Lease { id, .. }| id).map_err(|(_, error)| error)
    }

    fn renew_lease(&self, number: i64) -> Result<bool, StoreError> {
        let renewed = self.call(wire::LEASE_KEEP_ALIVE, Number { number });
        renewed.map(|Lease { ttl, .. }| ttl > 0).map_err(|(_, error)| error)
    }

    fn revoke_lease(&self, lease: i64) -> Result<(), StoreError> {
        self.settle(wire::LEASE_REVOKE, lease, Code::NotFound)
    }

    /// Another may have compacted further.
    fn compact(&self, revision: i64) -> Result<(), StoreError> {
        self.settle(wire::COMPACT, revision, Code::OutOfRange)
    }

    fn now(&self) -> Instant {
        Instant::now()
    }
}
