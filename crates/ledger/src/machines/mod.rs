//! Which machines to start for what waits.
//!
//! The demand is granted in a scratch ledger, which has the room that is left on real nodes and a node for each machine
//! that is booting. So it is placed by the code that will place it for real. Where that fails, machines are added.

mod scratch;

use std::collections::BTreeSet;
use std::sync::Arc;

use allotment_resources::{Demand, Name, Need, NodeCapacity, Part, Parts, ResourceAvailable, Selector};

use self::scratch::ScratchLedger;
use crate::{View, Wanted};

/// Each is compared with every node.
const MAX_SHAPES: usize = 256;
/// More than a cloud starts at once.
const MAX_NEW: usize = 1000;

/// Machines that are alike.
pub struct MachineGroup {
    pub template: Arc<NodeCapacity>,
    /// Above 0.
    pub cost: f64,
    /// How many more may be started.
    pub room: usize,
    /// The names of those that have been started.
    pub machines: Vec<Name>,
}

pub struct PlannedDemand {
    pub wanted: Wanted,
    /// The group of each machine that is to start for it.
    pub start: Vec<usize>,
    pub unserved: u64,
    /// Those whose machines could take one of its processes.
    pub groups: Vec<usize>,
}

pub struct MachinePlan {
    pub demand: Vec<PlannedDemand>,
    /// Those of the groups' machines that get some of it.
    pub needed: Vec<Name>,
}

struct Search<'a> {
    groups: &'a [MachineGroup],
    /// A machine of each group, with no grants.
    empty: Vec<ResourceAvailable>,
    room: Vec<usize>,
    new_left: usize,
    scratch: ScratchLedger,
}

impl View {
    /// The room on `reserved` nodes is being kept for a large request, so small ones cannot count on it.
    pub fn plan_machines(
        &self,
        mut demand: Vec<Wanted>,
        groups: &[MachineGroup],
        reserved: &[Name],
    ) -> MachinePlan {
        demand.truncate(MAX_SHAPES);
        let mut search = Search {
            groups,
            empty: groups.iter().map(|it| ResourceAvailable::new(it.template.clone())).collect(),
            room: groups.iter().map(|it| it.room).collect(),
            new_left: MAX_NEW,
            scratch: ScratchLedger::new(self, &demand, groups),
        };
        let mut demand = Vec::from_iter(demand.into_iter().map(|wanted| {
            let is_able =
                |&group: &usize| wanted.need.demands().any(|(it, _)| search.empty[group].can_fulfill(it));
            let groups = (0..groups.len()).filter(is_able).collect();
            PlannedDemand { start: Vec::new(), unserved: wanted.count, groups, wanted }
        }));
        // What has the least choice goes first, so that the rest can fill its machines.
        let mut order = Vec::from_iter(demand.iter_mut());
        order.sort_by_key(|it| (!is_gang(it), it.groups.len()));
        let gangs = order.partition_point(|it| is_gang(it));
        let (gangs, singles) = order.split_at_mut(gangs);
        gangs.iter_mut().for_each(|it| search.serve_gangs(it));
        reserved.iter().for_each(|node| search.scratch.close(node));
        search.serve_singles(singles);

        let used = search.scratch.into_used();
        let needed = groups.iter().flat_map(|it| &it.machines).filter(|&name| used.contains(name));
        MachinePlan { needed: needed.cloned().collect(), demand }
    }
}

fn is_gang(planned: &PlannedDemand) -> bool {
    matches!(planned.wanted.need, Need::Parts(_))
}

/// Takes as many as fit of `most`, and says how many those are.
fn fill(machine: &mut ResourceAvailable, demand: &Demand, most: u64) -> u64 {
    /// Past this, a machine's worth is known well enough.
    const COUNTED: u64 = 4096;
    (0..most.min(COUNTED)).take_while(|_| machine.subtract_request(demand).is_ok()).count() as u64
}

