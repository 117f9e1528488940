//! `LauncherService`.

use allotment_api::raw_messages::{Encoded, launcher_service_server::LauncherService};
use allotment_api::{Failure, Fields, IntoProto, check, millis, pb};
use allotment_engine::Permit;
use allotment_ledger::{Error, Ledger, Node};

use tonic::{Request, Response, Streaming};

use super::ask::{Ask, GRANT_BYTES, look_up};
use super::renew::Renew;
use super::{Replies, Reply, Services, allocation_id, pipeline, samples, waiting};
use crate::access::Caller;
use crate::profiling::Source;
use crate::release::Release;
use crate::status::unavailable;

/// Only a test rig has more agents on one machine.
const MAX_FOUND: usize = 64;

#[tonic::async_trait]
impl LauncherService for Services {
    async fn request_resources(&self, call: Request<Encoded>) -> Reply<Encoded> {
        let (caller, Encoded(call)) = Caller::of(call);
        let ask = Ask::check(&call, &caller, &self.profiling)?;
        let costly = if ask.is_costly() { Some(self.costly_turn.lock().await) } else { None };
        if let Some(need) = ask.long_need() {
            look_up(&self.engine, need).await;
        }
        let decide = |ledger: &mut Ledger| {
            let _until_decided = costly;
            ask.decide(ledger, &caller, &self.counters)
        };
        let decision = self.command(&caller, decide).await?;
        let mut response = Fields::with_capacity(GRANT_BYTES);
        response.decision(&decision);
        Ok(Response::new(response.into()))
    }

    type AttendStream = Replies<pb::AttendResponse>;

    async fn attend(&self, call: Request<pb::AttendRequest>) -> Reply<Self::AttendStream> {
        let (caller, call) = Caller::of(call);
        if let Ok(id) = call.id.parse() {
            let join = |ledger: &mut Ledger| -> Result<_, Failure> {
                let live = ledger.allocation(id).ok_or_else(|| Error::UnknownAllocation(call.id.into()))?;
                caller.may_change(&live)?;
                Ok(self.profiling.joiners.join(&self.engine, id))
            };
            let joiner = self.command(&caller, join).await?;
            return self.stream(caller, |outlet| async move {
                let _joiner = joiner;
                outlet.send(pb::AttendResponse {}).await?;
                std::future::pending().await
            });
        }
        let stream = self.open_waiter_stream(&caller, &call.id).await?;
        self.stream(caller, |outlet| waiting::keep_place(stream, outlet))
    }

    async fn collect(&self, call: Request<pb::CollectRequest>) -> Reply<pb::CollectResponse> {
        let (caller, call) = Caller::of(call);
        Ok(Response::new(pb::CollectResponse { answer: Some(self.collect_grant(&caller, &call.id).await?) }))
    }

    async fn cancel(&self, call: Request<pb::CancelRequest>) -> Reply<pb::CancelResponse> {
        let (caller, call) = Caller::of(call);
        self.cancel_wait(&caller, &call.id).await.map(Response::new)
    }

    async fn release(&self, call: Request<pb::ReleaseRequest>) -> Reply<pb::ReleaseResponse> {
        let (caller, call) = Caller::of(call);
        let release = Release { reason: check::end_reason(&call)?, id: allocation_id("id", &call.id)? };
        Ok(Response::new(self.profiling.release(&caller, release).await.map_err(unavailable)??))
    }

    async fn renew(&self, call: Request<pb::RenewRequest>) -> Reply<pb::RenewResponse> {
        let (caller, call) = Caller::of(call);
        let renew = Renew::check(call)?;
        Ok(Response::new(
            self.engine
                .call_in(Permit::default(), |ledger| renew.decide(ledger, &caller))
                .await
                .map_err(unavailable)?,
        ))
    }

    async fn resize(&self, call: Request<pb::ResizeRequest>) -> Reply<pb::ResizeResponse> {
        let (caller, call) = Caller::of(call);
        caller.may_take(call.pools.keys())?;
        let (mut resize, id) = (check::resize(&call)?, allocation_id("id", &call.id)?);
        if !resize.placements.is_empty() {
            resize.memory_in_use = self.confiners.ask(id).await?;
        }
        let resize = |ledger: &mut Ledger| -> Result<_, Failure> {
            caller.may_change_live(ledger, id)?;
            Ok(ledger.resize(id, &resize)?)
        };
        let decision = self.command(&caller, resize).await?;
        // So that the work can use more memory at once. An agent that is silent learns of it when it is back.
        _ = self.confiners.ask(id).await;
        Ok(Response::new((&decision).into_proto()))
    }

