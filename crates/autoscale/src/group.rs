//! The machines of one group: finds them, starts them, and sees each through to its end.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use allotment_client::{Client, Error, Rejected, pb};
use allotment_resources::text::{format_duration, printable};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::config::{GroupConfig, group_of};
use crate::machine::{Action, DRAIN_REASON, Machine, Observation, Phase};
use crate::records::{self, Record};
use crate::shell::Shell;
use crate::template::Template;

/// Of `start` and `stop` together. Clouds limit their callers' rates.
const COMMANDS_AT_ONCE: usize = 16;
/// So a group is tried again at least every 32 times its `backoff`.
const MOST_DOUBLINGS: u32 = 5;

/// With when it began. `None` after a failure.
type Listing = Option<(Instant, BTreeSet<String>)>;

pub(crate) struct Group {
    shell: Arc<Shell>,
    template: Template,
    machines: BTreeMap<String, Machine>,
    listings: watch::Receiver<Listing>,
    listing: Listing,
    _lister: AbortOnDropHandle<()>,
    commands: JoinSet<(String, anyhow::Result<()>)>,
    turns: Arc<Semaphore>,
    failures: u32,
    rests_until: Option<Instant>,
    /// After a machine had less than the configured template.
    doubted_until: Option<Instant>,
    /// Of those that have been idle for long enough.
    idle: Vec<String>,
}

impl Group {
    /// It lists in a task of its own, so that a `list` which hangs holds up no other group.
    pub fn new(shell: Shell, period: Duration) -> Self {
        let (shell, (sender, listings)) = (Arc::new(shell), watch::channel(None));
        let lister = shell.clone();
        let list = async move {
            let mut said = String::new();
            loop {
                let (began, listed) = (Instant::now(), lister.list().await);
                let problem = listed.as_ref().err().map(|error| format!("{error:#}")).unwrap_or_default();
                if !problem.is_empty() && problem != said {
                    warn!("{problem}. The group starts no machine until it works");
                }
                said = problem;
                sender.send_replace(listed.ok().map(|names| (began, names)));
                tokio::time::sleep(period).await;
            }
        };
        Self {
            template: shell.group.template.clone(),
            shell,
            machines: BTreeMap::new(),
            listings,
            listing: None,
            _lister: AbortOnDropHandle::new(tokio::spawn(list)),
            commands: JoinSet::new(),
            turns: Arc::new(Semaphore::new(COMMANDS_AT_ONCE)),
            failures: 0,
            rests_until: None,
            doubted_until: None,
            idle: Vec::new(),
        }
    }

    pub fn config(&self) -> &GroupConfig {
        &self.shell.group
    }

    /// Waits for its first listing, and says whether that has worked.
    pub async fn has_listed(&mut self) -> bool {
        self.listings.changed().await.is_ok() && self.listings.borrow().is_some()
    }

    /// Of the machines that it knows, with those of the newest listing, which the next [`look`](Self::look) goes by.
    pub fn names(&mut self) -> impl Iterator<Item = String> {
        self.listing = self.listings.borrow().clone();
        self.machines.keys().chain(self.listing.iter().flat_map(|(_, names)| names)).cloned()
    }

