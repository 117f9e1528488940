//! `allot pool`: counted resources that belong to no node.

use allotment_client::pb;
use allotment_resources::text::printable;
use serde_json::json;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{hint, human, json::Json, output, table},
};

const EXAMPLES: &str = "\
Examples:
  allot pool set matlab 20
  allot request --pool matlab=2 --cpus 4
  allot pool list
  allot pool remove matlab";

const HEADER: [&str; 5] = ["POOL", "FREE", "TOTAL", "DEFICIT", "NOTES"];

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

pub async fn run(Args { action, connection }: Args) -> anyhow::Result<()> {
    let client = connection.client();
    match action {
        Action::Set { name, capacity } => {
            let pool = client.set_pool(&name, capacity).await?;
            connection.print(&Json(&pool), table::columns(HEADER, [row(&pool)]))
        }
        Action::List => {
            let pools = client.pools().await?;
            if pools.is_empty() && !connection.json {
                let set = hint::command("pool set NAME N", &connection.brokers);
                output::note(format_args!("There are no pools. Make one with: {set}"));
                return Ok(());
            }
            connection.print(&Json(&pools), table::columns(HEADER, pools.iter().map(row)))
        }
        Action::Remove { name } => {
            client.remove_pool(&name).await?;
            connection.print(&json!({ "name": name }), format_args!("Removed the pool {}", printable(&name)))
        }
    }
}

fn row(pool: &pb::Pool) -> [String; HEADER.len()] {
    [
        pool.name.clone(),
        pool.available.to_string(),
        pool.capacity.to_string(),
        human::nonzero(pool.deficit, |count| count.to_string()),
        human::when(pool.drained, "drained by a restore"),
    ]
}
