//! Fits unlike parts together. That is bin packing, so the search has a limit, and says when it met it.

use allotment_resources::{Amount, Amounts, Demand, GpuAmount, Layout, Name, Part, Parts, ResourceAllocated};
use fixedbitset::FixedBitSet;

use super::gang;
use super::room::{Counts, Room};
use crate::RejectionKind;
use crate::planner::Cluster;
use crate::records::NodeId;
use crate::schedule::Budget;

/// In one search: about a millisecond, during which no other call is decided.
pub(crate) const STEPS: usize = 30_000;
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
    let alone = |at: usize, room: &Room<'_>, part| {
        gang::fit(room, part).map_err(|most| Misfit::Alone { part: at, most })
    };
    if let [part] = &set.parts[..] {
        let counts = alone(0, &room, part)?;
        let mut placements = room.take(&part.demand, &counts).ok_or(Misfit::Together)?;
        placements.iter_mut().for_each(|placement| room.top_up(placement, &part.demand));
        return Ok(placements);
    }
    let pieces: Vec<_> =
        set.parts.iter().enumerate().map(|(number, part)| Piece::new(&room, number, part)).collect();
    pieces.iter().try_for_each(|it| alone(it.number, &room.only(&it.selected), &it.part).map(drop))?;
    let mut search = Backtrack::new(&pieces, room.nodes.budget, *steps);
    let found = match &set.within {
        None => search.run(&room),
        Some(label) => search.run_within(&room, label),
    };
    *steps = search.limit.saturating_sub(search.budget.spent()) as usize;
    found.ok_or(if search.cut_short { Misfit::SearchLimit } else { Misfit::Together })
}

/// What each part took so far, with its position among the pieces.
type Taken = Vec<(usize, Vec<ResourceAllocated>)>;

/// A part with the nodes that match its selector in place of that, which can be too long to ask for each group.
struct Piece {
    number: usize,
    part: Part,
    selected: FixedBitSet,
}

impl Piece {
    fn new(room: &Room<'_>, number: usize, part: &Part) -> Self {
        let demand = Demand { preferred_nodes: part.demand.preferred_nodes.clone(), ..part.demand.share(1) };
        let selected = room.selected(&part.demand);
        Self { number, part: Part { demand, within: part.within.clone(), ..*part }, selected }
    }

    fn among(&self, room: &Room<'_>) -> FixedBitSet {
        room.nodes.budget.spend(8 + self.selected.len() / 1024);
        let mut among = self.selected.clone();
        among.intersect_with(room.allowed());
        among
    }

    fn fit(&self, room: &Room<'_>) -> Option<Counts> {
        gang::fit(&room.only(&self.among(room)), &self.part).ok()
    }
}

struct Backtrack<'p> {
    /// The largest processes come first, as they have the least choice.
    pieces: Vec<&'p Piece>,
    budget: &'p Budget,
    limit: u64,
    /// Whether some way was left untried.
    cut_short: bool,
}

impl<'p> Backtrack<'p> {
    fn new(pieces: &'p [Piece], budget: &'p Budget, steps: usize) -> Self {
        let mut pieces: Vec<_> = pieces.iter().collect();
        pieces.sort_by_key(|Piece { part: Part { demand, .. }, .. }| {
            let amounts = &demand.amounts;
            std::cmp::Reverse((
                demand.exclusive,
                demand.gpu.is_some(),
                amounts[Amount::Cpu],
                amounts[Amount::Memory],
            ))
        });
        Self { pieces, budget, limit: budget.spent() + steps as u64, cut_short: false }
    }

    fn spend(&mut self, steps: usize) -> Option<()> {
        self.budget.spend(steps);
        let has_more = self.budget.spent() < self.limit;
        self.cut_short |= !has_more;
        has_more.then_some(())
    }

