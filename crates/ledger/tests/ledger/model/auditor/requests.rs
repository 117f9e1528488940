//! *Once*, *Atomic*, *Complete* and *Explained*: the answer to a request, by brute force.

use std::sync::Arc;

use allotment_ledger::RejectionKind::{Never, NotNow};
use allotment_ledger::*;
use allotment_resources::*;

use super::fit::{self, Cards, Offer, needs};
use super::{Answer, Auditor};
use crate::keyed::Keyed;

impl Auditor {
    pub(super) fn check_request(
        &mut self,
        request: &Keyed,
        dry_run: bool,
        answer: &Answer,
        events: &[Event],
    ) {
        let changes: Vec<_> = events.iter().map(|event| event.change.clone()).collect();
        let mut expected_changes = Vec::new();
        if let Some(expected) = self.answer_without_placing(request, answer) {
            assert_eq!(*answer, expected, "Once, Bounded");
        } else if self.refuses_image(request, answer) || self.blames_companions(request, answer) {
            // Those two have judged it.
        } else if let (Need::Parts(set), Answer::Decision(Decision::Rejected(rejection))) =
            (&request.need, answer)
        {
            assert!(rejection.set.is_some() || !rejection.pools.is_empty(), "Explained: {rejection}");
            assert_eq!(
                (&rejection.pools, rejection.nodes),
                (&self.short_pools(request, rejection.kind), self.nodes.len())
            );
            self.check_set_rejection(set, !self.short_pools(request, Never).is_empty(), rejection);
        } else if self.fits(request, NotNow) {
            let Answer::Decision(Decision::Granted(allocation)) = answer else {
                panic!("Complete: it fits, and the answer is {answer:?}");
            };
            assert_eq!((allocation.details.borrowed, allocation.details.waited), (false, None));
            self.check_companions(request, allocation);
            self.beside_companions(allocation, |books| books.check_grant(request, allocation));
            assert_eq!(allocation.id, Self::id(if dry_run { 0 } else { self.last_number + 1 }));
            expected_changes.extend(
                (!dry_run).then(|| Change::Allocation(AllocationChange::Granted, allocation.clone())),
            );
        } else {
            let Answer::Decision(Decision::Rejected(rejection)) = answer else {
                panic!("Conserved: it does not fit, and the answer is {answer:?}");
            };
            self.check_rejection(request, rejection);
        }
        assert_eq!(changes, expected_changes, "Atomic: a grant is one event, and any other answer is none");
    }

    /// The last allocation that had the request's key, and whether the ledger must still know it in full, and
    /// at all. Each of the model's tenants is owed a quarter of `keep_keys`.
    pub(super) fn with_key(&self, request: &Keyed) -> Option<(&Arc<Allocation>, bool, bool)> {
        let is_it =
            |it: &Allocation| !it.key.is_empty() && (&it.tenant, &*it.key) == (&request.tenant, &request.key);
        let live = self.live.values().find(|it| is_it(it)).map(|it| (it, true, true));
        live.or_else(|| {
            let own = self.ended.iter().rev().filter(|(it, _)| it.tenant == request.tenant);
            let (later, (it, ended)) = own.enumerate().find(|(_, (it, _))| is_it(it))?;
            let in_full = (later as u64) < self.settings.keep_keys / 4;
            Some((it, in_full, in_full || self.now < ended + RETRY_WINDOW.as_millis() as u64))
        })
    }

    fn answer_without_placing(&self, request: &Keyed, answer: &Answer) -> Option<Answer> {
        let earlier = self.with_key(request).filter(|&(.., is_owed)| {
            use Error::{AlreadyEnded, KeyConflict, KeyUsed};
            is_owed || matches!(answer, Answer::Failed(AlreadyEnded { .. } | KeyConflict { .. } | KeyUsed(_)))
        });
        let Some((earlier, in_full, _)) = earlier else {
            let most = self.settings.max_allocations;
            let unknown = request.holder.as_ref().filter(|holder| !self.nodes.contains_key(&holder.node));
            let too_many = (self.live.len() as u64 >= most).then_some(Error::TooManyAllocations(most));
            return too_many
                .or(unknown.map(|holder| Error::UnknownNode(holder.node.clone())))
                .map(Answer::Failed);
        };
        let (key, id, fingerprint) = (request.key.clone(), earlier.id, earlier.key.fingerprint);
        Some(match self.live(id) {
            _ if !in_full && matches!(answer, Answer::Failed(Error::KeyUsed(_))) => {
                Answer::Failed(Error::KeyUsed(key))
            }
            _ if fingerprint != request.fingerprint => {
                Answer::Failed(Error::KeyConflict { key, id, fingerprint })
            }
            None => Answer::Failed(Error::AlreadyEnded { key, id }),
            Some(live) => Answer::Decision(Decision::Repeated(live.clone(), self.renewal(id, None))),
        })
    }

