//! *Explained*: a rejection names real intruders, and names some where they alone stand in its way.

use allotment_ledger::RejectionKind::NotNow;
use allotment_ledger::*;
use allotment_resources::Need;

use super::fit::{Offer, is_suitable, needs};
use super::{Auditor, Command};

impl Auditor {
    pub(super) fn check_intrusions(&self, command: &Command, rejection: &Rejection) {
        let card = |Intrusion { node, gpu, .. }: &Intrusion| {
            self.nodes[node].record.capacity.gpus.iter().find(|card| card.id == *gpu).unwrap()
        };
        assert!(rejection.intrusions.len() <= if rejection.kind == NotNow { 8 } else { 0 }, "{rejection}");
        for intrusion in &rejection.intrusions {
            assert!(card(intrusion).intruders.contains(&intrusion.intruder), "Explained: {rejection}");
            assert!(
                rejection.to_string().contains(&intrusion.intruder.pid.to_string()),
                "Explained: {rejection}"
            );
        }
        let Command::Request { request, .. } = command else { return };
        let Need::Node(demand) = &request.need else { return };
        assert!(
            rejection.intrusions.iter().all(|it| demand.exclusive || is_suitable(card(it), demand)),
            "Explained: {rejection}"
        );
        if self.has_node(demand, NotNow) {
            assert_eq!(rejection.intrusions, [], "Explained: the cards are not at fault");
        } else if rejection.kind == NotNow {
            let needs = needs(demand, NotNow);
            let mut cleared =
                self.nodes.values().map(|node| Offer::new(node, NotNow).heeding_intruders(false));
            let would_fit = cleared.any(|offer| offer.meets(&needs, demand));
            assert!(!would_fit || !rejection.intrusions.is_empty(), "Explained: {rejection}");
        }
    }
}
