//! Real brokers, etcd, agents and clients under load, through real faults. The history of each run is audited.
//!
//! `ALLOT_FAULT_ROUNDS` is how often processes are killed. Each other fault strikes a tenth as often.

mod cluster;
mod disk;
mod jobs;
mod load;

use std::process::Command;

use allotment_tests::binary;

const INSIDE: &str = "ALLOT_TEST_IS_ISOLATED";

fn kills() -> usize {
    std::env::var("ALLOT_FAULT_ROUNDS")
        .map_or(4, |rounds| rounds.parse().expect("ALLOT_FAULT_ROUNDS is a number"))
}

fn rounds() -> usize {
    kills().div_ceil(10)
}

/// Runs `test` as root of namespaces of its own, for users, the network, mounts and processes. So it needs no
/// privilege, reaches nothing else, and leaves nothing behind. `name` is that of the caller, which starts anew there.
fn isolated(name: &str, test: impl Future<Output = ()>) {
    if std::env::var_os(INSIDE).is_some() {
        shell("ip link set lo up");
        return tokio::runtime::Runtime::new().unwrap().block_on(test);
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]);
    command.arg(std::env::current_exe().unwrap()).args([
        "--exact",
        &format!("faults::{name}"),
        "--nocapture",
    ]);
    let output = command.env(INSIDE, "1").env("ALLOT_BIN", binary()).output().unwrap();
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && said.contains(" 1 passed"), "{said}");
    said.lines().filter(|line| line.contains("Audited")).for_each(|line| println!("{line}"));
}

fn shell(script: &str) {
    // `ip` and `nft` are in a directory that an ordinary user's PATH lacks.
    let output = Command::new("sh")
        .args(["-ec", script])
        .env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
        .output()
        .unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}
