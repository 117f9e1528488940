//! Which GPUs the node offers: what NVML finds, narrowed and overridden by what the operator says.

mod blocking_call;
mod gauge;
mod model;
mod nvml;
mod pick;
mod survey;
mod wiring;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use allotment_api::{int, pb};
use allotment_resources::limits::MAX_GPUS;
use allotment_resources::text::printable;

pub use self::gauge::{Driver, Gauge};
use self::nvml::Outage;
pub use self::nvml::{Client, Load};
use self::pick::{Miss, Pick};
use self::survey::{Card, Survey};
use self::wiring::CardWiring;
pub use self::wiring::{Device, SharedWiring, Wiring};
use crate::{Error, detect};

/// A probe is some dozens of calls into the driver, and a failed card should soon get no new grants.
const PROBE_PERIOD: Duration = Duration::from_secs(10);
/// Without persistence mode, the driver takes a second or two to wake each card.
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

const PRODUCT_LABEL: &str = "gpu.product";
const MIG_LABEL: &str = "gpu.mig";
/// `pci` tells `allot run` that it may name the cards to CUDA by their indexes.
const ORDER_LABEL: &str = "gpu.order";
/// Says why cards are not offered, to those who do not read the agent's log.
const PROBLEM_LABEL: &str = "gpu.problem";

/// What the operator says about the node's GPUs.
#[derive(Debug, Clone, Default)]
pub struct GpuOptions {
    /// Offers the cards 0 to `count` − 1, detected or not. Zero offers none, whatever else is set.
    pub count: Option<u16>,
    /// The value of `CUDA_VISIBLE_DEVICES`. When it is set, its devices are the ones offered.
    pub visible: Option<String>,
    pub model: Option<String>,
    pub memory_bytes: Option<u64>,
    pub sharing: Option<pb::GpuSharingConfig>,
    /// By index or UUID, over `sharing`. An empty config turns sharing off.
    pub card_sharing: Vec<(String, pb::GpuSharingConfig)>,
    /// By index or UUID: the device files of a card, in place of those that would be found.
    pub files: Vec<(String, PathBuf)>,
    /// Defaults to the loader's usual search.
    pub nvml_library: Option<PathBuf>,
    pub no_nvml: bool,
    pub probe_period: Option<Duration>,
    pub probe_timeout: Option<Duration>,
}

/// The GPUs' part of a report.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Offer {
    pub devices: Vec<pb::GpuDevice>,
    pub labels: BTreeMap<String, String>,
}

#[derive(Debug, Default)]
pub struct Gpus {
    options: GpuOptions,
    /// Unset when NVML is not asked.
    survey: Option<Survey>,
    has_hardware: bool,
    /// With hardware, NVML is then missed if it is absent.
    wants_nvml: bool,
    declared: Vec<Card>,
    /// Unset when every card is offered.
    wanted: Option<Vec<Pick>>,
    shared: Vec<(Pick, pb::GpuSharingConfig)>,
    files: Vec<(Pick, Device)>,
    wiring: SharedWiring,
    /// The warnings that hold at present. Each is logged when it begins.
    warnings: BTreeSet<String>,
    offer: Offer,
}

impl Gpus {
    /// Takes the first look, for which it waits no longer than the probe timeout at each step.
    pub fn start(options: GpuOptions) -> Result<Self, Error> {
        let mut gpus = Self {
            wanted: wanted(&options)?,
            shared: shared(&options)?,
            files: files(&options)?,
            options,
            ..Self::default()
        };
        let mut found = Err(Outage::Absent);
        if !gpus.options.no_nvml && !gpus.wanted.as_ref().is_some_and(Vec::is_empty) {
            let timeout = gpus.options.probe_timeout.unwrap_or(PROBE_TIMEOUT);
            gpus.wants_nvml = true;
            found = gpus.survey.insert(Survey::new(gpus.options.nvml_library.clone(), timeout)).round();
        }
        gpus.has_hardware = detect::has_nvidia_gpu();
        gpus.declare(&found)?;
        let mut warnings = BTreeSet::new();
        for (miss, message) in gpus.resolve(&found) {
            // A detected card may have vanished, and that must not keep the rest of its node away.
            if miss == Miss::Ambiguous || gpus.survey.is_none() {
                return Err(Error::Invalid(message));
            }
            warnings.insert(message);
        }
        gpus.conclude(&found, warnings);
        Ok(gpus)
    }

    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// The time between calls of `refresh`, unless nothing can change.
    pub fn interval(&self) -> Option<Duration> {
        self.survey.as_ref().map(|_| self.options.probe_period.unwrap_or(PROBE_PERIOD))
    }

