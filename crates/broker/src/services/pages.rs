//! Cuts a view into pages, for listings and for a watcher's snapshot.

use std::str::FromStr;
use std::sync::Arc;

use allotment_api::{Filter, IntoProto, Invalid, check, pb};
use allotment_ledger::{Allocation, Booking, Node, View, Waiting};
use allotment_resources::Name;

use super::MESSAGE_WEIGHT;

pub(super) const MAX_PAGE: usize = 1000;
/// Items looked at for one page, so that a filter which few of them pass holds a thread only briefly.
const MAX_EXAMINED: usize = 10 * MAX_PAGE;

pub(super) struct Page<T, K> {
    pub items: Vec<T>,
    /// What the next page starts after, if there may be one.
    pub next: Option<K>,
}

pub(super) fn size(page_size: i32) -> Result<usize, Invalid> {
    let size = check::in_range("page_size", page_size, 0..=i32::MAX as u64)? as usize;
    Ok(if size == 0 { MAX_PAGE } else { size.min(MAX_PAGE) })
}

/// A page token that is a number.
pub(super) fn number<T: FromStr>(token: &str) -> Result<Option<T>, Invalid> {
    let garbled = |_| Invalid::new("page_token", "is not one that a listing gave; leave it empty to start");
    (!token.is_empty()).then(|| token.parse().map_err(garbled)).transpose()
}

pub(super) fn nodes(
    view: &View,
    after: Name,
    size: usize,
    passes: impl Fn(&Node) -> bool,
) -> Page<pb::Node, Name> {
    let show = |&node: &&Node| passes(node).then(|| (node.into_proto(), node.record.weight()));
    fill(view.nodes_after(after), size, show, |node| node.record.name().clone())
}

/// `among` are the numbers of all that can pass, if an index has given them.
pub(super) fn allocations(
    view: &View,
    among: Option<&[u64]>,
    after: u64,
    size: usize,
    filter: &Filter,
) -> Page<Arc<Allocation>, u64> {
    let show = |one: &Arc<Allocation>| filter.passes_allocation(one).then(|| (one.clone(), one.weight()));
    let number = |one: &Arc<Allocation>| one.id.number;
    if let Some(among) = among {
        let later = among.iter().filter(|&&number| number > after);
        return fill(later.filter_map(|&number| view.allocation(number)), size, show, number);
    }
    let Some(ids) = filter.ids() else {
        return fill(
            view.allocations_after(after, |terms| filter.passes_owner_of(terms)),
            size,
            show,
            number,
        );
    };
    let later = ids.iter().filter(|id| id.number > after);
    fill(later.filter_map(|id| view.allocation(id.number).filter(|live| live.id == *id)), size, show, number)
}

pub(super) fn waiting(view: &View, after: u64, filter: &Filter) -> Page<pb::WaitingRequest, u64> {
    let show =
        |one: &&Arc<Waiting>| filter.passes_waiting(one).then(|| (one.as_ref().into_proto(), one.weight()));
    fill(view.waiting_after(after), MAX_PAGE, show, |one| one.id.number())
}

pub(super) fn bookings(view: &View, after: Name, filter: &Filter) -> Page<pb::Booking, Name> {
    let show =
        |one: &&Arc<Booking>| filter.passes_booking(one).then(|| (one.as_ref().into_proto(), one.weight()));
    fill(view.bookings_after(after), MAX_PAGE, show, |one| one.name.clone())
}

/// `show` gives an item that passes, with its weight.
pub(super) fn fill<I, T, K>(
    source: impl Iterator<Item = I>,
    size: usize,
    show: impl Fn(&I) -> Option<(T, usize)>,
    key: impl Fn(&I) -> K,
) -> Page<T, K> {
    let (mut source, mut items, mut weight) = ((1..).zip(source).peekable(), Vec::new(), 0);
    while let Some((examined, item)) = source.next() {
        if let Some((shown, its_weight)) = show(&item) {
            items.push(shown);
            weight += its_weight;
        }
        if items.len() >= size || weight >= MESSAGE_WEIGHT || examined >= MAX_EXAMINED {
            return Page { items, next: source.peek().map(|_| key(&item)) };
        }
    }
    Page { items, next: None }
}
