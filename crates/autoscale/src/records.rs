//! What the autoscaler keeps in the ledger, so that no restart and no second copy starts a machine twice.
//!
//! Only the holder of the pool `autoscale` acts. Each machine holds one of its group's pool, from before it is started until
//! it is gone. That pool is as large as the group's `max`, so the broker itself refuses one too many.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use allotment_client::{Answer, Client, Filter, Lease, QuotaChange, Request, pb};
use allotment_resources::limits::{AUTOSCALER_POOL, MAX_COUNT, MAX_DURATION};
use anyhow::{Context, bail};

use crate::config::GroupConfig;

/// The lock's pool, and the tenant.
const NAME: &str = AUTOSCALER_POOL;
/// With the broker's notice, how long a second copy waits after the first was killed.
const LOCK_LEASE: Duration = Duration::from_secs(15);
const MACHINE_TAG: &str = "machine";

pub(crate) struct Record {
    pub id: String,
    pub since: SystemTime,
}

fn pool(group: &str) -> String {
    format!("{NAME}.{group}")
}

/// It goes before the queue, which waits for its machines.
fn request(pool: &str) -> Request {
    Request::new().pool(pool, 1).tenant(NAME).user(NAME).priority(i32::MAX)
}

/// `None` while another copy has it.
pub(crate) async fn lock(client: &Client) -> anyhow::Result<Option<Lease>> {
    client.set_pool(NAME, 1).await.context("cannot set up the autoscaler's lock")?;
    // A quota for all tenants must not limit the records, or end them.
    let (mut quota, mut each) = (pb::Quota::default(), pb::Limits::default());
    let (many, long) = (Some(MAX_COUNT as i64), Some(MAX_DURATION.as_millis() as i64));
    (quota.allocations, each.allocations, quota.max_priority) = (many, many, Some(i32::MAX));
    (quota.default_walltime_ms, quota.max_walltime_ms, quota.per_user) = (long, long, Some(each));
    client.set_quota(NAME, &QuotaChange::new().set(quota)).await?;
    match client.acquire(&request(NAME).ttl(LOCK_LEASE)).await? {
        Answer::Granted(lease) => Ok(Some(lease)),
        Answer::Rejected(rejection) if rejection.pools.is_empty() => {
            bail!("cannot take the lock: {}", rejection.message)
        }
        _ => Ok(None),
    }
}

pub(crate) async fn set_max(client: &Client, group: &GroupConfig) -> anyhow::Result<()> {
    client.set_pool(&pool(&group.name), group.max as u64).await?;
    Ok(())
}

/// A new machine is named after its record's fencing token, which no other grant has had.
fn read(allocation: pb::Allocation) -> Option<(String, Record)> {
    let group = allocation.pools.keys().next()?.strip_prefix(NAME)?.strip_prefix('.')?;
    let name = allocation
        .tags
        .get(MACHINE_TAG)
        .cloned()
        .unwrap_or_else(|| format!("{group}-{}", allocation.fencing_token));
    let since = SystemTime::UNIX_EPOCH + Duration::from_millis(allocation.granted_unix_ms.unsigned_abs());
    Some((name, Record { id: allocation.id, since }))
}

/// By machine.
pub(crate) async fn all(client: &Client) -> anyhow::Result<BTreeMap<String, Record>> {
    let allocations = client.allocations(&Filter::new().tenant(NAME)).await?;
    Ok(allocations.into_iter().filter(|it| it.priority == i32::MAX).filter_map(read).collect())
}

/// For a new machine, or for one that is `found` to exist.
pub(crate) async fn add(
    client: &Client,
    group: &str,
    found: Option<&str>,
) -> anyhow::Result<(String, Record)> {
    let request =
        found.into_iter().fold(request(&pool(group)), |request, name| request.tag(MACHINE_TAG, name));
    let allocation = client.request(&request).await?.into_result()?.allocation;
    read(allocation).ok_or_else(|| anyhow::anyhow!("the broker's grant has no pool"))
}
