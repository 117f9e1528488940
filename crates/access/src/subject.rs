//! What a client certificate says of its holder.
//!
//! The common name is its name, and an agent's node. The organizational unit is the role. For a launcher,
//! the organization is the tenant, and the user id (UID) is the user.

use jiff::Timestamp;
use rcgen::{DistinguishedName, DnType};
use x509_parser::oid_registry::Oid;
use x509_parser::prelude::{AttributeTypeAndValue, FromDer, X509Certificate};

use crate::Rights;
use allotment_proto::{check, pb};
use allotment_resources::Name;

/// From RFC 4519.
const USER_ID: [u64; 7] = [0, 9, 2342, 19_200_300, 100, 1, 1];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subject {
    pub name: Name,
    pub rights: Rights,
    pub issued: Timestamp,
    pub expires: Timestamp,
}

impl Subject {
    /// It reads, and verifies nothing. An error completes "the certificate …".
    pub fn of(certificate: &[u8]) -> Result<Self, String> {
        let (_, certificate) = X509Certificate::from_der(certificate).map_err(|_| "cannot be read")?;
        let subject = certificate.subject();
        let user_id = Oid::from(&USER_ID).expect("it is a valid identifier");
        let name = only("CN", subject.iter_common_name())?;
        let role = only("OU", subject.iter_organizational_unit())?;
        let rights = match role.to_ascii_lowercase().as_str() {
            "launcher" => {
                let tenant = only("O", subject.iter_organization())?;
                Rights::from_words(role, tenant, only("UID", subject.iter_by_oid(&user_id))?, "")
            }
            "agent" => Rights::from_words(role, "", "", name),
            "operator" | "viewer" => Rights::from_words(role, "", "", ""),
            _ => return Err("names no role; its OU must be operator, viewer, launcher or agent".to_owned()),
        };
        let unusable = |invalid| format!("has a subject whose {invalid}");
        let (issued, expires) = period(&certificate);
        Ok(Self {
            name: check::name("CN", name).map_err(unusable)?,
            rights: rights.map_err(unusable)?,
            issued,
            expires,
        })
    }

    pub(crate) fn distinguished_name(&self) -> DistinguishedName {
        let pb::Rights { tenant, user, .. } = (&self.rights).into();
        let mut name = DistinguishedName::new();
        for (kind, value) in [
            (DnType::OrganizationName, &*tenant),
            (DnType::OrganizationalUnitName, self.rights.role()),
            (DnType::CustomDnType(USER_ID.into()), &user),
            (DnType::CommonName, &self.name),
        ] {
            if !value.is_empty() {
                name.push(kind, value);
            }
        }
        name
    }
}

/// When a certificate starts and ends.
pub(crate) fn period(certificate: &X509Certificate<'_>) -> (Timestamp, Timestamp) {
    let time = |time: x509_parser::time::ASN1Time| {
        Timestamp::from_second(time.timestamp()).unwrap_or(Timestamp::MAX)
    };
    (time(certificate.validity().not_before), time(certificate.validity().not_after))
}

/// Empty if there is none. With two, the choice would decide what the holder may do.
fn only<'a>(
    kind: &str,
    mut values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>,
) -> Result<&'a str, String> {
    match (values.next(), values.next()) {
        (None, _) => Ok(""),
        (Some(value), None) => value.as_str().map_err(|_| format!("has a {kind} that is not UTF-8")),
        _ => Err(format!("has more than one {kind}")),
    }
}
