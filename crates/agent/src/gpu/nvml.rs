//! Every call into NVML. Each one blocks, perhaps for ever.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::enums::device::{SampleValue, UsedGpuMemory};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id;
use nvml_wrapper::{Device, EventSet, Nvml};

/// The name under which the driver installs the library.
const LIBRARY: &str = "libnvidia-ml.so.1";

/// A faulty program raises these on a sound card, so heeding them would let any job take cards away.
const APPLICATION_XIDS: [u64; 11] = [8, 11, 13, 31, 32, 43, 45, 68, 69, 109, 137];
/// Memory events that the card survives. Whether they leave it in need of a reset is read directly.
const NOTICE_XIDS: [u64; 3] = [63, 92, 94];
/// Far more than one fault raises. It keeps a storm of events from holding up a probe.
const EVENTS_PER_PROBE: usize = 256;
/// Events queue up between probes, so there is nothing to wait for.
const EVENT_WAIT_MS: u32 = 1;
/// `NVML_NVLINK_MAX_LINKS`, which the wrapper does not export.
const LINKS_PER_CARD: u32 = 18;

/// The driver samples between once and six times a second, so a shorter window may hold no sample.
const UTILISATION_WINDOW: Duration = Duration::from_secs(1);

/// Fields that are zero on a sound card. The wrapper has no other way to read row remapping.
const FAULT_FIELDS: [(u32, &str); 3] = [
    (field_id::NVML_FI_DEV_REMAPPED_FAILURE, "it failed to remap a row of memory, and needs service"),
    (field_id::NVML_FI_DEV_REMAPPED_PENDING, "it needs a reset to remap a row of memory"),
    (field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, "its driver asks for a reset or a reboot"),
];

/// What a card is, as against how it is doing.
#[derive(Debug, Clone, Default)]
pub struct Shape {
    pub product: String,
    pub memory_bytes: u64,
    /// Set when MIG is on, even with no instances, because CUDA cannot use the card itself then.
    pub instances: Option<Vec<Instance>>,
}

#[derive(Debug, Clone)]
pub struct Instance {
    pub id: String,
    pub name: String,
    pub memory_bytes: u64,
}

/// What one look at a card shows.
#[derive(Debug)]
pub struct Probe {
    pub id: String,
    /// Unset when it could not be read, and then there is a `fault`.
    pub shape: Option<Shape>,
    pub fault: Option<String>,
    /// The first critical Xid since the last probe.
    pub xid: Option<u64>,
}

/// What a card or an instance is doing. What is unset, it does not tell.
#[derive(Debug, Clone, Default)]
pub struct Load {
    /// In thousandths.
    pub busy: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub clients: Option<Vec<Client>>,
}

/// A process that has a context on a card.
#[derive(Debug, Clone, Copy, Default)]
pub struct Client {
    /// Most drivers give the host's, also to a caller in a container.
    pub pid: u32,
    /// False if it only draws.
    pub computes: bool,
    /// In thousandths of the whole card.
    pub busy: Option<u32>,
    pub memory_bytes: Option<u64>,
}

/// Why NVML tells nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outage {
    /// The machine has no such library, which is no fault.
    Absent,
    Failed(String),
    Silent,
}

#[derive(Debug)]
pub struct Library {
    nvml: &'static Nvml,
    /// By card. They cannot share a set, because a registration that fails frees it.
    events: Mutex<BTreeMap<String, EventSet<'static>>>,
}

impl Library {
    pub fn open(path: Option<&Path>) -> Result<Self, Outage> {
        match Nvml::builder().lib_path(path.map_or(OsStr::new(LIBRARY), Path::as_os_str)).init() {
            // Never unloaded, since a thread may be stuck inside it.
            Ok(nvml) => Ok(Self { nvml: Box::leak(Box::new(nvml)), events: Mutex::default() }),
            Err(NvmlError::LibloadingError(error)) => {
                // The loader gives its reason only as text.
                let cause = error.to_string();
                let absent = path.is_none() && cause.contains(LIBRARY) && cause.contains("No such file");
                Err(if absent { Outage::Absent } else { Outage::Failed(cause) })
            }
            Err(error) => Err(Outage::Failed(error.to_string())),
        }
    }

