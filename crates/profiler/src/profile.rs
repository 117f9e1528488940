//! One allocation's profile: it routes samples to the rules and the history.

use std::time::Duration;

use allotment_resources::{Name, ProfilerRuleConfiguration, ResourceAllocated, RuleStatus, Sample, Verdict};

use crate::configuration::{Plan, RuleError};
use crate::gather::{Gather, NodeSamples};
use crate::grant::Grant;
use crate::history::{History, Resource};
use crate::judge::{self, Judge};
use crate::reading::{Reading, bounded};
use crate::report::{Configuration, Granted, Report, Subject};
use crate::rules::{ALL, Context, profiler_report};

/// Its memory grows with the nodes and cards that are granted, and not with the allocation's life.
#[derive(Debug)]
pub struct Profile {
    grant: Grant,
    gather: Gather,
    history: History,
    entries: Vec<Entry>,
    unseen_ms: u64,
    finished: bool,
}

#[derive(Debug)]
struct Entry {
    configuration: Configuration,
    work: Work,
    /// Its verdict has changed since it was last taken.
    changed: bool,
}

#[derive(Debug)]
enum Work {
    Custom,
    One(Judge),
    ProfilerReport(Vec<Judge>),
    /// It was not checked, or was checked by another version.
    Invalid(RuleError),
}

impl Entry {
    fn new(rule: &ProfilerRuleConfiguration) -> Self {
        let work = match rule.is_builtin().then(|| Plan::of(rule)) {
            None => Work::Custom,
            Some(Err(error)) => Work::Invalid(error),
            Some(Ok(plan)) => match plan.rule {
                Some(spec) => Work::One(Judge::new(spec, &plan)),
                None => Work::ProfilerReport(ALL.map(|spec| Judge::new(spec, &plan)).into()),
            },
        };
        Self { configuration: rule.into(), changed: matches!(work, Work::Invalid(_)), work }
    }

    fn judges(&mut self) -> &mut [Judge] {
        match &mut self.work {
            Work::One(judge) => std::slice::from_mut(judge),
            Work::ProfilerReport(judges) => judges,
            Work::Custom | Work::Invalid(_) => &mut [],
        }
    }

    fn verdict(&self) -> Option<Verdict> {
        let name = self.configuration.rule_configuration_name.clone();
        match &self.work {
            Work::Custom => None,
            Work::One(judge) => Some(judge.verdict(name)),
            Work::ProfilerReport(judges) => Some(profiler_report::verdict(name, judges)),
            Work::Invalid(error) => Some(judge::verdict(name, RuleStatus::Error, &error.to_string(), "")),
        }
    }
}

