//! The round: look at the cluster, tend each group's machines, and ask the broker what to start.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use allotment_client::{Client, Error, Filter, NodeFilter, pb};
use allotment_resources::text::printable;
use anyhow::ensure;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::config::{Config, group_of};
use crate::group::Group;
use crate::machine::Action;
use crate::records;
use crate::shell::Shell;

/// In one selector, which holds 64 KiB.
const NAMES_AT_ONCE: usize = 500;

/// What a round would do, and why.
#[derive(Debug, Clone, PartialEq)]
pub enum Intent {
    Start {
        group: String,
        count: usize,
        why: String,
    },
    Stop {
        machine: String,
        why: String,
    },
    /// Some of the demand gets no machine.
    Leave {
        why: String,
    },
}

struct Scaler<'a> {
    client: &'a Client,
    groups: Vec<Group>,
    /// Why demand was left in the last round, so that each reason is logged once.
    said: HashSet<String>,
    /// The recorded machines of groups that the file lacks.
    strays: HashSet<String>,
}

impl<'a> Scaler<'a> {
    fn new(client: &'a Client, config: &Config) -> Self {
        let names = Vec::from_iter(config.groups.iter().map(|group| group.name.clone()));
        let shell = |group: &_| Shell {
            group: Clone::clone(group),
            brokers: client.brokers().to_string(),
            names: names.clone(),
        };
        let groups = config.groups.iter().map(|group| Group::new(shell(group), config.period)).collect();
        Self { client, groups, said: HashSet::new(), strays: HashSet::new() }
    }

    /// Those of these machines that are registered.
    async fn nodes(&self, names: &[String]) -> anyhow::Result<HashMap<String, pb::Node>> {
        let mut nodes = HashMap::new();
        for some in names.chunks(NAMES_AT_ONCE) {
            let filter = NodeFilter::new().selector(format!("name in ({})", some.join(", ")));
            nodes.extend(self.client.nodes(&filter).await?.into_iter().map(|node| (node.name.clone(), node)));
        }
        Ok(nodes)
    }

    /// With each group's position.
    async fn look(&mut self) -> anyhow::Result<Vec<(usize, String, Action)>> {
        let mut records = records::all(self.client).await?;
        let strays = records
            .keys()
            .filter(|name| !self.groups.iter().any(|it| group_of(name) == Some(&it.config().name)));
        for name in strays.filter(|&name| self.strays.insert(name.clone())) {
            warn!(
                "{} is of a group that the file lacks; put that back with max = 0 to have it stopped",
                printable(name)
            );
        }
        records.retain(|name, _| !self.strays.contains(name));
        let mut steps = Vec::new();
        let names = Vec::from_iter(
            self.groups
                .iter_mut()
                .flat_map(Group::names)
                .chain(records.keys().cloned())
                .collect::<HashSet<_>>(),
        );
        let nodes = self.nodes(&names).await?;
        for (at, group) in self.groups.iter_mut().enumerate() {
            steps.extend(group.look(&records, &nodes).into_iter().map(|(name, step)| (at, name, step)));
        }
        Ok(steps)
    }

    /// With the machines that must stay, idle or not.
    async fn plan(&self, will_act: bool) -> anyhow::Result<(Vec<Intent>, HashSet<String>)> {
        let mut call = pb::PlanMachinesRequest::default();
        (call.groups, call.will_start) = (self.groups.iter().map(Group::offer).collect(), will_act);
        let plan = self.client.plan_machines(&call).await?;
        let below_min = self.groups.iter().filter(|group| group.below_min() > 0).map(|group| Intent::Start {
            group: group.config().name.clone(),
            count: group.below_min(),
            why: format!("its group keeps at least {}", group.config().min),
        });
        let mut intents = Vec::from_iter(below_min);
        for planned in plan.demand {
            let demand = planned.demand.unwrap_or_default();
            let shape = printable(&demand.shape.unwrap_or_default().to_string()).into_owned();
            let why = format!("{} waiting for {shape}", demand.count);
            let start = |(group, count): (&String, &u32)| Intent::Start {
                group: group.clone(),
                count: *count as usize,
                why: why.clone(),
            };
            intents.extend(planned.start.iter().map(start));
            if planned.unserved > 0 && planned.start.is_empty() {
                let able = self.groups.iter().filter(|group| planned.groups.contains(&group.config().name));
                let cause = match Vec::from_iter(able.filter_map(Group::obstacle)) {
                    _ if planned.groups.is_empty() => {
                        let doubted = self.groups.iter().filter(|group| group.is_doubted());
                        let short = doubted
                            .map(|it| format!("; the last of {} had less than its `node`", it.config().name));
                        format!("no group's machines could serve it{}", String::from_iter(short))
                    }
                    obstacles if obstacles.is_empty() => {
                        "the machines that may be started would not be enough".to_owned()
                    }
                    obstacles => obstacles.join(", and "),
                };
                intents.push(Intent::Leave { why: format!("no machine for {shape}: {cause}") });
            }
        }
        let bookings = self.client.bookings(&Filter::new()).await?.into_iter().filter(|it| !it.drain);
        let booked = bookings.flat_map(|it: pb::Booking| it.placements).map(|it| it.node);
        Ok((intents, plan.needed.into_iter().chain(booked).collect()))
    }

