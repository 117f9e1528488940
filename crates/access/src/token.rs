//! Bearer tokens: `allot_SECRET`, and then `_FINGERPRINT` where the broker has an authority of its own.
//!
//! The fingerprint lets a machine that has nothing but the token tell the real broker from another.

use ring::digest::{SHA256, digest};

const PREFIX: &str = "allot_";
/// Too many to guess, so a quick hash protects them as well as a slow one would.
const SECRET_BYTES: usize = 20;

/// The SHA-256 of a token's text, which is all that a broker keeps of it.
pub type Digest = [u8; 32];
/// The start of a certificate's SHA-256. To forge a match takes 2^128 tries.
pub type Fingerprint = [u8; 16];

/// `authority` is a certificate, in DER.
pub fn generate(authority: Option<&[u8]>) -> String {
    let secret = hex::encode(rand::random::<[u8; SECRET_BYTES]>());
    match authority {
        Some(certificate) => format!("{PREFIX}{secret}_{}", hex::encode(fingerprint(certificate))),
        None => format!("{PREFIX}{secret}"),
    }
}

pub fn hash(bytes: &[u8]) -> Digest {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes")
}

pub fn fingerprint(certificate: &[u8]) -> Fingerprint {
    *hash(certificate).first_chunk().expect("it is shorter than the hash")
}

/// The fingerprint that a token ends with.
pub fn pin(token: &str) -> Option<Fingerprint> {
    let (_, digits) = token.strip_prefix(PREFIX)?.split_once('_')?;
    hex::FromHex::from_hex(digits).ok()
}

/// Whether it starts like one of ours and has the wrong length, as after a careless copy.
pub fn is_cut(token: &str) -> bool {
    let whole = |rest: &str| rest.len() == 2 * SECRET_BYTES || pin(token).is_some();
    token.strip_prefix(PREFIX).is_some_and(|rest| !whole(rest))
}

/// Whether the text holds what looks like a secret of ours.
pub fn is_among(text: &str) -> bool {
    text.split(PREFIX)
        .skip(1)
        .any(|rest| rest.bytes().take_while(u8::is_ascii_hexdigit).count() >= SECRET_BYTES)
}
