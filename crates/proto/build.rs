//! Compiles the proto with protox, so that building needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    // `proto` is a link to the repository's folder, which `cargo package` copies in.
    println!("cargo:rerun-if-changed=proto");
    let files = ["agent", "launcher", "operator", "access", "jobs", "runner"]
        .map(|name| format!("allot/v1/{name}.proto"));
    let descriptors = protox::compile(&files, ["proto"])?;
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;

    // The broker's check of a message's decoded size finds its fields by its name.
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    // Sorted maps give a request one encoding, by which the broker knows one that it has checked before.
    tonic_prost_build::configure()
        .btree_map(".")
        // Thousands of jobs may share these kilobytes.
        .bytes(".allot.v1.Work.environment")
        // So that an answer which may hold a waiting request stays small.
        .boxed(".allot.v1.WaitingRequest.shape")
        .type_attribute(".", r#"#[cfg_attr(not(feature = "exhaustive"), non_exhaustive)]"#)
        .compile_fds_with_config(descriptors, config)?;
    Ok(())
}
