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
use crate::machine::{DRAIN_REASON, Machine, Phase, Sight, Step};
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
    ) -> Vec<(String, Step)> {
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
        // Its image may have been mended, which only a new machine can show.
        if self.machines.is_empty() && self.doubted_until.take_if(|until| *until <= now).is_some() {
            self.template = self.shell.group.template.clone();
        }
        let mut steps = Vec::new();
        for (name, machine) in &mut self.machines {
            let node = nodes.get(name);
            if let Some(node) = node.filter(|_| !machine.has_joined) {
                info!("{name} has joined");
                (self.failures, self.rests_until) = (0, None);
                if let Some(lacks) = self.template.learn(node) {
                    self.doubted_until = Some(now + times.backoff * (1 << MOST_DOUBLINGS));
                    warn!(
                        "{name} falls short of its group's `node` in {}; planning with what it has",
                        printable(&lacks)
                    );
                }
            }
            let listed = self.listing.as_ref().map(|(began, names)| (names.contains(name), *began));
            steps.push((name.clone(), machine.next(Sight { node, listed }, times, now)));
        }
        self.idle = steps.iter().filter(|it| it.1 == Step::Idle).map(|it| it.0.clone()).collect();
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

    pub async fn take(&mut self, client: &Client, name: String, step: Step) -> anyhow::Result<()> {
        match step {
            Step::Stop { why, is_failure } => {
                info!("stopping {name}: {why}");
                if is_failure {
                    self.back_off(Instant::now());
                }
                self.run(name, false);
            }
            Step::Undrain => {
                info!("keeping {name}: it got work just before it was drained");
                client.undrain(&name).await?;
            }
            Step::Forget => {
                match client.force_remove_node(&name).await {
                    Ok(_) | Err(Error::UnknownNode(_)) => info!("{name} is gone"),
                    Err(error) => return Err(error.into()),
                }
                if let Some(record) = self.machines.remove(&name).and_then(|machine| machine.record) {
                    client.release(&record).await?;
                }
            }
            Step::Wait | Step::Idle => {
                // One past the `most` gets no record, and counts all the same.
                let recorded = self.machines.get(&name).is_none_or(|machine| machine.record.is_some());
                if !recorded
                    && self.machines.values().filter(|it| it.record.is_some()).count() < self.config().most
                {
                    let (_, record) = records::add(client, &self.config().name, Some(&name)).await?;
                    self.machines.entry(name).and_modify(|machine| machine.record = Some(record.id));
                }
            }
        }
        Ok(())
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
            () if self.rests_until.is_some_and(|until| Instant::now() < until) => {
                Some(format!("{name} rests after a failure"))
            }
            () if self.machines.len() >= self.config().most => Some(format!("{name} is at its most")),
            () => None,
        }
    }

    pub fn is_doubted(&self) -> bool {
        self.doubted_until.is_some()
    }

    fn room(&self) -> usize {
        if self.obstacle().is_some() { 0 } else { self.config().most - self.machines.len() }
    }

    fn wanted(&self) -> impl Iterator<Item = &String> {
        self.machines.iter().filter(|(_, machine)| machine.is_wanted()).map(|(name, _)| name)
    }

    pub fn booting(&self) -> impl Iterator<Item = &String> {
        self.machines.iter().filter(|(_, machine)| !machine.has_joined).map(|(name, _)| name)
    }

    /// How many it can start towards its `least`.
    pub fn below_least(&self) -> usize {
        self.config().least.saturating_sub(self.wanted().count()).min(self.room())
    }

    /// For the broker's plan, as if it had started those below its `least`.
    pub fn offer(&self) -> pb::MachineGroup {
        let (mut offer, more) = (pb::MachineGroup::default(), self.below_least());
        (offer.template, offer.cost) = (Some(self.template.node.clone()), self.config().cost);
        (offer.room, offer.usable) = ((self.room() - more) as u32, self.config().most > 0);
        offer.machines = self
            .wanted()
            .cloned()
            .chain((0..more).map(|at| format!("{}-new{at}", self.config().name)))
            .collect();
        offer
    }

    pub async fn start(&mut self, client: &Client, count: usize, why: &str) -> anyhow::Result<()> {
        for _ in 0..count.min(self.room()) {
            let (name, record) = match records::add(client, &self.config().name, None).await {
                // The other groups go on.
                Err(error) if error.is::<Rejected>() => {
                    warn!("the broker refuses to record another machine of {}: {error}", self.config().name);
                    self.back_off(Instant::now());
                    break;
                }
                added => added?,
            };
            info!("starting {name}: {why}");
            self.machines.insert(name.clone(), Machine::new(Phase::Up, Instant::now(), Some(record.id)));
            self.run(name, true);
        }
        Ok(())
    }

    /// The idle ones that are not to be `kept`, down to its `least`.
    pub fn spare(&self, kept: &HashSet<String>) -> Vec<String> {
        let above_least = self.wanted().count().saturating_sub(self.config().least);
        self.idle.iter().filter(|&name| !kept.contains(name)).take(above_least).cloned().collect()
    }

    /// The drain's answer says whether the node is empty, and no grant can follow it.
    pub async fn retire(&mut self, client: &Client, name: String) -> anyhow::Result<()> {
        let is_empty = client.drain(&name, DRAIN_REASON).await?.allocations == 0;
        let why = format!("it has been idle for {}", format_duration(self.config().times.idle_after));
        self.take(client, name, if is_empty { Step::Stop { why, is_failure: false } } else { Step::Undrain })
            .await
    }

    /// Until the commands that have begun have ended.
    pub async fn finish(self) {
        self.commands.join_all().await;
    }
}
