//! Whether a card is sound: the faults that it shows, and the Xids that it raises.

use std::collections::BTreeMap;

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper::{Device, EventSet};
use parking_lot::Mutex;

use super::optional;

/// Far more than one fault raises. It keeps a storm of events from holding up a probe.
const EVENTS_PER_PROBE: usize = 256;
/// Events queue up between probes, so there is nothing to wait for.
const EVENT_WAIT_MS: u32 = 1;
/// What the driver gives for an Xid that it cannot name.
const UNKNOWN_XID: u64 = 999;

/// Fields that are zero on a sound card. The wrapper has no other way to read row remapping.
const FAULT_FIELDS: [(u32, &str); 3] = [
    (field_id::NVML_FI_DEV_REMAPPED_FAILURE, "it failed to remap a row of memory, and needs service"),
    (field_id::NVML_FI_DEV_REMAPPED_PENDING, "it needs a reset to remap a row of memory"),
    (field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, "its driver asks for a reset or a reboot"),
];

pub fn fault(device: &Device) -> Result<Option<&'static str>, NvmlError> {
    let fields = optional(device.field_values_for(&FAULT_FIELDS.map(|(field, _)| FieldId(field))))?;
    for (sample, (_, fault)) in fields.into_iter().flatten().zip(FAULT_FIELDS) {
        // A field that this card or driver lacks carries an error of its own.
        let value = sample.and_then(|sample| sample.value);
        if matches!(value, Ok(SampleValue::U32(1..) | SampleValue::U64(1..) | SampleValue::I64(1..))) {
            return Ok(Some(fault));
        }
    }
    if optional(device.are_pages_pending_retired())? == Some(true) {
        return Ok(Some("it needs a reset to retire a page of memory"));
    }
    // The volatile count starts again at a reset, so a card that was mended returns.
    let errors = optional(device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile))?;
    Ok(errors.is_some_and(|errors| errors > 0).then_some("it has uncorrected ECC errors, and needs a reset"))
}

/// The events of each card. Cards cannot share a set, because a registration that fails frees it.
#[derive(Debug, Default)]
pub struct Xids(Mutex<BTreeMap<String, EventSet<'static>>>);

impl Xids {
    /// The first critical one since the last call for this card.
    pub fn critical(&self, id: &str, device: &Device<'static>) -> Option<u64> {
        // Taken out, so that no call is made under the lock.
        let known = self.0.lock().remove(id);
        let set = known.or_else(|| {
            device
                .register_events(EventTypes::CRITICAL_XID_ERROR, device.nvml().create_event_set().ok()?)
                .ok()
        })?;
        let mut critical = None;
        for _ in 0..EVENTS_PER_PROBE {
            let xid = match set.wait(EVENT_WAIT_MS).map(|event| event.event_data) {
                Ok(Some(XidError::Value(xid))) => xid,
                Ok(Some(XidError::Unknown)) => UNKNOWN_XID,
                Ok(None) => continue,
                Err(NvmlError::Timeout) => break,
                // The next probe registers afresh.
                Err(_) => return critical,
            };
            critical = critical.or(is_critical(xid).then_some(xid));
        }
        let _replaced = self.0.lock().insert(id.to_owned(), set);
        critical
    }
}

/// Programs can raise many Xids on a sound card, so heeding all would let any job take cards away.
fn is_critical(xid: u64) -> bool {
    match xid {
        // NVIDIA's Xid catalog says to restart the program.
        8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 => false,
        94 | 96..=105 | 126..=135 | 139 => false,
        // It says to ignore them.
        14 | 37 | 38 | 43 | 44 | 63 | 66 | 67 | 92 | 93 | 106..=108 | 121 | 137 | 141 | 152 | 153 => false,
        157 | 160 | 161 => false,
        // They only tell that power smoothing has come on or gone off.
        162 | 163 => false,
        // NVIDIA's device plugin for Kubernetes puts these down to programs.
        45 | 109 => false,
        // The recovery action has changed, which `fault` reads.
        154 => false,
        _ => true,
    }
}
