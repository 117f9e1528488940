//! One allocation that has rules: its profile, its evaluators, and the verdicts that the ledger should hold.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use allotment_api::{FromInternal, pb};
use allotment_ledger::{Allocation, AllocationId, Ledger};
use allotment_profiler::{Profile, Report, Subject};
use allotment_resources::{Name, RuleStatus, Sample, Verdict};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

use super::evaluation::Evaluation;
use super::gaps::Gaps;
use super::unix_ms;

const RESTARTED: &str =
    "The broker restarted before this rule had judged, and samples are kept only in memory.";
const CUT_SHORT: &str = "The allocation ended before the evaluator had answered.";
const HOW_TO_RELEASE: &str =
    "Release it with `allot release` or the Release call, which wait for evaluators.";

pub(super) struct Session {
    pub id: AllocationId,
    /// It is queued to be judged.
    pub queued: AtomicBool,
    /// A task is seeing a release through.
    pub releasing: AtomicBool,
    pub stored: OnceCell<()>,
    state: Mutex<State>,
}

pub(super) struct State {
    /// As last committed.
    pub allocation: Arc<Allocation>,
    /// The custom rules whose evaluators may still speak.
    pub evaluations: Vec<Evaluation>,
    /// Cancelled once there are none.
    pub evaluated: CancellationToken,
    pub sampled: bool,
    pub gaps: Gaps,
    /// Its verdicts were final when it was opened, so an earlier broker may have stored its report.
    pub inherited: bool,
    /// One for each rule.
    standings: Vec<Standing>,
    /// Made when it is first needed, which keeps that work from the writer.
    profile: Option<Box<Profile>>,
    period: Duration,
    /// When it stopped taking samples.
    closed: Option<Instant>,
    ended: bool,
    ended_unix_ms: Option<i64>,
}

struct Standing {
    verdict: Verdict,
    /// It rests on samples that were not seen here, so not even its text may change.
    fixed: bool,
}

impl Standing {
    /// Says whether it changed.
    fn set(&mut self, verdict: Verdict) -> bool {
        let open = !self.fixed && (!self.verdict.status.is_final() || self.verdict.status == verdict.status);
        if open {
            self.verdict = Verdict { name: self.verdict.name.clone(), ..verdict };
        }
        open
    }

    fn set_unless_final(&mut self, status: RuleStatus, message: &str, advice: &str) -> bool {
        !self.verdict.status.is_final()
            && self.set(Verdict {
                status,
                message: message.into(),
                advice: advice.into(),
                ..Verdict::default()
            })
    }
}

impl Session {
    pub fn new(allocation: &Arc<Allocation>, period: Duration) -> Self {
        let rules = &allocation.details.rules;
        let standings: Vec<_> = (rules.iter())
            .map(|rule| Standing { verdict: rule.verdict.clone(), fixed: rule.verdict.is_complete() })
            .collect();
        let open = rules.iter().enumerate().filter(|(_, rule)| !rule.verdict.status.is_final());
        let state = State {
            allocation: allocation.clone(),
            evaluations: open.filter_map(|(at, rule)| Evaluation::new(at, rule)).collect(),
            evaluated: CancellationToken::new(),
            sampled: false,
            gaps: Gaps::new(period, Instant::now()),
            inherited: standings.iter().all(|standing| standing.fixed),
            standings,
            profile: None,
            period,
            closed: None,
            ended: false,
            ended_unix_ms: None,
        };
        state.note_if_evaluated();
        Self {
            id: allocation.id,
            queued: AtomicBool::new(false),
            releasing: AtomicBool::new(false),
            stored: OnceCell::new(),
            state: Mutex::new(state),
        }
    }

    /// The writer and the ledger's turns take it too, so hold it briefly.
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }
}

impl State {
    fn profile(&mut self) -> &mut Profile {
        self.profile.get_or_insert_with(|| Box::new(new_profile(&self.allocation, self.period)))
    }

    pub fn update(&mut self, allocation: &Arc<Allocation>) {
        if let Some(profile) = &mut self.profile
            && allocation.revision() != self.allocation.revision()
        {
            profile.resize(&allocation.placements);
        }
        self.allocation = allocation.clone();
    }

    pub fn catch_up(&mut self, node: &Name) {
        self.profile.iter_mut().for_each(|profile| profile.catch_up(node));
    }

    /// Says whether a verdict changed.
    pub fn push(&mut self, node: &Name, sample: Sample) -> bool {
        if self.closed.is_some() || self.ended {
            return false;
        }
        self.sampled = true;
        if let Some(whole) = self.profile().push(node, sample) {
            self.evaluations
                .iter_mut()
                .for_each(|evaluation| evaluation.push(pb::Sample::from_internal(&whole)));
        }
        self.take_verdicts()
    }

