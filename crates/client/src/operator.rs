//! The calls that an operator makes: list, drain, revoke, set pools and take backups.

use std::time::{Duration, SystemTime};

use allotment_proto::pb::{self, operator_service_client::OperatorServiceClient as Stub};
use tonic::Streaming;

use crate::{
    Client, Error, Filter, NodeFilter,
    bookings::unix_ms,
    error::required,
    message::{call, message, millis, signed},
};

/// As in the API.
const LARGEST_PAGE: i32 = 1000;

/// The bytes of a backup, as they arrive.
#[derive(Debug)]
pub struct Backup {
    client: Client,
    first: Option<pb::BackupResponse>,
    rest: Streaming<pb::BackupResponse>,
}

impl Backup {
    /// The next bytes of the file, or `None` at its end. After an error, take a new backup.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>, Error> {
        if let Some(first) = self.first.take() {
            return Ok(Some(first.data));
        }
        let next = self.rest.message().await.map_err(|status| self.client.broken(&status))?;
        Ok(next.map(|response| response.data))
    }
}

impl Client {
    /// The ledger at one moment, as a file that `allot restore` reads.
    pub async fn backup(&self) -> Result<Backup, Error> {
        let attempt = async |to| {
            let mut rest = Stub::new(to).backup(pb::BackupRequest::default()).await?.into_inner();
            Ok((rest.message().await?, rest))
        };
        let (first, rest) = self.retry(self.timeout(), attempt).await?;
        Ok(Backup { client: self.clone(), first, rest })
    }

    /// Sums up the broker and its cluster. Of several brokers, it asks the leader.
    pub async fn status(&self) -> Result<pb::GetStatusResponse, Error> {
        call!(self, get_status, GetStatusRequest { leader_only: self.brokers().each().count() > 1 }).await
    }

    /// One node.
    pub async fn node(&self, name: &str) -> Result<pb::Node, Error> {
        required(call!(self, get_node, GetNodeRequest { node: name.to_owned() }).await?.node, "node")
    }

    /// Every node that passes the filter, by name. A long list comes in pages, each of its own
    /// moment; for one consistent picture, [`watch`](Self::watch) from a snapshot.
    pub async fn nodes(&self, filter: &NodeFilter) -> Result<Vec<pb::Node>, Error> {
        all_pages(|page_token| async move {
            let page = call!(self, list_nodes, ListNodesRequest { page_token, ..filter.0.clone() }).await?;
            Ok((page.nodes, page.next_page_token))
        })
        .await
    }

    /// Every live allocation that passes the filter, oldest first, paged like [`nodes`](Self::nodes).
    pub async fn allocations(&self, filter: &Filter) -> Result<Vec<pb::Allocation>, Error> {
        all_pages(|page_token| async move {
            let filter = Some(filter.0.clone());
            let page = call!(self, list_allocations, ListAllocationsRequest { page_token, filter }).await?;
            Ok((page.allocations, page.next_page_token))
        })
        .await
    }

    /// Every waiting request that passes the filter, in the order in which they are served.
    pub async fn queue(&self, filter: &Filter) -> Result<Vec<pb::WaitingRequest>, Error> {
        all_pages(|page_token| self.queue_page(filter, page_token)).await
    }

    /// The first page of the [`queue`](Self::queue), of up to 1,000.
    #[doc(hidden)]
    pub async fn queue_head(&self, filter: &Filter) -> Result<Vec<pb::WaitingRequest>, Error> {
        Ok(self.queue_page(filter, String::new()).await?.0)
    }

    async fn queue_page(
        &self,
        filter: &Filter,
        page_token: String,
    ) -> Result<(Vec<pb::WaitingRequest>, String), Error> {
        let (filter, page_size) = (Some(filter.0.clone()), LARGEST_PAGE);
        let page = call!(self, list_queue, ListQueueRequest { page_token, filter, page_size }).await?;
        Ok((page.requests, page.next_page_token))
    }

    /// What waits for nodes, by shape: requests, and the pending tasks of jobs. It leaves out what more nodes would not help.
    pub async fn demand(&self) -> Result<pb::GetDemandResponse, Error> {
        self.unary(pb::GetDemandRequest::default(), async |to, m| Stub::new(to).get_demand(m).await).await
    }

    /// The cheapest machines of these groups that would serve the [`demand`](Self::demand). It stores nothing.
    pub async fn plan_machines(
        &self,
        offer: &pb::PlanMachinesRequest,
    ) -> Result<pb::PlanMachinesResponse, Error> {
        call!(
            self,
            plan_machines,
            PlanMachinesRequest { groups: offer.groups.clone(), will_start: offer.will_start }
        )
        .await
    }

    /// Every pool, by name.
    pub async fn pools(&self) -> Result<Vec<pb::Pool>, Error> {
        let message = pb::ListPoolsRequest::default();
        Ok(self.unary(message, async |to, m| Stub::new(to).list_pools(m).await).await?.pools)
    }

