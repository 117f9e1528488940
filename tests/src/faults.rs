//! The switches of `faults.c`.
//!
//! `kill -9` leaves the page cache intact, so it cannot show that a reply waited for its sync. Holding
//! the sync can.

use std::{fs::File, os::unix::fs::FileExt, path::PathBuf, process::Command};

use crate::{Sandbox, eventually};

// Offsets in `struct control`.
const DISK: u64 = 0;
const STRUCK: u64 = 1;
const CLOCK_DAYS: u64 = 2;
const KEEPS_SYNCED: u64 = 3;

#[derive(Debug, Clone, Copy)]
pub enum Disk {
    Working,
    /// Syncs wait.
    Stalled,
    /// Syncs fail with EIO, so what was written may or may not last.
    FailingSyncs,
    /// Writes fail with ENOSPC.
    Full,
}

pub struct Faults {
    library: PathBuf,
    control_path: PathBuf,
    control: File,
}

impl Faults {
    pub(crate) fn build(sandbox: &Sandbox) -> Self {
        let (library, control_path) = (sandbox.path("faults.so"), sandbox.path("faults.control"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/src/faults.c");
        let built = Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status();
        assert!(built.expect("cc runs").success());
        let control = File::create_new(&control_path).unwrap();
        control.set_len(KEEPS_SYNCED + 1).unwrap();
        Self { library, control_path, control }
    }

    pub(crate) fn inject(&self, command: &mut Command) {
        command.env("LD_PRELOAD", &self.library).env("FAULTS_CONTROL", &self.control_path);
    }

    pub fn set_disk(&self, disk: Disk) {
        self.control.write_all_at(&[disk as u8], DISK).unwrap();
        self.control.write_all_at(&[0], STRUCK).unwrap();
    }

    /// Waits until the broker has run into the disk's present fault.
    pub async fn struck(&self) {
        eventually("the broker to meet the disk's fault", async || {
            let mut struck = [0];
            self.control.read_exact_at(&mut struck, STRUCK).unwrap();
            (struck == [1]).then_some(())
        })
        .await;
    }

    /// From now on, each sync leaves a copy of its file as `FILE.synced`.
    pub fn keep_synced(&self) {
        self.control.write_all_at(&[1], KEEPS_SYNCED).unwrap();
    }

    /// Sets the wall clock this many days from the true time.
    pub fn set_clock(&self, days: i8) {
        self.control.write_all_at(&days.to_ne_bytes(), CLOCK_DAYS).unwrap();
    }
}
