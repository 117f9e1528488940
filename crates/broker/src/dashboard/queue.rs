//! The head of the queue, and the tenants that share the cluster.
//!
//! Order, reasons and shares follow from the whole ledger, so the page cannot keep them up by events.

use std::collections::BTreeMap;

use allotment_api::json::Json;
use allotment_api::raw_messages::launcher_service_server::LauncherService;
use allotment_api::raw_messages::operator_service_server::OperatorService;
use allotment_api::{FromInternal, pb};
use allotment_ledger::{EVERY_TENANT, Totals, View};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Broker, Who, call, json, unix_ms};
use crate::access::Caller;

/// Of requests, and of tenants: more than anybody scrolls through, and little to send every second.
const MAX_LISTED: usize = 200;
/// Today and the days before it, whose usage is shown.
const RECENT_DAYS: i64 = 7;
const DAY_MS: i64 = 86_400_000;

pub(super) async fn head(services: Broker, caller: Who) -> Answer {
    let filter = caller.filter(None)?;
    let request = pb::ListQueueRequest { page_size: MAX_LISTED as i32, ..Default::default() };
    let pb::ListQueueResponse { requests, next_page_token, .. } =
        services.list_queue(call(caller, request)).await?.into_inner();
    // A count is of a later moment, so it must not make a whole listing look cut.
    let waiting = if next_page_token.is_empty() {
        requests.len()
    } else {
        services
            .read(move |view| view.waiting_after(0).filter(|one| filter.passes_waiting(one)).count())
            .await?
    };
    json(json!({ "requests": Json(&requests), "waiting": waiting }))
}

/// It reads a view, since `GetUsage` writes to the journal, which an open page must not keep doing.
pub(super) async fn tenants(services: Broker, caller: Who) -> Answer {
    json(services.read(move |view| largest_shares(view, &caller)).await?)
}

fn largest_shares(view: &View, caller: &Caller) -> Value {
    let mut tenants = view.tenants();
    tenants.retain(|it| it.tenant != EVERY_TENANT && caller.sees_tenant(&it.tenant));
    tenants.sort_by(|a, b| b.share.total_cmp(&a.share));
    let count = tenants.len();
    tenants.truncate(MAX_LISTED);
    let mut recent: BTreeMap<_, _> = tenants.iter().map(|it| (&it.tenant, Totals::default())).collect();
    let first_day = unix_ms() / DAY_MS + 1 - RECENT_DAYS;
    for (tenant, days) in view.usage() {
        if let Some(sum) = recent.get_mut(tenant) {
            days.filter(|&(day, _)| day >= first_day).for_each(|(_, totals)| *sum += totals);
        }
    }
    let rows = tenants.iter().map(|standing| {
        let usage = pb::UsageRecord::from_internal((&*standing.tenant, recent[&standing.tenant]));
        json!({ "tenant": Json(&pb::Tenant::from_internal(standing)), "usage": Json(&usage) })
    });
    json!({ "rows": rows.collect::<Vec<_>>(), "count": count, "days": RECENT_DAYS })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Cancel {
    id: String,
}

pub(super) async fn cancel(services: Broker, caller: Who, body: axum::Json<Cancel>) -> Answer {
    let pb::CancelResponse { already_left, allocation_id } =
        services.cancel(call(caller, pb::CancelRequest { id: body.0.id })).await?.into_inner();
    json(json!({ "already_left": already_left, "allocation_id": allocation_id }))
}
