//! `first-fit`: the first node that fits, in the order in which they joined.

use super::Search;
use crate::records::NodeId;

pub(super) fn choose(search: &Search<'_>) -> Option<NodeId> {
    search.fitting().next()
}
