//! A certificate authority, and the keys that it signs.

use std::path::Path;
use std::time::Duration;

use allotment_proto::Invalid;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SerialNumber,
};
use time::OffsetDateTime;
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{FileError, Subject, files, tls};

pub const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// Other machines check a broker's certificate by their own clocks, which may be behind.
const SKEW: Duration = Duration::from_secs(24 * 3600);
/// Eight times a request for a 4,096-bit RSA key.
const MAX_REQUEST_BYTES: usize = 16 << 10;

pub struct Authority(Issuer<'static, KeyPair>);

/// A certificate and its key, in PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// A key that stays on the machine that made it, and the request to sign it. Both are in PEM.
pub struct NewKey {
    pub key: String,
    pub signing_request: String,
}

impl NewKey {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        let signing_request = CertificateParams::default().serialize_request(&key)?.pem()?;
        Ok(Self { key: key.serialize_pem(), signing_request })
    }
}

impl Authority {
    /// The certificate and the key of a new one.
    pub fn create(lifetime: Duration) -> Result<Issued, rcgen::Error> {
        // Authorities of one name are mistaken for each other, which makes for puzzling errors.
        let mut params =
            starting_now(&format!("Allotment authority {:08x}", rand::random::<u32>()), lifetime);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        Ok(Issued { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    /// Of the certificates in the first file, it is the one that the key belongs to.
    pub fn load(certificates: &Path, key_path: &Path) -> Result<Self, FileError> {
        let key = KeyPair::from_pem(&files::read(key_path)?).map_err(|_| {
            FileError::new(
                key_path,
                "holds no PKCS #8 key; `openssl pkcs8 -topk8 -nocrypt` converts other kinds",
            )
        })?;
        let is_its = |der: &[u8]| {
            X509Certificate::from_der(der)
                .is_ok_and(|(_, it)| it.public_key().subject_public_key.data == key.der_bytes())
        };
        let certificate =
            tls::certificates(certificates)?.into_iter().find(|der| is_its(der)).ok_or_else(|| {
                FileError::new(
                    key_path,
                    format_args!("is not the key of a certificate in {}", certificates.display()),
                )
            })?;
        let issuer = Issuer::from_ca_cert_der(&certificate, key);
        issuer.map(Self).map_err(|error| FileError::new(certificates, format_args!("cannot sign: {error}")))
    }

    /// For a broker that is reached by these names and addresses.
    pub fn issue_to_server(&self, hosts: &[String], lifetime: Duration) -> Result<Issued, rcgen::Error> {
        let mut params =
            leaf(starting_now("Allotment broker", lifetime), ExtendedKeyUsagePurpose::ServerAuth);
        params.subject_alt_names = CertificateParams::new(hosts)?.subject_alt_names;
        let key = KeyPair::generate()?;
        Ok(Issued { certificate: params.signed_by(&key, &self.0)?.pem(), key: key.serialize_pem() })
    }

    /// Only the key is taken from the request, so that the caller chooses nothing of what is signed.
    pub fn issue_to_client(&self, subject: &Subject, signing_request: &str) -> Result<String, Invalid> {
        let invalid = |problem: &dyn std::fmt::Display| Invalid::new("signing_request", problem);
        if signing_request.len() > MAX_REQUEST_BYTES {
            return Err(invalid(&format_args!("is over {MAX_REQUEST_BYTES} bytes long")));
        }
        let unusable =
            |error| invalid(&format_args!("is not a PKCS #10 request in PEM that can be signed: {error}"));
        let key = CertificateSigningRequestParams::from_pem(signing_request).map_err(unusable)?.public_key;
        let params = between(subject.distinguished_name(), subject.issued, subject.expires);
        let certificate = leaf(params, ExtendedKeyUsagePurpose::ClientAuth).signed_by(&key, &self.0);
        Ok(certificate.map_err(unusable)?.pem())
    }
}

fn starting_now(common_name: &str, lifetime: Duration) -> CertificateParams {
    let (mut name, now) = (DistinguishedName::new(), Timestamp::now());
    name.push(DnType::CommonName, common_name);
    between(name, now - SKEW, now + lifetime)
}

fn between(name: DistinguishedName, start: Timestamp, end: Timestamp) -> CertificateParams {
    let time = |time: Timestamp| OffsetDateTime::UNIX_EPOCH + time::Duration::seconds(time.as_second());
    let mut params = CertificateParams::default();
    (params.distinguished_name, params.not_before, params.not_after) = (name, time(start), time(end));
    params.serial_number = Some(SerialNumber::from_slice(&rand::random::<[u8; 16]>()));
    params
}

fn leaf(mut params: CertificateParams, purpose: ExtendedKeyUsagePurpose) -> CertificateParams {
    (params.is_ca, params.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
    (params.key_usages, params.extended_key_usages) =
        (vec![KeyUsagePurpose::DigitalSignature], vec![purpose]);
    params
}
