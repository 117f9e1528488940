//! The files of a secured broker, made from nothing.

use std::path::{Path, PathBuf};
use std::time::Duration;

use allotment_proto::check::DEFAULT_TENANT;
use allotment_resources::Name;

use crate::files::{self, Readers};
use crate::{Authority, CredentialsFile, FileError, Rights, TokenEntry, YEAR, tls, token};

/// A new authority means new credentials on every machine, so it should outlast the cluster.
const AUTHORITY_LIFETIME: Duration = YEAR.saturating_mul(20);
/// The most that macOS and iOS accept of a server's certificate.
const SERVER_LIFETIME: Duration = Duration::from_secs(824 * 24 * 3600);

const CA: &str = "ca.crt";
const CA_KEY: &str = "ca.key";
const CERTIFICATE: &str = "broker.crt";
const KEY: &str = "broker.key";
const CREDENTIALS: &str = "credentials.toml";
const CONFIG: &str = "allot.toml";

/// The only copy of the first tokens.
pub struct Setup {
    pub config: PathBuf,
    pub ca: PathBuf,
    pub operator_token: String,
    pub launcher_token: String,
    pub join_token: String,
}

impl Setup {
    /// It replaces nothing. `hosts` are the names and addresses by which the broker is reached.
    pub fn create(dir: &Path, hosts: &[String], listen: &str) -> Result<Self, FileError> {
        let mut paths =
            [CA, CA_KEY, CERTIFICATE, KEY, CREDENTIALS, CONFIG].into_iter().map(|name| dir.join(name));
        if let Some(path) = paths.find(|path| path.exists()) {
            return Err(FileError::new(
                &path,
                "exists already; --renew replaces only the broker's certificate, and another --dir starts afresh",
            ));
        }
        files::create_dir(dir, Readers::Owner)?;
        let authority = Authority::create(AUTHORITY_LIFETIME).map_err(|error| FileError::new(dir, error))?;
        files::write(&dir.join(CA_KEY), &authority.key, Readers::Owner)?;
        files::write(&dir.join(CA), &authority.certificate, Readers::Everyone)?;
        Self::renew(dir, hosts)?;

        let (root, mut file) =
            (tls::certificates(&dir.join(CA))?.remove(0), CredentialsFile::empty(&dir.join(CREDENTIALS)));
        let mut add = |rights: Rights| {
            let secret = token::generate(Some(&root));
            file.add_token(
                rights.role(),
                &TokenEntry { digest: token::hash(secret.as_bytes()), rights, expires: None },
            );
            secret
        };
        let setup = Self {
            config: Self::config_in(dir),
            ca: dir.join(CA),
            operator_token: add(Rights::Operator),
            launcher_token: add(Rights::Launcher { tenant: DEFAULT_TENANT, user: Name::default() }),
            join_token: add(Rights::Join { nodes: "*".into() }),
        };
        file.save()?;
        let config = format!(
            "# `allot serve --help` lists the other keys. A relative path starts at this file's directory.\n\
             listen = {}\n\
             tls_cert = \"{CERTIFICATE}\"\n\
             tls_key = \"{KEY}\"\n\
             tls_ca = \"{CA}\"\n\
             client_ca = \"{CA}\"\n\
             client_ca_key = \"{CA_KEY}\"\n\
             credentials = \"{CREDENTIALS}\"\n",
            toml_edit::value(listen)
        );
        files::write(&setup.config, &config, Readers::Owner)?;
        Ok(setup)
    }

    pub fn config_in(dir: &Path) -> PathBuf {
        dir.join(CONFIG)
    }

    /// Gives the broker a new certificate. It is for `hosts` and those of the old one, whose clients must go on working.
    pub fn renew(dir: &Path, hosts: &[String]) -> Result<(), FileError> {
        let (authority, path) = (Authority::load(&dir.join(CA), &dir.join(CA_KEY))?, dir.join(CERTIFICATE));
        let mut all = if path.exists() || hosts.is_empty() {
            tls::hosts(&tls::certificates(&path)?[0])
        } else {
            Vec::new()
        };
        all.retain(|old| !hosts.contains(old));
        all.extend_from_slice(hosts);
        let issued =
            authority.issue_to_server(&all, SERVER_LIFETIME).map_err(|error| FileError::new(&path, error))?;
        files::write(&dir.join(KEY), &issued.key, Readers::Owner)?;
        files::write(&path, &issued.certificate, Readers::Everyone)
    }
}
