//! The accounts of each tenant's users, which sum to the tenant's.
//!
//! While a tenant has had only one user, its own account serves as that user's, so a grant writes to one account.
//! When a second user comes, the first gets a copy, and from then on a grant writes to two.

use std::ops::Bound;

use allotment_resources::Name;
use foldhash::HashMap;

use super::retire::RETIRED;
use super::{Account, Calendar, Table, Tenants, Totals};
use crate::records::Accounting;
use crate::{Holdings, State, Time, View};

/// The account of requests that name no user, and of the usage that format 1 has stored.
pub const UNKNOWN_USER: &str = "(unknown)";
pub(super) static UNKNOWN: Name = Name::new_static(UNKNOWN_USER);

pub(super) fn account_name(user: &Name) -> &Name {
    if user.is_empty() { &UNKNOWN } else { user }
}

/// The part that a view shares.
#[derive(Debug, Clone, Default)]
pub(crate) struct UserBooks {
    pub accounts: Table<Account>,
    /// The accounts' keys by tenant and user, so that a page needs no sort.
    names: imbl::OrdMap<(Name, Name), u64>,
}

impl UserBooks {
    /// The keys of the accounts of a tenant's users, by name.
    fn after(&self, tenant: &Name, user: Name) -> impl Iterator<Item = u64> {
        let later = self.names.range((Bound::Excluded((tenant.clone(), user)), Bound::Unbounded));
        later.take_while(move |((of, _), _)| of == tenant).map(|(_, &id)| id)
    }
}

impl PartialEq for UserBooks {
    fn eq(&self, other: &Self) -> bool {
        self.accounts.values().eq(other.accounts.values())
    }
}

#[derive(Default)]
pub(crate) struct Users {
    pub books: UserBooks,
    /// By the id of the tenant's account, and the user. They grow with each new account, as tenants' do.
    pub(super) ids: HashMap<(u64, Name), u64>,
    next_id: u64,
    /// How many accounts [`may_retire`].
    pub(super) idle: usize,
    /// How many have been retired in all.
    pub(super) retired: usize,
}

pub(super) fn may_retire(account: &Account) -> bool {
    account.held.is_empty() && account.user != RETIRED
}

impl Users {
    fn put(&mut self, tenant_id: u64, mut account: Account) -> u64 {
        let id = self.next_id;
        self.next_id += 1;
        account.sum_days();
        self.idle += usize::from(may_retire(&account));
        self.ids.insert((tenant_id, account.user.clone()), id);
        self.books.names.insert((account.tenant.clone(), account.user.clone()), id);
        self.books.accounts.insert(id, account);
        id
    }

    /// `other` is an account of the same tenant, from whose time a new one counts.
    pub(super) fn id_or_new(&mut self, tenant_id: u64, user: &Name, other: &Account) -> u64 {
        let known = self.ids.get(&(tenant_id, user.clone())).copied();
        known.unwrap_or_else(|| self.put(tenant_id, other.empty_for(user)))
    }

    pub(super) fn remove(&mut self, tenant_id: u64, id: u64) -> Account {
        let account = self.books.accounts.remove(id).expect("an id goes with its account");
        self.idle -= usize::from(may_retire(&account));
        self.ids.remove(&(tenant_id, account.user.clone()));
        self.books.names.remove(&(account.tenant.clone(), account.user.clone()));
        account
    }

    pub(super) fn remove_tenant(&mut self, tenant_id: u64, tenant: &Name) {
        let ids: Vec<_> = self.books.after(tenant, Name::default()).collect();
        ids.into_iter().for_each(|id| _ = self.remove(tenant_id, id));
    }

    /// Call it before the same change to `tenant`, which the first user may yet need a copy of.
    pub(super) fn update(
        &mut self,
        (tenant_id, tenant): (u64, &mut Account),
        user: &Name,
        change: impl FnOnce(&mut Account),
    ) {
        let known = self.ids.get(&(tenant_id, user.clone())).copied();
        let id = known.unwrap_or_else(|| self.open(tenant_id, tenant, user));
        let account = self.books.accounts.get_mut(id).expect("an id goes with its account");
        self.idle -= usize::from(may_retire(account));
        change(account);
        self.idle += usize::from(may_retire(account));
    }

