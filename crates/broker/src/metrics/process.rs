//! The process's figures, under the names that every Prometheus client gives them.

use std::fmt;
use std::time::SystemTime;

use procfs::process::Process;
use prometheus_client::metrics::counter::ConstCounter;
use rustix::process::{Resource, getrlimit};

use crate::counters::Page;

/// What `/proc` does not tell, as when no file descriptor is left, is left out.
pub(super) fn write(page: &mut Page, started: SystemTime) -> fmt::Result {
    let started = started.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    page.gauge("process_start_time_seconds", "When the broker began to serve.", started.as_secs_f64())?;
    if let Some(limit) = getrlimit(Resource::Nofile).current {
        page.gauge("process_max_fds", "The limit on file descriptors.", limit as f64)?;
    }
    let Ok(process) = Process::myself() else { return Ok(()) };
    if let Ok(open) = process.fd_count() {
        page.gauge("process_open_fds", "Open file descriptors.", open as f64)?;
    }
    let Ok(stat) = process.stat() else { return Ok(()) };
    let resident = stat.rss * procfs::page_size();
    page.gauge("process_resident_memory_bytes", "Memory in use.", resident as f64)?;
    let busy = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
    page.metric(
        "process_cpu_seconds",
        "CPU time, in the program and in the kernel.",
        &ConstCounter::new(busy),
    )
}
