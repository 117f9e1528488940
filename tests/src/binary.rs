//! Finds the `allot` under test.

use std::{env, path::PathBuf, process::Command, sync::LazyLock};

use serde_json::Value;

pub(crate) static ALLOT: LazyLock<PathBuf> = LazyLock::new(|| match env::var_os("ALLOT_BIN") {
    Some(path) => std::path::absolute(path).unwrap(),
    None => build("--bin", "allot"),
});

pub fn binary() -> PathBuf {
    ALLOT.clone()
}

/// One of the workspace's example programs.
pub fn example(name: &str) -> PathBuf {
    build("--example", name)
}

/// Cargo builds a binary only for the tests of its own package, so the one in `target` may be stale.
fn build(kind: &str, name: &str) -> PathBuf {
    let mut cargo = Command::new(env!("CARGO"));
    // Naming a test too selects the features of `cargo test --workspace`, so no dependency is built twice.
    cargo.args(["build", "--workspace", kind, name, "--test", "processes"]);
    cargo.arg("--message-format=json-render-diagnostics").current_dir(env!("CARGO_MANIFEST_DIR"));
    // Cargo sets these for a test. A build script that watches them would run again, here and in the next build.
    let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in inherited.filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    let output = cargo.output().expect("cargo runs");
    assert!(output.status.success(), "{name} does not build:\n{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout)
        .into_iter::<Value>()
        .map(Result::unwrap)
        .filter(|message| message["target"]["name"] == name)
        .find_map(|message| message["executable"].as_str().map(PathBuf::from))
        .expect("cargo names the binary")
}
