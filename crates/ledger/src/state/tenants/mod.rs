//! Tenants: their quotas, and the accounts that follow from their grants.

mod account;
mod retire;
mod users;

use std::borrow::Cow;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

pub(crate) use account::Calendar;
pub use account::{Account, DAY_MS, KEEP_DAYS, Totals};
use allotment_resources::{Name, ResourceRequest};
use foldhash::HashMap;
pub(crate) use retire::RETIRED;
pub use retire::RETIRED_TENANTS;
pub use users::UNKNOWN_USER;
pub(crate) use users::UserBooks;
use users::{Users, account_name};

use super::prefetch::{MANY_TENANTS, prefetch};
use super::{State, Table};
use crate::records::Accounting;
use crate::{Allocation, EVERY_TENANT, Error, Holdings, MAX_TENANTS, MeasuredUse, Quota, Time, View};

/// The two clocks drift apart by less, so more means an outage or a step of the wall clock.
const CLOCK_SLACK_MS: u64 = 2000;
const USUAL_WEIGHT: u64 = 1000;

/// The part that a view shares.
#[derive(Debug, Clone)]
pub(crate) struct Books {
    pub accounts: Table<Account>,
    pub quotas: imbl::OrdMap<Name, Arc<Quota>>,
    /// Every tenant that has an account or a quota, with the account's key, so that a page needs no sort.
    pub names: imbl::OrdMap<Name, Option<u64>>,
    pub calendar: Calendar,
}

impl Books {
    /// All of them, after no name.
    fn after(&self, name: Name) -> impl Iterator<Item = (&Name, Option<&Account>)> {
        let start = if name.is_empty() { Bound::Unbounded } else { Bound::Excluded(name) };
        let later = self.names.range((start, Bound::Unbounded));
        later.map(|(tenant, id)| (tenant, id.map(|id| &self.accounts[id])))
    }

    fn share(&self, account: &Account, quota: Option<&Quota>, now: Time, capacity: [u128; 3]) -> f64 {
        let weight = quota.and_then(|quota| quota.weight).unwrap_or(USUAL_WEIGHT);
        account.dominant_share(now, self.calendar, capacity) * USUAL_WEIGHT as f64 / weight as f64
    }
}

impl PartialEq for Books {
    fn eq(&self, other: &Self) -> bool {
        self.accounts.values().eq(other.accounts.values())
            && (&self.quotas, self.calendar.offset_ms) == (&other.quotas, other.calendar.offset_ms)
    }
}

pub(crate) struct Tenants {
    pub(super) books: Books,
    pub(super) users: Users,
    /// They grow with each new account, so a snapshot keeps the accounts in the order of their age.
    ids: HashMap<Name, u64>,
    next_id: u64,
    /// How many tenants have a live allocation.
    busy: usize,
    /// How many have been retired in all.
    retired: usize,
    /// Each tenant's own quota over that of every tenant.
    in_force: HashMap<Name, Arc<Quota>>,
    /// The time of the last event of format 1, until [`State::leave_format_1`].
    format_1_until: Option<Time>,
}

impl Tenants {
    pub fn new(half_life: Duration) -> Self {
        let calendar = Calendar { offset_ms: 0, half_life };
        let books = Books {
            accounts: Table::default(),
            quotas: imbl::OrdMap::new(),
            names: imbl::OrdMap::new(),
            calendar,
        };
        let (users, ids, in_force) = Default::default();
        Self { books, users, ids, next_id: 0, busy: 0, retired: 0, in_force, format_1_until: None }
    }

    pub fn quota(&self, tenant: &str) -> Option<&Arc<Quota>> {
        if self.in_force.is_empty() {
            return None;
        }
        self.in_force.get(tenant).or_else(|| self.in_force.get(EVERY_TENANT))
    }

    pub fn id(&self, tenant: &str) -> Option<u64> {
        self.ids.get(tenant).copied()
    }

