//! The port on which an allocation's processes meet, on its first node.

use std::ops::Range;

use crate::{Allocation, Ledger};

/// Both lie above the well-known services, and below the ports that Linux hands out.
const USUAL: Range<u16> = 20_000..30_000;
const SPARE: Range<u16> = 18_000..20_000;
/// A node with more allocations runs no distributed jobs, and a look at them all would slow each grant.
const MOST_HOLDERS: usize = 1024;

fn usual_port(number: u64) -> u16 {
    USUAL.start + (number % USUAL.len() as u64) as u16
}

impl Allocation {
    /// No other live allocation had it on the first node at the grant. `None` without a node.
    pub fn port(&self) -> Option<u16> {
        self.placements.first().map(|_| self.details.spare_port.unwrap_or(usual_port(self.id.number)))
    }
}

impl Ledger {
    /// The port for the grant `number` on a node, if its usual one is taken. That is rare, so most grants
    /// store none.
    pub(crate) fn spare_port(&self, node: &str, number: u64) -> Option<u16> {
        let holders = self.nodes.unsorted_holders(self.nodes.find(node)?);
        let usual = usual_port(number);
        if holders.len() > MOST_HOLDERS || holders.iter().all(|&other| usual_port(other) != usual) {
            return None;
        }
        let taken: Vec<u16> =
            holders.iter().filter_map(|&other| self.allocations[other].details.spare_port).collect();
        SPARE.into_iter().find(|port| !taken.contains(port))
    }
}
