//! Bounds the number of accounts, by merging those of idle tenants into one.
//!
//! It happens while a grant is applied, and goes only by what events and snapshots hold, so a replay does the same.
//! Tenants that hold something or have a quota are limited apart, so that no number of them pushes out an idle one.

use allotment_resources::Name;

use super::Tenants;
use crate::{MAX_TENANTS, Time};

/// The tenant whose account has the usage of all that were retired.
pub const RETIRED_TENANTS: &str = "(retired)";
static RETIRED: Name = Name::new_static(RETIRED_TENANTS);
/// Finding them takes a walk over all accounts, which so many new tenants then share.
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
        let into = self.id_or_new(&RETIRED, now);
        for &(_, id) in &*least {
            let account = self.books.accounts.remove(id).expect("it was just found");
            self.ids.remove(&account.tenant);
            self.books.names.remove(&account.tenant);
            self.books.accounts.get_mut(into).expect("it was just opened").merge(account);
        }
        self.retired += AT_ONCE;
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
            *tenants.open(&name.into(), now).today(now, calendar) +=
                Totals { granted: Hours { cpu, gpu: 0 }, grants: 1, ..Totals::default() };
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
}
