//! The files in `deploy/`, each before its own tool and a real broker. `tests/manifests` has those for containers.

mod monitoring;
mod units;

use std::path::PathBuf;
use std::process::Command;

use allotment_tests::{Output, Process};

fn path(name: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../deploy").join(name)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap()
}

/// The file with parts replaced, each of which it must have.
fn adapted(name: &str, changes: &[(&str, &str)]) -> String {
    changes.iter().fold(read(name), |text, (from, to)| {
        assert!(text.contains(from), "{name} has no {from}");
        text.replace(from, to)
    })
}

async fn passes(tool: &mut Command) -> Output {
    Process::spawn(tool).finish().await.exits(0)
}
