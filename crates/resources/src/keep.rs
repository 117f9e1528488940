//! What must stay free on a node now, for some placements to fit there later.

use crate::{
    Amounts, Card, Count, GpuAllocated, GpuMillis, Quantity, ResourceAllocated, ResourceAvailable, Stock,
};

impl ResourceAvailable {
    /// `then` is this node after some grants have ended, and perhaps others have begun. The result is `wanted`, less
    /// what that frees.
    pub fn must_keep(&self, then: &Self, wanted: &[ResourceAllocated]) -> ResourceAllocated {
        fn unfreed<Q: Quantity>(now: Stock<Q>, then: Stock<Q>, wanted: impl Iterator<Item = Q>) -> Q {
            let wanted: u64 = wanted.map(Q::units).sum();
            let more = wanted.saturating_add(then.granted().units()).saturating_sub(now.granted().units());
            Q::new(if wanted == 0 { 0 } else { more })
        }
        let all = || wanted.iter();
        let resources = all().flat_map(|it| it.resources.iter()).map(|(name, _)| {
            let counts = all().filter_map(|it| it.resources.get(name).copied());
            (name.clone(), unfreed::<Count>(self.resource(name), then.resource(name), counts))
        });
        let gpus = self.cards_for(then, wanted).into_iter().filter_map(|gpu| {
            let [now, then] = [self, then].map(|node| node.card(&gpu.id));
            let (now, then) = now.zip(then)?;
            let millis = unfreed::<GpuMillis>(now.millis, then.millis, std::iter::once(gpu.millis));
            let slots = (gpu.slots + then.clients).saturating_sub(now.clients);
            (millis.0 > 0 || slots > 0).then_some(GpuAllocated { millis, slots, ..gpu })
        });
        ResourceAllocated {
            node: self.capacity().name.clone(),
            amounts: Amounts::from_fn(|at| {
                unfreed(self.amounts[at], then.amounts[at], all().map(|it| it.amounts[at]))
            }),
            gpus: gpus.collect(),
            resources: resources.filter(|(_, count)| count.0 > 0).collect(),
            ..ResourceAllocated::default()
        }
    }

    fn card(&self, id: &str) -> Option<&Card> {
        self.gpu().iter().find(|card| card.id == id)
    }

    /// The wanted cards, each once. A whole one gives way to a like one that is better to count on: first one
    /// that is freed by then, which leaves the idle ones to others, and next one that is idle already.
    fn cards_for(&self, then: &Self, wanted: &[ResourceAllocated]) -> Vec<GpuAllocated> {
        let mut cards: Vec<GpuAllocated> = Vec::new();
        for gpu in wanted.iter().flat_map(|it| &it.gpus) {
            match cards.iter_mut().find(|card| card.id == gpu.id) {
                Some(card) => {
                    (card.millis.0, card.slots) = (card.millis.0 + gpu.millis.0, card.slots + gpu.slots)
                }
                None => cards.push(gpu.clone()),
            }
        }
        let is_idle = |node: &Self, id: &str| node.card(id).is_some_and(Card::is_idle);
        let rank = |id: &str| (!is_idle(then, id), is_idle(self, id));
        for at in 0..cards.len() {
            let Some(device) = self.capacity().gpu(&cards[at].id).filter(|_| cards[at].sharing.is_none())
            else {
                continue;
            };
            let like = self
                .capacity()
                .gpus
                .iter()
                .filter(|other| (&other.model, other.memory) == (&device.model, device.memory));
            let better = like.filter(|other| {
                rank(&other.id) < rank(&device.id) && cards.iter().all(|card| card.id != other.id)
            });
            if let Some(best) = better.min_by_key(|other| rank(&other.id)) {
                cards[at].id = best.id.clone();
            }
        }
        cards
    }
}

impl ResourceAllocated {
    /// Makes it at least as much of everything as `other`.
    pub fn cover(&mut self, other: &Self) {
        self.amounts.iter_mut().for_each(|(amount, ours)| *ours = other.amounts[amount].max(*ours));
        let most =
            |name| self.resources.get(name).max(other.resources.get(name)).copied().unwrap_or_default();
        let names = self.resources.iter().chain(other.resources.iter());
        self.resources = names.map(|(name, _)| (name.clone(), most(name))).collect();
        let mut gpus = self.gpus.to_vec();
        for theirs in &other.gpus {
            match gpus.iter_mut().find(|ours| ours.id == theirs.id) {
                Some(ours) => {
                    (ours.millis, ours.slots) = (ours.millis.max(theirs.millis), ours.slots.max(theirs.slots))
                }
                None => gpus.push(theirs.clone()),
            }
        }
        self.gpus = gpus.into();
    }
}
