//! Starts an attempt in each grant, and ends it once its work is known to have stopped on every node.

use std::sync::Arc;

use allotment_ledger::{
    Allocation, Attempt, EndReason, Ending, Host, Job, JobChange, JobState, Ledger, LiveAttempt, NodeState,
};
use allotment_resources::{Amount, Name};

use crate::Dispatcher;
use crate::nodes::host;

/// Of one task. It keeps them all, and each new one copies the list.
const MAX_ATTEMPTS: usize = 1000;
/// In a row. The task itself may be what fails its nodes.
const MAX_NODE_FAILURES: usize = 10;

impl Dispatcher {
    pub(crate) fn start(&mut self, ledger: &mut Ledger, allocation: &Allocation) {
        let job = ledger.jobs().get(allocation.job).filter(|_| ledger.allocation(allocation.id).is_some());
        // The job may have changed in this very turn.
        let job = job.filter(|job| self.find_ready(ledger, job, &mut 0).is_ok_and(|ready| ready > 0));
        let next = job.and_then(|job| Some((job, *self.active.get(&job.id())?.ready.first()?)));
        let Some((job, index)) = next else {
            _ = ledger.finish(allocation.id, EndReason::Cancelled);
            self.active.get_mut(&allocation.job).into_iter().for_each(crate::Active::look_at_all_again);
            self.to_review.insert(allocation.job);
            return;
        };
        let (mut hosts, mut is_ephemeral) = (Vec::<Host>::new(), false);
        let mut seen = foldhash::HashSet::default();
        for placement in allocation.placements.iter().filter(|it| seen.insert(&it.node)) {
            let record = &ledger.node(&placement.node).expect("it has a grant").record;
            is_ephemeral |= record.ephemeral;
            hosts.push(host(record));
        }
        let live = LiveAttempt {
            job: job.id(),
            index,
            number: job.task(index).map_or(0, |task| task.attempts().count() as u32) + 1,
            allocation: allocation.id,
            started_unix_ms: ledger.unix_ms(),
            hosts: hosts.into(),
            cpu_millis: (allocation.placements.iter().any(|it| it.exclusive || !it.gpus.is_empty()))
                .then(|| allocation.placements.iter().map(|it| it.amounts[Amount::Cpu]).sum()),
            stop: None,
            ending: None,
        };
        let spec = job.spec.clone();
        if is_ephemeral {
            // Such a node may vanish for good, and nothing else would tell that its work has stopped.
            ledger.put_on_lease(allocation.id, ledger.settings().lost_after * 2);
        }
        self.record(ledger, &spec, JobChange::Started(Arc::new(live)));
    }

    /// Has a live attempt stopped, and with the state `Pending` run again. Only a cancellation overrides an earlier cause.
    pub(crate) fn stop(&mut self, ledger: &mut Ledger, number: u64, stop: Ending) {
        self.amend(ledger, number, |live| {
            let overrides =
                |earlier: &Ending| stop.state == JobState::Cancelled && earlier.state != stop.state;
            if live.stop.as_ref().is_none_or(overrides) {
                live.stop = Some(stop);
            }
        });
    }

    pub(crate) fn amend(&mut self, ledger: &mut Ledger, number: u64, change: impl FnOnce(&mut LiveAttempt)) {
        let Some((before, job)) = attempt(ledger, number) else { return };
        let (mut live, spec) = (LiveAttempt::clone(before), job.spec.clone());
        change(&mut live);
        if live != **before {
            self.record(ledger, &spec, JobChange::Stopping(Arc::new(live)));
        }
    }

    /// An attempt's allocation has ended under it. The attempt lasts until its nodes report, or are given up.
    pub(crate) fn lose_allocation(
        &mut self,
        ledger: &mut Ledger,
        allocation: &Allocation,
        reason: EndReason,
    ) {
        let number = allocation.id.number;
        let is_silent = |node: &&Name| ledger.node(node).is_none_or(|it| it.record.state != NodeState::Ready);
        let silent: Vec<_> = self.nodes.occupied(number).iter().filter(is_silent).cloned().collect();
        let node_failed = |what| Ending::because(JobState::NodeFailed, what);
        let stop = match (reason, silent.first()) {
            (EndReason::WalltimeOver, _) => Ending::because(JobState::TimedOut, "its walltime ran out"),
            (EndReason::LeaseExpired, Some(node)) => {
                node_failed(format!("its lease ran out while {node} was silent"))
            }
            (EndReason::LeaseExpired, None) => {
                revocation(allocation).unwrap_or_else(|| node_failed("its lease ran out".to_owned()))
            }
            (EndReason::Forced | EndReason::NodeRemoved, Some(node)) => {
                // Whoever forces it vouches for the silent nodes.
                silent.iter().for_each(|node| _ = self.nodes.vacate(number, node));
                node_failed(format!("its node {node} was given up"))
            }
            _ => Ending::because(JobState::Cancelled, "its allocation was ended"),
        };
        self.stop(ledger, number, stop);
        self.without_allocation.insert(number);
        self.end_if_clear(ledger, number);
    }

