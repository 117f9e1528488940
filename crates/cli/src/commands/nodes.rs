//! `allot nodes`: each node's state, and what it has free.

mod detail;

use allotment_client::{NodeFilter, pb};
use allotment_slurm::text::hostlist;
use allotment_supervisor::confinement::Enforced;

use super::watch::history;
use crate::{
    args::{connect::ClientArgs, flags, words},
    print::{hint, human, json, output, table},
};

const EXAMPLES: &str = "\
Amounts read FREE/TOTAL, and a CPU is a hardware thread. A column with nothing in it is left out.
With a NAME, it shows that node in full, with its history, also if it was removed.

Examples:
  allot nodes
  allot nodes --state suspect
  allot nodes --select 'zone=a and not spot' --labels
  allot nodes gpu-01
  allot nodes gpu-01 --history 100 --json";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Show this node in full
    #[arg(value_name = "NAME", value_parser = flags::text, id = history::SUBJECT)]
    #[arg(conflicts_with_all = ["names", "select", "state"])]
    node: Option<String>,

    #[command(flatten)]
    history: history::Args,

    /// List only this node; repeat for any of several
    #[arg(long = "node", value_name = "NAME", value_parser = flags::text)]
    names: Vec<String>,

    /// Only nodes whose labels match, such as 'zone=a and not spot'; repeat for all of several
    #[arg(long, value_name = "SELECTOR", value_parser = flags::selector)]
    select: Vec<String>,

    /// Only nodes in this state
    #[arg(long, value_parser = words::parser::<pb::NodeState>(), ignore_case = true)]
    state: Option<pb::NodeState>,

    /// Show each node's labels too
    #[arg(long)]
    labels: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    if let Some(name) = &args.node {
        return detail::show(name, &args.history, &args.connection).await;
    }
    let client = args.connection.client();
    let filter = NodeFilter::new()
        .selector(flags::combined_selector(args.select, &args.names))
        .state(args.state.unwrap_or_default());
    let mut nodes = client.nodes(&filter).await?;
    // A name that is not listed either fails the filters or is a mistake.
    for name in args.names.iter().filter(|&name| nodes.iter().all(|node| node.name != *name)) {
        client.node(name).await?;
    }

    if args.connection.json {
        json::print(&nodes)?;
    } else if !nodes.is_empty() {
        nodes.sort_by(|one, other| hostlist::key(&one.name).cmp(&hostlist::key(&other.name)));
        output::print_line(table::named_columns(nodes.iter().map(|node| row(node, args.labels))))?;
    } else if filter == NodeFilter::new() {
        let agent = hint::command("agent", &args.connection.brokers);
        output::note(format_args!("There are no nodes. Add one by running this on it: {agent}"));
    } else {
        output::note("No node passes the filters.");
    }
    Ok(())
}

fn row(node: &pb::Node, labels: bool) -> Vec<(String, String)> {
    let capacity = node.capacity.clone().unwrap_or_default();
    let free = node.available.clone().unwrap_or_default();
    let amounts = human::portions(&free, free.gpu_millis, &capacity, |free, total| format!("{free}/{total}"));
    let resources = capacity
        .resources
        .iter()
        .map(|(name, total)| format!("{name}={}/{total}", free.resources.get(name).unwrap_or(&0)));
    let mut cells = vec![
        ("name".into(), node.name.clone()),
        ("state".into(), human::node_state(node)),
        ("grants".into(), node.allocations.to_string()),
    ];
    cells.extend(amounts.map(|(flag, text)| (format!("free {flag}"), text)));
    cells.extend([
        ("free resources".into(), human::join(", ", resources)),
        ("enforces".into(), Enforced::describe(&node.labels)),
        ("labels".into(), human::when(labels, &human::pairs(&node.labels))),
        ("notes".into(), notes(node, &free)),
    ]);
    cells
}

pub(super) fn notes(node: &pb::Node, free: &pb::ResourceAvailable) -> String {
    let labelled = |label: &str, text: String| human::when(!text.is_empty(), &format!("{label}: {text}"));
    let unhealthy = node.gpus.iter().filter(|gpu| gpu.unhealthy).map(|gpu| gpu.id.clone());
    let missing = free.gpus.iter().filter(|gpu| gpu.missing).map(|gpu| gpu.id.clone());
    let renamed = free.gpus.iter().filter(|gpu| gpu.millis == 0 && gpu.slots_taken == 0 && !gpu.missing);
    let lacks_nvml = node.labels.get("gpu.problem").is_some_and(|problem| problem == "nvml");
    let intruded = node.gpus.iter().flat_map(|gpu| {
        gpu.intruders.iter().map(|intruder| format!("card {} by {}", gpu.index, human::intruder(intruder)))
    });
    let notes = [
        labelled("deficit", node.deficit.as_ref().map(ToString::to_string).unwrap_or_default()),
        labelled("unhealthy GPU", human::join(", ", unhealthy)),
        labelled("missing GPU", human::join(", ", missing)),
        labelled(
            "withheld, as it may be a missing GPU",
            human::join(", ", renamed.map(|gpu| gpu.id.clone())),
        ),
        human::when(lacks_nvml, "NVML does not work, as the agent's log explains"),
        labelled("used without a grant", human::join(", ", intruded)),
        labelled("drained", node.drain_reason.clone()),
        human::when(free.held_exclusively, "held exclusively"),
        human::when(node.ephemeral, "ephemeral"),
    ];
    human::join("; ", notes)
}
