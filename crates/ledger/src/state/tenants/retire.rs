//! Bounds the number of accounts, by merging those of idle tenants into one, and those of idle users into one
//! for each tenant.
//!
//! It happens while a grant is applied, and goes only by what events and snapshots hold, so a replay does the same.
//! Tenants that hold something or have a quota are limited apart, so that no number of them pushes out an idle one.

use allotment_resources::Name;

use super::Tenants;
use super::users::{Users, may_retire};
use crate::{MAX_IDLE_USERS, MAX_TENANTS, Time};

/// The tenant, and the user of each tenant, whose account has the usage of all that were retired.
pub const RETIRED_TENANTS: &str = "(retired)";
pub(crate) static RETIRED: Name = Name::new_static(RETIRED_TENANTS);
/// Finding them takes a walk over all accounts, which so many new ones then share.
const AT_ONCE: usize = MAX_TENANTS / 100;

impl Tenants {
    /// Before an account is opened. Those that have had least go, so a flood of names pushes out only its like.
    pub(super) fn make_room(&mut self, now: Time) {
        let books = &self.books;
        if self.ids.len() < MAX_TENANTS + self.busy + books.quotas.len() {
            return;
        }
        let idle = self.ids.iter().map(|(tenant, &id)| (tenant, id, &books.accounts[id]));
        let mut idle: Vec<_> = idle
            .filter(|&(tenant, _, account)| {
                account.held.is_empty() && *tenant != RETIRED && !books.quotas.contains_key(tenant)
            })
            .map(|(_, id, account)| (account.size(), id))
            .collect();
        let (least, ..) = idle.select_nth_unstable(AT_ONCE);
        // They are in a hash table's order, which differs in a replay.
        least.sort_unstable();
        self.id_or_new(&RETIRED, &RETIRED, now);
        for &(_, id) in &*least {
            let account = self.books.accounts.remove(id).expect("it was just found");
            self.ids.remove(&account.tenant);
            self.books.names.remove(&account.tenant);
            self.users.remove_tenant(id, &account.tenant);
            self.update(&RETIRED, &RETIRED, now, |retired| retired.merge(&account));
        }
        self.retired += AT_ONCE;
    }
}

impl Users {
    /// As for tenants. Any number may have become idle since the last time, so more than [`AT_ONCE`] may go.
    pub(super) fn make_room(&mut self) {
        let Some(excess) = self.idle.checked_sub(MAX_IDLE_USERS) else { return };
        let all = self.ids.iter().map(|(&(tenant_id, _), &id)| (tenant_id, id, &self.books.accounts[id]));
        let mut idle: Vec<_> = all
            .filter(|(.., account)| may_retire(account))
            .map(|(tenant_id, id, account)| (account.size(), id, tenant_id))
            .collect();
        let (least, ..) = idle.select_nth_unstable(excess + AT_ONCE);
        least.sort_unstable();
        for &(_, id, tenant_id) in &*least {
            let account = self.remove(tenant_id, id);
            let into = self.id_or_new(tenant_id, &RETIRED, &account);
            self.books.accounts.get_mut(into).expect("it was just opened").merge(&account);
        }
        self.retired += least.len();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::state::Account;
    use crate::{DAY_MS, Hours, Quota, Totals};

    fn totals(tenants: &Tenants, now: Time) -> Totals {
        let mut sum = Totals::default();
        let accounts = tenants.books.accounts.values();
        accounts.flat_map(|it| it.days(now, tenants.books.calendar)).for_each(|(_, day)| sum += day);
        sum
    }

    #[test]
    fn the_least_used_go_and_a_snapshot_changes_nothing() {
        let grant = |tenants: &mut Tenants, name: &str, day: u64, cpu: u128| {
            let (now, calendar) = (Time(day * DAY_MS as u64), tenants.books.calendar);
            let totals = Totals { granted: Hours { cpu, gpu: 0 }, grants: 1, ..Totals::default() };
            tenants.update(&name.into(), &Name::default(), now, |it| *it.today(now, calendar) += totals);
        };
        let mut live = Tenants::new(Duration::from_secs(1));
        let quota = Arc::new(Quota { weight: Some(1), ..Quota::default() });
        live.set_quota(&"listed".into(), Some(&quota));
        grant(&mut live, "listed", 1, 0);
        grant(&mut live, "team", 1, 1 << 40);
        grant(&mut live, "team", 2, 0);
        (1..MAX_TENANTS).for_each(|at| grant(&mut live, &at.to_string(), 2, 7));

        let mut restored = Tenants::new(Duration::from_secs(1));
        restored.set_quota(&"listed".into(), Some(&quota));
        for account in live.books.accounts.values() {
            restored.put(rmp_serde::from_slice::<Account>(&rmp_serde::to_vec(account).unwrap()).unwrap());
        }
        for tenants in [&mut live, &mut restored] {
            (0..2500).for_each(|at| grant(tenants, &format!("new {at}"), 3, 7));
        }

        assert!(live.books == restored.books);
        assert!(live.ids.len() <= MAX_TENANTS + 2 && live.books.names.len() == live.ids.len());
        let kept = ["listed", "team", "1", "new 0"].map(|name| live.account(name).is_some());
        assert_eq!((kept, live.retired), ([true, true, false, true], 3 * AT_ONCE));
        let (sum, names) = (totals(&live, Time(0)), MAX_TENANTS as u64 - 1 + 2500);
        assert_eq!((sum.grants, sum.granted.cpu), (names + 3, (1 << 40) + 7 * u128::from(names)));
    }

    #[test]
    fn the_least_used_users_go_into_one_account_of_their_tenant_or_go_with_it() {
        fn grant(tenants: &mut Tenants, tenant: &str, user: &str, grants: u64) {
            let calendar = tenants.books.calendar;
            tenants.update(&tenant.into(), &user.into(), Time(0), |it| {
                it.today(Time(0), calendar).grants += grants
            });
        }
        let copy = |it: &Account| rmp_serde::from_slice::<Account>(&rmp_serde::to_vec(it).unwrap()).unwrap();
        let [mut live, mut restored] = [(); 2].map(|()| Tenants::new(Duration::from_secs(1)));
        grant(&mut live, "0", "regular", 2);
        (1..MAX_IDLE_USERS).for_each(|at| grant(&mut live, &(at % 50).to_string(), &at.to_string(), 1));
        live.books.accounts.values().for_each(|it| _ = restored.put(copy(it)));
        live.users.books.accounts.values().for_each(|it| _ = restored.put_user(copy(it)));
        for tenants in [&mut live, &mut restored] {
            (0..1500).for_each(|at| grant(tenants, "1", &format!("new {at}"), 1));
        }

        assert!(live.books == restored.books && live.users.books == restored.users.books);
        assert_eq!((live.users.ids.len(), live.users.retired), (MAX_IDLE_USERS - 500 + 50, 2 * AT_ONCE));
        let kept =
            ["regular", "50", RETIRED_TENANTS].map(|user| live.user_account("0", &user.into()).is_some());
        assert_eq!(kept, [true, false, true]);
        let users = live.users.books.accounts.values().filter(|it| it.tenant == "7");
        assert_eq!(users.map(Account::size).sum::<u128>(), live.account("7").unwrap().size());

        (0..MAX_TENANTS).for_each(|at| grant(&mut live, &format!("large {at}"), "", 10_000));
        assert_eq!((live.users.ids.len(), live.users.idle), (0, 0));
        assert_eq!(live.user_account(RETIRED_TENANTS, &RETIRED), live.account(RETIRED_TENANTS));
    }
}