    pub(super) fn prefetch<'a>(&self, tenants: impl Iterator<Item = &'a Name>) {
        if self.books.accounts.len() > MANY_TENANTS {
            let ids: Vec<_> = tenants.filter_map(|tenant| self.id(tenant)).collect();
            self.books.accounts.get_many(&ids).for_each(prefetch);
        }
    }

    pub fn account(&self, tenant: &str) -> Option<&Account> {
        self.books.accounts.get(self.id(tenant)?)
    }

    /// What a tenant holds and has not borrowed.
    pub fn own(&self, tenant: &str) -> Holdings {
        self.account(tenant).map(Account::own).unwrap_or_default()
    }

    pub fn quotas(&self) -> usize {
        self.books.quotas.len()
    }

    /// The wall clock at a ledger time, as the accounts reckon it.
    pub fn unix_ms(&self, time: Time) -> i64 {
        self.books.calendar.unix_ms(time)
    }

    /// Whether the accounts would put what happens now on another day.
    pub fn mistakes_date(&self, now: Time, unix_ms: i64) -> bool {
        let assumed = self.unix_ms(now);
        assumed.abs_diff(unix_ms) > CLOCK_SLACK_MS && assumed.div_euclid(DAY_MS) != unix_ms.div_euclid(DAY_MS)
    }

    pub fn set_half_life(&mut self, half_life: Duration) {
        self.books.calendar.half_life = half_life;
    }

    pub fn check_room_for(&self, tenant: &str) -> Result<(), Error> {
        if self.busy < MAX_TENANTS || self.ids.contains_key(tenant) {
            Ok(())
        } else {
            Err(Error::TooManyTenants)
        }
    }

    /// The lower it is, the sooner the tenant is served.
    pub fn share(&self, tenant: &str, now: Time, capacity: [u128; 3]) -> f64 {
        let quota = self.quota(tenant).map(|quota| &**quota);
        self.account(tenant).map_or(0.0, |account| self.books.share(account, quota, now, capacity))
    }

    pub fn put(&mut self, mut account: Account) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        account.sum_days();
        self.ids.insert(account.tenant.clone(), id);
        self.books.names.insert(account.tenant.clone(), Some(id));
        self.books.accounts.insert(id, account);
        id
    }

    fn id_or_new(&mut self, tenant: &Name, user: &Name, now: Time) -> u64 {
        self.ids.get(tenant).copied().unwrap_or_else(|| self.put(Account::new(tenant, user, now)))
    }

    /// Counts the accounts of a tenant and of its user up to `now`, and makes the same change to both.
    #[inline]
    fn update(&mut self, tenant: &Name, user: &Name, now: Time, change: impl Fn(&mut Account)) {
        let (user, calendar) = (account_name(user), self.books.calendar);
        let id = self.ids.get(tenant).copied().unwrap_or_else(|| {
            self.make_room(now);
            self.id_or_new(tenant, user, now)
        });
        let account = self.books.accounts.get_mut(id).expect("an id goes with its account");
        account.accrue(now, calendar);
        if account.has_many_users || account.user != *user {
            self.users.update((id, account), user, |account| {
                account.accrue(now, calendar);
                change(account);
            });
        }
        let was_idle = account.held.is_empty();
        change(account);
        self.busy = self.busy + usize::from(was_idle) - usize::from(account.held.is_empty());
    }

    /// Keeps the time before an outage on the days when it passed.
    pub fn set_clock(&mut self, now: Time, unix_ms: i64) {
        let (calendar, offset_ms) = (self.books.calendar, unix_ms.saturating_sub_unsigned(now.0));
        if offset_ms.abs_diff(calendar.offset_ms) > CLOCK_SLACK_MS {
            for &id in self.ids.values() {
                self.books.accounts.get_mut(id).expect("an id goes with its account").accrue(now, calendar);
            }
            self.users.accrue_all(now, calendar);
            self.books.calendar.offset_ms = offset_ms;
        }
    }

    /// A time in the account's past counts nothing, which is right for a snapshot's allocations.
    pub fn count(&mut self, allocation: &Allocation, change: Accounting, now: Time) {
        let (holdings, calendar) = (Holdings::of(allocation), self.books.calendar);
        self.update(&allocation.tenant, &allocation.user, now, |account| {
            let count = if change == Accounting::AddBack { Holdings::subtract } else { Holdings::add };
            count(&mut account.held, &holdings);
            if allocation.details.borrowed {
                count(&mut account.borrowed, &holdings);
            }
            if change == Accounting::Subtract {
                account.today(now, calendar).grants += 1;
            }
        });
    }

    pub fn add_used(&mut self, tenant: &Name, used: &MeasuredUse, now: Time) {
        let calendar = self.books.calendar;
        self.update(tenant, &used.user, now, |account| account.today(now, calendar).used += used.hours);
    }

    /// Checks what each account holds against all the live allocations.
    pub(super) fn cross_check(&self, all: &[Arc<Allocation>]) {
        let tenants = self.books.accounts.values().map(|account| (account, account.has_many_users));
        let users = self.users.books.accounts.values();
        assert_eq!(
            self.users.idle,
            self.users.books.accounts.values().filter(|it| users::may_retire(it)).count()
        );
        for (account, is_of_all) in tenants.chain(users.map(|account| (account, false))) {
            let (mut held, mut borrowed) = <(Holdings, Holdings)>::default();
            let of_tenant = all.iter().filter(|live| live.tenant == account.tenant);
            for live in of_tenant.filter(|live| is_of_all || *account_name(&live.user) == account.user) {
                held.add(&Holdings::of(live));
                borrowed.add(&if live.details.borrowed { Holdings::of(live) } else { Holdings::default() });
            }
            let Account { tenant, user, .. } = account;
            assert_eq!(
                (&account.held, &account.borrowed),
                (&held, &borrowed),
                "holdings of {tenant}, {user}"
            );
        }
        assert!(all.iter().all(|live| self.user_account(&live.tenant, &live.user).is_some()));
    }

    pub fn set_quota(&mut self, tenant: &Name, quota: Option<&Arc<Quota>>) {
        if !self.ids.contains_key(tenant) {
            match quota {
                Some(_) => self.books.names.insert(tenant.clone(), None),
                None => self.books.names.remove(tenant),
            };
        }
        let quotas = &mut self.books.quotas;
        match quota {
            Some(quota) => quotas.insert(tenant.clone(), quota.clone()),
            None => quotas.remove(tenant).inspect(|_| _ = self.in_force.remove(tenant)),
        };
        let usual = quotas.get(EVERY_TENANT).cloned().unwrap_or_default();
        let over_usual = |(tenant, own): (&Name, &Arc<Quota>)| (tenant.clone(), Arc::new(own.or(&usual)));
        if tenant == EVERY_TENANT {
            self.in_force = quotas.iter().map(over_usual).collect();
        } else {
            self.in_force.extend(quota.map(|own| over_usual((tenant, own))));
        }
    }
}

