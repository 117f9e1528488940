//! What waits for nodes, by shape. It reads a frozen view, so it holds nobody up.

use std::cmp::Reverse;

use allotment_resources::{Name, Need, ResourceRequest};
use foldhash::HashMap;

use crate::{Holdings, Job, Quota, View};

/// Requests and tasks that ask the same of nodes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Wanted {
    pub need: Need,
    pub count: u64,
    /// How many of them are tasks of jobs.
    pub tasks: u64,
    pub oldest_unix_ms: i64,
}

/// What is left of quotas and pools, once the demand so far has been granted.
struct Limits<'a> {
    view: &'a View,
    /// With what the tenant holds.
    tenants: HashMap<Name, (Quota, Holdings)>,
    users: HashMap<(Name, Name), Holdings>,
    pools: HashMap<Name, u64>,
}

impl Limits<'_> {
    /// Takes as many as it can of `count` such requests. It gives their need, with the tenant's defaults.
    fn take(&mut self, request: &ResourceRequest, count: u64) -> (Need, u64) {
        let (view, tenant, user) = (self.view, &request.tenant, &request.user);
        let (quota, of_tenant) = self
            .tenants
            .entry(tenant.clone())
            .or_insert_with(|| (view.quota_in_force(tenant).into_owned(), view.own(tenant)));
        let of_user = self
            .users
            .entry((tenant.clone(), user.clone()))
            .or_insert_with(|| view.own_of_user(tenant, user));
        let request = quota.complete(request);
        let (one, borrows) = (Holdings::least(&request), quota.lends() && request.ttl.is_some());
        let limits =
            [(&quota.limits, &*of_tenant), (&quota.user_limits, &*of_user)].into_iter().filter(|_| !borrows);
        let of_quota = limits.flat_map(|(limits, held)| {
            limits.iter().filter_map(|(it, most)| most.saturating_sub(held.get(it)).checked_div(one.get(it)))
        });
        let of_pools = request
            .pools
            .iter()
            .filter_map(|(pool, each)| self.pools.get(pool).unwrap_or(&0).checked_div(each.0));
        let is_allowed = quota.forbids(request.priority, request.walltime).is_empty();
        let count = of_quota.chain(of_pools).fold(if is_allowed { count } else { 0 }, u64::min);

        let all = one.times(count);
        of_tenant.add(&all);
        of_user.add(&all);
        for (pool, each) in request.pools.iter() {
            self.pools.entry(pool.clone()).and_modify(|left| *left -= each.0 * count);
        }
        (request.need.clone(), count)
    }
}

impl View {
    /// The highest priority first, and then the oldest. `startable` says how many of a job's tasks wait only for resources.
    pub fn demand(&self, startable: impl Fn(&Job) -> u32, sees_tenant: impl Fn(&str) -> bool) -> Vec<Wanted> {
        // A job's own requests in the queue stand for some of its tasks.
        let requests = self.waiting_after(0).filter(|it| it.request.job == 0);
        let mut all = Vec::from_iter(requests.map(|it| (&it.request, it.queued_unix_ms, 1)));
        let jobs =
            self.jobs.after(0).map(|job| (&job.spec.request, job.spec.submitted_unix_ms, startable(job)));
        all.extend(jobs.filter(|&(.., count)| count > 0));
        all.retain(|(request, ..)| request.booking.is_empty());
        all.sort_by_key(|&(request, since, _)| (Reverse(request.priority), since));

        let pools = self.pools().map(|pool| (pool.name.clone(), pool.available().0)).collect();
        let mut limits = Limits { view: self, tenants: HashMap::default(), users: HashMap::default(), pools };
        let (mut shapes, mut positions) = (Vec::<Wanted>::new(), HashMap::default());
        for (request, since, count) in all {
            let (need, count) = limits.take(request, count.into());
            if count == 0 || need == Need::NoNode || !sees_tenant(&request.tenant) {
                continue;
            }
            let shape = ResourceRequest { need, ..Default::default() };
            let at = *positions.entry(shape.fingerprint()).or_insert_with(|| {
                shapes.push(Wanted { need: shape.need, count: 0, tasks: 0, oldest_unix_ms: since });
                shapes.len() - 1
            });
            let wanted = &mut shapes[at];
            wanted.count += count;
            wanted.tasks += if request.job == 0 { 0 } else { count };
            wanted.oldest_unix_ms = wanted.oldest_unix_ms.min(since);
        }
        shapes
    }
}
