//! The flags that say who may reach a broker, and how much.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use allotment_broker::AccessSettings;

use crate::args::flags;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Access (`allot init` sets it up)")]
pub struct AccessArgs {
    /// The broker's certificate, in PEM, which turns TLS on
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,

    /// Its key
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,

    /// The authority that signed it, which new tokens then name
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// Accept client certificates from this authority
    #[arg(long, value_name = "FILE")]
    client_ca: Option<PathBuf>,

    /// Its key, with which the broker signs for nodes that join
    #[arg(long, value_name = "FILE")]
    client_ca_key: Option<PathBuf>,

    /// Accept the tokens whose hashes are in this file
    #[arg(long, value_name = "FILE")]
    credentials: Option<PathBuf>,

    /// Also serve on this Unix socket, whose callers are known by their user
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// A user, or a @GROUP, that is an operator beside root and the broker's own: on the socket, or on loopback
    /// if there are no credentials; repeat for several
    #[arg(long, value_name = "USER", value_parser = flags::text)]
    socket_operators: Vec<String>,

    /// The tenant of the socket's other users; {user} gives each their own [default: local]
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    socket_tenant: Option<String>,

    /// Serve beyond loopback without TLS or without authentication, so that anyone there can take over. Without
    /// authentication, every user of this machine is then an operator too
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    insecure: Option<bool>,

    /// A host name under which browsers may reach the dashboard, as through a proxy; repeat for several
    #[arg(long, value_name = "NAME", value_parser = flags::text)]
    allowed_hosts: Vec<String>,

    /// The most open connections [default: 250000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_connections: Option<u64>,

    /// The most from one address or Unix user [default: 25000]
    #[arg(long, value_name = "N", value_parser = flags::count, allow_hyphen_values = true)]
    max_connections_per_peer: Option<u64>,

    /// A connection is closed if it has made no accepted call after this long [default: 10s]
    #[arg(long, value_name = "DURATION", value_parser = flags::period, allow_hyphen_values = true)]
    handshake_timeout: Option<Duration>,

    /// Operations a second for each caller [default: 100000, and any number for operators]
    #[arg(long, value_name = "N", value_parser = flags::small_positive, allow_hyphen_values = true)]
    rate_limit: Option<u32>,
}

impl AccessArgs {
    /// A repeated flag replaces the file's whole list.
    pub fn over(self, file: AccessSettings) -> AccessSettings {
        let list = |flag: Vec<String>, file| if flag.is_empty() { file } else { flag };
        AccessSettings {
            tls_cert: self.tls_cert.or(file.tls_cert),
            tls_key: self.tls_key.or(file.tls_key),
            tls_ca: self.tls_ca.or(file.tls_ca),
            client_ca: self.client_ca.or(file.client_ca),
            client_ca_key: self.client_ca_key.or(file.client_ca_key),
            credentials: self.credentials.or(file.credentials),
            socket: self.socket.or(file.socket),
            socket_operators: list(self.socket_operators, file.socket_operators),
            socket_tenant: self.socket_tenant.unwrap_or(file.socket_tenant),
            insecure: self.insecure.unwrap_or(file.insecure),
            allowed_hosts: list(self.allowed_hosts, file.allowed_hosts),
            max_connections: self.max_connections.unwrap_or(file.max_connections),
            max_connections_per_peer: self.max_connections_per_peer.unwrap_or(file.max_connections_per_peer),
            handshake_timeout: self.handshake_timeout.unwrap_or(file.handshake_timeout),
            rate_limit: self.rate_limit.and_then(NonZeroU32::new).or(file.rate_limit),
        }
    }
}
