//! A demand as a list of constraints, each of which the index can answer.

use std::borrow::Cow;

use allotment_resources::{Demand, GpuAmount, NAME_LABEL, Name, Selector};
use fixedbitset::FixedBitSet;

use crate::planner::Cluster;
use crate::records::NodeId;
use crate::state::index::{CardMeasure, Ladder, Measure};
use crate::{Constraint, RejectionKind};

pub(super) enum Test<'a> {
    Among(Cow<'a, FixedBitSet>),
    /// The amount is not 0.
    AtLeast(&'a Ladder, u64),
}

/// A node that passes every test can fulfil the demand, unless its cards are unlike: then it may have
/// the model on one card and the room on another.
pub(super) struct Filter<'a> {
    /// What kind of node it is comes first, then its state, then amounts from the scarcest down.
    pub tests: Vec<(Constraint, Test<'a>)>,
    pub kind: RejectionKind,
}

impl<'a> Filter<'a> {
    /// For `Never`, the tests take every node to be empty, ready and undrained.
    pub fn new(nodes: &'a Cluster<'a>, demand: &Demand, kind: RejectionKind) -> Self {
        let index = &nodes.index();
        let mut filter = Self { tests: Vec::with_capacity(12), kind };
        if let Some(selector) = &demand.selector {
            filter.among(Constraint::Selector, select(nodes, selector));
        }
        if let Some(image) = &demand.image {
            filter.among(Constraint::Image, index.with_image(image));
        }
        if let Some(image) = &demand.evaluator {
            filter.among(Constraint::Evaluator, index.with_evaluator(image));
        }
        if let Some(gpu) = demand.gpu.as_ref().filter(|gpu| !gpu.models.is_empty()) {
            filter.among(Constraint::GpuModel, index.with_model(&gpu.models));
        }
        filter.at_least(Constraint::Performance, &index.performance, demand.min_performance.0);
        let gpu = demand.gpu.as_ref().map(|gpu| gpu.amount);
        if let Some(GpuAmount::Cards { min_memory, .. }) = gpu {
            filter.at_least(Constraint::GpuCardMemory, &index.card_memory, min_memory.0);
        }
        let ladders = if kind == RejectionKind::Never { &index.total } else { &index.free };
        if kind == RejectionKind::NotNow {
            filter.among(Constraint::Ready, Cow::Borrowed(&index.ready));
            filter.among(Constraint::Undrained, Cow::Borrowed(&index.undrained));
            filter.among(Constraint::NotHeld, Cow::Borrowed(&index.not_held));
            if demand.exclusive {
                filter.among(Constraint::Exclusive, Cow::Borrowed(&index.idle));
            }
        }
        let of_cards = gpu.map(|amount| match amount {
            GpuAmount::Cards { count, .. } => (Constraint::Gpus, CardMeasure::Idle, count),
            GpuAmount::Fraction(part) => (Constraint::GpuMillis, CardMeasure::Millis, part.0),
            GpuAmount::Shares(shares) => (Constraint::GpuShares, CardMeasure::Shares, shares),
            GpuAmount::Memory(size) => (Constraint::GpuMemory, CardMeasure::Memory, size.0),
        });
        if let Some((constraint, measure, need)) = of_cards {
            filter.at_least(constraint, &ladders[Measure::Cards(measure)], need);
        }
        for (name, count) in demand.resources.iter() {
            filter.at_least(Constraint::Resource(name.clone()), ladders.resource(name), count.0);
        }
        for (amount, &need) in demand.amounts.iter() {
            filter.at_least(Constraint::Amount(amount), &ladders[Measure::Amount(amount)], need);
        }
        filter
    }

    fn among(&mut self, constraint: Constraint, nodes: Cow<'a, FixedBitSet>) {
        self.tests.push((constraint, Test::Among(nodes)));
    }

    fn at_least(&mut self, constraint: Constraint, ladder: &'a Ladder, need: u64) {
        if need > 0 {
            self.tests.push((constraint, Test::AtLeast(ladder, need)));
        }
    }
}

/// The nodes that match a selector.
pub(crate) fn select<'a>(nodes: &'a Cluster<'a>, selector: &Selector) -> Cow<'a, FixedBitSet> {
    let all: &FixedBitSet = &nodes.index().all;
    let combine = |mut set: FixedBitSet, terms: &[Selector], by: fn(&mut FixedBitSet, &FixedBitSet)| {
        terms.iter().for_each(|term| by(&mut set, &select(nodes, term)));
        Cow::Owned(set)
    };
    match selector {
        Selector::Has(key) if key == NAME_LABEL => Cow::Borrowed(all),
        Selector::Has(key) => nodes.index().with_label(key),
        Selector::In(key, values) => {
            nodes.budget.spend(all.len() / 4096);
            let find = || {
                nodes.budget.spend(values.len());
                labelled(nodes, key, values)
            };
            nodes.selections.of(key, values, || find().into_owned()).map_or_else(find, Cow::Owned)
        }
        Selector::Not(term) => combine(all.clone(), std::slice::from_ref(term), FixedBitSet::difference_with),
        Selector::And(terms) => combine(all.clone(), terms, FixedBitSet::intersect_with),
        Selector::Or(terms) => combine(FixedBitSet::new(), terms, FixedBitSet::union_with),
    }
}

/// The nodes whose label `key` has any of `values`.
pub(super) fn labelled<'a>(nodes: &'a Cluster<'a>, key: &Name, values: &[Name]) -> Cow<'a, FixedBitSet> {
    if key == NAME_LABEL {
        Cow::Owned(values.iter().filter_map(|name| nodes.find(name)).map(NodeId::at).collect())
    } else {
        nodes.index().with_label_value(key, values)
    }
}