impl Search<'_> {
    fn room(&self, group: usize) -> usize {
        self.room[group].min(self.new_left)
    }

    fn start(&mut self, machines: &[usize]) {
        for &group in machines {
            self.scratch.add(&self.groups[group].template);
            self.room[group] -= 1;
            self.new_left -= 1;
        }
    }

    fn cost(&self, machines: &[usize]) -> f64 {
        machines.iter().map(|&group| self.groups[group].cost).sum()
    }

    /// Each is worth the least that a place for it can cost. The next machine is the one that holds the most worth for its cost.
    fn serve_singles(&mut self, singles: &mut [&mut PlannedDemand]) {
        let demands =
            Vec::from_iter(singles.iter().flat_map(|it| it.wanted.need.demands()).map(|it| it.0.clone()));
        let worth = |demand| {
            let costs = self.groups.iter().zip(&self.empty);
            costs
                .map(|(it, empty)| it.cost / fill(&mut empty.clone(), demand, u64::MAX) as f64)
                .fold(f64::MAX, f64::min)
        };
        let worths = Vec::from_iter(demands.iter().map(worth));
        for at in 0..singles.len() {
            loop {
                while singles[at].unserved > 0 && self.scratch.grant(&singles[at].wanted.need).is_some() {
                    singles[at].unserved -= 1;
                }
                if singles[at].unserved == 0 || self.scratch.is_spent() {
                    break;
                }
                let mut best: Option<(f64, usize)> = None;
                for &group in Vec::from_iter(singles[at].groups.iter().filter(|&&group| self.room(group) > 0))
                {
                    let (mut machine, mut held) = (self.empty[group].clone(), 0.0);
                    for later in at..singles.len() {
                        let count = fill(&mut machine, &demands[later], singles[later].unserved);
                        self.scratch.spend(1 + count / 16);
                        held += worths[later] * count as f64;
                    }
                    // Of two that are as good, the cheaper is the smaller bet.
                    let cost = self.groups[group].cost;
                    let is_better = |(score, other): (f64, usize)| {
                        let is_tie = (held / cost - score).abs() < score * 1e-9;
                        if is_tie { cost < self.groups[other].cost } else { held / cost > score }
                    };
                    if best.is_none_or(is_better) {
                        best = Some((held / cost, group));
                    }
                }
                let Some((_, group)) = best else { break };
                self.start(&[group]);
                singles[at].start.push(group);
            }
        }
    }

    fn serve_gangs(&mut self, planned: &mut PlannedDemand) {
        let Need::Parts(set) = &planned.wanted.need else { return };
        while planned.unserved > 0 {
            if self.scratch.grant(&planned.wanted.need).is_none() {
                let Some(machines) = self.cheapest_for_set(set) else { break };
                self.start(&machines);
                planned.start.extend(machines);
                if self.scratch.grant(&planned.wanted.need).is_none() {
                    break;
                }
            }
            planned.unserved -= 1;
        }
    }

    /// The group of each machine that it lacks. `None` if no machines would complete it, and so none is of use.
    fn cheapest_for_set(&mut self, set: &Parts) -> Option<Vec<usize>> {
        let places = match &set.within {
            None => BTreeSet::from([None]),
            Some(label) => {
                let values = self.groups.iter().filter_map(|it| it.template.label(label));
                values.map(|value| Some(Selector::In(label.clone(), [value.clone()].into()))).collect()
            }
        };
        let mut found = Vec::new();
        for place in places {
            let (mark, room) = (self.scratch.mark(), (self.room.clone(), self.new_left));
            let cover = |part: &Part| {
                let need = Need::Parts(Box::new(Parts { parts: vec![part.clone()], within: None }));
                let need = place.iter().fold(need, |need, place| need.only_where(place));
                let machines = self.cheapest_for_part(&need, part)?;
                self.start(&machines);
                self.scratch.grant(&need).map(|()| machines)
            };
            let machines = set.parts.iter().map(cover).collect::<Option<Vec<_>>>().map(|it| it.concat());
            self.scratch.undo(mark);
            (self.room, self.new_left) = room;
            found.extend(machines.filter(|it| self.would_fit(&Need::Parts(Box::new(set.clone())), it)));
        }
        found.into_iter().min_by(|one, other| self.cost(one).total_cmp(&self.cost(other)))
    }

    /// Of one group if one has enough room, and otherwise of several, the cheapest for a process first.
    fn cheapest_for_part(
        &mut self,
        need: &Need,
        Part { demand, processes, .. }: &Part,
    ) -> Option<Vec<usize>> {
        let price = |group: usize| {
            self.groups[group].cost / self.empty[group].room_for(demand).min(*processes) as f64
        };
        let mut able =
            Vec::from_iter((0..self.groups.len()).filter(|&it| self.empty[it].can_fulfill(demand)));
        able.sort_by(|&one, &other| price(one).total_cmp(&price(other)));
        let offers =
            Vec::from_iter(able.into_iter().map(|it| vec![it; self.room(it).min(*processes as usize)]));
        let of_one = Vec::from_iter(offers.iter().filter_map(|offer| self.fewest(need, offer)));
        let cheapest = of_one.into_iter().min_by(|one, other| self.cost(one).total_cmp(&self.cost(other)));
        let all = Vec::from_iter(offers.concat().into_iter().take(self.new_left));
        cheapest.or_else(|| self.fewest(need, &all))
    }

    /// The shortest start of `machines` with which it fits. Most gangs need few, so it tries those first.
    fn fewest(&mut self, need: &Need, machines: &[usize]) -> Option<Vec<usize>> {
        let (mut least, mut enough) = (0, machines.len().min(1));
        while !self.would_fit(need, &machines[..enough]) {
            if enough == machines.len() {
                return None;
            }
            (least, enough) = (enough + 1, machines.len().min(enough * 2));
        }
        let counts = Vec::from_iter(least..enough);
        let count = least + counts.partition_point(|&count| !self.would_fit(need, &machines[..count]));
        Some(machines[..count].to_vec())
    }

    fn would_fit(&mut self, need: &Need, machines: &[usize]) -> bool {
        let mark = self.scratch.mark();
        machines.iter().for_each(|&group| self.scratch.add(&self.groups[group].template));
        let fits = self.scratch.grant(need).is_some();
        self.scratch.undo(mark);
        fits
    }
}
