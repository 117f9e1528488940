//! `allot pool`: counted resources that belong to no node.

use std::process::ExitCode;

use allotment_client::pb;
use allotment_resources::text::printable;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{hint, human, json, output, table},
};

const EXAMPLES: &str = "\
Examples:
  allot pool set matlab 20
  allot request --pool matlab=2 --cpus 4
  allot pool list
  allot pool remove matlab";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, arg_required_else_help = true)]
pub struct Args {
    #[command(subcommand)]
    action: Action,

    #[command(flatten)]
    connection: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create a pool or change its capacity, also to less than is granted
    #[command(after_help = EXAMPLES)]
    Set {
        /// The pool's name
        #[arg(value_parser = flags::text)]
        name: String,
        /// How many it has in all
        #[arg(value_name = "N", value_parser = flags::count, allow_negative_numbers = true)]
        capacity: u64,
    },
    /// List pools, and what they have free
    #[command(after_help = EXAMPLES)]
    List,
    /// Remove a pool that has no grants
    #[command(after_help = EXAMPLES)]
    Remove {
        /// The pool's name
        #[arg(value_parser = flags::text)]
        name: String,
    },
}

pub async fn run(Args { action, connection }: Args) -> anyhow::Result<ExitCode> {
    let client = connection.client();
    match action {
        Action::Set { name, capacity } => {
            let pool = client.set_pool(&name, capacity).await?;
            if connection.json { json::print(&pool) } else { print_table(&[pool]) }?;
        }
        Action::List => match client.pools().await? {
            pools if connection.json => json::print(&pools)?,
            pools if pools.is_empty() => {
                let set = hint::command("pool set NAME N", &connection.brokers);
                output::note(format_args!("There are no pools. Make one with: {set}"));
            }
            pools => print_table(&pools)?,
        },
        Action::Remove { name } => {
            client.remove_pool(&name).await?;
            if connection.json {
                output::print_json(&serde_json::json!({ "name": name }))?;
            } else {
                output::print_line(format_args!("Removed the pool {}", printable(&name)))?;
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn print_table(pools: &[pb::Pool]) -> anyhow::Result<()> {
    let row = |pool: &pb::Pool| {
        let deficit = human::nonzero(pool.deficit, |count| count.to_string());
        [
            pool.name.clone(),
            pool.available.to_string(),
            pool.capacity.to_string(),
            deficit,
            human::when(pool.drained, "drained by a restore"),
        ]
    };
    let rows: Vec<_> = pools.iter().map(row).collect();
    output::print_line(table::columns(["POOL", "FREE", "TOTAL", "DEFICIT", "NOTES"], &rows))
}
