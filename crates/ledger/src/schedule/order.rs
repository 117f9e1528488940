//! The order of the queue: priority, then the tenant's share, then the tenant's own [`Line`].
//!
//! Shares move with every grant, so a walk merges the tenants' lines. Requests that are over their quota are set
//! aside, so that any number of them costs a walk nothing.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::Duration;

use allotment_resources::Name;
use foldhash::{HashMap, HashSet};

use super::line::{Cursor, Line, Turn};
use super::policy::{Key, Ranking};
use crate::{Time, Waiting};

/// What is left of a tenant's quota is kept for so many of its requests. As many of those set aside come back
/// when it may have more room. The sweep finds the rest.
const FIRST_FEW: usize = 8;
/// Shares may serve this many others before a line that stands still, however quickly they end.
const PASSES: u64 = 32;
/// Shares decide for this long at least, so that they still count in a burst of brief work.
const LEAST_PASSED: Duration = Duration::from_secs(10);
/// Users whose weight one review brings up to date. Shares drift over hours, so the others can wait.
const REVIEWED: usize = 512;

/// A request's place among all, as a listing sorts it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Place {
    priority: Reverse<i32>,
    /// `None` for the front of a line that is owed its turn.
    share: Option<u64>,
    is_behind_front: bool,
    score: u64,
    pub key: Key,
}

impl Place {
    pub fn make_due(&mut self) {
        (self.score, self.key) = (0, Key::by_arrival(self.priority, self.key.number));
    }
}

/// The same, as a walk meets it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    priority: Reverse<i32>,
    /// A float's bits. `None` for the front of a line that is owed its turn: otherwise tenants that hold little could
    /// pass the large request of one that holds more, for ever.
    share: Option<u64>,
    pub key: Key,
    pub tenant: Name,
    /// How many of its line the walk has set aside or parked.
    pub skipped: usize,
    /// Which of the walk's is in its line.
    cursor: usize,
}

#[derive(Default)]
struct Tenant {
    line: Line,
    aside: Line,
    /// The users whose requests or weight have changed.
    stale: HashSet<Name>,
    recalls: bool,
    /// As it stands in `fronts`.
    front: Option<Rank>,
    share: f64,
    /// What came by then is due, as of the last walk.
    came_by: Option<Time>,
    /// The user of the last request that was granted, if that was due.
    served_due: Option<Name>,
    /// In order, with those set aside. Only where a quota has limits.
    first_few: Vec<u64>,
    /// When its front last left, and how many had been served. `None` if that was after the last walk.
    moved_at: Option<(Time, u64)>,
    /// Its request for which another tenant's has been held back.
    owed: Option<u64>,
}

impl Tenant {
    /// Says whether it was on the other side.
    fn move_to(&mut self, aside: bool, key: Key) -> bool {
        let (from, to) =
            if aside { (&mut self.line, &mut self.aside) } else { (&mut self.aside, &mut self.line) };
        let Some((user, queued_at)) = from.remove(key) else { return false };
        to.insert(&user, key, queued_at);
        self.stale.insert(user);
        true
    }

    fn refresh_users(&mut self, name: &Name, ranking: &Ranking<'_>) {
        // Taken whole, since draining a set that was once large would cost its size each time.
        for user in std::mem::take(&mut self.stale) {
            let weight = ranking.weight(name, &user);
            [&mut self.line, &mut self.aside].into_iter().for_each(|line| line.refresh(&user, weight));
        }
    }

    /// `came_by` is the time of arrival that makes a request due.
    fn refresh(&mut self, name: &Name, ranking: &Ranking<'_>, came_by: Option<Time>) {
        self.refresh_users(name, ranking);
        // After a due request, the first has a turn if its user has less, or an old flood would keep newcomers waiting.
        let first = self.line.first().into_iter().chain(self.aside.first()).min();
        let gives_way = self.served_due.as_ref().zip(first).is_some_and(|(served, first)| {
            ranking.user_share(name, &first.user) < ranking.user_share(name, served)
        });
        self.came_by = came_by.filter(|_| !gives_way);
        if std::mem::take(&mut self.recalls) && !self.aside.is_empty() {
            let first_few: Vec<_> = self.aside.in_order(self.came_by).take(FIRST_FEW).collect();
            first_few.into_iter().for_each(|turn| _ = self.move_to(false, turn.key));
            self.refresh_users(name, ranking);
        }
        self.first_few.clear();
        if ranking.state.tenants().quota(name).is_some_and(|quota| quota.has_limits()) {
            let lines = [&self.line, &self.aside].into_iter();
            let mut turns: Vec<_> =
                lines.flat_map(|line| line.in_order(self.came_by).take(FIRST_FEW)).collect();
            turns.sort_unstable();
            self.first_few.extend(turns.iter().take(FIRST_FEW).map(|turn| turn.key.number));
        }
    }
}

