//! Through which device files each card is opened, and which NUMA node is nearest to it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{major, minor};

use super::survey::Card;

/// Of `/dev/nvidiaN`. The last two minors are `nvidia-modeset` and `nvidiactl`, which all work needs.
const CARDS: (u32, [u32; 2]) = (195, [0, 253]);
/// Each MIG instance has two files there. The first three minors are for managing MIG.
const CAPABILITIES: &str = "/dev/nvidia-caps";
const FIRST_INSTANCE_MINOR: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Device {
    pub major: u32,
    pub minor: u32,
}

impl Device {
    /// `None` unless it is a character device.
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        let number = fs::metadata(path).ok().filter(|it| it.file_type().is_char_device())?.rdev();
        Some(Self { major: major(number), minor: minor(number) })
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CardWiring {
    /// Empty if they are not known.
    pub files: Vec<Device>,
    pub numa_node: Option<u32>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Wiring {
    /// Those that the node offers, by id.
    pub cards: BTreeMap<String, CardWiring>,
    /// Majors, each with the first and last of the minors that any card or instance of this machine could have.
    pub ranges: Vec<(u32, [u32; 2])>,
}

pub type SharedWiring = Arc<Mutex<Wiring>>;

impl Wiring {
    pub fn new(cards: BTreeMap<String, CardWiring>, has_hardware: bool) -> Self {
        let instances = capabilities_major().map(|major| (major, [FIRST_INSTANCE_MINOR, i32::MAX as u32]));
        let ranges =
            (has_hardware || !cards.is_empty()).then_some(CARDS).into_iter().chain(instances).collect();
        Self { cards, ranges }
    }

    pub fn is_known(&self) -> bool {
        self.cards.values().all(|card| !card.files.is_empty())
    }
}

impl CardWiring {
    /// Of the card, or of its instance `id`. The files that the operator has `named` stand for those that would be found.
    pub fn of(card: &Card, id: &str, named: Vec<Device>) -> Self {
        let pci = card.shape.pci_address.map(|[domain, bus, device]| {
            PathBuf::from(format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0"))
        });
        let numa_node =
            pci.as_ref().and_then(|it| fs::read_to_string(it.join("numa_node")).ok()?.trim().parse().ok());
        let files = if named.is_empty() { files(card, id, pci).unwrap_or_default() } else { named };
        Self { files, numa_node }
    }
}

/// From any of the files, since the driver makes each only when it is first used.
fn capabilities_major() -> Option<u32> {
    fs::read_dir(CAPABILITIES).ok()?.flatten().find_map(|it| Some(Device::at(it.path())?.major))
}

fn files(card: &Card, id: &str, pci: Option<PathBuf>) -> Option<Vec<Device>> {
    let Some(minor) = card.shape.minor else {
        // A declared card goes by its index.
        return Device::at(format!("/dev/nvidia{}", id.parse::<u8>().ok()?)).map(|it| vec![it]);
    };
    let mut files = vec![Device { major: CARDS.0, minor }];
    let graphics = pci.into_iter().flat_map(|it| fs::read_dir(it.join("drm"))).flatten().flatten();
    files.extend(graphics.filter_map(|it| Device::at(Path::new("/dev/dri").join(it.file_name()))));
    if let Some(instance) = card.shape.instances.iter().flatten().find(|it| it.id == id) {
        let [gpu_instance, compute_instance] = instance.numbers?;
        let dir = format!("/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{gpu_instance}");
        for access in [format!("{dir}/access"), format!("{dir}/ci{compute_instance}/access")] {
            let text = fs::read_to_string(access).ok()?;
            let minor =
                text.lines().find_map(|line| line.strip_prefix("DeviceFileMinor:"))?.trim().parse().ok()?;
            files.push(Device { major: capabilities_major()?, minor });
        }
    }
    Some(files)
}
