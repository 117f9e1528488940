//! The ledger's commands. Each asks the planner, and states what it has decided as events.

mod alerts;
mod bookings;
mod endings;
mod expected;
mod grants;
mod jobs;
mod leases;
mod membership;
mod operator;
mod queue;
mod replay;
mod silence;

use allotment_resources::Name;
pub use endings::{Released, Revocation};
pub use operator::RESTORED;
pub use queue::{Cancelled, Listed, Listing, QueueSnapshot};
pub use replay::Replay;

use crate::planner::placement::Mix;
use crate::planner::{PlanSearch, Planner};
use crate::records::Site;
use crate::schedule::Schedule;
use crate::state::State;
use crate::timers::{Leases, Silence};
use crate::{AllocationChange, Change, Event, NodeChange, ReplayError, Settings, Time};

/// So that a million leases that run out together do not hold up requests for long.
const TIMERS_PER_TICK: usize = 1024;

/// It reads as its [`State`].
pub struct Ledger {
    state: State,
    settings: Settings,
    // These seven are not stored.
    leases: Leases,
    silence: Silence,
    schedule: Schedule,
    /// Those for reservations that ran out of their slice.
    searches: Vec<PlanSearch>,
    reviews: bookings::Reviews,
    mix: Mix,
    expected: expected::Expected,
    unix_ms: i64,
    actor: Name,
    outbox: Vec<Event>,
    /// How many of the retired tenants and users have been reported.
    retired: [usize; 2],
}

impl std::ops::Deref for Ledger {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl Ledger {
    /// An empty ledger, at time zero.
    pub fn new(id: u64, settings: Settings) -> Self {
        Replay::new(id, settings).finish().expect("it has no allocations")
    }

    /// Every lease, node and waiting request starts with a whole period.
    fn around(mut state: State, settings: Settings) -> Result<Self, ReplayError> {
        let mut leases = Leases { wait_grace: settings.wait_grace, ..Leases::default() };
        let (mut silence, mut schedule, now) = (Silence::default(), Schedule::default(), state.now());
        state.build_indexes(|allocation| leases.start(allocation, now))?;
        state.nodes().iter().for_each(|(id, node)| silence.track(id, None, &node.record, now, &settings));
        state.waitlist().waiting.values().for_each(|it| schedule.insert(it, &settings, now));
        state.bookings().for_each(|booking| schedule.timelines.insert(&state, booking));
        schedule.budget.refill();
        let (mix, actor, outbox, retired) =
            (Mix::default(), Name::default(), Vec::new(), state.retired_accounts());
        Ok(Self {
            state,
            settings,
            leases,
            silence,
            schedule,
            searches: Vec::new(),
            reviews: Default::default(),
            mix,
            expected: Default::default(),
            unix_ms: 0,
            actor,
            outbox,
            retired,
        })
    }

    fn planner(&self) -> Planner<'_> {
        Planner::new(&self.state, &self.schedule, &self.leases, &self.mix, &self.settings)
    }

    /// Sets the time of the commands that follow. Nothing expires until [`tick`](Self::tick).
    pub fn advance(&mut self, now: Time, unix_ms: i64) {
        self.state.advance(now);
        self.unix_ms = unix_ms;
        if self.schedule.timelines.set_clock(self.state.now(), unix_ms) {
            self.schedule.cluster_changed();
        }
        self.schedule.budget.earn(self.state.now());
        self.schedule.plans.withdraw_if_due(self.state.now());
    }

    /// Gives every lease and node a fresh grace period, after a time in which nobody could be heard.
    pub fn resume(&mut self) {
        self.state.leave_format_1();
        (self.leases.grace_from, self.silence.grace_from) = (self.now(), self.now());
    }

    /// For a broker that has yet to read what was sent after `time`: ticks end nothing that runs out later.
    pub fn hold_timers_at(&mut self, time: Option<Time>) {
        self.leases.timers.held_at = time;
        self.silence.timers.held_at = time;
        self.schedule.timers.held_at = time;
    }

    /// When [`tick`](Self::tick) or [`tick_queue`](Self::tick_queue) next has work. It may be now: one tick does a
    /// bounded amount.
    pub fn next_tick(&self) -> Option<Time> {
        let timers = [self.leases.timers.next(), self.silence.timers.next(), self.schedule.timers.next()];
        let others = [
            self.keys().next_due(),
            self.queue_rest().map(|rest| self.now() + rest),
            self.next_for_bookings(),
        ];
        timers.into_iter().chain(others).flatten().min()
    }

    /// Ends what has run out, and notices silence. `last_heard` tells of the unchanged heartbeats that
    /// never reached the ledger.
    pub fn tick(&mut self, last_heard: impl Fn(&Name) -> Option<Time>) {
        self.state.tidy_keys();
        for _ in 0..TIMERS_PER_TICK {
            if !(self.check_next_lease() | self.check_next_node(&last_heard)) {
                break;
            }
        }
    }

    /// How much the planner has worked so far, in steps of about one look at a node.
    pub fn steps(&self) -> u64 {
        self.schedule.budget.spent()
    }