    /// Takes in what has happened since the last round, and gives each machine's next step. It changes nothing outside.
    pub fn look(
        &mut self,
        records: &BTreeMap<String, Record>,
        nodes: &HashMap<String, pb::Node>,
    ) -> Vec<(String, Action)> {
        let (now, times) = (Instant::now(), self.config().times);
        while let Some(Ok((name, result))) = self.commands.try_join_next() {
            self.note_command(&name, result, now);
        }
        self.machines.values_mut().for_each(|machine| machine.record = None);
        for (name, record) in
            records.iter().filter(|(name, _)| group_of(name) == Some(&self.shell.group.name))
        {
            let since = now.checked_sub(record.since.elapsed().unwrap_or_default()).unwrap_or(now);
            let machine =
                self.machines.entry(name.clone()).or_insert_with(|| Machine::new(Phase::Up, since, None));
            machine.record = Some(record.id.clone());
        }
        for name in self.listing.iter().flat_map(|(_, names)| names) {
            self.machines.entry(name.clone()).or_insert_with(|| {
                info!("taking charge of {name}, which `list` prints");
                Machine::new(Phase::Up, now, None)
            });
        }
        // The machine that fell short may be gone, or its image mended. Those that are left are learnt again.
        let starts_over = self.doubted_until.take_if(|until| *until <= now).is_some();
        if starts_over {
            self.template = self.shell.group.template.clone();
        }
        let mut steps = Vec::new();
        for (name, machine) in &mut self.machines {
            let node = nodes.get(name);
            let is_new = node.is_some() && !machine.has_joined;
            if is_new {
                info!("{name} has joined");
                (self.failures, self.rests_until) = (0, None);
            }
            if let Some(lacks) = node.filter(|_| is_new || starts_over).and_then(|it| self.template.learn(it))
            {
                self.doubted_until = Some(now + times.backoff * (1 << MOST_DOUBLINGS));
                warn!(
                    "{name} falls short of its group's `node` in {}; planning with what it has",
                    printable(&lacks)
                );
            }
            let listed = self.listing.as_ref().map(|(began, names)| (names.contains(name), *began));
            steps.push((name.clone(), machine.next(Observation { node, listed }, times, now)));
        }
        self.idle = steps.iter().filter(|it| it.1 == Action::Idle).map(|it| it.0.clone()).collect();
        steps
    }

    fn note_command(&mut self, name: &str, result: anyhow::Result<()>, now: Instant) {
        let Some(machine) = self.machines.get_mut(name) else { return };
        let is_start = machine.phase == Phase::InCommand { is_start: true };
        machine.phase = match (&result, is_start) {
            (Ok(()), true) => Phase::Up,
            (Ok(()), false) => Phase::Stopped(now),
            // It may have made a part of the machine.
            (Err(_), true) => Phase::StopAt(now),
            (Err(_), false) => Phase::StopAt(now + self.shell.group.times.backoff),
        };
        if let Err(error) = result {
            warn!("{name}: {error:#}");
            if is_start {
                self.back_off(now);
            }
        }
    }

    /// Machines that were started together fail together, and count once.
    fn back_off(&mut self, now: Instant) {
        if self.rests_until.is_none_or(|until| until <= now) {
            let rest = self.config().times.backoff * (1 << self.failures.min(MOST_DOUBLINGS));
            (self.failures, self.rests_until) = (self.failures + 1, Some(now + rest));
            warn!("group {} starts no machine for {}", self.config().name, format_duration(rest));
        }
    }

    pub async fn take(&mut self, client: &Client, name: String, step: Action) -> anyhow::Result<()> {
        match step {
            Action::Stop { why, is_failure } => {
                info!("stopping {name}: {why}");
                if is_failure {
                    self.back_off(Instant::now());
                }
                self.run(name, false);
            }
            Action::Undrain => {
                info!("keeping {name}: it got work just before it was drained");
                client.undrain(&name).await?;
            }
            Action::Forget => {
                match client.force_remove_node(&name).await {
                    Ok(_) | Err(Error::UnknownNode(_)) => info!("{name} is gone"),
                    Err(error) => return Err(error.into()),
                }
                // First, since a record without a machine would pass for one that has failed to boot.
                if let Some(record) = self.machines.get(&name).and_then(|machine| machine.record.as_ref()) {
                    client.release(record).await?;
                }
                self.machines.remove(&name);
            }
            Action::Wait | Action::Idle => {
                // One past the `max` gets no record, and counts all the same.
                let recorded = self.machines.get(&name).is_none_or(|machine| machine.record.is_some());
                if !recorded
                    && !self.is_resting()
                    && self.machines.values().filter(|it| it.record.is_some()).count() < self.config().max
                {
                    let record = self.record(client, Some(&name)).await?.map(|(_, record)| record.id);
                    self.machines.entry(name).and_modify(|machine| machine.record = record);
                }
            }
        }
        Ok(())
    }

