//! Quotas are never passed, and accounts are the integral of what was held.

use std::collections::BTreeMap;

use allotment_ledger::*;
use allotment_resources::{
    Amount, Count, GpuAmount, Name, NameMap, ResourceAllocated, ResourceRequest, Terms,
};

use super::super::companions_of;
use super::super::fit::count;
use super::bookings::Booked;
use super::{Command, QueueAuditor};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Account {
    /// By day, without those that have nothing.
    granted: BTreeMap<i64, Hours>,
    used: Hours,
    pub grants: u64,
}

impl Account {
    fn of(days: impl IntoIterator<Item = (i64, Totals)>) -> Self {
        let mut account = Self::default();
        for (day, totals) in days {
            account.hold(day, totals.granted);
            account.used += totals.used;
            account.grants += totals.grants;
        }
        account
    }

    fn hold(&mut self, day: i64, hours: Hours) {
        if hours != Hours::default() {
            *self.granted.entry(day).or_default() += hours;
        }
    }
}

pub(super) fn owner(tenant: &Name, user: &Name) -> (Name, Name) {
    (tenant.clone(), if user.is_empty() { UNKNOWN_USER.into() } else { user.clone() })
}

pub(super) fn holds(allocation: &Allocation, resource: &Resource) -> u64 {
    sum(allocation.placements.iter().chain(companions_of(allocation)), &allocation.details.pools, resource)
}

pub(super) fn sum<'a>(
    placements: impl Iterator<Item = &'a ResourceAllocated>,
    pools: &NameMap<Count>,
    resource: &Resource,
) -> u64 {
    match resource {
        &Resource::Amount(amount) => placements.map(|it| it.amounts[amount]).sum(),
        Resource::Gpu => placements.flat_map(|it| &it.gpus).map(|gpu| gpu.millis.0).sum(),
        Resource::Allocations => 1,
        Resource::Pool(name) => count(pools, name),
        _ => unreachable!("the model sets no limit on {resource:?}"),
    }
}

/// At the least, and whether that is exact.
pub(super) fn asks(request: &ResourceRequest, resource: &Resource) -> (u64, bool) {
    let mut is_exact = request.rules.is_empty() && request.need.demands().all(|(it, _)| !it.exclusive);
    let each =
        request.need.demands().map(|(it, processes)| match (resource, it.gpu.as_ref().map(|it| it.amount)) {
            (&Resource::Amount(amount), _) => it.amounts[amount] * processes,
            (Resource::Gpu, Some(GpuAmount::Cards { count, .. })) => 1000 * count * processes,
            (Resource::Gpu, Some(GpuAmount::Fraction(millis))) => millis.0,
            (Resource::Gpu, Some(_)) => {
                is_exact = false;
                1
            }
            _ => 0,
        });
    let least = match resource {
        Resource::Allocations => 1,
        Resource::Pool(name) => count(&request.pools, name),
        _ => each.sum(),
    };
    (least, is_exact)
}

impl QueueAuditor {
    /// By the command, whatever its events say.
    pub(super) fn follow_tenants(&mut self, command: &Command) {
        match command {
            Command::SetQuota(tenant, quota) => _ = self.quotas.insert(tenant.clone(), quota.clone()),
            Command::Use(tenant, user, used) if self.accounts.keys().any(|(known, _)| known == tenant) => {
                // The ledger takes a user who has no account for one that it has retired.
                let known = Some(owner(tenant, user)).filter(|it| self.accounts.contains_key(it));
                self.accounts
                    .entry(known.unwrap_or((tenant.clone(), RETIRED_TENANTS.into())))
                    .or_default()
                    .used += *used;
            }
            &Command::Advance { to, unix_ms } => {
                let (from, today) = (unix_ms - (to.0 - self.books.now) as i64, unix_ms / DAY_MS);
                let before_midnight = (today * DAY_MS - from).max(0);
                self.note_if(before_midnight > 0 && !self.books.live.is_empty(), "midnight");
                self.note_if(from != self.unix_ms && !self.books.live.is_empty(), "outage");
                for live in self.books.live.values() {
                    for (day, length) in
                        [(today - 1, before_midnight), (today, unix_ms - from - before_midnight)]
                    {
                        let [cpu, gpu] = [Resource::Amount(Amount::Cpu), Resource::Gpu]
                            .map(|it| u128::from(holds(live, &it)) * length as u128);
                        self.accounts
                            .entry(owner(&live.tenant, &live.user))
                            .or_default()
                            .hold(day, Hours { cpu, gpu });
                    }
                }
                self.unix_ms = unix_ms;
            }
            _ => {}
        }
    }

