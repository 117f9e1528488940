//! What would take a real broker gigabytes or minutes. The ledger has no nodes, so every job waits.

use std::time::Duration;

use allotment_ledger::{Dependency, Error, IndexRange, Indexes, Settings, Wait};
use allotment_resources::{Demand, Need, ResourceRequest};

use super::*;
use crate::history::MAX_WORK_BYTES;

struct Rig {
    ledger: Ledger,
    jobs: Dispatcher,
}

fn spec() -> JobSpec {
    JobSpec {
        request: ResourceRequest { need: Need::Node(Demand::default()), ..Default::default() },
        wait: Wait { for_nodes: true, timeout: None },
        indexes: Indexes::new(&[IndexRange { first: 0, last: 0, step: 1 }]),
        ..JobSpec::default()
    }
}

fn after(job: JobId, kind: DependencyKind) -> JobSpec {
    JobSpec { dependencies: [Dependency { job, kind }].into(), ..spec() }
}

impl Rig {
    fn new(settings: Settings) -> Self {
        let ledger = Ledger::new(1, settings);
        Self { jobs: Dispatcher::new(&ledger), ledger }
    }

    fn submit(&mut self, spec: JobSpec) -> Result<(), Error> {
        self.jobs.submit(&mut self.ledger, spec, false, false)?;
        self.wait(0);
        Ok(())
    }

    fn change(&mut self, id: JobId, action: Action) -> Result<u32, Error> {
        self.jobs.change(&mut self.ledger, (id, Some(0)), action, 7, &"me".into())
    }

    fn wait(&mut self, seconds: u64) {
        let (now, unix_ms) = (self.ledger.now(), self.ledger.unix_ms());
        self.ledger.advance(now + Duration::from_secs(seconds), unix_ms + seconds as i64 * 1000);
        self.jobs.tick(&mut self.ledger);
        self.jobs.settle(&mut self.ledger);
    }

    fn state(&self, id: JobId) -> Option<JobState> {
        self.ledger.jobs().get(id).map(|job| job.state())
    }
}

#[test]
fn too_much_work_refuses_new_jobs_until_ended_ones_are_forgotten_and_a_shared_environment_counts_once() {
    let mut rig = Rig::new(Settings::default());
    let shared = JobSpec { environment: Arc::new(vec![0; 100].into()), ..spec() };
    [shared.clone(), shared].into_iter().try_for_each(|it| rig.submit(it)).unwrap();
    assert_eq!(rig.jobs.work_bytes.total, 100);
    // Its pages are never touched. An array's spec is not copied.
    rig.submit(JobSpec { work: vec![0; 2 * MAX_WORK_BYTES].into(), is_array: true, ..spec() }).unwrap();
    assert_eq!(rig.submit(spec()), Err(Error::TooMuchWork));
    rig.change(3, Action::Cancel).unwrap();
    rig.wait(60);
    assert_eq!((rig.state(3), rig.submit(spec())), (None, Ok(())));
}

#[test]
fn a_line_that_meets_a_full_queue_rests_as_one_and_its_oldest_job_gets_the_next_place() {
    let mut rig = Rig::new(Settings { max_waiting: 1, ..Settings::default() });
    (0..10).try_for_each(|_| rig.submit(spec())).unwrap();
    assert_eq!(rig.jobs.resting.len(), 1);
    rig.change(1, Action::Cancel).unwrap();
    assert_eq!(Vec::from_iter(rig.ledger.view().waiting_after(0).map(|it| it.request.job)), [2]);
}

#[test]
fn a_timeout_runs_behind_other_jobs_of_the_line() {
    let mut rig = Rig::new(Settings::default());
    (0..4).try_for_each(|_| rig.submit(spec())).unwrap();
    rig.submit(JobSpec { wait: Wait { for_nodes: true, timeout: Some(Duration::from_secs(9)) }, ..spec() })
        .unwrap();
    rig.wait(8);
    assert_eq!(rig.state(5), Some(JobState::Pending));
    rig.wait(1);
    assert_eq!(rig.state(5), Some(JobState::Failed));
}

#[test]
fn a_task_whose_failed_dependency_is_forgotten_is_not_requeued_however_often_that_is_asked() {
    let mut rig = Rig::new(Settings { keep_jobs_for: Duration::from_secs(1), ..Settings::default() });
    for job in [spec(), after(1, DependencyKind::Success), after(2, DependencyKind::Any)] {
        rig.submit(job).unwrap();
    }
    rig.change(1, Action::Cancel).unwrap();
    rig.wait(2);
    assert_eq!((rig.state(1), rig.state(2)), (None, Some(JobState::Cancelled)));
    assert!(rig.change(2, Action::Requeue).is_err() && rig.change(2, Action::Requeue).is_err());
}

#[test]
fn a_cancelled_job_leaves_no_begin_time() {
    let mut rig = Rig::new(Settings::default());
    rig.submit(JobSpec { begin_unix_ms: Some(i64::MAX), ..spec() }).unwrap();
    rig.change(1, Action::Cancel).unwrap();
    assert!(rig.jobs.begin_times.is_empty());
}
