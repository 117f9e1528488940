//! Every call into NVML. Each one blocks, perhaps for ever.

mod health;
mod load;

use std::ffi::OsStr;
use std::path::Path;

use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use self::health::Xids;
pub use self::load::{Client, Load};

/// The name under which the driver installs the library.
const LIBRARY: &str = "libnvidia-ml.so.1";

/// `NVML_NVLINK_MAX_LINKS`, which the wrapper does not export.
const LINKS_PER_CARD: u32 = 18;

/// `INSUFFICIENT_RESOURCES`, `NOT_READY` and `GPU_NOT_FOUND`. The wrapper has no names for these errors, and
/// reports them as it does an answer that it does not know.
const UNNAMED_FAILURES: [u32; 3] = [23, 27, 28];

/// What a card is, as against how it is doing.
#[derive(Debug, Clone, Default)]
pub struct Shape {
    pub product: String,
    pub memory_bytes: u64,
    /// Its domain, bus and device. A card that is part of the processor has none.
    pub pci_address: Option<[u32; 3]>,
    /// The N of its `/dev/nvidiaN`, which need not be its index.
    pub minor: Option<u32>,
    /// Set when MIG is on, even with no instances, because CUDA cannot use the card itself then.
    pub instances: Option<Vec<Instance>>,
}

#[derive(Debug, Clone)]
pub struct Instance {
    pub id: String,
    pub name: String,
    pub memory_bytes: u64,
    /// Those of its GPU instance and its compute instance.
    pub numbers: Option<[u32; 2]>,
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

/// Why NVML tells nothing.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Outage {
    /// The machine has no such library, which is no fault unless it has a card.
    Absent,
    Failed(String),
    Silent,
}

#[derive(Debug)]
pub struct Library {
    nvml: &'static Nvml,
    xids: Xids,
    lists_processes: bool,
}

impl Library {
    pub fn open(path: Option<&Path>) -> Result<Self, Outage> {
        match Nvml::builder().lib_path(path.map_or(OsStr::new(LIBRARY), Path::as_os_str)).init() {
            Ok(nvml) => {
                let driver = nvml.sys_driver_version().unwrap_or_default();
                let lack = lack(&driver);
                if let Some(lack) = lack {
                    tracing::warn!("the NVIDIA driver {driver} {lack}");
                }
                // Never unloaded, since a thread may be stuck inside it.
                let nvml = Box::leak(Box::new(nvml));
                Ok(Self { nvml, xids: Xids::default(), lists_processes: lack.is_none() })
            }
            Err(NvmlError::LibloadingError(error)) => {
                // The loader gives its reason only as text.
                let cause = error.to_string();
                let absent = path.is_none() && cause.contains(LIBRARY) && cause.contains("No such file");
                Err(if absent { Outage::Absent } else { Outage::Failed(cause) })
            }
            Err(error) => Err(Outage::Failed(cause(error))),
        }
    }

    pub fn count(&self) -> Result<u32, Outage> {
        self.nvml.device_count().map_err(|error| Outage::Failed(cause(error)))
    }

    /// Fails if the card does not even say which it is.
    pub fn probe(&self, index: u32) -> Result<Probe, String> {
        let device = self.nvml.device_by_index(index).map_err(cause)?;
        let id = card_id(&device).map_err(cause)?;
        let (shape, fault) = match shape(&device) {
            Ok(shape) => (Some(shape), health::fault(&device).map(|fault| fault.map(str::to_owned))),
            Err(error) => (None, Err(error)),
        };
        let fault = fault.unwrap_or_else(|error| Some(cause(error)));
        Ok(Probe { xid: self.xids.critical(&id, &device), id, shape, fault })
    }