    async fn get_pass(&self, call: Request<pb::GetPassRequest>) -> Reply<pb::GetPassResponse> {
        let (caller, call) = Caller::of(call);
        let (id, node) = (allocation_id("id", &call.id)?, check::name("node", &call.node)?);
        let check_owner = |ledger: &mut Ledger| {
            let live = ledger.allocation(id).ok_or_else(|| Error::UnknownAllocation(call.id.into()))?;
            caller.may_change(&live)
        };
        self.command(&caller, check_owner).await?;
        let proof = self.confiners.proof(id, &node, call.uid).as_bytes().to_vec();
        Ok(Response::new(pb::GetPassResponse { pass: Some(pb::Pass { uid: call.uid, proof }) }))
    }

    async fn book(&self, call: Request<pb::BookRequest>) -> Reply<pb::BookResponse> {
        let (caller, call) = Caller::of(call);
        self.make_booking(&caller, call).await.map(Response::new)
    }

    async fn unbook(&self, call: Request<pb::UnbookRequest>) -> Reply<pb::UnbookResponse> {
        let (caller, call) = Caller::of(call);
        self.cancel_booking(&caller, &call.name).await.map(Response::new)
    }

    async fn parse_request(&self, call: Request<pb::ParseRequestRequest>) -> Reply<pb::ParseRequestResponse> {
        Ok(Response::new(pb::ParseRequestResponse { request: Some(check::typed_request(call.get_ref())?) }))
    }

    async fn find_nodes(&self, call: Request<pb::FindNodesRequest>) -> Reply<pb::FindNodesResponse> {
        let call = call.into_inner();
        let (boot_id, host) =
            (check::optional_name("boot_id", &call.boot_id)?, check::optional_name("host", &call.host)?);
        let find = |ledger: &mut Ledger| {
            let in_boot: Vec<Node> = ledger.nodes_in_boot(&boot_id).take(MAX_FOUND).cloned().collect();
            if in_boot.is_empty() { ledger.node(&host).cloned().into_iter().collect() } else { in_boot }
        };
        let nodes =
            self.engine.call(find).await.map_err(unavailable)?.iter().map(IntoProto::into_proto).collect();
        Ok(Response::new(pb::FindNodesResponse { nodes }))
    }

    async fn get_allocation(
        &self,
        call: Request<pb::GetAllocationRequest>,
    ) -> Reply<pb::GetAllocationResponse> {
        let (caller, call) = Caller::of(call);
        let text = &call.id;
        let id = allocation_id("id", text)?;
        let (allocation, now) =
            self.engine.call(|ledger| (ledger.allocation(id), ledger.now())).await.map_err(unavailable)?;
        let allocation = allocation.ok_or_else(|| Failure::from(Error::UnknownAllocation(text.into())))?;
        caller.may_read(&allocation)?;
        Ok(Response::new(pb::GetAllocationResponse {
            allocation: Some(pb::Allocation {
                used: self.profiling.used(id.number),
                ..allocation.as_ref().into_proto()
            }),
            walltime_left_ms: allocation.walltime_left(now).map(millis),
        }))
    }

    async fn push_samples(&self, call: Request<pb::PushSamplesRequest>) -> Reply<pb::PushSamplesResponse> {
        let (caller, call) = Caller::of(call);
        let ((node, samples), id) = (samples::check_call(&call)?, allocation_id("id", &call.id)?);
        let allocation = self.engine.call(|ledger| ledger.allocation(id)).await.map_err(unavailable)?;
        let allocation = allocation.ok_or_else(|| Failure::from(Error::UnknownAllocation(call.id.into())))?;
        caller.may_change(&allocation)?;
        let share = samples::share(allocation, node, &samples)?;
        self.profiling.take_samples(&share, Source::Launcher, samples);
        Ok(Response::new(pb::PushSamplesResponse {}))
    }

    async fn get_report(&self, call: Request<pb::GetReportRequest>) -> Reply<pb::GetReportResponse> {
        let (caller, call) = Caller::of(call);
        let id = check::name("id", &call.id)?;
        let id = id.parse().map_err(|_| Failure::from(Error::NoReport(id)))?;
        Ok(Response::new(self.profiling.report(&caller, id, call.with_files).await?))
    }

    async fn batch(&self, call: Request<Encoded>) -> Reply<Encoded> {
        let (caller, operations) = Caller::of(call);
        pipeline::answer_batch(self, caller, operations).await.map(Response::new)
    }

    type PipelineStream = Replies<Encoded>;

    async fn pipeline(&self, call: Request<Streaming<Encoded>>) -> Reply<Self::PipelineStream> {
        let (caller, incoming) = Caller::of(call);
        self.stream(caller.clone(), |outlet| pipeline::run(self, caller, incoming, outlet))
    }
}