    /// Names who gives the commands that follow, until their events are taken.
    pub fn act_for(&mut self, actor: &Name) {
        self.actor.clone_from(actor);
    }

    /// Timers that are set run out first, so a shorter silence starts to count once agents have heard of it.
    /// How much is kept of ended allocations cannot change.
    pub fn configure(&mut self, settings: Settings) -> &Settings {
        let Settings { keep_keys, keep_reports, .. } = self.settings;
        if (settings.queue_policy, settings.queue_patience)
            != (self.settings.queue_policy, self.settings.queue_patience)
        {
            self.schedule.reorder(&settings);
        }
        self.leases.wait_grace = settings.wait_grace;
        self.state.configure(&settings);
        self.schedule.cluster_changed();
        self.settings = Settings { keep_keys, keep_reports, ..settings };
        &self.settings
    }

    /// The events of the commands since the last call. They are applied, and have yet to be stored.
    pub fn take_events(&mut self) -> Vec<Event> {
        self.drain_events().collect()
    }

    /// The same, without a list of their own.
    pub fn drain_events(&mut self) -> std::vec::Drain<'_, Event> {
        /// The list stays, and so stays in the cache, with room for a usual turn.
        const KEPT: usize = 2048;
        self.actor = Name::default();
        self.state.tidy_keys();
        self.outbox.shrink_to(KEPT);
        self.outbox.drain(..)
    }

    /// How many tenants, and how many users, have been retired since the last call.
    pub fn take_retired_accounts(&mut self) -> [usize; 2] {
        let reported = std::mem::replace(&mut self.retired, self.state.retired_accounts());
        [0, 1].map(|at| self.retired[at] - reported[at])
    }

    /// Applies the events that another broker has decided.
    pub fn follow(&mut self, events: &[Event]) -> Result<(), ReplayError> {
        self.state.leave_format_1();
        self.apply_all(events)
    }

    /// The same, while that broker has yet to be upgraded.
    pub fn follow_format_1(&mut self, events: &[Event]) -> Result<(), ReplayError> {
        self.apply_all(events).map(|()| self.state.note_format_1())
    }

    fn apply_all(&mut self, events: &[Event]) -> Result<(), ReplayError> {
        events.iter().try_for_each(|event| self.apply(event))?;
        self.state.tidy_keys();
        Ok(())
    }

    fn emit(&mut self, change: Change) {
        let (seq, time, actor) = (self.seq() + 1, self.now(), self.actor.clone());
        let event = Event { seq, time, unix_ms: self.unix_ms, change, actor };
        self.apply(&event).expect("the ledger decides only what it can apply");
        self.outbox.push(event);
    }

    /// Changes the state, and then brings the timers and the schedule along.
    fn apply(&mut self, event: &Event) -> Result<(), ReplayError> {
        let node = |state: &State| match &event.change {
            Change::Node(_, new) => {
                state.nodes().find(new.name()).map(|id| (id, state.nodes()[id].record.clone()))
            }
            _ => None,
        };
        let before = node(&self.state);
        let (resized, booked) = match &event.change {
            Change::Allocation(AllocationChange::Resized | AllocationChange::LeaseExtended, new) => {
                (self.state.allocation(new.id), None)
            }
            Change::Booking(_, new) => (None, self.state.booking(&new.name).cloned()),
            _ => (None, None),
        };
        self.state.apply(event)?;
        let now = self.now();
        match &event.change {
            Change::Allocation(change, allocation) => self.leases.follow(*change, allocation, now),
            Change::Node(NodeChange::Removed, _) => {
                before.iter().for_each(|(id, old)| self.silence.forget(*id, old))
            }
            Change::Node(_, new) => {
                let (id, _) = node(&self.state).expect("it was just put");
                self.silence.track(id, before.as_ref().map(|(_, old)| &**old), new, now, &self.settings);
            }
            Change::MassSilence(false) => self.silence.end_mass(now),
            _ => {}
        }
        let id = before.or_else(|| node(&self.state)).map(|(id, _)| id);
        match &event.change {
            Change::Booking(change, new) => self.follow_booking(*change, booked.as_deref(), new),
            _ if self.schedule.timelines.is_empty() => {}
            Change::Allocation(change, new) => self.follow_in_timelines(*change, resized.as_deref(), new),
            Change::Node(_, new) => self.schedule.timelines.follow_site(&Site::Node(new.name().clone()), id),
            Change::PoolSet(name, _) | Change::PoolRemoved(name, _) => {
                self.schedule.timelines.follow_site(&Site::Pool(name.clone()), None)
            }
            _ => {}
        }
        self.follow_in_queue(&event.change, resized.as_deref(), id);
        Ok(())
    }

    /// Checks every index, count and timer against the records that it follows from. It is slow.
    ///
    /// # Panics
    /// If they disagree.
    pub fn cross_check(&self) {
        self.state.cross_check();
        self.silence.cross_check(self.nodes(), self.is_mass_silence());
        self.schedule.cross_check(self.waitlist());
        self.schedule.timelines.cross_check(&self.state);
        let timed = self.allocations().after(0).filter(|live| live.is_timed());
        assert_eq!(self.leases.timers.len(), timed.count(), "timers of allocations");
    }
}
