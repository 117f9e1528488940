//! Fits unlike parts together. That is bin packing, so the search has a limit, and says when it met it.

use allotment_resources::{Amount, GpuAmount, Layout, Name, Part, Parts, ResourceAllocated};
use foldhash::HashSet;

use super::gang;
use super::room::{Counts, Room};
use crate::RejectionKind;
use crate::planner::Cluster;
use crate::records::NodeId;

/// Looks at a node, in one search: some milliseconds, during which no other call is decided.
pub(super) const STEPS: usize = 100_000;
/// What trying one value of the `within` label costs beside its nodes: a pass over the index.
pub(super) const STEPS_PER_GROUP: usize = 40;
/// For each part, in the exhaustive search. It also bounds the depth of recursion.
pub(super) const CANDIDATES: usize = 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Misfit {
    /// This part does not fit even alone: only so many of its processes do.
    Alone { part: usize, most: u64 },
    /// There is no way to fit them together.
    Together,
    /// There may be one.
    SearchLimit,
}

/// The placements, part by part.
pub(crate) fn fit(
    nodes: &Cluster<'_>,
    set: &Parts,
    kind: RejectionKind,
) -> Result<Vec<ResourceAllocated>, Misfit> {
    fit_in(Room::new(nodes, kind), set, &mut { STEPS })
}

/// Like `fit`, in what is left of `room` and of `steps`.
pub(super) fn fit_in(
    mut room: Room<'_>,
    set: &Parts,
    steps: &mut usize,
) -> Result<Vec<ResourceAllocated>, Misfit> {
    let mut counts = Counts::new();
    for (at, part) in set.parts.iter().enumerate() {
        counts = gang::fit(&room, part).map_err(|most| Misfit::Alone { part: at, most })?;
    }
    if let [part] = &set.parts[..] {
        let mut placements = room.take(&part.demand, &counts).ok_or(Misfit::Together)?;
        placements.iter_mut().for_each(|placement| room.top_up(placement, &part.demand));
        return Ok(placements);
    }
    let mut search = Backtrack::new(&set.parts, *steps);
    let found = match &set.within {
        None => search.run(&room),
        Some(label) => search.run_within(&room, label),
    };
    *steps = search.steps;
    found.ok_or(if search.cut_short { Misfit::SearchLimit } else { Misfit::Together })
}

/// What each part took so far, with its number.
type Taken = Vec<(usize, Vec<ResourceAllocated>)>;

struct Backtrack<'p> {
    /// With their numbers. The largest processes come first, as they have the least choice.
    parts: Vec<(usize, &'p Part)>,
    steps: usize,
    /// Whether some way was left untried.
    cut_short: bool,
}

impl<'p> Backtrack<'p> {
    fn new(parts: &'p [Part], steps: usize) -> Self {
        let mut parts: Vec<_> = parts.iter().enumerate().collect();
        parts.sort_by_key(|(_, Part { demand, .. })| {
            std::cmp::Reverse((
                demand.exclusive,
                demand.gpu.is_some(),
                demand.amounts[Amount::Cpu],
                demand.amounts[Amount::Memory],
            ))
        });
        Self { parts, steps, cut_short: false }
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.steps = self.steps.saturating_sub(steps);
        self.cut_short |= self.steps == 0;
        (self.steps > 0).then_some(())
    }

    fn run_within(&mut self, room: &Room<'_>, label: &Name) -> Option<Vec<ResourceAllocated>> {
        let (demand, mut tried, mut found) = (&self.parts[0].1.demand, HashSet::default(), None);
        room.walk(demand, 1, &room.selected(demand), |id, _| {
            let value = room.nodes[id].record.capacity.label(label).filter(|&value| tried.insert(value));
            let Some(value) = value else { return true };
            let mut group =
                super::filter::labelled(room.nodes, label, std::slice::from_ref(value)).into_owned();
            group.intersect_with(room.allowed());
            found = self.spend(STEPS_PER_GROUP).and_then(|()| self.run(&room.only(&group)));
            found.is_none() && self.steps > 0
        });
        found
    }

    fn run(&mut self, room: &Room<'_>) -> Option<Vec<ResourceAllocated>> {
        let (mut room, mut taken) = self.in_turn(room.clone()).or_else(|| self.exhaustively(room))?;
        taken.sort_by_key(|&(number, _)| number);
        for (number, placements) in &mut taken {
            let (_, part) = self.parts.iter().find(|(other, _)| other == number)?;
            for placement in placements {
                placement.part = *number as u32;
                room.top_up(placement, &part.demand);
            }
        }
        Some(taken.into_iter().flat_map(|(_, placements)| placements).collect())
    }

