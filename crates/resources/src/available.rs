//! One node's ledger: its capacity less its live grants.

use std::sync::Arc;

use crate::Amount::Cpu;
use crate::card::{self, Card};
use crate::links::Links;
use crate::{
    Amount, Amounts, Bytes, Count, Demand, GpuAmount, GpuDevice, GpuMillis, GpuRequest, Name, NameMap,
    NodeCapacity, ResourceAllocated, Stock,
};

/// An operation that would break conservation. It changed nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum ArithmeticError {
    #[error("the node does not have that much free")]
    NotAvailable,
    #[error("the node has not granted that much, so releasing it would invent capacity")]
    NotGranted,
}

/// What is left of a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResourceAvailable {
    pub amounts: Amounts<Stock<u64>>,
    /// In step with the capacity's devices; then the missing cards that grants still name, by id.
    gpu: Vec<Card>,
    /// Those of the capacity, and those that it dropped while they are granted.
    resources: NameMap<Stock<Count>>,
    links: Option<Links>,
    placements: u32,
    exclusive: bool,
    capacity: Arc<NodeCapacity>,
}

impl ResourceAvailable {
    /// A node with no grants.
    pub fn new(capacity: Arc<NodeCapacity>) -> Self {
        Self {
            amounts: Amounts::from_fn(|amount| Stock::new(capacity.amounts[amount])),
            gpu: capacity.gpus.iter().map(Card::new).collect(),
            resources: capacity.resources.map(|&count| Stock::new(count)),
            links: Links::of(&capacity.gpus),
            placements: 0,
            exclusive: false,
            capacity,
        }
    }

    pub fn capacity(&self) -> &Arc<NodeCapacity> {
        &self.capacity
    }

    pub fn free(&self, amount: Amount) -> u64 {
        self.amounts[amount].free()
    }

    pub fn cpu(&self) -> Stock<u64> {
        self.amounts[Cpu]
    }

    pub fn memory(&self) -> Stock<u64> {
        self.amounts[Amount::Memory]
    }

    pub fn gpu(&self) -> &[Card] {
        &self.gpu
    }

    pub fn image(&self) -> &[Name] {
        &self.capacity.images
    }

    pub fn resources(&self) -> &NameMap<Stock<Count>> {
        &self.resources
    }

    pub fn resource(&self, name: &str) -> Stock<Count> {
        self.resources.get(name).copied().unwrap_or_default()
    }

    pub fn is_idle(&self) -> bool {
        self.placements == 0
    }

    /// Whether it can be granted whole: it has no grants, and no process uses a card without one.
    pub fn is_vacant(&self) -> bool {
        self.is_idle() && !self.gpu.iter().any(Card::is_withheld)
    }

    pub fn is_held_exclusively(&self) -> bool {
        self.exclusive
    }

    /// The free GPU slots: one for an idle card, or one for each client that a shared card can still take.
    pub fn num_gpu(&self) -> u64 {
        self.gpu.iter().map(Card::slots).sum()
    }

    /// Each card that has free slots, with their number.
    pub fn gpu_with_multiplicities(&self) -> impl Iterator<Item = (&Name, u64)> {
        self.gpu.iter().map(|card| (&card.id, card.slots())).filter(|&(_, slots)| slots > 0)
    }

    /// The most that the node can give towards `request`, in the unit of its amount.
    pub fn gpu_on_offer(&self, request: &GpuRequest) -> u64 {
        let cards = self.gpu.iter().zip(&self.capacity.gpus);
        let cards = cards.filter(|(_, device)| request.accepts_model(device)).map(|(card, _)| card);
        let most = match request.amount {
            GpuAmount::Cards { .. } => {
                Some(cards.filter_map(|card| card.price(request.amount)).count() as u64)
            }
            GpuAmount::Fraction(_) => cards.map(|card| card.spare_millis().0).max(),
            GpuAmount::Shares(_) => cards.map(Card::spare_shares).max(),
            GpuAmount::Memory(_) => cards.map(|card| card.spare_memory().0).max(),
        };
        most.unwrap_or(0)
    }

    /// Whether the least that `demand` accepts is free here, and the node is of the kind that it asks for.
    pub fn can_fulfill(&self, demand: &Demand) -> bool {
        self.has_room_for(demand) && self.is_of_kind(demand)
    }

    /// The same, for a node that is known to be of that kind.
    pub fn has_room_for(&self, demand: &Demand) -> bool {
        self.has_free(&demand.amounts, &demand.resources, demand.exclusive)
            && (!demand.exclusive || self.is_vacant())
            && demand.gpu.as_ref().is_none_or(|gpu| {
                let cards = if let GpuAmount::Cards { count, .. } = gpu.amount { count } else { 1 };
                card::eligible(&self.gpu, &self.capacity.gpus, gpu).count() as u64 >= cards
            })
    }

