//! Credentials as files: a `client.toml`, and the certificates beside it.

use std::path::Path;

use allotment_access::files::{self, Readers};
use allotment_access::tls;
use allotment_client::{Client, Settings};

pub const SETTINGS: &str = "client.toml";
const AUTHORITY: &str = "ca.crt";
const CERTIFICATE: &str = "client.pem";

/// Writes `path`, which leads to the broker of `client` and holds no secret unless it is given a certificate
/// and its key. `tls_ca` serves where the broker names no authority.
pub async fn save(
    path: &Path,
    client: &Client,
    tls_ca: Option<&Path>,
    certificate_and_key: Option<String>,
) -> anyhow::Result<()> {
    let mut authority = client.authority().await?;
    if let Some(given) = tls_ca {
        authority = tls::certificates(given)?.iter().map(|der| der.to_vec()).collect();
    }
    let readers = if certificate_and_key.is_some() { Readers::Owner } else { Readers::Everyone };
    let (dir, mut settings) = (path.parent().unwrap_or(path), Settings::default());
    files::create_dir(dir, readers)?;
    settings.broker = Some(client.brokers().clone());
    // What came without TLS may be anybody's.
    if !authority.is_empty() && client.brokers().has_tls() {
        let pem: String = authority.iter().map(|der| tls::to_pem(der)).collect();
        files::write(&dir.join(AUTHORITY), &pem, Readers::Everyone)?;
        settings.tls_ca = Some(AUTHORITY.into());
    }
    // In one file, so that a crash cannot leave a key beside another's certificate.
    if let Some(pem) = certificate_and_key {
        files::write(&dir.join(CERTIFICATE), &pem, readers)?;
        settings.tls_cert = Some(CERTIFICATE.into());
    }
    Ok(files::write(path, &settings.to_toml(), readers)?)
}
