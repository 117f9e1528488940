//! What the broker, agents and clients agree on about jobs, beside their messages.

use prost::bytes::Bytes;

/// A node that runs jobs has it. Its value is the one user whose jobs it runs, or [`ANY_USER`].
pub const USER_LABEL: &str = "jobs.user";
pub const ANY_USER: &str = "*";
/// Set on a node that runs root's jobs.
pub const ROOT_LABEL: &str = "jobs.root";
/// Set on a node that can give work cores of its own.
pub const PIN_LABEL: &str = "confine.pin";

/// Whether a `NAME=VALUE` would let a job act as its submitter.
pub fn is_credential(variable: &[u8]) -> bool {
    ["TOKEN=", "TOKEN_FILE=", "JOIN_TOKEN=", "TLS_CERT=", "TLS_KEY=", "ETCD_PASSWORD="]
        .iter()
        .any(|name| variable.strip_prefix(b"ALLOT_").is_some_and(|rest| rest.starts_with(name.as_bytes())))
}

/// Each `NAME=VALUE` of a [`Work`](crate::pb::Work)'s environment.
pub fn variables(environment: &[u8]) -> impl Iterator<Item = &[u8]> {
    environment.split(|&byte| byte == 0).filter(|variable| !variable.is_empty())
}

/// The environment that has these.
pub fn environment(variables: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Bytes {
    let mut block = Vec::new();
    for variable in variables {
        block.extend_from_slice(variable.as_ref());
        block.push(0);
    }
    block.into()
}
