//! One GPU's account, and the choice of cards for a request.

use crate::links::Links;
use crate::{Bytes, GpuAllocated, GpuAmount, GpuDevice, GpuMillis, GpuRequest, Name, Stock};

const CARD: u64 = GpuMillis::CARD.0;

/// What is granted of one GPU: 1000 thousandths, and a cap on clients.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Card {
    pub id: Name,
    /// Its capacity is zero once the node stops reporting it.
    pub millis: Stock<GpuMillis>,
    pub clients: u16,
    // The rest repeats the device, so that placement reads one cache line for a card.
    usable: bool,
    /// Whether it would be usable but for its intruders.
    intruded: bool,
    /// Zero when sharing is off.
    max_clients: u16,
    memory: Bytes,
}

impl Card {
    pub(crate) fn new(device: &GpuDevice) -> Self {
        Self {
            id: device.id.clone(),
            millis: Stock::new(GpuMillis::CARD),
            clients: 0,
            usable: !device.unhealthy && device.intruders.is_empty(),
            intruded: !device.unhealthy && !device.intruders.is_empty(),
            max_clients: device.sharing.map_or(0, |sharing| sharing.max_shared_clients_per_gpu),
            memory: device.memory,
        }
    }

    pub(crate) fn missing(id: Name) -> Self {
        let (millis, memory) = (Stock::default(), Bytes(0));
        Self { id, millis, clients: 0, usable: false, intruded: false, max_clients: 0, memory }
    }

    pub fn is_missing(&self) -> bool {
        self.millis.capacity.0 == 0
    }

    /// Whether it can be granted whole. What lies outside a booking is kept from its users without taking a slot.
    pub fn is_idle(&self) -> bool {
        self.usable && self.clients == 0 && self.millis.granted().0 == 0
    }

    /// Whether intruders keep some of it from being granted.
    pub fn is_withheld(&self) -> bool {
        self.intruded && self.millis.free().0 > 0
    }

    /// Whether it could give `amount` but for its intruders.
    pub(crate) fn withholds(&self, amount: GpuAmount) -> bool {
        self.intruded && Self { usable: true, ..self.clone() }.price(amount).is_some()
    }

    /// How much more the holder of a part can take, which needs no further slot.
    pub(crate) fn growth(&self) -> GpuMillis {
        if self.usable && self.max_clients > 0 { self.millis.free() } else { GpuMillis(0) }
    }

    /// Zero for a card that cannot be used.
    pub fn memory(&self) -> Bytes {
        if self.usable { self.memory } else { Bytes(0) }
    }

    fn free_slots(&self) -> u64 {
        if self.usable { self.max_clients.saturating_sub(self.clients).into() } else { 0 }
    }

    /// The largest fraction that it can grant.
    pub fn spare_millis(&self) -> GpuMillis {
        if self.free_slots() > 0 { self.millis.free() } else { GpuMillis(0) }
    }

    /// The most shares that it can grant: the greatest n with ⌊1000·n/m⌋ free, and n slots.
    pub fn spare_shares(&self) -> u64 {
        let by_millis = ((self.spare_millis().0 + 1) * u64::from(self.max_clients)).saturating_sub(1) / CARD;
        by_millis.min(self.free_slots())
    }

    /// The most memory that it can grant as a part.
    pub fn spare_memory(&self) -> Bytes {
        self.memory_of(self.spare_millis())
    }

    /// How many more grants it can take.
    pub fn slots(&self) -> u64 {
        if self.spare_millis().0 > 0 { self.free_slots() } else { self.is_idle().into() }
    }

    fn memory_of(&self, millis: GpuMillis) -> Bytes {
        Bytes(self.memory.0 * millis.0 / CARD)
    }

    /// The thousandths and slots that `amount` would take of this card, if it can give them.
    pub fn price(&self, amount: GpuAmount) -> Option<(GpuMillis, u16)> {
        match amount {
            GpuAmount::Cards { min_memory, .. } => {
                (self.is_idle() && self.memory >= min_memory).then_some((GpuMillis::CARD, 1))
            }
            GpuAmount::Fraction(millis) => (millis <= self.spare_millis()).then_some((millis, 1)),
            GpuAmount::Shares(n) => (n <= self.spare_shares())
                .then(|| (GpuMillis(CARD * n / u64::from(self.max_clients)), n as u16)),
            GpuAmount::Memory(bytes) => (bytes <= self.spare_memory())
                .then(|| (GpuMillis((bytes.0 * CARD).div_ceil(self.memory.0)), 1)),
        }
    }

    pub(crate) fn can_give(&self, gpu: &GpuAllocated) -> bool {
        match gpu.sharing {
            // A claim takes a card with its intruders.
            None => {
                (self.usable || self.intruded)
                    && self.clients == 0
                    && gpu.millis == GpuMillis::CARD
                    && gpu.slots == 1
            }
            Some(_) => {
                gpu.millis <= self.spare_millis() && (1..=self.free_slots()).contains(&gpu.slots.into())
            }
        }
    }

    pub(crate) fn grant(&self, device: &GpuDevice, amount: GpuAmount) -> Option<GpuAllocated> {
        let (millis, slots) = self.price(amount)?;
        let sharing = device.sharing.filter(|_| !matches!(amount, GpuAmount::Cards { .. }));
        Some(GpuAllocated {
            id: self.id.clone(),
            index: device.index,
            millis,
            slots,
            memory: match amount {
                GpuAmount::Shares(n) => Bytes(self.memory.0 * n / u64::from(self.max_clients)),
                _ => self.memory_of(millis),
            },
            sharing: sharing.map(|sharing| sharing.gpu_sharing_strategy),
        })
    }
}

/// The positions of the cards that could serve `request`. `cards` starts in step with `devices`.
pub(crate) fn eligible<'a>(
    cards: &'a [Card],
    devices: &'a [GpuDevice],
    request: &'a GpuRequest,
) -> impl Iterator<Item = usize> + 'a {
    (0..devices.len())
        .filter(|&at| cards[at].price(request.amount).is_some() && request.accepts_model(&devices[at]))
}

/// Picks the cards for `request`.
pub(crate) fn choose(
    cards: &[Card],
    devices: &[GpuDevice],
    links: Option<&Links>,
    request: &GpuRequest,
) -> Option<Box<[GpuAllocated]>> {
    let candidates = eligible(cards, devices, request);
    let grant = |at: usize| cards[at].grant(&devices[at], request.amount);
    let GpuAmount::Cards { count, .. } = request.amount else {
        // The fullest card that fits, which keeps idle ones whole.
        return Some(Box::new([grant(candidates.min_by_key(|&at| cards[at].millis.free())?)?]));
    };
    let mut candidates: Vec<usize> = candidates.collect();
    let count = usize::try_from(count).ok().filter(|&count| count <= candidates.len())?;
    // Cards that can be shared are the only ones that can serve a fraction, so they go last.
    candidates.sort_by_key(|&at| cards[at].max_clients > 0);
    if let Some(links) = links {
        links.keep_best(&mut candidates, count);
    }
    candidates.truncate(count);
    candidates.sort_unstable();
    candidates.into_iter().map(grant).collect()
}
