//! Generates etcd's messages with protox. The `etcd-client` crate would need a `protoc` on the machine that builds.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let descriptors = protox::compile(["etcd.proto"], ["proto"])?;
    // A password must not reach a log.
    Ok(tonic_prost_build::Config::new().skip_debug([".etcd.Login"]).compile_fds(descriptors)?)
}
