//! Tenants: their quotas, and what they have been granted and have used.

use allotment_proto::pb::{self, operator_service_client::OperatorServiceClient as Stub};

use crate::{
    Client, Error,
    message::{call, message, setters},
    operator::all_pages,
};

/// A change to a tenant's quota. What is left out stays as it is.
///
/// ```
/// use allotment_client::{QuotaChange, pb};
///
/// let mut limits = pb::Quota::default();
/// limits.gpu_millis = Some(8000);
/// let change = QuotaChange::new().set(limits).unset("max_walltime_ms");
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct QuotaChange(pb::SetQuotaRequest);

impl QuotaChange {
    /// Names no change yet.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// The fields to set.
        pub fn set(fields: pb::Quota) => quota;
        /// Unsets every field first. With nothing to set, that removes the quota.
        pub fn replace(replace: bool) => replace;
    }

    /// Adds a field to unset first, by its name in [`pb::Quota`], or as `resources.NAME` or `pools.NAME`.
    /// A limit on each user is named as in `per_user.gpu_millis`, and one on bookings as in `booked.gpu_millis`.
    pub fn unset(mut self, field: impl Into<String>) -> Self {
        self.0.unset.push(field.into());
        self
    }
}

/// Which accounts to read. By default: each tenant's total, over all days.
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct UsageQuery(pb::GetUsageRequest);

impl UsageQuery {
    /// Each tenant's total.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        /// Only this tenant's.
        pub fn tenant(tenant: impl Into<String>) => tenant;
        /// Records for each user of a tenant, in place of the tenant's, to which they sum.
        pub fn by_user(by_user: bool) => by_user;
        /// Only this user's, which implies [`by_user`](Self::by_user).
        pub fn user(user: impl Into<String>) => user;
        /// The first day that counts, as `YYYY-MM-DD` in UTC.
        pub fn from_day(day: impl Into<String>) => from;
        /// The last day that counts.
        pub fn to_day(day: impl Into<String>) => to;
    }

    /// One record for each such period.
    pub fn period(mut self, period: pb::Period) -> Self {
        self.0.set_period(period);
        self
    }
}

impl Client {
    /// Every tenant that has a quota or has had a grant, by name, with what it holds.
    pub async fn tenants(&self) -> Result<Vec<pb::Tenant>, Error> {
        all_pages(|page_token| async move {
            let page = call!(self, list_tenants, ListTenantsRequest { page_token }).await?;
            Ok((page.tenants, page.next_page_token))
        })
        .await
    }

    /// Gives the tenant's own quota afterwards, if it has one. The tenant `*` gives every tenant what its
    /// own quota leaves unset. Live allocations stand.
    pub async fn set_quota(&self, tenant: &str, change: &QuotaChange) -> Result<Option<pb::Quota>, Error> {
        let tenant = tenant.to_owned();
        Ok(call!(self, set_quota, SetQuotaRequest { tenant, ..change.0.clone() }).await?.quota)
    }

    /// CPU-hours and GPU-hours, by tenant, user and period, in that order. Live allocations count up to now.
    pub async fn usage(&self, query: &UsageQuery) -> Result<Vec<pb::UsageRecord>, Error> {
        all_pages(|page_token| async move {
            let page = call!(self, get_usage, GetUsageRequest { page_token, ..query.0.clone() }).await?;
            Ok((page.records, page.next_page_token))
        })
        .await
    }
}
