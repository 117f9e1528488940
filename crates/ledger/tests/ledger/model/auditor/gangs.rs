//! Gangs: how many like processes fit, and whether a grant lies as its layout says.

use std::collections::{BTreeMap, BTreeSet};

use allotment_ledger::RejectionKind::{self, NotNow};
use allotment_resources::*;

use super::fit::{Offer, needs};
use super::requests::expected_placement;
use super::{Auditor, Seen};

/// Above this many nodes, the ledger may settle for a few more nodes than the fewest.
const SEEN_WHOLE: usize = 64;

/// How many processes each node can take, for those that can take any.
type Rooms<'a> = BTreeMap<&'a Name, u64>;

/// What `n` processes need together.
pub(super) fn times(demand: &Demand, n: u64) -> Demand {
    let mut all = demand.clone();
    all.amounts.iter_mut().for_each(|(_, units)| *units *= n);
    all.more_cpu *= n;
    all.resources = demand.resources.iter().map(|(name, count)| (name.clone(), Count(count.0 * n))).collect();
    if let Some(GpuRequest { amount: GpuAmount::Cards { count, .. }, .. }) = &mut all.gpu {
        *count *= n;
    }
    all
}

/// The node's value of the label `within`. With no label, all nodes have the same.
pub(super) fn value<'a>(node: &'a Seen, within: &Option<Name>) -> Option<&'a Name> {
    let (node, within) = (&node.record.capacity, within.as_ref()?);
    let labels = node.labels.iter().find(|(key, _)| *key == within);
    labels.map(|(_, value)| value).or((within == "name").then_some(&node.name))
}

fn largest_first(rooms: &Rooms) -> Vec<u64> {
    let mut sizes: Vec<u64> = rooms.values().copied().collect();
    sizes.sort_by(|a, b| b.cmp(a));
    sizes
}

/// `each` on every node but the last, which has the remainder.
fn per_node(processes: u64, each: u64) -> Vec<u64> {
    (0..processes.div_ceil(each)).map(|at| each.min(processes - at * each)).collect()
}

fn hold(rooms: &Rooms, layout: Layout, processes: u64) -> bool {
    let sizes = largest_first(rooms);
    let Layout::PerNode(each) = layout else { return sizes.iter().sum::<u64>() >= processes };
    let counts = per_node(processes, each);
    counts.len() <= sizes.len() && counts.iter().zip(&sizes).all(|(count, size)| count <= size)
}

impl Auditor {
    /// By the value of the part's label.
    fn groups(&self, part: &Part, kind: RejectionKind) -> BTreeMap<Option<&Name>, Rooms<'_>> {
        let shares = (1..=part.processes).map(|n| times(&part.demand, n));
        let shares: Vec<_> = shares.map(|share| (needs(&share, kind), share)).collect();
        let mut groups = BTreeMap::<_, Rooms>::new();
        for (name, node) in &self.nodes {
            let offer = Offer::new(node, kind);
            let room = shares.iter().take_while(|(needs, share)| offer.meets(needs, share)).count();
            if room > 0 {
                groups.entry(value(node, &part.within)).or_default().insert(name, room as u64);
            }
        }
        groups
    }

    /// The largest gang of such processes that fits, up to the part's own size.
    pub(super) fn most(&self, part: &Part, kind: RejectionKind) -> u64 {
        let groups = self.groups(part, kind);
        (1..=part.processes).rfind(|&n| groups.values().any(|rooms| hold(rooms, part.layout, n))).unwrap_or(0)
    }

    /// Judges by the books as they were before the grant.
    pub(super) fn check_parts(&self, set: &Parts, placements: &[ResourceAllocated], first_part: u32) {
        let values = |placements: &[ResourceAllocated], within| {
            placements.iter().map(|placed| value(&self.nodes[&placed.node], within)).collect::<BTreeSet<_>>()
        };
        assert_eq!(values(placements, &set.within).len(), 1, "the set is not within one value");
        let by_part: Vec<_> = placements.chunk_by(|a, b| a.part == b.part).collect();
        assert_eq!(by_part.len(), set.parts.len(), "Atomic: not every part is placed, in order");
        for ((number, part), own) in (first_part..).zip(&set.parts).zip(by_part) {
            let counts: Rooms = own.iter().map(|placed| (&placed.node, placed.processes.into())).collect();
            assert_eq!((counts.len(), counts.values().sum()), (own.len(), part.processes), "Atomic: {own:?}");
            assert_eq!(values(own, &part.within).len(), 1, "the gang is not within one value");
            if let Layout::PerNode(each) = part.layout {
                assert_eq!(
                    largest_first(&counts),
                    per_node(part.processes, each),
                    "not so many on each node"
                );
            }
            for placed in own {
                assert!(placed.processes > 0, "a placement has no process");
                let others = placements.iter().filter(|&other| !std::ptr::eq(other, placed));
                let offer = Offer::new(&self.nodes[&placed.node], NotNow).less(others);
                let share = times(&part.demand, placed.processes.into());
                assert!(offer.meets(&needs(&share, NotNow), &share), "Conserved: no room for {placed:?}");
                let expected = expected_placement(&offer, &share, placed);
                assert_eq!(
                    *placed,
                    ResourceAllocated { processes: placed.processes, part: number, ..expected }
                );
            }
            // In a set, wishes give way to fitting the parts together.
            if set.parts.len() == 1 {
                self.check_preferences(part, &counts);
                self.check_layout(part, &counts);
            }
        }
    }

    /// If the first few preferred nodes are all that the gang could want, it uses no others.
    fn check_preferences(&self, part: &Part, counts: &Rooms) {
        let layout = if part.layout == Layout::Spread { Layout::PerNode(1) } else { part.layout };
        let preferred = &part.demand.preferred_nodes;
        for first in (1..=preferred.len()).map(|few| &preferred[..few]) {
            let suffice = self.groups(part, NotNow).into_values().any(|mut rooms| {
                rooms.retain(|name, _| first.contains(name));
                hold(&rooms, layout, part.processes)
            });
            assert!(!suffice || counts.keys().all(|name| first.contains(name)), "{first:?} would do");
        }
    }

    fn check_layout(&self, part: &Part, counts: &Rooms) {
        let groups = self.groups(part, NotNow);
        let rooms = groups.values().find(|rooms| counts.keys().all(|name| rooms.contains_key(name))).unwrap();
        match part.layout {
            Layout::Pack if part.demand.preferred_nodes.is_empty() && rooms.len() <= SEEN_WHOLE => {
                let fewer: u64 = largest_first(rooms)[..counts.len() - 1].iter().sum();
                assert!(fewer < part.processes, "{counts:?} are not the fewest of {rooms:?}");
            }
            Layout::Spread => {
                let large_enough = groups.values().filter(|rooms| hold(rooms, part.layout, part.processes));
                let most = large_enough.map(|rooms| rooms.len().min(part.processes as usize)).max();
                assert_eq!(Some(counts.len()), most, "{counts:?} are not the most of {groups:?}");
                let highest = largest_first(counts)[0];
                let is_even =
                    counts.iter().all(|(name, &count)| count + 1 >= highest || count == rooms[name]);
                assert!(is_even, "{counts:?} are not as even as {rooms:?} allow");
            }
            _ => {}
        }
    }
}
