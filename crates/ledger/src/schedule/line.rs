//! One tenant's requests in order: its users take turns, and requests that are due go first, by arrival.
//!
//! A user's weight moves with every grant, so each user's requests are sorted apart, and a cursor merges them.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Bound::{Excluded, Unbounded};

use allotment_resources::Name;
use foldhash::HashMap;

use super::policy::Key;
use crate::Time;

/// A request's place among its tenant's.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn {
    pub priority: Reverse<i32>,
    /// A float's bits, which sort as it does, and its number if it is due. The score is then zero.
    score: (u64, u64),
    pub key: Key,
    pub user: Name,
}

#[derive(Default)]
struct User {
    keys: BTreeSet<Key>,
    /// The less, the sooner.
    weight: f64,
    /// As it stands in `fronts`.
    front: Option<Turn>,
}

impl User {
    fn score(&self, key: Key) -> u64 {
        (self.weight * key.length as f64).to_bits()
    }

    fn turn(&self, key: Key, user: &Name) -> Turn {
        Turn { priority: key.priority, score: (self.score(key), 0), key, user: user.clone() }
    }
}

#[derive(Default)]
pub(super) struct Line {
    users: HashMap<Name, User>,
    /// As of each user's last [`refresh`](Self::refresh), so it stays still during a walk.
    fronts: BTreeSet<Turn>,
    /// By priority and arrival, with when each came.
    by_age: BTreeMap<(Reverse<i32>, u64), (Key, Name, Time)>,
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.by_age.is_empty()
    }

    pub fn len(&self) -> usize {
        self.by_age.len()
    }

    pub fn first(&self) -> Option<&Turn> {
        self.fronts.first()
    }

    pub fn users(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.users.keys()
    }

    pub fn has_user(&self, user: &Name) -> bool {
        self.users.contains_key(user)
    }

    pub fn insert(&mut self, user: &Name, key: Key, queued_at: Time) {
        self.users.entry(user.clone()).or_default().keys.insert(key);
        self.by_age.insert((key.priority, key.number), (key, user.clone(), queued_at));
    }

    /// If it is here, its user and when it came.
    pub fn remove(&mut self, key: Key) -> Option<(Name, Time)> {
        let (_, user, queued_at) = self.by_age.remove(&(key.priority, key.number))?;
        self.users.get_mut(&user)?.keys.remove(&key);
        Some((user, queued_at))
    }

    pub fn refresh(&mut self, name: &Name, weight: f64) {
        let Some(user) = self.users.get_mut(name) else { return };
        user.weight = weight;
        let front = user.keys.first().map(|&key| user.turn(key, name));
        if front != user.front {
            std::mem::replace(&mut user.front, front.clone()).map(|old| self.fronts.remove(&old));
            self.fronts.extend(front);
        }
        if user.keys.is_empty() {
            self.users.remove(name);
        }
    }

    pub fn first_of(&self, user: &Name) -> Option<Key> {
        self.users.get(user)?.keys.first().copied()
    }

    /// The first of this priority after this number, if it `came_by` then.
    fn due_after(&self, (priority, number): (Reverse<i32>, u64), came_by: Option<Time>) -> Option<Turn> {
        let (_, (key, user, came)) = self.by_age.range((Excluded((priority, number)), Unbounded)).next()?;
        let is_due = key.priority == priority && Some(*came) <= came_by;
        is_due.then(|| Turn { priority, score: (0, key.number), key: *key, user: user.clone() })
    }

    /// In no order.
    pub fn turns(&self) -> impl Iterator<Item = (u64, Key)> {
        self.users.values().flat_map(|user| user.keys.iter().map(|&key| (user.score(key), key)))
    }

    pub fn in_order(&self, came_by: Option<Time>) -> impl Iterator<Item = Turn> {
        let mut cursor = Cursor::new(came_by);
        std::iter::from_fn(move || cursor.next(self))
    }
}

/// Goes through a line in order, while requests leave it. It borrows nothing between steps.
pub(super) struct Cursor {
    /// What came by then is due.
    came_by: Option<Time>,
    /// The priority that it has reached, with the number of the last due request there.
    last_due: Option<(Reverse<i32>, u64)>,
    has_passed_due: bool,
    last_front: Option<Turn>,
    /// The next of each user whom it has reached.
    entered: BinaryHeap<Reverse<Turn>>,
}

impl Cursor {
    pub fn new(came_by: Option<Time>) -> Self {
        Self { came_by, last_due: None, has_passed_due: false, last_front: None, entered: BinaryHeap::new() }
    }

    pub fn next(&mut self, line: &Line) -> Option<Turn> {
        loop {
            let front =
                line.fronts.range((self.last_front.as_ref().map_or(Unbounded, Excluded), Unbounded)).next();
            let front = front.filter(|front| self.entered.peek().is_none_or(|Reverse(next)| *front < next));
            let priority = front.or(self.entered.peek().map(|next| &next.0))?.priority;
            let last_due = self.last_due.filter(|last| last.0 == priority);
            if last_due.is_none() || !self.has_passed_due {
                let last = last_due.unwrap_or((priority, 0));
                let due = line.due_after(last, self.came_by);
                self.last_due = Some(due.as_ref().map_or(last, |due| (priority, due.key.number)));
                self.has_passed_due = due.is_none();
                if due.is_some() {
                    return due;
                }
            }
            let turn = match front {
                Some(front) => self.last_front.insert(front.clone()).clone(),
                None => self.entered.pop()?.0,
            };
            let user = &line.users[&turn.user];
            let mut rest = user.keys.range(turn.key..).copied().peekable();
            let is_here = rest.next_if_eq(&turn.key).is_some();
            self.entered.extend(rest.next().map(|key| Reverse(user.turn(key, &turn.user))));
            if is_here && self.last_due.is_none_or(|(_, number)| turn.key.number > number) {
                return Some(turn);
            }
        }
    }
}
