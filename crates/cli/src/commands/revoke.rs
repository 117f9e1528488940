//! `allot revoke`: tell a holder to stop, or end its allocation by force.

use allotment_resources::text::printable;

use crate::{
    args::{connect::ClientArgs, flags},
    print::{human, json, output},
};

const EXAMPLES: &str = "\
Revoking refuses the holder's renewals. The resources return when it releases them, or when its lease or \
walltime runs out.

Examples:
  allot revoke ID --reason 'the node reboots at noon'
  allot revoke ID --force                     # its work is known to have stopped";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The allocation, as `allot allocations` shows it
    #[arg(value_parser = flags::text)]
    id: String,

    /// Why, for the holder to see
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,

    /// End it at once. Its resources may then be granted again, even if its work still runs
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    connection: ClientArgs,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let (client, reason) = (args.connection.client(), args.reason.unwrap_or_default());
    let revoked = if args.force {
        client.force_revoke(&args.id, &reason).await
    } else {
        client.revoke(&args.id, &reason).await
    }?;
    let id = printable(&args.id);
    match &revoked.allocation {
        _ if args.connection.json => json::print(&revoked),
        _ if revoked.already_ended => output::print_line(format_args!("{id} has already ended")),
        None => output::print_line(format_args!("Ended {id}, and its resources are back")),
        Some(allocation) => {
            let limits = [
                human::when(allocation.ttl_ms.is_some(), "lease"),
                human::when(allocation.walltime_ms.is_some(), "walltime"),
            ];
            let otherwise = match human::join(" or ", limits).as_str() {
                "" => "it has no lease or walltime, so nothing else but --force ends it".to_owned(),
                limits => format!("failing that, when its {limits} runs out"),
            };
            output::print_line(format_args!("Revoked {id}. Its resources return on release; {otherwise}."))
        }
    }
}
