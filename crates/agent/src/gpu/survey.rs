//! The machine's cards, round after round. Each is probed on a thread of its own, so that one that
//! fails or hangs leaves the others usable, and what is known of it is remembered meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use allotment_resources::limits::MAX_GPUS;

use super::blocking_call::{Answer, BlockingCall};
use super::nvml::{Library, Outage, Probe, Shape};

/// An Xid is an event, and nothing says when its cause is gone. Its card stays out for this many
/// probes, ten minutes by default, which is long beside the bursts in which a failing card raises them.
const XID_PROBES: u32 = 60;

const NO_ANSWER: &str = "it does not answer within --gpu-probe-timeout";

#[derive(Debug, Clone, Default)]
pub struct Card {
    pub id: String,
    pub index: u32,
    pub shape: Shape,
    pub fault: Option<String>,
    /// The latest critical Xid, and for how many more probes it counts.
    xid: Option<(u64, u32)>,
}

impl Card {
    /// One that is known only by the operator's word.
    pub fn declared(id: String, index: u32) -> Self {
        Self { id, index, ..Self::default() }
    }

    fn learn(&mut self, probe: Probe) {
        if let Some(shape) = probe.shape {
            self.shape = shape;
        }
        let fading = self.xid.and_then(|(xid, left)| Some((xid, left.checked_sub(1)?)));
        self.xid = probe.xid.map(|xid| (xid, XID_PROBES)).or(fading);
        self.fault = probe.fault.or(self.xid.map(|(xid, _)| format!("it raised the critical Xid {xid}")));
    }
}

type Census = Result<(Arc<Library>, Result<u32, Outage>), Outage>;

#[derive(Debug, Default)]
pub struct Survey {
    path: Option<PathBuf>,
    timeout: Duration,
    pub library: Arc<OnceLock<Arc<Library>>>,
    census: BlockingCall<Census>,
    /// By index.
    probes: Vec<BlockingCall<Result<Probe, String>>>,
    wiring: BlockingCall<Vec<((String, String), bool)>>,
    /// Pairs of ids, the lesser first.
    links: BTreeSet<(String, String)>,
    /// In the order of their indexes.
    pub cards: Vec<Card>,
    /// The indexes at which a card has never said which it is, with the cause.
    pub nameless: BTreeMap<u32, String>,
}

impl Survey {
    pub fn new(path: Option<PathBuf>, timeout: Duration) -> Self {
        Self { path, timeout, ..Self::default() }
    }

    /// Looks again, and gives the number of cards. Each of its three steps takes the timeout at most.
    pub fn round(&mut self) -> Result<u32, Outage> {
        let (library, count) = self.count().inspect_err(|_| {
            for card in &mut self.cards {
                card.fault = Some("NVML is failing".to_owned());
            }
        })?;
        self.probe(&library, count);
        self.trace_links(library);
        Ok(count)
    }

    pub fn linked(&self, one: &str, other: &str) -> bool {
        self.links.contains(&(one.min(other).to_owned(), one.max(other).to_owned()))
    }

    /// Whether each card's index is surely its number in CUDA under `CUDA_DEVICE_ORDER=PCI_BUS_ID`.
    ///
    /// CUDA skips a card that it cannot open and numbers a split one by its instances, and NVML promises no order.
    pub fn is_in_pci_order(&self) -> bool {
        let is_plain = |(card, index): (&Card, u32)| {
            card.index == index && card.fault.is_none() && card.shape.instances.is_none()
        };
        let ascends = |one: &Card, next: &Card| {
            one.shape.pci_address.is_some() && one.shape.pci_address < next.shape.pci_address
        };
        self.cards.len() == self.probes.len()
            && self.cards.iter().zip(0..).all(is_plain)
            && self.cards.is_sorted_by(ascends)
    }

    /// Tries to load the library until that works, since a driver may come up after the agent.
    fn count(&mut self) -> Result<(Arc<Library>, u32), Outage> {
        let (library, path) = (self.library.get().cloned(), self.path.clone());
        self.census.start(move || {
            let library = library.map_or_else(|| Library::open(path.as_deref()).map(Arc::new), Ok)?;
            let count = library.count();
            Ok((library, count))
        });
        let (library, count) = self.census.finish(self.deadline()).value().ok_or(Outage::Silent)??;
        self.library.get_or_init(|| library.clone());
        Ok((library, count?.min(MAX_GPUS as u32)))
    }

    fn probe(&mut self, library: &Arc<Library>, count: u32) {
        self.probes.resize_with(count as usize, BlockingCall::default);
        for (index, blocking_call) in (0..).zip(&mut self.probes) {
            let library = library.clone();
            blocking_call.start(move || library.probe(index));
        }
        let deadline = self.deadline();
        let mut known: BTreeMap<_, _> = self.cards.drain(..).map(|card| (card.id.clone(), card)).collect();
        self.nameless.clear();
        for (index, blocking_call) in (0..).zip(&mut self.probes) {
            let probe = match blocking_call.finish(deadline) {
                Answer::InTime(probe) => probe,
                // A card that is always slow would otherwise come and go.
                Answer::Late(Ok(probe)) => Ok(Probe { fault: Some(NO_ANSWER.to_owned()), ..probe }),
                Answer::Late(Err(_)) | Answer::None => Err(NO_ANSWER.to_owned()),
            };
            match probe {
                // Indexes can shift in the middle of a round.
                Ok(probe) if self.cards.iter().any(|card| card.id == probe.id) => {}
                Ok(probe) => {
                    let last = known.remove(&probe.id).unwrap_or_default();
                    let mut card = Card { id: probe.id.clone(), index, ..last };
                    card.learn(probe);
                    self.cards.push(card);
                }
                Err(cause) => _ = self.nameless.insert(index, cause),
            }
        }
        // A card that was not seen has failed if something is still in its place, and is gone if not.
        for card in known.into_values() {
            if let Some(cause) = self.nameless.remove(&card.index) {
                self.cards.push(Card { fault: Some(cause), ..card });
            }
        }
        self.cards.sort_by_key(|card| card.index);
    }

    /// Asks only about sound, whole cards. The others keep the links that they had.
    fn trace_links(&mut self, library: Arc<Library>) {
        let sound = self.cards.iter().filter(|card| card.fault.is_none() && card.shape.instances.is_none());
        let sound: Vec<_> = sound.map(|card| (card.index, card.id.clone())).collect();
        self.wiring.start(move || library.links(&sound));
        for (pair, linked) in self.wiring.finish(self.deadline()).value().unwrap_or_default() {
            if linked {
                self.links.insert(pair);
            } else {
                self.links.remove(&pair);
            }
        }
    }

    fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }
}
