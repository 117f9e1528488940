//! Fits the companions of custom rules beside their job.
//!
//! The job stays where the policy put it if it can. Failing that it gives up the top of a CPU range, and
//! only then does it move. This is bin packing too, so it has the limit of the search for sets.

use std::borrow::Cow;
use std::cmp::Reverse;

use allotment_resources::{Amount, Demand, Need, Part, Parts, ResourceAllocated};
use fixedbitset::FixedBitSet;

use super::gang;
use super::room::Room;
use super::set::{self, CANDIDATES, Misfit, STEPS, STEPS_PER_GROUP};
use crate::RejectionKind::{Never, NotNow};
use crate::planner::Cluster;
use crate::records::NodeId;

type Placements = Vec<ResourceAllocated>;

pub(crate) struct Companions<'a> {
    nodes: &'a Cluster<'a>,
    /// It has no parts if the request is for pools alone.
    job: Cow<'a, Parts>,
    /// With their numbers. The largest come first, and like ones are neighbours.
    demands: Vec<(usize, &'a Demand)>,
}

impl<'a> Companions<'a> {
    pub fn new(nodes: &'a Cluster<'a>, need: &'a Need, demands: &'a [Demand]) -> Self {
        let job = match need {
            Need::NoNode => Cow::Owned(Parts { parts: Vec::new(), within: None }),
            Need::Node(demand) => Cow::Owned(Parts { parts: vec![demand.clone().into()], within: None }),
            Need::Parts(set) => Cow::Borrowed(&**set),
        };
        let mut sorted: Vec<_> = demands.iter().enumerate().collect();
        sorted.sort_by_cached_key(|&(_, it)| {
            (Reverse(it.amounts[Amount::Scratch]), demands.iter().position(|like| like == it))
        });
        Self { nodes, job, demands: sorted }
    }

    /// The job's placements and the companions', given where the job would go without them.
    /// `Misfit::Alone` has the number of a companion.
    pub fn fit(&self, job: Placements) -> Result<(Placements, Placements), Misfit> {
        let room = Room::new(self.nodes, NotNow);
        self.check_alone(&room)?;
        if let Some((_, placed)) = self.beside(room.clone(), &job) {
            return Ok((job, placed));
        }
        let demand = |placement: &ResourceAllocated| &self.job.parts[placement.part as usize].demand;
        let mut least = job.clone();
        for placement in least.iter_mut().filter(|placement| !placement.exclusive) {
            placement.amounts[Amount::Cpu] =
                demand(placement).amounts[Amount::Cpu].saturating_mul(placement.processes.into());
        }
        if least != job
            && let Some((mut room, placed)) = self.beside(room.clone(), &least)
        {
            least.iter_mut().for_each(|placement| room.top_up(placement, demand(placement)));
            return Ok((least, placed));
        }
        Backtrack::new(self, room, &job).run(job)
    }

    /// Why they would not fit with the job even if every node were empty.
    pub fn misfit_when_empty(&self) -> Option<Misfit> {
        let room = Room::new(self.nodes, Never);
        let fit = || {
            self.check_alone(&room)?;
            // The caller knows the job to fit alone, unless that search met its limit.
            let job = set::fit(self.nodes, &self.job, Never).map_err(|_| Misfit::SearchLimit)?;
            Backtrack::new(self, room.clone(), &job).run(job)
        };
        fit().err()
    }

    /// Finds what is plain without a search: that one has no node, or that like ones have too few.
    fn check_alone(&self, room: &Room<'_>) -> Result<(), Misfit> {
        let short = self.demands.chunk_by(|a, b| a.1 == b.1).filter_map(|like| {
            let gang = Part { processes: like.len() as u64, ..like[0].1.clone().into() };
            Some((gang::fit(room, &gang).err()? > 0, like[0].0))
        });
        match short.min() {
            None => Ok(()),
            Some((false, part)) => Err(Misfit::Alone { part, most: 0 }),
            Some((true, _)) => Err(Misfit::Together),
        }
    }

    /// Fits them around a job that stays, and says what is left then.
    fn beside(&self, mut room: Room<'a>, job: &[ResourceAllocated]) -> Option<(Room<'a>, Placements)> {
        job.iter().for_each(|placement| room.hold(placement));
        let mut search = Backtrack::new(self, room, &[]);
        let (_, placed) = search.run(Placements::new()).ok()?;
        Some((search.room, placed))
    }

    fn nodes_of(&self, job: &[ResourceAllocated]) -> FixedBitSet {
        job.iter().filter_map(|placement| self.nodes.find(&placement.node)).map(NodeId::at).collect()
    }
}

