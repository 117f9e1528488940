//! What a listing or a watch lets through.

use allotment_ledger::{
    Allocation, AllocationChange, AllocationId, Booking, Change, EVERY_TENANT, NodeRecord, Waiting,
};
use allotment_resources::limits::{MAX_ENTRIES, MAX_IDS};
use allotment_resources::{Name, NameMap, Terms};

use crate::check::{self, Invalid, Within};
use crate::pb;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Filter {
    /// Sorted.
    nodes: Vec<Name>,
    /// By number. An id that no ledger gives is left out, and so matches nothing.
    ids: Option<Vec<AllocationId>>,
    tenant: Name,
    user: Name,
    tags: NameMap<Name>,
    /// The only tenant that the caller may see. Unlike `tenant`, it holds no node or pool back.
    confined_to: Option<Name>,
}

impl Filter {
    pub fn new(filter: Option<&pb::Filter>) -> Result<Self, Invalid> {
        filter.map_or_else(|| Ok(Self::default()), Self::check).within("filter")
    }

    fn check(filter: &pb::Filter) -> Result<Self, Invalid> {
        let mut nodes = check::names("nodes", &filter.nodes, MAX_IDS)?;
        nodes.sort();
        let ids = check::names("allocation_ids", &filter.allocation_ids, MAX_IDS)?;
        let ids = (!ids.is_empty()).then(|| {
            let mut ids: Vec<AllocationId> = ids.iter().filter_map(|id| id.parse().ok()).collect();
            ids.sort_by_key(|id| (id.number, id.ledger));
            ids.dedup();
            ids
        });
        Ok(Self {
            nodes,
            ids,
            tenant: check::optional_name("tenant", &filter.tenant)?,
            user: check::optional_name("user", &filter.user)?,
            tags: check::texts("tags", &filter.tags, MAX_ENTRIES)?,
            confined_to: None,
        })
    }

    #[must_use]
    pub fn confined_to(self, tenant: Name) -> Self {
        Self { confined_to: Some(tenant), ..self }
    }

    /// The only allocations that can pass, oldest first, if the filter names them.
    pub fn ids(&self) -> Option<&[AllocationId]> {
        self.ids.as_deref()
    }

    /// Empty for any.
    pub fn nodes(&self) -> &[Name] {
        &self.nodes
    }

    fn has_node(&self, name: &Name) -> bool {
        self.nodes.binary_search(name).is_ok()
    }

    /// Whether any node can pass.
    pub fn is_only_of_nodes(&self) -> bool {
        self.ids.is_none() && self.tenant.is_empty() && self.user.is_empty() && self.tags.is_empty()
    }

    pub fn passes_allocation(&self, allocation: &Allocation) -> bool {
        self.passes_on(allocation, &[])
    }

    /// As if it were on `more_nodes` too.
    fn passes_on(&self, allocation: &Allocation, more_nodes: &[Name]) -> bool {
        let taken = allocation.placements.iter().chain(allocation.companions());
        let mut nodes = taken.map(|placement| &placement.node).chain(more_nodes);
        let order = |id: &AllocationId| (id.number, id.ledger);
        (self.nodes.is_empty() || nodes.any(|node| self.has_node(node)))
            && self.ids().is_none_or(|ids| ids.binary_search_by_key(&order(&allocation.id), order).is_ok())
            && self.passes_owner_of(&allocation.terms)
    }

    /// Whether an allocation with these terms can pass.
    pub fn passes_owner_of(&self, terms: &Terms) -> bool {
        self.passes_owner(&terms.tenant, &terms.user, &terms.tags)
    }

    fn passes_owner(&self, tenant: &Name, user: &Name, tags: &NameMap<Name>) -> bool {
        (self.tenant.is_empty() || self.tenant == *tenant)
            && self.confined_to.as_ref().is_none_or(|only| only == tenant)
            && (self.user.is_empty() || self.user == *user)
            && self.tags.iter().all(|(key, value)| tags.get(key) == Some(value))
    }

    pub fn passes_waiting(&self, Waiting { request, .. }: &Waiting) -> bool {
        self.passes_terms(request)
    }

    /// For what has no node yet: a waiting request, or a job.
    pub fn passes_terms(&self, terms: &Terms) -> bool {
        self.nodes.is_empty() && self.ids.is_none() && self.passes_owner_of(terms)
    }

