//! How a client knows its broker from another.

use std::sync::{Arc, LazyLock};

use allotment_access::{tls, token};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, Error, RootCertStore, SignatureScheme};

/// What the broker's certificate must lead to. Its name and its times are checked alike in each case.
#[derive(Debug, Clone)]
pub(crate) enum Anchor {
    Given(Arc<RootCertStore>),
    /// The certificate in the broker's own chain that has a token's fingerprint.
    Pinned(token::Fingerprint),
    System,
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    tls::provider().signature_verification_algorithms
}

impl ServerCertVerifier for Anchor {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        above: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        static SYSTEM: LazyLock<Arc<RootCertStore>> =
            LazyLock::new(|| tls::roots(&rustls_native_certs::load_native_certs().certs));
        let roots = match self {
            Self::Given(roots) => roots.clone(),
            Self::Pinned(pin) => {
                let pinned = above.iter().find(|it| token::fingerprint(it) == *pin);
                tls::roots(pinned.map(|it| it.clone().into_owned()).as_slice())
            }
            Self::System => SYSTEM.clone(),
        };
        let certificate = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&certificate, &roots, above, now, algorithms().all)?;
        verify_server_name(&certificate, name)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

/// Why a handshake failed, and what to do, if that is the error.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> Option<String> {
    use rustls::CertificateError::{BadSignature, NotValidForName, NotValidForNameContext, UnknownIssuer};
    let error = error.downcast_ref::<std::io::Error>()?.get_ref()?.downcast_ref::<Error>()?;
    Some(match error {
        Error::InvalidCertificate(UnknownIssuer | BadSignature) => {
            "its certificate is not from an authority that this client trusts; check the address, and that the \
             token or the CA file is this cluster's"
                .to_owned()
        }
        Error::InvalidCertificate(cause @ (NotValidForName | NotValidForNameContext { .. })) => {
            format!("{cause}; call it by one of those, or add the name with `allot init --renew --host`")
        }
        Error::InvalidCertificate(cause) => format!("its certificate is refused: {cause}"),
        Error::InvalidMessage(_) => "it does not speak TLS; for a plain broker, give no token and no CA file".to_owned(),
        other => other.to_string(),
    })
}