    /// How many processes that each need `demand` fit here.
    pub fn room_for(&self, demand: &Demand) -> u64 {
        if !self.can_fulfill(demand) {
            return 0;
        }
        let amounts = demand.amounts.iter().map(|(amount, &need)| (self.free(amount), need));
        let named = demand.resources.iter().map(|(name, count)| (self.resource(name).free().0, count.0));
        let gpus = demand.gpu.iter().map(|gpu| match gpu.amount {
            GpuAmount::Cards { count, .. } => (self.gpu_on_offer(gpu), count),
            _ => (1, 1),
        });
        let each = amounts.chain(named).chain(gpus);
        each.filter_map(|(free, need)| free.checked_div(need)).min().unwrap_or(u64::MAX)
    }

    /// How much more a holder of a part of this card can take of it.
    pub fn growth_on_card(&self, id: &str) -> GpuMillis {
        self.gpu.iter().find(|card| card.id == id).map_or(GpuMillis(0), Card::growth)
    }

    /// The cards that could serve `request` but for their intruders.
    pub fn withheld<'a>(&'a self, request: &'a GpuRequest) -> impl Iterator<Item = &'a GpuDevice> {
        let cards = self.gpu.iter().zip(&self.capacity.gpus);
        cards
            .filter(|(card, device)| card.withholds(request.amount) && request.accepts_model(device))
            .map(|(_, device)| device)
    }

    fn is_of_kind(&self, demand: &Demand) -> bool {
        (demand.min_performance.0 == 0 || self.capacity.performance >= demand.min_performance)
            && demand.image.as_ref().is_none_or(|image| self.capacity.has_image(image))
            && demand.evaluator.as_ref().is_none_or(|image| self.capacity.evaluator_images.contains(image))
            && demand.selector.as_ref().is_none_or(|selector| selector.matches(&self.capacity))
    }

    /// Whether these very amounts and devices are free here.
    pub fn can_fulfill_allocated(&self, allocated: &ResourceAllocated) -> bool {
        self.has_free(&allocated.amounts, &allocated.resources, allocated.exclusive)
            && allocated.image.as_ref().is_none_or(|image| self.capacity.has_image(image))
            && self.each_card(allocated, Card::can_give)
    }

    fn has_free(&self, amounts: &Amounts, resources: &NameMap<Count>, exclusive: bool) -> bool {
        amounts.iter().all(|(amount, &need)| need <= self.free(amount))
            && !self.exclusive
            && (!exclusive || self.is_idle())
            && resources.iter().all(|(name, &count)| count <= self.resource(name).free())
    }

    /// Whether `allocated` names distinct cards of this node that each pass `test`.
    fn each_card(
        &self,
        allocated: &ResourceAllocated,
        test: impl Fn(&Card, &crate::GpuAllocated) -> bool,
    ) -> bool {
        allocated.gpus.iter().enumerate().all(|(at, gpu)| {
            allocated.gpus[..at].iter().all(|earlier| earlier.id != gpu.id)
                && self.gpu.iter().any(|card| card.id == gpu.id && test(card, gpu))
        })
    }

    /// What `demand` would take with the least CPU of its range.
    pub fn minimum(&self, demand: &Demand) -> Option<ResourceAllocated> {
        self.quote(demand, demand.amounts[Cpu]).filter(|_| self.is_of_kind(demand))
    }

    /// What `demand` would take with as much of its CPU range as is free.
    pub fn maximum(&self, demand: &Demand) -> Option<ResourceAllocated> {
        self.maximum_of_room(demand).filter(|_| self.is_of_kind(demand))
    }

    /// The same, for a node that is known to be of the kind that it asks for.
    pub fn maximum_of_room(&self, demand: &Demand) -> Option<ResourceAllocated> {
        self.quote(demand, demand.most_cpu().min(self.free(Cpu)))
    }

    fn quote(&self, demand: &Demand, cpu: u64) -> Option<ResourceAllocated> {
        if !self.has_room_for(demand) {
            return None;
        }
        let image = demand.image.clone().map(Box::new);
        if demand.exclusive {
            return Some(ResourceAllocated { image, exclusive: true, ..self.all() });
        }
        let gpus = match &demand.gpu {
            Some(gpu) => card::choose(&self.gpu, &self.capacity.gpus, self.links.as_ref(), gpu)?,
            None => Box::default(),
        };
        Some(ResourceAllocated {
            amounts: demand.amounts.with(Cpu, cpu),
            gpus,
            resources: demand.resources.clone(),
            image,
            ..self.nothing()
        })
    }

    fn nothing(&self) -> ResourceAllocated {
        let (node, address) = (self.capacity.name.clone(), self.capacity.address.clone());
        ResourceAllocated { node, address, processes: 1, ..ResourceAllocated::default() }
    }