impl Profile {
    /// Custom rules are not judged here, and keep their index.
    pub fn new<'a>(
        rules: impl IntoIterator<Item = &'a ProfilerRuleConfiguration>,
        placements: &[ResourceAllocated],
        period: Duration,
    ) -> Self {
        let grant = Grant::new(placements);
        Self {
            gather: Gather::new(grant.nodes.len()),
            grant,
            history: History::new(period),
            entries: rules.into_iter().map(Entry::new).collect(),
            unseen_ms: 0,
            finished: false,
        }
    }

    /// Keeps the findings among the parts of a verdict from before a restart. The other parts start again.
    pub fn inherit(&mut self, rule: usize, earlier: &Verdict) {
        for judge in self.entries[rule].judges() {
            let name = judge.spec.name;
            earlier.parts.iter().filter(|part| part.name == name).for_each(|part| judge.inherit(part));
        }
    }

    /// Says, before [`finish`](Self::finish), how much of the allocation's life no sample covers.
    pub fn set_unseen(&mut self, time: Duration) {
        self.unseen_ms = time.as_millis().try_into().unwrap_or(u64::MAX);
    }

    /// Later samples are set against these placements.
    pub fn resize(&mut self, placements: &[ResourceAllocated]) {
        let grant = Grant::new(placements);
        if self.finished || grant == self.grant {
            return;
        }
        self.flush();
        let origins = grant.origins(&self.grant);
        self.entries.iter_mut().flat_map(Entry::judges).for_each(|judge| judge.rule.follow(&origins));
        self.gather = Gather::new(grant.nodes.len());
        self.grant = grant;
    }

    /// Returns the newest sample of the whole allocation that this one completes. It lists the cards of
    /// every node, and leaves out each amount that some node did not measure.
    pub fn push(&mut self, node: &Name, sample: Sample) -> Option<Sample> {
        let node = self.grant.find_node(node).filter(|_| !self.finished)?;
        self.gather.push(node, bounded(sample));
        let mut newest = None;
        while let Some(round) = self.gather.pop() {
            newest = Some(self.observe(round));
        }
        newest
    }

    /// Call it before a sample that was taken just now. Its node has then missed the rounds that wait for
    /// it, and would otherwise stay that far behind for good.
    pub fn catch_up(&mut self, node: &Name) {
        let lag =
            self.grant.find_node(node).filter(|_| !self.finished).map_or(0, |node| self.gather.lag(node));
        for _ in 0..lag {
            self.gather.stop_waiting();
            let Some(round) = self.gather.pop() else { return };
            self.observe(round);
        }
    }

    fn observe(&mut self, round: NodeSamples) -> Sample {
        let reading = Reading::new(round, &self.grant);
        self.history.push(&reading, &self.grant);
        let context = Context { grant: &self.grant, history: &self.history };
        for entry in &mut self.entries {
            let fired =
                entry.judges().iter_mut().fold(false, |any, judge| judge.observe(&reading, context) | any);
            entry.changed |= fired;
        }
        reading.sample
    }

    /// Judges what waits for a silent node. A sample or two that only came first is dropped, since it
    /// would read as an outage of the other nodes.
    fn flush(&mut self) {
        if self.history.samples == 0 || self.gather.is_held_up() {
            self.gather.stop_waiting();
            while let Some(round) = self.gather.pop() {
                self.observe(round);
                self.gather.stop_waiting();
            }
        }
    }

    /// By the rule's index: each verdict whose status, or that of a part, has changed since the last
    /// call. `finish` may also change its text.
    pub fn take_verdicts(&mut self) -> Vec<(usize, Verdict)> {
        let changed = self.entries.iter_mut().enumerate().filter(|(_, entry)| entry.changed);
        let take = |(index, entry): (usize, &mut Entry)| {
            entry.changed = false;
            Some((index, entry.verdict()?))
        };
        changed.filter_map(take).collect()
    }

    /// Makes every built-in rule's verdict final. Later samples are ignored.
    pub fn finish(&mut self) {
        if std::mem::replace(&mut self.finished, true) {
            return;
        }
        self.flush();
        let context = Context { grant: &self.grant, history: &self.history };
        for entry in &mut self.entries {
            let before = entry.verdict();
            entry.judges().iter_mut().for_each(|judge| judge.finish(context, self.unseen_ms));
            entry.changed |= entry.verdict() != before;
        }
    }

    /// `verdicts` are the ledger's, which include those of custom rules.
    pub fn report(&self, subject: Subject, verdicts: Vec<Verdict>) -> Report {
        let summaries = |resources: &[Resource]| {
            resources.iter().filter_map(|&resource| self.history.summary(resource, &self.grant)).collect()
        };
        Report {
            subject,
            rules: verdicts,
            granted: Granted {
                nodes: self.grant.nodes.len() as u64,
                processes: self.grant.processes,
                cpu_millis: self.grant.cpu,
                memory_bytes: self.grant.memory,
                gpu_millis: self.grant.gpu(),
                gpu_memory_bytes: self.grant.gpu_memory(),
            },
            sample_period_ms: self.history.period_ms,
            samples: self.history.samples,
            partial_samples: self.history.partial_samples,
            usage: summaries(&[Resource::Cpu, Resource::Memory, Resource::Gpu, Resource::GpuMemory]),
            io: summaries(&[Resource::Read, Resource::Written]),
            configurations: self.entries.iter().map(|entry| entry.configuration.clone()).collect(),
            series: Resource::ALL.into_iter().filter_map(|resource| self.history.series(resource)).collect(),
        }
    }
}
