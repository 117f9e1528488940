//! The autoscaler's groups, and a keeper's file.
#![no_main]

use std::sync::LazyLock;

use allotment_autoscale::Config;
use allotment_supervisor::jobs::KeeperFile;
use tempfile::NamedTempFile;

static FILE: LazyLock<NamedTempFile> = LazyLock::new(|| NamedTempFile::new().unwrap());
/// Each half of a keeper's file starts with a message.
const HALF: usize = 2048;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Ext4 flushes a file that was truncated to nothing, which is far slower.
    let file = FILE.as_file();
    let write = |bytes: &[u8]| {
        std::os::unix::fs::FileExt::write_all_at(file, bytes, 0)
            .and(file.set_len(bytes.len() as u64))
            .unwrap();
    };
    write(bytes);
    _ = Config::read(FILE.path()).map_err(|error| error.to_string());

    let mut half = bytes.to_vec();
    half.resize(HALF, 0);
    write(&half.repeat(2));
    KeeperFile::read(file);
});
