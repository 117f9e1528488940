//! Usage, and the rules that judge it.
//!
//! Samples live here and nowhere else. Every allocation that is sampled has a [`meters`] entry with its
//! latest usage, and one that has rules has a [`session`] too. Sessions follow the committed events, and
//! what they find goes back to the ledger through [`judge`].

mod accounts;
mod companions;
mod evaluation;
mod gaps;
mod idle;
mod judge;
mod meters;
mod release;
mod report;
mod session;
mod sessions;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_api::check::Within;
use allotment_api::{Invalid, pb};
use allotment_engine::Engine;
use allotment_ledger::{Allocation, View};
use allotment_resources::{
    Name, Need, ProfilerRuleConfiguration, ResourceAllocated, ResourceRequest, Sample,
};
use arc_swap::ArcSwap;
use companions::Companions;
pub(crate) use companions::{Introduced, Line};
pub(crate) use idle::IdlePolicy;
use judge::JudgeQueue;
use meters::Meters;
use sessions::Sessions;

use crate::joiners::Joiners;
use crate::reports::Reports;
use crate::unix_ms;

pub(crate) struct Settings {
    pub sample_period: Duration,
    /// The longest time between an agent's messages.
    pub report_period: Duration,
    pub default_rules: Box<[Arc<ProfilerRuleConfiguration>]>,
    pub max_profiled: usize,
    pub idle: Option<IdlePolicy>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Source {
    Agent,
    Launcher,
}

/// The part of an allocation that is on one node.
pub(crate) struct Share {
    pub allocation: Arc<Allocation>,
    pub node: Name,
    pub placements: Vec<ResourceAllocated>,
}

impl Share {
    pub fn new(allocation: Arc<Allocation>, node: Name) -> Self {
        let placements = allocation.placements.iter().filter(|it| it.node == node).cloned().collect();
        Self { allocation, node, placements }
    }
}

pub(crate) struct Profiling {
    settings: ArcSwap<Settings>,
    engine: Arc<Engine>,
    pub(crate) reports: Arc<Reports>,
    /// A release asks them before it makes verdicts final.
    pub(crate) joiners: Arc<Joiners>,
    meters: Meters,
    sessions: Sessions,
    companions: Companions,
    judge_queue: JudgeQueue,
}

impl Profiling {
    /// It knows of no allocation until it is [`reset`](Self::reset).
    pub fn new(settings: Settings, engine: Arc<Engine>, reports: Arc<Reports>) -> Arc<Self> {
        Arc::new(Self {
            meters: Meters::new(settings.report_period, settings.sample_period),
            sessions: Sessions::default(),
            companions: Companions::default(),
            judge_queue: JudgeQueue::default(),
            joiners: Arc::default(),
            settings: ArcSwap::from_pointee(settings),
            engine,
            reports,
        })
    }

    pub fn settings(&self) -> arc_swap::Guard<Arc<Settings>> {
        self.settings.load()
    }

    /// The periods stay, since the histories and the meters count by them.
    pub fn configure(&self, settings: Settings) {
        let Settings { sample_period, report_period, .. } = **self.settings();
        self.settings.store(Arc::new(Settings { sample_period, report_period, ..settings }));
    }

    pub async fn run(self: Arc<Self>) -> Infallible {
        tokio::select! {
            never = self.keep_judging() => never,
            never = self.keep_sweeping() => never,
            never = self.keep_recording() => never,
            never = self.reports.run() => never,
        }
    }

    /// Refuses a rule whose report has nowhere to go, and adds the operator's rules.
    #[inline]
    pub fn admit(&self, request: &ResourceRequest) -> Result<Option<Box<ResourceRequest>>, Invalid> {
        for (at, rule) in request.rules.iter().enumerate() {
            self.reports.check(rule).within(format_args!("profiler_rules[{at}]"))?;
        }
        let settings = self.settings();
        if !settings.default_rules.is_empty() && !matches!(request.need, Need::NoNode) {
            let is_named = |name: &Name| request.rules.iter().any(|own| own.rule_configuration_name == *name);
            let defaults = settings.default_rules.iter();
            let added = defaults.filter(|rule| !is_named(&rule.rule_configuration_name));
            let rules = request.rules.iter().chain(added).cloned().collect();
            return Ok(Some(Box::new(ResourceRequest { rules, ..request.clone() })));
        }
        Ok(None)
    }

    /// `samples` are oldest first.
    pub fn take_samples(&self, share: &Share, source: Source, mut samples: Vec<Sample>) {
        if !self.meters.read(share, source, &samples, Instant::now()) {
            return;
        }
        let Some(session) = self.sessions.get(share.allocation.id) else { return };
        let now = unix_ms();
        samples.iter_mut().filter(|sample| sample.unix_ms == 0).for_each(|sample| sample.unix_ms = now);
        session.state().gaps.hear(source, Instant::now());
        // An agent sends each sample as it takes it, and keeps none through an outage.
        if source == Source::Agent && samples.len() == 1 {
            session.state().catch_up(&share.node);
        }
        let mut judged = false;
        for sample in samples {
            judged |= session.state().push(&share.node, sample);
        }
        if judged {
            self.judge_queue.add(&session);
        }
        self.companions.wake_evaluators(&share.allocation);
    }

    /// What the allocation with this number uses, if it has been sampled lately.
    pub fn used(&self, number: u64) -> Option<pb::Used> {
        self.meters.used(number, Instant::now())
    }

    /// The numbers of the allocations for which [`used`](Self::used) may have an answer, in order.
    pub fn sampled(&self) -> Vec<u64> {
        self.meters.numbers()
    }

    /// The ledger has been built from the journal.
    pub fn reset(&self, view: &View) {
        self.match_sessions(view);
        let warned = view.followed_allocations().filter(|allocation| idle::is_warned(allocation));
        warned.for_each(|allocation| self.meters.note_old_warning(allocation));
        self.companions.wake_all();
    }
}
