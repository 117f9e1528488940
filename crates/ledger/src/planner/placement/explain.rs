//! Why no node will do: how many fail each constraint, and which comes closest.

use std::borrow::Cow;

use allotment_resources::{Demand, NAME_LABEL, Name, ResourceAvailable, Selector, is_instance};
use fixedbitset::FixedBitSet;

use super::filter::{Filter, Test, labelled};
use crate::planner::Cluster;
use crate::records::NodeId;
use crate::rejection::{Counts, Named, Narrowed};
use crate::{Constraint, ConstraintCount, NearMiss, RejectionKind, Shortfall};

/// The names on each side of an unknown one, in their order, that are compared with it: some microseconds' work.
const NEIGHBOURS: usize = 512;
/// As many bytes as two swapped letters take.
const TYPO: usize = 2;

pub(crate) fn explain(
    nodes: &Cluster<'_>,
    demand: &Demand,
    kind: RejectionKind,
) -> (Counts, Option<NearMiss>) {
    let filter = Filter::new(nodes, demand, kind);
    let passing: Vec<Cow<'_, FixedBitSet>> = filter.tests.iter().map(|(_, test)| passing(test)).collect();
    let all = &nodes.index().all;
    let tests = || filter.tests.iter().zip(&passing);
    let alone: Vec<_> = tests().map(|(test, passing)| count(test, passing, all, nodes.len())).collect();

    let (names, label) = demand.selector.as_ref().map(read_selector).unwrap_or_default();
    let named = names.map(|names| look_up(nodes, names));
    let start = names.map_or(Cow::Borrowed(&**all), |names| labelled(nodes, &NAME_LABEL.into(), names));
    let (mut left, mut how_many) =
        (Cow::Borrowed(&*start), named.as_ref().map_or(nodes.len(), |it| it.known));
    let mut failed = Vec::new();
    for ((test, passing), of_all) in tests().zip(&alone).filter(|(_, count)| count.nodes_failing > 0) {
        let mut count =
            if how_many == nodes.len() { of_all.clone() } else { count(test, passing, &left, how_many) };
        if count.constraint == Constraint::Selector && demand.evaluator.is_some() {
            count.constraint = Constraint::InstanceType;
        }
        let failing = count.nodes_failing;
        failed.extend((failing > 0).then_some((count, how_many)));
        // Amounts are compared side by side. So is what follows a test that leaves no node.
        if (1..how_many).contains(&failing) && !is_free_amount(test) {
            left.to_mut().intersect_with(passing);
            how_many -= failing;
        }
    }

    // Where only a pool is short, no node is at fault.
    let nearest = (!super::fits(nodes, demand, kind)).then(|| match &named {
        Some(Named { known: 0, similar: Some(similar), .. }) => nodes.find(similar),
        Some(Named { known: 0, .. }) => nearest(nodes, demand, &filter, &passing, all),
        _ => nearest(nodes, demand, &filter, &passing, &start),
    });
    let near_miss = nearest.flatten().map(|id| (id, near_miss(nodes, id, demand, kind)));
    let passed_over_instances = near_miss.as_ref().is_some_and(|(id, miss)| {
        miss.shortfalls.iter().any(|it| it.of == Constraint::Gpus)
            && demand.gpu.as_ref().is_some_and(|gpu| gpu.no_instances && gpu.models.is_empty())
            && nodes[*id].record.capacity.gpus.iter().any(|card| is_instance(&card.id))
    });
    let narrowed = Some(Box::new(Narrowed { named, label, failed, passed_over_instances }));
    (Counts { alone, narrowed }, near_miss.map(|(_, miss)| miss))
}

