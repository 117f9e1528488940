//! Everything that placement knows of the nodes without visiting them.

mod ladder;
mod postings;

use std::borrow::Cow;

use allotment_resources::{
    Amount, Amounts, Card, Demand, GpuAmount, Name, NodeCapacity, ResourceAllocated, ResourceAvailable,
};
use fixedbitset::FixedBitSet;
use foldhash::HashMap;
pub(crate) use ladder::Ladder;
use ladder::NOBODY;
use postings::Postings;
use smallvec::SmallVec;

use crate::records::NodeId;
use crate::{MAX_RESOURCE_NAMES, Node, NodeRecord, NodeState, RejectionKind};

// The steps of the ladders, chosen so that round amounts lie on rungs.
const EIGHTH: u64 = 125;
const SIZE_STEP: u64 = 128 << 20;
const SPEED_STEP: u64 = 25;

static NO_LADDER: Ladder = Ladder::new(1);

/// A number that grants change on a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Measure {
    Amount(Amount),
    Cards(CardMeasure),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CardMeasure {
    Idle,
    /// This and the next two are the most that any one card can give.
    Millis,
    Shares,
    Memory,
    /// Like `Millis`, of the cards that are in use.
    PartUsed,
    /// How many there are of which intruders keep some from being granted.
    Withheld,
}

impl Measure {
    pub const CPU: Self = Self::Amount(Amount::Cpu);
    pub const IDLE_CARDS: Self = Self::Cards(CardMeasure::Idle);

    pub fn of(self, available: &ResourceAvailable) -> u64 {
        match self {
            Self::Amount(amount) => available.free(amount),
            Self::Cards(measure) => measure.of(available.gpu()),
        }
    }
}

impl CardMeasure {
    /// In order, each with the step of its ladder.
    const ALL: [(Self, u64); 6] = [
        (Self::Idle, 1),
        (Self::Millis, EIGHTH),
        (Self::Shares, 1),
        (Self::Memory, SIZE_STEP),
        (Self::PartUsed, EIGHTH),
        (Self::Withheld, 1),
    ];

    #[inline]
    fn of(self, cards: &[Card]) -> u64 {
        let most = |of: fn(&Card) -> u64| cards.iter().map(of).max().unwrap_or(0);
        match self {
            Self::Idle => cards.iter().filter(|card| card.is_idle()).count() as u64,
            Self::Millis => most(|card| card.spare_millis().0),
            Self::Shares => most(Card::spare_shares),
            Self::Memory => most(|card| card.spare_memory().0),
            Self::PartUsed => most(|card| if card.clients > 0 { card.spare_millis().0 } else { 0 }),
            Self::Withheld => cards.iter().filter(|card| card.is_withheld()).count() as u64,
        }
    }
}

/// A ladder for each [`Measure`] and each named resource.
#[derive(Debug, PartialEq)]
pub(crate) struct Ladders {
    amounts: Amounts<Ladder>,
    cards: [Ladder; CardMeasure::ALL.len()],
    resources: HashMap<Name, Ladder>,
}

impl Default for Ladders {
    fn default() -> Self {
        Self {
            amounts: Amounts::from_fn(|amount| Ladder::new(amount.step())),
            cards: CardMeasure::ALL.map(|(_, step)| Ladder::new(step)),
            resources: HashMap::default(),
        }
    }
}

impl std::ops::Index<Measure> for Ladders {
    type Output = Ladder;

    fn index(&self, measure: Measure) -> &Ladder {
        match measure {
            Measure::Amount(amount) => &self.amounts[amount],
            Measure::Cards(measure) => &self.cards[measure as usize],
        }
    }
}

impl Ladders {
    pub fn resource(&self, name: &Name) -> &Ladder {
        self.resources.get(name).unwrap_or(&NO_LADDER)
    }

    /// What a process needs of each ladder. `None` if it asks for more than quantities and a selector.
    pub fn needs_of(&self, demand: &Demand) -> Option<SmallVec<[(&Ladder, u64); 4]>> {
        let Demand { amounts, resources, gpu, image: None, evaluator: None, exclusive: false, .. } = demand
        else {
            return None;
        };
        let cards = match gpu.as_ref().map(|gpu| (gpu.amount, gpu.takes_any_card())) {
            None => 0,
            Some((GpuAmount::Cards { count, .. }, true)) => count,
            Some(_) => return None,
        };
        let amounts = amounts.iter().map(|(amount, &need)| (&self.amounts[amount], need));
        let named = resources.iter().map(|(name, count)| (self.resource(name), count.0));
        let needs = amounts.chain(named).chain([(&self[Measure::IDLE_CARDS], cards)]);
        (demand.min_performance.0 == 0).then(|| needs.filter(|&(_, need)| need > 0).collect())
    }

    fn set(&mut self, id: NodeId, available: &ResourceAvailable) {
        self.amounts.iter_mut().for_each(|(amount, ladder)| ladder.set(id, available.free(amount)));
        self.set_cards(id, available.gpu());
        for (name, _) in available.capacity().resources.iter() {
            let ladder = self.resources.entry(name.clone()).or_insert_with(|| Ladder::new(1));
            ladder.set(id, available.resource(name).free().0);
        }
    }