    pub fn driver(&self) -> Driver {
        let library = self.survey.as_ref().map(|survey| survey.library.clone()).unwrap_or_default();
        Driver { library, probe_period: self.options.probe_period.unwrap_or(PROBE_PERIOD) }
    }

    pub fn wiring(&self) -> SharedWiring {
        self.wiring.clone()
    }

    pub fn refresh(&mut self) {
        let Some(survey) = &mut self.survey else { return };
        let found = survey.round();
        let warnings = self.resolve(&found).into_iter().map(|(_, message)| message).collect();
        self.conclude(&found, warnings);
    }

    /// Takes the operator's word for the cards that NVML does not know. That is settled once, at the
    /// start, because a card whose id changed from an index to a UUID could be granted twice.
    fn declare(&mut self, found: &Result<u32, Outage>) -> Result<(), Error> {
        let GpuOptions { count, visible, model, memory_bytes, sharing, card_sharing, .. } = &self.options;
        let Some(wanted) = &mut self.wanted else {
            let described =
                model.is_some() || memory_bytes.is_some() || sharing.is_some() || !card_sharing.is_empty();
            if described && *found == Err(Outage::Absent) {
                let problem = "the flags describe GPUs, but there is no NVML to find any; add --gpus N";
                return Err(Error::Invalid(problem.to_owned()));
            }
            return Ok(());
        };
        let detected = match found {
            Ok(detected) if visible.is_none() => *detected as usize,
            Err(Outage::Absent) => 0,
            Err(Outage::Failed(_)) if count.is_some() => 0,
            _ => return Ok(()),
        };
        self.declared = (0..).zip(wanted).skip(detected).map(|(place, pick)| pick.declare(place)).collect();
        if found.is_err() {
            self.survey = None;
        } else if !self.declared.is_empty() {
            tracing::warn!("NVML finds {detected} GPUs; the rest of --gpus are offered by index, unprobed");
        }
        Ok(())
    }

    fn cards(&self) -> impl Iterator<Item = &Card> {
        self.survey.iter().flat_map(|survey| &survey.cards).chain(&self.declared)
    }

    /// Ties the operator's names to devices, and gives those that mean none.
    fn resolve(&mut self, found: &Result<u32, Outage>) -> Vec<(Miss, String)> {
        let cards: Vec<_> = self.cards().cloned().collect();
        if found.is_err() && cards.is_empty() {
            return Vec::new();
        }
        let source = if self.options.visible.is_some() { "CUDA_VISIBLE_DEVICES" } else { "--gpus" };
        let wanted = self.wanted.iter_mut().flatten().map(|pick| (source, pick));
        let picks = wanted.chain(self.shared.iter_mut().map(|(pick, _)| ("--share-gpu", pick)));
        let picks = picks.chain(self.files.iter_mut().map(|(pick, _)| ("--gpu-device", pick)));
        let misses = picks.filter_map(|(source, pick)| {
            let miss = pick.resolve(&cards).err()?;
            let problem = match miss {
                Miss::Unknown => "is no GPU of this machine; `nvidia-smi -L` lists them",
                Miss::Ambiguous => "begins several UUIDs; give more of it",
            };
            Some((miss, format!("{source} names {:?}, which {problem}", pick.text)))
        });
        misses.collect()
    }