impl State {
    /// A tenant's own, without what it takes from that of every tenant.
    pub fn quota(&self, tenant: &str) -> Option<&Arc<Quota>> {
        self.tenants.books.quotas.get(tenant)
    }

    /// How many tenants, and how many users, have been merged into [`RETIRED_TENANTS`] since it was built.
    pub(crate) fn retired_accounts(&self) -> [usize; 2] {
        [self.tenants.retired, self.tenants.users.retired]
    }
}

/// A tenant at one moment.
#[derive(Debug, Clone, PartialEq)]
pub struct Standing {
    pub tenant: Name,
    /// Its own, and that which applies.
    pub quota: Option<Arc<Quota>>,
    pub in_force: Quota,
    pub held: Holdings,
    pub borrowed: Holdings,
    /// Its dominant share, over its weight.
    pub share: f64,
}

impl View {
    /// By tenant.
    pub fn quotas(&self) -> impl Iterator<Item = (&Name, &Quota)> {
        self.books.quotas.iter().map(|(tenant, quota)| (tenant, &**quota))
    }

    /// With its tenant's present defaults.
    pub fn completed<'a>(&self, request: &'a ResourceRequest) -> Cow<'a, ResourceRequest> {
        self.quota_in_force(&request.tenant).complete(request)
    }

    /// The tenant's own over that of every tenant.
    pub(crate) fn quota_in_force(&self, tenant: &str) -> Cow<'_, Quota> {
        let quotas = [tenant, EVERY_TENANT].into_iter().filter_map(|it| self.books.quotas.get(it));
        let quotas = quotas.map(|it| Cow::Borrowed(&**it));
        quotas.reduce(|own, other| Cow::Owned(own.or(&other))).unwrap_or_default()
    }

    fn account(&self, tenant: &str) -> Option<&Account> {
        self.books.accounts.get((*self.books.names.get(tenant)?)?)
    }

    /// What a tenant holds and has not borrowed.
    pub(crate) fn own(&self, tenant: &str) -> Holdings {
        self.account(tenant).map(Account::own).unwrap_or_default()
    }

    /// Those that have a quota or an account, by name.
    pub fn tenants(&self) -> Vec<Standing> {
        self.tenants_after(Name::default()).collect()
    }

    pub fn tenants_after(&self, name: Name) -> impl Iterator<Item = Standing> {
        let quotas = &self.books.quotas;
        let no_account = Account::default();
        let standing = move |(tenant, account): (&Name, Option<&Account>)| {
            let (quota, account) = (quotas.get(tenant).cloned(), account.unwrap_or(&no_account));
            let in_force = self.quota_in_force(tenant).into_owned();
            let share = self.books.share(account, Some(&in_force), self.now, self.nodes.capacity);
            Standing {
                tenant: tenant.clone(),
                quota,
                in_force,
                held: account.held.clone(),
                borrowed: account.borrowed.clone(),
                share,
            }
        };
        self.books.after(name).map(standing)
    }

    /// Each tenant that has had a grant, by name, with its days up to now.
    pub fn usage(&self) -> impl Iterator<Item = (&Name, impl Iterator<Item = (i64, Totals)>)> {
        self.usage_after(Name::default())
    }

    pub fn usage_after(
        &self,
        name: Name,
    ) -> impl Iterator<Item = (&Name, impl Iterator<Item = (i64, Totals)>)> {
        let accounts = self.books.after(name).filter_map(|(_, account)| account);
        accounts.map(|account| (&account.tenant, account.days(self.now, self.books.calendar)))
    }
}
