//! Generates the servers that take some messages undecoded. See `src/raw_messages.rs`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    // `proto` is a link to the repository's folder, which `cargo package` copies in.
    println!("cargo:rerun-if-changed=proto");
    let files = ["agent", "launcher", "operator"].map(|name| format!("allot/v1/{name}.proto"));
    tonic_prost_build::configure()
        .build_client(false)
        .extern_path(".allot.v1", "crate::pb")
        .extern_path(".allot.v1.HeartbeatRequest", "crate::raw_messages::HeartbeatRequest")
        .extern_path(".allot.v1.RequestResourcesRequest", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.RequestResourcesResponse", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.PipelineRequest", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.PipelineResponse", "crate::raw_messages::Encoded")
        .extern_path(".allot.v1.WatchResponse", "crate::raw_messages::WatchResponse")
        .codec_path("crate::raw_messages::Codec")
        .compile_fds(protox::compile(&files, ["proto"])?)?;
    Ok(())
}
