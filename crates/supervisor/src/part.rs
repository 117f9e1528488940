//! How a supervisor shows in its command line, which every user can read. An agent learns from the keeper's
//! whose work its descendants are, also where it may not read their environment.

use crate::{ALLOCATION_VARIABLE, Work, keeper, witness};

const NODE_VARIABLE: &str = "ALLOT_NODE";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Part<'a> {
    /// Its parent is the wrapper.
    Keeper {
        allocation: Option<&'a str>,
        node: Option<&'a str>,
    },
    Witness,
}

impl<'a> Part<'a> {
    pub fn of(mut arguments: impl Iterator<Item = &'a str>) -> Option<Self> {
        match arguments.next()? {
            // The first argument is the link to the wrapper.
            keeper::NAME => Some(Self::Keeper { allocation: arguments.nth(1), node: arguments.next() }),
            witness::NAME => Some(Self::Witness),
            _ => None,
        }
    }
}

/// Those that follow the link.
pub(crate) fn keeper_arguments(work: &Work) -> impl Iterator<Item = &String> {
    let value = |wanted| work.variables.iter().find(|(name, _)| name == wanted)?.1.as_ref();
    [ALLOCATION_VARIABLE, NODE_VARIABLE].into_iter().map_while(value)
}
