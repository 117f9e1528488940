//! Shows that the auditor can fail, by making the ledger act as if it had small bugs.

use std::sync::Arc;

use allotment_ledger::{PlacementChange, Time};
use allotment_resources::{Amount, Demand, Layout, Need, Part, ResourceRequest};

use super::{Command, Coverage, Fault, Shape, run};

fn with_request(command: &Command, change: impl Fn(&mut ResourceRequest)) -> Option<Command> {
    let Command::Request { request, dry_run } = command else { return None };
    let mut request = request.clone();
    change(&mut request.request);
    Some(Command::Request { request, dry_run: *dry_run })
}

fn with_demand(command: &Command, change: fn(&mut Demand)) -> Option<Command> {
    with_request(command, |request| {
        if let Need::Node(demand) = &mut request.need {
            change(demand)
        }
    })
}

fn with_parts(command: &Command, change: fn(&mut Part)) -> Option<Command> {
    with_request(command, |request| {
        if let Need::Parts(set) = &mut request.need {
            set.parts.iter_mut().for_each(change);
        }
    })
}

fn with_changes(command: &Command, change: fn(&mut PlacementChange)) -> Option<Command> {
    let Command::Resize(id, resize) = command else { return None };
    let mut resize = resize.clone();
    resize.placements.iter_mut().for_each(change);
    Some(Command::Resize(*id, resize))
}

fn swap(part: &mut Part, from: Layout, to: Layout) {
    if part.layout == from {
        part.layout = to;
    }
}

#[test]
fn the_auditor_notices_each_fault() {
    let faults: [(&str, Fault); 15] = [
        ("a byte too few is taken", |command| {
            with_demand(command, |demand| demand.amounts[Amount::Memory] &= !1)
        }),
        ("selectors are ignored", |command| with_demand(command, |demand| demand.selector = None)),
        ("preferences are ignored", |command| {
            with_demand(command, |demand| demand.preferred_nodes = [].into())
        }),
        ("slow nodes are overlooked", |command| with_demand(command, |demand| demand.min_performance.0 *= 2)),
        ("packed gangs are spread", |command| {
            with_parts(command, |part| swap(part, Layout::Pack, Layout::Spread))
        }),
        ("spread gangs are packed", |command| {
            with_parts(command, |part| swap(part, Layout::Spread, Layout::Pack))
        }),
        ("gangs cross labels", |command| with_parts(command, |part| part.within = None)),
        ("a resize keeps its memory", |command| {
            with_changes(command, |change| change.amounts[Amount::Memory] = None)
        }),
        ("pools are left out", |command| with_request(command, |request| request.pools = Default::default())),
        ("companions get no volume", |command| {
            with_request(command, |request| {
                request.rules.iter_mut().for_each(|rule| Arc::make_mut(rule).volume_size_in_gb = 0)
            })
        }),
        ("verdicts are dropped", |command| {
            matches!(command, Command::Judge { .. }).then_some(Command::Snapshot)
        }),
        ("an idle alert never clears", |command| {
            matches!(command, Command::SetIdle(_, false)).then_some(Command::Snapshot)
        }),
        ("a restart gives no grace", |command| {
            matches!(command, Command::Restart { .. }).then_some(Command::Snapshot)
        }),
        ("nothing runs out", |command| matches!(command, Command::Tick).then_some(Command::Snapshot)),
        ("time runs ahead", |command| match *command {
            Command::Advance { to, unix_ms } => Some(Command::Advance { to: Time(to.0 + 1), unix_ms }),
            _ => None,
        }),
    ];
    let shape = Shape { nodes: 6, steps: 400, inspect_every: 50 };
    for (name, fault) in faults {
        assert!(
            (1..=20).any(|seed| run(seed, &shape, &mut Coverage::default(), fault).is_err()),
            "unnoticed: {name}"
        );
    }
}
