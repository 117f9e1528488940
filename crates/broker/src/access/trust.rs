//! All that the broker trusts at one time. A reload or an edit replaces it whole.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use allotment_access::tls::Certificate;
use allotment_access::token::Digest;
use allotment_access::{Authority, Credentials, CredentialsFile, FileError, Rights, TokenEntry};
use allotment_api::Failure;
use allotment_api::pb::ErrorReason;
use jiff::Timestamp;
use tonic::Code;

use super::rates::Rates;
use super::tls::Tls;
use super::users::User;
use super::{AccessError, AccessSettings, Identity, Peer, Source, denied, unauthenticated};

pub(crate) struct Trust {
    pub(super) version: u64,
    pub settings: AccessSettings,
    pub tls: Option<Arc<Tls>>,
    pub issuer: Option<Arc<Authority>>,
    pub credentials: Credentials,
    by_token: HashMap<Digest, Arc<Identity>>,
    /// Used where the settings name no file.
    usual_credentials: PathBuf,
    pub(super) rates: Arc<Rates>,
}

impl Trust {
    /// Reads every file that the settings name. It blocks.
    pub fn load(
        settings: &AccessSettings,
        addresses: &[SocketAddr],
        data_dir: &Path,
    ) -> Result<Self, AccessError> {
        settings.check(addresses)?;
        let tls = Tls::load(settings)?.map(Arc::new);
        let issuer = settings.client_ca.as_deref().zip(settings.client_ca_key.as_deref());
        let issuer = issuer.map(|(certificates, key)| Authority::load(certificates, key)).transpose();
        let trust = Self {
            version: 0,
            settings: settings.clone(),
            tls,
            issuer: issuer.map_err(|cause| AccessError::File { key: "client_ca_key", cause })?.map(Arc::new),
            credentials: Credentials::default(),
            by_token: HashMap::new(),
            usual_credentials: data_dir.join("credentials.toml"),
            rates: Arc::new(Rates::new(settings.rate_limit)),
        };
        let read = || trust.credentials_file()?.credentials();
        let credentials = if trust.authenticates() { read() } else { Ok(Credentials::default()) };
        Ok(trust
            .with_credentials(credentials.map_err(|cause| AccessError::File { key: "credentials", cause })?))
    }

    pub(super) fn credentials_path(&self) -> &Path {
        self.settings.credentials.as_ref().unwrap_or(&self.usual_credentials)
    }

    /// A file that the settings name must be there: taking a lost one for empty would undo its revocations.
    pub(super) fn credentials_file(&self) -> Result<CredentialsFile, FileError> {
        match &self.settings.credentials {
            None if !self.usual_credentials.exists() => Ok(CredentialsFile::empty(&self.usual_credentials)),
            _ => CredentialsFile::open(self.credentials_path()),
        }
    }

    pub(super) fn with_credentials(&self, credentials: Credentials) -> Self {
        static VERSIONS: AtomicU64 = AtomicU64::new(0);
        let tokens = credentials.tokens.iter().map(|(name, TokenEntry { digest, rights, expires })| {
            (*digest, Identity::new(format_args!("token:{name}"), Some(rights.clone()), *expires))
        });
        Self {
            version: VERSIONS.fetch_add(1, Ordering::Relaxed),
            by_token: tokens.collect(),
            credentials,
            settings: self.settings.clone(),
            tls: self.tls.clone(),
            issuer: self.issuer.clone(),
            usual_credentials: self.usual_credentials.clone(),
            rates: self.rates.clone(),
        }
    }

    pub fn authenticates(&self) -> bool {
        self.settings.authenticates()
    }

    /// Whether a caller on the port is the user who owns its connection. That holds whatever its address, since
    /// a process can call loopback from any address of the machine.
    pub fn goes_by_uid(&self) -> bool {
        !self.authenticates() && !self.settings.insecure
    }

    pub(super) fn identify(&self, peer: &Peer, token: Option<&Digest>) -> Result<Arc<Identity>, Failure> {
        if self.tls.is_some() && matches!(peer.source, Source::Plain(_)) {
            return Err(self.refusal("this broker speaks TLS, and the call came without"));
        }
        // Looking a hash up leaks no more, through its timing, than the hash.
        let identity = match token.filter(|_| self.authenticates()) {
            Some(token) => self.by_token.get(token).cloned().ok_or_else(|| {
                unauthenticated("the token is unknown or revoked; ask an operator for a new one")
            })?,
            None => peer.judged(self.version, || self.judge(peer))?,
        };
        match identity.expires {
            Some(end) if end <= Timestamp::now() => Err(unauthenticated(format!(
                "the credential {} has expired, at {end:.0}; ask an operator for a new one",
                identity.name
            ))),
            _ => Ok(identity),
        }
    }

    /// Who the connection itself says that the caller is.
    fn judge(&self, peer: &Peer) -> Result<Arc<Identity>, Failure> {
        match (&peer.source, &self.tls) {
            (Source::Unix, _) => self.local_user(peer),
            _ if self.goes_by_uid() => self.local_user(peer),
            _ if !self.authenticates() => {
                Ok(Identity::new(&peer.stranger.name, Some(Rights::Operator), None))
            }
            (Source::Tls(_, chain), Some(tls)) if !chain.is_empty() => {
                self.holder(tls, chain).map_err(|problem| {
                    unauthenticated(format!(
                        "the client certificate {problem}; ask an operator for a new one"
                    ))
                })
            }
            _ => Err(self.refusal("this broker asks for credentials, and the call has none")),
        }
    }

    fn holder(&self, tls: &Tls, chain: &[Certificate]) -> Result<Arc<Identity>, String> {
        let subject = tls.verify(&chain[0], &chain[1..])?;
        if self.credentials.revoked.get(&subject.name).is_some_and(|until| subject.issued <= *until) {
            return Err(format!("of {:?} is revoked", subject.name));
        }
        Ok(Identity::new(format_args!("cert:{}", subject.name), Some(subject.rights), Some(subject.expires)))
    }

    fn local_user(&self, peer: &Peer) -> Result<Arc<Identity>, Failure> {
        let User { uid, name, groups } = match &peer.user {
            Some(Ok(user)) => &**user,
            Some(Err(cause)) => {
                return Err(denied(format!(
                    "the broker cannot tell which user is calling, since {cause}; give it credentials with \
                     `allot init` and use a token, or start it with --insecure to trust every caller"
                )));
            }
            None => {
                peer.close.notify_one();
                let message = "the broker's settings have changed; connect again".to_owned();
                return Err(Failure::new(Code::Unavailable, ErrorReason::Unspecified, message));
            }
        };
        let names_it = |entry: &String| match entry.strip_prefix('@') {
            Some(group) => groups.iter().any(|its| its == group),
            None => entry == name,
        };
        // The first two could edit the broker's files anyway.
        let operates = *uid == 0
            || *uid == rustix::process::geteuid().as_raw()
            || self.settings.socket_operators.iter().any(names_it);
        let user = name.as_str().into();
        let rights = if operates {
            Rights::Operator
        } else if self.authenticates() {
            Rights::Launcher { tenant: self.settings.socket_tenant.replace("{user}", name).into(), user }
        } else {
            Rights::LocalUser { user }
        };
        Ok(Identity::new(format_args!("unix:{name}"), Some(rights), None))
    }

    fn refusal(&self, cause: &str) -> Failure {
        let socket = self
            .settings
            .socket
            .as_ref()
            .map(|path| format!(", or on its machine use --broker unix:{}", path.display()));
        unauthenticated(format!(
            "{cause}; get a token from an operator and run `allot login`{}",
            socket.unwrap_or_default()
        ))
    }
}