    /// Stops new grants on a node. Its live ones stand. The reason may be empty.
    pub async fn drain(&self, node: &str, reason: &str) -> Result<pb::Node, Error> {
        let (node, reason) = (node.to_owned(), reason.to_owned());
        required(call!(self, drain, DrainRequest { node, reason }).await?.node, "node")
    }

    /// Drains a node `from` then, or now, and for this `length`, or until it is undrained. Meanwhile it gets only work
    /// that ends in time or is preemptible. [`unbook`](Self::unbook) cancels it.
    pub async fn schedule_drain(
        &self,
        node: &str,
        reason: &str,
        from: Option<SystemTime>,
        length: Option<Duration>,
    ) -> Result<pb::Booking, Error> {
        let (node, reason) = (node.to_owned(), reason.to_owned());
        let (from_unix_ms, length_ms) = (from.map(unix_ms), length.map(millis));
        let drain =
            call!(self, schedule_drain, ScheduleDrainRequest { node, reason, from_unix_ms, length_ms });
        required(drain.await?.drain, "drain")
    }

    /// Every booking and scheduled drain that passes the filter and has not ended, by name.
    pub async fn bookings(&self, filter: &Filter) -> Result<Vec<pb::Booking>, Error> {
        all_pages(|page_token| async move {
            let filter = Some(filter.0.clone());
            let page = call!(self, list_bookings, ListBookingsRequest { page_token, filter }).await?;
            Ok((page.bookings, page.next_page_token))
        })
        .await
    }

    /// A page of the kept events that pass the filter, newest first, of the given types or else of all. The first page's
    /// token is empty.
    #[doc(hidden)]
    pub async fn events(
        &self,
        filter: &Filter,
        types: &[pb::EventType],
        page_token: String,
    ) -> Result<pb::ListEventsResponse, Error> {
        let (filter, types) = (Some(filter.0.clone()), types.iter().map(|&it| it.into()).collect());
        call!(self, list_events, ListEventsRequest { page_token, filter, types }).await
    }

    /// Lets a node get grants again.
    pub async fn undrain(&self, node: &str) -> Result<pb::Node, Error> {
        required(call!(self, undrain, UndrainRequest { node: node.to_owned() }).await?.node, "node")
    }

    /// Forgets a node that has no grants. If its agent still runs, it joins again.
    pub async fn remove_node(&self, node: &str) -> Result<pb::RemoveNodeResponse, Error> {
        self.send_removal(node, false).await
    }

    /// Forgets a node, and ends every allocation that has a placement on it.
    pub async fn force_remove_node(&self, node: &str) -> Result<pb::RemoveNodeResponse, Error> {
        self.send_removal(node, true).await
    }

    async fn send_removal(&self, node: &str, force: bool) -> Result<pb::RemoveNodeResponse, Error> {
        call!(self, remove_node, RemoveNodeRequest { node: node.to_owned(), force }).await
    }

    /// Tells the holder to stop, and refuses its renewals. The resources return on release, or when
    /// the lease or walltime runs out. The reason may be empty.
    pub async fn revoke(&self, id: &str, reason: &str) -> Result<pb::RevokeResponse, Error> {
        self.send_revocation(id, reason, false).await
    }

    /// Ends an allocation at once. Use it only when you know that its work has stopped.
    pub async fn force_revoke(&self, id: &str, reason: &str) -> Result<pb::RevokeResponse, Error> {
        self.send_revocation(id, reason, true).await
    }

    async fn send_revocation(
        &self,
        id: &str,
        reason: &str,
        force: bool,
    ) -> Result<pb::RevokeResponse, Error> {
        call!(self, revoke, RevokeRequest { id: id.to_owned(), reason: reason.to_owned(), force }).await
    }

    /// Creates a pool or changes its capacity, also to less than is granted.
    pub async fn set_pool(&self, name: &str, capacity: u64) -> Result<pb::Pool, Error> {
        let (name, capacity) = (name.to_owned(), signed(capacity));
        required(call!(self, set_pool, SetPoolRequest { name, capacity }).await?.pool, "pool")
    }

    /// Removes a pool that has no grants.
    pub async fn remove_pool(&self, name: &str) -> Result<(), Error> {
        call!(self, remove_pool, RemovePoolRequest { name: name.to_owned() }).await.map(|_| ())
    }
}

/// `fetch` gives the items at a token, and the next token.
pub(crate) async fn all_pages<T, F>(fetch: impl Fn(String) -> F) -> Result<Vec<T>, Error>
where
    F: Future<Output = Result<(Vec<T>, String), Error>>,
{
    let (mut all, mut token) = fetch(String::new()).await?;
    while !token.is_empty() {
        let (more, next) = fetch(token).await?;
        all.extend(more);
        token = next;
    }
    Ok(all)
}