#[derive(Default)]
pub(crate) struct Order {
    tenants: HashMap<Name, Tenant>,
    fronts: BTreeSet<Rank>,
    /// The tenants whose front or share has changed. `fronts` stays still during a walk.
    stale: HashSet<Name>,
    aside: usize,
    served: u64,
    /// How many users the reviews have passed.
    reviewed: usize,
}

impl Order {
    /// It is marked as stale.
    fn changed(&mut self, tenant: &Name) -> Option<&mut Tenant> {
        self.tenants.get_mut(tenant).inspect(|_| _ = self.stale.insert(tenant.clone()))
    }

    pub fn insert(&mut self, Waiting { request, queued_at, .. }: &Waiting, key: Key) {
        let new = || Tenant { moved_at: Some((*queued_at, self.served)), ..Tenant::default() };
        self.tenants.entry(request.tenant.clone()).or_insert_with(new).line.insert(
            &request.user,
            key,
            *queued_at,
        );
        self.touch(&request.tenant, &request.user);
    }

    pub fn remove(&mut self, tenant: &Name, key: Key, is_served: bool) {
        self.served += u64::from(is_served);
        let Some(tenant) = self.changed(tenant) else { return };
        tenant.moved_at.take_if(|_| tenant.front.as_ref().is_some_and(|front| front.key == key));
        // The quota may have been kept for it.
        tenant.recalls = true;
        let aside = tenant.aside.remove(key);
        let was_aside = aside.is_some();
        let Some((user, came)) = aside.or_else(|| tenant.line.remove(key)) else { return };
        if is_served {
            tenant.served_due = (Some(came) <= tenant.came_by).then(|| user.clone());
        }
        tenant.stale.insert(user);
        self.aside -= usize::from(was_aside);
    }

    pub fn set_aside(&mut self, tenant: &Name, key: Key) {
        self.aside += usize::from(self.changed(tenant).is_some_and(|tenant| tenant.move_to(true, key)));
    }

    /// Says whether it had been set aside.
    pub fn recall(&mut self, tenant: &Name, key: Key) -> bool {
        let was_aside =
            self.aside > 0 && self.changed(tenant).is_some_and(|tenant| tenant.move_to(false, key));
        self.aside -= usize::from(was_aside);
        was_aside
    }

    /// The tenant's first few, as of the next walk.
    pub fn recall_some(&mut self, tenant: &Name) {
        self.changed(tenant).into_iter().for_each(|tenant| tenant.recalls = true);
    }

    /// The user's own limit may have room, though others of the tenant rank first.
    pub fn recall_first_of(&mut self, tenant: &Name, user: &Name) {
        if let Some(key) = self.tenants.get(tenant).and_then(|tenant| tenant.aside.first_of(user)) {
            self.recall(tenant, key);
        }
    }

    pub fn recall_some_of_each(&mut self) {
        self.tenants.values_mut().for_each(|tenant| tenant.recalls = true);
        self.stale.extend(self.tenants.keys().cloned());
    }

    /// Resources have stood idle for this request. If a swing of the shares gave them away, that would be for nothing.
    pub fn owe(&mut self, tenant: &Name, number: u64) {
        if self.tenants.get_mut(tenant).is_some_and(|tenant| tenant.owed.replace(number) != Some(number)) {
            self.changed(tenant);
        }
    }

    pub fn has_any_aside(&self) -> bool {
        self.aside > 0
    }

    /// Notes that the user's share may have changed, and says whether the tenant has a line.
    pub fn touch(&mut self, tenant: &Name, user: &Name) -> bool {
        let Some(tenant) = self.changed(tenant) else { return false };
        if tenant.line.has_user(user) || tenant.aside.has_user(user) {
            tenant.stale.insert(user.clone());
        }
        true
    }

