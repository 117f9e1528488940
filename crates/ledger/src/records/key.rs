//! The key by which a caller can repeat a request without getting a second grant.

use allotment_resources::Name;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// It reads as its text, which is empty for none.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestKey {
    pub(super) text: Name,
    pub(super) digest: KeyDigest,
    /// Of its request. It tells a retry from another request with the same key.
    pub fingerprint: u64,
}

impl RequestKey {
    /// It hashes, so callers make it before they take the ledger's lock.
    pub fn new(tenant: &str, text: Name, fingerprint: u64) -> Self {
        if text.is_empty() {
            return Self::default();
        }
        // No text holds the byte 0xff, so the two cannot run into each other.
        let mut bytes = SmallVec::<[u8; 128]>::from_slice(tenant.as_bytes());
        bytes.push(0xff);
        bytes.extend_from_slice(text.as_bytes());
        Self { text, digest: KeyDigest::cut_from(blake3::hash(&bytes).as_bytes()), fingerprint }
    }

    pub(crate) fn digest(&self) -> Option<KeyDigest> {
        (!self.text.is_empty()).then_some(self.digest)
    }
}

impl std::ops::Deref for RequestKey {
    type Target = Name;

    fn deref(&self) -> &Name {
        &self.text
    }
}

/// Stands for a tenant and a key. With 80 bits, a new key is mistaken for a known one once in millennia at the
/// peak rate.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Debug, Serialize, Deserialize)]
pub(crate) struct KeyDigest(#[serde(with = "serde_bytes")] pub [u8; 10]);

impl KeyDigest {
    pub fn cut_from(hash: &[u8]) -> Self {
        Self(*hash.first_chunk().expect("a hash is longer"))
    }

    /// Its last eight bytes.
    pub fn word(self) -> u64 {
        u64::from_le_bytes(*self.0.last_chunk().expect("it is longer"))
    }
}