    #[cold]
    fn open(&mut self, tenant_id: u64, tenant: &mut Account, user: &Name) -> u64 {
        self.make_room();
        if !tenant.has_many_users {
            self.put(tenant_id, tenant.clone());
            tenant.has_many_users = true;
        }
        self.id_or_new(tenant_id, user, tenant)
    }

    pub(super) fn accrue_all(&mut self, now: Time, calendar: Calendar) {
        for &id in self.ids.values() {
            self.books.accounts.get_mut(id).expect("an id goes with its account").accrue(now, calendar);
        }
    }
}

impl Tenants {
    pub fn user_account(&self, tenant: &str, user: &Name) -> Option<&Account> {
        let (id, user) = (self.id(tenant)?, account_name(user));
        match &self.books.accounts[id] {
            account if account.has_many_users => {
                self.users.books.accounts.get(*self.users.ids.get(&(id, user.clone()))?)
            }
            account => (account.user == *user).then_some(account),
        }
    }

    /// The lower it is, the sooner the user is served among the tenant's. Users have no weights.
    pub fn user_share(&self, tenant: &str, user: &Name, now: Time, capacity: [u128; 3]) -> f64 {
        let account = self.user_account(tenant, user);
        account.map_or(0.0, |account| account.dominant_share(now, self.books.calendar, capacity))
    }

    /// What a user holds in a tenant and has not borrowed.
    pub fn own_of_user(&self, tenant: &str, user: &Name) -> Holdings {
        self.user_account(tenant, user).map(Account::own).unwrap_or_default()
    }

    /// From a snapshot, in which it follows its tenant's. `None` if that is missing.
    pub fn put_user(&mut self, account: Account) -> Option<u64> {
        let id = self.id(&account.tenant)?;
        self.books.accounts.get_mut(id)?.has_many_users = true;
        Some(self.users.put(id, account))
    }
}

impl State {
    /// After each batch or piece of format 1.
    pub(crate) fn note_format_1(&mut self) {
        self.tenants.format_1_until = Some(self.now);
    }

    /// Before anything else follows those, gives all usage so far to [`UNKNOWN_USER`]. Only some of it has a user's
    /// name, so a user's account would otherwise begin at whenever the last snapshot was taken.
    pub(crate) fn leave_format_1(&mut self) {
        let tenants = &mut self.tenants;
        let Some(until) = tenants.format_1_until.take() else { return };
        (tenants.users, tenants.busy) = (Users { retired: tenants.users.retired, ..Users::default() }, 0);
        for &id in tenants.ids.values() {
            let account = tenants.books.accounts.get_mut(id).expect("an id goes with its account");
            account.accrue(until, tenants.books.calendar);
            (account.held, account.borrowed, account.has_many_users) = Default::default();
            account.user = UNKNOWN.clone();
        }
        self.allocations.after(0).for_each(|live| tenants.count(&live, Accounting::Restore, until));
    }
}

impl View {
    /// What a user holds in a tenant and has not borrowed.
    pub(crate) fn own_of_user(&self, tenant: &Name, user: &Name) -> Holdings {
        let user = account_name(user);
        let only = self.account(tenant).filter(|it| !it.has_many_users && it.user == *user);
        let among_many = || self.users.accounts.get(*self.users.names.get(&(tenant.clone(), user.clone()))?);
        only.or_else(among_many).map(Account::own).unwrap_or_default()
    }

    /// As [`usage`](Self::usage), by tenant and then by user. No user's name is empty here.
    pub fn usage_by_user_after(
        &self,
        (last_tenant, last_user): (Name, Name),
    ) -> impl Iterator<Item = ((&Name, &Name), impl Iterator<Item = (i64, Totals)>)> {
        let (now, books) = (self.now, &self.books);
        let tenants =
            books.names.range(last_tenant.clone()..).filter_map(|(_, id)| books.accounts.get((*id)?));
        tenants.flat_map(move |tenant| {
            let after = if tenant.tenant == last_tenant { last_user.clone() } else { Name::default() };
            let only = (!tenant.has_many_users && tenant.user > after).then_some(tenant);
            let many = self.users.after(&tenant.tenant, after).map(|id| &self.users.accounts[id]);
            // A user who has fewer days still has those that the tenant has dropped.
            let first = tenant.days(now, books.calendar).next().map(|(day, _)| day);
            only.into_iter().chain(many).map(move |account| {
                let days = account.days(now, books.calendar).skip_while(move |&(day, _)| Some(day) < first);
                ((&account.tenant, &account.user), days)
            })
        })
    }
}
