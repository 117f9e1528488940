//! The calls about tenants: their quotas and their accounts.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use allotment_api::{IntoProto, Invalid, check, pb};

use allotment_ledger::{EVERY_TENANT, Ledger, Totals, View};
use allotment_resources::Name;
use jiff::ToSpan;
use jiff::civil::{Date, date};
use prost::Message;
use tonic::Status;

use super::pages::MAX_PAGE;
use super::{MESSAGE_WEIGHT, Services};
use crate::access::Caller;
use crate::status::unavailable;

/// Day 0 of the ledger's accounts.
const EPOCH: Date = date(1970, 1, 1);
/// In a page's token, after the tenant. No name has it.
const BEFORE_USER: char = '\n';

impl Services {
    pub(super) async fn tenants_page(
        &self,
        caller: Caller,
        call: pb::ListTenantsRequest,
    ) -> Result<pb::ListTenantsResponse, Status> {
        let after = check::optional_name("page_token", &call.page_token)?;
        let page = move |view: &View| {
            let visible = view
                .tenants_after(after)
                .filter(|it| it.tenant == EVERY_TENANT || caller.sees_tenant(&it.tenant));
            let (tenants, next_page_token) =
                fill(visible.map(|standing| (standing.tenant.clone(), vec![(&standing).into_proto()])));
            pb::ListTenantsResponse { tenants, next_page_token }
        };
        self.read(page).await
    }

    pub(super) async fn usage_page(
        &self,
        caller: Caller,
        call: pb::GetUsageRequest,
    ) -> Result<pb::GetUsageResponse, Status> {
        let after = call.page_token.split_once(BEFORE_USER).unwrap_or((&call.page_token, ""));
        let after =
            (check::optional_name("page_token", after.0)?, check::optional_name("page_token", after.1)?);
        let (tenant, user) =
            (check::optional_name("tenant", &call.tenant)?, check::optional_name("user", &call.user)?);
        caller.check_tenant(&tenant)?;
        let (period, from, to) =
            (check::known("period", call.period)?, day("from", &call.from)?, day("to", &call.to)?);
        let days = from.unwrap_or(Date::MIN)..=to.unwrap_or(Date::MAX);
        if days.is_empty() {
            return Err(Invalid::new("to", "must not be before the first day; both days count").into());
        }
        // What has been shown must not shrink after a crash, so both the use and the time are stored first.
        let store = |ledger: &mut Ledger| {
            self.profiling.record_use(ledger, false);
            ledger.view()
        };
        let view = self.engine.call_and_store_time(store).await.map_err(unavailable)?;
        let page = move || {
            let sees = |name: &Name| (tenant.is_empty() || *name == tenant) && caller.sees_tenant(name);
            let (records, next_page_token) = if call.by_user || !user.is_empty() {
                let accounts = view.usage_by_user_after(after);
                let wanted = accounts
                    .filter(|((tenant, name), _)| sees(tenant) && (user.is_empty() || **name == user));
                fill(wanted.map(|((tenant, user), its_days)| {
                    (format!("{tenant}{BEFORE_USER}{user}"), records(tenant, user, its_days, &days, period))
                }))
            } else {
                let wanted = view.usage_after(after.0).filter(|(tenant, _)| sees(tenant));
                fill(wanted.map(|(tenant, its_days)| (tenant, records(tenant, "", its_days, &days, period))))
            };
            pb::GetUsageResponse { records, next_page_token }
        };
        self.threads.read(page).await
    }
}

/// Of one account: the `wanted` of its days, summed by period.
fn records(
    tenant: &str,
    user: &str,
    days: impl Iterator<Item = (i64, Totals)>,
    wanted: &RangeInclusive<Date>,
    period: pb::Period,
) -> Vec<pb::UsageRecord> {
    let mut periods = BTreeMap::<Option<Date>, Totals>::new();
    let dated = days.filter_map(|(day, totals)| {
        Some((EPOCH.checked_add(jiff::Span::new().try_days(day).ok()?).ok()?, totals))
    });
    dated
        .filter(|(day, _)| wanted.contains(day))
        .for_each(|(day, totals)| *periods.entry(start(period, day)).or_default() += totals);
    let record = |(start, totals): (Option<Date>, _)| pb::UsageRecord {
        user: user.to_owned(),
        period: start.map(|day| day.to_string()).unwrap_or_default(),
        ..(tenant, totals).into_proto()
    };
    periods.into_iter().map(record).collect()
}

/// A page holds whole groups, such as all the records of an account. Each comes with the token for those after it.
fn fill<T: Message>(groups: impl Iterator<Item = (impl ToString, Vec<T>)>) -> (Vec<T>, String) {
    let (mut groups, mut items, mut weight) = (groups.peekable(), Vec::new(), 0);
    while let Some((token, some)) = groups.next() {
        weight += some.iter().map(T::encoded_len).sum::<usize>();
        items.extend(some);
        if (items.len() >= MAX_PAGE || weight >= MESSAGE_WEIGHT) && groups.peek().is_some() {
            return (items, token.to_string());
        }
    }
    (items, String::new())
}

fn day(field: &str, text: &str) -> Result<Option<Date>, Invalid> {
    let parsed = (!text.is_empty()).then(|| text.parse()).transpose();
    parsed.map_err(|_| Invalid::new(field, "must be a day such as 2030-01-31"))
}

fn start(period: pb::Period, day: Date) -> Option<Date> {
    match period {
        pb::Period::Unspecified | pb::Period::Total => None,
        pb::Period::Day => Some(day),
        pb::Period::Week => Some(day.saturating_sub(day.weekday().to_monday_zero_offset().days())),
        pb::Period::Month => Some(day.first_of_month()),
    }
}