    /// The next few users in turn, whose shares and ages change without any event.
    pub fn review(&mut self) {
        let all = self
            .tenants
            .iter()
            .flat_map(|(name, it)| it.line.users().chain(it.aside.users()).map(move |user| (name, user)));
        let some: Vec<_> =
            all.skip(self.reviewed).take(REVIEWED).map(|(name, user)| (name.clone(), user.clone())).collect();
        self.reviewed = if some.len() == REVIEWED { self.reviewed + REVIEWED } else { 0 };
        some.iter().for_each(|(tenant, user)| _ = self.touch(tenant, user));
    }

    /// In order, with those set aside, as of the last walk.
    pub fn first_few(&self, tenant: &str) -> &[u64] {
        self.tenants.get(tenant).map_or(&[], |tenant| &tenant.first_few)
    }

    /// Of every request, as of the last walk.
    pub fn places(&self) -> Vec<Place> {
        let places = self.tenants.values().flat_map(|tenant| {
            tenant.line.turns().chain(tenant.aside.turns()).map(|(score, key)| {
                let front = tenant.front.as_ref().filter(|front| front.key == key);
                let share = front.map_or(Some(tenant.share.to_bits()), |front| front.share);
                // One that is set aside may rank before the front, which then keeps its place by its score.
                let is_behind_front = front.is_none() || !tenant.aside.is_empty();
                Place { priority: key.priority, share, is_behind_front, score, key }
            })
        });
        places.collect()
    }

    pub fn walk(&mut self, ranking: &Ranking<'_>) -> Walk {
        let (now, always) = (ranking.state.now(), ranking.settings.queue_patience);
        let came_by = now.0.checked_sub(ranking.due_after().as_millis() as u64).map(Time);
        for name in std::mem::take(&mut self.stale) {
            let Some(tenant) = self.tenants.get_mut(&name) else { continue };
            tenant.front.take().map(|old| self.fronts.remove(&old));
            let aside = tenant.aside.len();
            tenant.refresh(&name, ranking, came_by);
            self.aside -= aside - tenant.aside.len();
            if tenant.line.is_empty() && tenant.aside.is_empty() {
                self.tenants.remove(&name);
                continue;
            }
            tenant.share = ranking.share(&name);
            let (moved_at, served) = *tenant.moved_at.get_or_insert((now, self.served));
            // How long it may stand still, before its front goes before the shares.
            let is_passed = self.served - served >= PASSES;
            let bound = if is_passed { LEAST_PASSED.max(2 * ranking.patience()).min(always) } else { always };
            let front = tenant.line.in_order(tenant.came_by).next();
            tenant.front = front.map(|Turn { priority, key, .. }| {
                let is_owed = now >= moved_at + bound || tenant.owed == Some(key.number);
                Rank {
                    priority,
                    share: (!is_owed).then(|| tenant.share.to_bits()),
                    key,
                    tenant: name,
                    skipped: 0,
                    cursor: 0,
                }
            });
            self.fronts.extend(tenant.front.clone());
        }
        Walk::default()
    }
}

/// Goes through the queue in order, while requests leave it. It borrows nothing between steps.
#[derive(Default)]
pub(crate) struct Walk {
    last_front: Option<Rank>,
    /// The next of each line that it has entered.
    entered: BinaryHeap<Reverse<Rank>>,
    cursors: Vec<Cursor>,
}

impl Walk {
    /// The rest of its line is left out, unless it is given to [`go_on`](Self::go_on).
    pub fn next(&mut self, order: &Order) -> Option<Rank> {
        let front =
            order.fronts.range((self.last_front.as_ref().map_or(Unbounded, Excluded), Unbounded)).next();
        let Some(front) = front.filter(|front| self.entered.peek().is_none_or(|Reverse(next)| *front < next))
        else {
            return self.entered.pop().map(|Reverse(rank)| rank);
        };
        let tenant = &order.tenants[&front.tenant];
        let mut cursor = Cursor::new(tenant.came_by);
        cursor.next(&tenant.line);
        self.cursors.push(cursor);
        Some(Rank { cursor: self.cursors.len() - 1, ..self.last_front.insert(front.clone()).clone() })
    }

    /// A line that is owed its turn keeps it until one of its requests `has_had_it`.
    pub fn go_on(&mut self, order: &Order, after: Rank, has_had_it: bool) {
        let tenant = &order.tenants[&after.tenant];
        let share = after.share.or(has_had_it.then_some(tenant.share.to_bits()));
        let next = self.cursors[after.cursor].next(&tenant.line);
        self.entered
            .extend(next.map(|Turn { priority, key, .. }| Reverse(Rank { priority, share, key, ..after })));
    }
}