    /// Of the card at `index`, or of its instance. It fails if neither is `id`.
    pub fn load(&self, index: u32, id: &str) -> Result<Load, NvmlError> {
        let card = self.nvml.device_by_index(index)?;
        if card_id(&card)? == id {
            return load::read(&card, self.lists_processes);
        }
        let mut instances =
            (0..card.mig_device_count()?).filter_map(|slot| card.mig_device_by_index(slot).ok());
        let instance = instances.find(|instance| instance.uuid().is_ok_and(|uuid| uuid == id));
        load::read(&instance.ok_or(NvmlError::NotFound)?, self.lists_processes)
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

/// What a driver of this version cannot do, and the remedy. No such driver is asked for processes.
fn lack(driver: &str) -> Option<&'static str> {
    let mut numbers = driver.split('.').map(str::parse::<u32>);
    match (numbers.next()?.ok()?, numbers.next()?.ok()?) {
        (..510, _) => {
            Some("tells neither memory nor processes; upgrade it to 510 or later, or set --gpu-memory")
        }
        // These write larger entries than the call's version says, past the end of the caller's list.
        (535, ..98) => {
            Some("garbles its lists of processes, so none is read; upgrade it to 535.104 or later")
        }
        _ => None,
    }
}

/// On a Jetson, NVML leaves out the prefix without which CUDA does not take a UUID.
fn card_id(card: &Device) -> Result<String, NvmlError> {
    let uuid = card.uuid()?;
    Ok(if uuid.starts_with("GPU-") { uuid } else { format!("GPU-{uuid}") })
}

fn shape(device: &Device) -> Result<Shape, NvmlError> {
    let split = optional(device.mig_mode())?.is_some_and(|mode| mode.current != 0);
    let instances = split.then(|| instances(device)).transpose()?;
    let pci_address = device.pci_info().ok().map(|pci| [pci.domain, pci.bus, pci.device]);
    let minor = device.minor_number().ok();
    Ok(Shape { product: name(device)?, memory_bytes: memory_bytes(device)?, pci_address, minor, instances })
}

/// The wrapper has no method for these two calls.
#[allow(unsafe_code)]
fn instance_numbers(instance: &Device) -> Option<[u32; 2]> {
    let (library, mut numbers) = (instance.nvml().lib(), [0; 2]);
    let calls = [&library.nvmlDeviceGetGpuInstanceId, &library.nvmlDeviceGetComputeInstanceId];
    for (call, number) in calls.into_iter().zip(&mut numbers) {
        // SAFETY: the handle is a live one of this library, and the call writes one number.
        (unsafe { call.as_ref().ok()?(instance.handle(), number) } == 0).then_some(())?;
    }
    Some(numbers)
}

fn instances(card: &Device) -> Result<Vec<Instance>, NvmlError> {
    let mut instances = Vec::new();
    // The count is of slots, and any of them may be empty.
    for slot in 0..card.mig_device_count()? {
        if let Some(device) = optional(card.mig_device_by_index(slot))? {
            let (id, name) = (device.uuid()?, name(&device)?);
            instances.push(Instance {
                id,
                name,
                memory_bytes: memory_bytes(&device)?,
                numbers: instance_numbers(&device),
            });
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

/// A question that this card, driver or user cannot ask says nothing about the card's health.
fn optional<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    use NvmlError::{
        FailedToLoadSymbol, FunctionNotFound, InvalidArg, NoData, NoPermission, NotFound, NotSupported,
        UnexpectedVariant,
    };
    match answer {
        Ok(value) => Ok(Some(value)),
        Err(NotSupported | NoPermission | NotFound | NoData | InvalidArg) => Ok(None),
        Err(FunctionNotFound | FailedToLoadSymbol(_)) => Ok(None),
        Err(UnexpectedVariant(code)) if !UNNAMED_FAILURES.contains(&code) => Ok(None),
        Err(error) => Err(error),
    }
}

fn cause(error: NvmlError) -> String {
    match error {
        NvmlError::UnexpectedVariant(code) => format!("NVML gives the error {code}"),
        error => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_old_drivers_and_the_first_of_535_lack_something() {
        for driver in ["470.256.02", "535.43.02", "535.86.10"] {
            assert!(lack(driver).is_some(), "{driver}");
        }
        for driver in ["510.39.01", "530.41.03", "535.98", "535.104.05", "580.82.07", ""] {
            assert_eq!(lack(driver), None, "{driver}");
        }
    }
}
