//! The other end of one connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use allotment_access::tls::Certificate;
use allotment_api::Failure;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Identity;
use super::users::FoundUser;

/// On a connection that has shown no credential, and so is soon closed. The dashboard's page takes 21.
const STRANGERS_CALLS: u32 = 256;

pub(crate) enum Source {
    Plain(IpAddr),
    /// With the client's chain, whose first key it has proved to hold. Nothing else of it is verified yet.
    Tls(IpAddr, Vec<Certificate>),
    Unix,
}

type Judgement = Result<Arc<Identity>, Failure>;

pub(crate) struct Peer {
    pub source: Source,
    /// `None` if the settings had no use for it when the connection was made.
    pub(super) user: Option<FoundUser>,
    /// Has the connection closed, once its calls are answered.
    pub close: Notify,
    /// Who it is without a credential.
    pub(super) stranger: Arc<Identity>,
    /// What the connection itself proves, and the version of the trust that said so.
    judged: Mutex<Option<(u64, Judgement)>>,
    known: AtomicBool,
    logged: AtomicBool,
    strangers_calls: AtomicU32,
}

impl Peer {
    pub fn new(source: Source, user: Option<FoundUser>) -> Arc<Self> {
        let name = match &source {
            Source::Plain(ip) | Source::Tls(ip, _) if !ip.is_loopback() => format!("anonymous@{ip}"),
            _ => "anonymous".to_owned(),
        };
        let (stranger, judged) = (Identity::new(name, None, None), Mutex::new(None));
        Arc::new(Self {
            source,
            user,
            close: Notify::new(),
            stranger,
            judged,
            known: false.into(),
            logged: false.into(),
            strangers_calls: 0.into(),
        })
    }

    /// Verifying a chain takes as long as several calls, so it is done once for each version.
    pub(super) fn judged(&self, version: u64, judge: impl FnOnce() -> Judgement) -> Judgement {
        let mut judged = self.judged.lock();
        judged.take_if(|(of, _)| *of != version);
        judged.get_or_insert_with(|| (version, judge())).1.clone()
    }

    /// Whether any request on the connection has come from someone whom the broker accepts.
    pub fn is_known(&self) -> bool {
        self.known.load(Ordering::Relaxed)
    }

    pub(super) fn note_known(&self) {
        self.known.store(true, Ordering::Relaxed);
    }

    pub(super) fn count_strangers_call(&self) -> Result<(), Failure> {
        if self.is_known() || self.strangers_calls.fetch_add(1, Ordering::Relaxed) < STRANGERS_CALLS {
            return Ok(());
        }
        let message =
            format!("a connection without credentials may make {STRANGERS_CALLS} calls; connect again");
        Err(Failure::new(
            tonic::Code::ResourceExhausted,
            allotment_api::pb::ErrorReason::RateLimited,
            message,
        ))
    }

    pub(super) fn note_refusal(&self, failure: &Failure) {
        if !self.logged.swap(true, Ordering::Relaxed) && super::rates::may_log() {
            tracing::warn!(from = %self.stranger.name, "a call is refused: {failure}");
        }
    }
}
