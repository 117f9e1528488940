//! Huge pages for the daemons, only once they are worth it.
//!
//! They make a busy ledger a fifth faster, as it is bound by memory latency, and they double the size
//! of an idle process. Children inherit the setting, so `run` and the other commands leave it alone.

use std::time::Duration;

use rustix::thread::{disable_transparent_huge_pages, transparent_huge_pages_are_disabled};

/// Four times the heap of an idle broker, in KiB.
const WORTH_IT: u64 = 12 * 1024;
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// Call it before the runtime starts. A kernel that refuses costs only memory.
pub fn postpone() {
    if transparent_huge_pages_are_disabled() == Ok(false) && disable_transparent_huge_pages(true).is_ok() {
        std::thread::spawn(|| {
            while heap_kib().is_some_and(|kib| kib < WORTH_IT) {
                std::thread::sleep(LOOK_EVERY);
            }
            let _ = disable_transparent_huge_pages(false);
        });
    }
}

fn heap_kib() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.split_whitespace().next()?.parse().ok()
}