    pub(crate) fn end_if_clear(&mut self, ledger: &mut Ledger, number: u64) {
        let is_given_up = |node: &Name| ledger.node(node).is_none_or(|it| it.record.state == NodeState::Lost);
        let is_bereft = self.without_allocation.contains(&number);
        if self.nodes.occupied(number).iter().all(|node| is_bereft && is_given_up(node)) {
            self.end(ledger, number, None);
        }
    }

    /// `reported` is of its command, if that has not been stored.
    pub(crate) fn end(&mut self, ledger: &mut Ledger, number: u64, reported: Option<Ending>) {
        let Some((live, job)) = attempt(ledger, number) else { return };
        let (id, index, spec) = (live.allocation, live.index, job.spec.clone());
        let task = job.task(index).expect("it has started");
        let cause = live.stop.clone().or_else(|| revocation(&*ledger.allocation(id)?));
        let is_cancelled = cause.as_ref().is_some_and(|it| it.state == JobState::Cancelled);
        let is_requeued = cause.as_ref().is_some_and(|it| it.state == JobState::Pending);
        let mut ending = match (reported.or_else(|| live.ending.clone()), cause) {
            (ending, Some(Ending { reason, .. })) if is_requeued => {
                Ending { state: JobState::Preempted, reason, ..ending.unwrap_or_default() }
            }
            // A node stops work as it is told, and does not know why. A gang also fails by itself when it loses a node.
            (Some(ending), Some(cause))
                if ending.state == JobState::Cancelled
                    || (cause.state == JobState::NodeFailed && ending.state == JobState::Failed) =>
            {
                Ending { state: cause.state, reason: cause.reason, ..ending }
            }
            (Some(ending), _) => ending,
            (None, Some(cause)) if cause.state != JobState::TimedOut || spec.is_interactive => cause,
            (None, _) => Ending::because(JobState::NodeFailed, "its node never said how it ended"),
        };
        if ending.took_ms == 0 {
            ending.took_ms = (ledger.unix_ms() - live.started_unix_ms).try_into().unwrap_or(0);
        }

        let mut failures = job.failures(task);
        let is_node_failure = |it: &&Attempt| it.ending.state == JobState::NodeFailed;
        let node_failures = task.attempts().rev().skip(1).take_while(is_node_failure).count() + 1;
        let runs_again = match ending.state {
            _ if is_cancelled || job.closure_of(task).is_some() || live.number as usize >= MAX_ATTEMPTS => {
                false
            }
            JobState::Preempted => spec.requeues || is_requeued,
            JobState::NodeFailed => spec.requeues && node_failures < MAX_NODE_FAILURES,
            JobState::Failed | JobState::TimedOut | JobState::OutOfMemory => {
                failures = failures.saturating_add(1);
                failures <= spec.retries
            }
            _ => false,
        };
        let reason = match ending.state {
            JobState::TimedOut => EndReason::WalltimeOver,
            JobState::OutOfMemory => EndReason::OutOfMemory,
            JobState::Cancelled | JobState::Preempted => EndReason::Revoked,
            JobState::NodeFailed => EndReason::Killed,
            _ => EndReason::Released,
        };
        let next = if runs_again { JobState::Pending } else { ending.state };
        let (node, mut attempt) = (live.hosts[0].node.clone(), task.last().expect("it has started").clone());
        attempt.ending = ending.clone();
        let ended =
            JobChange::AttemptEnded { index, number: live.number, allocation: id, attempt, next, failures };
        self.record(ledger, &spec, ended);
        self.watch_for_black_hole(ledger, &spec, &node, &ending);
        _ = ledger.finish(id, reason);
    }
}

fn attempt(ledger: &Ledger, number: u64) -> Option<(&Arc<LiveAttempt>, &Arc<Job>)> {
    let live = ledger.jobs().attempt(number)?;
    Some((live, ledger.jobs().get(live.job)?))
}

fn revocation(allocation: &Allocation) -> Option<Ending> {
    let is_preempted = allocation.revocation()? == EndReason::Preempted;
    let state = if is_preempted { JobState::Preempted } else { JobState::Cancelled };
    Some(Ending::because(
        state,
        allocation.details.revoked.as_deref().filter(|it| !it.is_empty()).unwrap_or("revoked"),
    ))
}
