//! A user who submits and changes jobs at random, and the operator who lets them all finish afterwards.

use allotment_api::pb::{self, DependencyKind, JobAction};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::launcher::{job, owner};
use crate::{Answer, Call, Dice};

/// It is in each job's command and environment, and must be in no event.
pub const SECRET: &str = "hush-";
/// Of all users' jobs. With more, most would only wait.
const MOST_UNFINISHED: usize = 8;
/// The jobs that it changes, and that it makes others depend on.
const RECENT: usize = 6;

pub struct Submitter {
    dice: Dice,
    user: String,
    command: Vec<String>,
    submissions: u64,
    /// Newest first, as they were last shown.
    jobs: Vec<pb::Job>,
    unfinished: usize,
    /// A few of its earlier submissions, to make again.
    past: Vec<pb::SubmitRequest>,
}

impl Submitter {
    /// Each job's command is `command` and a secret of its own, which is also its variable `SECRET`.
    pub fn new(seed: u64, user: &str, command: Vec<String>) -> Self {
        let (dice, user) = (Dice::seed_from_u64(seed), user.to_owned());
        Self { dice, user, command, submissions: 0, jobs: Vec::new(), unfinished: 0, past: Vec::new() }
    }

    pub fn next_call(&mut self) -> Call {
        let (job, past) =
            (self.jobs.choose(&mut self.dice).cloned(), self.past.choose(&mut self.dice).cloned());
        match (self.dice.random_range(0..100), job, past) {
            (0..12, Some(job), _) => Call::GetJob(job.id),
            (12..20, Some(job), _) => self.change(&job, JobAction::Cancel),
            (20..24, Some(job), _) => self.change(&job, JobAction::Hold),
            (24..38, Some(job), _) => self.change(&job, JobAction::Retry),
            (38..54, Some(job), _) if job.held => self.change(&job, JobAction::Resume),
            (54..62, _, Some(past)) => Call::Submit(Box::new(past)),
            (62..64, _, Some(past)) => {
                let mut other = self.submission();
                other.request = past.request;
                Call::Submit(Box::new(other))
            }
            (64.., ..) if self.unfinished < MOST_UNFINISHED => Call::Submit(Box::new(self.submission())),
            _ => Call::ListJobs,
        }
    }

    pub fn learn(&mut self, call: &Call, answer: &Answer) {
        match (call, answer) {
            (_, Answer::Jobs(all)) => {
                self.unfinished = all.iter().filter(|job| job.ended_unix_ms.is_none()).count();
                self.jobs =
                    all.iter().rev().filter(|job| job.user == self.user).take(RECENT).cloned().collect();
            }
            (Call::Submit(submission), Answer::Job(job, _)) => {
                self.unfinished += 1;
                self.jobs.insert(0, pb::Job::clone(job));
                self.past.insert(0, pb::SubmitRequest::clone(submission));
                self.past.truncate(RECENT);
            }
            _ => {}
        }
    }

    fn change(&mut self, job: &pb::Job, action: JobAction) -> Call {
        let is_of_task = matches!(action, JobAction::Cancel | JobAction::Retry) && self.dice.random();
        let index = is_of_task.then(|| job.array.choose(&mut self.dice).map_or(0, |range| range.first));
        let key = self.dice.random();
        Call::ChangeJob(pb::ChangeJobRequest {
            id: job.id,
            index,
            action: action.into(),
            key,
            ..Default::default()
        })
    }

    fn submission(&mut self) -> pb::SubmitRequest {
        self.submissions += 1;
        let (request, dice) = (self.request(), &mut self.dice);
        let name = format!("{}-{}", self.user, self.submissions);
        let secret = format!("{SECRET}{name}");
        let work = pb::Work {
            environment: format!("SECRET={secret}\0").into(),
            command: self.command.iter().cloned().chain([secret]).collect(),
            directory: "/".into(),
            ..Default::default()
        };
        let ranges: &[(u32, u32, u32)] = match dice.random_range(0..6) {
            0 => &[(0, 2, 1)],
            1 => &[(0, 1, 1), (2, 8, 2)],
            2 => &[(1, 7, 1)],
            _ => &[],
        };
        let kinds =
            [DependencyKind::Success, DependencyKind::Any, DependencyKind::Failure, DependencyKind::Each];
        let dependencies = (0..dice.random_range(0..5u32).saturating_sub(2)).filter_map(|_| {
            Some(pb::Dependency { job: self.jobs.choose(dice)?.id, kind: (*kinds.choose(dice)?).into() })
        });
        pb::SubmitRequest {
            dependencies: dependencies.collect(),
            request: Some(request),
            work: Some(work),
            name,
            array: ranges.iter().map(|&(first, last, step)| pb::IndexRange { first, last, step }).collect(),
            max_running: dice.random_range(0..4),
            retries: dice.random_range(0..3),
            no_requeue: dice.random_ratio(1, 6),
            hold: dice.random_ratio(1, 10),
            ..Default::default()
        }
    }

    fn request(&mut self) -> pb::ResourceRequest {
        let dice = &mut self.dice;
        let (is_gang, preemptible) = (dice.random_ratio(1, 4), dice.random_ratio(1, 3));
        pb::ResourceRequest {
            // Other users have the same keys.
            key: format!("k{}", self.submissions),
            tenant: owner(dice).0,
            user: self.user.clone(),
            job: is_gang.then(|| job(dice.random_range(2..=5), 2, false)),
            cpu_millis: (!is_gang).then(|| 500 * dice.random_range(1..=4)),
            preemptible,
            ttl_ms: (preemptible || dice.random_ratio(1, 4)).then(|| dice.random_range(600..2500)),
            walltime_ms: dice.random::<bool>().then(|| dice.random_range(300..4000)),
            grace_ms: dice.random_ratio(1, 6).then(|| dice.random_range(1..600)),
            priority: dice.random_range(0..3),
            ..Default::default()
        }
    }
}

/// The calls that remove whatever, in a listing of the ledger or of jobs, could keep a job from ending.
pub fn clear_the_way(listing: &Answer) -> Vec<Call> {
    let resume = |job: &pb::Job| {
        Call::ChangeJob(pb::ChangeJobRequest {
            id: job.id,
            action: JobAction::Resume.into(),
            ..Default::default()
        })
    };
    let lift = |tenant: &pb::Tenant| {
        // Too high to matter. The auditor of answers expects a quota to stay.
        let quota = Some(pb::Quota { cpu_millis: Some(1_000_000), ..Default::default() });
        let set =
            pb::SetQuotaRequest { tenant: tenant.name.clone(), quota, replace: true, unset: Vec::new() };
        (tenant.quota != set.quota).then(|| Call::SetQuota(Box::new(set)))
    };
    match listing {
        Answer::Jobs(jobs) => {
            jobs.iter().filter(|it| it.held && it.ended_unix_ms.is_none()).map(resume).collect()
        }
        Answer::Listed(all) => (all.quotas.iter().filter_map(lift))
            .chain(all.waiting.iter().filter(|it| it.job_id == 0).map(|it| Call::Cancel(it.id.clone())))
            .chain(all.allocations.iter().filter(|it| it.job_id == 0).map(|it| Call::Release(it.id.clone())))
            .chain(all.bookings.iter().map(|it| Call::Unbook(it.name.clone())))
            .chain(
                all.nodes
                    .iter()
                    .filter(|it| it.drained)
                    .map(|it| Call::Drain { node: it.name.clone(), drained: false }),
            )
            .collect(),
        _ => Vec::new(),
    }
}
