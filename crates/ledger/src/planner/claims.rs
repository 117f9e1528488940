//! Claims: the owner of a process that uses cards without a grant gets those very cards.

use allotment_resources::{
    Demand, GpuAllocated, GpuDevice, GpuMillis, NAME_LABEL, Need, ResourceRequest, Selector,
};

use super::{Miss, Offer, Planner, placement};
use crate::schedule::QueuePosition;
use crate::{Error, Holdings, Node};

impl Planner<'_> {
    /// The cards of process `pid`, and the rest of the request, confined to their node.
    pub fn claim(
        &self,
        request: &ResourceRequest,
        demand: &Demand,
        pid: u32,
    ) -> Result<(Box<[GpuAllocated]>, ResourceRequest), Error> {
        let unfit = |problem| Error::Unfit { field: "request.claim_pid".to_owned(), problem };
        let node = self.node_of_intruder(demand, pid).map_err(unfit)?;
        let cards = claimed_cards(node, pid, &request.user).map_err(unfit)?;
        let selector = Some(Selector::In(NAME_LABEL.into(), [node.record.name().clone()].into()));
        Ok((
            cards,
            ResourceRequest { need: Need::Node(Demand { selector, ..demand.clone() }), ..request.clone() },
        ))
    }

    fn node_of_intruder(&self, demand: &Demand, pid: u32) -> Result<&Node, String> {
        let mut nodes = placement::intruded(self.nodes).filter(|node| {
            let capacity = &node.record.capacity;
            capacity.gpus.iter().any(|card| is_used_by(card, pid))
                && demand.selector.as_ref().is_none_or(|selector| selector.matches(capacity))
        });
        match (nodes.next(), nodes.next()) {
            (Some(node), None) => Ok(node),
            (Some(one), Some(other)) => Err(format!(
                "is {pid}, which is a process on both {:?} and {:?}; name the node",
                one.record.name(),
                other.record.name()
            )),
            (None, _) => Err(format!(
                "is {pid}, and no such process uses a GPU without a grant; `allot nodes` lists those that do"
            )),
        }
    }

    /// For an offer to which the claimed cards have been added.
    pub fn keep_to_limits(&self, request: &ResourceRequest, offer: Offer) -> Result<Offer, Miss> {
        let (cluster, claimed) = (self.cluster_for(request), &offer.placements[0]);
        let is_left = |id| cluster[id].available.can_fulfill_allocated(claimed);
        if self.nodes.find(&claimed.node).is_some_and(|id| cluster.is_booked(id) && !is_left(id)) {
            return Err(Miss::Explained(self.kept_for_booking(offer.all_placements(), &request.pools, None)));
        }
        let takes = Holdings::of_parts(offer.all_placements(), &request.pools);
        let excesses = self
            .tenants
            .quota(&request.tenant)
            .map(|quota| self.excesses(quota, request, QueuePosition::Last, &takes));
        excesses
            .filter(|excesses| !excesses.is_empty())
            .map_or(Ok(offer), |excesses| Err(Miss::Quota(excesses, None)))
    }
}

fn is_used_by(card: &GpuDevice, pid: u32) -> bool {
    card.intruders.iter().any(|intruder| intruder.pid == pid)
}

fn claimed_cards(node: &Node, pid: u32, user: &str) -> Result<Box<[GpuAllocated]>, String> {
    let cards = node.record.capacity.gpus.iter().zip(node.available.gpu());
    let claim = |(device, card): (&GpuDevice, &allotment_resources::Card)| {
        let id = &device.id;
        // An agent that cannot see a process names no user, and then anyone may answer for it.
        if let Some(other) = device.intruders.iter().find(|it| !it.user.is_empty() && it.user != user) {
            return Err(format!(
                "is {pid}, and process {} on GPU {id:?} belongs to user {:?}, not {user:?}; only they can claim \
                 the card, or an operator who names them with --user",
                other.pid, other.user
            ));
        }
        if device.unhealthy || card.clients > 0 {
            return Err(format!(
                "is {pid}, whose GPU {id:?} is unhealthy or granted to someone; stop the process, and ask for a card"
            ));
        }
        Ok(GpuAllocated {
            id: id.clone(),
            index: device.index,
            millis: GpuMillis::CARD,
            slots: 1,
            memory: device.memory,
            sharing: None,
        })
    };
    cards.filter(|(device, _)| is_used_by(device, pid)).map(claim).collect()
}
