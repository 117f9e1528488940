//! The account of a tenant, or of one of its users: what it holds, what it has held on each day, and its recent usage.

use std::time::Duration;

use allotment_resources::Name;
use serde::{Deserialize, Serialize};

use crate::{Holdings, Hours, Time};

pub const DAY_MS: i64 = 24 * 3600 * 1000;
/// Five years, for each of the most tenants, would take tens of gigabytes. Days without use take nothing.
pub const KEEP_DAYS: i64 = 1830;

/// Of one account, in a day or a longer period.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub granted: Hours,
    pub used: Hours,
    /// How many grants began.
    pub grants: u64,
}

impl Totals {
    /// One number by which to compare accounts. A grant counts as a core for a minute, since it may be of a
    /// licence or of memory alone.
    fn size(&self) -> u128 {
        const CORE_MINUTE: u128 = 1000 * 60_000;
        self.granted.cpu + self.granted.gpu + u128::from(self.grants) * CORE_MINUTE
    }
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.granted += other.granted;
        self.used += other.used;
        self.grants += other.grants;
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub tenant: Name,
    /// These two follow from the live allocations. The first includes the second.
    #[serde(skip)]
    pub held: Holdings,
    #[serde(skip)]
    pub borrowed: Holdings,
    /// Up to when `held` is counted in the rest.
    since: Time,
    /// The moving averages of [`Holdings::dominant_kinds`].
    recent: [f64; 3],
    /// The day that was last written to, apart from the others since every grant writes to it.
    open: (i64, Totals),
    /// By the number of days since 1970, in UTC.
    #[serde(with = "as_list")]
    days: imbl::OrdMap<i64, Totals>,
    /// The sum of [`Totals::size`] over `days`.
    #[serde(skip)]
    size_of_days: u128,
    /// Of a tenant's account, the first user. Format 1 has none.
    #[serde(default = "unknown_user")]
    pub user: Name,
    /// Whether it is a tenant's, whose users have accounts of their own.
    #[serde(skip)]
    pub(super) has_many_users: bool,
}

fn unknown_user() -> Name {
    super::users::UNKNOWN.clone()
}

/// How ledger time maps to the calendar, and how usage fades.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Calendar {
    /// The wall clock less ledger time.
    pub offset_ms: i64,
    pub half_life: Duration,
}

impl Calendar {
    pub(super) fn unix_ms(self, time: Time) -> i64 {
        self.offset_ms.saturating_add_unsigned(time.0)
    }
}

impl Account {
    pub(super) fn new(tenant: &Name, user: &Name, now: Time) -> Self {
        Self { tenant: tenant.clone(), user: user.clone(), since: now, ..Self::default() }
    }

    /// Of the same tenant. It counts from the same time, so that the sums hold.
    pub(super) fn empty_for(&self, user: &Name) -> Self {
        Self::new(&self.tenant, user, self.since)
    }

    /// What it holds and has not borrowed.
    pub(super) fn own(&self) -> Holdings {
        let mut own = self.held.clone();
        own.subtract(&self.borrowed);
        own
    }

    /// Counts what it holds, up to `now`.
    pub(super) fn accrue(&mut self, now: Time, calendar: Calendar) {
        if now <= self.since {
            return;
        }
        self.recent = self.recent_at(now, calendar);
        let ([cpu, _, gpu], end) = (self.held.dominant_kinds(), calendar.unix_ms(now));
        let mut from = calendar.unix_ms(std::mem::replace(&mut self.since, now));
        while from < end && (cpu, gpu) != (0, 0) {
            let day = from.div_euclid(DAY_MS);
            let length = (end - from).min(DAY_MS - from.rem_euclid(DAY_MS));
            self.on(day).granted += Hours { cpu: cpu * length as u128, gpu: gpu * length as u128 };
            from += length;
        }
    }

    pub(super) fn today(&mut self, now: Time, calendar: Calendar) -> &mut Totals {
        self.on(calendar.unix_ms(now).div_euclid(DAY_MS))
    }

    fn on(&mut self, day: i64) -> &mut Totals {
        if self.open.0 != day {
            let (closed, totals) =
                std::mem::replace(&mut self.open, (day, self.days.remove(&day).unwrap_or_default()));
            if totals != Totals::default() {
                self.days.insert(closed, totals);
            }
            // By count, so that a clock which is years ahead for a moment deletes nothing.
            if self.days.len() as i64 > KEEP_DAYS {
                self.days = self.days.without_min().1;
            }
            self.sum_days();
        }
        &mut self.open.1
    }

    pub(super) fn sum_days(&mut self) {
        self.size_of_days = self.days.values().map(Totals::size).sum();
    }

    /// How much it has had in all.
    pub(super) fn size(&self) -> u128 {
        self.size_of_days + self.open.1.size()
    }

    /// Adds the days of an account that holds nothing.
    pub(super) fn merge(&mut self, other: &Self) {
        for (day, totals) in other.days.clone().into_iter().chain([other.open]) {
            if day == self.open.0 {
                self.open.1 += totals;
            } else if totals != Totals::default() {
                *self.days.entry(day).or_default() += totals;
                self.size_of_days += totals.size();
            }
        }
        // One more, since the tenant's open day may be among a user's `days`.
        while self.days.len() as i64 > KEEP_DAYS + 1 {
            let (oldest, rest) = self.days.without_min();
            (self.size_of_days, self.days) = (self.size_of_days - oldest.unwrap_or_default().size(), rest);
        }
    }

    fn recent_at(&self, now: Time, calendar: Calendar) -> [f64; 3] {
        let kept = (-self.since.until(now).div_duration_f64(calendar.half_life)).exp2();
        let held = self.held.dominant_kinds();
        std::array::from_fn(|at| self.recent[at] * kept + float(held[at]) * (1.0 - kept))
    }

    /// Of the resource in which it is greatest, the mean of its share now and its recent share. The first
    /// makes tenants take turns within a burst, and the second over days.
    pub(super) fn dominant_share(&self, now: Time, calendar: Calendar, capacity: [u128; 3]) -> f64 {
        let (held, recent) = (self.held.dominant_kinds(), self.recent_at(now, calendar));
        let shares = (0..3)
            .filter(|&at| capacity[at] > 0)
            .map(|at| (held[at] as f64).midpoint(recent[at]) / capacity[at] as f64);
        shares.fold(0.0, f64::max)
    }

    /// The days on which it had anything, up to `now`, in order.
    pub(super) fn days(&self, now: Time, calendar: Calendar) -> impl Iterator<Item = (i64, Totals)> + use<> {
        let mut account = self.clone();
        account.accrue(now, calendar);
        let Self { mut days, open: (day, totals), .. } = account;
        days.extend((totals != Totals::default()).then_some((day, totals)));
        days.into_iter()
    }
}

/// The same as a cast, which for 128 bits is a slow call.
fn float(sum: u128) -> f64 {
    i64::try_from(sum).map_or_else(|_| wide_float(sum), |small| small as f64)
}

#[cold]
#[inline(never)]
fn wide_float(sum: u128) -> f64 {
    sum as f64
}

mod as_list {
    use serde::{Deserialize, Deserializer, Serializer};

    type Days = imbl::OrdMap<i64, super::Totals>;

    pub fn serialize<S: Serializer>(days: &Days, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(days.iter().collect::<Vec<_>>())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Days, D::Error> {
        Ok(Vec::<(i64, super::Totals)>::deserialize(from)?.into_iter().collect())
    }
}
