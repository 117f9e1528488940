//! Plays a log's clients against a ledger, jumping from one arrival or ending to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use allotment_api::{check, millis, pb};
use allotment_ledger::{
    AllocationChange, AllocationId, Change, Ledger, QueuePolicy, RequestKey, Settings, Time, Wait,
};
use allotment_resources::limits::MAX_DURATION;

use super::jobs::Job;
use super::{Figures, Log};

/// Calls `progress` for each job that starts.
pub fn replay(log: &Log, policy: QueuePolicy, progress: impl Fn()) -> Figures {
    let mut replay = Replay::new(log, policy);
    let mut arrivals = log.jobs.iter().enumerate().peekable();
    loop {
        let arrival = arrivals.peek().map(|(_, job)| Time(0) + job.submit);
        let ending = replay.running.peek().map(|&Reverse((end, _))| end);
        let Some(now) = arrival.into_iter().chain(ending).min() else { break };
        replay.ledger.advance(now, now.0 as i64);
        replay.release_ended();
        replay.tick();
        while let Some((number, job)) = arrivals.next_if(|(_, job)| Time(0) + job.submit == now) {
            replay.submit(number, job);
        }
        // A newcomer may have taken the reservation over, which lets others start.
        replay.tick();
        replay.start_granted(&progress);
    }
    let waits = replay.started.iter().map(|started| started.expect("an idle machine starts any job").1);
    Figures::of(log, &waits.collect::<Vec<_>>())
}

struct Replay<'a> {
    jobs: &'a [Job],
    policy: QueuePolicy,
    ledger: Ledger,
    /// The ends of the jobs, which the ledger learns only as they come.
    running: BinaryHeap<Reverse<(Time, usize)>>,
    /// Each job's allocation and wait.
    started: Vec<Option<(AllocationId, Duration)>>,
}

impl<'a> Replay<'a> {
    fn new(log: &'a Log, queue_policy: QueuePolicy) -> Self {
        let settings = Settings {
            queue_policy,
            notice: Duration::ZERO,
            // No client leaves, and asking each whether it has would take most of the time.
            wait_grace: MAX_DURATION,
            max_waiting: u64::MAX,
            max_allocations: u64::MAX,
            // No request is repeated.
            keep_keys: 1,
            ..Settings::default()
        };
        let node = pb::NodeCapacity {
            name: "machine".to_owned(),
            cpu_millis: Some(1000 * log.processors as i64),
            ..Default::default()
        };
        let mut ledger = Ledger::new(1, settings);
        ledger.report(check::node(&node).expect("its size is within the limit")).expect("it is the first");
        Self {
            jobs: &log.jobs,
            policy: queue_policy,
            ledger,
            running: BinaryHeap::new(),
            started: vec![None; log.jobs.len()],
        }
    }

    fn release_ended(&mut self) {
        while let Some(&Reverse((end, number))) = self.running.peek()
            && end <= self.ledger.now()
        {
            self.running.pop();
            let (id, _) = self.started[number].expect("it runs");
            self.ledger.release(id).expect("the ledger gave the id");
        }
    }

    /// As the broker's timer does, with the node and every client heard from just now.
    fn tick(&mut self) {
        let now = self.ledger.now();
        loop {
            self.ledger.tick(|_| Some(now));
            self.ledger.tick_queue(|_| Some(now));
            self.ledger.settle();
            if self.ledger.next_tick().is_none_or(|next| next > now) {
                return;
            }
        }
    }

    fn submit(&mut self, number: usize, job: &Job) {
        let message = pb::ResourceRequest {
            cpu_millis: Some(1000 * job.processors as i64),
            walltime_ms: Some(millis(job.walltime)),
            // EASY and FIFO, as they are published, know no users, and here users would take turns.
            user: if self.policy == QueuePolicy::Short { format!("user{}", job.user) } else { String::new() },
            ..Default::default()
        };
        let request = check::request(&message).expect("a log's amounts are within the limits");
        self.ledger
            .request_or_wait(
                &request,
                &RequestKey::new(&request.tenant, number.to_string().into(), 0),
                Wait::default(),
            )
            .expect("its key is new, and nothing is limited");
    }

    fn start_granted(&mut self, progress: impl Fn()) {
        let now = self.ledger.now();
        for event in self.ledger.take_events() {
            if let Change::Allocation(AllocationChange::Granted, allocation) = event.change {
                let number: usize = allocation.key.parse().expect("a key is a job's number");
                let job = &self.jobs[number];
                // This collects it.
                self.ledger.renew(allocation.id, None);
                self.started[number] = Some((allocation.id, (Time(0) + job.submit).until(now)));
                self.running.push(Reverse((now + job.run, number)));
                progress();
            }
        }
    }
}
