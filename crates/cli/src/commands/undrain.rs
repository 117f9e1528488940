//! `allot undrain`: let a node, or many, get grants again.

use allotment_client::{
    Error, NodeFilter,
    pb::{self, NodeState},
};
use allotment_ledger::RESTORED;
use allotment_resources::text::printable;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{
    args::{connect::ClientArgs, flags, words::Word},
    print::{human, json, output},
};

const EXAMPLES: &str = "\
Examples:
  allot undrain gpu-01
  allot undrain --restored                    # after `allot restore`; other drains stand
  allot undrain --restored --select zone=a
  allot undrain --all";

/// Calls in flight share a sync of the journal, so a large cluster takes seconds.
const IN_FLIGHT: usize = 64;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("which").required(true))]
pub struct Args {
    /// The node's name
    #[arg(value_parser = flags::text, group = "which")]
    node: Option<String>,

    /// Every node and pool that a restore drained
    #[arg(long, group = "which")]
    restored: bool,

    /// Every drained node and pool, whatever its reason
    #[arg(long, group = "which")]
    all: bool,

    /// Of those, only nodes whose labels match, and no pools; repeat for all of several
    #[arg(long, value_name = "SELECTOR", value_parser = flags::selector, conflicts_with = "node")]
    select: Vec<String>,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    match &args.node {
        Some(name) => one(name, &args.connection).await,
        None => many(args).await,
    }
}

async fn one(name: &str, connection: &ClientArgs) -> anyhow::Result<()> {
    let node = connection.client().undrain(name).await?;
    let name = printable(&node.name);
    match node.state() {
        _ if connection.json => json::print(&node),
        NodeState::Ready => output::print_line(format_args!("{name} is undrained, and takes grants")),
        state => output::print_line(format_args!(
            "{name} is undrained but {}, so it takes grants once its agent is heard",
            state.word_or_unknown()
        )),
    }
}

async fn many(Args { all, select, connection, .. }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    let pools = if select.is_empty() { client.pools().await? } else { Vec::new() };
    let pools: Vec<_> = pools.into_iter().filter(|pool| pool.drained).collect();
    for pool in &pools {
        client.set_pool(&pool.name, pool.capacity.unsigned_abs()).await?;
    }
    let nodes = client.nodes(&NodeFilter::new().selector(flags::combined_selector(select, &[]))).await?;
    let (chosen, left): (Vec<_>, Vec<_>) =
        nodes.iter().filter(|node| node.drained).partition(|node| all || node.drain_reason == RESTORED);
    let calls = stream::iter(chosen).map(async |node| match client.undrain(&node.name).await {
        // It has left since the listing.
        Err(Error::UnknownNode(_)) => Ok(None),
        result => result.map(Some),
    });
    let undrained: Vec<Option<pb::Node>> = calls.buffered(IN_FLIGHT).try_collect().await?;
    let undrained: Vec<_> = undrained.into_iter().flatten().collect();
    if connection.json {
        return json::print(&undrained);
    }
    let left = human::when(!left.is_empty(), &format!("; left {} drained for other reasons", left.len()));
    let pools = human::when(!pools.is_empty(), &format!(" and {}", human::plural(pools.len(), "pool")));
    output::print_line(format_args!("Undrained {}{pools}{left}", human::plural(undrained.len(), "node")))
}
