//! Whether the jobs, as they stand, bear out an answer about them.

use allotment_api::pb::{self, ErrorReason, JobAction, JobState};

use super::{Job, Jobs, key};
use crate::{Answer, Call};

impl Job<'_> {
    /// Whether its tasks allow that state for the whole.
    pub(super) fn may_be(&self, state: JobState) -> bool {
        match state {
            JobState::Running => self.count(state) > 0,
            JobState::Pending => self.count(state) > 0 && self.count(JobState::Running) == 0,
            JobState::Succeeded => self.has_succeeded(),
            _ => self.is_over() && !self.has_succeeded(),
        }
    }

    fn is_shown_by(&self, shown: &pb::Job) -> bool {
        let counts = pb::TaskCounts {
            total: self.tasks.len() as u32,
            pending: self.count(JobState::Pending),
            running: self.count(JobState::Running),
            succeeded: self.count(JobState::Succeeded),
            failed: self.count(JobState::Failed),
            cancelled: self.count(JobState::Cancelled),
            timed_out: self.count(JobState::TimedOut),
            out_of_memory: self.count(JobState::OutOfMemory),
            preempted: self.count(JobState::Preempted),
            node_failed: self.count(JobState::NodeFailed),
        };
        (shown.counts, shown.held, shown.ended_unix_ms.is_some())
            == (Some(counts), self.is_held, self.has_ended)
            && (&shown.name, &shown.user) == (&self.asked.name, key(self.asked)[1])
            && self.may_be(shown.state())
    }

    fn has_tasks(&self, shown: &[pb::Task]) -> bool {
        // Events leave the reason out.
        let public = |attempt: &pb::Attempt| {
            let ending = attempt.ending.clone().map(|it| pb::Ending { reason: String::new(), ..it });
            pb::Attempt { ending, walltime_ms: None, ..attempt.clone() }
        };
        shown.len() == self.tasks.len()
            && self.tasks.iter().zip(shown).all(|((&index, task), shown)| {
                (index, task.state) == (shown.index, shown.state())
                    && shown.history.iter().map(public).eq(task.attempts.iter().map(|it| it.shown.clone()))
            })
    }

    fn has_undergone(&self, change: &pb::ChangeJobRequest) -> bool {
        let mut tasks = self.tasks.iter().filter(|(index, _)| change.index.is_none_or(|it| it == **index));
        match change.action() {
            JobAction::Cancel => tasks.all(|(_, task)| task.state != JobState::Pending),
            JobAction::Hold => self.is_held || self.is_over(),
            JobAction::Resume => !self.is_held,
            // A task that is retried may be cancelled again at once, by a dependency.
            _ => true,
        }
    }
}

impl Jobs<'_> {
    pub fn bear_out(&self, call: &Call, answer: &Answer) -> bool {
        let known = |id: u32| self.by_id.get(&id).filter(|job| !job.is_forgotten);
        let shown = |job: &pb::Job| known(job.id).filter(|it| it.is_shown_by(job));
        let lacks_dependency =
            |asked: &pb::SubmitRequest| asked.dependencies.iter().any(|it| known(it.job).is_none());
        match (call, answer) {
            (Call::Submit(asked), Answer::Job(job, _)) => shown(job).is_some_and(|it| it.asked == &**asked),
            (Call::Submit(asked), Answer::Refused(ErrorReason::KeyConflict)) => {
                self.remembered().any(|other| key(other.asked) == key(asked) && other.asked != &**asked)
            }
            (Call::Submit(asked), Answer::Refused(ErrorReason::UnknownJob)) => lacks_dependency(asked),
            (Call::Submit(asked), Answer::NeverFits) => {
                self.remembered().all(|it| key(it.asked) != key(asked))
            }
            (Call::ChangeJob(change), Answer::Job(job, _)) => {
                shown(job).is_some_and(|it| it.has_undergone(change))
            }
            (Call::GetJob(_), Answer::Job(job, tasks)) => shown(job).is_some_and(|it| it.has_tasks(tasks)),
            (
                Call::GetJob(id) | Call::ChangeJob(pb::ChangeJobRequest { id, .. }),
                Answer::Refused(ErrorReason::UnknownJob),
            ) => self.by_id.get(id).is_some_and(|job| job.is_forgotten),
            (Call::ChangeJob(change), Answer::Refused(ErrorReason::InvalidField)) => {
                change.action() == JobAction::Retry
                    && known(change.id).is_some_and(|job| lacks_dependency(job.asked))
            }
            (Call::ListJobs, Answer::Jobs(all)) => {
                all.len() == self.remembered().count() && all.iter().all(|job| shown(job).is_some())
            }
            _ => false,
        }
    }
}