    pub(super) fn inspect_accounts(&mut self, view: &View) {
        let (mut accounts, mut sums) = (BTreeMap::new(), BTreeMap::<&Name, BTreeMap<i64, Totals>>::new());
        for ((tenant, user), days) in view.usage_by_user_after(Default::default()) {
            let sum = sums.entry(tenant).or_default();
            let account = Account::of(days.inspect(|&(day, totals)| *sum.entry(day).or_default() += totals));
            assert!(accounts.insert((tenant.clone(), user.clone()), account).is_none(), "{user} comes twice");
        }
        assert_eq!(accounts, self.accounts, "the users' accounts are not exact");
        let tenants: BTreeMap<_, _> = view.usage().map(|(tenant, days)| (tenant, days.collect())).collect();
        assert_eq!(sums, tenants, "the tenants' accounts are not the sums of their users'");
        self.note_if(accounts.len() > tenants.len(), "colleagues");
    }

    pub(super) fn completed(&self, request: &ResourceRequest) -> ResourceRequest {
        let longest = self.quotas.get(&request.tenant).and_then(|quota| quota.max_walltime);
        let mut completed = request.clone();
        completed.terms_mut().walltime = request.walltime.or(longest.filter(|_| request.booking.is_empty()));
        completed
    }

    /// Each limit on these terms, with how much of it is in use.
    fn limits<'a>(
        &'a self,
        quota: &'a Quota,
        terms: &'a Terms,
    ) -> impl Iterator<Item = (&'a Resource, u64, u64)> {
        let each =
            quota.limits.iter().map(|it| (it, false)).chain(quota.user_limits.iter().map(|it| (it, true)));
        each.map(|((resource, &most), is_of_user)| {
            let own = self.books.live.values().filter(|it| it.tenant == terms.tenant && !it.details.borrowed);
            (
                resource,
                most,
                own.filter(|it| !is_of_user || it.user == terms.user).map(|it| holds(it, resource)).sum(),
            )
        })
    }

    /// `None` where that depends on the node.
    pub(super) fn is_within_quota(&self, request: &ResourceRequest) -> Option<bool> {
        let Some(quota) = self.quotas.get(&request.tenant) else { return Some(true) };
        let mut is_sure = true;
        let is_within = self.limits(quota, request).all(|(resource, most, own)| {
            let (least, is_exact) = asks(request, resource);
            is_sure &= is_exact;
            least == 0 || own + least <= most
        });
        let is_allowed = quota.max_priority.is_none_or(|most| request.priority <= most)
            && quota.max_walltime.is_none_or(|most| request.walltime <= Some(most));
        if is_within && is_allowed { is_sure.then_some(true) } else { Some(false) }
    }

    pub(super) fn has_limits(&self, tenant: &Name) -> bool {
        self.quotas.get(tenant).is_some_and(|quota| quota.limits.len() + quota.user_limits.len() > 0)
    }

    pub(super) fn check_quota(&mut self, old: Option<&Allocation>, new: &Allocation) {
        self.note_if(new.details.borrowed, "borrowed");
        let mut quota = self.quotas.get(&new.tenant).cloned().unwrap_or_default();
        if old.is_none() {
            assert!(quota.max_priority.is_none_or(|most| new.priority <= most), "{new:?} passes {quota:?}");
            assert!(
                !new.details.borrowed || (quota.borrow == Some(true) && new.ttl.is_some()),
                "{new:?} may not borrow"
            );
        }
        if old.is_none_or(|old| old.walltime != new.walltime) {
            assert!(
                quota.max_walltime.is_none_or(|most| new.walltime <= Some(most)),
                "{new:?} passes {quota:?}"
            );
        }
        // The tenant's limits do not keep a new allocation from what is booked.
        if let Some(Booked { booking, .. }) = self.bookings.get(&new.booking).filter(|_| old.is_none()) {
            quota
                .limits
                .retain(|resource, _| sum(booking.placements.iter(), &booking.request.pools, resource) == 0);
        }
        for (resource, most, own) in self.limits(&quota, new).filter(|_| !new.details.borrowed) {
            let more = holds(new, resource).saturating_sub(old.map_or(0, |old| holds(old, resource)));
            assert!(more == 0 || own + more <= most, "{new:?} passes {quota:?}");
        }
    }
}
