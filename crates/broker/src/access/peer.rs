//! The other end of one connection.

use std::ffi::CString;
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use allotment_access::tls::Certificate;
use allotment_api::Failure;
use nix::unistd::{Group, Uid, User, getgrouplist};

use super::Identity;

/// On a connection that has shown no credential, and so is soon closed. The dashboard's page takes 21.
const STRANGERS_CALLS: u32 = 256;

pub(crate) enum Source {
    Plain(IpAddr),
    /// With the client's chain, whose first key it has proved to hold. Nothing else of it is verified yet.
    Tls(IpAddr, Vec<Certificate>),
    Unix {
        uid: u32,
        user: String,
        groups: Vec<String>,
    },
}

impl Source {
    /// It blocks, since names may come from a directory server.
    pub fn unix(uid: u32) -> Self {
        let Ok(Some(user)) = User::from_uid(Uid::from_raw(uid)) else {
            return Self::Unix { uid, user: uid.to_string(), groups: Vec::new() };
        };
        let ids = CString::new(&*user.name).ok().and_then(|name| getgrouplist(&name, user.gid).ok());
        let groups =
            ids.into_iter().flatten().filter_map(|id| Some(Group::from_gid(id).ok()??.name)).collect();
        Self::Unix { uid, user: user.name, groups }
    }
}

type Judgement = Result<Arc<Identity>, Failure>;

pub(crate) struct Peer {
    pub source: Source,
    /// Who it is without a credential.
    pub(super) stranger: Arc<Identity>,
    /// What the connection itself proves, and the version of the trust that said so.
    judged: Mutex<Option<(u64, Judgement)>>,
    known: AtomicBool,
    logged: AtomicBool,
    strangers_calls: AtomicU32,
}

impl Peer {
    pub fn new(source: Source) -> Arc<Self> {
        let name = match &source {
            Source::Plain(ip) | Source::Tls(ip, _) if !ip.is_loopback() => format!("anonymous@{ip}"),
            _ => "anonymous".to_owned(),
        };
        let (stranger, judged) = (Identity::new(name, None, None), Mutex::new(None));
        Arc::new(Self {
            source,
            stranger,
            judged,
            known: false.into(),
            logged: false.into(),
            strangers_calls: 0.into(),
        })
    }

    /// Verifying a chain takes as long as several calls, so it is done once for each version.
    pub(super) fn judged(&self, version: u64, judge: impl FnOnce() -> Judgement) -> Judgement {
        let mut judged = self.judged.lock().unwrap_or_else(PoisonError::into_inner);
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