    /// Everything that can still be granted, as an allocation.
    pub fn all(&self) -> ResourceAllocated {
        if self.exclusive {
            return self.nothing();
        }
        let gpus = self.gpu.iter().zip(&self.capacity.gpus).filter_map(|(card, device)| {
            let spare = Some(card.spare_millis()).filter(|millis| millis.0 > 0);
            card.grant(device, GpuAmount::Cards { count: 1, min_memory: Bytes(0) })
                .or_else(|| card.grant(device, GpuAmount::Fraction(spare?)))
        });
        let resources = self.resources.iter().map(|(name, stock)| (name.clone(), stock.free()));
        ResourceAllocated {
            amounts: Amounts::from_fn(|amount| self.free(amount)),
            gpus: gpus.collect(),
            resources: resources.filter(|(_, count)| count.0 > 0).collect(),
            ..self.nothing()
        }
    }

    /// Takes exactly `allocated`.
    pub fn subtract(&mut self, allocated: &ResourceAllocated) -> Result<(), ArithmeticError> {
        if !self.can_fulfill_allocated(allocated) {
            return Err(ArithmeticError::NotAvailable);
        }
        self.restore(allocated);
        Ok(())
    }

    /// Takes the [`maximum`](Self::maximum) of `demand`, and says what that was.
    pub fn subtract_request(&mut self, demand: &Demand) -> Result<ResourceAllocated, ArithmeticError> {
        let allocated = self.maximum(demand).ok_or(ArithmeticError::NotAvailable)?;
        self.subtract(&allocated).map(|()| allocated)
    }

    /// Takes [`all`](Self::all), and says what that was.
    pub fn subtract_all(&mut self) -> Result<ResourceAllocated, ArithmeticError> {
        let allocated = self.all();
        self.subtract(&allocated).map(|()| allocated)
    }

    /// Counts a grant that was made earlier, perhaps of a larger capacity. It may leave a deficit.
    pub fn restore(&mut self, allocated: &ResourceAllocated) {
        self.amounts.iter_mut().for_each(|(amount, stock)| stock.take(allocated.amounts[amount]));
        for gpu in &allocated.gpus {
            let card = self.card_entry(&gpu.id);
            card.millis.take(gpu.millis);
            card.clients += gpu.slots;
        }
        for (name, &count) in allocated.resources.iter() {
            self.resource_entry(name).take(count);
        }
        self.placements += 1;
        self.exclusive |= allocated.exclusive;
    }

    /// The inverse of [`subtract`](Self::subtract). It refuses what was not granted.
    pub fn add_back(&mut self, allocated: &ResourceAllocated) -> Result<(), ArithmeticError> {
        let granted = !self.is_idle()
            && allocated.exclusive == self.exclusive
            && self.amounts.iter().all(|(amount, stock)| allocated.amounts[amount] <= stock.granted())
            && allocated.resources.iter().all(|(name, &count)| count <= self.resource(name).granted())
            && self.each_card(allocated, |card, gpu| {
                gpu.millis <= card.millis.granted() && gpu.slots <= card.clients
            });
        if !granted {
            return Err(ArithmeticError::NotGranted);
        }
        self.amounts.iter_mut().for_each(|(amount, stock)| stock.put_back(allocated.amounts[amount]));
        for gpu in &allocated.gpus {
            let card = self.card_entry(&gpu.id);
            card.millis.put_back(gpu.millis);
            card.clients -= gpu.slots;
        }
        for (name, &count) in allocated.resources.iter() {
            self.resource_entry(name).put_back(count);
        }
        self.placements -= 1;
        self.exclusive = false;
        let has_dropped = self.gpu.last().is_some_and(Card::is_missing)
            || self.resources.iter().any(|(_, stock)| *stock == Stock::default());
        if has_dropped {
            // Forgets the cards and resources that the node dropped and that are now paid off.
            self.resize(self.capacity.clone());
        }
        Ok(())
    }

    /// Changes the capacity under the live grants.
    pub fn resize(&mut self, capacity: Arc<NodeCapacity>) {
        let old = std::mem::replace(self, Self::new(capacity));
        self.amounts.iter_mut().for_each(|(amount, stock)| stock.take(old.amounts[amount].granted()));
        for held in old.gpu.iter().filter(|card| card.clients > 0) {
            let card = self.card_entry(&held.id);
            card.millis.take(held.millis.granted());
            card.clients = held.clients;
        }
        for (name, held) in old.resources.iter().filter(|(_, stock)| stock.granted().0 > 0) {
            self.resource_entry(name).take(held.granted());
        }
        (self.placements, self.exclusive) = (old.placements, old.exclusive);
    }

    fn card_entry(&mut self, id: &Name) -> &mut Card {
        let at = self.gpu.iter().position(|card| card.id == *id).unwrap_or_else(|| {
            let at = self.gpu.partition_point(|card| !card.is_missing() || card.id < *id);
            self.gpu.insert(at, Card::missing(id.clone()));
            at
        });
        &mut self.gpu[at]
    }

    fn resource_entry(&mut self, name: &Name) -> &mut Stock<Count> {
        if self.resources.get(name).is_none() {
            let known = self.resources.iter().map(|(name, &stock)| (name.clone(), stock));
            self.resources = known.chain([(name.clone(), Stock::default())]).collect();
        }
        self.resources.get_mut(name).expect("it was just added")
    }
}
