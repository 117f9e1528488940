//! The routes that each stand for one unary call.

use allotment_api::json::Json;
use allotment_api::pb;
use allotment_api::pb::access_service_server::AccessService;
use allotment_api::raw_messages::launcher_service_server::LauncherService;
use allotment_api::raw_messages::operator_service_server::OperatorService;
use axum::extract::Query;
use prost::Message;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Broker, Who, call, json};

pub(super) async fn caller(services: Broker, caller: Who) -> Answer {
    let caller = services.get_caller(call(caller, pb::GetCallerRequest {})).await?;
    json(json!({ "caller": Json(caller.get_ref()), "demo": services.demo }))
}

pub(super) async fn status(services: Broker, caller: Who) -> Answer {
    json(Json(services.get_status(call(caller, pb::GetStatusRequest { leader_only: true })).await?.get_ref()))
}

#[derive(Deserialize)]
pub(super) struct Ids {
    /// With commas between them.
    ids: String,
}

/// Those that are live, with their usage, which events do not carry.
pub(super) async fn allocations(services: Broker, caller: Who, Query(Ids { ids }): Query<Ids>) -> Answer {
    let filter =
        pb::Filter { allocation_ids: ids.split(',').map(str::to_owned).collect(), ..Default::default() };
    let request = pb::ListAllocationsRequest { filter: Some(filter), ..Default::default() };
    let page = services.list_allocations(call(caller, request)).await?.into_inner().0;
    json(Json(&pb::ListAllocationsResponse::decode(page).expect("it was just encoded").allocations))
}

#[derive(Deserialize)]
pub(super) struct Report {
    id: String,
}

pub(super) async fn report(services: Broker, caller: Who, Query(Report { id }): Query<Report>) -> Answer {
    let report = services.get_report(call(caller, pb::GetReportRequest { id, with_files: true })).await?;
    let report = report.get_ref();
    json(json!({ "allocation": Json(&report.allocation), "ended": report.ended, "html": report.html }))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Drain {
    node: String,
    #[serde(default)]
    reason: String,
}

pub(super) async fn drain(services: Broker, caller: Who, body: axum::Json<Drain>) -> Answer {
    let Drain { node, reason } = body.0;
    json(Json(&services.drain(call(caller, pb::DrainRequest { node, reason })).await?.get_ref().node))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Undrain {
    node: String,
}

pub(super) async fn undrain(services: Broker, caller: Who, body: axum::Json<Undrain>) -> Answer {
    let Undrain { node } = body.0;
    json(Json(&services.undrain(call(caller, pb::UndrainRequest { node })).await?.get_ref().node))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Revoke {
    id: String,
    #[serde(default)]
    reason: String,
    #[serde(default)]
    force: bool,
}

pub(super) async fn revoke(services: Broker, caller: Who, body: axum::Json<Revoke>) -> Answer {
    let Revoke { id, reason, force } = body.0;
    json(Json(services.revoke(call(caller, pb::RevokeRequest { id, reason, force })).await?.get_ref()))
}
