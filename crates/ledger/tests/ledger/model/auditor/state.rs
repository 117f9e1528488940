//! *Conserved*: what the ledger shows is capacity less the live grants, everywhere.

use std::collections::BTreeSet;

use allotment_ledger::*;
use allotment_resources::{Amounts, Name, Quantity, Stock};

use super::fit::{Offer, count};
use super::{Auditor, Seen};

impl Auditor {
    pub fn inspect(&self, view: &View) {
        assert_eq!((view.seq, view.mass_silence), (self.seq, self.mass_silence));
        assert!(
            view.allocations().eq(self.live.values().cloned()),
            "Gapless: the allocations are not those of the events"
        );
        assert!(view.ended_profiled().eq(&self.ended_profiled), "Bounded: not the newest that had rules");
        let records = self.nodes.values().map(|node| &node.record);
        assert!(
            view.nodes().map(|node| &node.record).eq(records),
            "Gapless: the nodes are not those of the events"
        );
        for (shown, seen) in view.nodes().zip(self.nodes.values()) {
            inspect_node(shown, seen);
        }
        assert!(view.pools().map(|pool| pool.name).eq(self.pools.keys().cloned()));
        for pool in view.pools() {
            assert_conserved(&pool.name, pool.stock, self.pools[&pool.name], self.pool_granted(&pool.name));
        }
        for live in self.live.values() {
            assert_eq!(
                *live.details.alerts,
                self.alerts(live),
                "the holder of {} is not told what is so",
                live.id
            );
        }
        let placements = || self.nodes.values().flat_map(|node| node.grants.values().flatten());
        let amounts =
            Amounts::from_fn(|amount| placements().map(|placement| placement.amounts[amount]).sum());
        let gpu = placements().flat_map(|placement| &placement.gpus).map(|gpu| gpu.millis.0).sum();
        let summary = view.summary();
        assert_eq!(
            (summary.granted.amounts, summary.granted.gpu, summary.allocations),
            (amounts, gpu, self.live.len())
        );
    }

    /// What is wrong with the hardware under an allocation, or with its use.
    pub(super) fn alerts(&self, allocation: &Allocation) -> Vec<Alert> {
        let mut alerts = Vec::new();
        for name in super::nodes_of(allocation) {
            let node = &self.nodes[name];
            let mut raise = |is_so: bool, kind, gpu: &str| {
                alerts.extend(is_so.then(|| Alert { node: name.clone(), kind, gpu: gpu.into() }));
            };
            raise(node.record.state == NodeState::Lost, AlertKind::NodeLost, "");
            raise(node.rebooted_under.contains(&allocation.id.number), AlertKind::NodeRebooted, "");
            let here = allocation.placements.iter().filter(|placement| placement.node == *name);
            for gpu in here.flat_map(|placement| &placement.gpus) {
                let card = node.record.capacity.gpus.iter().find(|card| card.id == gpu.id);
                raise(card.is_none(), AlertKind::GpuMissing, &gpu.id);
                raise(card.is_some_and(|card| card.unhealthy), AlertKind::GpuUnhealthy, &gpu.id);
            }
        }
        let idle = Alert { node: "".into(), kind: AlertKind::Idle, gpu: "".into() };
        alerts.extend(self.idle.contains(&allocation.id.number).then_some(idle));
        alerts.sort();
        alerts.dedup();
        alerts
    }
}

fn inspect_node(shown: &Node, seen: &Seen) {
    let (available, node, sums) =
        (&shown.available, &*seen.record.capacity, Offer::new(seen, RejectionKind::NotNow));
    assert_eq!(shown.allocations, seen.grants.len());
    assert!(
        !seen.record.departed || !seen.grants.is_empty(),
        "{} should have gone with its last grant",
        node.name
    );
    for (amount, &capacity) in node.amounts.iter() {
        assert_conserved(
            &node.name,
            available.amounts[amount],
            capacity,
            sums.granted(|grant| grant.amounts[amount]),
        );
    }

    let held = seen.grants.values().flatten().flat_map(|grant| grant.resources.iter());
    let names = held.chain(node.resources.iter()).map(|(name, _)| name);
    for name in names.chain(available.resources().iter().map(|(name, _)| name)) {
        let granted = sums.granted(|grant| count(&grant.resources, name));
        assert_conserved(&node.name, available.resource(name), count(&node.resources, name), granted);
    }

    let reported: BTreeSet<&Name> = node.gpus.iter().map(|card| &card.id).collect();
    let held = seen.grants.values().flatten().flat_map(|grant| &grant.gpus).map(|gpu| &gpu.id);
    let mut ids: Vec<&Name> = available.gpu().iter().map(|card| &card.id).collect();
    ids.sort();
    assert!(
        held.chain(reported.clone()).collect::<BTreeSet<_>>().into_iter().eq(ids),
        "the cards of {}",
        node.name
    );
    for card in available.gpu() {
        let (millis, slots) = sums.on_card(&card.id);
        assert!(millis <= 1000, "Conserved: {} of {} is granted more than once", card.id, node.name);
        assert_conserved(&node.name, card.millis, if reported.contains(&card.id) { 1000 } else { 0 }, millis);
        assert_eq!(u64::from(card.clients), slots);
    }
}

#[track_caller]
fn assert_conserved<Q: Quantity>(owner: &str, shown: Stock<Q>, capacity: u64, granted: u64) {
    let left = i128::from(capacity) - i128::from(granted);
    let (free, deficit) = (i128::from(shown.free().units()), i128::from(shown.deficit().units()));
    assert_eq!(
        (shown.capacity.units(), free, deficit),
        (capacity, left.max(0), (-left).max(0)),
        "Conserved: {owner}"
    );
}