    async fn round(&mut self) -> anyhow::Result<()> {
        let client = self.client;
        for (at, name, step) in self.look().await? {
            self.groups[at].take(client, name, step).await?;
        }
        let (intents, kept) = self.plan(true).await?;
        // One that has joined since the look may show that its group's machines are of no use for this.
        let booting = Vec::from_iter(self.groups.iter().flat_map(Group::booting).cloned());
        if !self.nodes(&booting).await?.is_empty() {
            return Ok(());
        }
        let leaves = |why: &String| intents.contains(&Intent::Leave { why: why.clone() });
        self.said.retain(leaves);
        for intent in intents {
            match intent {
                Intent::Start { group, count, why } => {
                    for group in self.groups.iter_mut().filter(|it| it.config().name == group) {
                        group.start(client, count, &why).await?;
                    }
                }
                Intent::Leave { why } if self.said.insert(why.clone()) => info!("{why}"),
                _ => {}
            }
        }
        for group in &mut self.groups {
            for name in group.spare(&kept) {
                group.retire(client, name).await?;
            }
        }
        Ok(())
    }

    /// Returns at `shutdown`, or with an error that time will not mend.
    async fn lead(&mut self, period: Duration, shutdown: &CancellationToken) -> anyhow::Result<()> {
        for group in &self.groups {
            records::set_max(self.client, group.config()).await?;
        }
        // From here on, the broker accepts work for these machines.
        self.plan(true).await?;
        info!(
            "scaling {}",
            Vec::from_iter(self.groups.iter().map(|it| it.config().name.as_str())).join(", ")
        );
        // Or else the first round might take a dearer group, only because its listing came first.
        _ = timeout(
            period.max(Duration::from_secs(5)),
            join_all(self.groups.iter_mut().map(Group::has_listed)),
        )
        .await;
        while !shutdown.is_cancelled() {
            self.round().await.or_else(log_unless_fatal)?;
            shutdown.run_until_cancelled(sleep(period)).await;
        }
        Ok(())
    }
}

/// Logs an error after which it can go on.
fn log_unless_fatal(error: anyhow::Error) -> anyhow::Result<()> {
    match error.downcast_ref() {
        Some(
            Error::Unauthenticated(_)
            | Error::PermissionDenied(_)
            | Error::Untrusted { .. }
            | Error::Invalid(_),
        ) => Err(error),
        _ => {
            warn!("{}; trying again", printable(&format!("{error:#}")));
            Ok(())
        }
    }
}

/// Scales until `shutdown`, whenever no other autoscaler does. Machines stay as they are when it returns.
pub async fn run(client: &Client, config: &Config, shutdown: CancellationToken) -> anyhow::Result<()> {
    let mut has_told = false;
    while let Some(lock) = shutdown.run_until_cancelled(records::lock(client)).await {
        match lock {
            Ok(Some(lock)) => {
                let mut scaler = Scaler::new(client, config);
                let led = tokio::select! {
                    biased;
                    stop = lock.stopped() => Err(anyhow::anyhow!("the lock is lost, as {stop}")),
                    led = scaler.lead(config.period, &shutdown) => led,
                };
                // A command that is cut off could leave half a machine.
                join_all(scaler.groups.into_iter().map(Group::finish)).await;
                has_told = false;
                led.or_else(log_unless_fatal)?;
            }
            Ok(None) if !std::mem::replace(&mut has_told, true) => {
                info!("another autoscaler is at work, so this one stands by")
            }
            Ok(None) => {}
            Err(error) => log_unless_fatal(error)?,
        }
        shutdown.run_until_cancelled(sleep(config.period)).await;
    }
    Ok(())
}

/// What one round would do. It runs each `list`, and changes nothing.
pub async fn dry_run(client: &Client, config: &Config) -> anyhow::Result<Vec<Intent>> {
    let mut scaler = Scaler::new(client, config);
    let listed = join_all(scaler.groups.iter_mut().map(Group::has_listed)).await;
    ensure!(listed.into_iter().all(|has_listed| has_listed), "a group cannot be listed");
    let stop = |(_, machine, step)| {
        if let Action::Stop { why, .. } = step { Some(Intent::Stop { machine, why }) } else { None }
    };
    let stops = Vec::from_iter(scaler.look().await?.into_iter().filter_map(stop));
    Ok([stops, scaler.plan(false).await?.0].concat())
}