    pub fn passes_booking(&self, booking: &Booking) -> bool {
        let Booking { request, drain, .. } = booking;
        (self.nodes.is_empty() || booking.nodes().any(|node| self.has_node(node)))
            && self.ids.is_none()
            && match drain {
                Some(_) => self.is_only_of_nodes(),
                None => self.passes_owner(&request.tenant, &request.user, &request.tags),
            }
    }

    /// For its quota.
    pub fn passes_tenant(&self, tenant: &Name) -> bool {
        self.passes_account(tenant, &Name::default())
    }

    fn passes_account(&self, tenant: &Name, user: &Name) -> bool {
        let as_owner = self.passes_owner(tenant, user, &NameMap::default());
        self.nodes.is_empty()
            && self.ids.is_none()
            && (as_owner || (tenant == EVERY_TENANT && self.is_empty()))
    }

    pub fn passes_node(&self, node: &NodeRecord) -> bool {
        self.is_only_of_nodes() && (self.nodes.is_empty() || self.has_node(node.name()))
    }

    /// Whether pools, and events of the whole cluster, pass.
    pub fn is_empty(&self) -> bool {
        self.is_only_of_nodes() && self.nodes.is_empty()
    }

    pub fn passes(&self, change: &Change) -> bool {
        match change {
            Change::Allocation(AllocationChange::Resized, resized) => {
                self.passes_on(resized, resized.vacated())
            }
            Change::Allocation(_, allocation) | Change::Judged(_, allocation) => {
                self.passes_allocation(allocation)
            }
            Change::Node(_, node) => self.passes_node(node),
            Change::Queued(waiting) | Change::Dequeued(_, waiting) => self.passes_waiting(waiting),
            Change::Booking(_, booking) => self.passes_booking(booking),
            Change::Job(event) => self.passes_terms(&event.terms),
            Change::Quota(tenant, _) => self.passes_tenant(tenant),
            Change::Used(tenant, used) => self.passes_account(tenant, &used.user),
            Change::PoolSet(..) | Change::PoolRemoved(..) | Change::MassSilence(_) => self.is_empty(),
        }
    }
}

#[cfg(test)]
mod tests {
    use allotment_ledger::{Ledger, RequestKey, Settings};
    use allotment_resources::{RuleStatus, Verdict};
    use prost::Message;

    use super::*;
    use crate::Fields;
    use crate::FromInternal;
    use crate::pb::{event::Subject, request_resources_response::Result as Answer};

    #[test]
    fn a_companion_and_a_verdict_reach_the_holder_and_those_who_watch_the_evaluators_node() {
        let mut ledger = Ledger::new(1 << 40, Settings::default());
        for (name, cpu_cores, evaluator_images) in [("a", 4, vec![]), ("b", 1, vec!["judge".to_owned()])] {
            let node =
                pb::NodeCapacity { name: name.into(), cpu_cores, evaluator_images, ..Default::default() };
            ledger.report(check::node(&node).unwrap()).unwrap();
        }
        let profiler_rules = vec![pb::ProfilerRuleConfiguration {
            rule_configuration_name: "check".into(),
            rule_evaluator_image: "judge".into(),
            ..Default::default()
        }];
        let request = pb::ResourceRequest { cpu_millis: Some(2000), profiler_rules, ..Default::default() };
        let mut fields = Fields::default();
        fields.decision(
            &ledger.request(&check::request(&request).unwrap(), &RequestKey::default(), false).unwrap(),
        );
        let answer = pb::RequestResourcesResponse::decode(&fields.0[..]).unwrap().result;
        let Some(Answer::Allocation(granted)) = answer else { panic!("not granted: {answer:?}") };
        assert_eq!(granted.profiler_rules, request.profiler_rules);
        assert_eq!(granted.companions[0].placement.as_ref().unwrap().node, "b");

        ledger.judge(1, 0, Verdict { status: RuleStatus::Error, ..Verdict::default() });
        let event = ledger.take_events().pop().unwrap();
        let passes = |node: &str| {
            let filter = pb::Filter { nodes: vec![node.to_owned()], ..Default::default() };
            Filter::new(Some(&filter)).unwrap().passes(&event.change)
        };
        assert_eq!(["a", "b", "c"].map(passes), [true, true, false]);
        let verdict = pb::Verdict { status: pb::RuleStatus::Error.into(), ..granted.verdicts[0].clone() };
        let judgement = pb::Judgement { allocation_id: granted.id, verdict: Some(verdict) };
        assert_eq!(pb::Event::from_internal(&event).subject, Some(Subject::Judgement(judgement)));
    }
}
