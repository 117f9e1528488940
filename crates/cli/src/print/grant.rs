//! A grant or a rejection, as `request` and `resize` show it to people.

use allotment_client::pb;
use allotment_resources::text::printable;

use crate::print::{human, table};

pub fn rejected(rejection: &pb::Rejection) -> String {
    format!("Rejected: {}", printable(&rejection.message))
}

/// Indented lines: one for each amount on a single node, and else one for each node.
pub fn details(allocation: &pb::Allocation) -> String {
    let (nodes, mut fields) = match &allocation.placements[..] {
        [] => (String::new(), Vec::new()),
        [placement] => (String::new(), one_node(placement)),
        _ => (many_nodes(allocation), vec![("total", total(allocation))]),
    };
    fields.extend([
        ("pools", human::pairs(&allocation.pools)),
        ("lease", allocation.ttl_ms.map(human::duration).unwrap_or_default()),
        ("walltime", allocation.walltime_ms.map(human::duration).unwrap_or_default()),
        ("cost", human::cost(allocation)),
        ("terms", human::standing(allocation)),
        ("waited", human::waited(allocation)),
        ("tags", human::pairs(&allocation.tags)),
        ("rules", rules(allocation)),
        ("warning", human::troubles(allocation)),
    ]);
    format!("  {}", human::join("\n", [nodes, table::fields(&fields)]).replace('\n', "\n  "))
}

fn rules(allocation: &pb::Allocation) -> String {
    let rule = |rule: &pb::ProfilerRuleConfiguration| {
        let companion = allocation.companions.iter().find(|it| it.rule == rule.rule_configuration_name);
        let node = companion.and_then(|it| it.placement.as_ref()).map(|it| format!("on {}", it.node));
        human::with_aside(&rule.rule_configuration_name, &node.unwrap_or_default())
    };
    human::join(", ", allocation.profiler_rules.iter().map(rule))
}

fn one_node(placement: &pb::ResourceAllocated) -> Vec<(&'static str, String)> {
    let address = human::when(placement.address != placement.node, &format!("at {}", placement.address));
    let whole = human::when(placement.exclusive, "(all of it)");
    let mut fields = vec![
        ("node", human::join(" ", [placement.node.clone(), address, whole])),
        ("processes", human::when(placement.processes > 1, &placement.processes.to_string())),
    ];
    fields.extend(human::held(placement, human::join(", ", placement.gpus.iter().map(human::gpu))));
    fields.extend([("resources", human::pairs(&placement.resources)), ("image", placement.image.clone())]);
    fields
}

fn many_nodes(allocation: &pb::Allocation) -> String {
    let parts = human::has_parts(allocation);
    let row = |placement: &pb::ResourceAllocated| {
        let mut cells = vec![
            ("node", human::with_aside(&placement.node, &human::when(placement.exclusive, "all of it"))),
            ("part", human::when(parts, &placement.part.to_string())),
            ("processes", placement.processes.to_string()),
        ];
        cells.extend(human::held(placement, human::join(", ", placement.gpus.iter().map(human::card))));
        cells.extend([
            ("resources", human::pairs(&placement.resources)),
            ("image", placement.image.clone()),
            ("address", human::when(placement.address != placement.node, &placement.address)),
        ]);
        cells
    };
    table::named_columns(allocation.placements.iter().map(row))
}

fn total(allocation: &pb::Allocation) -> String {
    let placements = &allocation.placements;
    let (processes, nodes) =
        (human::processes(placements), human::plural(human::nodes(allocation).len(), "node"));
    format!("{processes} processes on {nodes}: {}", human::sum(placements))
}
