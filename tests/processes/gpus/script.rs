//! `tests/gpu`, which is meant for real cards, on stand-ins for NVML, CUDA and `nvidia-smi`.

use std::os::unix::fs::PermissionsExt;

use super::*;

/// Runs the script on two cards, of which `nvidia-smi` gives this size.
async fn script(mib: u32) -> Output {
    let serial = fresh_serial();
    let rig = Rig::new(&format!("driver serial={serial}; card 0; card 1")).await;
    let sandbox = &rig.broker.sandbox;
    compile("cuda.c", &sandbox.path("libcuda.so.1"));
    let lines =
        |line: &dyn Fn(u32, String) -> String| [0, 1].map(|n| line(n, long_uuid(serial, n))).join("\n");
    let list = lines(&|index, uuid| format!("GPU {index}: NVIDIA A100-SXM4-80GB (UUID: {uuid})"));
    let table = lines(&|_, uuid| format!("{uuid}, {mib}, NVIDIA A100-SXM4-80GB"));
    sandbox.write("nvidia-smi", format!("#!/bin/sh\n[ $1 = -L ] && echo '{list}' || echo '{table}'\n"));
    fs::set_permissions(sandbox.path("nvidia-smi"), fs::Permissions::from_mode(0o755)).unwrap();

    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/gpu"));
    command.args(["--gpu-probe-period", "50ms", "--suspect-after", "3s", "--sample-period", "50ms"]);
    command.env("PATH", format!("{}:{}", sandbox.path("").display(), std::env::var("PATH").unwrap()));
    command.env("ALLOT_BIN", binary()).env("NVML_SERIAL", serial.to_string());
    command.env("LD_LIBRARY_PATH", sandbox.path("")).env("TMPDIR", sandbox.path(""));
    command.env("NVML_MACHINE", sandbox.path("machine")).env("NVML_ROUNDS", sandbox.path("rounds"));
    Process::spawn(&mut command).finish().await
}

#[tokio::test]
async fn the_script_for_real_cards_passes_where_the_stand_ins_agree() {
    script(80 << 10).await.exits(0).prints(&["ok detection", "ok grants", "ok use", "ok intruder"]);
    script(40 << 10).await.exits(1).complains(&["FAILED", "of 40960 MiB"]);
}
