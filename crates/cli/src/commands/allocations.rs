//! `allot allocations`: the live allocations, or the ended ones.

mod detail;
mod ended;

use allotment_client::{Filter, pb};
use allotment_resources::text::printable;

use super::watch::history;
use crate::{
    args::{
        connect::ClientArgs,
        flags::{self, FilterArgs},
        words::Word,
    },
    print::{hint, human, json, output, table, verdicts},
};

const EXAMPLES: &str = "\
The oldest comes first. An allocation on several nodes has a line with its totals, and then one for
each node. USED is what the agents last measured. A column with nothing in it is left out.
With an ID, it shows that allocation in full, with its history, also if it has ended.

Examples:
  allot allocations
  allot allocations --node gpu-01 --user ada
  allot allocations --tag job=build-17 --json
  allot allocations --ended --user ada
  allot allocations 3fa9c1-42";

/// A shorter pause is not worth a note.
const IDLE_STEP_MS: i64 = 10_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Show this allocation in full
    #[arg(value_name = "ID", value_parser = flags::text, id = history::SUBJECT)]
    #[arg(conflicts_with_all = ["quiet", "node", "id", "OwnerArgs"])]
    allocation: Option<String>,

    #[command(flatten)]
    history: history::Args,

    /// List those that have ended, as far back as the broker's history goes: the newest 50, or this many
    #[arg(long, value_name = "N", num_args = 0..=1, require_equals = true, default_missing_value = "50", conflicts_with = history::SUBJECT)]
    ended: Option<u16>,

    /// Print only the ids
    #[arg(long, short, conflicts_with = "json")]
    quiet: bool,

    #[command(flatten)]
    filter: FilterArgs,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(id) = &args.allocation {
        return detail::show(id, &args.history, &args.connection).await;
    }
    let filter = args.filter.into_filter()?;
    if let Some(most) = args.ended {
        return ended::list(filter, most.into(), args.quiet, &args.connection).await;
    }
    let allocations = args.connection.client().allocations(&filter).await?;
    if args.connection.json {
        json::print(&allocations)?;
    } else if args.quiet {
        allocations.iter().try_for_each(|allocation| output::print_line(printable(&allocation.id)))?;
    } else if !allocations.is_empty() {
        output::print_line(listing(&allocations))?;
    } else if filter == Filter::new() {
        let request = hint::command("request --cpus 1", &args.connection.brokers);
        output::note(format_args!("There are no live allocations. Ask for one with: {request}"));
    } else {
        output::note("No live allocation passes the filters.");
    }
    Ok(())
}

pub(super) fn listing(allocations: &[pb::Allocation]) -> String {
    table::named_columns(allocations.iter().flat_map(rows))
}

type Row = Vec<(&'static str, String)>;

fn rows(allocation: &pb::Allocation) -> Vec<Row> {
    let placements = &allocation.placements;
    let several = placements.len() > 1;
    let nodes = if several {
        human::plural(human::nodes(allocation).len(), "node")
    } else {
        human::nodes_of(allocation)
    };
    let exclusive = placements.iter().any(|placement| placement.exclusive);
    let notes = [
        human::when(exclusive, "exclusive"),
        human::standing(allocation),
        human::troubles(allocation),
        waste(allocation),
    ];
    let terms = vec![
        ("pools", human::pairs(&allocation.pools)),
        ("tenant", allocation.tenant.clone()),
        ("user", allocation.user.clone()),
        ("granted", human::time(allocation.granted_unix_ms)),
        ("lease", allocation.ttl_ms.map(human::duration).unwrap_or_default()),
        ("walltime", allocation.walltime_ms.map(human::duration).unwrap_or_default()),
        ("cost", human::cost(allocation)),
        ("tags", human::pairs(&allocation.tags)),
        ("notes", human::join("; ", notes)),
    ];
    let (gang, parts) = (human::processes(placements) > 1, human::has_parts(allocation));
    let place =
        |id: &str, node: &str, part| vec![("id", id.to_owned()), ("node", node.to_owned()), ("part", part)];
    let mut totals = place(&allocation.id, &nodes, String::new());
    totals.extend(amounts(placements, gang, allocation.used).into_iter().chain(terms));
    let each = placements.chunks(1).filter(|_| several).map(|one| {
        let part = human::when(parts, &one[0].part.to_string());
        [place("", &one[0].node, part), amounts(one, gang, None)].concat()
    });
    std::iter::once(totals).chain(each).collect()
}

fn amounts(placements: &[pb::ResourceAllocated], gang: bool, used: Option<pb::Used>) -> Row {
    let (total, used) = (human::sum(placements), used.unwrap_or_default());
    let [cpus, memory, gpus, others @ ..] =
        human::held(&total, human::nonzero(total.gpu_millis, human::millis));
    let measured = [
        ("processes", human::when(gang, &human::processes(placements).to_string())),
        cpus,
        ("used cpus", used.cpu_millis.map(human::millis).unwrap_or_default()),
        memory,
        ("used memory", used.memory_bytes.map(human::size).unwrap_or_default()),
        gpus,
        ("used gpus", used.gpu_millis.map(human::millis).unwrap_or_default()),
        ("used gpu memory", used.gpu_memory_bytes.map(human::size).unwrap_or_default()),
    ];
    measured.into_iter().chain(others).chain([("resources", human::pairs(&total.resources))]).collect()
}

pub(super) fn waste(allocation: &pb::Allocation) -> String {
    let idle_ms = allocation.used.map_or(0, |used| used.idle_ms);
    let idle =
        human::nonzero(idle_ms - idle_ms % IDLE_STEP_MS, |ms| format!("idle for {}", human::duration(ms)));
    let findings = allocation.verdicts.iter().filter(|verdict| verdicts::is_finding(verdict));
    let findings =
        findings.map(|verdict| format!("{}: {}", verdict.name, verdict.status().word_or_unknown()));
    human::join("; ", std::iter::once(idle).chain(findings))
}