    /// Makes the offer, and logs what is news.
    fn conclude(&mut self, found: &Result<u32, Outage>, mut warnings: BTreeSet<String>) {
        let mut offer = self.compose(&mut warnings);
        let outage = match found {
            Err(Outage::Absent) if self.has_hardware && self.wants_nvml => Some(
                "cannot be loaded, though this machine has an NVIDIA GPU (install the driver's libnvidia-ml.so.1, \
                 or give --nvml-library)"
                    .to_owned(),
            ),
            Ok(_) | Err(Outage::Absent) => None,
            Err(Outage::Failed(cause)) => Some(format!("fails ({cause})")),
            Err(Outage::Silent) => Some("does not answer within --gpu-probe-timeout".to_owned()),
        };
        let outcome = match self.survey {
            Some(_) => "no GPU that it finds is granted until it works",
            None => "the GPUs are offered as declared, unprobed",
        };
        offer.labels.extend(outage.as_ref().map(|_| (PROBLEM_LABEL.to_owned(), "nvml".to_owned())));
        warnings.extend(outage.map(|outage| format!("NVML {outage}, so {outcome}")));
        for (index, cause) in self.survey.iter().flat_map(|survey| &survey.nameless) {
            warnings.insert(format!("GPU {index} cannot be identified, and is not offered: {cause}"));
        }
        for warning in warnings.difference(&self.warnings) {
            tracing::warn!("{}", printable(warning));
        }
        for last in &self.offer.devices {
            let (index, id) = (last.index, printable(&last.id));
            match offer.devices.iter().find(|device| device.id == last.id) {
                None => tracing::warn!("GPU {index} ({id}) is gone"),
                Some(device) if last.unhealthy && !device.unhealthy => {
                    tracing::info!("GPU {index} ({id}) is healthy again");
                }
                Some(_) => {}
            }
        }
        (self.offer, self.warnings) = (offer, warnings);
        self.trace_wiring();
    }

    fn trace_wiring(&self) {
        let of = |card: &Card, device: pb::GpuDevice| {
            let named = self.files.iter().filter(|(pick, _)| pick.is(&device.id)).map(|it| it.1).collect();
            (device.id.clone(), CardWiring::of(card, &device.id, named))
        };
        let cards = self.cards().flat_map(|card| self.devices(card).into_iter().map(move |it| of(card, it)));
        let wiring = Wiring::new(cards.collect(), self.has_hardware);
        *self.wiring.lock() = wiring;
    }

    fn compose(&self, warnings: &mut BTreeSet<String>) -> Offer {
        let (mut offer, mut products) = (Offer::default(), BTreeSet::new());
        for card in self.cards() {
            let devices = self.devices(card);
            if card.shape.instances.as_ref().is_some_and(Vec::is_empty) && self.wants(&card.id) {
                warnings
                    .insert(format!("GPU {} has MIG on and no instances, so it offers nothing", card.index));
            }
            if devices.is_empty() {
                continue;
            }
            if let Some(fault) = &card.fault {
                warnings.insert(format!("GPU {} ({}) is unhealthy: {fault}", card.index, card.id));
            }
            if card.shape.instances.is_some() {
                offer.labels.insert(MIG_LABEL.to_owned(), "true".to_owned());
                warnings
                    .insert("MIG instances are offered as GPUs, and a process can use only one".to_owned());
            }
            products.extend(Some(card.shape.product.as_str()).filter(|product| !product.is_empty()));
            offer.devices.extend(devices);
        }
        if offer.devices.len() > MAX_GPUS {
            warnings.insert(format!("only the first {MAX_GPUS} GPUs are offered"));
            offer.devices.truncate(MAX_GPUS);
        }
        if !products.is_empty() {
            offer.labels.insert(PRODUCT_LABEL.to_owned(), Vec::from_iter(products).join(", "));
        }
        if let Some(survey) = &self.survey {
            if !offer.devices.is_empty() && self.declared.is_empty() && survey.is_in_pci_order() {
                offer.labels.insert(ORDER_LABEL.to_owned(), "pci".to_owned());
            }
            let ids: Vec<_> = offer.devices.iter().map(|device| device.id.clone()).collect();
            for device in &mut offer.devices {
                device.links = ids.iter().filter(|peer| survey.linked(&device.id, peer)).cloned().collect();
            }
        }
        offer
    }

    /// What is wanted of one card: itself, or its instances. To name a card names all of those.
    fn devices(&self, card: &Card) -> Vec<pb::GpuDevice> {
        let sharing = |id: &str| self.shared.iter().rfind(|(pick, _)| pick.is(id)).map(|(_, config)| *config);
        let device = |id: &str, model: String, memory_bytes: u64| {
            (self.wants(id) || self.wants(&card.id)).then(|| pb::GpuDevice {
                id: id.to_owned(),
                index: card.index.try_into().unwrap_or(i32::MAX),
                model: self.options.model.clone().unwrap_or(model),
                memory_bytes: int(self.options.memory_bytes.unwrap_or(memory_bytes)),
                unhealthy: card.fault.is_some(),
                links: Vec::new(),
                sharing: sharing(id).or(sharing(&card.id)),
                intruders: Vec::new(),
            })
        };
        let product = &card.shape.product;
        match &card.shape.instances {
            None => Vec::from_iter(device(&card.id, model::of_card(product), card.shape.memory_bytes)),
            Some(parts) => parts
                .iter()
                .filter_map(|part| {
                    device(&part.id, model::of_instance(product, &part.name), part.memory_bytes)
                })
                .collect(),
        }
    }

