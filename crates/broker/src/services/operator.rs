//! `OperatorService`.

use allotment_api::raw_messages::{Encoded, operator_service_server::OperatorService};
use allotment_api::{Failure, Fields, IntoProto, check, field, pb};
use allotment_ledger::{Error, Ledger, Node, Released, Revocation, View};
use allotment_resources::Count;
use allotment_resources::limits::MAX_COUNT;
use tonic::{Request, Response};

use super::ask::GRANT_BYTES;
use super::watch::Watcher;
use super::{Replies, Reply, Services, allocation_id, backup, ledger_id, pages};
use crate::access::Caller;
use crate::status::unavailable;
use crate::{VERSION, standby};

#[tonic::async_trait]
impl OperatorService for Services {
    async fn get_status(&self, call: Request<pb::GetStatusRequest>) -> Reply<pb::GetStatusResponse> {
        let (role, view) = if self.engine.defers() {
            let view = self.engine.standby_view().await.filter(|_| !call.get_ref().leader_only);
            (pb::BrokerRole::Standby, view.ok_or_else(|| standby::refusal(&self.engine, true))?)
        } else {
            (pb::BrokerRole::Leader, self.engine.view().await.map_err(unavailable)?)
        };
        let (seq, mass_silence) = (view.seq, view.mass_silence);
        let summary = self.threads.read(move || view.summary()).await?;
        Ok(Response::new(pb::GetStatusResponse {
            ledger_id: ledger_id(&self.engine),
            seq,
            oldest_seq: self.engine.feed.head().oldest_seq,
            role: role.into(),
            leader: standby::leader(&self.engine).unwrap_or_default(),
            version: VERSION.to_owned(),
            nodes: (summary.ready + summary.suspect + summary.lost) as i64,
            nodes_ready: summary.ready as i64,
            nodes_suspect: summary.suspect as i64,
            nodes_lost: summary.lost as i64,
            nodes_drained: summary.drained as i64,
            allocations: summary.allocations as i64,
            capacity: Some((&summary.capacity).into_proto()),
            granted: Some((&summary.granted).into_proto()),
            mass_silence,
            policy: self.engine.settings().policy.to_string(),
            waiting: summary.waiting as i64,
            queue_policy: self.engine.settings().queue_policy.to_string(),
            demo: self.demo,
        }))
    }

    async fn get_history(&self, call: Request<pb::GetHistoryRequest>) -> Reply<pb::GetHistoryResponse> {
        Ok(Response::new(pb::GetHistoryResponse { points: self.history.after(call.get_ref().after_unix_ms) }))
    }

    async fn get_node(&self, call: Request<pb::GetNodeRequest>) -> Reply<pb::GetNodeResponse> {
        let (caller, call) = Caller::of(call);
        let name = check::name("node", &call.node)?;
        let node = self
            .command(&caller, |ledger| ledger.node(&name).cloned().ok_or(Error::UnknownNode(name)))
            .await?;
        Ok(Response::new(pb::GetNodeResponse { node: Some((&node).into_proto()) }))
    }

    async fn list_nodes(&self, call: Request<pb::ListNodesRequest>) -> Reply<pb::ListNodesResponse> {
        let call = call.into_inner();
        let (size, after) =
            (pages::size(call.page_size)?, check::optional_name("page_token", &call.page_token)?);
        let (selector, state) =
            (check::selector(&call.selector)?, check::known::<pb::NodeState>("state", call.state)?);
        let passes = move |node: &Node| {
            (state == pb::NodeState::Unspecified || state == node.record.state.into_proto())
                && selector.as_ref().is_none_or(|selector| selector.matches(&node.record.capacity))
        };
        let list = move |view: &View| {
            let page = pages::nodes(view, after, size, passes);
            pb::ListNodesResponse {
                nodes: page.items,
                next_page_token: page.next.unwrap_or_default().into(),
                seq: view.seq,
            }
        };
        self.read(list).await.map(Response::new)
    }

