//! Tenants: their quotas, and what they have been granted and have used.

use allotment_proto::pb::{self, operator_service_client::OperatorServiceClient as Stub};

use crate::{Client, Error, message::message, operator::all_pages};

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

    /// The fields to set.
    pub fn set(mut self, fields: pb::Quota) -> Self {
        self.0.quota = Some(fields);
        self
    }

    /// Adds a field to unset first, by its name in [`pb::Quota`], or as `resources.NAME` or `pools.NAME`.
    pub fn unset(mut self, field: impl Into<String>) -> Self {
        self.0.unset.push(field.into());
        self
    }

    /// Unsets every field first. With nothing to set, that removes the quota.
    pub fn replace(mut self, replace: bool) -> Self {
        self.0.replace = replace;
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

    /// Only this tenant's.
    pub fn tenant(mut self, tenant: impl Into<String>) -> Self {
        self.0.tenant = tenant.into();
        self
    }

    /// The first day that counts, as `YYYY-MM-DD` in UTC.
    pub fn from_day(mut self, day: impl Into<String>) -> Self {
        self.0.from = day.into();
        self
    }

    /// The last day that counts.
    pub fn to_day(mut self, day: impl Into<String>) -> Self {
        self.0.to = day.into();
        self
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
            let message = message!(ListTenantsRequest { page_token });
            let page = self.unary(message, async |to, m| Stub::new(to).list_tenants(m).await).await?;
            Ok((page.tenants, page.next_page_token))
        })
        .await
    }

    /// Gives the tenant's own quota afterwards, if it has one. The tenant `*` gives every tenant what its
    /// own quota leaves unset. Live allocations stand.
    pub async fn set_quota(&self, tenant: &str, change: &QuotaChange) -> Result<Option<pb::Quota>, Error> {
        let message = message!(SetQuotaRequest { tenant: tenant.to_owned(), ..change.0.clone() });
        Ok(self.unary(message, async |to, m| Stub::new(to).set_quota(m).await).await?.quota)
    }

    /// CPU-hours and GPU-hours, by tenant and then by period. Live allocations count up to now.
    pub async fn usage(&self, query: &UsageQuery) -> Result<Vec<pb::UsageRecord>, Error> {
        all_pages(|page_token| async move {
            let message = message!(GetUsageRequest { page_token, ..query.0.clone() });
            let page = self.unary(message, async |to, m| Stub::new(to).get_usage(m).await).await?;
            Ok((page.records, page.next_page_token))
        })
        .await
    }
}