    pub(super) fn fits(&self, request: &ResourceRequest, kind: RejectionKind) -> bool {
        self.short_pools(request, kind).is_empty()
            && match &request.need {
                Need::NoNode => true,
                Need::Node(demand) => self.has_node(demand, kind),
                Need::Parts(set) => self.set_fits(set, kind),
            }
    }

    pub(super) fn has_node(&self, demand: &Demand, kind: RejectionKind) -> bool {
        let needs = needs(demand, kind);
        self.nodes.values().any(|node| Offer::new(node, kind).meets(&needs, demand))
    }

    pub(super) fn short_pools(&self, request: &ResourceRequest, kind: RejectionKind) -> Vec<Shortfall<Name>> {
        let pools = request.pools.iter().map(|(name, need)| {
            let granted = if kind == NotNow { self.pool_granted(name) } else { 0 };
            let offered = self.pools.get(name).map_or(0, |capacity| capacity.saturating_sub(granted));
            Shortfall { of: name.clone(), need: need.0, offered }
        });
        pools.filter(|pool| pool.offered < pool.need).collect()
    }

    fn check_grant(&self, request: &Keyed, allocation: &Allocation) {
        let ResourceRequest { need, pools, terms, rules: _, omits_cpu: _, claim_pid: _ } =
            request.request.clone();
        let (granted_at, notice_ms, alerts) =
            (Time(self.now), self.notice(&terms), self.alerts(allocation).into());
        // These have checks of their own.
        let AllocationDetails { rules, borrowed, waited, .. } = AllocationDetails::clone(&allocation.details);
        let details =
            AllocationDetails { pools, alerts, rules, borrowed, waited, ..AllocationDetails::default() }
                .into();
        let expected = Allocation {
            key: request.request_key(),
            terms,
            granted_at,
            notice_ms,
            details,
            ..allocation.clone()
        };
        assert_eq!(*allocation, expected, "Atomic: the terms or the pools are not those asked for");
        if let Need::Parts(set) = &need {
            return self.check_parts(set, &allocation.placements, 0);
        }
        assert_eq!(allocation.placements.len(), usize::from(need != Need::NoNode));
        let Need::Node(demand) = need else { return };

        let (placement, needs) = (&allocation.placements[0], needs(&demand, NotNow));
        let will_do = |name: &&Name| {
            self.nodes.get(*name).is_some_and(|node| Offer::new(node, NotNow).meets(&needs, &demand))
        };
        let first_choice = demand.preferred_nodes.iter().chain([&placement.node]).find(will_do);
        assert_eq!(first_choice, Some(&placement.node), "the node does not fit, or a preferred one does");
        let offer = Offer::new(&self.nodes[&placement.node], NotNow);
        assert_eq!(
            *placement,
            expected_placement(&offer, &demand, placement),
            "Atomic: not the amounts asked for"
        );
    }

    fn check_rejection(&self, request: &ResourceRequest, rejection: &Rejection) {
        let kind = if self.fits(request, Never) { NotNow } else { Never };
        assert_eq!((rejection.kind, rejection.nodes), (kind, self.nodes.len()), "Explained: {rejection}");
        assert_eq!(rejection.pools, self.short_pools(request, kind), "Explained: {rejection}");
        let Need::Node(demand) = &request.need else {
            return assert_eq!((&rejection.constraints[..], &rejection.near_miss), (&[][..], &None));
        };
        self.check_constraints(demand, rejection);
    }

