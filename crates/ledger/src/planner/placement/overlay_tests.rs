//! A search through a [`Cluster`] with changed nodes, against one through a state that made the same changes.

use std::sync::Arc;

use allotment_resources::Amount::Cpu;
use allotment_resources::*;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::RejectionKind::{Never, NotNow};
use crate::records::Accounting;
use crate::schedule::Schedule;
use crate::state::State;
use crate::state::index::CardMeasure;
use crate::{
    Allocation, AllocationChange, AllocationId, Change, EndReason, Event, NodeChange, NodeRecord, NodeState,
    Settings, Time,
};

struct Dice(ChaCha8Rng);

impl Dice {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    fn percent(&mut self, chance: u32) -> bool {
        self.0.random_ratio(chance, 100)
    }

    /// Often one unit off a round number, and so between the index's rungs.
    fn amounts(&mut self, steps: &[u64]) -> Amounts {
        Amounts::from_fn(|it| (self.pick(steps) * it.step()).saturating_add_signed(self.pick(&[0, 0, 1, -1])))
    }

    fn node(&mut self, at: usize) -> NodeRecord {
        let sharing =
            GpuSharingConfig { gpu_sharing_strategy: GpuSharingStrategy::Mps, max_shared_clients_per_gpu: 4 };
        let gpus = (0..self.pick(&[0, 0, 1, 4])).map(|index| GpuDevice {
            id: index.to_string().into(),
            index,
            model: self.pick(&["t4", "l4"]).into(),
            sharing: self.percent(70).then_some(sharing),
            ..GpuDevice::default()
        });
        let capacity = NodeCapacity {
            gpus: gpus.collect(),
            name: format!("n{at}").into(),
            amounts: self.amounts(&[16, 37, 64]),
            performance: Performance(self.pick(&[1000, 1000, 2000])),
            labels: [("zone".into(), self.pick(&["a", "b"]).into())].into_iter().collect(),
            resources: [("fpga".into(), Count(self.pick(&[0, 3])))].into_iter().collect(),
            ..NodeCapacity::default()
        };
        NodeRecord {
            capacity: Arc::new(capacity),
            agent: Default::default(),
            incarnation: 1,
            state: if self.percent(5) { NodeState::Suspect } else { NodeState::Ready },
            drained: self.percent(5).then(|| "repair".into()),
            ephemeral: false,
            departed: false,
            stopped: false,
            renamed_gpus: Box::default(),
        }
    }

    fn demand(&mut self) -> Demand {
        let cards = |count| GpuAmount::Cards { count, min_memory: Bytes(0) };
        let gpu = GpuRequest {
            amount: self.pick(&[
                cards(1),
                cards(3),
                GpuAmount::Fraction(GpuMillis(400)),
                GpuAmount::Shares(3),
            ]),
            models: self.percent(30).then(|| "t4".into()).into_iter().collect(),
            no_instances: false,
        };
        Demand {
            more_cpu: self.pick(&[0, 0, 700, 9000]),
            gpu: self.percent(30).then_some(gpu),
            resources: self.percent(15).then(|| ("fpga".into(), Count(2))).into_iter().collect(),
            selector: self.percent(20).then(|| "zone=a".parse().unwrap()),
            exclusive: self.percent(20),
            ..Demand::of(self.amounts(&[0, 0, 4, 9, 16, 30]))
        }
    }

    /// A grant on this node, unless the demand that it draws does not fit.
    fn grant(&mut self, state: &State, at: usize, exclusive: bool) -> Option<Arc<Allocation>> {
        let demand = if exclusive { Demand { exclusive, ..Demand::default() } } else { self.demand() };
        let placement = state.nodes()[NodeId(at as u32)].available.maximum(&demand)?;
        let id = AllocationId { ledger: 0, number: state.next_grant() };
        Some(Arc::new(Allocation { id, placements: [placement].into(), ..Allocation::default() }))
    }
}

fn apply(state: &mut State, change: Change) {
    state
        .apply(&Event { seq: state.seq() + 1, time: Time(0), unix_ms: 0, change, actor: "".into() })
        .unwrap();
}

