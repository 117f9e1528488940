//! The settings that put the journal in etcd.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use allotment_access::{files, tls};
use allotment_journal::etcd::{Client, Connection, Options, Space};
use hyper::Uri;

use super::{ConfigError, in_range};
use crate::access::AccessError;

const PASSWORD_VARIABLE: &str = "ALLOT_ETCD_PASSWORD";
const USUAL_PORT: u16 = 2379;
/// Far more than an etcd has members.
const MAX_URLS: usize = 64;
/// etcd grants no shorter one at its usual settings.
const MIN_LEASE: Duration = Duration::from_secs(2);
const MAX_LEASE: Duration = Duration::from_secs(600);
/// A leader that has had no answer for so many leases has surely been replaced, or etcd is down.
const PATIENCE_IN_LEASES: u32 = 2;

/// `deploy/allot.toml` says what each is for.
#[derive(Clone, PartialEq, Eq)]
pub struct EtcdSettings {
    /// Each may be a list, with commas. With none, the journal is in the data directory.
    pub urls: Vec<String>,
    pub prefix: String,
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<String>,
    pub lease: Duration,
    pub compact: bool,
}

impl Default for EtcdSettings {
    fn default() -> Self {
        Self {
            urls: Vec::new(),
            prefix: "/allot".to_owned(),
            ca: None,
            cert: None,
            key: None,
            user: None,
            password: None,
            // With etcd's half second to notice and a client's pause of one, grants resume within five.
            lease: Duration::from_secs(3),
            compact: true,
        }
    }
}

impl fmt::Debug for EtcdSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { urls, prefix, ca, cert, key, user, lease, compact, password: _ } = self;
        f.debug_tuple("EtcdSettings").field(&(urls, prefix, ca, cert, key, user, lease, compact)).finish()
    }
}

/// Why there is no client of etcd.
#[derive(Debug, thiserror::Error)]
pub enum EtcdError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Thread(std::io::Error),
}

fn refusal(problem: impl fmt::Display) -> ConfigError {
    ConfigError::Etcd(problem.to_string())
}

impl EtcdSettings {
    /// `None` if etcd is not used. `listen` goes into the name by which others know this broker.
    pub fn connect(&self, listen: &str) -> Result<Option<(Space, Options)>, EtcdError> {
        if self.urls.is_empty() {
            // A broker that quietly kept a ledger of its own would grant the same hardware again.
            let alone = || refusal("an etcd_ setting is given, and no etcd; add --etcd URL, or remove it");
            return (*self == Self::default()).then_some(None).ok_or_else(|| alone().into());
        }
        in_range("etcd_lease", self.lease, (MIN_LEASE, ""), (MAX_LEASE, ""))?;
        allotment_api::check::name("etcd_prefix", self.prefix.trim_end_matches('/')).map_err(refusal)?;
        let client = Client::new(self.connection()?).map_err(EtcdError::Thread)?;
        let name = format!("{listen} on {}", rustix::system::uname().nodename().to_string_lossy());
        let space = Space::new(Arc::new(client), &self.prefix, PATIENCE_IN_LEASES * self.lease);
        Ok(Some((space, Options::new(name, self.lease, self.compact))))
    }

    fn connection(&self) -> Result<Connection, EtcdError> {
        let identity = match (self.cert.clone(), self.key.clone()) {
            (Some(cert), key) => Some((cert.clone(), key.unwrap_or(cert))),
            (None, Some(_)) => return Err(AccessError::Needs { key: "etcd_key", needs: "etcd_cert" }.into()),
            (None, None) => None,
        };
        let unfit = |key| move |cause| AccessError::File { key, cause };
        self.ca.as_deref().map(tls::certificates).transpose().map_err(unfit("etcd_ca"))?;
        if let Some((cert, key)) = &identity {
            let chain = tls::certificates(cert).map_err(unfit("etcd_cert"))?;
            let pair = |pem: String| {
                tls::certified_key(chain, &pem).map_err(|why| allotment_access::FileError::new(key, why))
            };
            files::read(key).and_then(pair).map_err(unfit("etcd_key"))?;
        }
        let login = match (self.user.clone(), self.password.clone()) {
            (None, None) => None,
            (None, Some(_)) => {
                return Err(AccessError::Needs { key: "etcd_password", needs: "etcd_user" }.into());
            }
            (Some(user), password) => {
                let lacks = || refusal(format_args!("etcd_user needs etcd_password, or {PASSWORD_VARIABLE}"));
                Some((user, password.or_else(|| std::env::var(PASSWORD_VARIABLE).ok()).ok_or_else(lacks)?))
            }
        };
        let wants_tls = self.ca.is_some() || identity.is_some();
        let listed =
            self.urls.iter().flat_map(|list| list.split(',')).map(str::trim).filter(|it| !it.is_empty());
        let urls = listed.map(|text| url(text, wants_tls)).collect::<Result<Vec<_>, _>>()?;
        if !(1..=MAX_URLS).contains(&urls.len()) {
            return Err(refusal(format_args!("etcd must list from 1 to {MAX_URLS} URLs")).into());
        }
        Ok(Connection { urls, prefix: self.prefix.clone(), ca: self.ca.clone(), identity, login })
    }
}

fn url(text: &str, wants_tls: bool) -> Result<String, ConfigError> {
    if text.contains('@') {
        return Err(refusal("a URL of etcd holds a user; give etcd_user and etcd_password instead"));
    }
    let malformed =
        || refusal(format_args!("etcd is {text:?}, which is not a URL such as https://etcd1:{USUAL_PORT}"));
    let uri: Uri = text.parse().map_err(|_| malformed())?;
    let scheme = match uri.scheme_str() {
        Some("http") if wants_tls => {
            return Err(refusal(format_args!("etcd is {text:?}, and has certificates; write https://")));
        }
        Some(scheme @ ("http" | "https")) => scheme,
        None if wants_tls => "https",
        None => "http",
        Some(_) => return Err(malformed()),
    };
    let authority = uri.authority().filter(|_| ["", "/"].contains(&uri.path())).ok_or_else(malformed)?;
    let (host, port) = (authority.host(), authority.port_u16());
    // The resolver would read a lone port as an IP address.
    if host.bytes().all(|byte| byte.is_ascii_digit()) || (port.is_none() && host != authority.as_str()) {
        return Err(malformed());
    }
    let is_near = host == "localhost"
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback());
    if scheme == "http" && !is_near {
        tracing::warn!(
            "insecure: etcd at {host} is reached without TLS, and whoever can write to it owns the ledger"
        );
    }
    Ok(format!("{scheme}://{host}:{}", port.unwrap_or(USUAL_PORT)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_write_them() {
        for (text, wants_tls, read) in [
            ("a", false, "http://a:2379"),
            ("a:1", true, "https://a:1"),
            ("HTTPS://a/", false, "https://a:2379"),
            ("http://[::1]:9", false, "http://[::1]:9"),
        ] {
            assert_eq!(url(text, wants_tls).unwrap(), read);
        }
        for text in ["2379", "ftp://a", "http://a/v3", "a:port", "a:70000", "a b", "https://me:secret@a"] {
            assert!(!url(text, false).unwrap_err().to_string().contains("secret"), "{text}");
        }
    }
}
