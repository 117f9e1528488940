//! How many nodes fail each constraint, for programs and in words.

use std::ops::{Deref, DerefMut};

use allotment_resources::Name;
use allotment_resources::text::printable;

use super::{Constraint, ConstraintCount, Rejection, Wording};

/// Of the unknown nodes that a request names.
const NAMES_SHOWN: usize = 4;

/// It dereferences to the counts of each constraint taken alone, over all nodes, which the API gives.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Counts {
    pub(crate) alone: Vec<ConstraintCount>,
    pub(crate) narrowed: Option<Box<Narrowed>>,
}

impl Deref for Counts {
    type Target = [ConstraintCount];

    fn deref(&self) -> &[ConstraintCount] {
        &self.alone
    }
}

impl DerefMut for Counts {
    fn deref_mut(&mut self) -> &mut [ConstraintCount] {
        &mut self.alone
    }
}

/// The counts as people are told them: a node that is ruled out is not counted again, and offers nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Narrowed {
    /// Set if the request is for named nodes, by `--node` or as `allot run` keeps to its machine.
    pub named: Option<Named>,
    /// Set if, those names apart, its selector asks only that this label be there, as `--within` makes it.
    pub label: Option<Name>,
    /// The constraints that some node fails, each with the number of nodes that were left for it.
    pub failed: Vec<(ConstraintCount, usize)>,
    /// The near miss lacks cards, and has MIG instances that the request cannot take.
    pub passed_over_instances: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Named {
    pub known: usize,
    pub unknown: Vec<Name>,
    /// A node's name that is much like the first of those.
    pub similar: Option<Name>,
}

impl Rejection {
    pub(super) fn named(&self) -> Option<&Named> {
        self.constraints.narrowed.as_ref()?.named.as_ref().filter(|_| self.nodes > 0)
    }

    pub(super) fn wording(&self, constraint: &Constraint, amount: u64) -> Wording {
        match self.constraints.narrowed.as_ref().and_then(|narrowed| narrowed.label.as_ref()) {
            Some(label) if *constraint == Constraint::Selector => {
                let lack = |verb| format!("{verb} the label {}", printable(label)).into();
                Wording::Flag(lack("lacks"), lack("lack"))
            }
            _ => constraint.wording(amount),
        }
    }

    pub(super) fn unknown_in_words(&self) -> Option<String> {
        let Named { known, unknown, similar } = self.named().filter(|named| !named.unknown.is_empty())?;
        let shown: Vec<_> = unknown.iter().take(NAMES_SHOWN).map(|name| format!("{name:?}")).collect();
        let who = match (shown.join(", "), unknown.len()) {
            (name, 1) => format!("node {name} is"),
            (names, ..=NAMES_SHOWN) => format!("nodes {names} are"),
            (names, count) => format!("nodes {names} and {} more are", count - NAMES_SHOWN),
        };
        let remedy = match (similar, self.near_miss.as_ref().filter(|_| *known == 0)) {
            (Some(similar), _) => format!("did you mean {}?", printable(similar)),
            (None, Some(any)) => format!("`allot nodes` lists the names, such as {}", printable(&any.node)),
            (None, None) => "`allot nodes` lists the names".to_owned(),
        };
        Some(format!("{who} unknown ({remedy})"))
    }

    pub(super) fn counts_in_words(&self) -> Vec<String> {
        let failed = self.constraints.narrowed.as_ref().map_or(&[][..], |narrowed| &narrowed.failed);
        let has_one_cause = self.set.is_some() || failed.iter().any(|(count, of)| count.nodes_failing == *of);
        let none_has_all = (!has_one_cause).then(|| "no one node has all that is needed".to_owned());
        none_has_all
            .into_iter()
            .chain(failed.iter().map(|(count, of)| self.count_in_words(count, *of)))
            .collect()
    }

    fn count_in_words(&self, count: &ConstraintCount, of: usize) -> String {
        let ConstraintCount { constraint, nodes_failing, need, best } = count;
        let which = match self.named() {
            Some(named) if of == named.known => "named ",
            _ if of == self.nodes => "",
            _ => "remaining ",
        };
        let who = match (*nodes_failing, of) {
            (1, 1) if which == "named " => "its node".to_owned(),
            (1, 1) => format!("the only {which}node"),
            (failing, all) if failing == all => format!("all {all} {which}nodes"),
            (failing, all) => format!("{failing} of {all} {which}nodes"),
        };
        let singular = *nodes_failing == 1;
        match self.wording(constraint, *need) {
            Wording::Flag(one, several) => format!("{who} {}", if singular { one } else { several }),
            Wording::Amount(_, amount) => format!(
                "{who} {} less than {amount}{}{}{}",
                if singular { "has" } else { "have" },
                self.free(constraint.is_used_up_by_grants()),
                constraint.place(),
                // A node that has enough lacks something else, and so does not offer it.
                if best < need {
                    format!(" (best on offer: {})", constraint.bare(*best))
                } else {
                    String::new()
                },
            ),
        }
    }
}