/// A companion, with the nodes to try for it.
struct Level<'a> {
    number: usize,
    demand: &'a Demand,
    candidates: Vec<NodeId>,
    /// Whether there are others.
    has_more: bool,
}

/// Tries each node for each companion, and fits the job anew whenever one lands on a node of its.
struct Backtrack<'c, 'a> {
    of: &'c Companions<'a>,
    /// With the companions so far taken from it.
    room: Room<'a>,
    /// Those with the least choice come first, and like ones are neighbours.
    levels: Vec<Level<'a>>,
    /// In step with the levels.
    placed: Placements,
    steps: usize,
    /// Whether some way was left untried.
    cut_short: bool,
}

impl<'c, 'a> Backtrack<'c, 'a> {
    /// `job` is where the job is for a start, if it may move.
    fn new(of: &'c Companions<'a>, room: Room<'a>, job: &[ResourceAllocated]) -> Self {
        let jobs = of.nodes_of(job);
        // With more nodes than there are companions, the others cannot fill them all.
        let enough = CANDIDATES.max(of.demands.len());
        let mut levels = Vec::new();
        for like in of.demands.chunk_by(|a, b| a.1 == b.1) {
            let (demand, mut ids) = (like[0].1, Vec::new());
            let (mut apart, mut shared) = (room.selected(demand), room.selected(demand));
            apart.difference_with(&jobs);
            shared.intersect_with(&jobs);
            room.walk(demand, 1, &apart, |id, _| {
                ids.push(id);
                ids.len() <= enough
            });
            let has_more = ids.len() > enough;
            room.walk(demand, 1, &shared, |id, _| {
                ids.push(id);
                true
            });
            levels.extend(like.iter().map(|&(number, _)| Level {
                number,
                demand,
                candidates: ids.clone(),
                has_more,
            }));
        }
        levels.sort_by_key(|level| level.candidates.len());
        Self { of, room, levels, placed: Vec::new(), steps: STEPS, cut_short: false }
    }

    fn run(&mut self, job: Placements) -> Result<(Placements, Placements), Misfit> {
        let Some(job) = self.place_rest(0, &job, &self.of.nodes_of(&job)) else {
            return Err(if self.cut_short { Misfit::SearchLimit } else { Misfit::Together });
        };
        let mut numbered: Vec<_> = self.levels.iter().zip(self.placed.drain(..)).collect();
        numbered.sort_by_key(|(level, _)| level.number);
        Ok((job, numbered.into_iter().map(|(_, placement)| placement).collect()))
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps = self.steps.saturating_sub(steps);
        self.cut_short |= self.steps == 0;
        (self.steps > 0).then_some(())
    }

    /// Places the next companion on one of its candidates `from` there on, and then the others. It
    /// returns the job's placements, which so far are `job`, on the nodes `jobs`.
    fn place_rest(&mut self, from: usize, job: &Placements, jobs: &FixedBitSet) -> Option<Placements> {
        let at = self.placed.len();
        let Some(&Level { demand, has_more, .. }) = self.levels.get(at) else { return Some(job.clone()) };
        // Like ones could swap their nodes, so one order of them is enough.
        let next_is_like = self.levels.get(at + 1).is_some_and(|next| next.demand == demand);
        for choice in from..self.levels[at].candidates.len() {
            self.spend(1)?;
            let id = self.levels[at].candidates[choice];
            let Some(placement) = self.room.available(id).minimum(demand) else { continue };
            self.room.hold(&placement);
            self.placed.push(placement.clone());
            let from = if next_is_like { choice } else { 0 };
            let found = if jobs.contains(id.at()) {
                self.refit().and_then(|job| self.place_rest(from, &job, &self.of.nodes_of(&job)))
            } else {
                self.place_rest(from, job, jobs)
            };
            if found.is_some() {
                return found;
            }
            self.placed.pop();
            self.room.let_go(&placement);
        }
        self.cut_short |= has_more;
        None
    }

    fn refit(&mut self) -> Option<Placements> {
        // A gang looks at about as many nodes as it has processes, and at any number to stay within a label.
        let nodes = self.of.nodes.len();
        let looks =
            |part: &Part| if part.within.is_some() { nodes } else { nodes.min(part.processes as usize) };
        self.spend(STEPS_PER_GROUP + self.of.job.parts.iter().map(looks).sum::<usize>())?;
        let fitted = set::fit_in(self.room.clone(), &self.of.job, &mut self.steps);
        self.cut_short |= fitted == Err(Misfit::SearchLimit);
        fitted.ok()
    }
}
