//! The rules at the edges, one named example each, on a ledger with the default settings and virtual time.

mod companions;
mod gangs;
mod gpus;
mod grants;
mod intruders;
mod leases;
mod nodes;
mod queue;
mod resizes;
mod restores;
mod verdicts;

use std::ops::{Deref, DerefMut};
use std::{sync::Arc, time::Duration};

use allotment_ledger::*;
use allotment_resources::Amount::{Cpu, Memory, Scratch};
use allotment_resources::*;

use crate::keyed::Keyed;

/// A ledger with helpers that play launchers, agents and the clock.
struct Rig {
    ledger: Ledger,
    settings: Settings,
    /// The nodes whose agents send no heartbeats.
    silent: Vec<Name>,
}

impl Rig {
    fn new(nodes: impl IntoIterator<Item = NodeCapacity>) -> Self {
        Self::with(Settings::default(), nodes)
    }

    fn with(settings: Settings, nodes: impl IntoIterator<Item = NodeCapacity>) -> Self {
        let mut ledger = Ledger::new(7 << 40, settings.clone());
        nodes.into_iter().for_each(|node| ledger.report(report(node)).unwrap());
        Self { ledger, settings, silent: Vec::new() }
    }

    fn ask(&mut self, request: impl Into<Keyed>, dry_run: bool) -> Result<Decision, Error> {
        let request: Keyed = request.into();
        self.request(&request, &request.request_key(), dry_run)
    }

    #[track_caller]
    fn grant(&mut self, request: impl Into<Keyed>) -> Arc<Allocation> {
        match self.ask(request, false) {
            Ok(Decision::Granted(allocation)) => allocation,
            other => panic!("not granted: {other:?}"),
        }
    }

    #[track_caller]
    fn reject(&mut self, request: impl Into<Keyed>) -> Rejection {
        match self.ask(request, false) {
            Ok(Decision::Rejected(rejection)) => *rejection,
            other => panic!("not rejected: {other:?}"),
        }
    }

    /// Lets time pass, waking the ledger whenever it asks to be woken.
    fn wait(&mut self, seconds: u64) {
        let end = self.now() + secs(seconds);
        while let Some(next) = self.next_tick().filter(|&next| next <= end) {
            self.advance(next, 0);
            let now = self.now();
            self.ledger.tick(|name| (!self.silent.contains(name)).then_some(now));
        }
        self.advance(end, 0);
    }

    /// Comes back with nothing but a snapshot.
    fn restart(&mut self) {
        self.ledger = restored(self.view(), &self.settings);
        self.resume();
    }

    fn state(&self, node: &str) -> Option<NodeState> {
        self.node(node).map(|node| node.record.state)
    }

    fn free_cores(&self, node: &str) -> u64 {
        self.node(node).unwrap().available.free(Cpu) / 1000
    }

    fn is_live(&self, allocation: &Allocation) -> bool {
        self.allocation(allocation.id).is_some()
    }

    fn alerts(&self, allocation: &Allocation) -> Vec<AlertKind> {
        self.allocation(allocation.id).unwrap().details.alerts.iter().map(|alert| alert.kind).collect()
    }

    /// Why allocations have ended since the last call.
    fn endings(&mut self) -> Vec<EndReason> {
        let reason = |event: Event| match event.change {
            Change::Allocation(AllocationChange::Ended(reason), _) => Some(reason),
            _ => None,
        };
        self.take_events().into_iter().filter_map(reason).collect()
    }
}

impl Deref for Rig {
    type Target = Ledger;

    fn deref(&self) -> &Ledger {
        &self.ledger
    }
}

impl DerefMut for Rig {
    fn deref_mut(&mut self) -> &mut Ledger {
        &mut self.ledger
    }
}

/// From its snapshot alone.
fn restored(view: View, settings: &Settings) -> Ledger {
    let mut replay = Replay::new(view.id, settings.clone());
    view.snapshot().for_each(|piece| replay.restore(DecodedPiece::decode(&piece).unwrap()).unwrap());
    replay.finish().unwrap()
}

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn node(name: &str, cores: u64) -> NodeCapacity {
    let performance = Performance::REFERENCE;
    NodeCapacity {
        name: name.into(),
        address: name.into(),
        amounts: Amounts::default().with(Cpu, cores * 1000),
        performance,
        ..NodeCapacity::default()
    }
}

