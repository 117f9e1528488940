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

    // See `src/lazy.rs`.
    fs::create_dir_all(out.join("lazy"))?;
    tonic_prost_build::configure()
        .out_dir(out.join("lazy"))
        .build_client(false)
        .extern_path(".allot.v1", "crate::pb")
        .extern_path(".allot.v1.HeartbeatRequest", "crate::lazy::HeartbeatRequest")
        .extern_path(".allot.v1.RequestResourcesRequest", "crate::lazy::Encoded")
        .extern_path(".allot.v1.RequestResourcesResponse", "crate::lazy::Encoded")
        .extern_path(".allot.v1.PipelineRequest", "crate::lazy::Encoded")
        .extern_path(".allot.v1.PipelineResponse", "crate::lazy::Encoded")
        .codec_path("crate::lazy::Codec")
        .compile_fds(protox::compile(&files[..2], ["proto"])?)?;

    // Sorted maps give a request one encoding, which its fingerprint relies on.
    tonic_prost_build::configure().btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