fn is_free_amount((constraint, test): &(Constraint, Test<'_>)) -> bool {
    matches!(test, Test::AtLeast(..)) && constraint.is_used_up_by_grants()
}

/// Among `some` nodes, of which there are `how_many`.
fn count(
    (constraint, test): &(Constraint, Test<'_>),
    passing: &FixedBitSet,
    some: &FixedBitSet,
    how_many: usize,
) -> ConstraintCount {
    let passes = passing.intersection_count(some);
    let (need, best) = match test {
        Test::Among(_) => (1, u64::from(passes > 0)),
        Test::AtLeast(ladder, need) => (*need, ladder.best_among(some).map_or(0, |id| ladder.value(id))),
    };
    ConstraintCount { constraint: constraint.clone(), nodes_failing: how_many - passes, need, best }
}

/// The terms that flags add to a selector: the nodes that it is confined to, and a label that is all it asks besides.
fn read_selector(selector: &Selector) -> (Option<&[Name]>, Option<Name>) {
    let (mut terms, mut names, mut others) = (vec![selector], None, Vec::new());
    while let Some(term) = terms.pop() {
        match term {
            Selector::And(all) => terms.extend(all),
            // A flag's term comes last, and so is met first.
            Selector::In(key, values) if key == NAME_LABEL && names.is_none_or(|it| it == &**values) => {
                names = Some(&**values);
            }
            _ => others.push(term),
        }
    }
    (names, if let [Selector::Has(label)] = others[..] { Some(label.clone()) } else { None })
}

/// `names` are sorted.
fn look_up(nodes: &Cluster<'_>, names: &[Name]) -> Named {
    let distinct = names.chunk_by(Name::eq).map(|same| &same[0]);
    let (known, unknown): (Vec<_>, Vec<_>) = distinct.partition(|name| nodes.find(name).is_some());
    let similar = unknown.first().and_then(|&typed| {
        let sorted = &nodes.table().by_name;
        let before = sorted.range(..typed.clone()).rev().take(NEIGHBOURS);
        let around = before.chain(sorted.range(typed.clone()..).take(NEIGHBOURS)).map(|(name, _)| name);
        let unnamed = around.filter(|name| names.binary_search(name).is_err());
        unnamed.filter_map(|name| Some((distance(typed, name)?, name))).min().map(|(_, name)| name.clone())
    });
    Named { known: known.len(), unknown: unknown.into_iter().cloned().collect(), similar }
}

/// How far a name is from what was typed, if one slip, the letter case or a host's domain is all that differs.
/// It takes one pass, where an edit distance would take the square under the ledger's lock.
fn distance(typed: &str, name: &str) -> Option<usize> {
    let (typed, name) = (typed.as_bytes(), name.as_bytes());
    let same = |(a, b): &(&u8, &u8)| a.eq_ignore_ascii_case(b);
    let head = typed.iter().zip(name).take_while(same).count();
    let (typed, name) = (&typed[head..], &name[head..]);
    if matches!((typed, name), ([], [b'.', ..]) | ([b'.', ..], [])) {
        return Some(0);
    }
    let tail = typed.iter().rev().zip(name.iter().rev()).take_while(same).count();
    let (typed, name) = (&typed[..typed.len() - tail], &name[..name.len() - tail]);
    let is_swap = typed.iter().eq(name.iter().rev());
    (typed.len().max(name.len()) <= TYPO.min(head + tail)).then_some(if is_swap {
        typed.len().min(1)
    } else {
        typed.len() + name.len()
    })
}

fn passing<'a>(test: &'a Test<'_>) -> Cow<'a, FixedBitSet> {
    match test {
        Test::Among(set) => Cow::Borrowed(set),
        Test::AtLeast(ladder, need) => Cow::Owned(ladder.at_least(*need)),
    }
}

/// Narrows the nodes by each test that leaves some, then takes the best at the first that left none.
fn nearest(
    nodes: &Cluster<'_>,
    demand: &Demand,
    filter: &Filter<'_>,
    sets: &[Cow<'_, FixedBitSet>],
    among: &FixedBitSet,
) -> Option<NodeId> {
    let mut near = among.clone();
    let mut narrow = |set: &FixedBitSet| (!near.is_disjoint(set)).then(|| near.intersect_with(set)).is_some();
    // A busy node that is large enough is nearer than an idle one that is not.
    for (_, test) in &Filter::new(nodes, demand, RejectionKind::Never).tests {
        narrow(&passing(test));
    }
    let failed: Vec<_> = filter.tests.iter().zip(sets).filter(|(_, set)| !narrow(set)).collect();
    let best = failed.iter().find_map(|((_, test), _)| match test {
        Test::AtLeast(ladder, _) => ladder.best_among(&near),
        Test::Among(_) => None,
    });
    best.or_else(|| near.minimum().map(|at| NodeId(at as u32)))
}

fn near_miss(nodes: &Cluster<'_>, id: NodeId, demand: &Demand, kind: RejectionKind) -> NearMiss {
    let node = &nodes[id];
    let available = node.offer(kind);
    NearMiss { node: node.record.name().clone(), shortfalls: shortfalls(nodes, id, demand, kind, &available) }
}

/// All that a node lacks, if `available` is what it has left.
pub(crate) fn shortfalls(
    nodes: &Cluster<'_>,
    id: NodeId,
    demand: &Demand,
    kind: RejectionKind,
    available: &ResourceAvailable,
) -> Vec<Shortfall<Constraint>> {
    let shortfalls = Filter::new(nodes, demand, kind).tests.into_iter().filter_map(|(constraint, test)| {
        let (need, indexed) = match test {
            Test::AtLeast(ladder, need) => (need, ladder.value(id)),
            Test::Among(set) => (1, u64::from(set.contains(id.at()))),
        };
        let offered = match &constraint {
            // The index counts every card, and the request only those of its models and size.
            Constraint::Gpus | Constraint::GpuMillis | Constraint::GpuShares | Constraint::GpuMemory => {
                demand.gpu.as_ref().map_or(0, |gpu| available.gpu_on_offer(gpu))
            }
            Constraint::Resource(name) => available.resource(name).free().0,
            Constraint::Amount(amount) => available.free(*amount),
            _ => indexed,
        };
        (offered < need).then_some(Shortfall { of: constraint, need, offered })
    });
    shortfalls.collect()
}
