//! Counts how many of a request's processes would fit, as nodes gain room one by one.
//!
//! Enough of them is needed for a fit, and for one process or a plain gang it is also sufficient. So a sweep over any
//! number of endings asks the ordinary placement about once.

use allotment_resources::{Demand, Layout, Name, Need};
use foldhash::HashMap;
use smallvec::SmallVec;

use crate::Node;
use crate::records::NodeId;

/// For each part.
type Counts = SmallVec<[u64; 2]>;

#[derive(Default)]
pub(in crate::planner) struct Processes {
    /// With the node's value of the `within` label.
    by_node: HashMap<NodeId, (Option<Name>, Counts)>,
    by_value: HashMap<Option<Name>, Counts>,
    /// How many values have enough.
    enough: usize,
    /// The node that last counted towards a value which has enough.
    pub latest: Option<NodeId>,
}

/// Each part's demand; the processes that count only together, and the most that count on one node; and how many
/// are needed.
fn parts(need: &Need) -> impl Iterator<Item = (&Demand, u64, u64, u64)> {
    let layout =
        move |at: usize| if let Need::Parts(set) = need { set.parts[at].layout } else { Layout::Pack };
    need.demands().enumerate().map(move |(at, (demand, all))| match layout(at) {
        Layout::PerNode(each) => (demand, each, each, all / each * each),
        Layout::Pack | Layout::Spread => (demand, 1, all, all),
    })
}

impl Processes {
    pub fn are_enough(&self, need: &Need) -> bool {
        self.enough > 0 || *need == Need::NoNode
    }

    /// In place of what the node counted before.
    pub fn count(&mut self, need: &Need, id: NodeId, node: &Node) {
        let fit = |(demand, least, most, _)| {
            Some(node.available.room_for(demand)).filter(|&fit| fit >= least).map_or(0, |fit| fit.min(most))
        };
        let counts: Counts = parts(need).map(fit).collect();
        if let Some((value, old)) = self.by_node.remove(&id) {
            self.change(need, value, &old, |sum, count| sum - count);
        }
        if counts.iter().any(|&count| count > 0) {
            let label = match need {
                Need::Parts(set) if set.parts.len() == 1 => {
                    set.parts[0].within.as_ref().or(set.within.as_ref())
                }
                Need::Parts(set) => set.within.as_ref(),
                _ => None,
            };
            let value = label.and_then(|label| node.record.capacity.label(label)).cloned();
            if self.change(need, value.clone(), &counts, |sum, count| sum + count) {
                self.latest = Some(id);
            }
            self.by_node.insert(id, (value, counts));
        }
    }

    /// Says whether the value then has enough.
    fn change(&mut self, need: &Need, value: Option<Name>, counts: &Counts, by: fn(u64, u64) -> u64) -> bool {
        let sums = self.by_value.entry(value).or_insert_with(|| counts.iter().map(|_| 0).collect());
        let has_enough = |sums: &Counts| parts(need).zip(sums).all(|((.., needed), &sum)| sum >= needed);
        self.enough -= usize::from(has_enough(sums));
        sums.iter_mut().zip(counts).for_each(|(sum, &count)| *sum = by(*sum, count));
        self.enough += usize::from(has_enough(sums));
        has_enough(sums)
    }
}
