//! Companions: each custom rule gets one with its job, or the request gets nothing and is told why.

use allotment_ledger::RejectionKind::{Never, NotNow};
use allotment_ledger::*;
use allotment_resources::*;

use super::fit::{Offer, needs};
use super::requests::expected_placement;
use super::{Answer, Auditor, companions_of};

/// No allocation has this number.
const PENDING: u64 = 0;

fn demand(rule: &ProfilerRuleConfiguration) -> Option<Demand> {
    let selector = Selector::In("instance_type".into(), [rule.instance_type.clone()].into());
    (rule.rule_evaluator_image != "builtin").then(|| Demand {
        amounts: Amounts::default()
            .with(Amount::Cpu, 100)
            .with(Amount::Scratch, u64::from(rule.volume_size_in_gb) << 30),
        evaluator: Some(rule.rule_evaluator_image.clone().into()),
        selector: (!rule.instance_type.is_empty()).then_some(selector),
        ..Demand::default()
    })
}

impl Auditor {
    /// Whether the request names an image that no node maps, for which it must be refused.
    pub(super) fn refuses_image(&self, request: &ResourceRequest, answer: &Answer) -> bool {
        let mapped = || self.nodes.values().flat_map(|node| &node.record.capacity.evaluator_images);
        let is_known = |image: &Name| image == "builtin" || mapped().any(|mapped| mapped == image);
        let Some(at) = request.rules.iter().position(|rule| !is_known(&rule.rule_evaluator_image)) else {
            return false;
        };
        let Answer::Failed(Error::Unfit { field, problem }) = answer else {
            panic!("no node maps the image of rule {at}, and the answer is {answer:?}");
        };
        assert_eq!(*field, format!("request.profiler_rules[{at}].rule_evaluator_image"));
        assert!(mapped().all(|image| problem.contains(image.as_str())), "Explained: {problem}");
        true
    }

    /// Judges a rejection as far as companions bear on it, and says whether it blames them.
    pub(super) fn blames_companions(&self, request: &ResourceRequest, answer: &Answer) -> bool {
        let Answer::Decision(Decision::Rejected(rejection)) = answer else { return false };
        let companions: Vec<Part> =
            request.rules.iter().filter_map(|rule| demand(rule)).map(Part::from).collect();
        if companions.is_empty() {
            assert_eq!(rejection.companions, None);
            return false;
        }
        let job = match request.need.clone() {
            Need::NoNode => Parts { parts: Vec::new(), within: None },
            Need::Node(demand) => Parts { parts: vec![demand.into()], within: None },
            Need::Parts(set) => *set,
        };
        let kind = rejection.kind;
        let all_fit = |kind| self.fit_together(&job, &companions, kind);
        let each_fits = |kind| companions.iter().all(|part| self.has_node(&part.demand, kind));
        let may_stop = |kind| each_fits(kind) && self.search_may_stop(&job, kind);
        assert!(kind == Never || all_fit(Never) || may_stop(Never), "Explained: it is never: {rejection}");
        let Some(shortfall) = &rejection.companions else { return false };

        let job_fits = self.fits(request, kind) || (kind == Never && self.search_may_stop(&job, kind));
        assert!(job_fits && self.short_pools(request, kind).is_empty(), "Explained: the job is at fault");
        assert_eq!(
            (&rejection.set, &rejection.pools[..], rejection.nodes),
            (&None, &[][..], self.nodes.len())
        );
        match shortfall {
            CompanionShortfall::Alone(name) => {
                let rule = request.rules.iter().find(|rule| rule.rule_configuration_name == *name);
                let demand = demand(rule.unwrap()).unwrap();
                assert!(!self.has_node(&demand, kind), "Complete: {rejection}");
                self.check_constraints(&demand, rejection);
            }
            CompanionShortfall::Together => {
                assert!(each_fits(kind) && !all_fit(kind), "Complete: {rejection}")
            }
            CompanionShortfall::SearchLimit => {
                assert!(kind == NotNow && may_stop(kind), "Complete: {rejection}")
            }
        }
        true
    }

    /// Judges by the books as they were before the grant.
    pub(super) fn check_companions(&self, request: &ResourceRequest, allocation: &Allocation) {
        let rules = &allocation.details.rules;
        assert!(rules.iter().map(|rule| &rule.configuration).eq(&request.rules), "Atomic: not its rules");
        for rule in rules {
            let name = rule.configuration.rule_configuration_name.clone();
            assert_eq!(rule.verdict, Verdict { name, status: RuleStatus::InProgress, ..Verdict::default() });
            let demand = demand(&rule.configuration);
            assert_eq!(rule.companion.is_some(), demand.is_some(), "Atomic: {rule:?}");
            let (Some(placed), Some(demand)) = (rule.companion.as_deref(), demand) else { continue };
            let taken = allocation.placements.iter().chain(companions_of(allocation));
            let others = taken.filter(|&other| !std::ptr::eq(other, placed));
            let offer = Offer::new(&self.nodes[&placed.node], NotNow).less(others);
            assert!(offer.meets(&needs(&demand, NotNow), &demand), "Conserved: no room for {placed:?}");
            assert_eq!(*placed, expected_placement(&offer, &demand, placed));
        }
    }

    /// Lets `check` see the books as if the companions had been granted first.
    pub(super) fn beside_companions(&mut self, allocation: &Allocation, check: impl FnOnce(&Self)) {
        for placed in companions_of(allocation) {
            let grants = &mut self.nodes.get_mut(&placed.node).unwrap().grants;
            grants.entry(PENDING).or_default().push(placed.clone());
        }
        check(self);
        for placed in companions_of(allocation) {
            self.nodes.get_mut(&placed.node).unwrap().grants.remove(&PENDING);
        }
    }
}
