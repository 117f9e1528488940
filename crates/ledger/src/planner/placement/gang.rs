//! Fits like processes on unequal nodes. It is exact: if they fit at all, it finds a way.

use std::cmp::Reverse;

use allotment_resources::{Layout, Part};
use foldhash::HashMap;

use super::room::{Counts, Room};
use crate::MAX_PLACEMENTS;
use crate::records::NodeId;

/// Nodes to look at after there are enough, in case they are larger or fit the remainder better.
const LOOK_FURTHER: usize = 64;

/// The nodes found so far that share one value of the `within` label.
#[derive(Default)]
struct Group {
    fits: Counts,
    /// How many processes they can take, under the layout.
    total: u64,
}

impl Group {
    fn add(&mut self, id: NodeId, fit: u64, part: &Part) {
        let (fit, more) = match part.layout {
            Layout::Pack | Layout::Spread => (fit, fit.min(part.processes)),
            Layout::PerNode(each) if fit >= each => (each, each),
            // One node may take a remainder, so only the largest of these counts.
            Layout::PerNode(each) => (fit, fit.saturating_sub(self.total % each)),
        };
        if fit > 0 {
            self.fits.push((id, fit));
            self.total += more;
        }
    }

    /// Whether more nodes would be of no use.
    fn is_complete(&self, part: &Part) -> bool {
        self.total >= part.processes
            && (part.layout != Layout::Spread
                || self.fits.len() as u64 >= part.processes.min(MAX_PLACEMENTS as u64))
    }
}

/// Where the processes go; or else the most of them that fit.
pub(super) fn fit(room: &Room<'_>, part: &Part) -> Result<Counts, u64> {
    let preferred: Vec<NodeId> =
        part.demand.preferred_nodes.iter().filter_map(|name| room.nodes.find(name)).collect();
    let groups = gather(room, part, &preferred);
    let rank = |group: &Group| (group.is_complete(part), group.total.min(part.processes), group.fits.len());
    // The first of equals, which is the one with the largest nodes.
    let mut best = groups.into_iter().min_by_key(|group| Reverse(rank(group))).unwrap_or_default();
    if best.total < part.processes {
        return Err(best.total);
    }
    best.fits.sort_by_cached_key(|&(id, fit)| {
        let node = &room.nodes[id].record.capacity;
        (!preferred.contains(&id), Reverse(fit), node.gpus.len(), Reverse(node.performance))
    });
    Ok(match part.layout {
        Layout::Pack => pack(best.fits, part.processes, &preferred),
        Layout::Spread => match spread(best.fits, part.processes) {
            Some(counts) => counts,
            // A wish does not decide whether the gang is granted, and larger nodes may be yet to be seen.
            None => fit(room, &Part { layout: Layout::Pack, ..part.clone() })?,
        },
        Layout::PerNode(each) => per_node(best.fits, part.processes, each),
    })
}

/// Collects nodes, the roomier ones first, until one group is complete or there are no more.
fn gather(room: &Room<'_>, part: &Part, preferred: &[NodeId]) -> Vec<Group> {
    let (mut groups, mut places) = (Vec::<Group>::new(), HashMap::default());
    let mut values = room.nodes.label_values.borrow_mut();
    part.within.iter().for_each(|label| values.prepare(label, room.nodes));
    let mut winner = None;
    let mut add = |id: NodeId, fit: u64| {
        let value = part.within.as_ref().map(|_| values.number(id, room.nodes));
        let at = *places.entry(value).or_insert(groups.len());
        groups.resize_with(groups.len().max(at + 1), Group::default);
        groups[at].add(id, fit, part);
        winner = winner.or(groups[at].is_complete(part).then_some(at));
        winner.is_some()
    };
    let (mut unseen, mut complete) = (room.selected(&part.demand), false);
    for &id in preferred {
        if !complete && unseen.contains(id.at()) {
            unseen.remove(id.at());
            complete = add(id, room.fit(id, &part.demand));
        }
    }
    let mut further = if complete { 0 } else { LOOK_FURTHER };
    for least in thresholds(part) {
        if further == 0 {
            break;
        }
        let mut seen = Vec::new();
        room.walk(&part.demand, least, &unseen, |id, fit| {
            seen.push(id);
            further -= usize::from(add(id, fit));
            further > 0
        });
        seen.into_iter().for_each(|id| unseen.remove(id.at()));
    }
    match winner {
        Some(at) => vec![groups.swap_remove(at)],
        None => groups,
    }
}

/// The numbers of processes for which to ask the index, in turn. The last is 1, so that a gang that does
/// not fit learns how much of it would.
fn thresholds(part: &Part) -> Vec<u64> {
    match part.layout {
        Layout::Pack => {
            std::iter::successors(Some(part.processes), |&n| (n > 1).then_some(n * 3 / 4)).collect()
        }
        Layout::Spread => vec![1],
        Layout::PerNode(each) => [each, part.processes % each, 1].into_iter().filter(|&n| n > 0).collect(),
    }
}

/// Fills the largest nodes, and puts the remainder on the smallest that can take it.
fn pack(fits: Counts, mut left: u64, preferred: &[NodeId]) -> Counts {
    let mut counts = Counts::new();
    for (at, &(id, fit)) in fits.iter().enumerate() {
        if fit >= left {
            let enough = fits[at..].iter().filter(|&&(_, fit)| fit >= left);
            let tightest = enough.min_by_key(|(id, fit)| (!preferred.contains(id), *fit));
            counts.push((tightest.map_or(id, |&(id, _)| id), left));
            break;
        }
        counts.push((id, fit));
        left -= fit;
    }
    counts
}

/// As evenly as the nodes allow. `None` if that takes more placements than an allocation may have.
fn spread(mut fits: Counts, processes: u64) -> Option<Counts> {
    let taken_at =
        |fits: &[(NodeId, u64)], level: u64| fits.iter().map(|&(_, fit)| fit.min(level)).sum::<u64>();
    fits.truncate(MAX_PLACEMENTS);
    if taken_at(&fits, processes) < processes {
        return None;
    }
    // The highest level to which all can be filled without passing the number of processes.
    let (mut level, mut too_high) = (0, processes + 1);
    while level + 1 < too_high {
        let middle = level.midpoint(too_high);
        if taken_at(&fits, middle) <= processes { level = middle } else { too_high = middle }
    }
    let mut left = processes - taken_at(&fits, level);
    for (_, fit) in &mut fits {
        let one_more = u64::from(left > 0 && *fit > level);
        (*fit, left) = ((*fit).min(level) + one_more, left - one_more);
    }
    fits.retain(|&(_, count)| count > 0);
    Some(fits)
}

/// None of `fits` is above `each`.
fn per_node(fits: Counts, processes: u64, each: u64) -> Counts {
    let (mut full, short): (Counts, Counts) = fits.into_iter().partition(|&(_, fit)| fit == each);
    let spare = full.split_off((processes / each) as usize);
    let last = short
        .iter()
        .chain(&spare)
        .find(|&&(_, fit)| fit >= processes % each)
        .map(|&(id, _)| (id, processes % each));
    full.extend(last.filter(|&(_, remainder)| remainder > 0));
    full
}
