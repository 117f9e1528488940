//! Who a call comes from, and whether it may go on.
//!
//! Every request passes [`Gate::admit`], which looks its path up in the [`table`]. What depends on the
//! subject of a call, such as its tenant or its node, the services ask of the [`Caller`].

mod body;
mod browser;
mod caller;
mod peer;
mod rates;
mod settings;
pub(crate) mod table;
mod tls;
mod trust;

use std::sync::Arc;

use allotment_access::{CredentialsFile, FileError};
use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use arc_swap::ArcSwap;
pub(crate) use body::Checked;
pub(crate) use caller::Caller;
use caller::Identity;
use hyper::header::AUTHORIZATION;
use hyper::http::request::Parts;
pub(crate) use peer::{Peer, Source};
pub(crate) use rates::{Lane, may_log};
pub use settings::{AccessError, AccessSettings};
use table::Need;
use tokio::sync::{Mutex, MutexGuard, watch};
use tonic::Code;
pub(crate) use trust::Trust;

pub(crate) struct Gate {
    trust: ArcSwap<Trust>,
    changed: watch::Sender<()>,
    /// Held from reading the files to putting what they say in force.
    changing: Mutex<()>,
}

impl Gate {
    pub fn new(trust: Trust) -> Arc<Self> {
        Arc::new(Self {
            trust: ArcSwap::from_pointee(trust),
            changed: watch::Sender::new(()),
            changing: Mutex::new(()),
        })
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
            return Err(identity.denied(format_args!("and {call} is for {}", need.who())));
        }
        Ok(Caller::new(identity, self, peer, token, trust.version))
    }

    /// Keeps others from changing the trust meanwhile.
    pub async fn change(&self) -> Change<'_> {
        Change { gate: self, _turn: self.changing.lock().await }
    }

    /// Edits the file of credentials as it is on disk, and puts the result in force once that is saved.
    pub async fn edit<T: Send + 'static>(
        self: &Arc<Self>,
        edit: impl FnOnce(&mut CredentialsFile, &allotment_access::Credentials) -> Result<T, Failure>
        + Send
        + 'static,
    ) -> Result<T, Failure> {
        let gate = self.clone();
        // It goes on if the caller gives up, so that what is on disk is also in force.
        let editing = tokio::task::spawn_blocking(move || {
            let change = Change { gate: &gate, _turn: gate.changing.blocking_lock() };
            let trust = gate.trust();
            let unusable =
                |error: FileError| not_configured(format!("the broker's credentials are unchanged: {error}"));
            let mut file = trust.credentials_file().map_err(unusable)?;
            let before = file.credentials().map_err(unusable)?;
            let result = edit(&mut file, &before)?;
            let credentials = file.credentials().map_err(|error| {
                Failure::new(Code::ResourceExhausted, ErrorReason::LimitReached, error.problem)
            })?;
            file.save().map_err(unusable)?;
            change.to(trust.with_credentials(credentials));
            Ok(result)
        });
        editing.await.map_err(|_| {
            Failure::new(Code::Unavailable, ErrorReason::Unspecified, "the broker is stopping".into())
        })?
    }
}

pub(crate) struct Change<'a> {
    gate: &'a Gate,
    _turn: MutexGuard<'a, ()>,
}

impl Change<'_> {
    /// Every open stream then checks its credential again.
    pub fn to(self, trust: Trust) {
        self.gate.trust.store(Arc::new(trust));
        self.gate.changed.send_replace(());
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