    fn take_verdicts(&mut self) -> bool {
        let verdicts = self.profile().take_verdicts();
        verdicts.into_iter().fold(false, |changed, (at, verdict)| self.standings[at].set(verdict) | changed)
    }

    /// Takes an evaluator's word, if it comes from its companion's node. Says whether a verdict changed.
    pub fn hear(&mut self, node: &Name, verdict: Verdict, exited: bool) -> bool {
        let is_theirs = |it: &Evaluation| it.node == *node && *it.name() == verdict.name;
        let Some(at) = self.evaluations.iter().position(is_theirs) else { return false };
        let standing = &mut self.standings[self.evaluations[at].rule];
        // Other words are only progress, with which an evaluator could fill the journal.
        let counts = verdict.status.is_final() && (exited || !standing.verdict.status.is_final());
        let mut changed = counts && standing.set(verdict);
        if exited {
            changed |=
                standing.set_unless_final(RuleStatus::Error, "The evaluator ended with no verdict.", "");
            self.evaluations.remove(at);
            self.note_if_evaluated();
        }
        changed
    }

    fn note_if_evaluated(&self) {
        if self.evaluations.is_empty() {
            self.evaluated.cancel();
        }
    }

    /// Takes no more samples: built-in rules judge, and evaluators are asked for their last word.
    /// Gives the time of the first call.
    pub fn close(&mut self) -> Instant {
        if self.closed.is_none() {
            self.ended_unix_ms.get_or_insert_with(unix_ms);
            let unseen = self.gaps.total(Instant::now());
            self.profile().set_unseen(unseen);
            self.profile().finish();
            self.take_verdicts();
            for evaluation in &mut self.evaluations {
                evaluation.last = true;
                self.standings[evaluation.rule].set_unless_final(RuleStatus::Stopping, "", "");
            }
        }
        *self.closed.get_or_insert_with(Instant::now)
    }

    /// Ends the evaluations that are left, each as `status` unless its verdict is final.
    pub fn dismiss_evaluators(
        &mut self,
        status: RuleStatus,
        message: impl Fn(&Name) -> String,
        advice: &str,
    ) {
        for evaluation in self.evaluations.drain(..) {
            self.standings[evaluation.rule].set_unless_final(status, &message(&evaluation.node), advice);
        }
        self.note_if_evaluated();
    }

    /// The allocation has ended, and its companions with it. Built-in rules wait for [`settle`](Self::settle).
    pub fn end(&mut self, unix_ms: i64) {
        self.ended = true;
        self.ended_unix_ms.get_or_insert(unix_ms);
        self.dismiss_evaluators(RuleStatus::Stopped, |_| CUT_SHORT.to_owned(), HOW_TO_RELEASE);
    }

    /// The allocation ended under an earlier broker, which took its samples along.
    pub fn abandon(&mut self) {
        for standing in &mut self.standings {
            standing.verdict = standing.verdict.stopped(RESTARTED, "");
            standing.fixed = true;
        }
        self.end(unix_ms());
    }

    /// Makes every verdict final if the allocation has ended, and says whether it has.
    pub fn settle(&mut self) -> bool {
        if self.ended {
            self.close();
        }
        self.ended
    }

    /// The ledger makes events only of those that are news to it.
    pub fn record(&self, ledger: &mut Ledger) {
        for (at, standing) in self.standings.iter().enumerate() {
            ledger.judge(self.allocation.id.number, at, standing.verdict.clone());
        }
    }

    pub fn report(&mut self) -> Report {
        let verdicts = self.standings.iter().map(|standing| standing.verdict.clone()).collect();
        let subject = subject(&self.allocation, self.ended_unix_ms);
        self.profile().report(subject, verdicts)
    }
}

pub(super) fn new_profile(allocation: &Allocation, period: Duration) -> Profile {
    let rules = allocation.details.rules.iter().map(|rule| &*rule.configuration);
    let mut profile = Profile::new(rules, &allocation.placements, period);
    allocation.details.rules.iter().enumerate().for_each(|(at, rule)| profile.inherit(at, &rule.verdict));
    profile
}

pub(super) fn subject(allocation: &Allocation, ended_unix_ms: Option<i64>) -> Subject {
    Subject {
        allocation: allocation.id.to_string(),
        tenant: allocation.tenant.clone(),
        user: allocation.user.clone(),
        granted_unix_ms: allocation.granted_unix_ms,
        ended_unix_ms,
    }
}