    fn set_cards(&mut self, id: NodeId, cards: &[Card]) {
        for (ladder, (measure, _)) in self.cards.iter_mut().zip(CardMeasure::ALL) {
            ladder.set(id, measure.of(cards));
        }
    }

    fn clear(&mut self, id: NodeId, capacity: &NodeCapacity) {
        self.amounts.iter_mut().for_each(|(_, ladder)| ladder.set(id, 0));
        self.set_cards(id, &[]);
        for (name, _) in capacity.resources.iter() {
            self.resources.entry(name.clone()).and_modify(|ladder| ladder.set(id, 0));
        }
    }
}

/// A set of nodes with one property.
#[derive(Debug, Default)]
pub(crate) struct Flag(FixedBitSet);

impl Flag {
    fn set(&mut self, id: NodeId, holds: bool) {
        self.0.grow(id.at() + 1);
        self.0.set(id.at(), holds);
    }
}

impl std::ops::Deref for Flag {
    type Target = FixedBitSet;

    fn deref(&self) -> &FixedBitSet {
        &self.0
    }
}

impl PartialEq for Flag {
    fn eq(&self, other: &Self) -> bool {
        self.0.ones().eq(other.0.ones())
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Index {
    pub free: Ladders,
    /// What the nodes would offer if they were empty.
    pub total: Ladders,
    pub performance: Ladder,
    pub card_memory: Ladder,
    pub all: Flag,
    pub ready: Flag,
    pub undrained: Flag,
    /// Both of those.
    pub usable: Flag,
    pub not_held: Flag,
    /// With no grants and no intruders.
    pub idle: Flag,
    pub without_gpus: Flag,
    label_keys: Postings,
    label_values: HashMap<Name, Postings>,
    images: Postings,
    evaluators: Postings,
    boots: Postings,
    /// In lower case.
    models: Postings,
    /// How many cards there are of each.
    model_cards: HashMap<Name, u64>,
    /// How many nodes list each named resource.
    resource_names: HashMap<Name, usize>,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            free: Ladders::default(),
            total: Ladders::default(),
            performance: Ladder::new(SPEED_STEP),
            card_memory: Ladder::new(SIZE_STEP),
            all: Flag::default(),
            ready: Flag::default(),
            undrained: Flag::default(),
            not_held: Flag::default(),
            usable: Flag::default(),
            idle: Flag::default(),
            without_gpus: Flag::default(),
            label_keys: Postings::default(),
            label_values: HashMap::default(),
            images: Postings::default(),
            evaluators: Postings::default(),
            boots: Postings::default(),
            models: Postings::default(),
            model_cards: HashMap::default(),
            resource_names: HashMap::default(),
        }
    }
}

impl Index {
    pub fn has_room_for(&self, capacity: &NodeCapacity) -> bool {
        let new = capacity.resources.iter().filter(|(name, _)| !self.resource_names.contains_key(*name));
        self.resource_names.len() + new.count() <= MAX_RESOURCE_NAMES
    }

