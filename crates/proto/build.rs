//! Compiles the proto with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    // `proto` is a link to the repository's folder, which `cargo package` copies in.
    println!("cargo:rerun-if-changed=proto");
    let files = ["agent", "launcher", "operator", "access"].map(|name| format!("allot/v1/{name}.proto"));
    let descriptors = protox::compile(&files, ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The broker's check of a message's decoded size finds its fields by its name.
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    // Sorted maps give a request one encoding, which its fingerprint relies on.
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", r#"#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]"#)
        .compile_fds_with_config(descriptors, config)?;
    let generated = out.join("allot.v1.rs");
    fs::write(&generated, without_fragile_traits(fs::read_to_string(&generated)?))?;
    Ok(())
}

/// prost derives these wherever the fields allow it, so a new field could take them from the client's callers.
/// It has no option against that.
fn without_fragile_traits(mut code: String) -> String {
    for (derived, fragile) in [
        ("Clone, Copy, PartialEq, Eq, Hash, ::prost", "Copy, Eq, Hash"),
        ("Clone, Copy, PartialEq, ::prost", "Copy"),
        ("Clone, PartialEq, Eq, Hash, ::prost", "Eq, Hash"),
    ] {
        let own = format!(r#"#[cfg_attr(feature = "exhaustive", derive({fragile}))]"#);
        code = code
            .replace(&format!("#[derive({derived}"), &format!("{own} #[derive(Clone, PartialEq, ::prost"));
    }
    code
}