    /// Gives each part the place that it would get alone, in what the earlier ones left.
    fn in_turn<'a>(&self, mut room: Room<'a>) -> Option<(Room<'a>, Taken)> {
        let take = |&(number, part): &(usize, &Part)| {
            let counts = gang::fit(&room, part).ok()?;
            Some((number, room.take(&part.demand, &counts)?))
        };
        let taken = self.parts.iter().map(take).collect::<Option<_>>()?;
        Some((room, taken))
    }

    fn exhaustively<'a>(&mut self, room: &Room<'a>) -> Option<(Room<'a>, Taken)> {
        if self.parts.iter().any(|(_, part)| gang::fit(room, part).is_err()) {
            return None;
        }
        let candidates: Vec<Vec<NodeId>> = (self.parts.iter())
            .map(|(_, part)| {
                let mut ids = Vec::new();
                room.walk(&part.demand, 1, &room.selected(&part.demand), |id, _| {
                    ids.push(id);
                    ids.len() <= CANDIDATES
                });
                ids
            })
            .collect();
        self.cut_short |=
            candidates.iter().any(|ids| ids.len() > CANDIDATES) || self.cards_matter(room, &candidates);
        self.place_from(0, room, &candidates)
    }

    /// The search tries each way to share out nodes, and only one to share out a node's cards.
    fn cards_matter(&self, room: &Room<'_>, candidates: &[Vec<NodeId>]) -> bool {
        let amounts: Vec<_> =
            self.parts.iter().filter_map(|(_, part)| Some(part.demand.gpu.as_ref()?.amount)).collect();
        let parts_of_cards =
            amounts.iter().filter(|amount| !matches!(amount, GpuAmount::Cards { .. })).count();
        let has_unlike_cards = |&id: &NodeId| {
            let cards = &room.nodes[id].record.capacity.gpus;
            !cards.is_sorted_by(|a, b| (&a.model, a.memory, a.sharing) == (&b.model, b.memory, b.sharing))
        };
        parts_of_cards > 1 || (amounts.len() > 1 && candidates.iter().flatten().any(has_unlike_cards))
    }

    fn place_from<'a>(
        &mut self,
        at: usize,
        room: &Room<'a>,
        candidates: &[Vec<NodeId>],
    ) -> Option<(Room<'a>, Taken)> {
        let Some(&(number, part)) = self.parts.get(at) else { return Some((room.clone(), Taken::new())) };
        self.spend(candidates[at].len())?;
        let fits: Counts = candidates[at].iter().map(|&id| (id, room.fit(id, &part.demand))).collect();
        self.share_out(room, part, &fits, &mut Counts::new(), &mut |search, counts| {
            search.spend(CANDIDATES)?;
            let mut room = room.clone();
            let placements = room.take(&part.demand, counts)?;
            let (room, mut taken) = search.place_from(at + 1, &room, candidates)?;
            taken.push((number, placements));
            Some((room, taken))
        })
    }

    /// Tries `then` on each way to add the rest of the part's processes to `counts`.
    fn share_out<T>(
        &mut self,
        room: &Room<'_>,
        part: &Part,
        fits: &[(NodeId, u64)],
        counts: &mut Counts,
        then: &mut dyn FnMut(&mut Self, &Counts) -> Option<T>,
    ) -> Option<T> {
        let left = part.processes - counts.iter().map(|&(_, count)| count).sum::<u64>();
        if left == 0 {
            return then(self, counts);
        }
        self.spend(1)?;
        let (&(id, fit), rest) = fits.split_first()?;
        let value =
            |id: NodeId| part.within.as_ref().map(|label| room.nodes[id].record.capacity.label(label));
        let fit = if counts.first().is_none_or(|&(first, _)| value(first) == value(id)) { fit } else { 0 };
        let rest_can_take = rest.iter().fold(0_u64, |sum, &(_, fit)| sum.saturating_add(fit));
        for count in (left.saturating_sub(rest_can_take)..=fit.min(left)).rev() {
            self.spend(1)?;
            if let Layout::PerNode(each) = part.layout
                && ![0, each, left % each].contains(&count)
            {
                continue;
            }
            let before = counts.len();
            counts.extend((count > 0).then_some((id, count)));
            if let Some(found) = self.share_out(room, part, rest, counts, then) {
                return Some(found);
            }
            counts.truncate(before);
        }
        None
    }
}
