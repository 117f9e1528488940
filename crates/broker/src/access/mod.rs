//! Who a call comes from, and whether it may go on.
//!
//! Every request passes [`Gate::admit`], which looks its path up in the [`table`]. What depends on the
//! subject of a call, such as its tenant or its node, the services ask of the [`Caller`].

mod body;
mod browser;
mod caller;
mod changes;
mod owners;
mod peer;
mod rates;
mod settings;
mod shared;
pub(crate) mod table;
mod tls;
mod trust;
mod users;

use std::sync::Arc;

use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use allotment_journal::etcd::Space;
use arc_swap::ArcSwap;
pub(crate) use body::Checked;
pub(crate) use browser::is_grpc;
pub(crate) use caller::Caller;
use caller::Identity;
use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
use parking_lot::Mutex;
pub(crate) use peer::{Peer, Source};
pub(crate) use rates::{Lane, may_log};
pub use settings::{AccessError, AccessSettings};
use shared::Shared;
use table::Need;
use tokio::sync::watch;
use tonic::Code;
pub(crate) use trust::Trust;
pub(crate) use users::Users;

pub(crate) struct Gate {
    trust: ArcSwap<Trust>,
    changed: watch::Sender<()>,
    is_shared: bool,
    /// Held from reading the files to putting what they say in force.
    changing: Mutex<Option<Shared>>,
}

impl Gate {
    /// With `etcd`, the credentials are shared through that. It blocks.
    pub fn new(trust: Trust, etcd: Option<Space>) -> Result<Arc<Self>, allotment_journal::Error> {
        let (trust, is_shared, changing) =
            (ArcSwap::from_pointee(trust), etcd.is_some(), Mutex::new(etcd.map(Shared::new)));
        let gate = Arc::new(Self { trust, changed: watch::Sender::new(()), is_shared, changing });
        gate.refresh().map(|()| gate)
    }

    pub fn trust(&self) -> Arc<Trust> {
        self.trust.load_full()
    }

    pub fn admit(self: &Arc<Self>, peer: &Arc<Peer>, request: &Parts, need: Need) -> Result<Caller, Failure> {
        let trust = self.trust.load();
        browser::check(&trust, peer, request)?;
        let token = request.headers.get(AUTHORIZATION).map(|value| bearer(value.as_bytes()));
        let identity = match trust.identify(peer, token.as_ref()) {
            Ok(identity) => identity,
            Err(_) if need == Need::Nothing => {
                peer.count_strangers_call()?;
                return Ok(Caller::new(peer.stranger.clone(), self, peer, token, trust.version));
            }
            Err(failure) => {
                peer.note_refusal(&failure);
                return Err(failure);
            }
        };
        peer.note_known();
        let path = request.uri.path();
        // A health check must tell of the broker, and not of its caller's other work.
        if need != Need::Nothing {
            trust.rates.take(&identity, table::lane(path))?;
        }
        if !identity.rights.as_ref().is_some_and(|rights| need.is_met_by(rights)) {
            let call = path.rsplit('/').next().unwrap_or(path);
            let failure = identity.denied(format_args!("and {call} is for {}", need.who()));
            // Nobody watches an agent, so its node would only fall silent.
            if need == Need::Agent {
                peer.note_refusal(&failure);
            }
            return Err(failure);
        }
        Ok(Caller::new(identity, self, peer, token, trust.version))
    }
}

/// A value of another scheme is hashed whole, and so matches no token.
fn bearer(value: &[u8]) -> allotment_access::token::Digest {
    const SCHEME: &[u8] = b"bearer ";
    let token =
        value.split_at_checked(SCHEME.len()).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(SCHEME));
    allotment_access::token::hash(token.map_or(value, |(_, token)| token.trim_ascii()))
}

fn unauthenticated(message: impl Into<String>) -> Failure {
    Failure::new(Code::Unauthenticated, ErrorReason::Unauthenticated, message.into())
}

fn denied(message: String) -> Failure {
    Failure::new(Code::PermissionDenied, ErrorReason::PermissionDenied, message)
}

pub(crate) fn not_configured(message: impl Into<String>) -> Failure {
    Failure::new(Code::FailedPrecondition, ErrorReason::NotConfigured, message.into())
}