/// Returns whether the demand fits.
fn assert_alike(overlay: &Cluster<'_>, real: &Cluster<'_>, demand: &Demand, dice: &mut Dice) -> bool {
    let able = real
        .iter()
        .filter(|(id, it)| real.index().usable.contains(id.at()) && it.available.can_fulfill(demand));
    let able: Vec<_> = able.map(|(id, _)| id).collect();
    let cpu = dice.pick(&[1, 2000, 4001]);
    let [seen, expected] = [overlay, real].map(|cluster| {
        let filter = Filter::new(cluster, demand, NotNow);
        let search = Search::new(cluster, demand, &filter);
        assert_eq!(search.fitting().collect::<Vec<_>>(), able, "{demand:?}");
        let narrowed = [
            Some(search.with_at_least(Measure::CPU, cpu)),
            // The index may never have had such a node, and then its bitmap ends early.
            Some(search.with_at_least(Measure::Cards(CardMeasure::PartUsed), 1)),
            Some(search.idle()),
            Some(search.with_less_than(Measure::IDLE_CARDS, 2)),
            Some(search.among(&cluster.index().without_gpus)),
            search.with_most(Measure::CPU, demand.amounts[Cpu], demand.most_cpu().max(1)),
        ];
        let narrowed = narrowed.map(|it| it.map(|it| it.fitting().collect::<Vec<_>>()));
        (narrowed, [NotNow, Never].map(|kind| fits(cluster, demand, kind)))
    });
    assert_eq!(seen, expected, "{demand:?}");

    for &policy in Policy::ALL {
        let [seen, expected] = [overlay, real].map(|cluster| place(cluster, demand, policy, &Mix::default()));
        assert_eq!(seen.is_some(), !able.is_empty(), "{policy}: {demand:?}");
        assert_eq!(seen, expected, "{policy}: {demand:?}");
    }
    if demand.more_cpu == 0 && demand.gpu.is_none() {
        let layout = dice.pick(&[Layout::Pack, Layout::Spread, Layout::PerNode(2)]);
        let part = Part { processes: dice.pick(&[2, 7, 30]), layout, ..demand.clone().into() };
        let gang = Parts { parts: vec![part], within: None };
        assert_eq!(fit_set(overlay, &gang, NotNow), fit_set(real, &gang, NotNow), "{gang:?}");
    }
    !able.is_empty()
}

#[test]
fn an_overlay_finds_what_the_same_changes_would_for_real() {
    let (mut opened, mut closed) = (0, 0);
    for seed in 0..48 {
        let dice = &mut Dice(ChaCha8Rng::seed_from_u64(seed));
        // A search takes 512 nodes at a time.
        let (nodes, held_whole) =
            [(3, 10), (70, 90), (513, 100), (8, 30), (1100, 99), (600, 20)][seed as usize % 6];
        let [mut before, mut after] = [(); 2].map(|()| State::new(0, &Settings::default()));
        let mut live = Vec::new();
        for at in 0..nodes {
            let joined = Change::Node(NodeChange::Joined, Arc::new(dice.node(at)));
            [&mut before, &mut after].into_iter().for_each(|state| apply(state, joined.clone()));
            for exclusive in [dice.percent(held_whole), false] {
                let Some(grant) = dice.grant(&before, at, exclusive) else { continue };
                let granted = Change::Allocation(AllocationChange::Granted, grant.clone());
                [&mut before, &mut after].into_iter().for_each(|state| apply(state, granted.clone()));
                live.push(grant);
            }
        }

        let schedule = Schedule::default();
        let unchanged = Cluster::new(before.nodes(), before.pools(), &schedule);
        let mut overlay = unchanged.clone();
        let endings = dice.pick(&[70, 5]);
        for _ in 0..30 {
            let changed = overlay.changed().keys().map(|id| id.at());
            let at = dice.pick(&changed.chain([nodes - 1]).collect::<Vec<_>>());
            let at = if dice.percent(50) { at } else { dice.0.random_range(0..nodes) };
            let held = live.iter().position(|it| it.is_placed_on(&format!("n{at}")));
            let exclusive = dice.percent(30);
            if let Some(ended) = held.filter(|_| dice.percent(endings)).map(|held| live.swap_remove(held)) {
                overlay.count(&ended, Accounting::AddBack);
                apply(&mut after, Change::Allocation(AllocationChange::Ended(EndReason::Released), ended));
            } else if let Some(grant) = dice.grant(&after, at, exclusive) {
                overlay.count(&grant, Accounting::Restore);
                apply(&mut after, Change::Allocation(AllocationChange::Granted, grant.clone()));
                live.push(grant);
            }
            let demand = dice.demand();
            let fitted = fits(&unchanged, &demand, NotNow);
            let fits =
                assert_alike(&overlay, &Cluster::new(after.nodes(), after.pools(), &schedule), &demand, dice);
            opened += usize::from(fits && !fitted);
            closed += usize::from(fitted && !fits);
        }
    }
    assert!(opened > 20 && closed > 20, "the changes decided too few answers: {opened} and {closed}");
}
