//! The port on which an allocation's processes meet, on its first node.

use std::ops::Range;

use foldhash::HashSet;

use super::Planner;

/// Just below the usual ones.
const SPARE: Range<u16> = 18_000..20_000;

impl Planner<'_> {
    /// The port for the grant `number` on a node, if its usual one is taken. That is rare, so most grants
    /// store none.
    pub fn spare_port(&self, node: &str, number: u64) -> Option<u16> {
        let id = self.nodes.find(node).filter(|&id| self.nodes.has_port_of(id, number))?;
        let holders = self.nodes.holders(id).into_iter();
        let taken: HashSet<u16> =
            holders.filter_map(|other| self.allocations.live(other).details.spare_port).collect();
        SPARE.into_iter().find(|port| !taken.contains(port))
    }
}
