//! Checks the broker's ledger against the bench's own books.

use allotment_api::{HasAmounts, pb};
use allotment_resources::Amount;

use super::books::{Books, Totals};
use crate::live::{EmptyBroker, LiveError};

/// With no call in flight, both sides hold the same grants.
pub fn balances(status: &pb::GetStatusResponse, held: Totals, live: usize) -> Result<(), LiveError> {
    let granted = Totals::of(status.granted.as_ref());
    if (status.allocations, granted) == (live as i64, held) {
        return Ok(());
    }
    Err(LiveError::Unbalanced(format!(
        "the broker has {} allocations with {granted:?}, and the bench holds {live} with {held:?}",
        status.allocations
    )))
}

/// After the last release, the totals are zero and each node has all of its capacity.
pub(super) async fn all_is_free(broker: &EmptyBroker, books: &Books) -> Result<(), LiveError> {
    balances(&broker.status().await?, books.held, 0)?;
    let mut request = pb::ListNodesRequest::default();
    loop {
        let page = broker.operator().list_nodes(request.clone()).await?.into_inner();
        if let Some(node) = page.nodes.iter().find(|node| !is_free(node)) {
            return Err(LiveError::Unbalanced(format!("{:?} is not free after every release", node.name)));
        }
        if page.next_page_token.is_empty() {
            return Ok(());
        }
        request.page_token = page.next_page_token;
    }
}

fn is_free(node: &pb::Node) -> bool {
    let (Some(free), Some(all)) = (&node.available, &node.capacity) else { return false };
    let is_whole = |amount| free.amount(amount) == all.amount(amount);
    node.allocations == 0 && free.gpu_millis == all.gpu_millis && Amount::ALL.into_iter().all(is_whole)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_grant_or_a_stray_thousandth_fails_the_check() {
        let mut status = pb::GetStatusResponse::default();
        status.granted.get_or_insert_default().cpu_millis = 1500;
        status.allocations = 2;
        let held = Totals { cpu_millis: 1500, ..Totals::default() };
        assert!(balances(&status, held, 2).is_ok());
        assert!(balances(&status, held, 3).is_err());
        assert!(balances(&status, Totals { gpu_millis: 1, ..held }, 2).is_err());
    }
}
