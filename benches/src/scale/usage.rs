//! What a broker or an agent takes of the machine.

use std::time::Duration;

use allotment_sim::bench::OwnBroker;
use anyhow::{Context, Result};
use procfs::process::Process;

pub struct Usage(Process);

impl Usage {
    pub fn of(broker: &OwnBroker) -> Result<Self> {
        Self::of_process(broker.pid().context("the broker has ended")?)
    }

    pub fn of_process(pid: u32) -> Result<Self> {
        Ok(Self(Process::new(pid.try_into()?)?))
    }

    pub fn resident_bytes(&self) -> Result<u64> {
        Ok(1024 * self.0.status()?.vmrss.context("the broker has ended")?)
    }

    pub fn peak_resident_bytes(&self) -> Result<u64> {
        Ok(1024 * self.0.status()?.vmhwm.context("the broker has ended")?)
    }

    /// Of all its threads, in the kernel too.
    pub fn cpu_time(&self) -> Result<Duration> {
        let stat = self.0.stat()?;
        Ok(Duration::from_secs(stat.utime + stat.stime) / u32::try_from(procfs::ticks_per_second())?)
    }
}