    pub(super) fn check_constraints(&self, demand: &Demand, rejection: &Rejection) {
        let kind = rejection.kind;
        let needs = needs(demand, kind);
        let offers: Vec<_> = self.nodes.values().map(|node| Offer::new(node, kind)).collect();
        let counts = needs.iter().cloned().map(|(constraint, need)| {
            let offered: Vec<_> =
                offers.iter().map(|offer| offer.of(&constraint, demand, Cards::All)).collect();
            let nodes_failing = offered.iter().filter(|&&offered| offered < need).count();
            ConstraintCount { constraint, nodes_failing, need, best: offered.into_iter().max().unwrap_or(0) }
        });
        assert_same_items(&rejection.constraints, &counts.collect::<Vec<_>>());

        let nodes_are_at_fault = !self.nodes.is_empty() && !self.has_node(demand, kind);
        assert_eq!(rejection.near_miss.is_some(), nodes_are_at_fault, "Explained: {rejection}");
        if let Some(near_miss) = &rejection.near_miss {
            let offer = Offer::new(&self.nodes[&near_miss.node], kind);
            let lacks = needs.iter().cloned().map(|(of, need)| {
                let offered = offer.of(&of, demand, Cards::Suitable);
                Shortfall { of, need, offered }
            });
            let lacks: Vec<_> = lacks.filter(|lack| lack.offered < lack.need).collect();
            assert_same_items(&near_miss.shortfalls, &lacks);
            assert!(rejection.to_string().contains(near_miss.node.as_str()), "Explained: {rejection}");
        }
    }
}

fn assert_same_items<T: PartialEq + std::fmt::Debug>(given: &[T], expected: &[T]) {
    let same = given.len() == expected.len() && expected.iter().all(|item| given.contains(item));
    assert!(same, "Explained: the rejection has {given:?}, and the books have {expected:?}");
}

/// What `demand` takes of this node. Only the choice of cards is the ledger's.
pub(super) fn expected_placement(
    offer: &Offer,
    demand: &Demand,
    given: &ResourceAllocated,
) -> ResourceAllocated {
    let node = &*offer.record.capacity;
    let healthy = node.gpus.iter().filter(|card| !card.unhealthy && !offer.is_intruded(card));
    let base = ResourceAllocated {
        node: node.name.clone(),
        address: node.address.clone(),
        processes: 1,
        image: demand.image.clone().map(Box::new),
        exclusive: demand.exclusive,
        ..ResourceAllocated::default()
    };
    if demand.exclusive {
        let resources = node.resources.iter().filter(|(_, count)| count.0 > 0);
        return ResourceAllocated {
            amounts: node.amounts,
            gpus: healthy.map(|card| part(card, 1000, 1, false)).collect(),
            resources: resources.map(|(name, &count)| (name.clone(), count)).collect(),
            ..base
        };
    }
    // Going by the node's own list counts a card once, however often the grant names it.
    let chosen = healthy
        .filter(|card| fit::is_suitable(card, demand) && given.gpus.iter().any(|gpu| gpu.id == card.id));
    let gpus: Box<[_]> = chosen.filter_map(|card| take(offer, card, demand.gpu.as_ref()?.amount)).collect();
    let cards = demand
        .gpu
        .as_ref()
        .map_or(0, |gpu| if let GpuAmount::Cards { count, .. } = gpu.amount { count } else { 1 });
    assert_eq!(
        gpus.len() as u64,
        cards,
        "Conserved: {:?} are not that many distinct cards with room",
        given.gpus
    );
    let free = offer.of(&Constraint::Amount(Amount::Cpu), demand, Cards::All);
    ResourceAllocated {
        amounts: demand.amounts.with(Amount::Cpu, free.min(demand.amounts[Amount::Cpu] + demand.more_cpu)),
        gpus,
        resources: demand.resources.clone(),
        ..base
    }
}

pub(super) fn take(offer: &Offer, card: &GpuDevice, amount: GpuAmount) -> Option<GpuAllocated> {
    let has = |constraint, need| offer.of_card(&constraint, card) >= need;
    match amount {
        GpuAmount::Cards { .. } => has(Constraint::Gpus, 1).then(|| part(card, 1000, 1, false)),
        GpuAmount::Fraction(millis) => {
            has(Constraint::GpuMillis, millis.0).then(|| part(card, millis.0, 1, true))
        }
        GpuAmount::Shares(n) => has(Constraint::GpuShares, n).then(|| GpuAllocated {
            memory: Bytes(card.memory.0 * n / fit::clients(card)),
            ..part(card, 1000 * n / fit::clients(card), n, true)
        }),
        GpuAmount::Memory(bytes) => has(Constraint::GpuMemory, bytes.0)
            .then(|| part(card, (1000 * bytes.0).div_ceil(card.memory.0), 1, true)),
    }
}

fn part(card: &GpuDevice, millis: u64, slots: u64, is_shared: bool) -> GpuAllocated {
    GpuAllocated {
        id: card.id.clone(),
        index: card.index,
        millis: GpuMillis(millis),
        slots: slots as u16,
        memory: Bytes(card.memory.0 * millis / 1000),
        sharing: card.sharing.filter(|_| is_shared).map(|sharing| sharing.gpu_sharing_strategy),
    }
}
