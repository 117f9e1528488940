//! `allot remove`: forget a node.

use allotment_resources::text::printable;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{human, json::Json},
};

const EXAMPLES: &str = "\
Stop the node's agent first, or it joins again as a new node.

Examples:
  allot remove gpu-01
  allot remove gpu-01 --force                 # the machine is gone, and its work with it";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The node's name
    #[arg(value_parser = flags::text)]
    node: String,

    /// End its allocations too. Without this, a node that has any is not removed
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = args.connection.client();
    let removed = if args.force {
        client.force_remove_node(&args.node).await
    } else {
        client.remove_node(&args.node).await
    }?;
    let ended = human::nonzero(removed.allocations_ended, |count| {
        format!(", and ended {}", human::plural(count, "allocation"))
    });
    args.connection.print(&Json(&removed), format_args!("Removed {}{ended}", printable(&args.node)))
}
