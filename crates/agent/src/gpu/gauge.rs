//! What one device is doing, for a caller that cannot wait for a driver.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allotment_api::pb;

use super::blocking_call::BlockingCall;
use super::nvml::{Library, Load};

/// The library that the probes use, once they have loaded it.
#[derive(Debug, Clone)]
pub struct Driver {
    pub(super) library: Arc<OnceLock<Arc<Library>>>,
    pub probe_period: Duration,
}

#[derive(Debug, Default)]
pub struct Gauge {
    blocking_call: BlockingCall<(Instant, Option<Load>)>,
    asked: Option<Instant>,
    /// The latest answer, and when it was asked for.
    pub latest: Option<(Instant, Load)>,
}

impl Gauge {
    /// Asks, unless it has within `period` or that call is still out.
    pub fn ask(&mut self, driver: &Driver, device: &pb::GpuDevice, period: Duration) {
        let Some(library) = driver.library.get() else { return };
        let now = Instant::now();
        self.collect(now);
        if self.asked.is_none_or(|asked| now - asked >= period) {
            let (library, index, id) = (library.clone(), device.index.unsigned_abs(), device.id.clone());
            self.blocking_call.start(move || (now, library.load(index, &id).ok()));
            self.asked = Some(now);
        }
    }

    /// A failure is the probes' to report. Here it only lets the latest answer grow old.
    pub fn collect(&mut self, deadline: Instant) {
        if let Some((asked, Some(load))) = self.blocking_call.finish(deadline).value() {
            self.latest = Some((asked, load));
        }
    }
}
