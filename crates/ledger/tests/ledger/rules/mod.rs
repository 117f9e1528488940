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
use allotment_resources::*;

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

    #[track_caller]
    fn grant(&mut self, request: &ResourceRequest) -> Arc<Allocation> {
        match self.request(request, false) {
            Ok(Decision::Granted(allocation)) => allocation,
            other => panic!("not granted: {other:?}"),
        }
    }

    #[track_caller]
    fn reject(&mut self, request: &ResourceRequest) -> Rejection {
        match self.request(request, false) {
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
        let mut ledger = Ledger::new(self.id(), self.settings.clone());
        for piece in self.view().snapshot() {
            ledger.restore(DecodedPiece::decode(&piece).unwrap()).unwrap();
        }
        ledger.resume();
        self.ledger = ledger;
    }

    fn state(&self, node: &str) -> Option<NodeState> {
        self.node(node).map(|node| node.record.state)
    }

    fn free_cores(&self, node: &str) -> u64 {
        self.node(node).unwrap().available.cpu.free().0 / 1000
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

fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn node(name: &str, cores: u64) -> NodeCapacity {
    let performance = Performance::REFERENCE;
    NodeCapacity {
        name: name.into(),
        address: name.into(),
        cpu: Millicores(cores * 1000),
        performance,
        ..NodeCapacity::default()
    }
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
    asking(Demand { cpu: CpuRange::exactly(Millicores(cores * 1000)), ..Demand::default() })
}

fn leased(seconds: u64) -> ResourceRequest {
    ResourceRequest { ttl: Some(secs(seconds)), ..cores(1) }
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