    /// It tries the quick way in every group before the long way in any, so that a hard group hides no easy one.
    fn run_within(&mut self, room: &Room<'_>, label: &Name) -> Option<Vec<ResourceAllocated>> {
        let group = |value: &Name| {
            let mut group =
                super::filter::labelled(room.nodes, label, std::slice::from_ref(value)).into_owned();
            group.intersect_with(room.allowed());
            group
        };
        let needed = Amounts::from_fn(|amount| {
            let each =
                self.pieces.iter().map(|it| it.part.demand.amounts[amount].saturating_mul(it.part.processes));
            each.fold(0, u64::saturating_add)
        });
        let (first, resume_at) = (self.pieces[0], room.nodes.resume_at);
        let (mut among, mut hard, mut found) = (first.among(room), Vec::new(), None);
        let mut tried = FixedBitSet::with_capacity(room.allowed().len());
        let mut visit = |id: NodeId| {
            if tried.contains(id.at()) || (Some(id) != resume_at && room.fit(id, &first.part.demand) == 0) {
                return true;
            }
            let value = room.nodes[id].record.capacity.label(label);
            if self.spend(1).is_none() {
                // Unless it has come no further, which would keep a later search at the same place.
                room.nodes.stopped_at.set(Some(NodeId(id.0 + u32::from(Some(id) == resume_at))));
                return false;
            }
            let Some((value, nodes)) = value.map(|value| (value, group(value))) else { return true };
            tried.union_with(&nodes);
            if room.has_in_all(&nodes, &needed) {
                found = self.in_turn(room.only(&nodes)).map(|taken| self.finish(taken));
                hard.push(value);
            }
            found.is_none()
        };
        among.remove_range(..resume_at.map_or(0, |id| id.at().min(among.len())));
        if resume_at.filter(|id| room.allowed().contains(id.at())).is_none_or(&mut visit) {
            room.candidates(&first.part.demand, 1, &among, visit);
        }
        found.or_else(|| {
            hard.into_iter().find_map(|value| {
                self.spend(STEPS_PER_GROUP)?;
                self.exhaustively(&room.only(&group(value))).map(|taken| self.finish(taken))
            })
        })
    }

    fn run(&mut self, room: &Room<'_>) -> Option<Vec<ResourceAllocated>> {
        self.in_turn(room.clone()).or_else(|| self.exhaustively(room)).map(|taken| self.finish(taken))
    }

    fn finish(&self, (mut room, mut taken): (Room<'_>, Taken)) -> Vec<ResourceAllocated> {
        taken.sort_by_key(|&(at, _)| self.pieces[at].number);
        for (at, placements) in &mut taken {
            for placement in placements {
                placement.part = self.pieces[*at].number as u32;
                room.top_up(placement, &self.pieces[*at].part.demand);
            }
        }
        taken.into_iter().flat_map(|(_, placements)| placements).collect()
    }

    /// Gives each part the place that it would get alone, in what the earlier ones left.
    fn in_turn<'a>(&self, mut room: Room<'a>) -> Option<(Room<'a>, Taken)> {
        let take = |(at, piece): (usize, &&Piece)| {
            let counts = piece.fit(&room)?;
            Some((at, room.take(&piece.part.demand, &counts)?))
        };
        let taken = self.pieces.iter().enumerate().map(take).collect::<Option<_>>()?;
        Some((room, taken))
    }

    fn exhaustively<'a>(&mut self, room: &Room<'a>) -> Option<(Room<'a>, Taken)> {
        if self.pieces.iter().any(|piece| piece.fit(room).is_none()) {
            return None;
        }
        let candidates: Vec<Vec<NodeId>> = (self.pieces.iter())
            .map(|piece| {
                let mut ids = Vec::new();
                room.walk(&piece.part.demand, 1, &piece.among(room), |id, _| {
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
            self.pieces.iter().filter_map(|it| Some(it.part.demand.gpu.as_ref()?.amount)).collect();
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
        let Some(Piece { part, .. }) = self.pieces.get(at).copied() else {
            return Some((room.clone(), Taken::new()));
        };
        self.spend(1)?;
        let fits: Counts = candidates[at].iter().map(|&id| (id, room.fit(id, &part.demand))).collect();
        self.share_out(room, part, &fits, &mut Counts::new(), &mut |search, counts| {
            search.spend(4)?;
            let mut room = room.clone();
            let placements = room.take(&part.demand, counts)?;
            let (room, mut taken) = search.place_from(at + 1, &room, candidates)?;
            taken.push((at, placements));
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
