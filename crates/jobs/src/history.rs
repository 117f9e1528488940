//! Forgets the oldest ended jobs.

use std::sync::Arc;

use allotment_ledger::{JobChange, JobSpec, Ledger};
use foldhash::HashMap;

use crate::{Dispatcher, STEPS_PER_TURN, key_of};

/// Of all jobs together: under 2 GB. It holds two of the largest arrays.
const MAX_TASK_RECORDS: u64 = 20_000_000;
/// However many there are, so that a submitter can still repeat its call, or wait for the job.
const LEAST_AGE_MS: i64 = 60_000;
/// Of all jobs' work together. Past it ended jobs are forgotten, and past twice it new ones are refused.
pub(crate) const MAX_WORK_BYTES: usize = 1 << 30;

/// What the work of the remembered jobs takes of memory.
#[derive(Default)]
pub(crate) struct WorkBytes {
    pub total: usize,
    /// How many jobs share each environment, by its address.
    environments: HashMap<usize, u32>,
}

impl WorkBytes {
    pub fn add(&mut self, spec: &JobSpec) {
        let jobs = self.environments.entry(Arc::as_ptr(&spec.environment).addr()).or_default();
        *jobs += 1;
        self.total += spec.own_bytes() + if *jobs == 1 { spec.environment.len() } else { 0 };
    }

    fn remove(&mut self, spec: &JobSpec) {
        let address = Arc::as_ptr(&spec.environment).addr();
        let jobs = self.environments.get_mut(&address).expect("it was added");
        *jobs -= 1;
        self.total -= spec.own_bytes();
        if *jobs == 0 {
            self.environments.remove(&address);
            self.total -= spec.environment.len();
        }
    }
}

impl Dispatcher {
    pub(crate) fn forget_oldest(&mut self, ledger: &mut Ledger) {
        let (keep, longest_ms) =
            (ledger.settings().keep_jobs, ledger.settings().keep_jobs_for.as_millis() as i64);
        for _ in 0..8 * STEPS_PER_TURN {
            let Some(&(ended_at, id)) = self.history.first() else { return };
            let is_crowded = self.history.len() as u64 > keep
                || ledger.jobs().task_records() > MAX_TASK_RECORDS
                || self.work_bytes.total > MAX_WORK_BYTES;
            let age_ms = ledger.unix_ms() - ended_at;
            if age_ms < longest_ms && !(is_crowded && age_ms >= LEAST_AGE_MS) {
                return;
            }
            self.history.pop_first();
            // One that has been retried has left this entry behind.
            let Some(job) = ledger.jobs().get(id).filter(|job| !self.active.contains_key(&job.id())) else {
                continue;
            };
            if job.ended_unix_ms > Some(ended_at) {
                continue;
            }
            if self.dependents.contains_key(&id) {
                self.history.insert((ledger.unix_ms() + 1, id));
                continue;
            }
            let spec = job.spec.clone();
            key_of(&spec).inspect(|key| _ = self.keys.remove(key));
            self.last_keys.remove(&id);
            self.work_bytes.remove(&spec);
            self.record(ledger, &spec, JobChange::Forgotten);
        }
    }
}
