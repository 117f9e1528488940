//! The settings that say who may reach the broker, and how much.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use allotment_access::FileError;

/// `deploy/allot.toml` says what each is for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AccessSettings {
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_ca: Option<PathBuf>,
    pub client_ca: Option<PathBuf>,
    pub client_ca_key: Option<PathBuf>,
    pub credentials: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    /// Users, and groups after an `@`.
    pub socket_operators: Vec<String>,
    /// `{user}` stands for the user's name.
    pub socket_tenant: String,
    pub insecure: bool,
    pub allowed_hosts: Vec<String>,
    pub max_connections: u64,
    pub max_connections_per_peer: u64,
    pub handshake_timeout: Duration,
    pub rate_limit: Option<NonZeroU32>,
}

impl Default for AccessSettings {
    fn default() -> Self {
        Self {
            tls_cert: None,
            tls_key: None,
            tls_ca: None,
            client_ca: None,
            client_ca_key: None,
            credentials: None,
            socket: None,
            socket_operators: Vec::new(),
            // Not the default tenant, or its launchers could end what these users hold.
            socket_tenant: "local".to_owned(),
            insecure: false,
            allowed_hosts: Vec::new(),
            // The agents of 100,000 nodes, and as many running commands.
            max_connections: 250_000,
            // A cluster may sit behind one address.
            max_connections_per_peer: 25_000,
            // Thousands of agents that return at once must all get through.
            handshake_timeout: Duration::from_secs(10),
            rate_limit: None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    #[error("{key} cannot be used: {cause}")]
    File { key: &'static str, cause: FileError },
    #[error("{key} needs {needs}; set that too, or neither")]
    Needs { key: &'static str, needs: &'static str },
    #[error(
        "{address} can be reached from other machines, and the broker has no {lacks}; `allot init` sets that up, \
         and --insecure does without on a network where everyone is trusted"
    )]
    Exposed { address: SocketAddr, lacks: &'static str },
    #[error(transparent)]
    Name(#[from] allotment_api::Invalid),
}

impl AccessSettings {
    /// Whether callers must prove who they are. A socket counts, or its users could go round it.
    pub fn authenticates(&self) -> bool {
        self.credentials.is_some() || self.client_ca.is_some() || self.socket.is_some()
    }

    pub(crate) fn paths(&mut self) -> [&mut Option<PathBuf>; 7] {
        let Self { tls_cert, tls_key, tls_ca, client_ca, client_ca_key, credentials, socket, .. } = self;
        [tls_cert, tls_key, tls_ca, client_ca, client_ca_key, credentials, socket]
    }

    pub(super) fn check(&self, addresses: &[SocketAddr]) -> Result<(), AccessError> {
        for (key, value, needs, other) in [
            ("tls_cert", &self.tls_cert, "tls_key", &self.tls_key),
            ("tls_key", &self.tls_key, "tls_cert", &self.tls_cert),
            ("tls_ca", &self.tls_ca, "tls_cert", &self.tls_cert),
            ("client_ca", &self.client_ca, "tls_cert", &self.tls_cert),
            ("client_ca_key", &self.client_ca_key, "client_ca", &self.client_ca),
        ] {
            if value.is_some() && other.is_none() {
                return Err(AccessError::Needs { key, needs });
            }
        }
        allotment_api::check::name("socket_tenant", &self.socket_tenant)?;
        let Some(&address) = addresses.iter().find(|address| !address.ip().to_canonical().is_loopback())
        else {
            return Ok(());
        };
        let (lacks, risk) = match (self.tls_cert.is_some(), self.authenticates()) {
            (true, true) => return Ok(()),
            (true, false) => ("authentication", "can read and change the ledger"),
            (false, true) => ("TLS", "and sees its traffic can take the tokens"),
            (false, false) => ("TLS and no authentication", "can read and change the ledger"),
        };
        if !self.insecure {
            return Err(AccessError::Exposed { address, lacks });
        }
        tracing::warn!("insecure: anyone who can reach {address} {risk}");
        Ok(())
    }
}