fn having(amount: Amount, units: u64, node: NodeCapacity) -> NodeCapacity {
    NodeCapacity { amounts: node.amounts.with(amount, units), ..node }
}

/// With so many GiB, or the like, of every amount but CPU.
fn having_each(count: u64, node: NodeCapacity) -> NodeCapacity {
    NodeCapacity { amounts: Amounts::from_fn(|_| count << 30).with(Cpu, node.amounts[Cpu]), ..node }
}

fn agent(id: &str, boot_id: &str, host: &str) -> AgentIdentity {
    AgentIdentity { id: id.into(), boot_id: boot_id.into(), host: host.into(), pid_namespace: 0 }
}

fn report(capacity: NodeCapacity) -> NodeReport {
    NodeReport { agent: agent("id-1", "boot-1", "host-1"), capacity: Arc::new(capacity), ephemeral: false }
}

fn asking(demand: Demand) -> ResourceRequest {
    ResourceRequest { need: Need::Node(demand), ..ResourceRequest::default() }
}

fn cores(cores: u64) -> ResourceRequest {
    asking(Demand::of(Amounts::default().with(Cpu, cores * 1000)))
}

fn keyed(key: &str) -> Keyed {
    Keyed { key: key.into(), ..cores(1).of("default").into() }
}

fn with_cores(cores: u64) -> PlacementChange {
    PlacementChange {
        amounts: Amounts::default().with(Cpu, Some(cores * 1000)),
        ..PlacementChange::default()
    }
}

fn leased(seconds: u64) -> ResourceRequest {
    cores(1).with(|it| it.terms_mut().ttl = Some(secs(seconds)))
}

fn rule(name: &str, image: &str) -> ProfilerRuleConfiguration {
    ProfilerRuleConfiguration {
        rule_configuration_name: name.into(),
        rule_evaluator_image: image.into(),
        ..ProfilerRuleConfiguration::default()
    }
}

fn with_rules(
    request: ResourceRequest,
    rules: impl IntoIterator<Item = ProfilerRuleConfiguration>,
) -> ResourceRequest {
    ResourceRequest { rules: rules.into_iter().map(Arc::new).collect(), ..request }
}

/// So many processes, each of which needs what `request` does.
fn gang_of(processes: u64, request: ResourceRequest) -> ResourceRequest {
    let Need::Node(demand) = request.need.clone() else { panic!("it is not for one node") };
    let parts = Parts { parts: vec![Part { processes, ..demand.into() }], within: None };
    ResourceRequest { need: Need::Parts(Box::new(parts)), ..request }
}

/// The terms of a request, one after another.
trait Builder: Sized {
    fn with(self, change: impl FnOnce(&mut ResourceRequest)) -> Self;

    fn lasting(self, seconds: u64) -> Self {
        self.with(|it| it.terms_mut().walltime = Some(secs(seconds)))
    }

    fn of(self, tenant: &str) -> Self {
        self.with(|it| it.terms_mut().tenant = tenant.into())
    }

    fn at(self, priority: i32) -> Self {
        self.with(|it| it.terms_mut().priority = priority)
    }

    fn leased(self) -> Self {
        self.with(|it| it.terms_mut().ttl = Some(secs(60)))
    }

    fn preemptible(self) -> Self {
        self.leased().with(|it| it.terms_mut().preemptible = true)
    }

    fn demand(self, change: impl FnMut(&mut Demand)) -> Self {
        self.with(|it| it.need.demands_mut().for_each(change))
    }

    fn needing(self, amount: Amount, units: u64) -> Self {
        self.demand(|it| it.amounts[amount] = units)
    }

    fn up_to(self, cores: u64) -> Self {
        self.demand(|it| it.more_cpu = cores * 1000 - it.amounts[Cpu])
    }

    fn on(self, node: &str) -> Self {
        self.demand(|it| it.selector = Some(Selector::In("name".into(), [node.into()].into())))
    }

    fn whole(self) -> Self {
        self.demand(|it| it.exclusive = true)
    }
}

impl Builder for ResourceRequest {
    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}
