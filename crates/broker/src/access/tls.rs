//! The broker's side of TLS.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use allotment_access::tls::{self, Certificate};
use allotment_access::{FileError, Subject, files};
use jiff::Timestamp;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{NoServerSessionStorage, ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};

use super::{AccessError, AccessSettings};

/// Time for an operator to notice the warning and act.
const WARN_BEFORE: Duration = Duration::from_secs(30 * 24 * 3600);

pub(crate) struct Tls {
    pub server: Arc<ServerConfig>,
    /// What clients are to trust.
    pub authority: Vec<Certificate>,
    /// When the broker's certificate, or one above it, ends.
    pub expires: Timestamp,
    clients: Option<Arc<dyn ClientCertVerifier>>,
}

impl Tls {
    pub fn load(settings: &AccessSettings) -> Result<Option<Self>, AccessError> {
        let (Some(cert_path), Some(key_path)) = (&settings.tls_cert, &settings.tls_key) else {
            return Ok(None);
        };
        let certificates =
            |key, path: &Path| tls::certificates(path).map_err(|cause| AccessError::File { key, cause });
        let unusable = |key, path, problem: &dyn std::fmt::Display| AccessError::File {
            key,
            cause: FileError::new(path, problem),
        };
        let mut chain = certificates("tls_cert", cert_path)?;
        let (starts, expires) = tls::period(&chain[0]).expect("it has been parsed");
        if !(starts..=expires).contains(&Timestamp::now()) {
            let problem = format_args!(
                "is valid only from {starts} to {expires}; `allot init --renew` makes a new one"
            );
            return Err(unusable("tls_cert", cert_path, &problem));
        }
        let mut authority = Vec::new();
        if let Some(path) = &settings.tls_ca {
            let roots = certificates("tls_ca", path)?;
            let signer = roots.iter().position(|root| leads_to(&chain, root));
            let signer =
                signer.ok_or_else(|| unusable("tls_ca", path, &"did not sign tls_cert, or has expired"))?;
            authority = roots;
            // Tokens name the first, and a client that has only a token finds it in the chain.
            authority.swap(0, signer);
            chain.extend(authority.first().filter(|root| !chain.contains(root)).cloned());
        }
        let expires =
            chain.iter().filter_map(|it| tls::period(it)).fold(expires, |first, (_, end)| first.min(end));
        if expires < Timestamp::now() + WARN_BEFORE {
            tracing::warn!("the broker's certificate expires at {expires}; renew it, and send SIGHUP");
        }
        let key = files::read(key_path).map_err(|cause| AccessError::File { key: "tls_key", cause })?;
        let key =
            tls::certified_key(chain, &key).map_err(|problem| unusable("tls_key", key_path, &problem))?;

        let clients = settings.client_ca.as_ref().map(|path| {
            let roots = tls::roots(&certificates("client_ca", path)?);
            let verifier = WebPkiClientVerifier::builder_with_provider(roots, tls::provider()).build();
            verifier.map_err(|error| unusable("client_ca", path, &error))
        });
        let clients = clients.transpose()?;
        let builder = ServerConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .expect("the provider has them");
        let builder = match clients.clone() {
            Some(clients) => builder.with_client_cert_verifier(Arc::new(KeyProof(clients))),
            None => builder.with_no_client_auth(),
        };
        let mut server = builder.with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        // Connections are long and their clients many, so hardly any session would be resumed.
        (server.session_storage, server.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
        Ok(Some(Self { server: server.into(), authority, expires, clients }))
    }

    /// An error completes "the client certificate …".
    pub fn verify(&self, certificate: &Certificate, above: &[Certificate]) -> Result<Subject, String> {
        let clients = self.clients.as_ref().ok_or("is of no use, as this broker takes tokens only")?;
        match clients.verify_client_cert(certificate, above, UnixTime::now()) {
            Ok(_) => Subject::of(certificate),
            Err(Error::InvalidCertificate(
                CertificateError::Expired | CertificateError::ExpiredContext { .. },
            )) => Err("has expired".to_owned()),
            Err(Error::InvalidCertificate(
                CertificateError::UnknownIssuer | CertificateError::BadSignature,
            )) => Err("is not from this broker's authority".to_owned()),
            Err(error) => Err(format!("is not accepted ({error})")),
        }
    }
}

fn leads_to(chain: &[Certificate], root: &Certificate) -> bool {
    let (roots, algorithms) =
        (tls::roots(std::slice::from_ref(root)), tls::provider().signature_verification_algorithms.all);
    ParsedCertificate::try_from(&chain[0]).is_ok_and(|parsed| {
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &roots,
            &chain[1..],
            UnixTime::now(),
            algorithms,
        )
        .is_ok()
    })
}

/// Has the handshake prove that the client holds its certificate's key, and leaves the chain to
/// [`Tls::verify`]. That must run again after each reload anyway, and its refusal reaches any client as a
/// message, where an alert would look like a broken connection.
#[derive(Debug)]
struct KeyProof(Arc<dyn ClientCertVerifier>);

impl ClientCertVerifier for KeyProof {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.0.root_hint_subjects()
    }

    fn verify_client_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
