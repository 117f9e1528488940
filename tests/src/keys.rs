//! The authority and the tokens that all default brokers of a test run share, as a standby shares its leader's.

use std::{fs, path::PathBuf, sync::LazyLock};

use allotment_client::{Brokers, Credentials};
use serde_json::Value;

use crate::{Sandbox, files_under};

/// Flags, so that a test can have a `--config` of its own.
pub(crate) const FLAGS: &str = "--tls-cert pki/broker.crt --tls-key pki/broker.key --tls-ca pki/ca.crt \
    --client-ca pki/ca.crt --client-ca-key pki/ca.key --credentials pki/credentials.toml";

struct Keys {
    files: Vec<(PathBuf, Vec<u8>)>,
    tokens: Value,
}

static KEYS: LazyLock<Keys> = LazyLock::new(|| {
    let sandbox = Sandbox::default();
    let made = sandbox.command("init --dir pki --host localhost --json").output().unwrap();
    assert!(made.status.success(), "{made:?}");
    let read = |path: PathBuf| (path.file_name().unwrap().into(), fs::read(&path).unwrap());
    Keys {
        files: files_under(&sandbox.path("pki")).into_iter().map(read).collect(),
        tokens: serde_json::from_slice::<Value>(&made.stdout).unwrap()["tokens"].take(),
    }
});

/// What default brokers accept for `operator`, `launcher` or `join`.
pub fn shared_token(role: &str) -> &'static str {
    KEYS.tokens[role].as_str().expect("`allot init` makes a token of this role")
}

/// Default brokers at these addresses, as their operator reaches them.
pub fn operating(addresses: &str) -> Brokers {
    let credentials = Credentials::new().token(shared_token("operator")).unwrap();
    addresses.parse::<Brokers>().unwrap().with_credentials(credentials)
}

/// Puts a broker's files in the sandbox's `pki`.
pub(crate) fn install(sandbox: &Sandbox) {
    fs::create_dir(sandbox.path("pki")).unwrap();
    for (name, content) in &KEYS.files {
        fs::write(sandbox.path("pki").join(name), content).unwrap();
    }
}
