//! Queue policies: the order among one tenant's requests of one priority.

use std::time::Duration;

use allotment_resources::{Name, ResourceRequest};
use foldhash::HashMap;

use crate::records::Outlook;
use crate::{Allocation, Holdings, Time};

/// Under `short`, the earlier tier goes first. The other policies have only the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Tier {
    /// It has waited twice the patience, and nothing that came later goes before it.
    Due,
    /// Its walltime is too short to hold anyone up much.
    Brief,
    /// It has waited the patience.
    Overdue,
    Fresh,
}

/// A walltime is brief if so many of it fit into the patience.
const BRIEF_PER_PATIENCE: u32 = 25;
/// Stands in for no walltime.
const ENDLESS: Duration = Duration::from_secs(365 * 24 * 3600);
/// About 10 MB. Past it, all habits are learnt anew.
const MAX_USERS: usize = 100_000;

#[derive(Default)]
struct Habit {
    /// A moving average of how long the user's work ran, in seconds, in which the last run counts half.
    runs_for: Option<f64>,
    /// The user's last waiting request.
    last: Option<(u64, Option<Duration>, u64, Outlook)>,
}

/// What is learnt of each user who waits. It only ranks new requests, so it is not stored.
#[derive(Default)]
pub(crate) struct Habits(HashMap<(Name, Name), Habit>);

impl Habits {
    pub fn note_end(&mut self, allocation: &Allocation, now: Time) {
        if !self.0.is_empty()
            && let Some(habit) = self.0.get_mut(&(allocation.tenant.clone(), allocation.user.clone()))
        {
            let length = allocation.granted_at.until(now).as_secs_f64();
            habit.runs_for = Some(habit.runs_for.map_or(length, |earlier| earlier.midpoint(length)));
        }
    }

    /// Starts to learn of the request's user.
    fn of(&mut self, request: &ResourceRequest) -> &mut Habit {
        if self.0.len() >= MAX_USERS {
            self.0.clear();
        }
        self.0.entry((request.tenant.clone(), request.user.clone())).or_default()
    }

    pub fn meet(&mut self, request: &ResourceRequest) {
        self.of(request);
    }

    /// For the request that is to wait as `number`. `capacity` is the cluster's.
    pub fn judge(
        &mut self,
        request: &ResourceRequest,
        number: u64,
        patience: Duration,
        capacity: [u128; 3],
        still_waits: impl Fn(u64) -> bool,
    ) -> Outlook {
        let amounts = Holdings::least(request).dominant_kinds().into_iter().zip(capacity);
        let size = amounts
            .filter(|&(_, all)| all > 0)
            .map(|(need, all)| need as f64 / all as f64)
            .fold(0.0, f64::max);
        let habit = self.of(request);
        let outlook = match habit.last {
            // Like requests of one user keep their order, whatever has been learnt in between.
            Some((last, walltime, its_size, outlook))
                if still_waits(last) && (walltime, its_size) == (request.walltime, size.to_bits()) =>
            {
                outlook
            }
            _ => {
                // Walltimes are generous and habits change, so it goes by their geometric mean.
                let asked = request.walltime.unwrap_or(ENDLESS).as_secs_f64();
                let expected =
                    (habit.runs_for.map_or(asked, |usual| usual.clamp(asked.min(1.0), asked)) * asked).sqrt();
                let is_brief =
                    request.walltime.is_some_and(|walltime| walltime <= patience / BRIEF_PER_PATIENCE);
                // Size only breaks ties. A wide job that is passed over must drain the cluster later, which
                // lengthens the longest waits and shortens the others no further.
                let [expected, size] = [expected, size].map(|it| u64::from((it as f32).to_bits()));
                // The bits of numbers that are not negative sort as the numbers do.
                Outlook { is_brief, expected_size: expected << u32::BITS | size }
            }
        };
        habit.last = Some((number, request.walltime, size.to_bits(), outlook));
        outlook
    }
}