    pub fn count(&self) -> Result<u32, Outage> {
        self.nvml.device_count().map_err(|error| Outage::Failed(error.to_string()))
    }

    /// Fails if the card does not even say which it is.
    pub fn probe(&self, index: u32) -> Result<Probe, NvmlError> {
        let device = self.nvml.device_by_index(index)?;
        let id = device.uuid()?;
        let (shape, fault) = match shape(&device) {
            Ok(shape) => (Some(shape), fault(&device).map(|fault| fault.map(str::to_owned))),
            Err(error) => (None, Err(error)),
        };
        let fault = fault.unwrap_or_else(|error| Some(error.to_string()));
        Ok(Probe { xid: self.critical_xid(&id, &device), id, shape, fault })
    }

    /// Of the card at `index`, or of its instance. It fails if neither is `id`.
    pub fn load(&self, index: u32, id: &str) -> Result<Load, NvmlError> {
        let card = self.nvml.device_by_index(index)?;
        if card.uuid()? == id {
            return load(&card);
        }
        let mut instances =
            (0..card.mig_device_count()?).filter_map(|slot| card.mig_device_by_index(slot).ok());
        load(
            &instances
                .find(|instance| instance.uuid().is_ok_and(|uuid| uuid == id))
                .ok_or(NvmlError::NotFound)?,
        )
    }

    fn events(&self) -> MutexGuard<'_, BTreeMap<String, EventSet<'static>>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn critical_xid(&self, id: &str, device: &Device<'static>) -> Option<u64> {
        // Taken out, so that no call is made under the lock.
        let known = self.events().remove(id);
        let set = known.or_else(|| {
            device.register_events(EventTypes::CRITICAL_XID_ERROR, self.nvml.create_event_set().ok()?).ok()
        })?;
        let mut critical = None;
        for _ in 0..EVENTS_PER_PROBE {
            match set.wait(EVENT_WAIT_MS).map(|event| event.event_data) {
                Ok(Some(XidError::Value(xid))) if is_critical(xid) => {
                    critical = critical.or(Some(xid));
                }
                Ok(_) => {}
                Err(NvmlError::Timeout) => break,
                // The next probe registers afresh.
                Err(_) => return critical,
            }
        }
        let _replaced = self.events().insert(id.to_owned(), set);
        critical
    }

    /// Whether NVLink joins each pair of these cards, lesser id first. A pair in doubt is left out.
    ///
    /// Peer status covers direct links and NVSwitch alike, whereas the wrapper's `remote_device_type`
    /// always says "unknown". It stays good when a card's links are all down, so that is asked too.
    pub fn links(&self, cards: &[(u32, String)]) -> Vec<((String, String), bool)> {
        let open = |index| {
            let device = self.nvml.device_by_index(index).ok()?;
            let up =
                (0..LINKS_PER_CARD).any(|link| device.link_wrapper_for(link).is_active().unwrap_or(false));
            Some((device, up))
        };
        let cards: Vec<_> = cards.iter().filter_map(|(index, id)| Some((id, open(*index)?))).collect();
        let mut pairs = Vec::new();
        for (id, (device, up)) in &cards {
            for (peer_id, (peer, peer_up)) in cards.iter().filter(|(peer_id, _)| id < peer_id) {
                let status = (*up && *peer_up).then(|| device.p2p_status(peer, P2pCapabilitiesIndex::NvLink));
                if let Ok(status) = status.map_or(Ok(None), optional) {
                    pairs.push((((*id).clone(), (*peer_id).clone()), status == Some(P2pStatus::Ok)));
                }
            }
        }
        pairs
    }
}

fn is_critical(xid: u64) -> bool {
    !APPLICATION_XIDS.contains(&xid) && !NOTICE_XIDS.contains(&xid)
}