    /// All but what is free on it, which [`update_all_free`](Self::update_all_free) adds.
    pub fn insert(&mut self, id: NodeId, node: &Node) {
        let capacity = &node.record.capacity;
        let empty = node.offer(RejectionKind::Never);
        self.total.set(id, &empty);
        self.performance.set(id, capacity.performance.0);
        self.card_memory.set(id, empty.gpu().iter().map(|card| card.memory().0).max().unwrap_or(0));
        self.all.set(id, true);
        self.without_gpus.set(id, capacity.gpus.is_empty());
        self.post(id, &node.record, Postings::insert);
        for gpu in &capacity.gpus {
            *self.model_cards.entry(Self::model_key(&gpu.model)).or_default() += 1;
        }
        for (name, _) in capacity.resources.iter() {
            *self.resource_names.entry(name.clone()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, id: NodeId, node: &Node) {
        let capacity = &node.record.capacity;
        self.free.clear(id, capacity);
        self.total.clear(id, capacity);
        self.performance.set(id, 0);
        self.card_memory.set(id, 0);
        let Self { all, ready, undrained, not_held, usable, idle, without_gpus, .. } = self;
        [all, ready, undrained, not_held, usable, idle, without_gpus]
            .into_iter()
            .for_each(|flag| flag.set(id, false));
        self.post(id, &node.record, Postings::remove);
        for model in capacity.gpus.iter().map(|gpu| Self::model_key(&gpu.model)) {
            if *self.model_cards.entry(model.clone()).and_modify(|cards| *cards -= 1).or_default() == 0 {
                self.model_cards.remove(&model);
            }
        }
        for (name, _) in capacity.resources.iter() {
            if *self.resource_names.entry(name.clone()).and_modify(|nodes| *nodes -= 1).or_default() == 0 {
                self.resource_names.remove(name);
                self.free.resources.remove(name);
                self.total.resources.remove(name);
            }
        }
    }

    fn post(&mut self, id: NodeId, record: &NodeRecord, change: fn(&mut Postings, &Name, NodeId)) {
        let capacity = &record.capacity;
        if !record.agent.boot_id.is_empty() {
            change(&mut self.boots, &record.agent.boot_id, id);
        }
        for (key, value) in capacity.labels.iter() {
            change(&mut self.label_keys, key, id);
            let values = self.label_values.entry(key.clone()).or_default();
            change(values, value, id);
            if values.is_empty() {
                self.label_values.remove(key);
            }
        }
        capacity.images.iter().for_each(|image| change(&mut self.images, image, id));
        capacity.evaluator_images.iter().for_each(|image| change(&mut self.evaluators, image, id));
        capacity.gpus.iter().for_each(|gpu| change(&mut self.models, &Self::model_key(&gpu.model), id));
    }

    pub fn update_flags(&mut self, id: NodeId, node: &Node) {
        let ready = node.record.state == NodeState::Ready;
        let undrained = node.record.drained.is_none();
        let not_held = !node.available.is_held_exclusively();
        self.ready.set(id, ready);
        self.undrained.set(id, undrained);
        self.not_held.set(id, not_held);
        self.usable.set(id, ready && undrained);
        self.idle.set(id, node.available.is_vacant());
    }

    pub fn update_all_free(&mut self, id: NodeId, node: &Node) {
        self.free.set(id, &node.available);
        self.update_flags(id, node);
    }

    /// Follows a grant or a release. It leaves alone what `changed` has none of, as each ladder that
    /// it reads costs a cache miss in a large cluster.
    pub fn update_free(&mut self, id: NodeId, node: &Node, changed: &ResourceAllocated) {
        let (free, available) = (&mut self.free, &node.available);
        for (amount, ladder) in free.amounts.iter_mut().filter(|(amount, _)| changed.amounts[*amount] > 0) {
            ladder.set(id, available.free(amount));
        }
        if !changed.gpus.is_empty() {
            free.set_cards(id, available.gpu());
        }
        for (name, _) in changed.resources.iter() {
            if let Some(ladder) = free.resources.get_mut(name) {
                ladder.set(id, available.resource(name).free().0);
            }
        }
        self.idle.set(id, available.is_vacant());
        if changed.exclusive {
            self.update_flags(id, node);
        }
    }

    /// For [`update_free`](Self::update_free).
    pub fn prefetch(&self, id: NodeId, changed: &ResourceAllocated) {
        let ladders = self.free.amounts.iter().filter(|(amount, _)| changed.amounts[*amount] > 0);
        ladders.for_each(|(_, ladder)| ladder.prefetch(id));
        if !changed.gpus.is_empty() {
            self.free.cards.iter().for_each(|ladder| ladder.prefetch(id));
        }
    }

    /// The next step, for a release.
    pub fn prefetch_rungs(&self, id: NodeId, freed: &ResourceAllocated) {
        /// The rungs of fewer stay in the cache.
        const MANY_NODES: usize = 8192;
        let ladders = self
            .free
            .amounts
            .iter()
            .filter(|(amount, _)| self.all.len() > MANY_NODES && freed.amounts[*amount] > 0);
        ladders.for_each(|(amount, ladder)| ladder.prefetch_rungs(id, freed.amounts[amount]));
    }

    pub fn with_label(&self, key: &Name) -> Cow<'_, FixedBitSet> {
        self.label_keys.any_of(std::slice::from_ref(key))
    }

    pub fn with_label_value(&self, key: &Name, values: &[Name]) -> Cow<'_, FixedBitSet> {
        self.label_values.get(key).map_or(Cow::Borrowed(&NOBODY), |postings| postings.any_of(values))
    }

    pub fn with_image(&self, image: &Name) -> Cow<'_, FixedBitSet> {
        self.images.any_of(std::slice::from_ref(image))
    }

    pub fn with_evaluator(&self, image: &Name) -> Cow<'_, FixedBitSet> {
        self.evaluators.any_of(std::slice::from_ref(image))
    }

    /// Those that some node maps, in no order.
    pub fn evaluator_images(&self) -> impl Iterator<Item = &Name> {
        self.evaluators.names()
    }

    pub fn in_boot(&self, boot_id: &Name) -> Cow<'_, FixedBitSet> {
        self.boots.any_of(std::slice::from_ref(boot_id))
    }

    pub fn with_model(&self, models: &[Name]) -> Cow<'_, FixedBitSet> {
        self.models.any_of(&models.iter().map(Self::model_key).collect::<Vec<_>>())
    }

    /// Models compare in any letter case.
    pub fn model_key(model: &Name) -> Name {
        smol_str::StrExt::to_ascii_lowercase_smolstr(model.as_str())
    }

    pub fn cards(&self) -> u64 {
        self.model_cards.values().sum()
    }

    pub fn cards_of(&self, model_key: &Name) -> u64 {
        self.model_cards.get(model_key).copied().unwrap_or(0)
    }
}