    async fn list_allocations(&self, call: Request<pb::ListAllocationsRequest>) -> Reply<Encoded> {
        let (caller, call) = Caller::of(call);
        let (size, filter) = (pages::size(call.page_size)?, caller.filter(call.filter.as_ref())?);
        let after = pages::number(&call.page_token)?.unwrap_or(0);
        let profiling = self.profiling.clone();
        let look = |ledger: &mut Ledger| (ledger.few_on(filter.nodes()), ledger.view());
        let (among, view) = self.engine.call(look).await.map_err(unavailable)?;
        let list = move || {
            let page = pages::allocations(&view, among.as_deref(), after, size, &filter);
            let mut response = Fields::with_capacity(page.items.len() * GRANT_BYTES);
            for allocation in page.items {
                response.nested(field::list_allocations_response::ALLOCATIONS, |fields| {
                    fields.allocation(&allocation);
                    profiling
                        .used(allocation.id.number)
                        .inspect(|used| fields.message(field::allocation::USED, used));
                });
            }
            let next_page_token = page.next.map(|number| number.to_string()).unwrap_or_default();
            response.all_of(&pb::ListAllocationsResponse {
                allocations: Vec::new(),
                next_page_token,
                seq: view.seq,
            });
            response.into()
        };
        self.threads.read(list).await.map(Response::new)
    }

    async fn list_pools(&self, _: Request<pb::ListPoolsRequest>) -> Reply<pb::ListPoolsResponse> {
        let pools =
            self.engine.view().await.map_err(unavailable)?.pools().map(IntoProto::into_proto).collect();
        Ok(Response::new(pb::ListPoolsResponse { pools }))
    }

    async fn list_queue(&self, call: Request<pb::ListQueueRequest>) -> Reply<pb::ListQueueResponse> {
        let (caller, call) = Caller::of(call);
        self.queue_page(&caller, call).await.map(Response::new)
    }

    async fn get_demand(&self, call: Request<pb::GetDemandRequest>) -> Reply<pb::GetDemandResponse> {
        self.demand(Caller::of(call).0).await.map(Response::new)
    }

    async fn plan_machines(&self, call: Request<pb::PlanMachinesRequest>) -> Reply<pb::PlanMachinesResponse> {
        self.plan(call.into_inner()).await.map(Response::new)
    }

    async fn list_bookings(&self, call: Request<pb::ListBookingsRequest>) -> Reply<pb::ListBookingsResponse> {
        let (caller, call) = Caller::of(call);
        self.bookings_page(&caller, call).await.map(Response::new)
    }

    async fn list_tenants(&self, call: Request<pb::ListTenantsRequest>) -> Reply<pb::ListTenantsResponse> {
        let (caller, call) = Caller::of(call);
        self.tenants_page(caller, call).await.map(Response::new)
    }

    async fn set_quota(&self, call: Request<pb::SetQuotaRequest>) -> Reply<pb::SetQuotaResponse> {
        let (caller, call) = Caller::of(call);
        let tenant = check::name("tenant", &call.tenant)?;
        let set = |ledger: &mut Ledger| -> Result<_, Failure> {
            let quota = check::quota(ledger.quota(&tenant).map(|old| &**old), &call)?;
            ledger.set_quota(&tenant, quota)?;
            Ok(ledger.quota(&tenant).map(|new| new.as_ref().into_proto()))
        };
        Ok(Response::new(pb::SetQuotaResponse { quota: self.command(&caller, set).await? }))
    }

    async fn get_usage(&self, call: Request<pb::GetUsageRequest>) -> Reply<pb::GetUsageResponse> {
        let (caller, call) = Caller::of(call);
        self.usage_page(caller, call).await.map(Response::new)
    }

    type WatchStream = Replies<Encoded>;