    fn wants(&self, id: &str) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.iter().any(|pick| pick.is(id)))
    }
}

fn wanted(options: &GpuOptions) -> Result<Option<Vec<Pick>>, Error> {
    let picks = match (options.count, &options.visible) {
        (Some(0), _) => Vec::new(),
        (_, Some(list)) => pick::visible(list)?,
        (Some(count), None) => (0..count.into()).map(Pick::index).collect(),
        (None, None) => return Ok(None),
    };
    if let Some(count) = options.count.filter(|count| usize::from(*count) != picks.len()) {
        tracing::warn!("--gpus is {count}, but the {} in CUDA_VISIBLE_DEVICES are offered", picks.len());
    }
    Ok(Some(picks))
}

fn shared(options: &GpuOptions) -> Result<Vec<(Pick, pb::GpuSharingConfig)>, Error> {
    let parse = |(name, config): &(String, _)| {
        let refuse = || Error::Invalid(format!("--share-gpu names {name:?}; give an index or a UUID"));
        Ok((Pick::parse(name).ok_or_else(refuse)?, *config))
    };
    options.card_sharing.iter().map(parse).collect()
}

fn files(options: &GpuOptions) -> Result<Vec<(Pick, Device)>, Error> {
    let parse = |(name, path): &(String, PathBuf)| {
        let refuse = |problem| Error::Invalid(format!("--gpu-device names {problem}"));
        let pick = Pick::parse(name).ok_or_else(|| refuse(format!("{name:?}; give an index or a UUID")))?;
        Ok((pick, Device::at(path).ok_or_else(|| refuse(format!("{path:?}, which is no character device")))?))
    };
    options.files.iter().map(parse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn discover(options: &GpuOptions) -> Result<Vec<pb::GpuDevice>, Error> {
        Ok(Gpus::start(GpuOptions { no_nvml: true, ..options.clone() })?.offer.devices)
    }

    fn offered(count: Option<u16>, visible: Option<&str>) -> Result<String, Error> {
        let devices =
            discover(&GpuOptions { count, visible: visible.map(Into::into), ..Default::default() })?;
        Ok(devices.iter().map(|gpu| format!("{}@{}", gpu.id, gpu.index)).collect::<Vec<_>>().join(" "))
    }

    #[test]
    fn exactly_the_visible_devices_are_offered() {
        for (count, visible, devices) in [
            (None, None, ""),
            (Some(2), None, "0@0 1@1"),
            (Some(8), Some("4,5,6"), "4@4 5@5 6@6"),
            (None, Some(" 6, 04,\r\n"), "6@6 4@4"),
            (Some(8), Some("GPU-8f6e,MIG-77aa"), "GPU-8f6e@0 MIG-77aa@1"),
            (Some(8), Some(""), ""),
            (Some(8), Some("0,-1,1"), "0@0"),
            (Some(8), Some("NoDevFiles"), ""),
            (Some(0), Some("anything"), ""),
        ] {
            assert_eq!(offered(count, visible).unwrap(), devices, "{count:?} {visible:?}");
        }
    }

    #[test]
    fn a_doubtful_list_is_refused() {
        let many: String = (0..=MAX_GPUS).map(|index| format!("{index},")).collect();
        for (visible, cause) in [
            ("0;1", "unknown"),
            ("all", "unknown"),
            ("GPU-", "unknown"),
            ("1,01", "repeats"),
            (&many, "more"),
        ] {
            let message = offered(Some(2), Some(visible)).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_description_needs_devices_and_applies_to_each() {
        let mut options =
            GpuOptions { model: Some("T4".into()), memory_bytes: Some(9), ..Default::default() };
        assert!(discover(&options).unwrap_err().to_string().contains("add --gpus N"));
        options.count = Some(2);
        let described: Vec<_> =
            discover(&options).unwrap().into_iter().map(|gpu| (gpu.model, gpu.memory_bytes)).collect();
        assert_eq!(described, [("T4".to_owned(), 9), ("T4".to_owned(), 9)]);
    }
}
