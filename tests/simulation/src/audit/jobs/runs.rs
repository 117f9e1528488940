//! Holds what the nodes really ran against the attempts that the broker has recorded.

use std::collections::HashMap;

use allotment_api::pb::JobState;

use super::super::events::ROUNDING;
use super::super::{Verdict, require};
use super::{Attempt, Jobs, request};
use crate::{Run, SECRET};

impl Jobs<'_> {
    /// Call it after the last event. Since a task's attempts follow each other, and each run lies within its attempt, no
    /// two runs of a task overlap and a job's cap holds on the nodes too.
    pub fn compare(&self, runs: &[Run]) -> Verdict {
        let mut by_allocation = HashMap::new();
        for run in runs {
            let job = self.by_id.get(&run.job);
            let task = job.and_then(|job| job.tasks.get(&run.index));
            let attempt = task.and_then(|task| task.attempts.get((run.attempt as usize).checked_sub(1)?));
            let found = job.zip(attempt.filter(|it| it.shown.allocation_id == run.allocation_id));
            require!("Single", found.is_some(), "{run:?} is of no attempt");
            let (job, Attempt { shown, started, ended, .. }) = found.expect("it is checked");

            let secret = format!("{SECRET}{}", job.asked.name);
            let is_own = (&run.node, &run.user) == (&shown.node, &request(job.asked).user)
                && run.secrets.iter().all(|it| *it == secret);
            require!("Own", is_own, "{run:?} is not {shown:?} of {:?}", job.asked);

            let earlier = by_allocation.insert(&run.allocation_id, run);
            require!("Single", earlier.is_none(), "{run:?} has started before, as {earlier:?}");
            let is_within =
                run.started + ROUNDING >= *started && ended.is_none_or(|it| run.last_alive <= it + ROUNDING);
            require!("Single", is_within, "{run:?} is outside its attempt, from {started} to {ended:?}");
        }
        for (id, job) in &self.by_id {
            let states: Vec<_> = job.tasks.values().map(|task| task.state).collect();
            require!("Kept", job.has_ended, "job {id} never ended, with tasks {states:?}: {:?}", job.asked);
            for attempt in job.tasks.values().flat_map(|task| &task.attempts) {
                let run = by_allocation.get(&attempt.shown.allocation_id).copied();
                require!(
                    "Kept",
                    attempt.has_outcome_of(run),
                    "{:?} is not the outcome of {run:?}",
                    attempt.shown
                );
            }
        }
        Ok(())
    }
}

impl Attempt {
    fn has_outcome_of(&self, run: Option<&Run>) -> bool {
        let (ending, code) = (self.shown.ending.clone().unwrap_or_default(), run.and_then(|it| it.exit_code));
        let has_succeeded = ending.state() == JobState::Succeeded;
        match run.filter(|_| code.is_some()) {
            _ if has_succeeded => code == Some(0),
            None => true,
            Some(_) if self.is_given_up && ending.exit_code.is_none() => true,
            // It may have been stopped as it was about to exit.
            Some(run) if !run.is_exact => ending.exit_code == code || ending.signal.is_some(),
            Some(_) => ending.exit_code == code && code != Some(0),
        }
    }
}