    async fn watch(&self, call: Request<pb::WatchRequest>) -> Reply<Self::WatchStream> {
        let (caller, call) = Caller::of(call);
        let slot = self.watchers.take(&caller)?;
        let watcher = Watcher::new(self.engine.clone(), &caller, call).await?;
        let _runs_there = self.threads.readers.enter();
        self.stream(caller, |outlet| async move {
            let _slot = slot;
            watcher.run(outlet).await
        })
    }

    async fn list_events(&self, call: Request<pb::ListEventsRequest>) -> Reply<pb::ListEventsResponse> {
        let (caller, call) = Caller::of(call);
        self.past_events(&caller, call).await.map(Response::new)
    }

    async fn drain(&self, call: Request<pb::DrainRequest>) -> Reply<pb::DrainResponse> {
        let (caller, call) = Caller::of(call);
        let (name, reason) = (check::name("node", &call.node)?, check::text("reason", &call.reason)?);
        let node = self.command(&caller, |ledger| ledger.drain(&name, &reason).cloned()).await?;
        Ok(Response::new(pb::DrainResponse { node: Some((&node).into_proto()) }))
    }

    async fn schedule_drain(
        &self,
        call: Request<pb::ScheduleDrainRequest>,
    ) -> Reply<pb::ScheduleDrainResponse> {
        let (caller, call) = Caller::of(call);
        Ok(Response::new(pb::ScheduleDrainResponse { drain: Some(self.drain_later(&caller, call).await?) }))
    }

    async fn undrain(&self, call: Request<pb::UndrainRequest>) -> Reply<pb::UndrainResponse> {
        let (caller, call) = Caller::of(call);
        let name = check::name("node", &call.node)?;
        let node = self.command(&caller, |ledger| ledger.undrain(&name).cloned()).await?;
        Ok(Response::new(pb::UndrainResponse { node: Some((&node).into_proto()) }))
    }

    async fn remove_node(&self, call: Request<pb::RemoveNodeRequest>) -> Reply<pb::RemoveNodeResponse> {
        let (caller, call) = Caller::of(call);
        let name = check::name("node", &call.node)?;
        let ended = self.command(&caller, |ledger| ledger.remove_node(&name, call.force)).await?;
        Ok(Response::new(pb::RemoveNodeResponse { allocations_ended: ended as i64 }))
    }

    async fn revoke(&self, call: Request<pb::RevokeRequest>) -> Reply<pb::RevokeResponse> {
        let (caller, call) = Caller::of(call);
        let (reason, id) = (check::text("reason", &call.reason)?, allocation_id("id", &call.id)?);
        let revocation = self.command(&caller, |ledger| ledger.revoke(id, &reason, call.force)).await?;
        let (allocation, already_ended) = match revocation {
            Revocation::Revoked(held) => (Some(held.as_ref().into_proto()), false),
            Revocation::Ended(when) => (None, when == Released::Already),
        };
        Ok(Response::new(pb::RevokeResponse { allocation, already_ended }))
    }

    async fn set_pool(&self, call: Request<pb::SetPoolRequest>) -> Reply<pb::SetPoolResponse> {
        let (caller, call) = Caller::of(call);
        let name = check::name("name", &call.name)?;
        let capacity = Count(check::in_range("capacity", call.capacity, 0..=MAX_COUNT)?);
        let pool = self.command(&caller, |ledger| ledger.set_pool(&name, capacity)).await?;
        Ok(Response::new(pb::SetPoolResponse { pool: Some(pool.into_proto()) }))
    }

    async fn remove_pool(&self, call: Request<pb::RemovePoolRequest>) -> Reply<pb::RemovePoolResponse> {
        let (caller, call) = Caller::of(call);
        let name = check::name("name", &call.name)?;
        self.command(&caller, |ledger| ledger.remove_pool(&name)).await?;
        Ok(Response::new(pb::RemovePoolResponse {}))
    }

    type BackupStream = Replies<pb::BackupResponse>;

    async fn backup(&self, call: Request<pb::BackupRequest>) -> Reply<Self::BackupStream> {
        self.stream(Caller::of(call).0, |outlet| backup::run(self.engine.clone(), outlet))
    }
}