fn shape(device: &Device) -> Result<Shape, NvmlError> {
    let split = optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0);
    let instances = split.then(|| instances(device)).transpose()?;
    Ok(Shape { product: name(device)?, memory_bytes: memory_bytes(device)?, instances })
}

fn instances(card: &Device) -> Result<Vec<Instance>, NvmlError> {
    let mut instances = Vec::new();
    // The count is of slots, and any of them may be empty.
    for slot in 0..card.mig_device_count()? {
        if let Some(device) = optional(card.mig_device_by_index(slot))? {
            let (id, name) = (device.uuid()?, name(&device)?);
            instances.push(Instance { id, name, memory_bytes: memory_bytes(&device)? });
        }
    }
    Ok(instances)
}

fn name(device: &Device) -> Result<String, NvmlError> {
    Ok(optional(device.name())?.unwrap_or_default())
}

fn memory_bytes(device: &Device) -> Result<u64, NvmlError> {
    Ok(optional(device.memory_info())?.map_or(0, |memory| memory.total))
}

fn fault(device: &Device) -> Result<Option<&'static str>, NvmlError> {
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

fn load(device: &Device) -> Result<Load, NvmlError> {
    let busy = optional(device.utilization_rates())?.map(|rates| rates.gpu.min(100) * 10);
    let mut clients = clients(device)?;
    if let Some(clients) = clients.as_deref_mut().filter(|clients| !clients.is_empty()) {
        match busy {
            Some(0) => clients.iter_mut().for_each(|client| client.busy = Some(0)),
            Some(_) => divide_time(device, clients),
            None => {}
        }
    }
    Ok(Load { busy, memory_bytes: optional(device.memory_info())?.map(|memory| memory.used), clients })
}

fn clients(device: &Device) -> Result<Option<Vec<Client>>, NvmlError> {
    let Some(mut computing) = optional(device.running_compute_processes())? else { return Ok(None) };
    computing.extend(optional(device.mps_running_compute_processes())?.into_iter().flatten());
    let drawing = optional(device.running_graphics_processes())?.unwrap_or_default();
    // A process can be on several lists, each time with all of its memory.
    let mut clients = BTreeMap::new();
    for (list, computes) in [(computing, true), (drawing, false)] {
        for process in list {
            let memory_bytes = match process.used_gpu_memory {
                UsedGpuMemory::Used(bytes) => Some(bytes),
                UsedGpuMemory::Unavailable => None,
            };
            let pid = process.pid;
            clients.entry(pid).or_insert(Client { pid, computes, busy: None, memory_bytes });
        }
    }
    Ok(Some(clients.into_values().collect()))
}

/// For a card that is busy. NVML leaves out idle processes, so if it names none of `clients`, it does
/// not know who is at work.
fn divide_time(device: &Device, clients: &mut [Client]) {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(UTILISATION_WINDOW);
    let samples = device.process_utilization_stats(since.as_micros() as u64).unwrap_or_default();
    let mean = |pid| {
        let own = samples.iter().filter(|sample| sample.pid == pid && sample.sm_util <= 100);
        let (sum, count) = own.fold((0, 0), |(sum, count), sample| (sum + 10 * sample.sm_util, count + 1));
        u32::checked_div(sum, count).unwrap_or(0)
    };
    if clients.iter().any(|client| mean(client.pid) > 0) {
        clients.iter_mut().for_each(|client| client.busy = Some(mean(client.pid)));
    }
}

/// A question that this card, driver or user cannot ask says nothing about the card's health.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{
        FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoData, NoPermission, NotFound, NotSupported,
        UnexpectedVariant,
    };
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(NotSupported | NoPermission | NotFound | NoData | InvalidArg) => Ok(None),
        Err(FunctionNotFound | FailedToLoadSymbol(_) | UnexpectedVariant(_)) => Ok(None),
        Err(error) => Err(error),
    }
}
