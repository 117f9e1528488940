//! Lists of nodes and of pods, with a zero byte between them.
#![no_main]

use std::sync::LazyLock;

use allotment_sim::openb::Trace;
use tempfile::NamedTempFile;

static FILES: LazyLock<[NamedTempFile; 2]> =
    LazyLock::new(|| [(); 2].map(|()| NamedTempFile::new().unwrap()));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut lists = bytes.splitn(2, |&byte| byte == 0);
    FILES.iter().for_each(|file| std::fs::write(file, lists.next().unwrap_or_default()).unwrap());
    _ = Trace::read(FILES[0].path(), FILES[1].path()).map_err(|error| error.to_string());
});
