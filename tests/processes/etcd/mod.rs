//! Brokers that share a ledger in a real etcd.

mod cluster;
mod failover;
mod journal;
mod moving;
mod security;

use std::path::Path;
use std::process::Command;

use allotment_tests::Process;

/// Replaces `to`, if there is one.
async fn copy_directory(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    Process::spawn(Command::new("cp").arg("--recursive").args([from, to])).finish().await.exits(0);
}