    /// `None` if the broker refuses. The group then rests, and the others go on.
    async fn record(
        &mut self,
        client: &Client,
        found: Option<&str>,
    ) -> anyhow::Result<Option<(String, Record)>> {
        match records::add(client, &self.config().name, found).await {
            Err(error) if error.is::<Rejected>() => {
                warn!("the broker refuses to record another machine of {}: {error}", self.config().name);
                self.back_off(Instant::now());
                Ok(None)
            }
            added => added.map(Some),
        }
    }

    fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|until| Instant::now() < until)
    }

    fn run(&mut self, name: String, is_start: bool) {
        self.machines.entry(name.clone()).and_modify(|machine| machine.phase = Phase::InCommand { is_start });
        let (shell, turns) = (self.shell.clone(), self.turns.clone());
        self.commands.spawn(async move {
            let _turn = turns.acquire().await;
            let result = if is_start { shell.start(&name).await } else { shell.stop(&name).await };
            (name, result)
        });
    }

    /// Why it can start no more, if it cannot.
    pub fn obstacle(&self) -> Option<String> {
        let name = &self.config().name;
        match () {
            () if self.listing.is_none() => Some(format!("{name} cannot be listed")),
            () if self.is_resting() => Some(format!("{name} rests after a failure")),
            () if self.machines.len() >= self.config().max => Some(format!("{name} is at its max")),
            () => None,
        }
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted_until.is_some()
    }

    fn room(&self) -> usize {
        if self.obstacle().is_some() { 0 } else { self.config().max - self.machines.len() }
    }

    fn wanted(&self) -> impl Iterator<Item = &String> {
        self.machines.iter().filter(|(_, machine)| machine.is_wanted()).map(|(name, _)| name)
    }

    pub fn booting(&self) -> impl Iterator<Item = &String> {
        self.machines.iter().filter(|(_, machine)| !machine.has_joined).map(|(name, _)| name)
    }

    /// How many it can start towards its `min`.
    pub fn below_min(&self) -> usize {
        self.config().min.saturating_sub(self.wanted().count()).min(self.room())
    }

    /// For the broker's plan, as if it had started those below its `min`.
    pub fn offer(&self) -> pb::MachineGroup {
        let (mut offer, more) = (pb::MachineGroup::default(), self.below_min());
        (offer.template, offer.cost) = (Some(self.template.node.clone()), self.config().cost);
        (offer.max_new, offer.usable) = ((self.room() - more) as u32, self.config().max > 0);
        offer.machines = self
            .wanted()
            .cloned()
            .chain((0..more).map(|at| format!("{}-new{at}", self.config().name)))
            .collect();
        offer
    }

    pub async fn start(&mut self, client: &Client, count: usize, why: &str) -> anyhow::Result<()> {
        for _ in 0..count.min(self.room()) {
            let Some((name, record)) = self.record(client, None).await? else { break };
            info!("starting {name}: {why}");
            self.machines.insert(name.clone(), Machine::new(Phase::Up, Instant::now(), Some(record.id)));
            self.run(name, true);
        }
        Ok(())
    }

    /// The idle ones that are not to be `kept`, down to its `min`.
    pub fn spare(&self, kept: &HashSet<String>) -> Vec<String> {
        let above_min = self.wanted().count().saturating_sub(self.config().min);
        self.idle.iter().filter(|&name| !kept.contains(name)).take(above_min).cloned().collect()
    }

    /// The drain's answer says whether the node is empty, and no grant can follow it.
    pub async fn retire(&mut self, client: &Client, name: String) -> anyhow::Result<()> {
        let is_empty = client.drain(&name, DRAIN_REASON).await?.allocations == 0;
        let why = format!("it has been idle for {}", format_duration(self.config().times.idle_after));
        self.take(
            client,
            name,
            if is_empty { Action::Stop { why, is_failure: false } } else { Action::Undrain },
        )
        .await
    }

    /// Until the commands that have begun have ended.
    pub async fn finish(self) {
        self.commands.join_all().await;
    }
}
