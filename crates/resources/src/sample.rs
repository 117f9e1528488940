//! What an allocation used over one period. `None` means that it was not measured.

use crate::{Bytes, GpuMillis, Millicores, Name};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Sample {
    pub unix_ms: i64,
    pub cpu: Option<Millicores>,
    pub memory: Option<Bytes>,
    /// This and the next are for each second.
    pub read: Option<Bytes>,
    pub written: Option<Bytes>,
    /// In thousandths of the period.
    pub io_wait: Option<u16>,
    pub processes: Option<u32>,
    pub gpus: Vec<GpuSample>,
    pub scratch: Option<Bytes>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuSample {
    pub id: Name,
    /// Of the whole card, also for the holder of a part.
    pub busy: Option<GpuMillis>,
    pub memory: Option<Bytes>,
}
